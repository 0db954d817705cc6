-- The stated limits on shapes, nesting and numbers of things.
local child = require 'spec.support.child'
local lists = require 'spec.support.lists'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local route = require 'spec.support.route'

local function repeated(value, count)
  local list = {}
  for i = 1, count do
    list[i] = value
  end
  return list
end

-- Every call that takes a shape, as a function that returns the shape which came of it.
local TAKE_SHAPES = {
  zeros = function(shape)
    return nccl.zeros(shape):size()
  end,
  empty = function(shape)
    return nccl.empty(shape):size()
  end,
  fromBytes = function(shape)
    return nccl.fromBytes('', { shape = shape }):size()
  end,
  view = function(shape)
    return nccl.zeros(0):view(shape):size()
  end,
  resize = function(shape)
    return nccl.zeros(1):resize(shape):size()
  end,
  wrap = function(shape)
    local owner = nccl.zeros(1, { device = 0 })
    return nccl.wrap(owner:data(), { shape = shape, device = 0, owner = owner }):size()
  end,
  describe = function(shape)
    return nccl.describe('allReduce', { ranks = 2, shape = shape }).outputShape
  end,
}

local function refusal(f, ...)
  local ok, message = pcall(f, ...)
  assert.is_false(ok)
  assert.equal('invalid argument', nccl.errorKind(message), message)
  return message
end

describe('a shape', function()
  for name, take in pairs(TAKE_SHAPES) do
    it('has at most 16 dimensions in ' .. name, function()
      local shape = repeated(1, 16)
      shape[16] = 0
      assert.same(shape, take(shape))
      shape[17] = 1
      assert.truthy(refusal(take, shape):find('16', 1, true))
      refusal(take, repeated(1, 100000))
    end)

    it('has at most 2^48 elements in ' .. name .. ', and no product wraps', function()
      assert.same({ 2 ^ 24, 0, 2 ^ 24 }, take { 2 ^ 24, 0, 2 ^ 24 })
      for _, shape in ipairs {
        { 2 ^ 48 + 1 },
        { 2 ^ 24, 2 ^ 24 + 1 },
        { 2 ^ 32, 2 ^ 32 },
        { 2 ^ 32, 2 ^ 32, 0 },
        { 2 ^ 62 },
        { 2 ^ 64 },
        repeated(16, 16),
      } do
        refusal(take, shape)
      end
    end)
  end

  it('of an output is held to the same limit', function()
    raises(function()
      nccl.allGather(lists.zeros(2, { 2 ^ 48, 0 }))
    end, 'invalid argument', '2^48')
    raises(function()
      nccl.describe('allGather', { ranks = 65536, shape = 2 ^ 48 })
    end, 'invalid argument', '2^48')
  end)

  it('of countless empty rows prints, and is refused as tables', function()
    local rows = nccl.zeros { 2 ^ 40, 0 }
    assert.is_true(#tostring(rows) < 1000)
    raises(function()
      rows:totable()
    end, 'invalid argument', 'limit')
  end)

  it('gives no row past its end, however large the numbers', function()
    local t = nccl.zeros { 4, 2 }
    for _, huge in ipairs { 2 ^ 31, 2 ^ 32 + 1, 2 ^ 53, 2 ^ 63, 2 ^ 64 } do
      refusal(t.narrow, t, 1, 2, huge)
      refusal(t.narrow, t, 1, huge, 1)
      refusal(t.select, t, 1, huge)
    end
  end)
end)

describe('nested tables', function()
  local function nested(depth, width)
    local values = 7
    for _ = 1, depth do
      values = repeated(values, width or 1)
    end
    return values
  end

  it('may be 16 deep', function()
    assert.same(nested(16), nccl.tensor(nested(16)):totable())
    for _, depth in ipairs { 17, 100000 } do
      assert.truthy(refusal(nccl.tensor, nested(depth)):find('16', 1, true))
    end
  end)

  it('may not contain themselves', function()
    local first, later = {}, { { 1 }, {} }
    first[1], later[2][1] = first, later
    assert.truthy(refusal(nccl.tensor, first):find('itself', 1, true))
    assert.truthy(refusal(nccl.tensor, later):find('values[2][1]', 1, true))
    for _, name in ipairs { 'zeros', 'allReduce', 'createCommunicators', 'flatten' } do
      refusal(nccl[name], first)
    end
  end)

  it('that share their rows to stand for too many elements are not walked', function()
    refusal(nccl.tensor, nested(4, 2 ^ 11))
    refusal(nccl.tensor, nested(16, 16))
  end)
end)

describe('the number', function()
  it('of devices is at most 64', function()
    local source = [[
      local nccl, lists = require 'nccl', require 'spec.support.lists'
      require 'spec.support.raises'(function() nccl.configure { devices = 65 } end, 'invalid argument', '64', '65')
      nccl.configure { devices = 64 }
      print(nccl.allGather(nccl.allReduce(lists.ranked(64, 3)))[64]:sum() == 64 * 3 * (64 * 65 / 2))
    ]]
    assert.equal('true', child.output(source, { cpu = route.transport ~= 'shared-gpu' }))
    local result = child.run("require('nccl').zeros(1)", { cpu = true, env = { LUA_NCCL_DEVICES = 65 } })
    assert.matches('LUA_NCCL_DEVICES.*64.*65.*%[invalid argument%]', result.stderr)
  end)

  it('of processes is at most 256 in host memory, and 65536 anywhere', function()
    local source = [[
      local nccl, raises = require 'nccl', require 'spec.support.raises'
      local function join(size, kind, text)
        raises(function() nccl.init { id = nccl.getUniqueId(), rank = 1, size = size, timeout = 0.01 } end, kind, text)
      end
      join(256, 'timeout', 'of 256')
      join(257, 'invalid argument', '256')
      join(65537, 'invalid argument', '65536')
      raises(function() nccl.init() end, 'invalid argument', '65536', '2000000000')
    ]]
    child.output(source, { cpu = true, env = { RANK = 0, WORLD_SIZE = 2000000000, TORCHELASTIC_RUN_ID = 'limits' } })
  end)

  it('of calls in a group may be 65536', function()
    local whole = lists.ranked(2, 65536)
    local count = route.pick(65536, 65536, 2048)
    nccl.group(function()
      for i = count, 1, -1 do
        nccl.allReduce { whole[1]:narrow(1, i, 1), whole[2]:narrow(1, i, 1) }
      end
    end)
    assert.same({ 65536 + 2 * count, 2 * 65536 + count }, lists.read(whole, 'sum'))
  end)
end)
