-- Times a collective at each size, type, op and root.
local Case = require 'nccl.cli.perf.case'
local collectives = require 'nccl.cli.perf.collectives'
local nccl = require 'nccl'
local pattern = require 'nccl.cli.perf.pattern'

local now = require('nccl.core').now

---@class nccl.perf.Figures
---@field time number microseconds a call, averaged over the ranks
---@field algbw number GB/s
---@field busbw number GB/s
---@field wrong? integer

---@class nccl.perf.Row
---@field size integer the bytes in the larger of a rank's two tensors
---@field count integer the elements in one part of it
---@field type string
---@field op? string
---@field root? integer
---@field outOfPlace? nccl.perf.Figures
---@field inPlace? nccl.perf.Figures

--- The elements in one part at each size: rounded down, at least one, and none twice.
---@param settings nccl.perf.Settings
---@param unit integer the bytes that a count of one takes
---@return integer[]
local function countsFor(settings, unit)
  local counts, bytes = {}, settings.minBytes * 1.0
  while bytes <= settings.maxBytes do
    local count = math.max(1, math.floor(bytes / unit))
    if count ~= counts[#counts] then
      counts[#counts + 1] = count
    end
    bytes = bytes * settings.factor
  end
  return counts
end

--- The seconds that one call takes, and the wrong elements over all ranks if they are counted.
---@param case nccl.perf.Case
---@param settings nccl.perf.Settings
---@return number, integer?
local function measure(case, settings)
  local comm, call = case.world.comm, case:caller(not settings.blocking)
  local function timed(iterations)
    local start = now()
    for _ = 1, iterations do
      call()
    end
    if not settings.blocking then
      case:synchronize()
    end
    return now() - start
  end

  case:prepare()
  timed(settings.warmup)
  if comm then
    comm:barrier()
  end
  local seconds = timed(settings.iterations) / settings.iterations
  seconds = comm and comm:allReduce(seconds, nil, { op = 'avg' }) or seconds
  if settings.checks == 0 then
    return seconds, nil
  end
  local wrong = 0
  for _ = 1, settings.checks do
    case:prepare()
    timed(1)
    wrong = wrong + case:countWrong()
  end
  return seconds, math.floor(comm and comm:allReduce(wrong) or wrong)
end

--- Calls `emit` with each row as soon as it is measured.
---@param world nccl.perf.World
---@param settings nccl.perf.Settings
---@param emit fun(row: nccl.perf.Row)
return function(world, settings, emit)
  local collective = settings.collective
  local parts = collectives.parts(collective, world.ranks)
  local busFactor = nccl.describe(collective.name, { ranks = world.ranks, shape = { parts }, dtype = 'int8' }).busFactor

  ---@param buffers nccl.perf.Buffers
  ---@param data nccl.perf.Data
  ---@param row nccl.perf.Row
  local function complete(buffers, data, row)
    for _, form in ipairs(collective.only and { collective.only } or { 'outOfPlace', 'inPlace' }) do
      local call = { collective = collective, count = row.count, data = data, op = row.op, root = row.root }
      call.inPlace = form == 'inPlace'
      local seconds, wrong = measure(Case.new(world, buffers, call), settings)
      local algbw = row.size / seconds / 1e9
      row[form] = { time = seconds * 1e6, algbw = algbw, busbw = algbw * busFactor, wrong = wrong }
    end
    return row
  end

  local roots = {} ---@type integer[]
  for rank = 1, world.ranks do
    if settings.root == 'all' or settings.root == rank then
      roots[#roots + 1] = rank
    end
  end

  for _, dtype in ipairs(settings.types) do
    local unit = parts * nccl.empty(0, { dtype = dtype, device = 'cpu' }):elementSize()
    local counts = countsFor(settings, unit)
    local buffers = Case.buffers(world, dtype, counts[#counts] * parts)
    for i = 1, settings.ops and #settings.ops or 1 do
      local op = settings.ops and settings.ops[i]
      local data = pattern(dtype, op, world.ranks)
      for j = 1, math.max(1, #roots) do
        for _, count in ipairs(counts) do
          emit(complete(buffers, data, { size = count * unit, count = count, type = dtype, op = op, root = roots[j] }))
        end
      end
    end
  end
end
