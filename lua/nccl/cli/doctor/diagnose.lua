-- Finds the problems in a doctor's report, each with its remedy. An error stops programs; a warning may not.

---@class nccl.doctor.Problem
---@field severity 'error'|'warning'
---@field problem string
---@field remedy string

---@alias nccl.doctor.Say fun(severity: 'error'|'warning', problem: string, remedy: string)
---@alias nccl.doctor.Rule fun(report: nccl.doctor.Report, set: table<string, string>, say: nccl.doctor.Say)

--- The settings that this module reads, without their prefix, and what each takes.
local SETTINGS = {
  BACKEND = 'cpu or cuda',
  DEVICES = 'a whole number from 1 to 64',
  LIBRARY = 'the path of libnccl.so.2',
  TIMEOUT = 'a number of seconds',
  CHECK = '1 or 0',
}

local INSTALL_NCCL = "Install NCCL 2.18 or later (NVIDIA's libnccl2 package, or pip install nvidia-nccl-cu12), "
  .. 'and set LUA_NCCL_LIBRARY to its libnccl.so.2 if the loader does not find it.'

---@type nccl.doctor.Rule
local function loading(report, _, say)
  if report.moduleError then
    local remedy = 'Build the module for %s, and check that LUA_PATH and LUA_CPATH reach it (luarocks path).'
    say('error', 'The module does not load: ' .. report.moduleError, remedy:format(report.lua))
  end
  if report.backendError then
    local key = report.backendError:match('LUA_NCCL_(%u+)')
    local remedy =
      'Check the NVIDIA driver with nvidia-smi (in a container, pass it the GPUs), or set LUA_NCCL_BACKEND=cpu.'
    if SETTINGS[key] and report.backendError:match('%[invalid argument%]$') then
      remedy = ('Set LUA_NCCL_%s to %s, or unset it.'):format(key, SETTINGS[key])
    end
    say('error', 'No backend starts: ' .. report.backendError, remedy)
  end
  if report.launcherError then
    local remedy = 'Unset the variables that an earlier job left, or start the ranks with lua-nccl run.'
    say('error', 'nccl.init() cannot use this environment: ' .. report.launcherError, remedy)
  end
end

---@type nccl.doctor.Rule
local function spelling(report, set, say)
  for _, setting in ipairs(report.settings) do
    local name = setting.name
    local bare, ours = name:match('^NCCL_(.*)'), name:match('^LUA_NCCL_(.*)')
    if SETTINGS[bare] and not set['LUA_' .. name] then
      say('warning', name .. ' is set, but this module does not read it.', ('Rename it to LUA_%s.'):format(name))
    end
    for key in pairs(SETTINGS) do
      -- The launcher sets variables of its own with this prefix, so only a near miss counts as a typing error.
      if ours and ours ~= key and (ours:upper():sub(1, 3) == key:sub(1, 3) or ours:upper():sub(-4) == key:sub(-4)) then
        say('warning', name .. ' is not a setting.', ('Rename it to LUA_NCCL_%s, or unset it.'):format(key))
      end
    end
  end
end

---@type nccl.doctor.Rule
local function visibility(report, set, say)
  local gpus, visible = #report.gpus, set.CUDA_VISIBLE_DEVICES
  local idle = report.backend == 'cpu' and report.driverInstalled
  if idle and (set.LUA_NCCL_BACKEND or ''):lower() == 'cpu' then
    say('warning', 'LUA_NCCL_BACKEND=cpu leaves the GPUs unused.', 'Unset LUA_NCCL_BACKEND to use them.')
  elseif idle and visible then
    local problem = ("CUDA_VISIBLE_DEVICES='%s' shows no GPU, so everything runs on the CPU."):format(visible)
    say('warning', problem, 'Unset CUDA_VISIBLE_DEVICES, or list GPUs in it, counting from 0.')
  elseif idle then
    local remedy = 'Check that nvidia-smi lists a GPU and that the loader finds libcuda.so.1.'
    say('warning', "NVIDIA's kernel driver is there, but everything runs on the CPU.", remedy)
  elseif report.backend == 'cuda' and report.devices < gpus then
    local problem = ('Only %d of the %d GPUs are devices.'):format(report.devices, gpus)
    say('warning', problem, 'Unset LUA_NCCL_DEVICES to have one device per GPU.')
  end
end

