// Every collective among ranks of one GPU, as a table of transfers. A transfer combines its sources in
// order, reading each once, and writes the result to each of its targets.
#include "vector.cuh"

enum Op { SUM, PROD, MIN, MAX, AVG };

// The layouts of src/device/cuda/transfer.rs. Headers fill `words` from the front, addresses from the back.
struct Header {
  uint64 count;
  uint32 first_block;
  uint8 source_at, sources, target_at, targets;
};
struct Table {
  uint32 transfers, op;
  uint64 skewed;
  uint64 words[254];
};

constexpr int DEPTH = 2;

DEVICE Header header(const Table &table, uint32 index) {
  uint64 packed = table.words[2 * index + 1];
  return {table.words[2 * index], (uint32)packed, (uint8)(packed >> 32), (uint8)(packed >> 40), (uint8)(packed >> 48),
          (uint8)(packed >> 56)};
}

template <int N> DEVICE void combine(Wide (&total)[N], const Wide (&next)[N], uint32 op) {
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

// Out of line, since a division is many instructions and every one of them is compiled at first use.
__device__ __noinline__ Wide mean(Wide total, uint32 ranks) { return total / (Wide)ranks; }

DEVICE void unpack(Wide (&wide)[DEPTH * LANES], const Vector (&packed)[DEPTH]) {
#pragma unroll
  for (int i = 0; i < DEPTH * LANES; i++) wide[i] = widen(packed[i / LANES].lanes[i % LANES]);
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const Table table) {
  uint32 index = 0;
  for (uint32 end = table.transfers; end - index > 1;) {
    uint32 middle = (index + end) / 2;
    if ((uint32)table.words[2 * middle + 1] <= blockIdx.x) index = middle;
    else end = middle;
  }
  const Header job = header(table, index);
#define SOURCE(s) ((const T *)table.words[job.source_at + (s)])
#define TARGET(t) ((T *)table.words[job.target_at + (t)])
  const Span<DEPTH> span(TARGET(0), job.count, table.skewed >> index & 1);
  const uint32 block = blockIdx.x - job.first_block;

  if (warp_of(block) < span.runs) {
    const uint64 at = span.start(warp_of(block));
    Vector data[DEPTH];
    load(data, SOURCE(0) + at);
    if (job.sources > 1) {
      Wide total[DEPTH * LANES], next[DEPTH * LANES];
      Vector ahead[DEPTH];
      load(ahead, SOURCE(1) + at);
      unpack(total, data);
#pragma unroll 1
      for (uint32 s = 2; s <= job.sources; s++) {
        unpack(next, ahead);
        if (s < job.sources) load(ahead, SOURCE(s) + at);
        combine(total, next, table.op);
      }
      if (table.op == AVG) {
#pragma unroll
        for (int i = 0; i < DEPTH * LANES; i++) total[i] = mean(total[i], job.sources);
      }
#pragma unroll
      for (int i = 0; i < DEPTH * LANES; i++) data[i / LANES].lanes[i % LANES] = narrow<T>(total[i]);
    }
#pragma unroll 1
    for (uint32 t = 0; t < job.targets; t++) store(TARGET(t) + at, data);
  }

  if (block == 0) {
#pragma unroll 1
    for (uint32 i = threadIdx.x; i < span.edges(); i += THREADS) {
      const uint64 at = span.edge(i);
      T value = SOURCE(0)[at];
      if (job.sources > 1) {
        Wide total[1] = {widen(value)};
#pragma unroll 1
        for (uint32 s = 1; s < job.sources; s++) combine(total, {widen(SOURCE(s)[at])}, table.op);
        value = narrow<T>(table.op == AVG ? mean(total[0], job.sources) : total[0]);
      }
#pragma unroll 1
      for (uint32 t = 0; t < job.targets; t++) TARGET(t)[at] = value;
    }
  }
}
