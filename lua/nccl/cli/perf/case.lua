-- One collective at one size: its tensors, a function that calls it, and a check of what it wrote.
local collectives = require 'nccl.cli.perf.collectives'
local interpreted = require 'nccl.interpreted'
local nccl = require 'nccl'

--- What an output holds before the call. Every type has it, and no result of the pattern is equal to it.
local POISON = 127

---@class nccl.perf.World the ranks, and which of them this process holds
---@field ranks integer
---@field devices table<integer, integer> the device of each rank that is here
---@field comm? nccl.Communicator with a process per rank

---@class nccl.perf.Buffers two flat tensors for each rank that is here
---@field inputs table<integer, nccl.Tensor>
---@field outputs table<integer, nccl.Tensor>

---@class nccl.perf.Call
---@field collective nccl.perf.Collective
---@field count integer the elements in one part
---@field data nccl.perf.Data
---@field op? string
---@field root? integer
---@field inPlace? boolean

---@class nccl.perf.Case
---@field world nccl.perf.World
---@field call nccl.perf.Call
---@field root integer
---@field inputs table<integer, nccl.Tensor> by rank, where the rank has one
---@field outputs table<integer, nccl.Tensor> likewise
local Case = {}
Case.__index = Case

--- Memory for every case whose larger tensor has up to `count` elements.
---@param world nccl.perf.World
---@param dtype string
---@param count integer
---@return nccl.perf.Buffers
function Case.buffers(world, dtype, count)
  local buffers = { inputs = {}, outputs = {} }
  for rank, device in pairs(world.devices) do
    buffers.inputs[rank] = nccl.zeros(count, { dtype = dtype, device = device })
    buffers.outputs[rank] = nccl.zeros(count, { dtype = dtype, device = device })
  end
  return buffers
end

---@param world nccl.perf.World
---@param buffers nccl.perf.Buffers
---@param call nccl.perf.Call
---@return nccl.perf.Case
function Case.new(world, buffers, call)
  local self = setmetatable({ world = world, call = call, root = call.root or 1, inputs = {}, outputs = {} }, Case)
  local collective, count = call.collective, call.count

  ---@param buffer nccl.Tensor
  ---@param whole boolean?
  ---@param rank integer
  local function view(buffer, whole, rank)
    if whole then
      return buffer:narrow(1, 1, count * world.ranks)
    end
    local slice = call.inPlace and (collective.splits or collective.joins)
    return buffer:narrow(1, slice and (rank - 1) * count + 1 or 1, count)
  end

  for rank in pairs(world.devices) do
    if rank == self.root or not collective.fromRoot then
      self.inputs[rank] = view(buffers[call.inPlace and 'outputs' or 'inputs'][rank], collective.splits, rank)
    end
    if rank == self.root or not collective.toRoot then
      self.outputs[rank] = view(buffers.outputs[rank], collective.joins, rank)
    end
  end
  return self
end

--- Spoils the outputs and writes the inputs, in that order since they may share bytes.
function Case:prepare()
  for _, output in pairs(self.outputs) do
    output:fill(POISON)
  end
  for rank, input in pairs(self.inputs) do
    self.call.data:fill(input, rank)
  end
  self:synchronize()
end

--- Waits for the work queued on this process's ranks.
function Case:synchronize()
  for _, device in pairs(self.world.devices) do
    if device > 0 then
      nccl.synchronize(device)
    end
  end
end

--- How many elements of this process's outputs are wrong, after `prepare` and one call.
---@return integer
function Case:countWrong()
  local call, wrong = self.call, 0
  for rank, output in pairs(self.outputs) do
    for part = 1, call.collective.joins and self.world.ranks or 1 do
      local source, sourcePart = collectives.origin(call.collective, rank, part, self.root)
      local received = output:narrow(1, (part - 1) * call.count + 1, call.count)
      wrong = wrong + call.data:countWrong(received, source, (sourcePart - 1) * call.count)
    end
  end
  return wrong
end

--- A function that makes the call as a script would, with its arguments worked out beforehand.
---@param async boolean
---@return function
function Case:caller(async)
  local collective, op, comm = self.call.collective, self.call.op, self.world.comm
  local name, root = collective.name, self.root
  local how = op and op ~= 'sum' and { async = async, op = op } or async
  local target = comm or nccl --[[@as table]]
  local method = target[name]

  local function argument(tensors, rootOnly)
    if comm then
      return tensors[comm:rank()]
    end
    return rootOnly and tensors[root] or tensors
  end
  ---@type any, any, any, any
  local a, b, c, d = argument(self.inputs, collective.fromRoot), argument(self.outputs, collective.toRoot), how, root
  local count = (collective.fromRoot or collective.toRoot) and 4 or 3
  if name == 'bcast' then
    a, b, c, count = b, how, root, 3
  end

  -- Four closures, since `unpack` would add to the time of a small call.
  if comm and count == 3 then
    return function()
      return method(comm, a, b, c)
    end
  elseif comm then
    return function()
      return method(comm, a, b, c, d)
    end
  elseif count == 3 then
    return function()
      return method(a, b, c)
    end
  end
  return function()
    return method(a, b, c, d)
  end
end

for _, name in ipairs { 'buffers', 'new', 'prepare', 'synchronize', 'countWrong' } do
  interpreted(Case[name])
end

return Case
