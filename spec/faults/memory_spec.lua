-- Running out of memory or address space gives an error, and never ends the process.
local child = require 'spec.support.child'
local dtypes = require 'spec.support.dtypes'
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local route = require 'spec.support.route'
local shell = require 'spec.support.shell'

describe('more than the memory there is', function()
  for _, device in ipairs { 0, 1 } do
    it(('is refused on device %d, and nothing is lost'):format(device), function()
      local t = nccl.tensor({ 1, 2 }, { dtype = 'float64', device = device })
      for _, count in ipairs { select(2, nccl.getMemoryUsage(device)) * 8, 2 ^ 48 } do
        raises(function()
          nccl.zeros(count, { dtype = 'float64', device = device })
        end, 'out of memory', 'nccl.zeros')
        raises(function()
          t:resize(count)
        end, 'out of memory', 'resize')
      end
      assert.same({ 2, 4 }, t:mul(2):totable())
    end)
  end
end)

describe('in 500 MB of address space', function()
  local PRELUDE = [[
    local nccl = require 'nccl'
    local function megabytes(count, device) return nccl.empty(count * 1e6, { dtype = 'uint8', device = device }) end
    local function fails(f, ...)
      local ok, message = pcall(f, ...)
      -- Where Lua itself runs out, the message is its own.
      assert(not ok, 'it fitted')
      assert(nccl.errorKind(message) == 'out of memory' or message == 'not enough memory', message)
    end
  ]]
  local AFTERWARDS = [[
    collectgarbage()
    local g = nccl.allReduce(require('spec.support.lists').ranked(2, 1e6), { overlap = true })
    print(g[2]:sum() == 3e6)
  ]]

  local function survives(source)
    local script = ('%s do %s end %s'):format(PRELUDE, source, AFTERWARDS)
    local command =
      { 'sh', '-c', 'ulimit -c 0 && ulimit -v 488000 && exec "$@"', 'sh', child.interpreter, '-e', script }
    assert.equal('true', shell.output(command, { env = child.environment(nil, true) }))
  end

  for name, source in pairs {
    ['making a tensor'] = 'fails(megabytes, 600) fails(nccl.zeros, 2 ^ 30)',
    ['copying one'] = [[
      local t = megabytes(280)
      fails(t.clone, t) fails(t.to, t, { dtype = 'float64' }) fails(t.resize, t, 281e6) fails(nccl.flatten, { t })
      assert(t:numel() == 280e6)
    ]],
    ['reading one as a string'] = 'local t = megabytes(280) fails(t.bytes, t)',
    ['reading one as tables'] = 'local t = megabytes(60) fails(t.totable, t) fails(t.totable, t:view(-1, 3))',
    ['making one from tables'] = [[
      local row, rows = {}, {}
      for i = 1, 8192 do row[i], rows[i] = 1, row end
      fails(nccl.tensor, rows) fails(nccl.tensor, rows, { dtype = 'float64' })
    ]],
    ["a collective's outputs"] = [[
      local inputs, outputs = { megabytes(100, 1), megabytes(100, 2) }, { megabytes(0, 1), megabytes(0, 2) }
      fails(nccl.allGather, inputs) fails(nccl.allGather, inputs, outputs)
      assert(outputs[1]:numel() == 0 and outputs[2]:numel() == 0)
    ]],
    ['a store'] = [[
      local store = nccl.KVStore(nccl.createCommunicators(2))
      fails(store.init, store, 'w', megabytes(280))
    ]],
    ['keeping tensors without end'] = [[
      for _, bytes in ipairs { 3e6, 3e5, 3e3, 30 } do
        local room, kept = megabytes(300), {}
        for i = 1, 2 ^ 22 do kept[i] = false end
        fails(function() for i = 1, #kept do kept[i] = nccl.empty(bytes, { dtype = 'uint8' }) end end)
        room:free()
        kept = nil
        collectgarbage() collectgarbage()
      end
    ]],
    ['keeping views without end'] = [[
      local t, room, kept = megabytes(1), megabytes(300), {}
      for i = 1, 2 ^ 22 do kept[i] = false end
      fails(function() for i = 1, #kept do kept[i] = t:narrow(1, 1, 1) end end)
      room:free()
    ]],
  } do
    it(name .. ' runs out of memory, and the program goes on', function()
      survives(source)
    end)
  end

  it('a file that holds too much, or claims to, is refused', function()
    local folder, remove = shell.folder()
    finally(remove)
    local function sparse(name, start, bytes)
      shell.write(folder .. name, start)
      shell.output { 'truncate', '-s', '+' .. bytes, folder .. name }
      return folder .. name
    end
    local header = '{"a":{"dtype":"U8","shape":[600000000],"data_offsets":[0,600000000]}}'
    survives(
      ([[
      fails(nccl.load, %q)
      assert(select(2, pcall(nccl.load, %q)):match('limit is 100000000 %%[io%%]$'))
    ]]):format(
        sparse('/large', dtypes.encode('uint64', { #header }) .. header, 600000000),
        sparse('/header', dtypes.encode('uint64', { 100000001 }), 100000001)
      )
    )
  end)

  -- `exhaust` keeps tensors until one of that size no longer fits.
  local WITH_FILE = [[
    local path, kept = %q, {}
    local function exhaust(bytes)
      fails(function() while true do kept[#kept + 1] = nccl.empty(bytes, { dtype = 'uint8' }) end end)
    end
    local function fitsOrFails(ok, result)
      assert(ok or nccl.errorKind(result) == 'out of memory' or result == 'not enough memory', result)
      return ok, result
    end
  ]]

  local function survivesWithFile(source, prepare)
    local folder, remove = shell.folder()
    finally(remove)
    local path = folder .. '/model.safetensors'
    if prepare then
      child.output(('local nccl, path = require "nccl", %q %s'):format(path, prepare), { cpu = true })
    end
    -- LuaJIT's traces may keep the list alive past its scope.
    survives(WITH_FILE:format(path) .. source .. ' for _, tensor in ipairs(kept or {}) do tensor:free() end')
  end

  it('a program that has run out of memory can still save a checkpoint', function()
    survivesWithFile [[
      local model = { w = nccl.zeros(2 ^ 21):fill(1) }
      exhaust(2 ^ 20)
      nccl.save(path, model)
      kept = nil
      assert(nccl.load(path).w:equal(model.w))
    ]]
  end)

  it('load gives the file or an error, with any amount of memory left', function()
    survivesWithFile [[
      nccl.save(path, { w = nccl.zeros(2 ^ 21):fill(1) })
      collectgarbage()
      exhaust(2 ^ 20)
      local ok, model
      repeat
        ok, model = fitsOrFails(pcall(nccl.load, path))
        table.remove(kept):free()
      until ok
      kept = nil
      assert(model.w:sum() == 2 ^ 21)
    ]]
  end)

  it('a million tensors give their file or an error #slow', function()
    survivesWithFile [[
      local one, model = nccl.zeros(1), {}
      for i = 1, 1e6 do model['t' .. i] = one end
      exhaust(2 ^ 24)
      repeat
        local ok = fitsOrFails(pcall(nccl.save, path, model))
        table.remove(kept):free()
      until ok
    ]]
  end)

  it('a file of a million tensors is refused at each stage of reading it, and nothing is lost #slow', function()
    local prepare = [[
      local one, model = nccl.zeros(1), {}
      for i = 1, 1e6 do model['t' .. i] = one end
      nccl.save(path, model)
    ]]
    -- LuaJIT puts its machine code at a random address, which may lie in the way of malloc's heap. The heap then goes
    -- on elsewhere and never shrinks, which would look like a leak here.
    survivesWithFile(
      [[
      if jit then jit.off() jit.flush() end
      for _, taken in ipairs { 440, 390, 340, 250, 0 } do
        local room = megabytes(taken)
        fitsOrFails(pcall(nccl.load, path))
        room:free()
        collectgarbage()
        assert(nccl.stats().tensors == 0 and nccl.stats().bytes == 0)
      end
    ]],
      prepare
    )
  end)

  it('a name of 60 MB gives its file or an error', function()
    survivesWithFile [[
      local name = ('n'):rep(6e7)
      local model = { [name] = nccl.zeros(1) }
      nccl.save(path, model)
      exhaust(4e7)
      repeat
        local saved = fitsOrFails(pcall(nccl.save, path, model))
        local loaded, result = fitsOrFails(pcall(nccl.load, path))
        assert(not loaded or result[name])
        local room = table.remove(kept)
        if room then room:free() end
      until saved and loaded or not room
    ]]
  end)

  it('a long string is not copied to be refused', function()
    survives [[
      local text = ('\255'):rep(1e8)
      local plain = ('x'):rep(1e8)
      collectgarbage()
      local room = megabytes(200)
      assert(nccl.errorKind(text) == nil)
      assert(nccl.errorKind(select(2, pcall(nccl.load, plain))) == 'io')
      assert(nccl.errorKind(select(2, pcall(nccl.init, { name = plain }))) == 'invalid argument')
      assert(nccl.errorKind(select(2, pcall(nccl.save, 'unused', { [plain] = true }))) == 'invalid argument')
    ]]
  end)

  it('a large group gives its results or an error, with any amount of memory left', function()
    survivesWithFile [[
      local count, calls = 30000, {}
      local whole = require('spec.support.lists').zeros(2, 2 * count)
      for i = 1, count do calls[i] = { whole[1]:narrow(1, 2 * i, 1), whole[2]:narrow(1, 2 * i, 1) } end
      local function body()
        for i = 1, count do nccl.allReduce(calls[i]) end
      end
      nccl.allReduce(whole, { overlap = true })
      whole[1]:fill(1)
      exhaust(2 ^ 21)
      repeat
        local ok = fitsOrFails(pcall(nccl.group, body, { overlap = true }))
        table.remove(kept):free()
      until ok
      assert(whole[2]:sum() == count)
    ]]
  end)

  it('a collective with no room for threads gives its result or an error', function()
    survives [[
      local g, kept = require('spec.support.lists').zeros(2, 1e6), {}
      repeat
        local made, tensor = pcall(megabytes, 1.1)
        kept[#kept + 1] = made and tensor or nil
      until not made
      for _, options in ipairs { {}, { overlap = true } } do
        g[1][1e6], g[2][1e6] = 1, 2
        local ok, message = pcall(nccl.allReduce, g, options)
        assert(ok and g[1][1e6] == 3 or nccl.errorKind(message) and not message:find('internal'), message)
      end
    ]]
  end)
end)

describe("with room for a thread's stack and little more", function()
  for name, call in pairs {
    ['a large loop'] = 'list[1].fill, list[1], 1',
    ['an overlapped call'] = 'nccl.allReduce, list, { overlap = true }',
  } do
    it(name .. ' gives its result or an error #native', function()
      local source = [[
        local nccl = require 'nccl'
        local list = { nccl.empty(2 ^ 20), nccl.empty(2 ^ 20, { device = 2 }) }
        nccl.createCommunicators(2)
        local used = require('spec.support.shell').read('/proc/self/status'):match('VmSize:%%s*(%%d+) kB')
        os.execute(('prlimit --pid $PPID --as=%%.0f'):format((used + %d) * 1024))
        local ok, message = pcall(%s)
        nccl.synchronizeAll()
        require('nccl.core').sleep(0.01)
        print(ok or nccl.errorKind(message) == 'out of memory' or message)
      ]]
      -- The first is a stack, and the second what the module asks for before it starts a thread.
      for _, least in ipairs { 2048, 3072 } do
        for kibibytes = least, least + 32, 4 do
          assert.equal('true', child.output(source:format(kibibytes, call), { cpu = true }))
        end
      end
    end)
  end
end)

describe('a loop of async calls that never waits', function()
  it('stays bounded in memory #slow', function()
    local source = [[
      local nccl = require 'nccl'
      require 'spec.support.async_flood'(function(make, options)
        return nccl.allReduce({ make(1), make(2) }, options)[2]
      end, %d)
    ]]
    child.output(source:format(route.pick(200000, 50000)), { env = { LUA_NCCL_DEVICES = 2 }, timeout = 200 })
  end)
end)
