-- The five collectives on every GPU, or on 4 devices where there is one GPU or none. Each result is checked.
local nccl = require 'nccl'

if nccl.getDeviceCount() == 1 and not os.getenv('LUA_NCCL_DEVICES') then
  nccl.configure { devices = 4 }
end
local ranks = nccl.getDeviceCount()
local count = 2 * ranks

--- A list of `n` values, from `value(1)` to `value(n)`.
local function list(n, value)
  local values = {}
  for i = 1, n do
    values[i] = value(i)
  end
  return values
end

--- Element `i` of a rank's input, and of the sum over all ranks.
local function input(rank, i)
  return 100 * rank + i
end
local function sum(i)
  return 100 * ranks * (ranks + 1) / 2 + ranks * i
end

--- A fresh input on each device.
local function inputs()
  return list(ranks, function(rank)
    local values = list(count, function(i)
      return input(rank, i)
    end)
    return nccl.tensor(values, { device = rank })
  end)
end

--- Checks that each rank's tensor has `length` elements, equal to `expected(rank, i)`, and shows the first one.
local function check(name, tensors, length, expected)
  for rank = 1, ranks do
    local values = tensors[rank]:totable()
    assert(#values == length, ('%s: rank %d has %d elements, not %d'):format(name, rank, #values, length))
    for i, value in ipairs(values) do
      local wanted = expected(rank, i)
      assert(value == wanted, ('%s: element %d of rank %d is %g, not %g'):format(name, i, rank, value, wanted))
    end
  end
  local shown = list(math.min(length, 8), function(i)
    return ('%g'):format(tensors[1][i])
  end)
  print(('%-14s ok   rank 1 has %s%s'):format(name, table.concat(shown, ' '), length > #shown and ' ...' or ''))
end

local transport = nccl.createCommunicators(ranks):transport()
print(('backend %s, %d devices, transport %s'):format(nccl.backend(), ranks, transport))
print(('Element i of rank r starts as 100 r + i, for i from 1 to %d.'):format(count))

-- Every rank gets the sum, in place.
check('allReduce', nccl.allReduce(inputs()), count, function(_, i)
  return sum(i)
end)

-- Only the root, rank 1 by default, gets the sum.
local tensors = inputs()
nccl.reduce(tensors)
check('reduce', tensors, count, function(rank, i)
  return rank == 1 and sum(i) or input(rank, i)
end)

-- Every rank gets the root's tensor.
check('bcast', nccl.bcast(inputs(), { root = ranks }), count, function(_, i)
  return input(ranks, i)
end)

-- Every rank gets all the tensors, joined in rank order.
check('allGather', nccl.allGather(inputs()), ranks * count, function(_, i)
  return input(math.ceil(i / count), (i - 1) % count + 1)
end)

-- Each rank gets its own part of the sum.
check('reduceScatter', nccl.reduceScatter(inputs()), 2, function(rank, i)
  return sum(2 * (rank - 1) + i)
end)
