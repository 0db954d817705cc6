-- Start-up, each sample in a new process with no kernel cache.
local child = require 'spec.support.child'
local job = require 'bench.lib.job'
local peers = require 'bench.lib.peers'
local shell = require 'spec.support.shell'
local timing = require 'bench.lib.timing'

local library = job.transport == 'nccl' and require('nccl.core').system().nccl.path or ''

--- Runs `first_call.lua` for each of the `kinds` in turn, `rounds` times over.
---@param kinds string[]
---@param rounds integer
---@return bench.Time[]
local function sample(kinds, rounds)
  local samples, times = {}, {}
  for round = 1, rounds do
    for i, kind in ipairs(kinds) do
      local command =
        { child.interpreter, peers.root .. '/lib/first_call.lua', kind, job.transport, job.build, library }
      samples[i] = samples[i] or {}
      samples[i][round] = tonumber(shell.output(command, { env = { CUDA_CACHE_DISABLE = '1' } }):match('%S+$'))
    end
  end
  for i, kind in ipairs(kinds) do
    times[i] = timing.summarize(kind, samples[i])
  end
  return times
end

if job.transport == 'host' then
  local times = sample({ 'require' }, 15)
  job.report { name = 'luajit', times = times, wrong = 0, figures = { require = times[1].median * 1e3 } }
else
  -- An open context keeps the driver from putting the GPU to sleep between samples.
  peers.gpu(job.build)
  local times = sample({ 'lua-nccl', job.transport == 'nccl' and 'NCCL from C' or nil }, 3)
  local added = times[1].median - (times[2] and times[2].median or 0)
  job.report { name = 'allReduce', times = times, wrong = 0, figures = { firstCall = added } }
end
