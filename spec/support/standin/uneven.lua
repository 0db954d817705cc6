-- The uneven calls on NCCL, whose stand-in moves bytes and reduces none. Each case runs in a process of its own.
local assert = require 'luassert'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local standin = require 'spec.support.standin.control'
local uneven = require 'spec.support.uneven'

local cases, case = require('spec.support.standin.cases')()

local DEVICES = { 3, 1, 4 }
local MODES = { false, true, { overlap = true } }

local function join(check)
  standin.mirrorRemoteRanks()
  return nccl.init { id = nccl.getUniqueId(), rank = 1, size = 2, check = check }
end

--- Each rank's input. In registered memory it starts at an offset of the rank's own.
local function inputsOf(comm, call, bytes, isRegistered)
  local rooms = isRegistered and comm:zeros { 64, call.width }
  local inputs = {}
  for rank, device in ipairs(DEVICES) do
    local rows = uneven.inputRows(call, rank)
    local input = nccl.fromBytes(bytes[rank], { shape = { rows, call.width }, dtype = call.dtype, device = device })
    inputs[rank] = rooms and rooms[rank]:narrow(1, rank, rows):copy(input) or input
  end
  return call.name == 'scatterV' and inputs[call.root] or inputs
end

local function checkOutputs(call, bytes, outputs)
  for rank in ipairs(DEVICES) do
    local expected = uneven.expected(call, bytes, rank)
    if expected then
      assert.equal(expected, (call.name == 'gatherV' and outputs or outputs[rank]):bytes())
    end
  end
end

