-- Test data that depends on the rank and the index, as bytes, so that it is the same on every Lua.
local dtypes = require 'spec.support.dtypes'

local data = {}

--- Data repeats after this many elements. A prime divides no vector, tile or chunk, and the
--- repetition makes megabytes cheap to build and to check.
data.period = 251

--- The first `length` bytes of `unit` repeated for ever.
function data.tile(unit, length)
  if length == 0 then
    return ''
  end
  -- Doubling is far quicker than string.rep, which copies byte by byte on Lua 5.1.
  while #unit * 2 <= length do
    unit = unit .. unit
  end
  return length <= #unit and unit:sub(1, length) or unit .. unit:sub(1, length - #unit)
end

local function generator(rank)
  local state = (rank * rank * 7919 + 104729) * rank % 2147483647
  local function draw()
    state = state * 48271 % 2147483647
    return state / 2147483647
  end
  draw()
  draw()
  return draw
end

local function element(dtype, draw, small)
  local info = dtypes.info[dtype]
  if small then
    return dtypes.encode(dtype, { math.floor(draw() * 16) })
  elseif info.fraction then
    local magnitude = 0.5 + draw() * 1.5
    return dtypes.encode(dtype, { draw() < 0.5 and -magnitude or magnitude })
  end
  local bytes = {}
  for i = 1, info.size do
    bytes[i] = string.char(math.floor(draw() * 256))
  end
  -- Odd factors keep a wrapping product from settling on zero.
  if draw() < 0.9 then
    bytes[1] = string.char(math.floor(draw() * 128) * 2 + 1)
  end
  return table.concat(bytes)
end

local units = {}

--- `count` elements for `rank`. Integers cover their whole range; floats have either sign, a
--- magnitude from 0.5 to 2 and a full significand. With `small`, they are whole numbers from 0 to
--- 15, whose sum over up to 8 ranks is exact in every type and in any order.
function data.bytes(dtype, count, rank, small)
  local key = ('%s %d %s'):format(dtype, rank, tostring(small or false))
  if not units[key] then
    local draw, parts = generator(rank), {}
    for i = 1, data.period do
      parts[i] = element(dtype, draw, small)
    end
    units[key] = table.concat(parts)
  end
  return data.tile(units[key], count * dtypes.info[dtype].size)
end

--- `data.bytes` for each of the ranks 1 to `ranks`.
function data.forRanks(dtype, count, ranks, small)
  local list = {}
  for rank = 1, ranks do
    list[rank] = data.bytes(dtype, count, rank, small)
  end
  return list
end

return data
