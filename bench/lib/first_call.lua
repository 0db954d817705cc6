-- Usage: first_call.lua require|lua-nccl|'NCCL from C' TRANSPORT BUILD LIBRARY
-- Prints the seconds that `require` takes, or those from a started driver to the result of a first allReduce.
local ffi = require 'ffi'
local peers = require 'bench.lib.peers'

local kind, transport, build, library = ...

ffi.cdef 'int clock_gettime(int clock, long time[2]);'
local MONOTONIC = 1

-- The module has a clock, but must not be loaded yet.
local function now()
  local time = ffi.new('long[2]')
  ffi.C.clock_gettime(MONOTONIC, time)
  return tonumber(time[0]) + tonumber(time[1]) * 1e-9
end

if kind ~= 'require' then
  peers.gpu(build)
end

local start = now()
if kind == 'require' then
  require 'nccl'
elseif kind == 'lua-nccl' then
  local nccl = require 'nccl'
  local tensors = nccl.allReduce { nccl.tensor({ 3 }, { device = 1 }), nccl.tensor({ 4 }, { device = 2 }) }
  assert(tensors[1][1] == 7 and nccl.createCommunicators(2):transport() == transport)
else
  assert(peers.nccl(build, library, 2).nccl_sum(ffi.new('float[2]', 3, 4)) == 7)
end
print(now() - start)
os.exit(0)
