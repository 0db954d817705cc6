-- A trace of ranks on the two hosts of `scripts/with-hosts 2`.
local Stage = require 'spec.support.process.stage'
local contains = require 'spec.support.process.contains'
local jobs = require 'spec.support.cluster.jobs'
local shell = require 'spec.support.shell'
local traces = require 'spec.support.traces'

local AHEAD = { 'unshare', '--time', '--monotonic', '86400', '--kill-child' }

--- Sets the date in a trace's header back by some years. No namespace can do that to a host.
local function falsifyDate(path)
  local bytes = shell.read(path)
  shell.write(path, bytes:sub(1, 47) .. string.char(bytes:byte(48) - 1) .. bytes:sub(49))
end

describe('the trace of two hosts whose clocks differ', function()
  local obstacle = jobs.obstacle('unshare')
  if obstacle or shell.run({ 'unshare', '--time', 'true' }).status ~= 0 then
    return pending(obstacle or 'needs time namespaces')
  end

  local stage = Stage.between(before_each, after_each)

  it('names a slow rank on the host that is behind', function()
    stage.placement = 'blocks'
    local folder, script, ranks = stage.folder .. '/trace', stage:script(traces.SLOW_JOB .. 'print(nccl.time())'), {}
    local env = { LUA_NCCL_BACKEND = 'cpu', LUA_NCCL_TRACE = folder, SPEC_TRANSPORT = 'ucx', SLOW = 2 }
    for rank = 1, 4 do
      ranks[rank] = stage:rank(script, rank, 4, env, rank > 2 and AHEAD or nil)
    end
    for rank, process in ipairs(ranks) do
      ranks[rank] = tonumber(process:finish())
    end
    assert.near(86400, ranks[3] - ranks[1], 100)
    for path in shell.output({ 'find', folder, '-name', '*.trace' }):gmatch('[^\n]+') do
      if shell.read(path):sub(69, 70) == 'n1' then
        falsifyDate(path)
      end
    end

    local summary = traces.summary(folder)
    contains(summary, '4 ranks on 2 hosts', 'clocks are aligned', 'It ran on n1.')
    assert.matches('\nRank 2 holds the job up, at %S*rank%.lua:4%.\n', summary)
    local launches = traces.launches(folder)
    for index, slow in ipairs(launches[2]) do
      local other = launches[4][index]
      local gap = math.max(slow.ts - (other.ts + other.dur), other.ts - (slow.ts + slow.dur))
      -- Alignment may make two calls just touch, and rounding then parts them by nanoseconds.
      assert.is_true(gap < 1, ('call %d is %g µs apart on two ranks'):format(index, gap))
    end
  end)
end)
