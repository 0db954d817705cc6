local check = require 'nccl.check'
local errors = require 'nccl.errors'
local layout = require 'nccl.layout'
local nccl = require 'nccl'

local NAME = 'nccl.flatten'

--- Copies `tensors`, all of one type and device, end to end into a new tensor.
---@param tensors nccl.Tensor[]
---@return nccl.Tensor flat
---@return nccl.Tensor[] views of `flat`, in the shapes of `tensors`
local function flatten(tensors)
  if check.list(NAME, 'tensors', tensors) == 0 then
    errors.raise(NAME, 'tensors is empty')
  end
  local layouts, total = {}, 0
  for i, tensor in ipairs(tensors) do
    local what = ('tensors[%d]'):format(i)
    layouts[i] = layout.of(NAME, what, tensor)
    layout.match(NAME, { 'dtype', 'device' }, what, layouts[i], 'tensors[1]', layouts[1])
    total = total + layouts[i].count
  end

  local flat = nccl.empty(total, { dtype = layouts[1].dtype, device = layouts[1].device })
  local views, first = {}, 1
  for i, part in ipairs(layouts) do
    views[i] = flat:narrow(1, first, part.count):view(part.shape)
    nccl.copy(views[i], tensors[i])
    first = first + part.count
  end
  return flat, views
end

return check.limit(NAME, 1, flatten)
