-- Registered tensors on NCCL. Each case runs in a process of its own.
local assert = require 'luassert'
local awaitRelease = require 'spec.support.standin.await_release'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local standin = require 'spec.support.standin.control'
local zerosOn = require 'spec.support.standin.zeros_on'

local cases, case = require('spec.support.standin.cases')()

local UNHANDLED_CUDA_ERROR, SYSTEM_ERROR = 1, 2
local MIB = 2 ^ 20

local function join(timeout)
  standin.mirrorRemoteRanks()
  return nccl.init { id = nccl.getUniqueId(), rank = 1, size = 2, timeout = timeout }
end

--- The windows, the registered buffers and the allocations that are live.
local function held()
  local state = standin.state()
  return { state.windows, state.buffers, state.allocations }
end

for _, variant in ipairs {
  { 'a window', 23007, {}, { 3, 0, 3 } },
  { 'a window under NCCL_COMM_BLOCKING=0', 23007, { NCCL_COMM_BLOCKING = '0' }, { 3, 0, 3 } },
  { 'a registered buffer where NCCL makes no window', 23007, { NCCL_WIN_ENABLE = '0' }, { 0, 3, 3 } },
  { "a registered buffer where a window's kernels cannot be aborted", 22903, {}, { 0, 3, 3 } },
  { 'ordinary memory where NCCL registers nothing', 22803, { NCCL_LOCAL_REGISTER = '0' }, { 0, 0, 3 } },
} do
  case(('gets %s from comm:zeros, and gives all back'):format(variant[1]), function()
    standin.setNccl(variant[2])
    local comm = nccl.createCommunicators { 3, 1, 4 }
    local list = comm:zeros(6)
    assert.same(variant[4], held())
    assert.equal(3, standin.totals().kernels)
    for rank, device in ipairs { 3, 1, 4 } do
      assert.same({ device, true }, { list[rank]:getDevice(), list[rank]:isRegistered() })
    end
    for _, mode in ipairs { false, true, { overlap = true } } do
      comm:allReduce(list, nil, mode)
    end
    for _, t in ipairs(list) do
      t:free()
    end
    comm:close()
    awaitRelease()
    assert.same({ 0, 0, 0 }, held())
  end, { env = variant[3] })
end

for _, variant in ipairs { { 'a window', {} }, { 'a registered buffer', { NCCL_WIN_ENABLE = '0' } } } do
  case(('gives NCCL no send or receive on %s, since the other end may be ordinary'):format(variant[1]), function()
    local lists, world = nccl.createCommunicators { 1, 2 }, join()
    local list, t = lists:zeros(6), world:zeros(6)
    local function calls()
      lists:gather(list)
      lists:allToAll(list)
      lists:allGatherV(list)
      world:send(t:narrow(1, 2, 5), 2)
      world:recv(t, 2)
      t:mul(2)
    end
    calls()
    local plan = nccl.plan(calls)
    for _, mode in ipairs { false, true, { overlap = true } } do
      plan:run(mode)
    end
    assert.is_true(standin.calls().cuGraphLaunch > 0)
  end, { env = variant[2] })
end

case('gets ordinary memory for a list from an NCCL whose kernels use the buffers of other GPUs', function()
  standin.setNccl(22203)
  local comm = nccl.createCommunicators { 1, 2 }
  comm:allToAll(comm:zeros(6))
  assert.equal(0, standin.state().buffers)
end)

case('gets ordinary memory on all GPUs if one cannot allocate or register', function()
  local comm = nccl.createCommunicators { 1, 2 }
  standin.fail('ncclMemAlloc', 2, UNHANDLED_CUDA_ERROR)
  local first = comm:zeros(6)
  assert.same({ 0, 0, 2 }, held())
  standin.setVariable('NCCL_WIN_ENABLE', 0)
  standin.fail('ncclCommRegister', 2, SYSTEM_ERROR)
  local second = comm:zeros(6)
  assert.same({ 0, 0, 4 }, held())
  comm:allReduce(first, second)
end)

