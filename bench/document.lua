-- Usage: document.lua PAGE.md RESULTS.json...
-- Rewrites the page from its heading "Results" on, and draws PAGE.svg. A job comes from the last file that has it;
-- a run of only some of its rows replaces just those. A job measured again on another machine gets a table of its own.
local dkjson = require 'dkjson'
local files = require 'nccl.cli.perf.files'
local jobs = require 'bench.jobs'
local plot = require 'nccl.cli.perf.plot'
local shell = require 'spec.support.shell'
local verdicts = require 'bench.lib.verdicts'

local page = arg[2] and arg[1]:match('^(.*)%.md$')
if not page then
  io.stderr:write('Usage: document.lua PAGE.md RESULTS.json...\n')
  os.exit(2)
end

local HEADING = '\n## Results\n'
local prose = assert(shell.read(arg[1]):match('^(.-)' .. HEADING), 'the page has no heading "Results"')

--- What is known of a job after one more run of it.
---@param old bench.Result?
---@param new bench.Result
---@return bench.Result
local function merged(old, new)
  if not (old and old.rows[1]) then
    return new
  elseif not new.rows[1] then
    old.failed = new.failed or old.failed
    return old
  elseif not new.partial then
    return new
  end
  local places = {}
  for i, row in ipairs(old.rows) do
    places[row.name] = i
  end
  for _, row in ipairs(new.rows) do
    old.rows[places[row.name] or #old.rows + 1] = row
  end
  old.failed = new.failed or old.failed
  return old
end

local byName, results, elsewhere = {}, {}, {}
for i = 2, #arg do
  for _, result in ipairs(assert(dkjson.decode(shell.read(arg[i])), arg[i] .. ' is not JSON')) do
    local old = byName[result.name]
    if old and old.rows[1] and result.rows[1] and old.machine ~= result.machine then
      elsewhere[#elsewhere + 1] = result
    else
      byName[result.name] = merged(old, result)
    end
  end
end
for i, plan in ipairs(jobs) do
  results[i] = byName[plan.name] or { name = plan.name, rows = {}, skipped = 'not run' }
end

local lines = {}

---@param ... string
local function say(...)
  for _, line in ipairs { ... } do
    lines[#lines + 1] = line
  end
end

---@param heads string[]
---@param rows string[][]
local function markdownTable(heads, rows)
  say('| ' .. table.concat(heads, ' | ') .. ' |', ('| --- '):rep(#heads) .. '|')
  for _, cells in ipairs(rows) do
    say('| ' .. table.concat(cells, ' | ') .. ' |')
  end
  say('')
end

--- Appends `value` to `list` unless it is there, and returns its place.
---@param list string[]
---@param value string
---@return integer
local function place(list, value)
  for i, present in ipairs(list) do
    if present == value then
      return i
    end
  end
  list[#list + 1] = value
  return #list
end

--- Why some of a job's rows are missing, if so.
---@param result bench.Result
---@return string?
local function gap(result)
  return result.skipped or result.failed or result.partial and 'only some of its rows were run' or nil
end

local function summary()
  local rows = {}
  for i, entry in ipairs(verdicts.summarize(results)) do
    local target, measured = entry.target, 'not measured'
    if entry.worst then
      measured = verdicts.number(entry.worst.figures[target.name])
      measured = entry.rows > 1 and measured .. ' to ' .. verdicts.number(entry.best.figures[target.name]) or measured
    end
    local met = (entry.met == entry.rows and '%d of %d' or '**%d of %d**'):format(entry.met, entry.rows)
    rows[i] = { target.case, target.figure, verdicts.limit(target), measured, met }
  end
  markdownTable({ 'case', 'figure', 'target', 'worst to best', 'rows met' }, rows)
  local incomplete = {}
  for _, result in ipairs(results) do
    incomplete[#incomplete + 1] = gap(result) and '`' .. result.name .. '`'
  end
  if incomplete[1] then
    say('These counts lack rows of ' .. table.concat(incomplete, ', ') .. '.', '')
  end
end

--- One line for each row.
---@param rows bench.Row[]
local function list(rows)
  local heads, cells = { 'row', 'figure and target', rows[1].times and 'median (spread)' or nil }, {}
  for i, row in ipairs(rows) do
    local figures = verdicts.figures(row):gsub('MISSED', '**missed**')
    cells[i] = { '`' .. row.name .. '`', figures, heads[3] and verdicts.times(row) }
  end
  markdownTable(heads, cells)
end

--- Rows named `section/ranks/collective/case`, with a column for each collective and the figures alone.
---@param rows bench.Row[]
local function grid(rows)
  local heads, keys, cells = { 'ranks, case' }, {}, {}
  for _, row in ipairs(rows) do
    local ranks, collective, case = row.name:match('^[^/]+/([^/]+)/([^/]+)/([^/]+)')
    local plain = collective:match('^(.*)%-rewritten$')
    collective, case = plain or collective, plain and case .. ' rewritten' or case
    local column, line = place(heads, collective), place(keys, ranks .. ', ' .. case)
    local words = verdicts.figures(row)
    local figure = ((words:match(': (%a+)') or 'met') == 'met' and '%s' or '**%s**'):format(words:match('^%S+'))
    cells[line] = cells[line] or { keys[line] }
    cells[line][column] = cells[line][column] and cells[line][column] .. ' / ' .. figure or figure
  end
  for _, line in ipairs(cells) do
    for column = 1, #heads do
      line[column] = line[column] or ''
    end
  end
  markdownTable(heads, cells)
end

--- The sections, each with the words that introduce its table.
local SECTIONS = {
  { 'nccl', 'Lua against C, on NCCL', grid, 'Our time over that of C.' },
  { 'shared-gpu', 'One GPU against its copies', grid, 'Our bandwidth over that of the copies: aligned / odd / mixed.' },
  { 'versus-nccl', 'One GPU against NCCL', list },
  { 'training', 'Gradients', list },
  { 'torch', 'Against PyTorch', list },
  { 'processes', 'CPU, a process per rank', list },
  { 'processes-no-cma', 'The same, against Open MPI without CMA', grid, "Open MPI's time over ours." },
  { 'threads', 'CPU, one process', list },
  { 'scaling', 'Ten times the size', list },
  { 'memory', 'Memory', list },
  { 'start', 'Start-up', list },
}

---@param prefix string
---@param title string
---@param layout fun(rows: bench.Row[])
---@param caption string?
---@param source? bench.Result[] in place of the results that the summary counts
local function section(prefix, title, layout, caption, source)
  local rows, facts, setups, names = {}, {}, {}, {}
  for _, result in ipairs(source or results) do
    if result.name:match('^[^/]+') == prefix then
      for _, row in ipairs(result.rows) do
        rows[#rows + 1] = row
      end
      if result.rows[1] then
        local i = place(setups, table.concat({ result.machine, unpack(result.uses) }, '; '))
        names[i] = (names[i] and names[i] .. ', ' or '') .. '`' .. result.name .. '`'
      end
      if gap(result) then
        facts[#facts + 1] = ('- `%s` is incomplete: %s'):format(result.name, gap(result))
      end
    end
  end
  for i, setup in ipairs(setups) do
    table.insert(facts, i, ('- %s: %s'):format(names[i], setup))
  end
  say('### ' .. title, '', table.concat(facts, '\n'), '')
  if caption then
    say(caption, '')
  end
  if rows[1] then
    layout(rows)
  end
end

--- The figures of a section's allReduce rows against size, as a line for each number of ranks.
---@param title string
---@param prefix string
---@return nccl.perf.Panel?
local function panel(title, prefix)
  local series = {}
  for _, ranks in ipairs { 2, 8 } do
    local result, points = byName[prefix .. '/' .. ranks], {}
    for _, row in ipairs(result and result.rows or {}) do
      points[#points + 1] = row.name:find('/allReduce/') and { row.bytes, (select(2, next(row.figures))) }
    end
    series[#series + 1] = points[1] and { name = ranks .. ' ranks', points = points }
  end
  return series[1] and { title = title, series = series }
end

local panels = {}
panels[#panels + 1] = panel("shared-gpu: NCCL's time over ours", 'versus-nccl')
panels[#panels + 1] = panel("CPU processes: the better peer's time over ours", 'processes')

say('<!-- From here on, bench/document.lua writes this page. -->', '', 'A figure in bold misses its target.', '')
summary()
if panels[1] then
  files.write(page .. '.svg', plot('float32 allReduce', 'One blocking call; higher is better', panels))
  say(
    ('![The speed of an allReduce over that of its peers, against its size](%s.svg)'):format(page:match('[^/]*$')),
    ''
  )
end
for _, entry in ipairs(SECTIONS) do
  section(unpack(entry))
  for _, result in ipairs(elsewhere) do
    if result.name:match('^[^/]+') == entry[1] then
      local layout = entry[1] == 'processes' and grid or entry[3]
      local caption = 'The same figures. The summary does not count these rows.'
      section(entry[1], ('`%s` on another machine'):format(result.name), layout, caption, { result })
    end
  end
end
files.write(arg[1], prose .. HEADING .. '\n' .. table.concat(lines, '\n'))
