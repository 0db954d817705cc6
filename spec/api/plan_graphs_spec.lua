-- On GPUs a plan's first run goes step by step, its second is captured, and the later ones only launch graphs.
local lists = require 'spec.support.lists'
local nccl = require 'nccl'
local route = require 'spec.support.route'

local RUNS = 5

describe('a plan that is run as CUDA graphs', function()
  if not route.gpu then
    return pending('needs a GPU')
  end

  for _, ranks in ipairs { 2, 8 } do
    for name, mode in pairs { blocking = false, queued = true, overlapped = { overlap = true } } do
      it(('uses new contents at each %s run on %d ranks'):format(name, ranks), function()
        local list, gathered = lists.zeros(ranks, 1000), lists.zeros(ranks, 1000 * ranks)
        local total = nccl.zeros(1000, { device = ranks, dtype = 'float64' })
        local plan = nccl.plan(function()
          list[1]:add(1)
          nccl.allReduce(list)
          nccl.allGather(list, gathered)
          total:copy(gathered[ranks]:narrow(1, 1, 1000)):mul(2)
        end)
        for run = 1, RUNS do
          for rank = 1, ranks do
            list[rank]:fill(run)
          end
          plan:run(mode)
          local expected = 2 * (run * ranks + 1)
          assert.same({ expected, expected }, { total:min(), total:max() })
        end
        plan:free()
      end)
    end
  end

  it('keeps its place among other calls, with many runs in flight', function()
    local list = lists.zeros(2, 256)
    local plan = nccl.plan(function()
      list[1]:add(1)
      nccl.allReduce(list, { op = 'max' })
    end)
    for run = 1, 300 do
      plan:run(run % 3 == 0 and { overlap = true } or true)
      list[2]:add(1)
      nccl.bcast(list, { root = 2, overlap = run % 2 == 0, async = true })
    end
    plan:free()
    assert.same({ 600, 600 }, lists.read(list, 'min'))
  end)

  -- On one GPU such calls share a kernel, in which one thread reads what another wrote for the call before.
  it('keeps the order of small calls that each shift the last result', function()
    local COUNT, CALLS = 6000, 120
    local function shift(list)
      for call = 1, CALLS do
        local from, to = call % 2 * COUNT + call, (call + 1) % 2 * COUNT + 2 * call
        local count = call % 40 == 0 and 5000 or 31 * call
        nccl.allReduce(
          { list[1]:narrow(1, from, count), list[2]:narrow(1, from, count) },
          { list[1]:narrow(1, to, count), list[2]:narrow(1, to, count) },
          { op = call % 25 == 0 and 'max' or 'sum' }
        )
      end
    end
    local values = {}
    for i = 1, 2 * COUNT do
      values[i] = i
    end
    local planned, direct = lists.zeros(2, 2 * COUNT), lists.zeros(2, 2 * COUNT)
    local plan = nccl.plan(function()
      shift(planned)
    end)
    for run = 1, RUNS do
      for rank = 1, 2 do
        direct[rank]:copy(planned[rank]:copy(nccl.tensor(values):mul(run + rank):mul(2 ^ -100)))
      end
      plan:run()
      shift(direct)
      assert.same({ true, true }, { planned[1]:equal(direct[1]), planned[2]:equal(direct[2]) })
    end
    plan:free()
  end)

  it('runs more steps than one graph or the queue of a stream holds', function()
    local list = lists.zeros(3, 256)
    local plan = nccl.plan(function()
      for _ = 1, 1500 do
        list[1]:add(1)
        nccl.bcast(list)
      end
    end)
    for _ = 1, 3 do
      plan:run()
    end
    plan:free()
    assert.same({ 4500, 4500, 4500 }, lists.read(list, 'min'))
  end)

  for _, ending in ipairs { 'close', 'abort' } do
    it(('does not hold up the %s of its communicator'):format(ending), function()
      local comm, list = nccl.createCommunicators { 2, 1 }, { nccl.zeros(8, { device = 2 }), nccl.zeros(8) }
      local plan = nccl.plan(function()
        comm:allReduce(list)
      end)
      for _ = 1, RUNS do
        plan:run()
      end
      comm[ending](comm)
      assert.equal('closed', nccl.errorKind(select(2, pcall(plan.run, plan))))
      assert.equal(8, list[1]:fill(1):sum())
    end)
  end
end)
