-- What every collective must give, worked out in plain Lua on bytes. It never loads the module.
-- A `call` is `{name=, dtype=, op=, root=}` and `inputs` lists each rank's bytes.
local data = require 'spec.support.data'
local dtypes = require 'spec.support.dtypes'
local integers = require 'spec.support.integers'

local reference = {}

reference.ops = { 'sum', 'prod', 'min', 'max', 'avg' }
reference.collectives =
  { 'allReduce', 'reduce', 'bcast', 'allGather', 'reduceScatter', 'gather', 'scatter', 'allToAll' }
reference.reduces = { allReduce = true, reduce = true, reduceScatter = true }
reference.rooted = { reduce = true, bcast = true, gather = true, scatter = true }

local floats = {
  sum = function(a, b)
    return a + b
  end,
  prod = function(a, b)
    return a * b
  end,
  min = function(a, b)
    return (a ~= a or b < a) and b or a
  end,
  max = function(a, b)
    return (a ~= a or b > a) and b or a
  end,
}

local function reduceFloats(dtype, op, inputs, index)
  local combine, working = floats[op == 'avg' and 'sum' or op], dtype == 'float64' and dtype or 'float32'
  local result = dtypes.element(dtype, inputs[1], index)
  for rank = 2, #inputs do
    result = dtypes.round(working, combine(result, dtypes.element(dtype, inputs[rank], index)))
  end
  return dtypes.encode(dtype, { op == 'avg' and dtypes.round(working, result / #inputs) or result })
end

local function slice(bytes, index, length)
  return bytes:sub((index - 1) * length + 1, index * length)
end

local function reduceIntegers(dtype, op, inputs, index)
  local combine, info = integers[op == 'avg' and 'sum' or op], dtypes.info[dtype]
  local result = slice(inputs[1], index, info.size)
  for rank = 2, #inputs do
    result = combine(result, slice(inputs[rank], index, info.size), info.signed)
  end
  return op == 'avg' and integers.divide(result, #inputs, info.signed) or result
end

--- The inputs combined element by element, in rank order, 16-bit floats in float32.
function reference.reduce(dtype, op, inputs)
  local info, length = dtypes.info[dtype], #inputs[1]
  local needed = math.min(length, data.period * info.size)
  for _, bytes in ipairs(inputs) do
    if data.tile(bytes:sub(1, needed), length) ~= bytes then
      needed = length
    end
  end
  local parts = {}
  for index = 1, needed / info.size do
    parts[#parts + 1] = (info.fraction and reduceFloats or reduceIntegers)(dtype, op or 'sum', inputs, index)
  end
  return data.tile(table.concat(parts), length)
end

--- The `rank`-th of `ranks` equal parts.
function reference.part(bytes, rank, ranks)
  return slice(bytes, rank, math.floor(#bytes / ranks))
end

--- How many elements an output has, where an input has `count`.
function reference.outputCount(name, count, ranks)
  if name == 'allGather' or name == 'gather' then
    return count * ranks
  end
  return (name == 'reduceScatter' or name == 'scatter') and math.floor(count / ranks) or count
end

--- Each rank's output. A rank that receives nothing has no entry.
function reference.expected(call, inputs)
  local name, root, ranks, outputs = call.name, call.root or 1, #inputs, {}
  local whole = inputs[root]
  if reference.reduces[name] then
    whole = reference.reduce(call.dtype, call.op, inputs)
  elseif name == 'allGather' or name == 'gather' then
    whole = table.concat(inputs)
  end
  for rank = 1, ranks do
    if name == 'allToAll' then
      local parts = {}
      for sender = 1, ranks do
        parts[sender] = reference.part(inputs[sender], rank, ranks)
      end
      outputs[rank] = table.concat(parts)
    elseif name == 'reduceScatter' or name == 'scatter' then
      outputs[rank] = reference.part(whole, rank, ranks)
    elseif rank == root or not (name == 'reduce' or name == 'gather') then
      outputs[rank] = whole
    end
  end
  return outputs
end

--- Raises unless the bytes are equal, naming the first element that differs. A NaN equals any NaN.
--- `tolerance(index)`, if given, is how far a float may be off.
function reference.same(dtype, actual, expected, what, tolerance)
  if actual == expected then
    return
  end
  what = what or 'tensor'
  local info = dtypes.info[dtype]
  if #actual ~= #expected then
    error(('%s has %d bytes, expected %d'):format(what, #actual, #expected), 2)
  end
  for index = 1, math.floor(#actual / info.size) do
    if slice(actual, index, info.size) ~= slice(expected, index, info.size) then
      local got, wanted = dtypes.element(dtype, actual, index), dtypes.element(dtype, expected, index)
      local close = tolerance and math.abs(got - wanted) <= tolerance(index)
      if not (close or (got ~= got and wanted ~= wanted)) then
        error(('%s: %s element %d is %.17g, expected %.17g'):format(what, dtype, index, got, wanted), 2)
      end
    end
  end
end

--- How far NCCL may round `rank`'s output away from ours: n ranks, n units in the last place of the
--- magnitudes combined. Nil where the bits must be the same.
function reference.tolerance(call, inputs, rank, transport)
  local info, op = dtypes.info[call.dtype], call.op or 'sum'
  if transport ~= 'nccl' or not (reference.reduces[call.name] and info.fraction) or op == 'min' or op == 'max' then
    return nil
  end
  local skipped = call.name == 'reduceScatter' and (rank - 1) * math.floor(#inputs[1] / info.size / #inputs) or 0
  return function(index)
    local magnitude = op == 'prod' and 1 or 0
    for _, bytes in ipairs(inputs) do
      local x = math.abs(dtypes.element(call.dtype, bytes, skipped + index))
      magnitude = op == 'prod' and magnitude * x or magnitude + x
    end
    return #inputs * dtypes.ulp(call.dtype, magnitude)
  end
end

--- Raises unless `actual` is what `rank` must receive from `call` over `transport`.
function reference.check(call, inputs, rank, actual, transport)
  local what = ('%s %s on rank %d of %d'):format(call.name, call.op or '', rank, #inputs)
  local expected = assert(reference.expected(call, inputs)[rank], 'this rank receives nothing')
  reference.same(call.dtype, actual, expected, what, reference.tolerance(call, inputs, rank, transport))
end

return reference
