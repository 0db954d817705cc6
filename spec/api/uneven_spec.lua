local dtypes = require 'spec.support.dtypes'
local guarded = require 'spec.support.guarded'
local lists = require 'spec.support.lists'
local nccl = require 'nccl'
local planned = require 'spec.support.planned'
local raises = require 'spec.support.raises'
local reference = require 'spec.support.reference'
local route = require 'spec.support.route'
local uneven = require 'spec.support.uneven'

-- Besides the reference's fields, `call` has `devices`, and may have `allocates`, `planned` and `mode`.
local function verify(call)
  local name, bytes = call.name, uneven.inputs(call)
  local inputs, outputs, guards = {}, {}, {}
  for rank, device in ipairs(call.devices) do
    local function place(contents, rows)
      guards[#guards + 1] = guarded(contents, { dtype = call.dtype, device = device, offset = rank })
      return guards[#guards].tensor:view(rows, call.width)
    end
    inputs[rank] = place(bytes[rank], uneven.inputRows(call, rank))
    outputs[rank] = place(uneven.outputRows(call, rank) * call.width, uneven.outputRows(call, rank))
  end
  local given = name == 'gatherV' and outputs[call.root] or outputs
  local owner = call.allocates and nccl.createCommunicators(call.devices) or nccl
  local result, incoming, work
  local function make(options)
    options = options or {}
    options.op, options.root, options.output = call.op, call.root, not call.allocates and given or nil
    local input = name == 'scatterV' and inputs[call.root] or inputs
    result, incoming, work = uneven.make(owner, name, input, call.counts, options)
  end
  local mode = call.mode and { [call.mode] = true } or {}
  if call.planned then
    work = planned(make, mode, guards)
  else
    make(mode)
  end

  assert.equal(call.mode ~= nil, work ~= nil)
  assert.equal(not call.allocates, rawequal(result, given))
  for rank = 1, #call.devices do
    local expected = uneven.expected(call, bytes, rank)
    if expected then
      local output = name == 'gatherV' and result or result[rank]
      assert.same({ uneven.outputRows(call, rank), call.width }, output:size())
      reference.same(call.dtype, output:bytes(), expected, ('%s on rank %d'):format(name, rank))
    end
    assert.same(uneven.incoming(call, rank), name == 'allToAllV' and incoming[rank] or incoming)
    assert.is_true(guards[2 * rank - 1]:isUnchanged())
    guards[2 * rank]:bytes()
  end
end

for _, name in ipairs(uneven.collectives) do
  describe(name, function()
    for s, spread in ipairs(uneven.spreads) do
      it('matches the reference with ' .. spread[1], function()
        for d, devices in ipairs { { 1 }, route.devices(2), route.devices(3), route.devices(8), { 0, 0, 0 } } do
          local turn = s + d
          verify {
            name = name,
            devices = devices,
            dtype = dtypes.arithmetic[(2 * s + d) % #dtypes.arithmetic + 1],
            op = name == 'reduceScatterV' and ({ 'sum', 'min', 'max' })[turn % 3 + 1] or nil,
            root = uneven.rooted[name] and turn % #devices + 1 or nil,
            width = d == 2 and 1001 or d,
            counts = uneven.counts(name, spread[2], d == 2 and 150 or 5, #devices),
            allocates = turn % 2 == 0,
            planned = turn % 4 == 1,
            mode = ({ 'async', 'overlap' })[turn % 3],
          }
        end
      end)
    end
  end)
end

describe('an uneven call', function()
  it('averages each rank its own part', function()
    local parts = nccl.reduceScatterV(lists.of { { 1, 2, 3 }, { 3, 6, 9 } }, { 2, 1 }, { op = 'avg' })
    assert.same({ { 2, 4 }, { 6 } }, lists.read(parts))
  end)

  it("works in place on each rank's own slice, and on no other", function()
    local wholes = lists.of { { 1, 0, 0 }, { 0, 2, 3 } }
    nccl.allGatherV({ wholes[1]:narrow(1, 1, 1), wholes[2]:narrow(1, 2, 2) }, { output = wholes })
    assert.same({ { 1, 2, 3 }, { 1, 2, 3 } }, lists.read(wholes))
    nccl.reduceScatterV(wholes, { 1, 2 }, { output = { wholes[1]:narrow(1, 1, 1), wholes[2]:narrow(1, 2, 2) } })
    assert.same({ { 2, 2, 3 }, { 1, 4, 6 } }, lists.read(wholes))
    raises(function()
      nccl.allGatherV({ wholes[1]:narrow(1, 1, 1), wholes[2]:narrow(1, 1, 2) }, { output = wholes })
    end, 'invalid argument', 'overlaps')
    raises(function()
      nccl.allToAllV(wholes, { { 1, 2 }, { 2, 1 } }, { output = wholes })
    end, 'invalid argument', 'no in-place form')
  end)

  it('resizes empty outputs, and counts a scalar as one row', function()
    local outputs = lists.zeros(2, 0)
    nccl.scatterV(nccl.tensor { { 1, 2 }, { 3, 4 }, { 5, 6 } }, { 1, 2 }, { output = outputs })
    assert.same({ { { 1, 2 } }, { { 3, 4 }, { 5, 6 } } }, lists.read(outputs))
    assert.same({ 7, 8, 9 }, nccl.gatherV(lists.of { 7, { 8, 9 } }):totable())
  end)

  it('returns the table that it was given as incoming', function()
    local incoming = { 1, 2 }
    assert.equal(incoming, select(2, nccl.allGatherV(lists.of { { 1 }, { 2, 3 } }, { incoming = incoming })))
  end)

  it('reads counts by their positions, in whatever order a table keeps them', function()
    local counts = {}
    for rank = 3, 1, -1 do
      counts[rank] = rank - 1
    end
    local parts = nccl.scatterV(nccl.tensor { 7, 8, 9 }, counts, { output = lists.zeros(3, 0) })
    assert.same({ {}, { 7 }, { 8, 9 } }, lists.read(parts))
  end)

  it('is listed among the recent calls', function()
    local comm = nccl.createCommunicators(2)
    comm:allGatherV(lists.of { { 1 }, { 2, 3 } })
    local last = table.remove(comm:recent())
    assert.same({ 'allGatherV', 3 }, { last.call, last.count })
  end)

  local three = lists.ranked(2, 3)
  for text, call in pairs {
    ['counts has 1 entries, but there are 2 ranks'] = { nccl.reduceScatterV, three, { 3 } },
    ['counts has 3 entries, but there are 2 ranks'] = { nccl.reduceScatterV, three, { 1, 1, 1 } },
    ['counts[1] is nil'] = { nccl.reduceScatterV, three, { [2] = 3 } },
    ['the counts add up to 4, but inputs[1] has 3 rows'] = { nccl.reduceScatterV, three, { 2, 2 } },
    ['counts[2] must be a whole number'] = { nccl.reduceScatterV, three, { 4, -1 } },
    ['counts[2][1] must be a whole number'] = { nccl.allToAllV, three, { { 1, 2 }, { 1.5, 1.5 } } },
    ['counts[1] must be a list'] = { nccl.allToAllV, three, { 1, 2 } },
    ['rank 1 has counts[2] = 2, but rank 2 has incoming[1] = 1'] = {
      nccl.allToAllV,
      three,
      { { 1, 2 }, { 1, 2 } },
      { incoming = { { 1, 1 }, { 1, 2 } } },
    },
    ['incoming[2] is 4, but inputs[2] has 3 rows'] = { nccl.allGatherV, three, { incoming = { 3, 4 } } },
    ['only the first dimension may differ'] = { nccl.allGatherV, lists.of { { { 1, 2 } }, { { 1, 2, 3 } } } },
    ['has 5 elements but needs 6'] = { nccl.allGatherV, three, { output = lists.zeros(2, 5) } },
    ['the option output is needed'] = { nccl.scatterV, three[1], { 1, 2 } },
    ["unknown option 'op'"] = { nccl.allGatherV, three, { op = 'sum' } },
    ["unknown option 'incoming'"] = { nccl.reduceScatterV, three, { 1, 2 }, { incoming = { 1, 2 } } },
    ['options must be a table'] = { nccl.gatherV, three, true },
  } do
    it('is refused when ' .. text, function()
      raises(function()
        call[1](call[2], call[3], call[4])
      end, 'invalid argument', text)
    end)
  end
end)
