-- Starts busted in the interpreter that runs this file; the `busted` command is tied to one Lua.
require('busted.runner')({ standalone = false })
