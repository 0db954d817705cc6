-- Draws the plot of docs/performance.md, and prints its table of times.
local argparse = require 'argparse'
local markdown = require 'bench.lib.markdown'
local plot = require 'nccl.cli.perf.plot'
local results = require 'bench.lib.results'
local shell = require 'spec.support.shell'
local sizes = require 'nccl.cli.perf.sizes'

local RANKS = { 2, 8 }
local SIZES = { '1KiB', '1MiB', '64MiB' }

local parser = argparse('bench/headline.lua', 'Draw the plot of docs/performance.md, and print its table of times.')
parser:argument('cpu', 'The results.json of the CPU rows.')
parser:argument('gpu', 'The results.json of the GPU rows.')
parser:argument('plot', 'The SVG file to write.')
local args = parser:parse()

local cpuRows, cpu = results.rows(results.read(args.cpu))
local gpuRows, gpu = results.rows(results.read(args.gpu))

--- Each MPI has a job of its own. This gives the rows of allReduce between processes the names that they would have in
--- a single job, such as `registered/2/allReduce/1MiB`, and keeps the one with the worst ratio.
---@return bench.Row[]
local function againstFastestMpi()
  local list = {}
  for _, row in ipairs(cpuRows) do
    local ranks, memory, size = row.name:match('^processes/(%d+)/[^/]+/(%a+)/allReduce/(%w+)/unchanged$')
    if ranks then
      local name = ('%s/%s/allReduce/%s'):format(memory, ranks, size)
      if not cpu[name] then
        cpu[name] = { name = name, bytes = row.bytes, figures = { ratio = math.huge } }
        table.insert(list, cpu[name])
      end
      local kept, _, ratio = cpu[name], next(row.figures)
      if ratio < kept.figures.ratio then
        kept.times, kept.figures.ratio = row.times, ratio
      end
    end
  end
  return list
end

local processRows = againstFastestMpi()

--- Our time in a row, and the bytes of one rank's tensor over that time. Empty if it was not measured.
---@param row bench.Row?
---@param size string
---@return string
local function cell(row, size)
  if not (row and row.times) then
    return ''
  end
  local seconds = row.times[1].median
  local microseconds = tonumber(('%.3g'):format(seconds * 1e6))
  return ('%g µs, %.3g GB/s'):format(microseconds, sizes.parse(size) / seconds / 1e9)
end

local lines = {}
for _, transport in ipairs {
  { label = '`nccl`', section = 'nccl', rows = gpu },
  { label = '`shared-gpu`', section = 'versus-nccl', rows = gpu },
  { label = '`host`, processes', section = 'ordinary', rows = cpu },
  { label = '`host`, processes, registered', section = 'registered', rows = cpu },
} do
  for _, ranks in ipairs(RANKS) do
    local cells = { transport.label, ranks }
    for _, size in ipairs(SIZES) do
      local name = ('%s/%d/allReduce/%s'):format(transport.section, ranks, size)
      table.insert(cells, cell(transport.rows[name], size))
    end
    table.insert(lines, cells)
  end
end
for _, ranks in ipairs(RANKS) do
  local row = cpu[('threads/%d/float32'):format(ranks)]
  table.insert(lines, { '`host`, one process', ranks, '', '', cell(row, '64MiB') })
end
local betweenHosts = { '`ucx`', 2 }
for _, size in ipairs(SIZES) do
  table.insert(betweenHosts, cell(cpu['cluster/openmpi-tcp/allReduce/' .. size], size))
end
table.insert(lines, betweenHosts)
print(markdown.table({ 'transport', 'ranks', '1 KiB', '1 MiB', '64 MiB' }, lines))

--- The ratios of a section's allReduce rows against size, as a line for each number of ranks.
---@param title string
---@param rows bench.Row[]
---@param section string
---@return nccl.perf.Panel
local function panel(title, rows, section)
  local series = {}
  for _, ranks in ipairs(RANKS) do
    local prefix, points = ('%s/%d/allReduce/'):format(section, ranks), {}
    for _, row in ipairs(rows) do
      if row.name:sub(1, #prefix) == prefix then
        local _, ratio = next(row.figures)
        table.insert(points, { row.bytes, ratio })
      end
    end
    if points[1] then
      table.insert(series, { name = ranks .. ' ranks', points = points })
    end
  end
  if not series[1] then
    io.stderr:write(('the plot needs the rows %s/*/allReduce\n'):format(section))
    os.exit(1)
  end
  return { title = title, series = series }
end

local panels = {
  panel("shared-gpu: NCCL's time over ours", gpuRows, 'versus-nccl'),
  panel("CPU processes, registered: the best peer's time over ours", processRows, 'registered'),
}
shell.write(args.plot, plot('float32 allReduce', 'One blocking call; higher is better', panels))
