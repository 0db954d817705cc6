-- `raises(f, kind, ...)` requires that `f` raises a string with a position inside `f`, the kind in
-- brackets at its end, and each further argument as plain text. It returns the message.
-- `f` must not make the call with `return`: a tail call has no position.
local nccl = require 'nccl'

return function(f, kind, ...)
  local ok, message = pcall(f)
  if ok then
    error(('expected an error of kind [%s], got none'):format(kind), 2)
  elseif type(message) ~= 'string' then
    error(('expected a string error, got a %s: %s'):format(type(message), tostring(message)), 2)
  end
  local function need(holds, what)
    if not holds then
      error(('expected %s in: %s'):format(what, message), 3)
    end
  end
  local source = debug.getinfo(f, 'S')
  local file, line = message:match('^(.-):(%d+): ')
  need(
    file == source.short_src and tonumber(line) >= source.linedefined and tonumber(line) <= source.lastlinedefined,
    ('a position in %s:%d-%d'):format(source.short_src, source.linedefined, source.lastlinedefined)
  )
  need(message:match('%[([^%[%]]*)%]$') == kind and nccl.errorKind(message) == kind, 'the kind [' .. kind .. ']')
  local text = message:sub(#file + #line + 4)
  for _, wanted in ipairs { ... } do
    need(text:find(wanted, 1, true), ('%q'):format(wanted))
  end
  return message
end
