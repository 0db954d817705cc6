-- NVIDIA's collectives over tensors in GPU or host memory. This file joins the native module to the parts in Lua.
local core = require 'nccl.core'

-- LuaJIT and Lua 5.1 share a LuaRocks tree, and a build for one loads in the other.
local running = rawget(_G, 'jit') and 'LuaJIT' or _VERSION
if core.lua ~= running then
  local message =
    "require 'nccl': the module was built for %s, but this is %s: install it again for this Lua [unavailable]"
  error(message:format(core.lua, running), 0)
end

---@type nccl
local nccl = core.install(require 'nccl.bridge', require('nccl.errors').sourcePrefix)

-- These are written on the public API, so they require this module in turn.
package.loaded.nccl = nccl
nccl.flatten = require 'nccl.flatten'
nccl.Buckets = require 'nccl.buckets'
nccl.KVStore = require 'nccl.kvstore'

-- Torch7 programs read the global. `rawset` gets past `strict` modules.
if rawget(_G, 'nccl') == nil then
  rawset(_G, 'nccl', nccl)
end

return nccl
