-- Line charts of a quantity against size, as SVG.
local sizes = require 'nccl.cli.perf.sizes'

---@class nccl.perf.Series
---@field name string series of one name look the same in every panel
---@field points number[][] pairs of bytes and value, by rising size

---@class nccl.perf.Panel
---@field title string
---@field logarithmic? boolean
---@field series nccl.perf.Series[]

--- Okabe and Ito's palette, which stays distinct under colour blindness.
local COLOURS = { '#0072b2', '#d55e00', '#009e73', '#cc79a7', '#e69f00', '#56b4e9', '#000000', '#999999' }
local DASHES = { 'none', '7 4', '2 3', '9 3 2 3' }

local COLUMNS, PANEL_WIDTH, PANEL_HEIGHT = 2, 480, 320
local HEADING, LEGEND_ROW = 60, 20
--- The edges of the plotted area within a panel.
local LEFT, RIGHT, TOP, BOTTOM = 64, PANEL_WIDTH - 32, 34, PANEL_HEIGHT - 48

local ENTITIES = { ['&'] = '&amp;', ['<'] = '&lt;', ['>'] = '&gt;' }

---@param x number
---@param y number
---@param content string
---@param attributes? string
---@return string
local function label(x, y, content, attributes)
  local escaped = content:gsub('[&<>]', ENTITIES):gsub('%c', ' ')
  return ('<text x="%.1f" y="%.1f"%s>%s</text>'):format(x, y, attributes and ' ' .. attributes or '', escaped)
end

---@param path string
---@param style string
---@return string
local function stroke(path, style)
  return ('<path d="%s" fill="none" %s/>'):format(path, style)
end

--- The least and greatest value of coordinate `which` in a panel.
---@param panel nccl.perf.Panel
---@param which integer
---@return number, number
local function range(panel, which)
  local low, high = math.huge, -math.huge
  for _, series in ipairs(panel.series) do
    for _, point in ipairs(series.points) do
      low, high = math.min(low, point[which]), math.max(high, point[which])
    end
  end
  return low, high
end

