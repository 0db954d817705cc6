-- Making, mixing and freeing registered tensors.
local nccl = require 'nccl'
local raises = require 'spec.support.raises'
local values = require 'spec.support.process.values'

local COUNT = 50000

local function isAll(tensor, x)
  values.equal(tensor:min(), x)
  values.equal(tensor:max(), x)
end

return function(add)
  add('ranks that ask for different registered tensors are all told, and go on', function(comm)
    raises(function()
      comm:zeros { comm:rank() == 2 and 5 or 4, 3 }
    end, 'mismatch', '{5, 3}', '{4, 3}')
    raises(function()
      comm:zeros(4, { dtype = comm:rank() == 2 and 'int32' or 'float32' })
    end, 'mismatch', 'int32', 'float32')
    isAll(comm:allReduce(comm:zeros(COUNT):add(1)), comm:size())
  end)

  add('a registered input may have an ordinary output, and the reverse', function(comm)
    local registered, ordinary = comm:zeros(comm:size() * COUNT), nccl.zeros(comm:size() * COUNT)
    isAll(comm:allReduce(registered:fill(comm:rank()), ordinary), values.rankSum(comm))
    isAll(comm:allReduce(ordinary, registered), comm:size() * values.rankSum(comm))
    local gathered = comm:allGather(nccl.zeros(COUNT):fill(comm:rank()), registered)
    isAll(gathered:view(comm:size(), COUNT)[2], 2)
    isAll(comm:reduceScatter(gathered), comm:size() * comm:rank())
  end)

  add('a registered tensor is averaged in place, alone and through buckets', function(comm)
    local flat, views = comm:flatten { nccl.zeros(3), nccl.zeros(2 ^ 18) }
    local share = comm:size() * comm:rank()
    local function isAverage()
      assert(flat:add(-values.rankSum(comm)):norm() < 0.01)
    end
    comm:allReduce(flat:fill(share), { op = 'avg' })
    isAverage()
    flat:fill(share)
    nccl.Buckets(comm, views, { bytes = 2 ^ 20 }):wait()
    isAverage()
  end)

  add('the root alone may have a registered output', function(comm)
    local output = comm:zeros(comm:size() * COUNT)
    if comm:rank() ~= 2 then
      output:free()
      output = nil
    end
    comm:gather(nccl.zeros(COUNT):fill(comm:rank()), output, false, 2)
    comm:gather(comm:zeros(COUNT):fill(comm:rank()), output and output:zero(), false, 2)
    for rank = 1, output and comm:size() or 0 do
      isAll(output:view(comm:size(), COUNT)[rank], rank)
    end
  end)

  add('a registered tensor outlives its communicator, and is ordinary to another', function(comm)
    local side = comm:split(1)
    local t = side:zeros { 2, COUNT }
    comm:allReduce(t[comm:rank() % 2 + 1]:fill(comm:rank()))
    side:close()
    isAll(comm:allReduce(t[comm:rank() % 2 + 1]), comm:size() * values.rankSum(comm))
    values.equal(t:isRegistered(), true)
  end)

  add('a rank frees a registered tensor without the others, who keep theirs', function(comm)
    local t = comm:allReduce(comm:zeros(COUNT):fill(1))
    for turn = 1, comm:size() do
      if turn == comm:rank() then
        t:free()
      elseif turn < comm:rank() then
        isAll(t, comm:size())
      end
      isAll(comm:allReduce(comm:zeros(COUNT):add(turn)), turn * comm:size())
    end
  end)

  add('a send has a registered tensor at one end only, alone and in a plan', function(comm)
    local rank, size, count = comm:rank(), comm:size(), 2 ^ 18
    local registered, ordinary = comm:zeros(count), nccl.zeros(count)
    local right, left = rank % size + 1, (rank - 2) % size + 1
    local function thereAndBack()
      comm:sendRecv(registered, right, ordinary, left)
      comm:sendRecv(ordinary:add(1), left, registered, right)
    end
    registered:fill(10 * rank)
    thereAndBack()
    local plan = nccl.plan(thereAndBack)
    for _ = 1, 3 do
      plan:run()
    end
    isAll(registered, 10 * rank + 4)
  end)

  add('buckets reduce the views of comm:flatten', function(comm)
    local flat, views = comm:flatten { nccl.zeros(COUNT), values.ramp(comm:rank()), nccl.zeros { 3, COUNT } }
    views[1]:fill(comm:rank())
    views[3]:fill(2 * comm:rank())
    local buckets = nccl.Buckets(comm, views, { bytes = 4 * COUNT, op = 'sum' })
    for i = #views, 1, -1 do
      buckets:ready(i)
    end
    buckets:wait()
    isAll(views[1], values.rankSum(comm))
    values.isRamp(flat:narrow(1, COUNT + 1, 3), values.rankSum(comm))
    isAll(views[3], 2 * values.rankSum(comm))
  end)
end
