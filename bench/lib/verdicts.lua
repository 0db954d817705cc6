-- Holds rows against their targets, and words the outcome.
local targets = require 'bench.targets'

local verdicts = {}

---@param value number
---@return string
function verdicts.number(value)
  return (math.abs(value) >= 100 and '%.0f' or math.abs(value) >= 10 and '%.1f' or '%.3f'):format(value)
end

--- A median with its spread.
---@param time bench.Time
---@return string
function verdicts.time(time)
  local value, unit = time.median * 1e6, 'µs'
  if value >= 1e4 then
    value, unit = value / 1e3, 'ms'
  end
  return ('%s %s (%.0f%%)'):format((value >= 100 and '%.0f' or '%.3g'):format(value), unit, time.spread * 100)
end

---@param target bench.Target
---@return string
function verdicts.limit(target)
  return target.atMost and '≤ ' .. target.atMost or target.under and '< ' .. target.under or '≥ ' .. target.atLeast
end

--- Whether a row meets one target. Wrong results meet none, and one measured without a peer proves nothing.
---@param row bench.Row
---@param target bench.Target
---@return 'met'|'MISSED'|'WRONG'|'incomplete'
function verdicts.judge(row, target)
  local value = row.figures[target.name]
  local met = target.atMost and value <= target.atMost
    or target.under and value < target.under
    or target.atLeast and value >= target.atLeast
  return row.wrong > 0 and 'WRONG' or not met and 'MISSED' or row.lacks and 'incomplete' or 'met'
end

--- A row's figures, each with its target and verdict.
---@param row bench.Row
---@return string
function verdicts.figures(row)
  local parts = {}
  for _, target in ipairs(targets) do
    local value = row.figures[target.name]
    if value then
      parts[#parts + 1] = ('%s %s: %s'):format(
        verdicts.number(value),
        verdicts.limit(target),
        verdicts.judge(row, target)
      )
    end
  end
  return parts[1] and table.concat(parts, '; ') or verdicts.number(select(2, next(row.figures))) .. ' (no target)'
end

--- A row's times, each after its name.
---@param row bench.Row
---@return string
function verdicts.times(row)
  local parts = {}
  for i, time in ipairs(row.times or {}) do
    parts[i] = time.name .. ' ' .. verdicts.time(time)
  end
  return table.concat(parts, ', ')
end

---@class bench.Summary
---@field target bench.Target
---@field rows integer
---@field met integer
---@field worst? bench.Row
---@field best? bench.Row

--- How the rows of all the jobs fare against each target.
---@param results bench.Result[]
---@return bench.Summary[]
function verdicts.summarize(results)
  local summaries = {}
  for i, target in ipairs(targets) do
    local rows, met = {}, 0
    for _, result in ipairs(results) do
      for _, row in ipairs(result.rows) do
        if row.figures[target.name] then
          rows[#rows + 1], met = row, met + (verdicts.judge(row, target) == 'met' and 1 or 0)
        end
      end
    end
    local sign = target.atLeast and 1 or -1
    table.sort(rows, function(a, b)
      return sign * a.figures[target.name] < sign * b.figures[target.name]
    end)
    summaries[i] = { target = target, rows = #rows, met = met, worst = rows[1], best = rows[#rows] }
  end
  return summaries
end

return verdicts
