-- Two ways to turn every rank's gradients into one step of gradient descent. Each is given the world and returns
-- `ready(i)`, to call once gradient i is queued on every rank here, and `finish(rate)`, which ends the step.
local Model = require 'model'
local nccl = require 'nccl'

local exchange = {}

--- For each parameter, the models' tensors in `field` as a collective takes them.
local function byParameter(world, field)
  local lists = {}
  for i in ipairs(Model.NAMES) do
    lists[i] = world:tensors(function(replica)
      return replica.model[field][i]
    end)
  end
  return lists
end

--- Every rank receives the summed gradients and updates its own parameters.
function exchange.buckets(world)
  local buckets = nccl.Buckets(world.comm, byParameter(world, 'gradients'), { op = 'sum' })
  local function ready(i)
    buckets:ready(i)
  end
  local function finish(rate)
    buckets:wait()
    for _, replica in ipairs(world.here) do
      replica.model.flatParameters:add(-rate, replica.model.flatGradients)
    end
  end
  return ready, finish
end

--- Each parameter is updated on the rank that owns it, and the others pull the result.
function exchange.store(world)
  local gradients, parameters = byParameter(world, 'gradients'), byParameter(world, 'parameters')
  local store, currentRate = nccl.KVStore(world.comm), nil
  for i, name in ipairs(Model.NAMES) do
    store:init(name, world.here[1].model.parameters[i])
  end
  store:setUpdater(function(_, summed, stored)
    stored:add(-currentRate, summed)
  end)
  local function ready(i)
    store:push(Model.NAMES[i], gradients[i])
  end
  local function finish(rate)
    currentRate = rate
    for i, name in ipairs(Model.NAMES) do
      store:pull(name, parameters[i])
    end
  end
  return ready, finish
end

return exchange
