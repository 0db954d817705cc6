-- Reading one safetensors file a tensor or a slice at a time, and its metadata.
local child = require 'spec.support.child'
local data = require 'spec.support.data'
local dtypes = require 'spec.support.dtypes'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local shell = require 'spec.support.shell'
require 'spec.support.route'

local PYTHON = os.getenv('SPEC_PYTHON') or ''

local METADATA = { format = 'pt', [''] = '', ['écrit "par"'] = '重み \\ \n\0', step = '7' }

local folder, removeFolder, path
local function inFolder()
  before_each(function()
    folder, removeFolder = shell.folder()
    path = folder .. '/model.safetensors'
  end)
  after_each(function()
    removeFolder()
  end)
end

local function saved(tensors, options)
  nccl.save(path, tensors, options)
  return nccl.open(path)
end

local function written(header, bytes)
  shell.write(path, dtypes.encode('uint64', { #header }) .. header .. bytes)
  return nccl.open(path)
end

local function product(sizes, from, to)
  local result = 1
  for d = from, to do
    result = result * sizes[d]
  end
  return result
end

local function random(dtype, shape)
  return nccl.fromBytes(data.bytes(dtype, product(shape, 1, #shape), 1), { dtype = dtype, shape = shape })
end

--- The slice, as plain Lua cuts it out of the tensor's bytes.
local function sliceOf(tensor, dim, first, count)
  local bytes, shape, runs = tensor:bytes(), tensor:size(), {}
  local step = product(shape, dim + 1, #shape) * tensor:elementSize()
  for run = 1, product(shape, 1, dim - 1) do
    local start = ((run - 1) * shape[dim] + first - 1) * step
    runs[run] = bytes:sub(start + 1, start + count * step)
  end
  shape[dim] = count
  return nccl.fromBytes(table.concat(runs), { dtype = tensor:dtype(), shape = shape })
end

local function assertIdentical(expected, actual)
  assert.same({ expected:dtype(), expected:size() }, { actual:dtype(), actual:size() })
  assert(expected:bytes() == actual:bytes(), 'the bytes differ')
end

describe('nccl.open', function()
  inFolder()

  it('lists names in the order of their bytes, with shapes and types', function()
    local file = saved {
      b = nccl.zeros({ 2, 3 }, { dtype = 'bfloat16' }),
      ['é'] = nccl.zeros {},
      a = nccl.zeros({ 0, 4 }, { dtype = 'int8' }),
      Z = nccl.zeros(1, { dtype = 'float64' }),
    }
    assert.same({ 'Z', 'a', 'b', 'é' }, file:names())
    assert.same({ shape = { 2, 3 }, dtype = 'bfloat16' }, file:info('b'))
    assert.same({ shape = { 0, 4 }, dtype = 'int8' }, file:info('a'))
    assert.same({ shape = {}, dtype = 'float32' }, file:info('é'))
    assert.equal(("nccl.File('%s', 4 tensors)"):format(path), tostring(file))
    assert.same({}, saved({}):names())
  end)

  it('reads headers only', function()
    local header = '{"a":{"dtype":"U8","shape":[1000,1000000000],"data_offsets":[0,1000000000000]}}'
    shell.write(path, dtypes.encode('uint64', { #header }) .. header)
    shell.output { 'truncate', '-s', '+999999999999', path }
    shell.output { 'sh', '-c', 'printf "\\007" >>"$0"', path }
    local column = nccl.open(path):read('a', { dim = 2, first = 1e9 })
    assert.same({ 1000, 7, 7 }, { #column, column:sum(), column[1000][1] })
  end)

  it('opens a file with types that we lack, and reads its other tensors', function()
    local file = written(
      '{"c":{"dtype":"C64","shape":[1],"data_offsets":[0,8]},"n":{"dtype":"F3","shape":[2,4],"data_offsets":[8,11]},'
        .. '"w":{"dtype":"U8","shape":[2],"data_offsets":[11,13]}}',
      ('\0'):rep(11) .. '\5\6'
    )
    assert.same({ shape = { 1 }, dtype = 'C64' }, file:info('c'))
    assert.same({ shape = { 2, 4 }, dtype = 'F3' }, file:info('n'))
    assert.same({ 5, 6 }, file:read('w'):totable())
    raises(function()
      file:read('c', { dtype = 'float32' })
    end, 'io', 'file:read', path, "tensor 'c' has the unsupported type C64")
  end)

  it('goes on reading the file that it opened, after a save has replaced it', function()
    local file = saved { w = nccl.tensor { 1, 2 } }
    nccl.save(path, { other = nccl.tensor { 3 }, w = nccl.tensor { 4, 5, 6 } })
    assert.same({ 1, 2 }, file:read('w'):totable())
  end)

  it('reports a file that is cut off before or after it is opened', function()
    local file = saved { w = nccl.zeros(4) }
    shell.output { 'truncate', '-s', '-1', path }
    raises(function()
      file:read('w')
    end, 'io', path, 'cut off')
    raises(function()
      nccl.open(path)
    end, 'io', 'nccl.open', path, 'cut off')
  end)

  it('gives a file that is closed for good, and whose tensors outlive it', function()
    local file = saved { w = nccl.tensor { 1, 2 } }
    local w = file:read('w')
    file:close()
    file:close()
    assert.same({ 'nccl.File(closed)', { 1, 2 } }, { tostring(file), w:totable() })
    for method, name in pairs { names = false, metadata = false, info = 'w', read = 'w' } do
      raises(function()
        file[method](file, name or nil)
      end, 'closed', 'file:' .. method)
    end
  end)

  it('gives its descriptor back to close, to <close> and to the collector', function()
    nccl.save(path, {})
    local script = [[
      local nccl, path = require 'nccl', os.getenv('FILE')
      local kept = {}
      for i = 1, 300 do
        kept[i] = nccl.open(path)
        if _VERSION >= 'Lua 5.4' and i > 100 then load('local file <close> = ...')(kept[i]) else kept[i]:close() end
      end
      collectgarbage('setpause', 1000)
      collectgarbage()
      for _ = 1, 300 do nccl.open(path) end
      print(#kept)
    ]]
    -- A child inherits the sockets of NCCL's communicators.
    local limited = 'ulimit -n $((96 + $(ls /proc/$$/fd | wc -l))); exec "$@"'
    local command = { 'sh', '-c', limited, 'sh', child.interpreter, '-e', script }
    assert.equal('300', shell.output(command, { env = child.environment({ FILE = path }, true) }))
  end)
end)

describe('file:read', function()
  inFolder()

  it('gives every type bit for bit, on the device given or the current one', function()
    local tensors = { scalar = nccl.tensor(3.5), empty = nccl.zeros { 2, 0 } }
    for _, dtype in ipairs(dtypes.all) do
      tensors[dtype] = random(dtype, { 3, 5 })
    end
    local file = saved(tensors)
    for name, tensor in pairs(tensors) do
      assertIdentical(tensor, file:read(name))
    end
    assert.equal(0, file:read('int8', { device = 'cpu' }):getDevice())
    nccl.withDevice(3, function()
      assert.equal(3, file:read('int8'):getDevice())
    end)
  end)

  it('gives every slice along every dimension', function()
    local shape = { 3, 4, 2 }
    local tensor = random('float16', shape)
    local file = saved { before = nccl.zeros(3), t = tensor }
    for dim, size in ipairs(shape) do
      for first = 1, size + 1 do
        for count = 0, size + 1 - first do
          assertIdentical(
            sliceOf(tensor, dim, first, count),
            file:read('t', { dim = dim, first = first, count = count })
          )
        end
      end
    end
  end)

  it('slices rows by default, from the first to the last', function()
    local file = saved { t = nccl.tensor { { 1, 2 }, { 3, 4 }, { 5, 6 } } }
    assert.same({ { 3, 4 }, { 5, 6 } }, file:read('t', { first = 2 }):totable())
    assert.same({ { 1, 2 } }, file:read('t', { count = 1 }):totable())
    assert.same({ { 2 }, { 4 }, { 6 } }, file:read('t', { dim = 2, first = 2 }):totable())
  end)

  it('casts as `to` does, from every type to every other', function()
    local tensors = {}
    for _, dtype in ipairs(dtypes.arithmetic) do
      tensors[dtype] = random(dtype, { 7 })
    end
    local file = saved(tensors)
    for name, tensor in pairs(tensors) do
      for _, dtype in ipairs(dtypes.arithmetic) do
        assertIdentical(tensor:to { dtype = dtype }, file:read(name, { dtype = dtype }))
      end
    end
  end)

  it('slices and casts a tensor of several chunks, with short and long gaps', function()
    -- The period shares no factor with a row or a chunk.
    local bytes = data.bytes('float32', 1009, 1):rep(1501)
    local tensor = nccl.fromBytes(bytes, { shape = { 1009, 1501 } })
    local file = saved { t = tensor }
    for _, case in ipairs { { 1, 3, 1001 }, { 2, 2, 1499 }, { 2, 700, 301 }, { 2, 1501, 1 } } do
      local expected = sliceOf(tensor, case[1], case[2], case[3])
      for _, dtype in ipairs { 'float32', 'bfloat16', 'float64' } do
        local options = { dim = case[1], first = case[2], count = case[3], dtype = dtype }
        assertIdentical(expected:to { dtype = dtype }, file:read('t', options))
      end
    end
  end)

  it('holds nothing but the slice in memory', function()
    local header = '{"t":{"dtype":"F32","shape":[8192,8192],"data_offsets":[0,268435456]}}'
    shell.write(path, dtypes.encode('uint64', { #header }) .. header)
    shell.output { 'truncate', '-s', '+268435456', path }
    local source = [[
      local file = require('nccl').open(os.getenv('FILE'))
      local function peak()
        return io.open('/proc/self/status'):read('*a'):match('VmHWM:%s*(%d+)') * 1024
      end
      local before = peak()
      local slice = file:read('t', { dim = 2, first = 2049, count = 2048, dtype = 'float16' })
      print((peak() - before) / (2 * slice:nElement()))
    ]]
    local copies = tonumber(child.output(source, { cpu = true, env = { FILE = path } }))
    assert(copies > 0.9 and copies < 1.3, ('it held %.2f copies'):format(copies))
  end)

  it('refuses a name or a slice that the file does not have', function()
    local file = saved { t = nccl.zeros { 2, 3 }, scalar = nccl.zeros {} }
    for _, case in ipairs {
      { 'T', nil, "has no tensor 'T'" },
      { 1, nil, 'name must be' },
      { 't', { dim = 3 }, '{2, 3} has no dimension 3' },
      { 't', { dim = 0 }, 'dim must be' },
      { 'scalar', { first = 1 }, '{} has no dimension 1' },
      { 't', { first = 0 }, 'first must be' },
      { 't', { first = 4 }, 'from 4 is out of range' },
      { 't', { dim = 2, first = 3, count = 2 }, 'dimension 2 of the shape {2, 3} has 3' },
      { 't', { count = 1.5 }, 'count must be' },
      { 't', { dtype = 'F32' }, 'dtype must be' },
    } do
      raises(function()
        file:read(case[1], case[2])
      end, 'invalid argument', 'file:read', case[3])
    end
  end)
end)

describe('metadata', function()
  inFolder()

  it('comes back as it was saved, and is no tensor', function()
    local file = saved({ w = nccl.tensor { 1 } }, { metadata = METADATA })
    assert.same({ METADATA, { 'w' } }, { file:metadata(), file:names() })
    assert.equal(1, nccl.load(path).w[1])
  end)

  it('is empty where there is none', function()
    assert.same({}, saved({}):metadata())
    assert.same({}, saved({}, { metadata = {} }):metadata())
    assert.same({}, written('{"__metadata__": null }', ''):metadata())
  end)

  it('that is no object keeps no tensor from being read', function()
    local file = written('{"__metadata__":[1],"w":{"dtype":"U8","shape":[],"data_offsets":[0,1]}}', '\7')
    assert.equal(7, file:read('w'):sum())
    raises(function()
      file:metadata()
    end, 'io', path, 'its metadata is not a JSON object')
  end)

  it('is refused unless it is strings by strings, and the old file stays', function()
    nccl.save(path, {}, { metadata = METADATA })
    for _, case in ipairs {
      { { step = 7 }, "metadata['step'] must be a UTF-8 string, got 7" },
      { { step = '\255' }, "metadata['step']" },
      { { 'first' }, 'a key of metadata' },
      { 'text', 'metadata must be' },
      { setmetatable({}, { __index = METADATA }), 'metatable' },
    } do
      raises(function()
        nccl.save(path, {}, { metadata = case[1] })
      end, 'invalid argument', 'nccl.save', case[2])
    end
    assert.same(METADATA, nccl.open(path):metadata())
  end)

  it("goes to and from Python's safetensors", function()
    if PYTHON == '' or shell.run({ PYTHON, '-c', 'import safetensors' }).status ~= 0 then
      return pending('SPEC_PYTHON names no Python with safetensors')
    end
    local function unhex(text)
      return (text:gsub('..', function(pair)
        return string.char(tonumber(pair, 16))
      end))
    end
    nccl.save(path, { w = nccl.tensor { 1, 2 } }, { metadata = METADATA })
    local theirs, seen = folder .. '/theirs', {}
    for key, value in
      shell.output({ PYTHON, 'spec/support/files/metadata_peer.py', path, theirs }):gmatch('(%x*):(%x*)')
    do
      seen[unhex(key)] = unhex(value)
    end
    assert.same(METADATA, seen)
    local file = nccl.open(theirs)
    assert.same(METADATA, file:metadata())
    assert.same({ shape = { 2, 3 }, dtype = 'C64' }, file:info('complex'))
    assert.same({ 1, 2 }, file:read('w'):totable())
  end)
end)
