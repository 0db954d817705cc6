-- Prints a LuaRocks configuration for the interpreter that runs this file.
-- The arguments are its full path and the folder that holds lua.h.
local interpreter, headers = arg[1], arg[2]
local bin, name = interpreter:match('^(.*)/([^/]+)$')

---@param key string
---@param value string
local function set(key, value)
  print(('%s = %q'):format(key, value))
end

print('variables, rocks_provided = {}, {}')
set('lua_interpreter', name)
set('variables.LUA', interpreter)
set('variables.LUA_BINDIR', bin)
set('variables.LUA_DIR', (bin:gsub('/bin$', '')))
set('variables.LUA_INCDIR', headers)

-- What the system's packages provide need not be downloaded.
for _, rock in ipairs({ 'argparse', 'dkjson' }) do
  local found, module = pcall(require, rock)
  local version = found and tostring(module.version):match('%d[%d.]*')
  if version then
    set('rocks_provided.' .. rock, version .. '-1')
  end
end
