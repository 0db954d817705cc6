-- Gives random text to the size parser of `lua-nccl perf`. Arguments: seconds, and a seed.
local sizes = require 'nccl.cli.perf.sizes'

local random = require 'spec.support.random'(tonumber(arg[2]) or os.time())

local PIECES =
  { '0', '1', '9', '1024', ('9'):rep(20), ('9'):rep(400), '.', 'K', 'm', 'G', 't', 'B', 'iB', 'e', 'x', '-' }
local POWERS = { k = 1, m = 2, g = 3, t = 4 }

local function check(text)
  local bytes, reason = sizes.parse(text)
  if not bytes then
    assert(tostring(reason):find('is not a size', 1, true), 'it gives no reason')
    return false
  end
  local expected = tonumber(text:match('^[%d.]+')) * 1024.0 ^ (POWERS[text:lower():match('%a')] or 0)
  assert(bytes >= 1 and bytes <= 2 ^ 50 and bytes == math.floor(expected), 'the value is wrong')
  assert(sizes.parse(('%d'):format(bytes)) == bytes, 'its digits are read differently')
  assert(math.abs(sizes.parse((sizes.show(bytes):gsub(' ', ''))) - bytes) <= 1 + bytes / 1000, 'it is shown wrongly')
  return true
end

local tried, accepted, deadline = 0, 0, os.time() + tonumber(arg[1])
repeat
  local parts = {}
  for i = 1, random:between(0, 6) do
    parts[i] = random:oneIn(10) and string.char(random:between(0, 255)) or random:pick(PIECES)
  end
  local text = table.concat(parts)
  local ok, outcome = pcall(check, text)
  assert(ok, not ok and ('%q: %s'):format(text, outcome))
  tried, accepted = tried + 1, accepted + (outcome and 1 or 0)
until os.time() >= deadline
print(('sizes: %d texts, of which %d were sizes'):format(tried, accepted))