case('raises for a tensor that no GPU has room for, and goes on', function()
  local comm = join()
  raises(function()
    comm:zeros(2 ^ 29)
  end, 'out of memory')
  assert.is_true(comm:zeros(4):isRegistered())
  assert.equal(1, standin.state().windows)
end)

case('fails the communicator when a window cannot be made, and says how to do without', function()
  local comm = nccl.createCommunicators { 1, 2 }
  standin.fail('ncclCommWindowRegister', 2, SYSTEM_ERROR)
  raises(function()
    comm:zeros(6)
  end, 'nccl', 'ncclCommWindowRegister', 'NCCL_WIN_ENABLE=0')
  comm:abort()
  assert.same({ 0, { 0, 0, 0 } }, { awaitRelease().communicators, held() })
end)

case('has a deadline on the making of a window', function()
  local comm = join(0.3)
  standin.holdWindows(true)
  raises(function()
    comm:zeros(6)
  end, 'timeout', 'register')
  assert.is_nil(standin.calls().ncclCommAbort)
  standin.holdWindows(false)
  assert.equal(0, awaitRelease().communicators)
end)

case('frees a registered tensor without a call to NCCL, and deregisters it when it makes another', function()
  local comm = join()
  local t, other = comm:zeros(6), nccl.zeros(6)
  comm:allReduce(t, { overlap = true })
  local before = standin.calls()
  t:free()
  local after = standin.calls()
  assert.same({}, { after.ncclMemFree, after.ncclCommWindowDeregister })
  assert.equal(before.cuStreamSynchronize, after.cuStreamSynchronize)
  assert.equal(before.cuEventSynchronize, after.cuEventSynchronize)
  -- The stand-in's work ends only when it has been asked about several times.
  for _ = 1, 4 do
    t = comm:zeros(6)
    other:copy(t)
    t:free()
  end
  assert.is_true(standin.calls().ncclMemFree >= 2)
  assert.equal(standin.calls().ncclMemFree, standin.calls().ncclCommWindowDeregister)
end)

--- The most windows that there are while `count` tensors are made and left to the collector.
local function mostWindows(comm, count)
  local most = 0
  -- With this much in its heap, Lua would not collect by itself.
  local ballast = ('x'):rep(16 * MIB)
  for _ = 1, count do
    comm:zeros(6)
    most = math.max(most, standin.state().windows)
  end
  return #ballast > 0 and most
end

case('stays level over 10,000 registered lists that it leaves to the collector', function()
  assert.is_true(mostWindows(nccl.createCommunicators { 1, 2 }, 10000) < 100)
  assert.equal(20000, standin.calls().ncclCommWindowRegister)
end)

-- Each of a rank's hidden calls takes the stand-in a millisecond.
case("stays level over a rank's registered tensors too", function()
  assert.is_true(mostWindows(join(), 200) < 100)
  assert.equal(200, standin.calls().ncclCommWindowRegister)
end)

for _, ending in ipairs { 'close', 'abort' } do
  case(('keeps a registered tensor after the %s of its communicator'):format(ending), function()
    local comm = nccl.createCommunicators { 1, 2 }
    local list = comm:zeros(2)
    list[2]:copy(nccl.tensor { 4, 5 })
    comm[ending](comm)
    awaitRelease()
    assert.equal(ending == 'close' and 2 or nil, standin.calls().ncclCommWindowDeregister)
    assert.same({ 4, 5 }, list[2]:totable())
    nccl.allReduce({ list[2], list[1] }, { overlap = true })
    collectgarbage()
    list[1]:free()
    list[2]:free()
    assert.same({ 0, 0, 0 }, held())
  end)
end

case('frees a tensor that has outlived its communicator only when that cannot wait for another process', function()
  local old = join()
  local t = old:zeros(600 * MIB, { dtype = 'uint8' })
  old:close()
  awaitRelease()
  local comm, u = join(), nccl.zeros(4)
  comm:allReduce(u)
  standin.stall(0)
  comm:allReduce(u, nil, true)
  t:free()
  assert.is_nil(standin.calls().ncclMemFree)
  comm:abort()
  awaitRelease()
  standin.fail('cuMemAllocFromPoolAsync', 1, 2)
  nccl.empty(600 * MIB, { dtype = 'uint8' })
  assert.equal(1, standin.calls().ncclMemFree)
end)

