-- Numbers of bytes as people type and read them.
local sizes = {}

local UNITS = { [''] = 1, K = 2 ^ 10, M = 2 ^ 20, G = 2 ^ 30, T = 2 ^ 40 }

--- The bytes in `4096`, `8M`, `1.5G` or `64KiB`, or nil and why not.
---@param text string
---@return integer?, string?
function sizes.parse(text)
  local digits, unit = text:upper():gsub('([KMGT])IB$', '%1'):match('^(%d+%.?%d*)([KMGT]?)B?$')
  local bytes = digits and tonumber(digits) * 1.0 * UNITS[unit]
  if not bytes or bytes < 1 or bytes > 2 ^ 50 or (unit == '' and bytes % 1 ~= 0) then
    return nil, ("'%s' is not a size: expected bytes from 1 to 1024T, such as 4096, 64K, 8M or 1G"):format(text)
  end
  return math.floor(bytes)
end

--- `bytes` in the largest unit that it reaches: `512 B`, `8 MiB`.
---@param bytes number
---@return string
function sizes.show(bytes)
  for _, unit in ipairs { 'T', 'G', 'M', 'K' } do
    if bytes >= UNITS[unit] then
      return ('%.4g %siB'):format(bytes / UNITS[unit], unit)
    end
  end
  return ('%.4g B'):format(bytes)
end

return sizes
