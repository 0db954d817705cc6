-- What this machine has, from /proc and /sys.
local ffi = require 'ffi'
local shell = require 'spec.support.shell'

ffi.cdef 'int getpid(void);'

local machine = {}

---@param field string
---@return string
local function status(field)
  return shell.read('/proc/self/status'):match('\n' .. field .. ':%s*(%S+)')
end

--- A figure of this process's memory, such as `VmRSS`, in bytes.
---@param field string
---@return number
function machine.memory(field)
  return tonumber(status(field)) * 1024
end

--- The processors that this process may use, with the hardware threads of a core next to each other.
---@return integer[]
function machine.processors()
  local list, core = {}, {}
  for first, last in status('Cpus_allowed_list'):gmatch('(%d+)%-?(%d*)') do
    for cpu = tonumber(first), tonumber(last) or tonumber(first) do
      local found, siblings =
        pcall(shell.read, ('/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list'):format(cpu))
      list[#list + 1], core[cpu] = cpu, found and tonumber(siblings:match('%d+')) or cpu
    end
  end
  table.sort(list, function(a, b)
    return core[a] < core[b] or (core[a] == core[b] and a < b)
  end)
  return list
end

--- Up to `count` of them, on different cores where that is possible.
---@param count integer
---@return integer[]
function machine.spread(count)
  local all, chosen = machine.processors(), {}
  for i = 1, math.min(count, #all) do
    chosen[i] = all[(i - 1) * math.max(1, math.floor(#all / count)) + 1]
  end
  return chosen
end

--- Binds this process to its rank's share of the processors, as a launcher does.
---@param rank integer
---@param ranks integer
function machine.bind(rank, ranks)
  local all = machine.processors()
  local each = math.floor(#all / ranks)
  if each > 0 then
    local share = table.concat(all, ',', (rank - 1) * each + 1, rank * each)
    shell.output { 'taskset', '--cpu-list', '--pid', share, ffi.C.getpid() }
  end
end

--- The processor's name.
---@return string
function machine.model()
  return shell.read('/proc/cpuinfo'):match('model name%s*: ([^\n]+)') or ffi.arch
end

--- The path of a program, or nil.
---@param name string
---@return string?
function machine.which(name)
  return shell.run({ 'sh', '-c', 'command -v "$0"', name }).stdout:match('[^\n]+')
end

return machine
