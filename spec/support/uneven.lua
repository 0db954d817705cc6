-- What the uneven collectives must give, worked out in plain Lua on bytes, and the counts that specs try them with.
-- A `call` is `{name=, dtype=, op=, root=, width=, counts=}`. A row has `width` elements. `counts` has the rows of each
-- rank, or for allToAllV a list of those for each sender.
local data = require 'spec.support.data'
local dtypes = require 'spec.support.dtypes'
local reference = require 'spec.support.reference'

local uneven = {}

uneven.collectives = { 'allGatherV', 'gatherV', 'allToAllV', 'scatterV', 'reduceScatterV' }
uneven.rooted = { gatherV = true, scatterV = true }
uneven.joins = { allGatherV = true, gatherV = true, allToAllV = true }
uneven.splits = { allToAllV = true, scatterV = true, reduceScatterV = true }

--- Each gives the rows of rank `i`, or those that go from `i` to `j`, where a typical count is `rows`.
uneven.spreads = {
  -- stylua: ignore start
  { 'equal counts', function(rows) return rows end },
  { 'rising counts', function(rows, i, j) return math.ceil(rows * i / 2) + j end },
  { 'some counts of zero', function(rows, i, j) return (i + j) % 2 * (rows + i) end },
  { 'one rank holding everything', function(rows, i) return i == 2 and 3 * rows or 0 end },
  { 'no rows at all', function() return 0 end },
  -- stylua: ignore end
}

function uneven.counts(name, spread, rows, ranks)
  local counts = {}
  for i = 1, ranks do
    counts[i] = name == 'allToAllV' and {} or spread(rows, i, 0)
    for j = 1, name == 'allToAllV' and ranks or 0 do
      counts[i][j] = spread(rows, i, j)
    end
  end
  return counts
end

--- The sum of the first `last` numbers, or of all.
function uneven.sum(rows, last)
  local total = 0
  for i = 1, last or #rows do
    total = total + rows[i]
  end
  return total
end

--- The `counts` that `rank` passes, if the call takes any.
function uneven.sent(call, rank)
  return call.name == 'allToAllV' and call.counts[rank] or uneven.splits[call.name] and call.counts or nil
end

--- The `incoming` that `rank` gets, if the call gives any.
function uneven.incoming(call, rank)
  if not uneven.joins[call.name] then
    return nil
  end
  local incoming = {}
  for sender, sent in ipairs(call.counts) do
    incoming[sender] = call.name == 'allToAllV' and sent[rank] or sent
  end
  return incoming
end

function uneven.inputRows(call, rank)
  local sent = uneven.sent(call, rank)
  return sent and uneven.sum(sent) or call.counts[rank]
end

function uneven.outputRows(call, rank)
  local incoming = uneven.incoming(call, rank)
  return incoming and uneven.sum(incoming) or call.counts[rank]
end

--- Each rank's bytes. They are small whole numbers, so every transport reduces them alike.
function uneven.inputs(call)
  local inputs = {}
  for rank = 1, #call.counts do
    inputs[rank] = data.bytes(call.dtype, uneven.inputRows(call, rank) * call.width, rank, true)
  end
  return inputs
end

--- What `rank` receives, or nil.
function uneven.expected(call, inputs, rank)
  local rowBytes = call.width * dtypes.info[call.dtype].size
  local function partOf(bytes, rows)
    return bytes:sub(uneven.sum(rows, rank - 1) * rowBytes + 1, uneven.sum(rows, rank) * rowBytes)
  end
  if call.name == 'reduceScatterV' then
    return partOf(reference.reduce(call.dtype, call.op, inputs), call.counts)
  elseif call.name == 'scatterV' then
    return partOf(inputs[call.root], call.counts)
  elseif call.name == 'gatherV' and rank ~= call.root then
    return nil
  end
  local parts = {}
  for sender, bytes in ipairs(inputs) do
    parts[sender] = call.name == 'allToAllV' and partOf(bytes, call.counts[sender]) or bytes
  end
  return table.concat(parts)
end

--- Makes the call through `owner`: the module, or a communicator. Returns the output, `incoming` and the work.
function uneven.make(owner, name, input, counts, options)
  local nccl = require 'nccl'
  local method = owner == nccl and nccl[name] or function(...)
    return owner[name](owner, ...)
  end
  if not uneven.joins[name] then
    local output, work = method(input, counts, options)
    return output, nil, work
  elseif uneven.splits[name] then
    return method(input, counts, options)
  end
  return method(input, options)
end

return uneven
