-- Argument checks for the parts of the API that are written in Lua.
local errors = require 'nccl.errors'
local interpreted = require 'nccl.interpreted'

local check = {}

--- Returns `value` if it is a whole number from `low` to `high`.
---@param name string the public function
---@param what string the argument
---@param value any
---@param low integer
---@param high integer
---@return integer
function check.whole(name, what, value, low, high)
  if type(value) ~= 'number' or value % 1 ~= 0 or value < low or value > high then
    local wanted = '%s must be a whole number from %.0f to %.0f, got %s'
    errors.raise(name, wanted:format(what, low, high, errors.show(value)))
  end
  return math.floor(value)
end

--- Returns `options`, or an empty table for nil, if it has no key outside `keys`.
---@param name string the public function
---@param options any
---@param keys string[]
---@return table
function check.options(name, options, keys)
  if options == nil then
    return {}
  elseif type(options) ~= 'table' then
    errors.raise(name, 'options must be a table, got ' .. errors.show(options))
  elseif getmetatable(options) then
    errors.raise(name, 'options must be a plain table, got one with a metatable')
  end
  for key in next, options do
    local known = false
    for _, allowed in ipairs(keys) do
      known = known or key == allowed
    end
    if not known then
      errors.raise(name, ('unknown option %s: expected %s'):format(errors.show(key), table.concat(keys, ', ')))
    end
  end
  return options
end

--- Returns the length of `list` if it is a table with the keys 1 to n and no others.
---@param name string the public function
---@param what string the argument
---@param list any
---@return integer
function check.list(name, what, list)
  if type(list) ~= 'table' then
    errors.raise(name, ('%s must be a list, got %s'):format(what, errors.show(list)))
  end
  local length = 0
  for key in next, list do
    if type(key) ~= 'number' or key % 1 ~= 0 or key < 1 then
      errors.raise(name, ('%s must be a list, but has the key %s'):format(what, errors.show(key)))
    end
    length = length + 1
  end
  for i = 1, length do
    if rawget(list, i) == nil then
      errors.raise(name, ('%s[%d] is nil: the list has a hole'):format(what, i))
    end
  end
  return length
end

--- `f`, made to refuse a value after its first `count` arguments. A `:` in `name` adds one for `self`.
---@generic F: function
---@param name string the public function
---@param count integer
---@param f F
---@return F
function check.limit(name, count, f)
  local own = name:find(':') and 1 or 0
  return function(...)
    for position = own + count + 1, select('#', ...) do
      local extra = select(position, ...)
      if extra ~= nil then
        local message = 'it takes %d arguments, got %s as argument %d'
        errors.raise(name, message:format(count, errors.show(extra), position - own))
      end
    end
    return f(...)
  end
end

--- Limits each method of `class` to its count of arguments.
---@param prefix string what errors put before a method's name
---@param class table
---@param counts table<string, integer>
function check.limitMethods(prefix, class, counts)
  for key, count in next, counts do
    class[key] = check.limit(prefix .. key, count, class[key])
  end
end

interpreted(check.limitMethods)
interpreted(check.options)
interpreted(check.list)

return check
