-- Finds the memory behind a Torch7 or cutorch tensor, for the native module.
--
-- Tensors are known by their methods, so neither library is ever loaded from here. Nothing is cached: `resize` and
-- `set` move a tensor's memory between one call and the next.
local torch7 = {}

--- Torch7's name for each element type that both libraries have. CUDA floats alone are spelt without one.
local DTYPES = {
  Byte = 'uint8',
  Char = 'int8',
  Int = 'int32',
  Long = 'int64',
  Half = 'float16',
  Float = 'float32',
  Double = 'float64',
}

--- The tensor's class, such as `torch.FloatTensor`. May raise, as indexing an arbitrary value does.
---@param value any
---@return any
local function classOf(value)
  -- An nn module answers `type()` with a tensor class too.
  return value.isContiguous and value.nElement and value:type()
end

--- cutorch, if the real one is loaded. The stand-in has no `getState` of its own.
---@return table?
local function realCutorch()
  local cutorch = package.loaded.cutorch
  if type(cutorch) == 'table' and rawget(cutorch, 'getState') then
    return cutorch
  end
  return nil
end

--- Returns what `f(...)` returns, called with `device` as cutorch's current one.
---@param cutorch table
---@param device integer
---@param f function
---@return any
local function onDevice(cutorch, device, f, ...)
  local previous = cutorch.getDevice()
  if previous == device then
    return f(...)
  end
  cutorch.setDevice(device)
  local ok, result = pcall(f, ...)
  cutorch.setDevice(previous)
  if not ok then
    error(result, 0)
  end
  return result
end

--- The results of `tensor:size(d)` or `tensor:stride(d)` for every dimension.
---@param tensor any
---@param method 'size'|'stride'
---@return integer[]
local function perDimension(tensor, method)
  local list = {}
  for d = 1, tensor:dim() do
    list[d] = tensor[method](tensor, d)
  end
  return list
end

--- The device of a CUDA tensor. One without storage says 0, and gets its memory on the current device.
---@param tensor any
---@return integer
local function cudaDevice(tensor)
  local device = tensor:getDevice()
  if device > 0 then
    return device
  end
  local cutorch = realCutorch()
  return cutorch and cutorch.getDevice() or 1
end

--- `describe` for a value that is known to be a tensor.
---@param value any
---@param class string
---@param element string the part of `class` that names the type
local function describeTensor(value, class, element)
  local cudaElement = element:match('^Cuda(.*)')
  local dtype = DTYPES[cudaElement == '' and 'Float' or cudaElement or element]
  if not dtype then
    return false, ('is a %s, whose element type is not supported: convert it first'):format(class)
  end
  local device = cudaElement and cudaDevice(value) or 0
  local count = value:nElement()
  if count == 0 then
    return nil, dtype, device, { 0 }, value
  end

  local sizes = perDimension(value, 'size')
  if not value:isContiguous() then
    local strides = table.concat(perDimension(value, 'stride'), 'x')
    return false, ('is not contiguous (sizes %s, strides %s)'):format(table.concat(sizes, 'x'), strides)
  end
  -- On other Luas, Torch7 has no `data`, or one that boxes the address in a userdata of its FFI library.
  local pointer = value.data and value:data()
  if type(pointer) ~= 'cdata' and (type(pointer) ~= 'userdata' or getmetatable(pointer)) then
    return false, ('is a %s that gives no address: Torch7 tensors need LuaJIT'):format(class)
  end
  -- The storage outlives a `set` on the tensor, and can be shrunk behind the tensor's back.
  local storage = value.storage and value:storage()
  local last = storage and value:storageOffset() - 1 + count
  if storage and last > storage:size() then
    return false, ('ends at element %.0f of a storage of %.0f'):format(last, storage:size())
  end
  return pointer, dtype, device, sizes, storage or value
end

--- Describes a Torch7 or cutorch tensor.
---@param value any
---@return nccl.Pointer|false|nil pointer nil for any other value and for no elements; false for a refused tensor
---@return string? dtype or, with false, the reason, in words that follow the argument's name
---@return integer? device 0 for host memory
---@return integer[]? sizes
---@return any owner what must stay alive for the pointer to stay valid
function torch7.describe(value)
  local ok, class = pcall(classOf, value)
  local element = ok and type(class) == 'string' and class:match('^torch%.(%w+)Tensor$')
  if not element then
    return nil
  end
  local answered, pointer, dtype, device, sizes, owner = pcall(describeTensor, value, class, element)
  if not answered then
    return false, 'cannot be read: ' .. tostring(pointer)
  end
  return pointer, dtype, device, sizes, owner
end

--- Gives an empty output its sizes. Its memory moves, so describe it again.
---@param value any a tensor that `describe` accepts
---@param sizes integer[]
---@param device? integer where a CUDA tensor gets its memory; by default where `describe` says that it is
function torch7.resize(value, sizes, device)
  local unpack = rawget(table, 'unpack') or unpack
  -- Torch7 has no tensor of zero dimensions with an element.
  sizes = sizes[1] and sizes or { 1 }
  local count, storage = 1, value.storage and value:storage()
  for _, size in ipairs(sizes) do
    count = count * size
  end
  -- A storage that grows moves, from under the call's other tensors that are in it.
  if storage and value:storageOffset() - 1 + count > storage:size() then
    device = device or value.getDevice and cudaDevice(value)
    value:set()
  end
  local cutorch = value.getDevice and realCutorch()
  if cutorch then
    onDevice(cutorch, device or cudaDevice(value), value.resize, value, unpack(sizes))
  else
    value:resize(unpack(sizes))
  end
end

--- cutorch's current stream on its current device. cutorch declares this function to the FFI as it loads.
---@param cutorch table
---@return ffi.cdata*
local function currentStream(cutorch)
  local ffi = require 'ffi'
  return ffi.cast('void *', ffi.C.THCState_getCurrentStream(cutorch.getState()))
end

--- The CUDA stream that cutorch's work on `device` goes on now: a null pointer for the default stream.
---@param device integer
---@return ffi.cdata*? stream nil unless the real cutorch is loaded
function torch7.stream(device)
  local cutorch = realCutorch()
  return cutorch and onDevice(cutorch, device, currentStream, cutorch)
end

return torch7
