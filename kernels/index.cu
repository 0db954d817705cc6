// `index` and `indexCopy`, in the words of src/device/packing.rs. It moves bits, so it is compiled for bytes alone.
#include "element.cuh"

constexpr int THREADS = 256, DEPTH = 4;

// The layout of src/device/cuda/index.rs.
struct Job {
  void *whole, *packed;
  // If null, the indices are in `listed`.
  const uint64 *indices;
  uint64 slabs, size, count;
  // Units in one run.
  uint64 width;
  // The slabs that `sweep` takes side by side, or 0 for `tile`.
  uint64 abreast;
  uint32 unit_bytes, unpacks;
  uint64 listed[THREADS];
  // For `sweep`, each listed index's run in a packed slab.
  uint8 positions[THREADS];
};

// For many slabs. A thread moves the same unit of one slab after another, and so works out its place only once.
template <class Unit> DEVICE void sweep(const Job &job) {
  const uint64 thread = (uint64)blockIdx.x * THREADS + threadIdx.x;
  const uint64 run = thread / job.width, unit = thread - run * job.width;
  const uint64 first = run / job.count, entry = run - first * job.count;
  if (first >= job.abreast) return;
  uint64 index, position = entry;
  if (job.indices) index = __ldg(job.indices + entry) - 1;
  else index = job.listed[entry] - 1, position = job.positions[entry];
  // An index of 0 wraps, and so is passed over.
  if (index >= job.size) return;

  Unit *whole = (Unit *)job.whole + (first * job.size + index) * job.width + unit;
  Unit *packed = (Unit *)job.packed + (first * job.count + position) * job.width + unit;
  const uint64 whole_step = job.abreast * job.size * job.width, packed_step = job.abreast * job.count * job.width;
  const Unit *from = job.unpacks ? packed : whole;
  Unit *to = job.unpacks ? whole : packed;
  const uint64 from_step = job.unpacks ? packed_step : whole_step, to_step = job.unpacks ? whole_step : packed_step;
  uint64 slab = first;
#pragma unroll 1
  for (; slab + (DEPTH - 1) * job.abreast < job.slabs; slab += DEPTH * job.abreast) {
    Unit values[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; d++, from += from_step) values[d] = *from;
#pragma unroll
    for (int d = 0; d < DEPTH; d++, to += to_step) *to = values[d];
  }
#pragma unroll 1
  for (; slab < job.slabs; slab += job.abreast, from += from_step, to += to_step) *to = *from;
}

// For a few slabs. Threads take consecutive units of the packed tensor. `Count` holds the position of any of them,
// with room for one more pass of the grid.
template <class Unit, class Count>
DEVICE void tile(Unit *whole, Unit *packed, const uint64 *indices, uint64 size, Count count, Count width, Count total,
                 bool unpacks) {
  constexpr Count TILE = THREADS * DEPTH;
#pragma unroll 1
  for (Count first = blockIdx.x * TILE + threadIdx.x; first < total; first += gridDim.x * TILE) {
    Unit *targets[DEPTH];
    Unit values[DEPTH];
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      const Count at = first + d * THREADS;
      targets[d] = nullptr;
      if (at >= total) continue;
      const Count run = at / width, slab = run / count;
      // An index of 0 wraps, and so is passed over.
      const uint64 index = indices[run - slab * count] - 1;
      if (index >= size) continue;
      Unit *place = whole + (slab * size + index) * width + (at - run * width);
      values[d] = *(unpacks ? packed + at : place);
      targets[d] = unpacks ? place : packed + at;
    }
#pragma unroll
    for (int d = 0; d < DEPTH; d++)
      if (targets[d]) *targets[d] = values[d];
  }
}

// Five blocks on a multiprocessor keep enough small loads in flight.
extern "C" __global__ void __launch_bounds__(THREADS, 5) run(const Job job) {
#define EACH_UNIT(CASE) switch (job.unit_bytes) { CASE(uint8) CASE(uint16) CASE(uint32) CASE(uint64) CASE(uint4) }
#define SWEEP(Unit) \
  case sizeof(Unit): return sweep<Unit>(job);
  if (job.abreast) EACH_UNIT(SWEEP)

  // A warp's reads of different parameters go one after another, so the block reads each only once.
  __shared__ uint64 listed[THREADS];
  const uint64 *indices = job.indices;
  if (!indices) {
    if (threadIdx.x < job.count) listed[threadIdx.x] = job.listed[threadIdx.x];
    __syncthreads();
    indices = listed;
  }
  const uint64 total = job.slabs * job.count * job.width;
#define TILE_BY(Unit, Count) \
  tile<Unit, Count>((Unit *)job.whole, (Unit *)job.packed, indices, job.size, job.count, job.width, total, job.unpacks)
// A division in 32 bits is several times as fast.
#define TILES(Unit) \
  case sizeof(Unit): return total <= 1u << 31 ? TILE_BY(Unit, uint32) : TILE_BY(Unit, uint64);
  EACH_UNIT(TILES)
}
