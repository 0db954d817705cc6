-- Inputs and expected results that repeat with a prime period, so that a few tensor methods fill or check any size.
local nccl = require 'nccl'

---@class nccl.perf.Data
---@field period integer
---@field private make fun(rank: integer?): nccl.Tensor
---@field private tolerance number
---@field private blocks table<integer, nccl.Tensor>
local Data = {}
Data.__index = Data

--- `make(rank)` gives one period of that rank's input as a host tensor, and `make(nil)` one of the reduction.
---@param period integer
---@param make fun(rank: integer?): nccl.Tensor
---@param tolerance? number the relative error that a reduction may have
---@return nccl.perf.Data
function Data.new(period, make, tolerance)
  return setmetatable({ period = period, make = make, tolerance = tolerance or 0, blocks = {} }, Data)
end

--- `count` elements, at most one period, that start `offset` elements into the data of `rank`.
---@param rank integer?
---@param offset integer
---@param count integer
---@return nccl.Tensor
function Data:slice(rank, offset, count)
  local key = rank or 0
  if not self.blocks[key] then
    local once = self.make(rank)
    local twice = nccl.empty({ 2, self.period }, { dtype = once:dtype(), device = 'cpu' })
    twice[1], twice[2] = once, once
    self.blocks[key] = twice:view(-1)
  end
  return self.blocks[key]:narrow(1, offset % self.period + 1, count)
end

--- Writes the input of `rank` into a flat tensor.
---@param tensor nccl.Tensor
---@param rank integer
function Data:fill(tensor, rank)
  local count = tensor:nElement()
  local done = math.min(count, self.period)
  tensor:narrow(1, 1, done):copy(self:slice(rank, 0, done))
  while done < count do
    local more = math.min(done, count - done)
    tensor:narrow(1, done + 1, more):copy(tensor:narrow(1, 1, more))
    done = done + more
  end
end

---@param tensor nccl.Tensor
---@return number[]
local function numbers(tensor)
  return tensor:to({ device = 'cpu' }):to({ dtype = 'float64' }):totable()
end

--- How many elements of a flat tensor differ from the data of `rank` (nil: the reduction) from `offset` on.
---@param tensor nccl.Tensor
---@param rank integer?
---@param offset integer
---@return integer
function Data:countWrong(tensor, rank, offset)
  local count, period = tensor:nElement(), self.period
  local rest = count - period
  if rest > 0 and not tensor:narrow(1, 1, rest):equal(tensor:narrow(1, period + 1, rest)) then
    local half = math.floor(count / 2)
    return self:countWrong(tensor:narrow(1, 1, half), rank, offset)
      + self:countWrong(tensor:narrow(1, half + 1, count - half), rank, offset + half)
  end

  -- The tensor repeats, so its first period speaks for all of it.
  local length = math.min(count, period)
  local head, wanted = tensor:narrow(1, 1, length), self:slice(rank, offset, length)
  if head:equal(wanted) then
    return 0
  end
  local wrong, actual = 0, numbers(head)
  for i, expected in ipairs(numbers(wanted)) do
    local close = math.abs(actual[i] - expected) <= self.tolerance * math.abs(expected)
    if not close then
      wrong = wrong + math.floor((count - i) / period) + 1
    end
  end
  return wrong
end

return Data
