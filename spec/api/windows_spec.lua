-- Registered tensors on NCCL, where they are windows or registered buffers.
local collect = require 'spec.support.collect_garbage'
local lists = require 'spec.support.lists'
local nccl = require 'nccl'
local route = require 'spec.support.route'

local MIB = 2 ^ 20

describe('a registered list on NCCL', function()
  if route.transport ~= 'nccl' then
    return pending('needs a GPU and NCCL')
  end

  local function ranked(list)
    for rank, t in ipairs(list) do
      t:fill(rank)
    end
    return list
  end

  for _, ranks in ipairs { 2, 8 } do
    it(('is reduced at every size on %d ranks, alone and in a plan'):format(ranks), function()
      local comm, sum = nccl.createCommunicators(route.devices(ranks)), ranks * (ranks + 1) / 2
      for _, count in ipairs { 1, 257, MIB + 3, 16 * MIB } do
        local input, output = comm:zeros(count), comm:zeros(count)
        assert.equal(0, output[ranks]:norm())
        comm:allReduce(ranked(input), output)
        assert.same({ sum, sum }, { output[1]:min(), output[ranks]:max() })
        local plan = nccl.plan(function()
          comm:allReduce(ranked(input))
        end)
        for _ = 1, 3 do
          plan:run()
          assert.same({ sum, sum }, { input[ranks]:min(), input[1]:max() })
        end
        plan:free()
      end
    end)
  end

  for _, dtype in ipairs { 'float32', 'bfloat16', 'float16', 'float64', 'int32' } do
    it(('has the average that ordinary %s tensors have, in place or not'):format(dtype), function()
      local comm = nccl.createCommunicators(route.devices(3))
      -- Only one term is not zero, so the order of the sum cannot show, and the rounding of a third does.
      local function filled(list)
        for rank, t in ipairs(list) do
          t:fill(rank == 2 and 7 or 0)
        end
        return list
      end
      for _, count in ipairs { 5, MIB + 3 } do
        local input, output = comm:zeros(count, { dtype = dtype }), comm:zeros(count, { dtype = dtype })
        local ordinary = { input[1]:clone(), input[2]:clone(), input[3]:clone() }
        local expected = lists.read(comm:allReduce(filled(ordinary), { op = 'avg' }), 'min')
        comm:allReduce(filled(input), output, { op = 'avg' })
        assert.same({ expected, { 0, 7, 0 } }, { lists.read(output, 'max'), lists.read(input, 'min') })
        local plan = nccl.plan(function()
          comm:allReduce(filled(input), { op = 'avg' })
        end)
        for _, mode in ipairs { false, true, { overlap = true } } do
          plan:run(mode)
          assert.same({ expected, expected }, { lists.read(input, 'min'), lists.read(input, 'max') })
        end
        plan:free()
      end
    end)
  end

  it('gives its memory back', function()
    local comm = nccl.createCommunicators(route.devices(2))
    local function freeAfter(count)
      for _ = 1, count do
        comm:allReduce(comm:zeros(4 * MIB), nil, true)
      end
      nccl.synchronizeAll()
      collect()
      nccl.synchronizeAll()
      comm:zeros(1)
      return (nccl.getMemoryUsage(1))
    end
    local before = freeAfter(10)
    assert.is_true(before - freeAfter(100) < 128 * MIB)
  end)

  for _, ending in ipairs { 'close', 'abort' } do
    it(('outlives the %s of its communicator'):format(ending), function()
      local comm = nccl.createCommunicators { 2, 1 }
      local list = comm:allReduce(ranked(comm:zeros(MIB)))
      comm[ending](comm)
      assert.same({ 6, 6 }, lists.read(nccl.allReduce { list[2], list[1] }, 'min'))
      list[1]:free()
      list[2]:free()
    end)
  end
end)
