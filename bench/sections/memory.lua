-- The memory that a rank takes beyond its tensors, over every collective in both forms.
local cases = require 'bench.lib.cases'
local collectives = require 'nccl.cli.perf.collectives'
local job = require 'bench.lib.job'
local machine = require 'bench.lib.machine'
local nccl = require 'nccl'
local random = require 'bench.lib.random'

-- Twice the limit, so that one scratch copy of a tensor would show.
local BYTES = 128 * job.MiB

local onGpu = nccl.backend() == 'cuda'

--- On the CPU `peak` is the kernel's high-water mark. A GPU has none, so it is read after each call.
---@param peak boolean
---@return number
local function used(peak)
  if onGpu then
    local free, total = nccl.getMemoryUsage(1)
    return total - free
  end
  return machine.memory(peak and 'VmHWM' or 'VmRSS')
end

local before = used(false)
local world = cases.world()
local buffers, data = cases.buffers(world, 'float32', BYTES / 4), random('float32', job.ranks)
for rank, input in pairs(buffers.inputs) do
  input:fill(1)
  buffers.outputs[rank]:fill(1)
end

local most, wrong = 0, 0
for _, collective in ipairs(collectives.all) do
  for _, inPlace in ipairs(collective.only and { false } or { false, true }) do
    local case = cases.new(world, buffers, data, collective, BYTES, inPlace)
    wrong = wrong + cases.check(case, { cases.ours(case) })
    most = math.max(most, used(true))
  end
end

local beyond = (most - before) / (world.comm and 1 or job.ranks) - 2 * BYTES
if world.comm then
  beyond, wrong = world.comm:allReduce(beyond, nil, { op = 'max' }), world.comm:allReduce(wrong)
end
job.report { name = 'all', wrong = wrong, figures = { memory = beyond / 2 ^ 20 } }