--- An axis from `from` to `to` whose ticks are powers of `base`: the ticks, and a function that places a value.
---@param low number
---@param high number
---@param base number
---@param from number
---@param to number
---@return number[], fun(value: number): number
local function logarithmicAxis(low, high, base, from, to)
  local function exponent(value)
    return math.log(math.max(value, 1e-12)) / math.log(base)
  end
  local first, last = math.floor(exponent(low) + 1e-9), math.ceil(exponent(high) - 1e-9)
  if first >= last then
    first, last = first - 1, first + 1
  end
  local ticks = {}
  for power = first, last, math.ceil((last - first) / 6) do
    ticks[#ticks + 1] = base ^ power
  end
  return ticks, function(value)
    return from + (to - from) * (exponent(value) - first) / (last - first)
  end
end

--- A vertical axis from zero, with ticks at round numbers.
---@param high number
---@return number[], fun(value: number): number
local function linearAxis(high)
  high = high > 0 and high or 1
  local step = 10 ^ math.floor(math.log(high / 6) / math.log(10))
  for _, factor in ipairs { 2, 2.5, 2 } do
    step = high / step > 6 and step * factor or step
  end
  local ticks = {}
  for i = 0, math.ceil(high / step) do
    ticks[i + 1] = i * step
  end
  return ticks, function(value)
    return BOTTOM + (TOP - BOTTOM) * value / ticks[#ticks]
  end
end

---@param panel nccl.perf.Panel
---@param styles table<string, {colour: string, line: string}>
---@return string
local function drawPanel(panel, styles)
  local smallest, largest = range(panel, 1)
  local low, high = range(panel, 2)
  local xTicks, x = logarithmicAxis(smallest, largest, 2, LEFT, RIGHT)
  local yTicks, y
  if panel.logarithmic then
    yTicks, y = logarithmicAxis(low, high, 10, BOTTOM, TOP)
  else
    yTicks, y = linearAxis(high)
  end

  local parts = {
    label(LEFT, TOP - 12, panel.title, 'font-weight="bold"'),
    label((LEFT + RIGHT) / 2, BOTTOM + 36, 'size', 'text-anchor="middle" fill="#555"'),
  }
  for _, tick in ipairs(xTicks) do
    parts[#parts + 1] = stroke(('M%.1f %dV%d'):format(x(tick), TOP, BOTTOM), 'stroke="#e4e4e4"')
    parts[#parts + 1] = label(x(tick), BOTTOM + 18, sizes.show(tick), 'text-anchor="middle"')
  end
  for _, tick in ipairs(yTicks) do
    parts[#parts + 1] = stroke(('M%d %.1fH%d'):format(LEFT, y(tick), RIGHT), 'stroke="#e4e4e4"')
    parts[#parts + 1] = label(LEFT - 8, y(tick) + 4, ('%.7g'):format(tick), 'text-anchor="end"')
  end
  parts[#parts + 1] = stroke(('M%d %dV%dH%d'):format(LEFT, TOP, BOTTOM, RIGHT), 'stroke="#555"')

  for _, series in ipairs(panel.series) do
    local style, corners = styles[series.name], {}
    for i, point in ipairs(series.points) do
      local cx, cy = x(point[1]), y(point[2])
      corners[i] = ('%.1f %.1f'):format(cx, cy)
      parts[#parts + 1] = ('<circle cx="%.1f" cy="%.1f" r="2.5" fill="%s"/>'):format(cx, cy, style.colour)
    end
    parts[#parts + 1] = stroke('M' .. table.concat(corners, 'L'), style.line)
  end
  return table.concat(parts, '\n')
end

--- Gives each name its look, and draws the legend from `top` down. Also returns where the legend ends.
---@param panels nccl.perf.Panel[]
---@param top number
---@return table<string, {colour: string, line: string}>, string, number
local function drawLegend(panels, top)
  local styles, parts, x, y = {}, {}, LEFT, top + LEGEND_ROW / 2
  for _, panel in ipairs(panels) do
    for _, series in ipairs(panel.series) do
      if not styles[series.name] then
        local index, width = #parts, 56 + 7 * #series.name
        local colour = COLOURS[index % #COLOURS + 1]
        local dashes = DASHES[(index + math.floor(index / #COLOURS)) % #DASHES + 1]
        local line = ('stroke="%s" stroke-width="1.8" stroke-dasharray="%s"'):format(colour, dashes)
        if x + width > COLUMNS * PANEL_WIDTH then
          x, y = LEFT, y + LEGEND_ROW
        end
        styles[series.name] = { colour = colour, line = line }
        parts[index + 1] = stroke(('M%.1f %.1fh28'):format(x, y), line) .. label(x + 34, y + 4, series.name)
        x = x + width
      end
    end
  end
  return styles, table.concat(parts, '\n'), y + LEGEND_ROW
end

--- An SVG document with the panels two to a row, over one legend.
---@param title string
---@param subtitle string
---@param panels nccl.perf.Panel[]
---@return string
return function(title, subtitle, panels)
  local styles, legend, height = drawLegend(panels, HEADING + math.ceil(#panels / COLUMNS) * PANEL_HEIGHT)
  local width = COLUMNS * PANEL_WIDTH
  local parts = {
    ('<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%.0f" viewBox="0 0 %d %.0f" %s>'):format(
      width,
      height,
      width,
      height,
      'font-family="sans-serif" font-size="12" fill="#222"'
    ),
    '<rect width="100%" height="100%" fill="#fff"/>',
    label(LEFT, 28, title, 'font-size="17" font-weight="bold"'),
    label(LEFT, 48, subtitle, 'fill="#555"'),
  }
  for i, panel in ipairs(panels) do
    local x, y = (i - 1) % COLUMNS * PANEL_WIDTH, HEADING + math.floor((i - 1) / COLUMNS) * PANEL_HEIGHT
    parts[#parts + 1] = ('<g transform="translate(%d %d)">\n%s\n</g>'):format(x, y, drawPanel(panel, styles))
  end
  return table.concat(parts, '\n') .. '\n' .. legend .. '\n</svg>\n'
end
