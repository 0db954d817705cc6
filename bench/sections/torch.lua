-- The cost of a queued call, and the tensor methods, beside PyTorch on the same GPU.
local PyTorch = require 'bench.lib.pytorch'
local cases = require 'bench.lib.cases'
local job = require 'bench.lib.job'
local nccl = require 'nccl'
local random = require 'bench.lib.random'
local timing = require 'bench.lib.timing'

local COUNT = 256 * job.MiB / 4

local world, data = cases.world(), random('float32', 2)
local torch, reason = PyTorch.start('nccl', 1)
if not torch then
  return job.skip(reason)
end

if job.wants('call') then
  local count = job.KiB / 4
  local case =
    cases.new(world, cases.buffers(world, 'float32', count), random('float32', 1), cases.allReduce, job.KiB, true)
  local contenders = { { name = 'lua-nccl', time = timing.loop(case:caller(true), nccl.synchronize) } }
  local wrong = cases.check(case, contenders)
  for _, name in ipairs { 'torch.cuda.nccl', 'torch.distributed', 'torch.distributed, async_op' } do
    local contender, theirs = torch:contender(name, name, count)
    contenders[#contenders + 1], wrong = contender, wrong + theirs
  end
  local times = timing.compare(contenders, 0.01, 0.6)
  local ours = times[1].median
  local figures = { callCudaNccl = times[2].median / ours, callDistributed = timing.best(times, 3) / ours }
  job.report { name = 'call', times = times, wrong = wrong, figures = figures }
end

local a, b, half = nccl.empty(COUNT), nccl.empty(COUNT), nccl.empty(COUNT, { dtype = 'bfloat16' })

--- For each method: its name, the call, and the wrong elements after one call on the inputs of ranks 1 and 2.
local METHODS = {
  {
    'fill',
    function()
      return a:fill(0.3)
    end,
    function()
      local expected = nccl.tensor({ 0.3 }, { device = 'cpu' })[1]
      return a:isFinite() and a:min() == expected and a:max() == expected and 0 or 1
    end,
  },
  {
    'copy',
    function()
      return a:copy(b)
    end,
    function()
      return data:countWrong(a, 2, 0)
    end,
  },
  {
    'add',
    function()
      return a:add(b)
    end,
    function()
      return data:countWrong(a, nil, 0)
    end,
  },
  {
    'sum',
    function()
      return a:sum()
    end,
    function()
      local period = data:slice(1, 0, data.period):sum()
      return a:sum() == period * math.floor(COUNT / data.period) + data:slice(1, 0, COUNT % data.period):sum() and 0
        or 1
    end,
  },
  {
    'cast',
    function()
      return half:copy(a)
    end,
    function()
      return random('bfloat16', 1):countWrong(half, 1, 0)
    end,
  },
}

for _, method in ipairs(METHODS) do
  local name, call, countWrong = unpack(method)
  if job.wants(name) then
    data:fill(a, 1)
    data:fill(b, 2)
    call()
    local theirs, wrong = torch:contender('PyTorch', name, COUNT)
    wrong = wrong + countWrong()
    local time = timing.loop(call, nccl.synchronize)
    -- As on PyTorch's side, one call comes first, while the GPU switches from the other process.
    local ours = timing.after(function()
      time(1)
    end, time)
    local times = timing.compare({ { name = 'lua-nccl', time = ours }, theirs }, 5e-3, 0.15)
    job.report { name = name, times = times, wrong = wrong, figures = { methods = times[2].median / times[1].median } }
  end
end
