-- Files and Lua values on the stand-in's GPUs. Each case runs in a process of its own.
local assert = require 'luassert'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local shell = require 'spec.support.shell'
local standin = require 'spec.support.standin.control'

local cases, case = require('spec.support.standin.cases')()

local OUT_OF_MEMORY, ALWAYS = 2, 1000000
-- Two chunks of pinned memory.
local BYTES = ('0123456789a'):rep(400000)

case('saves, loads and reads GPU tensors through one block of pinned memory', function()
  local path, t = os.tmpname(), nccl.fromBytes(BYTES, { dtype = 'uint8', device = 2 })
  local blocks, copies = standin.state().pinned, standin.totals().pinnedCopies
  nccl.save(path, { t = t })
  local loaded, slice = nccl.load(path, { device = 3 }).t, nccl.open(path):read('t', { first = 2 })
  os.remove(path)
  assert.same({ 1, 6 }, { standin.state().pinned - blocks, standin.totals().pinnedCopies - copies })
  assert.is_true(loaded:bytes() == BYTES and slice:bytes() == BYTES:sub(2))
end)

case('names a file that is cut off in the middle of a long read onto a GPU', function()
  local path = os.tmpname()
  nccl.save(path, { t = nccl.fromBytes(BYTES, { dtype = 'uint8' }) })
  local file = nccl.open(path)
  shell.output { 'truncate', '--size=3000000', path }
  os.remove(path)
  raises(function()
    file:read('t')
  end, 'io', 'cut off')
end)

case('saves and loads GPU tensors when no memory can be pinned', function()
  local path, t = os.tmpname(), nccl.fromBytes(BYTES, { dtype = 'uint8' })
  standin.fail('cuMemHostAlloc', 1, OUT_OF_MEMORY, ALWAYS)
  nccl.save(path, { t = t })
  local loaded = nccl.load(path).t
  os.remove(path)
  assert.is_true(loaded:bytes() == BYTES)
end)

case('loads and reads into pinned memory if it asks', function()
  local path, onGpu, pinned = os.tmpname(), nccl.tensor { 1, 2 }, { device = 'cpu', pinned = true }
  nccl.save(path, { t = onGpu })
  local loaded, read = nccl.load(path, pinned).t, nccl.open(path):read('t', pinned)
  os.remove(path)
  local before = standin.totals().pinnedCopies
  onGpu:copy(loaded):copy(read)
  assert.equal(before + 2, standin.totals().pinnedCopies)
  assert.same({ { 1, 2 }, { 1, 2 } }, { loaded:totable(), read:totable() })
end)

case("makes no call for a Lua value beside PyTorch's ranks", function()
  local comm = nccl.init { peers = 'torch' }
  for _, name in ipairs { 'bcast', 'allGather', 'gather', 'scatter', 'send', 'recv' } do
    raises(function()
      comm[name .. 'Object'](comm, 1)
    end, 'invalid argument', "PyTorch's ranks")
  end
  assert.same({}, comm:recent())
end, { env = { RANK = '0', WORLD_SIZE = '1' } })

return cases
