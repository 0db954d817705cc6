-- Tensors between guard bytes, which show a write before the first element or past the last.
local data = require 'spec.support.data'
local dtypes = require 'spec.support.dtypes'
local nccl = require 'nccl'

local GUARD, GUARD_BYTES = '\165', 256

local Guarded = {}
Guarded.__index = Guarded

--- The bytes of `self.tensor`. Raises if a guard byte has changed.
function Guarded:bytes()
  local all = self.storage:bytes()
  assert(all:sub(1, #self.front) == self.front, 'bytes before the tensor were overwritten')
  assert(all:sub(-GUARD_BYTES) == GUARD:rep(GUARD_BYTES), 'bytes after the tensor were overwritten')
  return all:sub(#self.front + 1, -GUARD_BYTES - 1)
end

--- `guarded(contents, {dtype=, device=, offset=})`: `contents` is bytes, or a count of elements to
--- fill with a pattern. `.tensor` starts `offset` elements past an aligned address.
return function(contents, options)
  local dtype = options.dtype or 'float32'
  local size = dtypes.info[dtype].size
  local bytes = type(contents) == 'string' and contents or data.tile('\090', contents * size)
  local front = GUARD:rep(GUARD_BYTES + (options.offset or 0) * size)
  local storage = nccl.fromBytes(front .. bytes .. GUARD:rep(GUARD_BYTES), { dtype = dtype, device = options.device })
  local tensor = storage:narrow(1, #front / size + 1, #bytes / size)
  return setmetatable({ storage = storage, front = front, tensor = tensor }, Guarded)
end
