-- Rank 1 alone touches the file, so the ranks need no shared file system.
local Model = require 'model'
local nccl = require 'nccl'

local checkpoint = {}

function checkpoint.save(world, path, epoch)
  if world.isFirst then
    local tensors = { epoch = nccl.tensor({ epoch }, { dtype = 'int32', device = 'cpu' }) }
    for i, name in ipairs(Model.NAMES) do
      tensors[name] = world.here[1].model.parameters[i]
    end
    nccl.save(path, tensors)
  end
end

--- Gives every rank the parameters in `path`, if it exists, and returns how many epochs they have had.
function checkpoint.resume(world, path)
  local epoch, file = 0, world.isFirst and io.open(path)
  if file then
    file:close()
    local tensors = nccl.load(path, { device = 'cpu' })
    local function field(name, count)
      if not tensors[name] or tensors[name]:nElement() ~= count then
        error(("%s is not this model's checkpoint: it has no '%s' of %d elements"):format(path, name, count), 0)
      end
      return tensors[name]
    end
    for i, parameter in ipairs(world.here[1].model.parameters) do
      parameter:copy(field(Model.NAMES[i], parameter:nElement()))
    end
    epoch = field('epoch', 1):sum()
  end
  world.comm:bcast(world:tensors(function(replica)
    return replica.model.flatParameters
  end))
  return world:sum(epoch)
end

return checkpoint
