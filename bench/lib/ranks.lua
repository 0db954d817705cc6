-- Usage: ranks.lua N COMMAND...
-- Starts N ranks as `lua-nccl run` does, with their output as they write it.
require 'nccl'
os.exit(require('nccl.core').launch { ranks = tonumber(arg[1]), command = { select(2, ...) }, prefix = false })