case("takes a registered tensor out of its peers' reach once a call has failed", function()
  local comm = join(0.3)
  local t = comm:zeros(3):copy(nccl.tensor { 1, 2, 3 })
  local address, view = t:data(), t:narrow(1, 2, 2)
  comm:allReduce(t)
  standin.stall(0)
  raises(function()
    comm:allReduce(t)
  end, 'timeout')
  assert.same({ 1, 2, 3 }, t:totable())
  standin.writeAsPeer()
  assert.same({ { 2, 3 }, true }, { view:totable(), t:data() == address })
  assert.equal(3, standin.calls().cuMemMap)
  -- The old memory goes with its alias, just after the communicator.
  collectgarbage()
  for _ = 1, 500 do
    if standin.state().allocations > 1 then
      require('nccl.core').sleep(0.01)
    end
  end
  assert.same({ 0, 0, 1 }, held())
end)

case('tries that again after a lack of memory, and refuses the tensor after a failure of the driver', function()
  local comm = join()
  local t, u = comm:zeros(3), comm:zeros(3)
  comm:abort()
  standin.fail('ncclMemAlloc', 1, UNHANDLED_CUDA_ERROR, 2)
  raises(function()
    t:totable()
  end, 'out of memory')
  assert.equal(3, #t:totable())
  standin.fail('cuMemMap', 1, 999)
  for _ = 1, 2 do
    raises(function()
      u:totable()
    end, 'cuda', 'cuMemMap')
  end
end)

case("goes on with a plan on another communicator's tensor, once that one has failed", function()
  local maker = join()
  local comm, list = nccl.createCommunicators { 1, 2 }, { maker:zeros(4), nccl.zeros(4, { device = 2 }) }
  local plan = nccl.plan(function()
    comm:allReduce(list)
  end)
  for _ = 1, 3 do
    plan:run()
  end
  maker:abort()
  local launches = standin.calls().cuGraphLaunch
  plan:run()
  assert.equal(launches + 2, standin.calls().cuGraphLaunch)
end)

case('gives NCCL no average on a window, for which it may have no kernel', function()
  local comm = nccl.createCommunicators { 1, 2 }
  local inputs, outputs, small = comm:zeros(MIB / 4), comm:zeros(MIB / 4), comm:zeros(6)
  local ordinary = zerosOn({ 1, 2 }, MIB / 4)
  standin.launches()
  local kernels = standin.totals().kernels
  comm:allReduce(inputs, outputs, { op = 'avg' })
  comm:allReduce(ordinary, { op = 'avg' })
  comm:allReduce(small, { op = 'avg' })
  nccl.group(function()
    comm:allReduce(inputs, { op = 'avg' })
    comm:allReduce(outputs, { op = 'avg' })
  end)
  assert.same({ 10, 0 }, { #standin.launches(), standin.totals().kernels - kernels })
  -- For one large call in place, each rank scales its own tensor, and NCCL sums.
  comm:allReduce(inputs, { op = 'avg' })
  assert.same({ 2, 2 }, { #standin.launches(), standin.totals().kernels - kernels })
end)

case('runs a plan on windows, and frees them after it', function()
  local comm = nccl.createCommunicators { 1, 2 }
  local list = comm:zeros(6)
  local plan = nccl.plan(function()
    comm:allReduce(list)
  end)
  for _ = 1, 3 do
    plan:run(true)
  end
  list[1]:free()
  list[2]:free()
  comm:zeros(1)
  assert.equal(4, standin.state().windows)
  plan:free()
  collectgarbage()
  comm:close()
  assert.same({ 0, { 0, 0, 0 } }, { awaitRelease().graphs, held() })
end)

return cases
