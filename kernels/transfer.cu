// Every collective among ranks of one GPU, as a table of transfers. A transfer combines its sources in
// order, reading each once, and writes the result to each of its targets.
#include "vector.cuh"

#ifndef WORDS
#define WORDS 254
#endif

enum Op { SUM, PROD, MIN, MAX, AVG };

// The layouts of src/device/cuda/transfer.rs. Headers fill `words` from the front, addresses from the back.
struct Header {
  uint64 count;
  uint32 first_tile;
  uint8 source_at, sources, target_at, targets;
};
struct Table {
  uint32 tiles;
  unsigned short transfers, op;
  uint64 skewed;
  // If not null, host memory in which each block sets its word when its results can be read.
  volatile uint32 *done;
  uint64 words[WORDS];
};

constexpr int DEPTH = 2;

// Out of line, since a division is many instructions and every one of them is compiled at first use.
__device__ __noinline__ Wide mean(Wide total, uint32 ranks) { return total / (Wide)ranks; }

// Four 8-bit elements in one register. Apart, they would take too many registers to keep memory busy.
struct Quad {
  uint32 bits;
};
constexpr bool SIGNED = Wide(-1) < Wide(0);
DEVICE Quad plus(Quad a, Quad b) { return {__vadd4(a.bits, b.bits)}; }
DEVICE Quad least(Quad a, Quad b) { return {SIGNED ? __vmins4(a.bits, b.bits) : __vminu4(a.bits, b.bits)}; }
DEVICE Quad greatest(Quad a, Quad b) { return {SIGNED ? __vmaxs4(a.bits, b.bits) : __vmaxu4(a.bits, b.bits)}; }
DEVICE Quad times(Quad a, Quad b) {
  uint32 bits = 0;
#pragma unroll
  for (int at = 0; at < 32; at += 8) bits |= (a.bits >> at) * (b.bits >> at) % 256 << at;
  return {bits};
}
__device__ __noinline__ Quad mean(Quad total, uint32 ranks) {
  uint32 bits = 0;
#pragma unroll 1
  for (int at = 0; at < 32; at += 8) bits |= (uint8)((int32)(Wide)(total.bits >> at) / (int32)ranks) << at;
  return {bits};
}

// What a thread holds of one buffer while it combines.
template <bool BYTES> struct Registers {
  Wide values[DEPTH * LANES];
  DEVICE void unpack(const Vector (&packed)[DEPTH]) {
#pragma unroll
    for (int i = 0; i < DEPTH * LANES; i++) values[i] = widen(packed[i / LANES].lanes[i % LANES]);
  }
  DEVICE void pack(Vector (&packed)[DEPTH]) const {
#pragma unroll
    for (int i = 0; i < DEPTH * LANES; i++) packed[i / LANES].lanes[i % LANES] = narrow<T>(values[i]);
  }
};
template <> struct Registers<true> {
  Quad values[DEPTH * 4];
  DEVICE void unpack(const Vector (&packed)[DEPTH]) {
#pragma unroll
    for (int i = 0; i < DEPTH; i++) {
      const uint4 w = packed[i].words;
      values[4 * i] = {w.x}, values[4 * i + 1] = {w.y}, values[4 * i + 2] = {w.z}, values[4 * i + 3] = {w.w};
    }
  }
  DEVICE void pack(Vector (&packed)[DEPTH]) const {
#pragma unroll
    for (int i = 0; i < DEPTH; i++)
      packed[i].words = {values[4 * i].bits, values[4 * i + 1].bits, values[4 * i + 2].bits, values[4 * i + 3].bits};
  }
};

template <class V, int N> DEVICE void combine(V (&total)[N], const V (&next)[N], uint32 op) {
#define EACH(F) _Pragma("unroll") for (int i = 0; i < N; i++) total[i] = F(total[i], next[i])
  if (op == SUM || op == AVG) {
    EACH(plus);
  } else if (op == PROD) {
    EACH(times);
  } else if (op == MIN) {
    EACH(least);
  } else {
    EACH(greatest);
  }
}

