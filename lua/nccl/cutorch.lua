-- Stands in for cutorch, which does not build on current CUDA, in scripts that make CUDA tensors and communicate them.
local check = require 'nccl.check'
local errors = require 'nccl.errors'
local nccl = require 'nccl'

local isOurs = require('nccl.core').isTensor

--- Whether `require(name)` would find a module. One that is found and fails to load is an error, not an absence.
---@param name string
---@return boolean
local function installed(name)
  if package.loaded[name] then
    return true
  end
  for _, search in ipairs(rawget(package, 'searchers') or package.loaders) do
    if type((search(name))) == 'function' then
      return true
    end
  end
  return false
end

if installed('cutorch') then
  return (require 'cutorch')
end

--- Makes every function that `module` lacks raise an error that names it.
---@param module table
---@param prefix string
---@param why string
---@return table module
local function nameMissing(module, prefix, why)
  return setmetatable(module, {
    __index = function(_, key)
      return type(key) == 'string' and function()
        errors.raise(prefix .. key, why, 'unavailable')
      end or nil
    end,
  })
end

local NOT_PROVIDED = 'not provided by nccl.cutorch, which stands in for cutorch'

-- Devices and streams -------------------------------------------------------------------------------------------------

local cutorch = nameMissing({
  getDevice = nccl.getDevice,
  getDeviceCount = nccl.getDeviceCount,
  getMemoryUsage = nccl.getMemoryUsage,
  setDevice = nccl.setDevice,
  synchronize = nccl.synchronize,
  synchronizeAll = nccl.synchronizeAll,
  withDevice = nccl.withDevice,
  hasHalf = true,
  magma = false,
}, 'cutorch.', NOT_PROVIDED)

--- cutorch counts its streams from 0, the default one, which is the only one here.
---@param name string
---@param stream any
local function checkStream(name, stream)
  if stream ~= 0 then
    errors.raise(name, 'stream must be 0, the only one that nccl.cutorch has, got ' .. errors.show(stream))
  end
end

---@return integer index of the current stream
function cutorch.getStream()
  return 0
end

---@return integer count of streams beside the default one
function cutorch.getNumStreams()
  return 0
end

---@param stream integer
function cutorch.setStream(stream)
  checkStream('cutorch.setStream', stream)
end

--- Selects stream 0, which is always the current one.
function cutorch.setDefaultStream() end

--- Waits for the current device.
---@param stream integer
function cutorch.streamSynchronize(stream)
  checkStream('cutorch.streamSynchronize', stream)
  nccl.synchronize()
end

-- Tensors -------------------------------------------------------------------------------------------------------------

local hasTorch7 = installed('torch')
local torch = hasTorch7 and require 'torch' or nameMissing({}, 'torch.', 'needs Torch7, which is not installed')

local torch7Typename = rawget(torch, 'typename')

--- The class of one of our tensors, or of a Torch7 object. Torch7's `type` and `isTensor` are built on this function.
---@param value any
---@return string?
function torch.typename(value)
  if isOurs(value) then
    return value:type()
  end
  return torch7Typename and torch7Typename(value)
end

if not hasTorch7 then
  torch.isTensor = isOurs
  ---@param value any
  ---@return string
  function torch.type(value)
    return torch.typename(value) or type(value)
  end
end

--- A tensor on the current device, from the arguments of a Torch7 constructor.
---@param name string
---@param dtype string
---@return nccl.Tensor
local function construct(name, dtype, ...)
  local options, count, first = { dtype = dtype }, select('#', ...), ...
  if count == 1 and torch.typename(first) == 'torch.LongStorage' then
    return nccl.empty(#first > 0 and first:totable() or 0, options)
  elseif count == 1 and type(first) == 'table' then
    -- What `size()` returns is a LongStorage in Torch7, so it means sizes here too, where any other table is data.
    local meta = getmetatable(first)
    local make = type(meta) == 'table' and meta.__name == 'nccl.Sizes' and nccl.empty or nccl.tensor
    return make(first, options)
  elseif count > 0 and type(first) ~= 'number' then
    errors.raise(name, 'expected sizes or a table of data, got ' .. (torch.typename(first) or errors.show(first)))
  end
  local sizes = { 0 }
  for d = 1, count do
    sizes[d] = check.whole(name, 'size ' .. d, (select(d, ...)), 0, 2 ^ 53)
  end
  return nccl.empty(sizes, options)
end

local CUDA_DTYPES = {
  [''] = 'float32',
  Double = 'float64',
  Half = 'float16',
  Int = 'int32',
  Long = 'int64',
  Byte = 'uint8',
  Char = 'int8',
}

--- The classes of Torch7's host tensors.
---@type table[]
local hostClasses = {}
for _, host in ipairs(hasTorch7 and { 'Byte', 'Char', 'Short', 'Int', 'Long', 'Half', 'Float', 'Double' } or {}) do
  hostClasses[#hostClasses + 1] = torch.getmetatable('torch.' .. host .. 'Tensor')
end

---@type table<string, fun(source: any): nccl.Tensor> by the class that each makes
local conversions = {}

for element, dtype in pairs(CUDA_DTYPES) do
  local class = 'Cuda' .. element .. 'Tensor'
  torch[class] = function(...)
    return construct('torch.' .. class, dtype, ...)
  end

  --- `cuda()`, `cudaDouble()` and so on: a Torch7 tensor's copy on the current device.
  ---@param source any
  ---@return nccl.Tensor
  local function convert(source)
    local readable = source:type() == 'torch.ShortTensor' and source:int() or source:contiguous()
    return torch[class](source:size()):copy(readable)
  end
  conversions['torch.' .. class] = convert
  for _, host in ipairs(hostClasses) do
    rawset(host, 'cuda' .. element, convert)
  end
end

-- As cutorch does, make `type` and `copy` take CUDA tensors. Torch7 builds `typeAs` on `type`.
for _, host in ipairs(hostClasses) do
  local hostType, hostCopy = rawget(host, 'type'), rawget(host, 'copy')
  rawset(host, 'type', function(self, class)
    return conversions[class] and conversions[class](self) or hostType(self, class)
  end)
  rawset(host, 'copy', function(self, source, ...)
    if not isOurs(source) then
      return hostCopy(self, source, ...)
    end
    -- `nccl.copy` takes neither strides nor shorts.
    local isShort = self:type() == 'torch.ShortTensor'
    if self:isContiguous() and not isShort then
      return (nccl.copy(self, source))
    end
    return hostCopy(self, nccl.copy((isShort and torch.IntTensor or self.new)():resize(self:size()), source))
  end)
end

function torch.CudaShortTensor()
  errors.raise('torch.CudaShortTensor', NOT_PROVIDED, 'unavailable')
end

for name, module in pairs { torch = torch, cutorch = cutorch } do
  package.loaded[name] = module
  rawset(_G, name, module)
end

return cutorch
