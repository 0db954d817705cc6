-- Plans as CUDA graphs. Each case runs in a process of its own.
local assert = require 'luassert'
local awaitRelease = require 'spec.support.standin.await_release'
local joinIdlePeer = require 'spec.support.standin.join_idle_peer'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local standin = require 'spec.support.standin.control'
local zerosOn = require 'spec.support.standin.zeros_on'

local cases, case = require('spec.support.standin.cases')()

-- Devices 1, 5 and 9 are then on one GPU.
local SHARED = { env = { LUA_NCCL_DEVICES = '12' } }
local MODES = { false, true, { overlap = true } }

--- How often each function of the driver or NCCL is called while `f` runs, and how many `kernels` of ours.
local function during(f)
  local before, kernels = standin.calls(), standin.totals().kernels
  standin.launches()
  f()
  local counts = { kernels = standin.totals().kernels - kernels }
  for name, count in pairs(standin.calls()) do
    counts[name] = count > (before[name] or 0) and count - (before[name] or 0) or nil
  end
  return counts
end

local function countsOfRun(plan)
  return during(function()
    plan:run()
  end)
end

--- A plan of `f` whose next run only launches.
local function captured(f)
  local plan = nccl.plan(f)
  plan:run()
  plan:run()
  return plan
end

local function joinById(options)
  options = options or {}
  options.id, options.rank, options.size = nccl.getUniqueId(), 1, 2
  standin.allowRemoteRanks()
  return nccl.init(options)
end

case('runs a plan step by step at first, and then as one graph on each GPU', function()
  local list = zerosOn { 3, 1 }
  local plan = nccl.plan(function()
    list[2]:fill(1)
    nccl.allReduce(list)
    list[1]:mul(2)
    nccl.bcast(list, { root = 2 })
  end)
  assert.is_nil(countsOfRun(plan).cuGraphLaunch)
  local second = countsOfRun(plan)
  assert.same({ 2, 2, 2 }, { second.cuStreamBeginCapture_v2, second.cuGraphLaunch, second.kernels })
  local third = countsOfRun(plan)
  assert.same({ 2, 2 }, { third.cuGraphLaunch, third.kernels })
  assert.same({}, { third.cuLaunchKernel, third.ncclGroupEnd, third.cuEventRecord, third.cuStreamBeginCapture_v2 })
  assert.same({
    'AllReduce rank 0 gpu 2 count 6',
    'Broadcast rank 0 gpu 2 count 6 root 1',
    'AllReduce rank 1 gpu 0 count 6',
    'Broadcast rank 1 gpu 0 count 6 root 1',
  }, standin.launches())
end)

case('merges the independent calls of a plan on one GPU into one kernel, and chains small ones that are not', function()
  local lists = {}
  for i = 1, 20 do
    lists[i] = zerosOn { 1, 5, 9 }
  end
  local independent = countsOfRun(captured(function()
    for i = 1, 20 do
      nccl.allReduce(lists[i])
    end
  end))
  assert.same({ 1, 1 }, { independent.cuGraphLaunch, independent.kernels })
  for count, kernels in pairs { [6] = 1, [2 ^ 16] = 20 } do
    local list = zerosOn({ 1, 5, 9 }, count)
    local dependent = countsOfRun(captured(function()
      for _ = 1, 20 do
        nccl.allReduce(list)
      end
    end))
    assert.same({ 1, kernels }, { dependent.cuGraphLaunch, dependent.kernels })
  end
end, SHARED)

