-- Short ways to make and read the list of tensors that a collective takes.
local nccl = require 'nccl'

local lists = {}

--- One tensor for each nested table, on devices 1, 2, ... or on `options.devices`.
function lists.of(contents, options)
  options = options or {}
  local list = {}
  for rank, values in ipairs(contents) do
    local device = options.devices and options.devices[rank] or rank
    list[rank] = nccl.tensor(values, { dtype = options.dtype, device = device })
  end
  return list
end

--- Tensors on devices 1 to `ranks`, each filled with its rank.
function lists.ranked(ranks, shape)
  local list = {}
  for rank = 1, ranks do
    list[rank] = nccl.empty(shape, { device = rank }):fill(rank)
  end
  return list
end

--- Tensors of zeros on devices 1 to `ranks`.
function lists.zeros(ranks, shape)
  local list = {}
  for rank = 1, ranks do
    list[rank] = nccl.zeros(shape, { device = rank })
  end
  return list
end

--- What `method` returns for each tensor; by default, its contents as nested tables.
function lists.read(list, method)
  local results = {}
  for rank, tensor in ipairs(list) do
    results[rank] = tensor[method or 'totable'](tensor)
  end
  return results
end

return lists
