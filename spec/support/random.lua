-- `random(seed)` is a generator that gives the same choices on every Lua.
local MODULUS = 2147483647

local Random = {}
Random.__index = Random

--- A whole number from `low` to `high`.
function Random:between(low, high)
  self.state = self.state * 48271 % MODULUS
  return low + math.floor(self.state / MODULUS * (high - low + 1))
end

--- True once in `n` times.
function Random:oneIn(n)
  return self:between(1, n) == 1
end

--- An entry of a list, and its index.
function Random:pick(list)
  local index = self:between(1, #list)
  return list[index], index
end

return function(seed)
  local self = setmetatable({ state = seed % (MODULUS - 1) + 1 }, Random)
  -- Neighbouring seeds start out alike.
  for _ = 1, 4 do
    self.state = (self.state * 48271 + self:between(1, 1e9)) % (MODULUS - 1) + 1
  end
  return self
end