for _, name in ipairs(uneven.collectives) do
  case(('pairs the ranks of %s for every spread of counts, alone and in a graph'):format(name), function()
    local comm = nccl.createCommunicators(DEVICES)
    for _, spread in ipairs(uneven.spreads) do
      for _, isRegistered in ipairs { false, true } do
        local call = { name = name, dtype = 'float32', op = 'sum', width = 2, root = uneven.rooted[name] and 2 or nil }
        call.counts = uneven.counts(name, spread[2], 2, #DEVICES)
        local bytes = uneven.inputs(call)
        local inputs, outputs = inputsOf(comm, call, bytes, isRegistered), nil
        local function make()
          outputs = uneven.make(comm, name, inputs, uneven.splits[name] and call.counts or nil, { root = call.root })
        end
        standin.launches()
        make()
        local launches = standin.launches()
        local hasSends = table.concat(launches):find('Send')
        if hasSends then
          checkOutputs(call, bytes, outputs)
        end
        local plan, graphLaunches = nccl.plan(make), standin.calls().cuGraphLaunch
        table.sort(launches)
        for _, mode in ipairs(MODES) do
          plan:run(mode)
          local replayed = standin.launches()
          table.sort(replayed)
          assert.same(launches, replayed)
        end
        assert.equal(#launches > 0, standin.calls().cuGraphLaunch ~= graphLaunches)
        if hasSends then
          checkOutputs(call, bytes, outputs)
        end
        plan:free()
      end
    end
  end)
end

case('sends the empty parts of an uneven call too, so that every peer is connected', function()
  local comm = join()
  comm:allToAllV(nccl.zeros { 0, 2 }, { 0, 0 }, { incoming = { 0, 3 } })
  assert.same({
    'Send rank 0 gpu 0 count 0 peer 0',
    'Recv rank 0 gpu 0 count 0 peer 0',
    'Send rank 0 gpu 0 count 0 peer 1',
    'Recv rank 0 gpu 0 count 6 peer 1',
  }, standin.launches())
end)

case('makes reduceScatterV a reduce to each rank that gets rows, unless the counts are equal', function()
  local comm, t = join(), nccl.zeros { 4, 2 }
  comm:reduceScatterV(t, { 1, 3 }, { output = t:narrow(1, 1, 1) })
  comm:reduceScatterV(t, { 0, 4 })
  comm:reduceScatterV(t, { 2, 2 })
  assert.same({
    'Reduce rank 0 gpu 0 count 2 root 0',
    'Reduce rank 0 gpu 0 count 6 root 1',
    'Reduce rank 0 gpu 0 count 8 root 1',
    'ReduceScatter rank 0 gpu 0 count 4',
  }, standin.launches())
end)

case("gives NCCL a group's own sends after those of its collectives, wherever they stand", function()
  local comm, t, u = join(), nccl.zeros(2), nccl.zeros(5)
  nccl.group(function()
    comm:send(u, 2)
    comm:gatherV(t, { root = 2, incoming = { 2, 1 } })
  end)
  assert.same({ 'Send rank 0 gpu 0 count 2 peer 1', 'Send rank 0 gpu 0 count 5 peer 1' }, standin.launches())
end)

case('gives NCCL 2.18 the collectives, the sends to self and the other sends of a group apart', function()
  standin.setNccl(21803)
  local comm, t = join(), nccl.zeros(2)
  local function step()
    nccl.group(function()
      comm:allToAll(nccl.zeros(2), nccl.zeros(2))
      comm:allReduce(t)
      comm:allToAll(nccl.zeros(4), nccl.zeros(4))
    end)
  end
  -- Only the first may connect, and so runs on a thread of its own.
  for _ = 1, 2 do
    step()
    local order = table.concat(standin.launches(), ','):gsub(' rank 0 gpu 0 count', '')
    assert.equal(
      'AllReduce 2,'
        .. 'Send 1 peer 0,Recv 1 peer 0,Send 2 peer 0,Recv 2 peer 0,'
        .. 'Send 1 peer 1,Recv 1 peer 1,Send 2 peer 1,Recv 2 peer 1',
      order
    )
  end
end)

case("gives NCCL 2.18 a group's collectives before its sends, whatever their communicators", function()
  standin.setNccl(21803)
  local comms, t, u = { join(), join() }, nccl.zeros(2), nccl.zeros(5)
  for first = 1, 2 do
    nccl.group(function()
      comms[first]:send(u, 2)
      comms[3 - first]:allReduce(t)
    end)
    assert.same({ 'AllReduce rank 0 gpu 0 count 2', 'Send rank 0 gpu 0 count 5 peer 1' }, standin.launches())
  end
end)

case('gives NCCL 2.18 those apart in a graph too', function()
  standin.setNccl(21803)
  local comm, sums, inputs, outputs = nccl.createCommunicators { 1, 2 }, {}, {}, {}
  for rank = 1, 2 do
    sums[rank], outputs[rank] = nccl.zeros(2, { device = rank }), nccl.zeros(2, { device = rank })
    inputs[rank] = nccl.tensor({ 10 * rank + 1, 10 * rank + 2 }, { device = rank })
  end
  local plan = nccl.plan(function()
    nccl.group(function()
      comm:allReduce(sums)
      comm:allToAll(inputs, outputs)
    end)
  end)
  plan:run()
  outputs[1]:fill(0)
  plan:run()
  assert.same({ 11, 21 }, outputs[1]:totable())
  assert.equal(2, standin.calls().cuGraphLaunch)
end)

case('exchanges the counts of an uneven call through NCCL', function()
  local comm, t = join(), nccl.tensor { 1, 2, 3 }
  local all, incoming = comm:allGatherV(t)
  assert.same({ { 1, 2, 3, 1, 2, 3 }, { 3, 3 } }, { all:totable(), incoming })
  all, incoming = comm:allToAllV(t, { 1, 2 })
  assert.same({ { 1, 2, 3 }, { 1, 2 } }, { all:totable(), incoming })
end)

case('compares the counts of allToAllV under check, before any row is sent', function()
  local comm, t = join(true), nccl.tensor { 1, 2, 3 }
  assert.same({ 1, 2, 3 }, comm:allToAllV(t, { 1, 2 }, { incoming = { 1, 2 } }):totable())
  standin.launches()
  raises(function()
    comm:allToAllV(t, { 1, 2 }, { incoming = { 1, 5 } })
  end, 'mismatch', 'rank 1 has counts[2] = 2, but rank 2 has incoming[1] = 5')
  assert.not_matches('count 5 ', table.concat(standin.launches(), ' '))
end)

return cases
