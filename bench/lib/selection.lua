-- Which rows a command line asks for. A row's name is a path; a selector is the start of one, in which a part may
-- be `*` or a list such as `2,8`.

---@param selector string
---@param path string
---@return boolean
local function agrees(selector, path)
  local nextPart = path:gmatch('[^/]+')
  for wanted in selector:gmatch('[^/]+') do
    local part = nextPart()
    if not part then
      break
    elseif wanted ~= '*' and not (',' .. wanted .. ','):find(',' .. part .. ',', 1, true) then
      return false
    end
  end
  return true
end

--- Whether `selectors` ask for the row `path`, or for a row below it.
---@param selectors string[]
---@param path string
---@return boolean
return function(selectors, path)
  for _, selector in ipairs(selectors) do
    if agrees(selector, path) then
      return true
    end
  end
  return false
end
