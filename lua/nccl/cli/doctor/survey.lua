-- Gathers what the doctor reports about this machine. A part that is broken becomes a field, never an error.

---@class nccl.doctor.Gpu
---@field name string
---@field memory integer bytes
---@field capability string
---@field peers boolean[] whether it can reach each GPU's memory directly

---@class nccl.doctor.Report
---@field lua string
---@field module? {version: string, path: string?}
---@field moduleError? string
---@field backend? 'cpu'|'cuda'
---@field backendReason? string
---@field backendError? string
---@field devices? integer
---@field threads? integer
---@field driver? integer the newest CUDA that the driver runs: 12040 is 12.4
---@field driverInstalled? boolean true also where the cpu backend leaves the driver unused
---@field gpus nccl.doctor.Gpu[]
---@field nccl? {path: string, version: string}
---@field ncclError? string
---@field launcher? {name: string, rank: integer, size: integer, localRank: integer}
---@field launcherError? string
---@field settings {name: string, value: string}[]
---@field checks nccl.doctor.Check[]
---@field problems nccl.doctor.Problem[]
---@field ok boolean

--- Seconds after which a check that hangs counts as failed, unless the user has chosen a timeout.
local PATIENCE = 60

--- The variables of the environment that steer this module, NCCL or CUDA, in order of name.
---@return {name: string, value: string}[]
local function settings()
  local found = {}
  -- Lua cannot list its environment.
  local file = io.open('/proc/self/environ', 'rb')
  local environment = file and file:read('*a') or ''
  if file then
    file:close()
  end
  for name, value in environment:gmatch('([^=%z]+)=(%Z*)') do
    if name:match('^LUA_NCCL_') or name:match('^NCCL_') or name:match('^CUDA_') then
      found[#found + 1] = { name = name, value = value }
    end
  end
  table.sort(found, function(a, b)
    return a.name < b.name
  end)
  return found
end

---@param path string
---@return boolean
local function exists(path)
  local file = io.open(path, 'rb')
  if file then
    file:close()
  end
  return file ~= nil
end

--- The file that `require 'nccl.core'` loads. Lua 5.1 has no `package.searchpath`.
---@return string?
local function libraryPath()
  for template in package.cpath:gmatch('[^;]+') do
    local path = template:gsub('%?', 'nccl/core')
    if exists(path) then
      return path
    end
  end
  return nil
end

---@return nccl.doctor.Report report without its checks and problems
return function()
  local lua = rawget(_G, 'jit') and jit.version or _VERSION
  local loaded, nccl = pcall(require, 'nccl')
  if not loaded then
    return { lua = lua, moduleError = tostring(nccl), gpus = {}, settings = settings() }
  end
  if not (os.getenv('LUA_NCCL_TIMEOUT') or ''):match('%S') then
    -- This fails only on another setting that is wrong, which `system` reports.
    pcall(nccl.configure, { timeout = PATIENCE })
  end
  local report = require('nccl.core').system()
  report.lua = lua
  report.driverInstalled = report.driver ~= nil or exists('/proc/driver/nvidia/version') or exists('/dev/nvidiactl')
  report.module = { version = nccl._VERSION, path = libraryPath() }
  report.settings = settings()
  report.devices = report.backend and nccl.getDeviceCount()
  return report
end