template <class V, int N> DEVICE void average(V (&total)[N], uint32 ranks) {
  if constexpr (!Traits<T>::integer && sizeof(V) > 1) {
    // Over a power of two, a product has the same bits as the quotient.
    if (!(ranks & (ranks - 1))) {
      const Wide share = 1 / (Wide)ranks;
#pragma unroll
      for (int i = 0; i < N; i++) total[i] = total[i] * share;
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < N; i++) total[i] = mean(total[i], ranks);
}

#define SOURCE(s) ((const T *)table.words[job.source_at + (s)])
#define TARGET(t) ((T *)table.words[job.target_at + (t)])

DEVICE void run_vectors(const Table &table, const Header &job, uint64 at, bool skewed) {
  Vector data[DEPTH];
  load(data, SOURCE(0) + at);
  if (job.sources > 1) {
    Registers<sizeof(T) == 1> total, next;
    Vector ahead[DEPTH];
    load(ahead, SOURCE(1) + at);
    total.unpack(data);
#pragma unroll 1
    for (uint32 s = 2; s <= job.sources; s++) {
      next.unpack(ahead);
      if (s < job.sources) load(ahead, SOURCE(s) + at);
      combine(total.values, next.values, table.op);
    }
    if (table.op == AVG) average(total.values, job.sources);
    total.pack(data);
  }
  // A fan-out is nearly all writes, which reach memory sooner if the cache lets them go first.
  const bool non_temporal = !skewed && job.targets > job.sources;
#pragma unroll 1
  for (uint32 t = 0; t < job.targets; t++) {
    if (non_temporal) store_non_temporal(TARGET(t) + at, data);
    else store(TARGET(t) + at, data);
  }
}

DEVICE void run_element(const Table &table, const Header &job, uint64 at) {
  T value = SOURCE(0)[at];
  if (job.sources > 1) {
    Wide total[1] = {widen(value)};
#pragma unroll 1
    for (uint32 s = 1; s < job.sources; s++) combine(total, {widen(SOURCE(s)[at])}, table.op);
    if (table.op == AVG) average(total, job.sources);
    value = narrow<T>(total[0]);
  }
#pragma unroll 1
  for (uint32 t = 0; t < job.targets; t++) TARGET(t)[at] = value;
}

// A tile is one block's worth of a transfer. With fewer blocks than tiles, the GPU keeps room for other kernels.
// A single block takes the tiles in order, so that a transfer may read what an earlier one has written.
extern "C" __global__ void __launch_bounds__(THREADS) run(const Table table) {
#pragma unroll 1
  for (uint32 tile = blockIdx.x; tile < table.tiles; tile += gridDim.x) {
    // Every transfer has a tile, which leaves nothing to search if none has more.
    uint32 index = tile - min(tile, table.tiles - table.transfers);
    for (uint32 end = min((uint32)table.transfers, tile + 1); end - index > 1;) {
      uint32 middle = (index + end) / 2;
      if ((uint32)table.words[2 * middle + 1] <= tile) index = middle;
      else end = middle;
    }
    const uint64 packed = table.words[2 * index + 1];
    const Header job = {table.words[2 * index], (uint32)packed,        (uint8)(packed >> 32),
                        (uint8)(packed >> 40),  (uint8)(packed >> 48), (uint8)(packed >> 56)};
    const bool skewed = table.skewed >> index & 1;
    const Span<DEPTH> span(TARGET(0), job.count, skewed);
    const uint64 warp = warp_of(tile - job.first_tile);
    if (warp < span.runs) run_vectors(table, job, span.start(warp), skewed);
    if (tile == job.first_tile) {
#pragma unroll 1
      for (uint32 i = threadIdx.x; i < span.edges(); i += THREADS) run_element(table, job, span.edge(i));
    }
    if (gridDim.x == 1) __syncthreads();
  }
  if (table.done) {
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      table.done[blockIdx.x] = 1;
    }
  }
}
