-- The uneven collectives against the plain-Lua reference.
local data = require 'spec.support.data'
local dtypes = require 'spec.support.dtypes'
local guarded = require 'spec.support.guarded'
local nccl = require 'nccl'
local planned = require 'spec.support.planned'
local raises = require 'spec.support.raises'
local reference = require 'spec.support.reference'
local uneven = require 'spec.support.uneven'
local values = require 'spec.support.process.values'

--- This rank's input and output, and the guards around them.
local function buffers(comm, call, bytes)
  local rank, rooms = comm:rank(), {}
  local inputRows, outputRows = uneven.inputRows(call, rank), uneven.outputRows(call, rank)
  if call.registered then
    local most = 0
    for other = 1, comm:size() do
      most = math.max(most, uneven.inputRows(call, other), uneven.outputRows(call, other))
    end
    rooms = comm:zeros({ 2, guarded.room(most * call.width, call.dtype) }, { dtype = call.dtype })
  end
  local function place(which, contents, rows)
    local guard = guarded(contents, { dtype = call.dtype, offset = rank, within = rooms[which] })
    return guard.tensor:view(rows, call.width), guard
  end
  if not call.inPlace then
    local input, inputGuard = place(1, bytes, inputRows)
    local output, outputGuard = place(2, outputRows * call.width, outputRows)
    return input, output, { inputGuard, outputGuard }
  end
  local earlier, rowBytes = uneven.sum(call.counts, rank - 1), call.width * dtypes.info[call.dtype].size
  if uneven.splits[call.name] then
    local whole, guard = place(1, bytes, inputRows)
    return whole, whole:narrow(1, earlier + 1, outputRows), { guard }
  end
  bytes = data.tile('\090', earlier * rowBytes) .. bytes
  local whole, guard = place(1, bytes .. data.tile('\090', outputRows * rowBytes - #bytes), outputRows)
  return whole:narrow(1, earlier + 1, inputRows), whole, { guard }
end

--- Besides the reference's fields, `call` may have `allocates`, `exchanges`, `inPlace`, `registered`, `planned`
--- and `mode`.
local function exercise(comm, call)
  local rank = comm:rank()
  call.dtype, call.width = call.dtype or 'float32', call.width or 3
  call.root = uneven.rooted[call.name] and (call.root or 1) or nil
  local inputs, wanted = uneven.inputs(call), uneven.incoming(call, rank)
  local input, output, guards = buffers(comm, call, inputs[rank])
  local result, incoming
  local function make(options)
    options = options or {}
    options.op, options.root = call.op, call.root
    options.output = not call.allocates and output or nil
    -- Not `wanted` itself, which the call would return to be compared with itself.
    options.incoming = not call.exchanges and uneven.incoming(call, rank) or nil
    result, incoming = uneven.make(comm, call.name, input, uneven.sent(call, rank), options)
  end
  local mode = call.mode and { [call.mode] = true } or {}
  if call.planned then
    planned(make, mode, guards)
  else
    make(mode)
  end

  local expected = uneven.expected(call, inputs, rank)
  values.equal(result ~= nil, expected ~= nil)
  values.equal(incoming and table.concat(incoming, ' '), wanted and table.concat(wanted, ' '))
  if expected then
    values.equal(rawequal(result, output), not call.allocates)
    values.equal(table.concat(result:size(), 'x'), ('%dx%d'):format(uneven.outputRows(call, rank), call.width))
    reference.same(call.dtype, result:bytes(), expected, ('%s on rank %d'):format(call.name, rank))
  end
  assert(call.inPlace or guards[1]:isUnchanged(), 'the input changed')
  guards[#guards]:bytes()
end

local function addForCollective(add, name)
  local function countsOf(comm, spread, rows)
    return uneven.counts(name, uneven.spreads[spread][2], rows, comm:size())
  end

  -- Rows of 12 bytes: a small call, one of a single chunk, and one of several.
  add(name .. ' for every spread of counts, small and large', function(comm)
    for spread = 1, #uneven.spreads do
      for i, rows in ipairs { 2, 1500, 30001 } do
        local call = { name = name, counts = countsOf(comm, spread, rows), root = (spread + i) % comm:size() + 1 }
        call.allocates, call.exchanges = (spread + i) % 2 == 0, i ~= 2
        exercise(comm, call)
      end
    end
  end)

  add(name .. ' of every type', function(comm)
    for i, dtype in ipairs(name == 'reduceScatterV' and dtypes.arithmetic or dtypes.all) do
      local op = name == 'reduceScatterV' and ({ 'sum', 'min', 'max' })[i % 3 + 1] or nil
      exercise(comm, { name = name, dtype = dtype, op = op, width = 1, counts = countsOf(comm, 2, 7) })
    end
  end)

  add(name .. ' in place, on registered tensors, and through plans', function(comm)
    for spread = 1, #uneven.spreads do
      for i, rows in ipairs { 2, 5000, 5000, 140000 } do
        local call = { name = name, counts = countsOf(comm, spread, rows), root = spread % comm:size() + 1 }
        call.inPlace, call.registered = name ~= 'allToAllV' and (spread + i) % 2 == 0, i <= 3
        call.planned, call.mode = i == spread % 3 + 1, ({ 'async', 'overlap' })[(spread + i) % 3]
        exercise(comm, call)
      end
    end
  end)
end

return function(add)
  for _, name in ipairs(uneven.collectives) do
    addForCollective(add, name)
  end

  add('uneven calls join a group if they are given incoming', function(comm)
    local rank, counts, gathered, part = comm:rank(), {}, nil, nil
    for other = 1, comm:size() do
      counts[other] = other
    end
    local own, whole = nccl.zeros(rank):fill(rank), nccl.zeros(values.rankSum(comm)):fill(rank)
    raises(function()
      nccl.group(function()
        comm:allGatherV(own)
      end)
    end, 'invalid argument', 'incoming')
    nccl.group(function()
      gathered = comm:allGatherV(own, { incoming = counts })
      part = comm:reduceScatterV(whole, counts, { op = 'max' })
      comm:allReduce(values.ramp(1))
    end)
    values.holds(gathered:narrow(1, 1, 3), { 1, 2, 2 })
    values.equal(part:sum(), rank * comm:size())
  end)

  add('several large all-to-alls in a group each deliver their own parts', function(comm)
    local rank, outputs = comm:rank(), {}
    -- NCCL cuts the larger into pieces, and different numbers of those leave its sends and receives out of step.
    local ROWS = { 200000, 3, 700000, 50000 }
    local function rows(from, to, call)
      return ROWS[(from + 2 * to + call) % #ROWS + 1]
    end
    nccl.group(function()
      for call = 1, 3 do
        local counts, incoming = {}, {}
        for peer = 1, comm:size() do
          counts[peer], incoming[peer] = rows(rank, peer, call), rows(peer, rank, call)
        end
        local input = nccl.zeros(uneven.sum(counts)):fill(10 * call + rank)
        outputs[call] = comm:allToAllV(input, counts, { incoming = incoming })
      end
    end)
    for call, output in ipairs(outputs) do
      local first = 1
      for peer = 1, comm:size() do
        local part = output:narrow(1, first, rows(peer, rank, call))
        values.equal(part:min(), 10 * call + peer)
        values.equal(part:max(), 10 * call + peer)
        first = first + #part
      end
    end
  end)

  add('away from its root, scatterV takes the shape of a row from its output', function(comm)
    local rank, counts = comm:rank(), {}
    for other = 1, comm:size() do
      counts[other] = other - 1
    end
    local input = rank == 1 and nccl.zeros({ uneven.sum(counts), 2 }):fill(7) or nil
    local output = comm:scatterV(input, counts, { output = nccl.zeros { 0, 2 } })
    values.equal(table.concat(output:size(), 'x'), rank - 1 .. 'x2')
    values.equal(output:sum(), 14 * (rank - 1))
  end)

  add('an uneven call is refused before its counts are exchanged, and the ranks stay in step', function(comm)
    local counts = {}
    for other = 1, comm:size() do
      counts[other] = 1
    end
    if comm:rank() == 2 then
      raises(function()
        comm:allToAllV(nccl.zeros(99), counts)
      end, 'invalid argument', '99')
      raises(function()
        comm:allGatherV(nccl.zeros(1), { output = nccl.zeros(0, { dtype = 'int8' }) })
      end, 'invalid argument', 'int8')
    end
    values.equal(comm:allToAllV(nccl.zeros(comm:size()):fill(comm:rank()), counts):sum(), values.rankSum(comm))
  end)
end
