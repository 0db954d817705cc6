-- A blocking call on registered tensors, beside NCCL from C: with windows of its own, and on ordinary memory.
local Case = require 'nccl.cli.perf.case'
local cases = require 'bench.lib.cases'
local job = require 'bench.lib.job'
local random = require 'bench.lib.random'
local timing = require 'bench.lib.timing'

local world = cases.world()
local fromC = require 'bench.lib.from_c'

local LARGEST = fromC.SIZES[#fromC.SIZES]

local windows = fromC.windows(world, LARGEST / 4)
if not windows then
  return job.skip('NCCL makes no symmetric windows here')
end
local registered, data = cases.buffers(world, 'float32', LARGEST / 4, true), random('float32', job.ranks)

---@param name string
---@param target string
---@param theirBuffers nccl.perf.Buffers
---@param collective nccl.perf.Collective
---@param bytes number
---@param inPlace? boolean
local function measure(name, target, theirBuffers, collective, bytes, inPlace)
  if not job.wants(name) then
    return
  end
  local ours = cases.new(world, registered, data, collective, bytes, inPlace)
  local theirs = cases.new(world, theirBuffers, data, collective, bytes, inPlace)
  local contenders = { cases.ours(ours), fromC.contender(theirs) }
  local wrong = cases.check(ours, { contenders[1] }) + cases.check(theirs, { contenders[2] })
  local times = timing.compare(contenders, 1e-3, 0.06)
  job.report { name = name, bytes = bytes, times = times, wrong = wrong, figures = { [target] = timing.ratio(times) } }
end

for _, collective in ipairs(cases.five) do
  for _, bytes in ipairs(fromC.SIZES) do
    measure(collective.name .. '/' .. cases.label(bytes), 'windows', windows, collective, bytes)
  end
end

local bytes, target = 64 * job.MiB, 'versusOrdinary' .. job.ranks
local ordinary = cases.buffers(world, 'float32', bytes / 4)
measure('versus-ordinary/allReduce/64MiB', target, ordinary, cases.allReduce, bytes)
measure('versus-ordinary/allReduce-in-place/64MiB', target, ordinary, cases.allReduce, bytes, true)

-- What `Buckets` do by default. NCCL has no kernel for that on windows, so the peer is our call on ordinary tensors.
for _, size in ipairs { job.MiB, bytes } do
  local name = 'average/' .. cases.label(size)
  if job.wants(name) then
    local averaged, contenders, wrong = random('float32', job.ranks, 'avg'), {}, 0
    local call = { collective = cases.allReduce, count = size / 4, data = averaged, op = 'avg', inPlace = true }
    for i, buffers in ipairs { registered, ordinary } do
      local case = Case.new(world, buffers, call)
      contenders[i] = cases.ours(case, buffers == registered and 'registered' or 'ordinary')
      wrong = wrong + cases.check(case, { contenders[i] })
    end
    local times = timing.compare(contenders, 1e-3, 0.06)
    job.report { name = name, times = times, ourTimes = 2, wrong = wrong, figures = { ratio = timing.ratio(times) } }
  end
end
