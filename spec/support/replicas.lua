-- One tensor for each rank of a list, holding small whole numbers that depend on the rank, the index and a seed.
local data = require 'spec.support.data'
local dtypes = require 'spec.support.dtypes'
local nccl = require 'nccl'
local reference = require 'spec.support.reference'

local replicas = {}

--- The lists that training specs run on, by name.
replicas.lists = { ['numbered devices'] = { 1, 2 }, ['host tensors'] = { 0, 0 } }

--- What `rank` holds. Sums of these are exact, and so is the average of two.
function replicas.bytes(rank, count, seed, dtype)
  return data.bytes(dtype or 'float32', count, rank + 8 * (seed or 0), true)
end

--- What reducing the tensors of `ranks` ranks gives.
function replicas.reduced(op, ranks, count, seed, dtype)
  local inputs = {}
  for rank = 1, ranks do
    inputs[rank] = replicas.bytes(rank, count, seed, dtype)
  end
  return reference.reduce(dtype or 'float32', op, inputs)
end

--- The tensor of `rank`, on `device`.
function replicas.tensor(rank, device, count, seed, dtype)
  return nccl.fromBytes(replicas.bytes(rank, count, seed, dtype), { dtype = dtype, device = device })
end

--- A tensor for each of `devices`.
function replicas.on(devices, count, seed, dtype)
  local tensors = {}
  for rank, device in ipairs(devices) do
    tensors[rank] = replicas.tensor(rank, device, count, seed, dtype)
  end
  return tensors
end

--- The same view of each tensor.
function replicas.narrow(tensors, first, count)
  local views = {}
  for rank, tensor in ipairs(tensors) do
    views[rank] = tensor:narrow(1, first, count)
  end
  return views
end

--- Raises unless each of `tensors` holds `expected`: bytes, or a list of numbers.
function replicas.hold(tensors, expected)
  assert(#tensors > 0, 'no tensors to check')
  for rank, tensor in ipairs(tensors) do
    local bytes = type(expected) == 'table' and dtypes.encode(tensor:dtype(), expected) or expected
    reference.same(tensor:dtype(), tensor:bytes(), bytes, 'rank ' .. rank)
  end
end

return replicas
