-- Which rows a command line asks for. A row's name is a path; a selector is the start of one, in which a part may
-- be `*` or a list such as `2,8`.

---@param selector string
---@param path string
---@param whole? boolean
---@return boolean
local function agrees(selector, path, whole)
  local nextPart = path:gmatch('[^/]+')
  for wanted in selector:gmatch('[^/]+') do
    local part = nextPart()
    local fits = wanted == '*' or (not part and not whole)
    if not fits and not (part and (',' .. wanted .. ','):find(',' .. part .. ',', 1, true)) then
      return false
    end
  end
  return true
end

--- Whether `selectors` ask for the row `path`, or for a row below it; with `whole`, for every row below it.
---@param selectors string[]
---@param path string
---@param whole? boolean
---@return boolean
return function(selectors, path, whole)
  for _, selector in ipairs(selectors) do
    if agrees(selector, path, whole) then
      return true
    end
  end
  return false
end
