-- The flags of `lua-nccl perf`, which follow nccl-tests.
local collectives = require 'nccl.cli.perf.collectives'
local errors = require 'nccl.errors'
local sizes = require 'nccl.cli.perf.sizes'

local options = {}

options.types = { 'int8', 'uint8', 'int32', 'uint32', 'int64', 'uint64', 'float16', 'bfloat16', 'float32', 'float64' }
local OPS = { 'sum', 'prod', 'min', 'max', 'avg' }
local C_TYPES = { half = 'float16', float = 'float32', double = 'float64' }

local names = {}
for i, collective in ipairs(collectives.all) do
  names[i] = collective.name
end

---@param text string
---@return nccl.perf.Collective?, string?
local function toCollective(text)
  local found = collectives.find(text)
  if not found then
    return nil, ("unknown collective '%s': expected %s"):format(text, table.concat(names, ', '))
  end
  return found
end

--- A converter to a list: one of `choices`, or every one for `all`.
---@param flag string
---@param choices string[]
---@return fun(text: string): string[]?, string?
local function oneOrAll(flag, choices)
  return function(text)
    if text == 'all' then
      return choices
    end
    for _, choice in ipairs(choices) do
      if choice == (C_TYPES[text] or text) then
        return { choice }
      end
    end
    return nil, ("%s must be %s or all, got '%s'"):format(flag, table.concat(choices, ', '), text)
  end
end

---@param flag string
---@param low integer
---@param high integer
---@return fun(text: string): integer?, string?
local function whole(flag, low, high)
  return function(text)
    local number = text:match('^%d+$') and tonumber(text)
    if not number or number < low or number > high then
      return nil, ("%s must be a whole number from %d to %d, got '%s'"):format(flag, low, high, text)
    end
    return number
  end
end

---@param text string
---@return (integer|'all')?, string?
local function toRoot(text)
  if text == 'all' then
    return text
  elseif text:find('^0+$') then
    return nil, '-r counts ranks from 1, as Lua does: root 0 of nccl-tests is -r 1'
  end
  return whole('-r', 1, 65536)(text)
end

--- Adds the command to an argparse parser.
---@param parser table
function options.declare(parser)
  local command = parser:command('perf', 'Measure a collective over a range of sizes, as nccl-tests does.')
  command:argument('collective', 'One of ' .. table.concat(names, ', ') .. '.'):convert(toCollective)
  for _, option in ipairs {
    { '-b --minbytes', 'SIZE', 'The first size, such as 4096, 64K or 8M (default: 1K).', sizes.parse },
    { '-e --maxbytes', 'SIZE', 'The last size (default: 32M).', sizes.parse },
    { '-f --stepfactor', 'N', 'The factor from one size to the next (default: 2).', whole('-f', 2, 1000000) },
    { '-g --ngpus', 'N', 'Devices in this process (default: all, or 1 under a launcher).', whole('-g', 1, 64) },
    { '-n --iters', 'N', 'Timed calls for each figure (default: 20).', whole('-n', 1, 1000000000) },
    { '-w --warmup_iters', 'N', 'Calls made before timing (default: 5).', whole('-w', 0, 1000000000) },
    { '-d --datatype', 'TYPE', 'An element type, or all (default: float32).', oneOrAll('-d', options.types) },
    { '-o --op', 'OP', 'A reduction, or all (default: sum).', oneOrAll('-o', OPS) },
    { '-r --root', 'RANK', 'The root, counted from 1, or all (default: 1).', toRoot },
    { '-c --check', 'N', 'Further calls whose wrong elements are counted (default: 1).', whole('-c', 0, 1000000000) },
    { '-z --blocking', '0|1', 'Wait after each call (default: 0 on GPUs, 1 on the CPU).', whole('-z', 0, 1) },
    { '--json', 'FILE', 'Also write the results as JSON.', tostring },
    { '--plot', 'FILE.svg', 'Also draw time and bus bandwidth against size.', tostring },
  } do
    command:option(option[1], option[3]):argname(option[2]):convert(option[4])
  end
end

---@class nccl.perf.Settings
---@field collective nccl.perf.Collective
---@field minBytes integer
---@field maxBytes integer
---@field factor integer
---@field devices? integer
---@field iterations integer
---@field warmup integer
---@field types string[]
---@field ops? string[] for a collective that reduces
---@field root? integer|'all' for a collective that has one
---@field checks integer
---@field blocking? boolean
---@field json? string
---@field plot? string

--- The parsed flags with their defaults. Raises if they contradict each other.
---@param args table
---@return nccl.perf.Settings
function options.settings(args)
  local collective = args.collective
  local rooted = collective.fromRoot or collective.toRoot
  local minBytes = args.minbytes or math.min(1024, args.maxbytes or 1024)
  local maxBytes = args.maxbytes or math.max(32 * 1024 * 1024, minBytes)
  if minBytes > maxBytes then
    errors.raise('-b', ('%s is more than -e, %s'):format(sizes.show(minBytes), sizes.show(maxBytes)))
  elseif args.op and not collective.reduces then
    errors.raise('-o', collective.name .. ' does not reduce')
  elseif args.root and not rooted then
    errors.raise('-r', collective.name .. ' has no root')
  elseif args.json and args.json == args.plot then
    errors.raise('--plot', 'names the same file as --json')
  end
  return {
    collective = collective,
    minBytes = minBytes,
    maxBytes = maxBytes,
    factor = args.stepfactor or 2,
    devices = args.ngpus,
    iterations = args.iters or 20,
    warmup = args.warmup_iters or 5,
    types = args.datatype or { 'float32' },
    ops = collective.reduces and (args.op or { 'sum' }) or nil,
    root = rooted and (args.root or 1) or nil,
    checks = args.check or 1,
    blocking = args.blocking and args.blocking == 1,
    json = args.json,
    plot = args.plot,
  }
end

return options
