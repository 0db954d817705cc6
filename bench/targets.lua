-- What the project holds itself to. A row reports figures under these names, and they are judged here alone.

---@class bench.Target
---@field name string
---@field case string
---@field figure string what the number is
---@field atMost? number
---@field atLeast? number
---@field under? number

local TIME, SPEED = "our time over the peer's", "the peer's time over ours"

---@type bench.Target[]
local targets = {
  { name = 'binding', case = 'five collectives on `nccl`, against NCCL from C', figure = TIME, atMost = 1.05 },
  { name = 'callCudaNccl', case = 'a queued call, against `torch.cuda.nccl`', figure = SPEED, atLeast = 3 },
  { name = 'callDistributed', case = 'a queued call, against `torch.distributed`', figure = SPEED, atLeast = 25 },
  { name = 'kernels', case = '`shared-gpu` at 256 MiB, against device copies', figure = SPEED, atLeast = 0.95 },
  { name = 'kernelsOdd', case = 'the same on views that start at an odd element', figure = SPEED, atLeast = 0.85 },
  { name = 'copyPerRank', case = '`shared-gpu` allReduce, against one copy per rank', figure = TIME, atMost = 1.1 },
  { name = 'versusNccl2', case = '`shared-gpu` against NCCL, 2 ranks, every size', figure = SPEED, atLeast = 2 },
  { name = 'versusNccl8Small', case = '`shared-gpu` against NCCL, 8 ranks, 1 KiB', figure = SPEED, atLeast = 6 },
  { name = 'versusNccl8Large', case = '`shared-gpu` against NCCL, 8 ranks, 256 MiB', figure = SPEED, atLeast = 2.8 },
  { name = 'group', case = "ResNet-50's gradients in a group, against one flat tensor", figure = TIME, atMost = 1.75 },
  { name = 'buckets', case = 'the same as views through `Buckets`', figure = TIME, atMost = 1.15 },
  { name = 'overlap', case = 'an overlapped allReduce beside compute', figure = 'the share hidden', atLeast = 0.7 },
  { name = 'methods', case = 'tensor methods on the GPU, against PyTorch', figure = SPEED, atLeast = 0.9 },
  { name = 'processes', case = 'CPU processes, allReduce, against Open MPI and Gloo', figure = SPEED, atLeast = 2 },
  { name = 'processesOthers', case = 'the same for the other seven collectives', figure = SPEED, atLeast = 1 },
  { name = 'noCma', case = 'the same allReduce, against Open MPI without CMA', figure = SPEED, atLeast = 2 },
  { name = 'noCmaOthers', case = 'the other seven, against Open MPI without CMA', figure = SPEED, atLeast = 1 },
  { name = 'threads', case = 'CPU devices in one process, against copies', figure = TIME, atMost = 1.2 },
  { name = 'twoThreads', case = '2 CPU devices, against two threads copying', figure = TIME, atMost = 1.5 },
  { name = 'scaling', case = 'ten times the size', figure = 'the factor in time', atMost = 11 },
  { name = 'memory', case = "memory beyond a rank's tensors", figure = 'MiB', under = 64 },
  { name = 'require', case = "`require 'nccl'`", figure = 'ms', under = 10 },
  {
    name = 'firstCall',
    case = "the first GPU collective, beyond the driver's and NCCL's start",
    figure = 's',
    under = 0.5,
  },
}

return targets
