-- A doctor's report as text for a terminal.

--- What a GPU is, and which of the others it reaches directly.
---@param gpus nccl.doctor.Gpu[]
---@param index integer
---@return string
local function describeGpu(gpus, index)
  local gpu, peers = gpus[index], {}
  for other, reachable in ipairs(gpu.peers) do
    peers[#peers + 1] = reachable and other ~= index and other or nil
  end
  local line = ('%s, %.1f GiB, compute capability %s'):format(gpu.name, gpu.memory / 2 ^ 30, gpu.capability)
  if #gpus == 1 then
    return line
  end
  return line .. (#peers > 0 and ', peer access to ' .. table.concat(peers, ' ') or ', no peer access')
end

--- Calls `row(label, value)` for each fact about the machine.
---@param report nccl.doctor.Report
---@param row fun(label: string, value: string)
local function machine(report, row)
  local driver, nccl, launcher = report.driver, report.nccl, report.launcher
  row('Module', ('%s at %s'):format(report.module.version, report.module.path or 'an unknown path'))
  if driver then
    row('Driver', ('CUDA %d.%d'):format(math.floor(driver / 1000), math.floor(driver % 1000 / 10)))
  else
    row('Driver', report.driverInstalled and 'installed, not in use' or 'none')
  end
  for index = 1, #report.gpus do
    row('GPU ' .. index, describeGpu(report.gpus, index))
  end
  local absent = report.backend == 'cpu' and 'not loaded, and the cpu backend does not need it' or 'not loaded'
  row('NCCL', nccl and ('%s at %s'):format(nccl.version, nccl.path) or absent)
  row('Backend', report.backend and ('%s: %s'):format(report.backend, report.backendReason) or 'none')
  row('Devices', tostring(report.devices or 'none'))
  row('Threads', tostring(report.threads or 'none'))
  if launcher then
    row('Launcher', ('%s: rank %d of %d'):format(launcher.name, launcher.rank, launcher.size))
  else
    row('Launcher', report.launcherError and 'not usable' or 'none, so nccl.init() makes a world of one')
  end
end

---@param report nccl.doctor.Report
---@return string
return function(report)
  local lines = {}
  local function row(label, value)
    -- Variables and paths may hold control characters, which a terminal would obey.
    local shown = value:gsub('\n%s*', '\n' .. (' '):rep(10)):gsub('[%z\1-\9\11-\31\127]', '?')
    lines[#lines + 1] = ('%-10s'):format(label) .. shown
  end
  row('Lua', report.lua)
  if report.module then
    machine(report, row)
  end
  for i, setting in ipairs(report.settings) do
    row(i == 1 and 'Settings' or '', setting.name .. '=' .. setting.value)
  end
  for i, check in ipairs(report.checks) do
    lines[#lines + 1] = i == 1 and '' or nil
    local over = check.transport and (' (%s)'):format(check.transport) or ''
    row(check.ok and 'ok' or 'FAILED', check.name .. over)
  end
  local count = { error = 0, warning = 0 }
  for _, problem in ipairs(report.problems) do
    count[problem.severity] = count[problem.severity] + 1
    lines[#lines + 1] = ''
    row(problem.severity, problem.problem)
    row('remedy', problem.remedy)
  end
  local summary = '\n%s Errors: %d. Warnings: %d.'
  lines[#lines + 1] = summary:format(report.ok and 'All checks passed.' or 'Not healthy.', count.error, count.warning)
  return table.concat(lines, '\n')
end
