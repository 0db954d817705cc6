-- The returned function makes async calls and never waits, and raises unless memory stays bounded.
-- `call(make, options)` must queue one collective on tensors from `make(device)`, and return one of its outputs.
local nccl = require 'nccl'
local usage = require 'spec.support.usage'

local MIB = 2 ^ 20

local function run(call, make, options, count)
  local bytes, resident, last = 0, 0, nil
  for step = 1, count do
    last = call(make, options)
    if step % math.floor(count / 50) == 0 then
      bytes, resident = math.max(bytes, nccl.stats().bytes), math.max(resident, usage.resident())
    end
  end
  assert(last:max() == 1, 'the last result is wrong')
  -- On a GPU the first `max` may load the driver's compiler, which must not count against a later run.
  return bytes / MIB, math.max(resident, usage.resident())
end

return function(call, calls)
  local kept = {}
  local function small(device)
    kept[device] = kept[device] or nccl.zeros(4, { device = device }):fill(1)
    return kept[device]
  end
  local function dropped(device)
    return nccl.empty(MIB / 4, { device = device }):fill(1)
  end
  for _, mode in ipairs { 'async', 'overlap' } do
    local options = { [mode] = true, op = 'max' }
    local _, settled = run(call, small, options, calls / 10)
    local _, later = run(call, small, options, calls)
    assert(later - settled < 8, ('%d %s calls took %.1f MiB more'):format(calls, mode, later - settled))
    local live = run(call, dropped, options, 1500)
    assert(live < 750, ('of 1500 %s calls on new tensors of 1 MiB, %.0f MiB were live at once'):format(mode, live))
  end
end