for _, devices in ipairs { { 2, 4, 1 }, { 1, 5, 9 } } do
  local where = devices[1] == 1 and 'one GPU' or 'three GPUs'

  case(('orders the runs of a plan on %s with all other work, in every mode'):format(where), function()
    local list, copies, other = zerosOn(devices), zerosOn(devices), zerosOn { devices[2], devices[1] }
    local plan = nccl.plan(function()
      copies[1]:copy(list[1])
      nccl.allReduce(list)
      copies[3]:add(list[3])
    end)
    for _, mode in ipairs(MODES) do
      for _, modeOfOthers in ipairs(MODES) do
        list[1]:fill(1)
        plan:run(mode)
        nccl.allReduce({ copies[3], copies[1] }, nil, modeOfOthers)
        nccl.allReduce(other, nil, modeOfOthers)
        plan:run(mode)
        nccl.bcast(copies, modeOfOthers)
        plan:run(modeOfOthers)
        copies[3]:mul(2)
      end
    end
    assert.is_true(standin.calls().cuGraphLaunch >= 26)
    plan:run { overlap = true }
    plan:free()
    for rank = 1, 3 do
      list[rank]:free()
      copies[rank]:free()
    end
    assert.same({ 0, 2 }, { standin.state().graphs, standin.state().allocations })
  end, SHARED)

  case(("follows the program's streams and memory in a plan on %s"):format(where), function()
    local gpu, list = (devices[1] - 1) % 4, zerosOn(devices)
    local pointer = standin.allocate(gpu)
    local foreign = nccl.wrap(pointer, { shape = 6, device = devices[1] })
    local plan = captured(function()
      nccl.allReduce(list)
      foreign:add(list[1])
    end)
    for _, mode in ipairs(MODES) do
      nccl.setStream(standin.stream(gpu), devices[1])
      standin.touch(gpu, nil, pointer)
      list[2]:fill(1)
      assert.is_true(during(function()
        plan:run(mode)
      end).cuGraphLaunch >= 1)
      standin.touch(gpu, nil, pointer)
      list[2]:fill(1)
    end
  end, SHARED)
end

case("copies what a plan's source holds at each run", function()
  local list, copy = zerosOn({ 1, 2 }, 2), nccl.zeros(2)
  local plan = captured(function()
    nccl.allReduce(list)
    copy:copy(list[1])
  end)
  list[1]:copy(nccl.tensor { 5, 6 })
  plan:run()
  assert.same({ 5, 6 }, copy:totable())
end)

