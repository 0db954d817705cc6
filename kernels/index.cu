// `index` and `indexCopy`, in the words of src/device/packing.rs. It moves bits, so it is compiled for bytes alone.
#include "element.cuh"

constexpr int THREADS = 256, DEPTH = 4;

// The layout of src/device/cuda/index.rs.
struct Job {
  void *whole, *packed;
  // If null, the indices are in `listed`.
  const uint64 *indices;
  uint64 size, count;
  // Units in one run, and in the packed tensor.
  uint64 width, total;
  uint32 unit_bytes, unpacks;
  uint64 listed[THREADS];
};

// Threads take consecutive units of the packed tensor. `Count` holds the position of any of them, with room for one
// more pass of the grid.
template <class Unit, class Count>
DEVICE void move(Unit *whole, Unit *packed, const uint64 *indices, uint64 size, Count count, Count width, Count total,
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
  // A warp's reads of different parameters go one after another, so the block reads each only once.
  __shared__ uint64 listed[THREADS];
  const uint64 *indices = job.indices;
  if (!indices) {
    if (threadIdx.x < job.count) listed[threadIdx.x] = job.listed[threadIdx.x];
    __syncthreads();
    indices = listed;
  }
#define MOVE(Unit, Count) \
  move<Unit, Count>((Unit *)job.whole, (Unit *)job.packed, indices, job.size, job.count, job.width, job.total, \
                    job.unpacks)
// A division in 32 bits is several times as fast.
#define CASE(Unit) \
  case sizeof(Unit): return job.total <= 1u << 31 ? MOVE(Unit, uint32) : MOVE(Unit, uint64);
  switch (job.unit_bytes) { CASE(uint8) CASE(uint16) CASE(uint32) CASE(uint64) CASE(uint4) }
}
