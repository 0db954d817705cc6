-- Drivers and launches that fail. Each case runs in a process of its own.
local assert = require 'luassert'
local awaitRelease = require 'spec.support.standin.await_release'
local core = require 'nccl.core'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local standin = require 'spec.support.standin.control'
local zerosOn = require 'spec.support.standin.zeros_on'

local cases, case = require('spec.support.standin.cases')()

local OUT_OF_MEMORY, STUB_LIBRARY, DRIVER_MISMATCH = 2, 34, 803
local UNHANDLED_CUDA_ERROR, SYSTEM_ERROR, REMOTE_ERROR = 1, 2, 6
local ALWAYS = 1000000

local function backend()
  nccl.backend()
end

case('raises for a driver that is there and fails, at every call, and runs on the CPU if told to', function()
  standin.fail('cuInit', 1, DRIVER_MISMATCH, ALWAYS)
  raises(backend, 'cuda', 'cuInit', 'CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)', 'LUA_NCCL_BACKEND=cpu')
  raises(function()
    nccl.zeros(1)
  end, 'cuda', '(803)')
  nccl.configure { backend = 'cpu' }
  assert.equal(3, nccl.tensor({ 1, 2 }):sum())
end)

case("names the toolkit's stub library", function()
  standin.fail('cuDriverGetVersion', 1, STUB_LIBRARY, ALWAYS)
  raises(backend, 'cuda', '(34)', 'stub')
end)

case('gives the number of a status that is newer than the module', function()
  standin.fail('cuStreamSynchronize', 1, 987)
  raises(function()
    nccl.zeros(1):totable()
  end, 'cuda', 'cuStreamSynchronize', '(987)')
end)

case('raises for a driver that is too old', function()
  standin.setDriver(11080, 4)
  raises(backend, 'unavailable', 'CUDA 11.8', '12.0')
end)

case('runs on the CPU where the driver shows no GPU', function()
  standin.setDriver(12040, 0)
  assert.equal('cpu', nccl.backend())
  assert.equal(3, nccl.tensor({ 1, 2 }):sum())
end)

case('raises where the driver shows no GPU and cuda is asked for', function()
  standin.setDriver(12040, 0)
  raises(backend, 'unavailable', 'shows no GPU')
end, { env = { LUA_NCCL_BACKEND = 'cuda' } })

case('makes no driver call on the cpu backend', function()
  assert.equal(2, nccl.allReduce({ nccl.tensor({ 1 }), nccl.tensor({ 1 }, { device = 2 }) })[2][1])
  assert.same({}, standin.calls())
end, { env = { LUA_NCCL_BACKEND = 'cpu' } })

case('tries an allocation again once, and then raises', function()
  standin.fail('cuMemAllocFromPoolAsync', 1, OUT_OF_MEMORY)
  local list = zerosOn { 2, 3 }
  assert.equal(1, standin.state().failures)
  standin.fail('cuMemAllocFromPoolAsync', 2, OUT_OF_MEMORY, ALWAYS)
  raises(function()
    nccl.allGather(list)
  end, 'out of memory', '48 bytes', 'CUDA_ERROR_OUT_OF_MEMORY')
  assert.same({ {}, 2 }, { standin.launches(), standin.state().allocations })
end)

case('raises at once for a GPU that has no room for a context', function()
  standin.fail('cuDevicePrimaryCtxRetain', 2, OUT_OF_MEMORY, ALWAYS)
  raises(function()
    nccl.createCommunicators { 1, 3 }
  end, 'out of memory', 'cuDevicePrimaryCtxRetain')
  assert.same({ {}, 0 }, { nccl.communicators, awaitRelease().communicators })
end)

