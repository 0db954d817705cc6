-- Whatever a function is given, it returns, or raises a string with a position and a kind and changes no tensor.
local child = require 'spec.support.child'
local route = require 'spec.support.route'
local shell = require 'spec.support.shell'
local signatures = require 'spec.support.property.signatures'

local SEED = tonumber(os.getenv('SPEC_SEED') or 1)
-- Arguments are read by the same code on every route, and a GPU takes far longer to set each call up.
local THINNING = route.pick(1, 10, 40)

describe('arbitrary arguments #native', function()
  it('are tried on every function in the reference', function()
    local count = 0
    for owner, name in shell.read('docs/reference.md'):gmatch('\n| `(%l+)[.:](%w+)%(') do
      assert.truthy(('\n' .. signatures):find(('\n%s%%.%s%%s'):format(owner, name)), owner .. '.' .. name)
      count = count + 1
    end
    assert.is_true(count > 100)
  end)

  for _, owners in ipairs { { 'nccl' }, { 'tensor' }, { 'comm', 'work', 'plan', 'file', 'buckets', 'store' } } do
    it('give a result or an error with a kind: ' .. table.concat(owners, ', '), function()
      local folder, remove = shell.folder()
      finally(remove)
      local command =
        { child.interpreter, shell.output { 'pwd' } .. '/spec/support/property/arguments.lua', SEED, THINNING }
      for _, owner in ipairs(owners) do
        command[#command + 1] = owner
      end
      local env = child.environment { LUA_NCCL_DEVICES = 2, LUA_NCCL_TIMEOUT = 30, LUA_NCCL_CHECK = false }
      env.LUA_NCCL_TRACE = 'trace'
      local output = shell.output(command, { cwd = folder, env = env, timeout = 300 })
      assert.equal(#owners, select(2, output:gsub('[1-9]%d* results, %d+ errors, 0 faults', '')), output)
    end)
  end
end)
