local data = require 'spec.support.data'
local describeOnDevices = require 'spec.support.describe_on_devices'
local dtypes = require 'spec.support.dtypes'
local guarded = require 'spec.support.guarded'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local reference = require 'spec.support.reference'

local function product(sizes, first, last)
  local result = 1
  for d = first, last do
    result = result * sizes[d]
  end
  return result
end

local function split(bytes, length)
  local runs = {}
  for at = 1, #bytes, length do
    runs[#runs + 1] = bytes:sub(at, at + length - 1)
  end
  return runs
end

--- `count` indices in no order. Some come twice.
local function scattered(count, size)
  local indices = {}
  for i = 1, count do
    indices[i] = (i * i * 7 + i) % size + 1
  end
  return indices
end

--- Packs and unpacks guarded tensors, and compares every byte with the same done on strings.
local function check(device, dtype, sizes, dimension, indices, offset, given)
  local slabs, size = product(sizes, 1, dimension - 1), sizes[dimension]
  local width = product(sizes, dimension + 1, #sizes) * dtypes.info[dtype].size
  local options = { dtype = dtype, device = device, offset = offset }
  local whole = guarded(data.bytes('uint8', slabs * size * width, 1), options)
  local other = guarded(data.bytes('uint8', slabs * #indices * width, 2), options)
  local runs, otherRuns, packed = split(whole.first, width), split(other.first, width), {}
  local unpacked = split(whole.first, width)
  for slab = 0, slabs - 1 do
    for _, index in ipairs(indices) do
      packed[#packed + 1] = runs[slab * size + index]
      unpacked[slab * size + index] = otherRuns[#packed]
    end
  end

  local what, view = ('%s along %d'):format(table.concat(sizes, 'x'), dimension), whole.tensor:view(sizes)
  local out = guarded(other.tensor:numel(), options)
  assert(rawequal(out.tensor, out.tensor:index(view, dimension, given or indices)))
  reference.same('uint8', out:bytes(), table.concat(packed), 'index of ' .. what)
  assert(whole:isUnchanged())
  assert(rawequal(view, view:indexCopy(dimension, given or indices, other.tensor)))
  reference.same('uint8', whole:bytes(), table.concat(unpacked), 'indexCopy of ' .. what)
  assert(other:isUnchanged())
end

describeOnDevices('index and indexCopy', function(make, device)
  it('move every type along every dimension, at any alignment', function()
    for i, dtype in ipairs(dtypes.all) do
      for dimension = 1, 4 do
        check(device, dtype, { 3, 5, 6, 4 }, dimension, { 2 }, 0)
        check(device, dtype, { 3, 5, 6, 4 }, dimension, { 3, 1, 3, 2 }, i % 3)
      end
    end
  end)

  it('take indices on both sides of what fits among the parameters of a kernel', function()
    for _, count in ipairs { 256, 257, 3000 } do
      local indices = scattered(count, 1009)
      check(device, 'int16', { 2, 1009, 3 }, 2, indices, 1)
      check(device, 'int32', { 11, 1009, 2 }, 2, indices, 1)
      check(device, 'float32', { 3, 1009 }, 2, indices, 0, make(indices, 'int64'))
    end
    check(device, 'uint8', { 20000 }, 1, { 19999, 4, 19999 }, 0)
  end)

  it('share out a large tensor in pieces that end inside runs and slabs', function()
    check(device, 'float32', { 3, 100003 }, 1, { 3, 1, 3, 2 }, 1)
    check(device, 'float64', { 6000, 4 }, 2, { 4, 1, 2 }, 0)
    check(device, 'float64', { 17000, 2 }, 2, { 2 }, 0)
  end)

  it('move more elements than one pass of a GPU takes, in many slabs and in one', function()
    local rows, reversed, runs = 20011, {}, {}
    local row = data.bytes('uint8', 255, 1)
    for i = 1, 255 do
      reversed[i], runs[i] = 256 - i, row:sub(i, i):rep(rows)
    end
    for dimension, bytes in ipairs { table.concat(runs), row:rep(rows) } do
      local whole = nccl.fromBytes(bytes, { dtype = 'uint8', device = device })
      whole = dimension == 1 and whole:view(255, rows) or whole:view(rows, 255)
      local packed = whole:index(dimension, reversed)
      assert.is_true(packed:bytes() == bytes:reverse())
      assert.is_true(whole:zero():indexCopy(dimension, reversed, packed):bytes() == bytes)
    end
  end)

  it('take indices of any integer type from any device', function()
    for i, dtype in ipairs { 'int8', 'uint8', 'int16', 'uint16', 'int32', 'uint32', 'int64', 'uint64' } do
      check(device, 'int32', { 4, 2 }, 1, { 4, 2 }, 0, nccl.tensor({ 4, 2 }, { dtype = dtype, device = i % 3 }))
    end
  end)

  it('make a new tensor, resize an empty one, and keep the shape of any other', function()
    local t = make { { 1, 2, 3 }, { 4, 5, 6 } }
    local new = t:index(2, { 3, 1 })
    assert.same({ { { 3, 1 }, { 6, 4 } }, device }, { new:totable(), new:getDevice() })
    assert.same({ { 4, 5, 6 } }, t.new():index(t, 1, { 2 }):totable())
    assert.same({ 2, 5 }, t.new(2):index(t, 2, { 2 }):totable())
    assert.same({ 2, 0 }, t:index(2, {}):size())
    assert.same({ 0, 2 }, t.new(0, 3):index(2, { 1, 3 }):size())
    assert.same({ { 1, 2, 3 }, { 4, 5, 6 } }, t:indexCopy(1, {}, t.new()):totable())
  end)

  it('read a source and indices that the target overlaps before writing', function()
    local reversed = {}
    for i = 1, 3000 do
      reversed[i] = 3001 - i
    end
    local t = make(reversed, 'int64')
    assert.equal(1, t:index(t, 1, t)[1])
    assert.same(reversed, t:indexCopy(1, reversed, t):totable())
  end)

  it('refuse an index out of range, wherever it is, and change nothing', function()
    local t, source = make { 1, 2, 3 }, nccl.zeros(300, { device = device })
    for _, bad in ipairs { 0, 4, -1, 2 ^ 40 } do
      local list = scattered(300, 3)
      list[300] = bad
      for _, indices in ipairs { list, make(list, 'int64'), make(list, 'int64'):to { dtype = 'int8' } } do
        raises(function()
          t:indexCopy(1, indices, source)
        end, 'invalid argument', 'indices[300]')
        raises(function()
          source:index(t, 1, indices)
        end, 'invalid argument', 'indices[300]')
      end
    end
    assert.same({ { 1, 2, 3 }, 0 }, { t:totable(), source:norm() })
  end)

  it('refuse other wrong arguments and change nothing', function()
    local t, empty = make { { 1, 2 }, { 3, 4 } }, make {}
    -- stylua: ignore
    for words, call in pairs {
      ['the dimension'] = function() t:index(3, { 1 }) end,
      ['a list or an integer tensor'] = function() t:index(1, 1) end,
      ['indices[1]'] = function() empty:index(t, 1, { 1.5 }) end,
      ['an integer type, got float32'] = function() t:index(1, make { 1 }) end,
      ['an integer type, got bool'] = function() t:index(1, make({ true }, 'bool')) end,
      ['one dimension'] = function() t:index(1, make({ { 1 } }, 'int32')) end,
      ['but this tensor has 4'] = function() t:index(t, 1, { 1 }) end,
      ['but the source has 4'] = function() t:indexCopy(2, { 1 }, t) end,
      ['{2, 1}, but the source has the shape {1, 2}'] = function() t:indexCopy(2, { 1 }, make { { 5, 6 } }) end,
      ['{1, 4}, but this tensor has the shape {2, 2}'] = function() t:index(make { { 5, 6, 7, 8 } }, 1, { 1 }) end,
      ['the source is int32'] = function() empty:index(make({ 1 }, 'int32'), 1, { 1 }) end,
      ['the source is on device 3'] = function() t:indexCopy(1, { 1 }, nccl.zeros(2, { device = 3 })) end,
    } do
      raises(call, 'invalid argument', words)
    end
    assert.same({ { { 1, 2 }, { 3, 4 } }, { 0 } }, { t:totable(), empty:size() })
  end)

  it('refuse a tensor that an open group has claimed, and leave an empty output empty', function()
    local claimed, empty = make { 3, 4 }, make {}
    nccl.group(function()
      nccl.allReduce { claimed }
      raises(function()
        empty:index(claimed, 1, { 1 })
      end, 'invalid argument', 'group')
    end)
    assert.same({ 0 }, empty:size())
  end)

  it('refuse a plan that writes its own indices, which it would not follow', function()
    local t, indices = make { 10, 20, 30 }, make({ 1 }, 'int64')
    local picking = nccl.plan(function()
      t:index(1, indices)
    end)
    -- stylua: ignore
    for _, record in ipairs {
      function() t:index(1, indices:fill(3)) end,
      function() t:indexCopy(1, indices, make { 5 }) nccl.allReduce { indices } end,
      function() picking:run() indices:add(1) end,
    } do
      raises(function() nccl.plan(record) end, 'invalid argument', 'writes the indices')
    end
  end)

  it('run in a plan by the indices that were recorded', function()
    for _, count in ipairs { 1, 300 } do
      local grid, face = make { { 0, 0, 0 }, { 0, 0, 0 } }, make {}
      local indices, made = nccl.zeros(count, { dtype = 'int64', device = device }):fill(3), nil
      local plan = nccl.plan(function()
        face:index(grid, 2, indices)
        nccl.allReduce { face }
        grid:indexCopy(2, indices, face:add(1))
        made = grid:index(1, { 2 })
      end)
      indices:fill(1):free()
      grid:copy(make { 1, 2, 3, 4, 5, 6 })
      for _, async in ipairs { false, true, { overlap = true } } do
        plan:run(async)
      end
      assert.same({ { { 1, 2, 6 }, { 4, 5, 9 } }, { { 4, 5, 9 } } }, { grid:totable(), made:totable() })
    end
  end)
end)