case('closes the group and evicts its communicators when a launch inside it fails', function()
  local first, second = zerosOn { 1, 2 }, zerosOn { 4, 3 }
  local function both()
    nccl.group(function()
      nccl.allReduce(first)
      nccl.bcast(second)
    end)
  end
  local comm = nccl.createCommunicators { 1, 2 }
  standin.fail('ncclBroadcast', 2, SYSTEM_ERROR)
  raises(both, 'nccl', 'ncclBroadcast failed with ncclSystemError (2)')
  assert.same({ {}, {}, 0 }, { nccl.communicators, standin.launches(), standin.state().groups })
  raises(function()
    comm:allReduce(first)
  end, 'closed', 'ncclBroadcast')
  assert.equal(0, awaitRelease().communicators)
  both()
  assert.equal(4, #standin.launches())
end)

-- Ways to learn that a launch on `list` has failed.
local WAITS = {
  {
    'a blocking call',
    function(list)
      nccl.allReduce(list)
    end,
  },
  {
    'work:wait',
    function(list)
      select(2, nccl.allReduce(list, { overlap = true })):wait()
    end,
  },
  {
    'a read',
    function(list)
      nccl.allReduce(list, nil, true)
      list[2]:totable()
    end,
  },
  {
    'a read of a copy on another GPU',
    function(list)
      nccl.allReduce(list, { overlap = true })
      list[2]:to({ device = 1 }):totable()
    end,
  },
}

local function recovers(list)
  assert.same({}, nccl.communicators)
  standin.launches()
  nccl.allReduce(list)
  assert.equal(#list, #standin.launches())
  assert.equal(#list, standin.calls().ncclCommAbort)
end

for _, wait in ipairs(WAITS) do
  case(("raises a failure on NCCL's own threads in %s, and recovers"):format(wait[1]), function()
    local list = zerosOn { 4, 2, 3 }
    standin.stall(SYSTEM_ERROR)
    local _, message = pcall(wait[2], list)
    assert.matches('ncclSystemError %(2%).*%[nccl%]$', message)
    recovers(list)
  end)
end

for _, stall in ipairs {
  { 'NCCL has lost a peer', REMOTE_ERROR, 'peer lost', 'ncclRemoteError' },
  { 'NCCL cannot be asked', 0, 'nccl', 'ncclCommGetAsyncError', failing = 'ncclCommGetAsyncError' },
  { 'the time is up', 0, 'timeout', 'allReduce', env = { LUA_NCCL_TIMEOUT = '1' } },
} do
  case(('aborts a launch that has stalled when %s'):format(stall[1]), function()
    local list = zerosOn { 4, 2 }
    standin.stall(stall[2])
    if stall.failing then
      standin.fail(stall.failing, 1, SYSTEM_ERROR)
    end
    raises(function()
      nccl.allReduce(list)
    end, stall[3], stall[4])
    recovers(list)
  end, stall)
end

case('aborts a launch that has stalled when told to, with its tensors already freed', function()
  local comm, list = nccl.createCommunicators { 2, 4 }, zerosOn { 2, 4 }
  standin.stall(0)
  local _, work = comm:allReduce(list, { overlap = true })
  assert.is_false(work:wait(0.01))
  list[1]:free()
  list[2]:free()
  comm:abort()
  raises(function()
    work:wait()
  end, 'closed', 'aborted')
  local state = standin.state()
  assert.same({ 0, 0 }, { state.communicators, state.allocations })
end)

case('says that the outputs of a failed call are unspecified, and leaves them readable', function()
  local list = zerosOn { 1, 2 }
  standin.stall(SYSTEM_ERROR)
  raises(function()
    nccl.allReduce(list)
  end, 'nccl', 'outputs of unfinished calls are unspecified')
  assert.equal(6, #list[1]:totable())
end)

case('does not abort a communicator while a launch is blocked inside it', function()
  standin.allowRemoteRanks()
  local comm, t = nccl.init { id = nccl.getUniqueId(), rank = 1, size = 2, timeout = 0.5 }, nccl.zeros(4)
  comm:allReduce(t)
  standin.stall(0)
  comm:allReduce(t, nil, true)
  standin.block()
  raises(function()
    comm:allReduce(t)
  end, 'timeout', 'allReduce')
  assert.equal(0, awaitRelease().communicators)
  assert.equal(1, standin.calls().ncclCommRevoke)
end)

case('makes a new communicator only once a failed one has been aborted', function()
  standin.allowRemoteRanks()
  local function join()
    return nccl.init { id = nccl.getUniqueId(), rank = 1, size = 2 }
  end
  local failed = join()
  standin.slowAbort(200)
  failed:abort()
  local comm = join()
  assert.equal(1, standin.state().communicators)
  comm:close()
end)

case('waits at its exit for a kernel of NCCL 2.18, which is slow to notice an abort #slow', function()
  standin.allowRemoteRanks()
  standin.setNccl(21803)
  local comm, t = nccl.init { id = nccl.getUniqueId(), rank = 1, size = 2 }, nccl.zeros(4)
  comm:allReduce(t)
  standin.slowAbort(4000)
  standin.stall(0)
  comm:allReduce(t, nil, true)
  -- The stand-in complains on standard error if the exit does not wait.
  os.exit(0)
end)

case('waits at its exit for the abort of a communicator within the process', function()
  local comm = nccl.createCommunicators { 2, 4 }
  local list = zerosOn { 2, 4 }
  comm:allReduce(list)
  standin.slowAbort(300)
  standin.stall(SYSTEM_ERROR)
  comm:allReduce(list, nil, true)
  -- The stand-in complains on standard error if the exit comes in the middle of that abort.
  while not standin.calls().ncclCommAbort do
    core.sleep(0.001)
  end
  os.exit(0)
end)

case('counts the cached communicators when NCCL has no memory for another', function()
  for _, devices in ipairs { { 1, 2, 3 }, { 2, 3, 1 }, { 3, 1, 2 } } do
    nccl.allReduce(zerosOn(devices))
  end
  standin.fail('ncclCommInitRank', 1, UNHANDLED_CUDA_ERROR)
  raises(function()
    nccl.allReduce(zerosOn { 3, 2, 1 })
  end, 'nccl', 'has 3 communicators', 'nccl.clearCommunicators()')
end)

case('stays level over many communicators that fail or are aborted', function()
  local levels = {}
  for round = 1, 12 do
    local comm, list = nccl.createCommunicators { 3, 4 }, zerosOn { 3, 4 }
    comm:allReduce(list, { overlap = true })
    if round % 2 == 0 then
      standin.fail('ncclGroupEnd', 1, SYSTEM_ERROR)
      assert.is_false(pcall(comm.allReduce, comm, list))
    end
    comm:abort()
    list[1]:free()
    list[2]:free()
    collectgarbage()
    levels[round] = standin.state()
  end
  assert.same(levels[4], levels[12])
end)

-- The stand-in itself must notice what the other cases rely on it for.

case('is caught writing to an overlapped tensor through a pointer kept from before', function()
  local list = zerosOn { 1, 2 }
  local pointer = list[2]:data()
  nccl.allReduce(list, { overlap = true })
  standin.touch(1, nccl.getStream(2), pointer)
end, { misuse = 'is not ordered after' })

case('is caught using memory that has been freed', function()
  local t = nccl.zeros(4)
  local alias = nccl.wrap(t:data(), { shape = 4 })
  t:free()
  assert.is_false(pcall(alias.zero, alias))
end, { misuse = 'outside a live allocation' })

case("is caught using another GPU's stream", function()
  standin.touch(0, nccl.getStream(2), nccl.zeros(4):data())
end, { misuse = "the stream is GPU 1's, but the context is GPU 0's" })

return cases
