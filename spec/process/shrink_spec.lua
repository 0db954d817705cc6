-- The survivors of a failure go on in a world of their own.
local Stage = require 'spec.support.process.stage'
local contains = require 'spec.support.process.contains'
local route = require 'spec.support.route'

local HELPERS = [[
  local flags = require 'spec.support.process.file_flags'
  local rank = tonumber(os.getenv('RANK')) + 1
  local function die() os.execute('kill -s KILL $PPID') end
  local function list(ranks) return '{' .. table.concat(ranks, ',') .. '}' end
  local function fail(comm, kind)
    raises(function() while true do comm:allReduce(nccl.zeros(1000)) end end, kind or 'peer lost')
  end
  --- Which of the job's ranks a world has, as it finds them by a collective.
  local function members(comm)
    local ranks = comm:allGather(nccl.tensor({ rank }, { dtype = 'int32' })):totable()
    assert(ranks[comm:rank()] == rank)
    return list(ranks)
  end
]]

describe('shrink', function()
  local stage = Stage.between(before_each, after_each)

  for _, victim in ipairs { 1, 3 } do
    it(('leaves out a killed rank %d, and keeps the order of the rest'):format(victim), function()
      local ranks = stage:ranks(HELPERS .. ([[
        local comm = nccl.init()
        comm:allReduce(nccl.zeros(1000))
        assert(#comm:lost() == 0)
        comm:barrier()
        if rank == %d then core.sleep(0.1) die() end
        fail(comm)
        comm:close()
        local lost = comm:lost()
        local survivors, leftOut = comm:shrink()
        raises(function() comm:shrink() end, 'closed', 'already')
        assert(survivors:device() == comm:device() and survivors:localRank() == comm:localRank())
        print(list(lost), list(leftOut), members(survivors), survivors:transport())
      ]]):format(victim), 4)
      local expected = ('{%d}\t{%d}\t%s\t'):format(victim, victim, victim == 1 and '{2,3,4}' or '{1,2,4}')
      for rank, process in ipairs(ranks) do
        assert.equal(rank == victim and '' or expected .. route.world, process:finish(rank == victim and 137 or 0))
      end
      assert.equal('', stage:leftovers())
    end)
  end

  it('works on the children of split and of shrink, down to one rank', function()
    local ranks = stage:ranks(HELPERS .. [[
      local world = nccl.init()
      local comm = world:split(rank > 1 and 1 or nil, -rank)
      for _, victim in ipairs(comm and { 4, 2 } or {}) do
        comm:barrier()
        if rank == victim then core.sleep(0.1) die() end
        fail(comm)
        local leftOut
        comm, leftOut = comm:shrink()
        print(list(leftOut), members(comm))
      end
    ]], 4)
    assert.equal('{1}\t{3,2}\n{2}\t{3}', ranks[3]:finish())
    assert.equal('', ranks[1]:finish())
  end)

  it('waits for a missing rank only as long as it is told, and then that one is left out for good', function()
    local ranks = stage:ranks(HELPERS .. [[
      nccl.init():barrier()
      local comm = nccl.init { name = 'impatient', timeout = tonumber(os.getenv('SPEC_TIMEOUT')) }
      comm:allReduce(nccl.zeros(1000))
      if rank == 2 then
        flags.await('others have ended')
        fail(comm)
        for _ = 1, 2 do
          raises(function() comm:shrink() end, 'peer lost', 'left out')
        end
        return print('left out')
      end
      fail(comm, 'timeout')
      local lost = comm:lost()
      -- On a busy GPU the survivors' calls can end seconds apart.
      flags.post('failed.' .. rank)
      flags.await('failed.' .. 4 - rank)
      local survivors, leftOut = comm:shrink { timeout = 1 }
      print(list(lost), list(leftOut), members(survivors))
    ]], 3, { SPEC_TIMEOUT = route.gpu and 5 or 1 })
    assert.same({ '{2}\t{2}\t{1,3}', '{2}\t{2}\t{1,3}' }, { ranks[1]:finish(), ranks[3]:finish() })
    stage:script('', 'rank.lua.others have ended')
    assert.equal('left out', ranks[2]:finish())
    assert.equal('', stage:leftovers())
  end)

  it('does not wait out the deadline of the communicator for a rank that stops after it has come #slow', function()
    local ranks = stage:ranks(HELPERS .. [[
      local comm = nccl.init { device = 'cpu' }
      comm:barrier()
      if rank == 2 then os.execute('(sleep 0.3; kill -s STOP $PPID) >/dev/null &') else core.sleep(1) end
      local survivors, leftOut = comm:shrink { timeout = 3 }
      print(list(leftOut), survivors:size())
    ]], 3)
    assert.same({ '{2}\t2', '{2}\t2' }, { ranks[1]:finish(), ranks[3]:finish() })
  end)

  it('keeps a rank that has aborted and comes, and not one that has closed', function()
    local ranks = stage:ranks(HELPERS .. [[
      local comm = nccl.init()
      comm:allReduce(nccl.zeros(1000))
      comm:barrier()
      if rank == 3 then
        comm:close()
        raises(function() comm:shrink() end, 'closed')
        return flags.await('done')
      end
      if rank == 2 then fail(comm) else core.sleep(0.2) end
      local survivors, leftOut = comm:shrink()
      print(list(leftOut), members(survivors))
      flags.post('done')
    ]], 3)
    assert.same({ '{3}\t{1,2}', '{3}\t{1,2}', '' }, { ranks[1]:finish(), ranks[2]:finish(), ranks[3]:finish() })
  end)

  it('gives a new world of the same ranks after a mismatch', function()
    local ranks = stage:ranks(HELPERS .. [[
      local comm = nccl.init { check = true }
      raises(function() comm:allReduce(nccl.zeros(rank)) end, 'mismatch')
      local again, leftOut = comm:shrink()
      print(list(comm:lost()), list(leftOut), members(again))
    ]], 2)
    assert.same({ '{}\t{}\t{1,2}', '{}\t{}\t{1,2}' }, { ranks[1]:finish(), ranks[2]:finish() })
  end)

  it('needs a side channel, which ranks that met by an id have only on the CPU', function()
    local ranks = stage:ranks(HELPERS .. [[
      local world = nccl.init { device = 'cpu' }
      local id = nccl.fromBytes(nccl.getUniqueId(), { dtype = 'uint8', device = 'cpu' })
      local comm = nccl.init { id = world:bcast(id):bytes(), rank = rank, size = 2 }
      local ok, result = pcall(comm.shrink, comm)
      print(ok and members(result) or result)
      world:barrier()
    ]], 2)
    for _, process in ipairs(ranks) do
      contains(process:finish(), route.gpu and '[unavailable]' or '{1,2}')
    end
  end)
end)
