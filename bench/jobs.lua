-- The runs that make up the benchmarks. Each is a process, or a launch of several, with a time limit of its own.

---@class bench.Plan
---@field name string the start of its rows' names
---@field script string in bench/sections/
---@field transport 'nccl'|'shared-gpu'|'host'
---@field ranks integer
---@field seconds integer its time limit
---@field peers? string[] in bench/peers/; one that cannot be compiled makes the job skipped
---@field launcher? 'mpirun'|'lua-nccl' for a process per rank
---@field cma? boolean whether Open MPI's ranks may read each other's memory, which is fixed when they start
---@field cores? integer how many processors it is confined to
---@field needsCores? integer

---@type bench.Plan[]
local jobs = {}

---@param name string
---@param script string
---@param transport string
---@param ranks integer
---@param plan table
local function add(name, script, transport, ranks, plan)
  plan.name, plan.script, plan.transport, plan.ranks = name, script, transport, ranks
  jobs[#jobs + 1] = plan
end

local GPU, NCCL, MPI = { 'gpu' }, { 'gpu', 'nccl' }, { 'mpi' }

for _, ranks in ipairs { 2, 8 } do
  add('shared-gpu/' .. ranks, 'kernels', 'shared-gpu', ranks, { seconds = 40, peers = GPU })
end
add('training', 'training', 'shared-gpu', 4, { seconds = 20, peers = { 'gpu', 'compute' } })
add('torch', 'torch', 'shared-gpu', 1, { seconds = 45 })
for _, ranks in ipairs { 2, 8 } do
  add('nccl/' .. ranks, 'nccl', 'nccl', ranks, { seconds = 30, peers = NCCL })
end
for _, ranks in ipairs { 2, 8 } do
  add('versus-nccl/' .. ranks, 'nccl', 'shared-gpu', ranks, { seconds = 20, peers = NCCL })
end

for _, name in ipairs { 'processes', 'processes-no-cma' } do
  local cma = name == 'processes'
  add(name .. '/2', 'processes', 'host', 2, { seconds = 120, peers = MPI, launcher = 'mpirun', cma = cma, cores = 2 })
  add(
    name .. '/8',
    'processes',
    'host',
    8,
    { seconds = 90, peers = MPI, launcher = 'mpirun', cma = cma, needsCores = 8 }
  )
end
add('threads/2', 'threads', 'host', 2, { seconds = 30, peers = { 'threads' } })
add('threads/8', 'threads', 'host', 8, { seconds = 30, peers = { 'threads' } })
add('threads/2-on-2-cores', 'threads', 'host', 2, { seconds = 30, peers = { 'threads' }, cores = 2 })

add('scaling/shared-gpu', 'scaling', 'shared-gpu', 2, { seconds = 15 })
add('scaling/nccl', 'scaling', 'nccl', 2, { seconds = 15 })
add('scaling/threads', 'scaling', 'host', 2, { seconds = 60 })
add('scaling/processes', 'scaling', 'host', 2, { seconds = 60, launcher = 'lua-nccl', cores = 2 })
add('memory/shared-gpu', 'memory', 'shared-gpu', 8, { seconds = 15 })
add('memory/threads', 'memory', 'host', 8, { seconds = 60 })
add('memory/processes', 'memory', 'host', 8, { seconds = 60, launcher = 'lua-nccl' })
add('start/require', 'start', 'host', 1, { seconds = 15 })
add('start/shared-gpu', 'start', 'shared-gpu', 2, { seconds = 20, peers = GPU })
add('start/nccl', 'start', 'nccl', 2, { seconds = 30, peers = NCCL })

return jobs
