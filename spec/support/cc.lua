-- Builds small shared libraries with the C compiler.
local shell = require 'spec.support.shell'

local cc = {}

cc.available = shell.run({ 'cc', '--version' }).status == 0

--- Compiles the C text `source` to the library `path`; `flags` are further words for the linker.
function cc.library(path, source, flags)
  shell.write(path .. '.c', source)
  local command = { 'cc', '-shared', '-fPIC', '-o', path, path .. '.c' }
  for _, flag in ipairs(flags or {}) do
    command[#command + 1] = flag
  end
  shell.output(command)
  return path
end

return cc
