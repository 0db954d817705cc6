-- JSON for the command's reports.
local dkjson = require 'dkjson'

local json = {}

--- Every well-formed UTF-8 sequence of more than one byte, from table 3-7 of the Unicode standard.
local SEQUENCES = {
  '^[\194-\223][\128-\191]',
  '^\224[\160-\191][\128-\191]',
  '^[\225-\236\238\239][\128-\191][\128-\191]',
  '^\237[\128-\159][\128-\191]',
  '^\240[\144-\191][\128-\191][\128-\191]',
  '^[\241-\243][\128-\191][\128-\191][\128-\191]',
  '^\244[\128-\143][\128-\191][\128-\191]',
}

--- `bytes` with U+FFFD for each byte that is not UTF-8. Paths and variables may hold any byte; JSON may not.
---@param bytes string
---@return string
local function toUnicode(bytes)
  local parts, at = {}, 1
  while at <= #bytes do
    local valid = bytes:match('^[^\128-\255]+', at)
    for _, sequence in ipairs(SEQUENCES) do
      valid = valid or bytes:match(sequence, at)
    end
    parts[#parts + 1] = valid or '\239\191\189'
    at = at + (valid and #valid or 1)
  end
  return table.concat(parts)
end

--- A copy of `value` in valid Unicode, whose objects list their keys in order so that two reports can be compared.
---@param value any
---@return any
local function prepared(value)
  if type(value) == 'string' then
    return toUnicode(value)
  elseif type(value) ~= 'table' then
    return value
  end
  local copy, names = {}, {}
  for key, item in pairs(value) do
    local name = prepared(key)
    copy[name] = prepared(item)
    if type(name) == 'string' then
      names[#names + 1] = name
    end
  end
  table.sort(names)
  return setmetatable(copy, { __jsonorder = names })
end

--- `value` as one line of JSON. An empty table is `[]`; NaN and the infinities are `null`.
---@param value any
---@return string
function json.encode(value)
  -- Both functions recurse inside `pairs`, and dkjson's cannot be marked: see nccl.interpreted.
  local jit = rawget(_G, 'jit')
  local compiling = jit and jit.status()
  if compiling then
    jit.off()
  end
  local text = dkjson.encode(prepared(value))
  if compiling then
    jit.on()
  end
  return text
end

return json
