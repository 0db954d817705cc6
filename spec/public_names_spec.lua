-- A public name is a promise, so adding or dropping one must be a change to this file.
local nccl = require 'nccl'
local shell = require 'spec.support.shell'

local COLLECTIVES = 'allReduce reduce bcast broadcast allGather reduceScatter gather scatter allToAll '

local PUBLIC = {
  nccl = COLLECTIVES .. [[
    _VERSION errorKind configure backend getDeviceCount getDevice setDevice withDevice synchronize synchronizeAll
    getStream setStream getMemoryUsage stats version isAvailable tensor zeros empty fromBytes copy group describe
    communicators createCommunicators clearCommunicators init getUniqueId wrap fromDLPack save load flatten Buckets
    KVStore]],
  tensor = [[
    dtype type getDevice nElement numel dim size elementSize isContiguous totable bytes data view narrow select fill
    zero copy add mul div cmul resize resizeAs clone to sum min max norm dot equal isFinite free toDLPack]],
  comm = COLLECTIVES
    .. 'size devices transport handle close abort recent rank localRank device barrier send recv split',
  work = 'wait done',
}

local function set(words)
  local names = {}
  for name in words:gmatch('%S+') do
    names[name] = true
  end
  return names
end

local annotations = shell.output { 'sh', '-c', 'cat lua/nccl/meta/*.lua' }

local function annotated(owner)
  local names = {}
  for _, pattern in ipairs { '\nfunction ' .. owner .. '[.:](%w+)', '\n' .. owner .. '%.(%w+) =' } do
    for name in annotations:gmatch(pattern) do
      names[name] = true
    end
  end
  for fields in annotations:gmatch('@class ' .. owner .. '(\n.-)local') do
    for name in fields:gmatch('@field ([%w_]+)') do
      names[name] = true
    end
  end
  return names
end

-- Methods sit in a table that is `__index`, or that an upvalue of it holds.
local function methodsOf(object, known)
  local index = debug.getmetatable(object).__index
  if type(index) == 'table' then
    return index
  end
  local _, held = debug.getupvalue(index, 2)
  for _, candidate in pairs(held or {}) do
    if type(candidate) == 'table' and rawget(candidate, known) == object[known] then
      return candidate
    end
  end
end

local function keys(members)
  local names = {}
  for name in pairs(members) do
    names[name] = not name:find('^__') or nil
  end
  return names
end

describe('the public names', function()
  it('of the module are these and no others', function()
    assert.same(set(PUBLIC.nccl), keys(nccl))
  end)

  local objects = {
    tensor = nccl.zeros(1),
    comm = nccl.createCommunicators(1),
    work = select(2, nccl.allReduce({ nccl.zeros(1) }, nil, true)),
  }
  for owner, object in pairs(objects) do
    it(('of a %s all exist'):format(owner), function()
      for name in pairs(set(PUBLIC[owner])) do
        assert.is_function(object[name], name)
      end
    end)

    if owner == 'tensor' and _VERSION == 'Lua 5.1' and not rawget(_G, 'jit') then
      pending('of a tensor are no others (this Lua hides the upvalues of C functions)')
    else
      it(('of a %s are no others'):format(owner), function()
        assert.same(set(PUBLIC[owner]), keys(methodsOf(object, PUBLIC[owner]:match('%S+'))))
      end)
    end
  end

  it('of buckets and of a store are these and no others', function()
    assert.same(set 'ready wait', keys(methodsOf(nccl.Buckets(objects.comm, { { nccl.zeros(1) } }), 'ready')))
    assert.same(
      set 'init push pull pushPull setUpdater owner sync',
      keys(methodsOf(nccl.KVStore(objects.comm), 'push'))
    )
  end)

  for owner, words in pairs(PUBLIC) do
    it(('of %s are the ones that are annotated'):format(owner), function()
      assert.same(set(words), annotated(owner))
    end)
  end
end)
