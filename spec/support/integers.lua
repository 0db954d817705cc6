-- Wrapping arithmetic on little-endian byte strings, since not every Lua has 64-bit integers.
local integers = {}

local function carried(columns)
  local carry = 0
  for i, column in ipairs(columns) do
    local total = column + carry
    columns[i], carry = string.char(total % 256), math.floor(total / 256)
  end
  return table.concat(columns)
end

function integers.sum(a, b)
  local columns = {}
  for i = 1, #a do
    columns[i] = a:byte(i) + b:byte(i)
  end
  return carried(columns)
end

function integers.prod(a, b)
  local columns = {}
  for i = 1, #a do
    columns[i] = 0
    for j = 1, i do
      columns[i] = columns[i] + a:byte(j) * b:byte(i + 1 - j)
    end
  end
  return carried(columns)
end

local function isNegative(a, signed)
  return signed and a:byte(-1) >= 128 or false
end

local function negated(a)
  return integers.prod(a, ('\255'):rep(#a))
end

function integers.less(a, b, signed)
  if isNegative(a, signed) ~= isNegative(b, signed) then
    return isNegative(a, signed)
  end
  for i = #a, 1, -1 do
    if a:byte(i) ~= b:byte(i) then
      return a:byte(i) < b:byte(i)
    end
  end
  return false
end

function integers.min(a, b, signed)
  return integers.less(b, a, signed) and b or a
end

function integers.max(a, b, signed)
  return integers.less(a, b, signed) and b or a
end

--- `a` divided by the positive Lua number `divisor`, toward zero.
function integers.divide(a, divisor, signed)
  if isNegative(a, signed) then
    return negated(integers.divide(negated(a), divisor, false))
  end
  local quotient, rest = '', 0
  for i = #a, 1, -1 do
    rest = rest * 256 + a:byte(i)
    quotient, rest = string.char(math.floor(rest / divisor)) .. quotient, rest % divisor
  end
  return quotient
end

return integers
