-- The times that a trace takes from a GPU. Each case runs in a process of its own.
local assert = require 'luassert'
local core = require 'nccl.core'
local dkjson = require 'dkjson'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local shell = require 'spec.support.shell'
local standin = require 'spec.support.standin.control'
local zerosOn = require 'spec.support.standin.zeros_on'

local cases, case = require('spec.support.standin.cases')()

-- Devices 1 and 5 are then on one GPU.
local SHARED = { env = { LUA_NCCL_DEVICES = '8' } }

--- Waits until the trace has the end of every launch, and writes its JSON.
local function awaitEnds(folder)
  local deadline = nccl.time() + 60
  repeat
    assert.is_true(nccl.time() < deadline)
    -- Records are held for 50 ms.
    core.sleep(0.1)
  until not core.trace(folder, { json = folder .. '/json' }):find('\n  in ')
end

--- Traces `f`, which gets the folder, and returns the Chrome trace's slices once all have ended.
local function traced(f)
  local folder, remove = shell.folder()
  nccl.configure { trace = folder }
  f(folder)
  awaitEnds(folder)
  local slices = {}
  for _, event in ipairs(dkjson.decode(shell.read(folder .. '/json')).traceEvents) do
    slices[#slices + 1] = event.ph == 'X' and event or nil
  end
  remove()
  return slices
end

case('traces queued calls as the GPU ran them, and waits for none', function()
  local lasted
  local slices = traced(function()
    local list = zerosOn { 1, 5 }
    nccl.allReduce(list)
    local before, waits = nccl.time(), standin.calls().cuStreamSynchronize
    nccl.allReduce(list, nil, true)
    nccl.bcast(list, true)
    assert.equal(waits, standin.calls().cuStreamSynchronize)
    -- The stand-in finishes work only when it is waited for or asked about three times, which takes 20 ms.
    core.sleep(0.2)
    nccl.synchronizeAll()
    lasted = (nccl.time() - before) * 1e6
  end)
  local first, second = slices[2], slices[3]
  assert.is_true(first.dur >= 15e3 and first.dur <= lasted)
  assert.is_true(second.ts >= first.ts + 10e3)
end, SHARED)

for _, route in ipairs { { 'nccl', { 2, 4 } }, { 'shared-gpu', { 1, 5 } } } do
  local transport, devices = route[1], route[2]
  local function everyMode()
    local slices = traced(function()
      local list = zerosOn(devices)
      assert.equal(transport, nccl.createCommunicators(devices):transport())
      local plan = nccl.plan(function()
        nccl.allReduce(list)
        nccl.bcast(list)
      end)
      plan:run()
      for _, mode in ipairs { false, true, { overlap = true } } do
        nccl.allReduce(list, nil, mode)
        plan:run(mode)
      end
      nccl.synchronizeAll()
    end)
    local count = 0
    for _, slice in ipairs(slices) do
      assert.same({ true, 'finished' }, { slice.args.gpu, slice.args.outcome })
      count = count + #slice.args.calls
    end
    assert.equal(11, count)
    assert.is_true(standin.calls().cuGraphLaunch >= 3)
  end
  case('traces calls and graphs in every mode on ' .. transport, everyMode, SHARED)

  local function fewTimestamps()
    traced(function(folder)
      local list = zerosOn(devices)
      local function call(mode)
        nccl.allReduce(list, nil, mode)
      end
      local plan = nccl.plan(function()
        nccl.allReduce(list)
        nccl.bcast(list)
      end)
      local function graph(mode)
        plan:run(mode)
      end
      --- Each timestamp is read once, which ends its launch in the trace.
      local function timestampsOfTwo(launch, mode)
        awaitEnds(folder)
        local before = standin.calls().cuEventElapsedTime or 0
        list[1]:fill(1)
        launch(mode)
        launch(mode)
        nccl.synchronizeAll()
        awaitEnds(folder)
        return (standin.calls().cuEventElapsedTime or 0) - before
      end
      -- A plan's first run goes step by step, and its second makes the graph.
      graph()
      graph()
      for _, launch in ipairs { call, graph } do
        assert.equal(1, timestampsOfTwo(launch))
        assert.equal(4, timestampsOfTwo(launch, true))
        assert.equal(4, timestampsOfTwo(launch, { overlap = true }))
      end
      -- The program may now queue work of its own between the two.
      nccl.getStream(devices[1])
      assert.equal(2, timestampsOfTwo(call))
    end)
  end
  case('takes a timestamp only where the host cannot know the time on ' .. transport, fewTimestamps, SHARED)
end

case('traces a call that an abort ends as failed', function()
  local slices = traced(function()
    standin.allowRemoteRanks()
    local comm, t = nccl.init { id = nccl.getUniqueId(), rank = 1, size = 2, timeout = 0.3 }, nccl.zeros(4)
    comm:allReduce(t)
    standin.stall(0)
    raises(function()
      comm:allReduce(t)
    end, 'timeout')
  end)
  assert.same({ 'finished', 'failed' }, { slices[1].args.outcome, slices[2].args.outcome })
end)

case("goes on with the host's times where the driver gives none", function()
  local slices = traced(function()
    local input, output = zerosOn { 1 }, zerosOn { 1 }
    standin.fail('cuEventCreate', 1, 2)
    nccl.allReduce(input, output)
    assert.equal(1, standin.state().failures)
    standin.fail('cuEventElapsedTime', 1, 999)
    input[1]:fill(1)
    nccl.allReduce(input, output)
  end)
  assert.same({ 'finished', 'finished' }, { slices[1].args.outcome, slices[2].args.outcome })
  assert.equal(1, standin.state().failures)
end)

case("leaves a program's own capture whole, and out of the trace", function()
  local slices = traced(function()
    local list, streams = zerosOn { 1, 2 }, { nccl.getStream(1), nccl.getStream(2) }
    nccl.allReduce(list)
    standin.destroy(standin.capture(streams, function()
      nccl.allReduce(list, nil, true)
      -- Meanwhile the first call's times are read.
      core.sleep(0.1)
    end))
  end)
  assert.equal(1, #slices)
end)

return cases