---@type nccl.doctor.Rule
local function library(report, set, say)
  if not report.ncclError then
    return
  end
  local problem = 'NCCL does not load: ' .. report.ncclError
  if report.backend == 'cuda' then
    local needed = #report.gpus > 1 or (report.launcher and report.launcher.size > 1)
    say(needed and 'error' or 'warning', problem, 'Several GPUs or processes need it. ' .. INSTALL_NCCL)
  elseif (set.LUA_NCCL_LIBRARY or '') ~= '' then
    say('warning', problem, 'Set LUA_NCCL_LIBRARY to the path of libnccl.so.2, or unset it.')
  end
end

---@type nccl.doctor.Rule
local function sharing(report, set, say)
  if report.backend ~= 'cuda' or report.devices <= #report.gpus then
    return
  end
  if set.NCCL_MULTI_RANK_GPU_ENABLE ~= '1' then
    if #report.gpus > 1 then
      local problem = ('%d devices share %d GPUs, which NCCL refuses.'):format(report.devices, #report.gpus)
      say('error', problem, 'Unset LUA_NCCL_DEVICES, or set NCCL_MULTI_RANK_GPU_ENABLE=1 (NCCL 2.30 or later).')
    end
    return
  end
  local major, minor = (report.nccl and report.nccl.version or ''):match('^(%d+)%.(%d+)')
  if major and major * 1000 + minor < 2030 then
    local problem = ('NCCL %s ignores NCCL_MULTI_RANK_GPU_ENABLE.'):format(report.nccl.version)
    say('error', problem, 'Unset it, or install NCCL 2.30 or later.')
  elseif not (set.NCCL_MAX_CTAS and set.CUDA_DEVICE_MAX_CONNECTIONS) then
    local remedy = 'Set NCCL_MAX_CTAS=8 and CUDA_DEVICE_MAX_CONNECTIONS=32.'
    say('warning', 'NCCL ranks that share a GPU can hang when their kernels do not all fit on it.', remedy)
  end
end

---@type nccl.doctor.Rule
local function speed(report, set, say)
  if report.backend ~= 'cuda' then
    return
  end
  if set.CUDA_LAUNCH_BLOCKING == '1' then
    say('warning', 'CUDA_LAUNCH_BLOCKING=1 makes every async call wait.', 'Unset it when you have finished debugging.')
  end
  for _, name in ipairs { 'NCCL_P2P_DISABLE', 'NCCL_SHM_DISABLE' } do
    if set[name] == '1' and #report.gpus > 1 then
      say('warning', name .. '=1 turns off a fast path between GPUs.', 'Unset it, unless the checks fail without it.')
    end
  end
  local apart = {}
  for i, gpu in ipairs(report.gpus) do
    for j = i + 1, #report.gpus do
      apart[#apart + 1] = not gpu.peers[j] and ('%d and %d'):format(i, j) or nil
    end
  end
  if #apart > 0 then
    local problem = ('GPUs %s have no peer access, so their data goes through host memory.'):format(
      table.concat(apart, ', ')
    )
    say('warning', problem, 'See the links with nvidia-smi topo -m, and prefer GPUs that share one.')
  end
end

---@type nccl.doctor.Rule
local function secrecy(_, set, say)
  if (set.NCCL_COMM_ID or '') ~= '' then
    local problem = "NCCL_COMM_ID replaces a job's secret id with a constant, so any process that reaches it can join."
    say('warning', problem, 'Unset it: nccl.init() passes the id between ranks by itself.')
  end
end

---@type nccl.doctor.Rule
local function results(report, _, say)
  local remedy =
    'Mend any problem above. If the check still fails, report it with the output of lua-nccl doctor --json.'
  if report.backend == 'cuda' and (#report.gpus > 1 or report.checks[1].transport == 'nccl') then
    remedy = 'Run again with NCCL_DEBUG=INFO for the reason. If NCCL_P2P_DISABLE=1 helps, the fault is in peer access '
      .. '(PCI ACS, IOMMU); if NCCL_SHM_DISABLE=1 helps, enlarge /dev/shm.'
  end
  for _, check in ipairs(report.checks) do
    if not check.ok then
      say('error', ('%s failed: %s'):format(check.name, check.error), remedy)
    end
  end
end

---@param report nccl.doctor.Report
---@return nccl.doctor.Problem[]
return function(report)
  local problems, set = {}, {}
  for _, setting in ipairs(report.settings) do
    set[setting.name] = setting.value:match('^%s*(.-)%s*$')
  end
  local function say(severity, problem, remedy)
    problems[#problems + 1] = { severity = severity, problem = problem, remedy = remedy }
  end
  for _, rule in ipairs { loading, spelling, visibility, library, sharing, speed, secrecy, results } do
    rule(report, set, say)
  end
  return problems
end
