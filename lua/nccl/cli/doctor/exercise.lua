-- Runs every collective once over all devices and compares each element with its value worked out in Lua.

---@class nccl.doctor.Check
---@field name string
---@field ok boolean
---@field transport? string
---@field error? string

--- In all the inputs of the large sum together: 64 MiB.
local LARGE_ELEMENTS = 2 ^ 24

--- Element `i` of `rank`'s input. Sums over 64 ranks stay exact in float32, whatever their order.
---@param rank integer
---@param i integer
---@return integer
local function input(rank, i)
  return (rank * 1009 + i * (rank + 6)) % 8191
end

--- Each collective, with element `i` of what `rank` receives. `part` is a rank's share of an input.
--- The root is the last rank, so that a root which is ignored shows.
---@param ranks integer
---@param part integer
---@return {name: string, count: integer, expect: function, rooted: boolean?, rootOnly: boolean?}[]
local function collectives(ranks, part)
  local count = ranks * part
  local function sum(_, i)
    local total = 0
    for rank = 1, ranks do
      total = total + input(rank, i)
    end
    return total
  end
  local function joined(_, i)
    return input(math.ceil(i / count), (i - 1) % count + 1)
  end
  local function fromRoot(_, i)
    return input(ranks, i)
  end
  local function exchanged(rank, i)
    return input(math.ceil(i / part), (rank - 1) * part + (i - 1) % part + 1)
  end
  local function shareOf(whole)
    return function(rank, i)
      return whole(rank, (rank - 1) * part + i)
    end
  end
  return {
    { name = 'allReduce', count = count, expect = sum },
    { name = 'reduce', count = count, expect = sum, rooted = true, rootOnly = true },
    { name = 'bcast', count = count, expect = fromRoot, rooted = true },
    { name = 'allGather', count = count * ranks, expect = joined },
    { name = 'reduceScatter', count = part, expect = shareOf(sum) },
    { name = 'gather', count = count * ranks, expect = joined, rooted = true, rootOnly = true },
    { name = 'scatter', count = part, expect = shareOf(fromRoot), rooted = true },
    { name = 'allToAll', count = count, expect = exchanged },
  }
end

--- Runs one collective and returns its outputs by rank.
---@param nccl table
---@param collective table
---@param ranks integer
---@param count integer elements in each input
---@return table<integer, nccl.Tensor>
local function run(nccl, collective, ranks, count)
  local inputs, parts = {}, {}
  for rank = 1, ranks do
    local values = {}
    for i = 1, count do
      values[i] = input(rank, i)
    end
    inputs[rank] = nccl.tensor(values, { device = rank })
    parts[rank] = collective.name == 'scatter' and nccl.zeros(collective.count, { device = rank }) or nil
  end
  local options = { root = collective.rooted and ranks or nil }
  if collective.name == 'scatter' then
    return nccl.scatter(inputs[ranks], parts, options)
  end
  local written = nccl[collective.name](inputs, options)
  return collective.rootOnly and { [ranks] = written } or written
end

--- Raises unless every output of `collective` is right.
---@param nccl table
---@param collective table
---@param ranks integer
---@param count integer
local function verify(nccl, collective, ranks, count)
  local outputs = run(nccl, collective, ranks, count)
  for rank = collective.rootOnly and ranks or 1, ranks do
    local got = outputs[rank]:totable()
    for i = 1, math.max(collective.count, #got) do
      local expected = i <= collective.count and collective.expect(rank, i) or nil
      if got[i] ~= expected then
        error(('element %d on device %d is %s, expected %s'):format(i, rank, tostring(got[i]), tostring(expected)), 0)
      end
    end
  end
end

--- Raises unless a large sum is right. NCCL keeps other algorithms and links for large messages.
---@param nccl table
---@param ranks integer
local function verifyLarge(nccl, ranks)
  local inputs, expected = {}, ranks * (ranks + 1) / 2
  for rank = 1, ranks do
    inputs[rank] = nccl.empty(math.floor(LARGE_ELEMENTS / ranks), { device = rank }):fill(rank)
  end
  for rank, output in ipairs(nccl.allReduce(inputs)) do
    local low, high = output:min(), output:max()
    if low ~= expected or high ~= expected or not output:isFinite() then
      error(('a large sum on device %d is from %s to %s, expected %d throughout'):format(rank, low, high, expected), 0)
    end
  end
end

---@param nccl table the module
---@param ranks integer how many devices there are
---@return nccl.doctor.Check[]
return function(nccl, ranks)
  local connected, comm = pcall(nccl.createCommunicators, ranks)
  if not connected then
    return { { name = 'createCommunicators', ok = false, error = comm } }
  end
  -- An odd length leaves a tail after the vector loops, and the work stays about level as ranks are added.
  local checks, transport, part = {}, comm:transport(), math.floor(8192 / (ranks * ranks)) * 2 + 1
  for i, collective in ipairs(collectives(ranks, part)) do
    local ok, message = pcall(verify, nccl, collective, ranks, ranks * part)
    if ok and collective.name == 'allReduce' then
      ok, message = pcall(verifyLarge, nccl, ranks)
    end
    checks[i] = { name = collective.name, ok = ok, transport = transport, error = message }
    -- Each of the others would wait as long again.
    if not ok and nccl.errorKind(message) == 'timeout' then
      break
    end
  end
  return checks
end
