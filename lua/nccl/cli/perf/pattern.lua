-- Small whole numbers that depend on rank and index. Their sums and products stay under 127 at any number of
-- ranks, so every type holds them exactly, whatever order a transport combines them in.
local Data = require 'nccl.cli.perf.data'
local nccl = require 'nccl'

local PERIOD = 251

--- The size of a unit in the last place of 1.
local EPSILON = { float16 = 2 ^ -10, bfloat16 = 2 ^ -7, float32 = 2 ^ -23, float64 = 2 ^ -52 }

---@type table<string, fun(a: number, b: number): number>
local COMBINE = {
  sum = function(a, b)
    return a + b
  end,
  prod = function(a, b)
    return a * b
  end,
  min = math.min,
  max = math.max,
}
COMBINE.avg = COMBINE.sum

--- At each index only a few ranks, a different few each time, move a sum or a product.
---@param op string?
---@param ranks integer
---@param rank integer
---@param index integer
---@return integer
local function input(op, ranks, rank, index)
  local noise = (index * (index + 7 * rank) + 31 * rank) % 1009
  local turn = (rank + index) % ranks
  if op == 'sum' or op == 'avg' then
    return turn < 8 and 1 + noise % 15 or 0
  elseif op == 'prod' then
    return turn < 3 and 1 + noise % 5 or 1
  end
  return noise % 100
end

---@param dtype string
---@param op string? nil for a collective that only moves data
---@param ranks integer
---@return nccl.perf.Data
return function(dtype, op, ranks)
  local function reduced(index)
    local value = input(op, ranks, 1, index)
    for rank = 2, ranks do
      value = COMBINE[op](value, input(op, ranks, rank, index))
    end
    if op ~= 'avg' then
      return value
    end
    return EPSILON[dtype] and value / ranks or math.floor(value / ranks)
  end

  local function make(rank)
    local values = {}
    for index = 1, PERIOD do
      values[index] = rank and input(op, ranks, rank, index) or reduced(index)
    end
    return nccl.tensor(values, { dtype = dtype, device = 'cpu' })
  end

  -- NCCL multiplies each input by a rounded 1/n, so its average is not exact.
  return Data.new(PERIOD, make, op == 'avg' and EPSILON[dtype] and ranks * EPSILON[dtype] or 0)
end