case('cuts a long plan of several GPUs into graphs whose launches cannot block', function()
  local list = zerosOn { 1, 2 }
  local counts = countsOfRun(captured(function()
    for _ = 1, 600 do
      list[2]:add(1)
      nccl.allReduce(list)
    end
  end))
  assert.same({ 20, 600, 1200 }, { counts.cuGraphLaunch, counts.kernels, #standin.launches() })
end)

case('captures the sends, groups and empty calls of a rank', function()
  local comm, t, u, empty = joinIdlePeer(), nccl.zeros(4), nccl.zeros(4), nccl.zeros(0)
  local plan = captured(function()
    comm:allReduce(empty)
    nccl.group(function()
      comm:send(t, 2)
      comm:recv(u, 2)
    end)
  end)
  assert.equal(1, countsOfRun(plan).cuGraphLaunch)
  assert.same({ 'Send rank 0 gpu 0 count 4 peer 1', 'Recv rank 0 gpu 0 count 4 peer 1' }, standin.launches())
  assert.equal('recv', comm:recent()[#comm:recent()].call)
end)

case('captures a plan under NCCL_COMM_BLOCKING=0', function()
  local list = zerosOn { 1, 2 }
  local counts = countsOfRun(captured(function()
    nccl.allReduce(list)
  end))
  assert.same({ 2, 2 }, { counts.cuGraphLaunch, #standin.launches() })
end, { env = { NCCL_COMM_BLOCKING = '0' } })

case('makes no graph where NCCL would not order it with other calls', function()
  local list = zerosOn { 1, 2 }
  local counts = countsOfRun(captured(function()
    nccl.allReduce(list)
  end))
  assert.same({ 2, 0 }, { counts.ncclAllReduce, standin.state().graphs })
end, { env = { NCCL_GRAPH_MIXING_SUPPORT = '0' } })

case('makes no graph where NCCL would register its memory', function()
  local list = zerosOn { 1, 2 }
  captured(function()
    nccl.allReduce(list)
  end)
  assert.equal(0, standin.state().graphs)
end, { env = { NCCL_GRAPH_REGISTER = '1' } })

for _, variant in ipairs {
  { 'ranks that met through an id', joinById, {} },
  { 'ranks that pose as machines', joinIdlePeer, { NCCL_HOSTID = 'own' } },
  { 'ranks that may not share memory', joinIdlePeer, { NCCL_SHM_DISABLE = '1' } },
} do
  case(('makes no graph for %s, since none that uses a network ends at an abort'):format(variant[1]), function()
    local comm, t = variant[2](), nccl.zeros(4)
    local counts = countsOfRun(captured(function()
      comm:allReduce(t)
    end))
    assert.same({ 1, 0 }, { counts.ncclAllReduce, standin.state().graphs })
  end, { env = variant[3] })
end

case('makes no graph for ranks on one GPU whose launches NCCL puts in one order', function()
  for devices, graphs in pairs { [{ 1, 5 }] = 0, [{ 1, 2 }] = 2 } do
    local list = zerosOn(devices)
    local plan = captured(function()
      nccl.allReduce(list)
    end)
    assert.equal(graphs, standin.state().graphs)
    plan:free()
  end
end, { env = { LUA_NCCL_DEVICES = '8', NCCL_MULTI_RANK_GPU_ENABLE = '1', NCCL_LAUNCH_ORDER_IMPLICIT = '1' } })

case('makes no graph under check, and compares the calls of every run', function()
  standin.mirrorRemoteRanks()
  local comm, t = joinById { check = true }, nccl.zeros(4)
  local counts = countsOfRun(captured(function()
    comm:allReduce(t)
  end))
  assert.same({ 1, 1, 0 }, { counts.ncclAllGather, counts.ncclAllReduce, standin.state().graphs })
end)

case('neither connects nor captures for a plan that moves nothing', function()
  local list = zerosOn({ 1, 2 }, 0)
  captured(function()
    nccl.allReduce(list)
  end):run()
  assert.same({ 0, 0 }, { standin.state().communicators, standin.state().graphs })
end)

case('closes a communicator that a plan still has in its graphs', function()
  local comm, list = nccl.createCommunicators { 1, 2 }, zerosOn { 1, 2 }
  local plan = captured(function()
    comm:allReduce(list)
  end)
  plan:run(true)
  comm:close()
  assert.same({ 0, 0, 2 }, { awaitRelease().communicators, standin.state().graphs, standin.calls().ncclCommDestroy })
  raises(function()
    plan:run()
  end, 'closed')
end)

for _, mode in ipairs(MODES) do
  local how = not mode and 'blocking' or mode == true and 'queued' or 'overlapped'

  case(('keeps the deadline of a %s run, and names the line that recorded it'):format(how), function()
    local comm, t, u = joinIdlePeer { timeout = 0.3 }, nccl.zeros(4), nccl.zeros(4)
    local line = debug.getinfo(1, 'l').currentline + 2
    local plan = captured(function()
      comm:allReduce(t)
      u:add(t)
    end)
    standin.stall(0)
    standin.blockDriver()
    raises(function()
      plan:run(mode)
      u:totable()
    end, 'timeout', 'allReduce(4 float32', 'plans.lua:' .. line, 'unspecified')
    assert.same({ 0, 0 }, { awaitRelease().communicators, standin.state().graphs })
    assert.equal(4, #u:totable())
  end)
end

case('keeps the deadline of a run whose launch is blocked in the driver', function()
  local comm, t = joinIdlePeer { timeout = 0.3 }, nccl.zeros(4)
  local plan = captured(function()
    comm:allReduce(t)
  end)
  standin.stall(0)
  plan:run(true)
  standin.block()
  raises(function()
    plan:run()
  end, 'timeout', 'allReduce')
  assert.same({ 0, 0 }, { awaitRelease().communicators, standin.state().graphs })
end)

case('keeps the deadline of a run that waits for the one before it to be captured', function()
  local comm, t = joinIdlePeer { timeout = 0.3 }, nccl.zeros(4)
  local plan = nccl.plan(function()
    comm:allReduce(t)
  end)
  standin.stall(0)
  plan:run(true)
  raises(function()
    plan:run(true)
  end, 'timeout', 'allReduce')
  assert.same({ 0, 0 }, { awaitRelease().communicators, standin.state().graphs })
end)

case('stays level over many plans', function()
  local list, levels = zerosOn { 1, 2 }, {}
  for round = 1, 10 do
    captured(function()
      nccl.allReduce(list)
    end):free()
    levels[round] = standin.state()
  end
  assert.same(levels[3], levels[10])
  assert.equal(0, levels[10].graphs)
end)

return cases
