-- Steers and reads the stand-in from a child process that has it on its library path.
-- GPUs and ranks are 0-based here, as the driver and NCCL count them.
local standin = {}

local native

local function ask(command, ...)
  native = native or assert(package.loadlib('libcuda.so.1', 'standin_ask'))
  return native(command:format(...))
end

local function numbers(text)
  local found = {}
  for name, value in text:gmatch('([%w_]+)=(%S+)') do
    found[name] = tonumber(value)
  end
  return found
end

local function address(pointer)
  return tostring(pointer):match('0x%x+') or '0'
end

--- A context on GPU 0 that is not its primary one.
standin.OTHER_CONTEXT = 4

--- Makes the `nth` next call of the function `name` return `status`, and so `times` (1) calls in a row.
function standin.fail(name, nth, status, times)
  ask('fail %s %d %d %d', name, nth, status, times or 1)
end

--- Sets the driver's version (as 12040) and its number of GPUs.
function standin.setDriver(version, gpus)
  ask('driver %d %d', version, gpus)
end

--- Makes the GPUs ones without memory pools, as vGPUs are.
function standin.removePools()
  ask('no pools')
end

--- Sets NCCL's version (as 23007).
function standin.setNccl(version)
  ask('nccl %d', version)
end

--- Makes a GPU's primary context current, or `OTHER_CONTEXT`, as another library would.
function standin.setContext(context)
  ask('context %d', context)
end

--- The next NCCL launch ends only by an abort, and NCCL reports `status` meanwhile.
function standin.stall(status)
  ask('stall %d', status)
end

--- From now on, kernels take that long to notice an abort.
function standin.slowAbort(milliseconds)
  ask('slow abort %d', milliseconds)
end

--- The next NCCL launch does not return while another is stalled.
function standin.block()
  ask('block')
end

--- From now on, destroying a graph does not return while a launch is stalled.
function standin.blockDriver()
  ask('block driver')
end

--- Links this process by P2P with the others that name `folder`: a stalled launch also ends when a peer aborts.
function standin.joinFabric(folder)
  ask('fabric %s', folder)
end

--- From now on, an allGather waits for the fabric's other processes, and gets their bytes.
function standin.gatherOnFabric()
  ask('gather')
end

--- Overwrites all memory that other ranks have mapped, as a kernel of theirs that is aborted or late may.
function standin.writeAsPeer()
  ask('peer writes')
end

--- Whether the registration of a window waits, as it does for a peer that never comes.
function standin.holdWindows(isHeld)
  standin.setVariable('STANDIN_HOLD_WINDOWS', isHeld and 1 or 0)
end

--- From now on, ranks that this process does not hold play their part from elsewhere.
function standin.allowRemoteRanks()
  ask('remote')
end

--- The same, and they give each allGather what this rank does, and send back what a group sends them.
function standin.mirrorRemoteRanks()
  ask('mirror')
end

--- Sets an environment variable to a number, which Lua itself cannot do.
function standin.setVariable(name, number)
  ask('set %s %d', name, number)
end

--- A stream of the program's own.
function standin.stream(gpu)
  return ask('stream %d', gpu)
end

--- 4096 bytes of the program's own.
function standin.allocate(gpu)
  return ask('allocate %d', gpu)
end

--- The same, as managed memory.
function standin.allocateManaged(gpu)
  return ask('manage %d', gpu)
end

--- A small number as a light userdata.
function standin.pointer(number)
  return ask('pointer %x', number)
end

--- Queues a kernel of the program's own that writes at `pointer`. A nil stream is the default one.
function standin.touch(gpu, stream, pointer)
  ask('touch %d %s %s', gpu, address(stream), address(pointer))
end

--- Captures what `f` puts on `streams`, as the program would, and returns a graph for each.
function standin.capture(streams, f)
  local graphs = {}
  for _, stream in ipairs(streams) do
    ask('begin capture %s', address(stream))
  end
  f()
  for i, stream in ipairs(streams) do
    graphs[i] = ask('end capture %s', address(stream))
  end
  return graphs
end

function standin.replay(graphs, streams)
  for i, graph in ipairs(graphs) do
    ask('replay %s %s', address(graph), address(streams[i]))
  end
end

function standin.destroy(graphs)
  for _, graph in ipairs(graphs) do
    ask('destroy %s', address(graph))
  end
end

--- Counts of what is live, of open `groups` and of `failures` given; this thread's `context` (-1 for none) and
--- the `depth` of its stack, and its `captureMode`; and a bit for each GPU whose context has been `created`.
function standin.state()
  return numbers(ask('state'))
end

--- How many `kernels` of ours have run, alone or in a graph, and how many `pinnedCopies` there have been.
function standin.totals()
  return numbers(ask('totals'))
end

--- How often each function has been called.
function standin.calls()
  return numbers(ask('calls'))
end

--- The NCCL calls launched since the last time, as `Reduce rank 0 gpu 2 count 8 root 1`.
function standin.launches()
  local lines = {}
  for line in ask('launches'):gmatch('[^\n]+') do
    lines[#lines + 1] = line
  end
  return lines
end

--- The fields of `ncclConfig_t` that were set for the last communicator, as `minCTAs=2 netName=IB`.
function standin.config()
  return (ask('config'):gsub(' $', ''))
end

--- Runs `f` in a copy of this process, which can use the driver only if this one has not. Returns its wait status.
function standin.inCopy(f)
  local status = tonumber(ask('fork'))
  if not status then
    local ok, message = pcall(f)
    io.stderr:write(ok and '' or tostring(message) .. '\n')
    os.exit(ok and 0 or 1)
  end
  return status
end

return standin
