-- A blocking call from Lua beside the same call on NCCL from C. Ours goes through NCCL too, or through the
-- shared-gpu kernels, as the job's transport says.
local cases = require 'bench.lib.cases'
local ffi = require 'ffi'
local job = require 'bench.lib.job'
local peers = require 'bench.lib.peers'
local random = require 'bench.lib.random'
local timing = require 'bench.lib.timing'

ffi.cdef 'int setenv(const char *name, const char *value, int overwrite);'

local SMALLEST, LARGEST = job.KiB, 256 * job.MiB

local world, library = cases.world(), require('nccl.core').system().nccl
-- Set only now: it would have given our communicator to NCCL as well.
ffi.C.setenv('NCCL_MULTI_RANK_GPU_ENABLE', '1', 1)
peers.gpu(job.build)
local c = peers.nccl(job.build, library.path, job.ranks)
job.uses('NCCL', library.version)

local buffers, data = cases.buffers(world, 'float32', LARGEST / 4), random('float32', job.ranks)

--- A row's figures, by target.
---@param bytes number
---@param ours number
---@param theirs number
---@return table<string, number>
local function figures(bytes, ours, theirs)
  if job.transport == 'nccl' then
    return { binding = ours / theirs }
  elseif job.ranks == 2 then
    return { versusNccl2 = theirs / ours }
  end
  return {
    [bytes == SMALLEST and 'versusNccl8Small' or bytes == LARGEST and 'versusNccl8Large' or 'faster'] = theirs / ours,
  }
end

for _, collective in ipairs(job.transport == 'nccl' and cases.five or { cases.allReduce }) do
  for power = math.log(SMALLEST, 2), math.log(LARGEST, 2), 2 do
    local bytes = 2 ^ power
    local name = collective.name .. '/' .. cases.label(bytes)
    if job.wants(name) then
      local case = cases.new(world, buffers, data, collective, bytes)
      local inputs, outputs = cases.addresses(case.inputs), cases.addresses(case.outputs)
      local function fromC(iterations)
        return c.nccl_time(cases.number[collective], inputs, outputs, case.call.count, iterations)
      end
      local contenders = { cases.ours(case), { name = 'NCCL from C', time = fromC } }
      local wrong = cases.check(case, contenders)
      local times = timing.compare(contenders, 1e-3, 0.06)
      job.report {
        name = name,
        bytes = bytes,
        times = times,
        wrong = wrong,
        figures = figures(bytes, times[1].median, times[2].median),
      }
    end
  end
end

-- Raises if our calls have moved to another transport meanwhile.
cases.world()
