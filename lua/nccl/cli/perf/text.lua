-- The report as text, in the columns of nccl-tests. Every line but a row starts with `#`.
local sizes = require 'nccl.cli.perf.sizes'

local text = {}

local CASE, FIGURES = '%11s %12s %9s %6s %5s', ' %10s %8s %8s %7s'
local LINE = CASE .. FIGURES .. FIGURES

--- How many ranks there are and what joins them.
---@param report nccl.perf.Report
---@return string
function text.subject(report)
  local ranks = report.ranks == 1 and '1 rank' or ('%d ranks'):format(report.ranks)
  local layout = report.launcher and ('a process each (%s)'):format(report.launcher) or 'one process'
  return ('%s, %s, backend %s, transport %s'):format(ranks, layout, report.backend, report.transport)
end

--- The lines above the rows.
---@param report nccl.perf.Report
---@param settings nccl.perf.Settings
---@return string
function text.header(report, settings)
  local lines = {
    (' %s: %s'):format(report.collective, text.subject(report)),
    (' %s to %s by a factor of %d; %d warm-up and %d timed calls, %s; check %s'):format(
      sizes.show(settings.minBytes),
      sizes.show(settings.maxBytes),
      settings.factor,
      report.warmup,
      report.iterations,
      report.blocking and 'blocking' or 'queued',
      settings.checks > 0 and 'on' or 'off'
    ),
  }
  if report.gpus[1] then
    lines[#lines + 1] = ' GPUs here: ' .. table.concat(report.gpus, ', ')
  end
  if report.nccl then
    lines[#lines + 1] = ' NCCL ' .. report.nccl
  end
  if report.sharesGpus then
    lines[#lines + 1] = ' Ranks share a GPU: these figures say nothing about an interconnect.'
  end
  lines[#lines + 1] = ''
  lines[#lines + 1] = ('%72s%34s'):format('out-of-place', 'in-place')
  lines[#lines + 1] = CASE:format('size', 'count', 'type', 'redop', 'root')
    .. FIGURES:format('time', 'algbw', 'busbw', '#wrong'):rep(2)
  lines[#lines + 1] = CASE:format('(B)', '(elements)', '', '', '')
    .. FIGURES:format('(us)', '(GB/s)', '(GB/s)', ''):rep(2):gsub(' +$', '')
  return '#' .. table.concat(lines, '\n#')
end

---@param figures nccl.perf.Figures?
---@return string, string, string, string
local function cells(figures)
  if not figures then
    return 'N/A', 'N/A', 'N/A', 'N/A'
  end
  local wrong = figures.wrong and ('%.0f'):format(figures.wrong) or 'N/A'
  return ('%.2f'):format(figures.time), ('%.2f'):format(figures.algbw), ('%.2f'):format(figures.busbw), wrong
end

---@param row nccl.perf.Row
---@return string
function text.row(row)
  local size, count = ('%.0f'):format(row.size), ('%.0f'):format(row.count)
  local time, algbw, busbw, wrong = cells(row.outOfPlace)
  return ' '
    .. LINE:format(
      size,
      count,
      row.type,
      row.op or 'none',
      row.root or -1,
      time,
      algbw,
      busbw,
      wrong,
      cells(row.inPlace)
    )
end

--- The lines below the rows.
---@param report nccl.perf.Report
---@return string
function text.footer(report)
  local verdict = report.wrong and ('%.0f %s'):format(report.wrong, report.wrong == 0 and 'OK' or 'FAILED')
  return ('# Wrong elements    : %s\n# Avg bus bandwidth : %.4g'):format(verdict or 'not checked', report.averageBusbw)
end

return text
