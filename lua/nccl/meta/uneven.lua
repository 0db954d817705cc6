---@meta _

---@class nccl
local nccl = {}

---@class nccl.Communicator
local comm = {}

-- ## Uneven counts
--
-- In these calls each rank has its own number of rows of the first dimension, which may be 0. Ranks agree on the type and
-- the other dimensions, even where they have no rows. In place, the smaller tensor is the rank's own rows of the larger.
--
-- ```lua
-- local nccl = require 'nccl'
-- local comm = nccl.init()
-- local mine = nccl.zeros({ comm:rank(), 3 }):fill(comm:rank())
-- local all, incoming = comm:allGatherV(mine) -- on three ranks, 6 rows and { 1, 2, 3 }
-- assert(all[#all][1] == comm:size() and incoming[1] == 1)
-- ```
--
-- `incoming[i]` is the rows that came from rank i. Without that option, processes first exchange it. That waits for them,
-- so it is refused in a group, in a plan and beside PyTorch's ranks. All give it, or none. A rank whose `output` then turns
-- out to have the wrong size fails the communicator, since the others have gone on.

---@class (exact) nccl.UnevenOptions
---@field output? nccl.Buffers Where to write. By default it is allocated, and an empty one is resized.
---@field incoming? integer[]|integer[][] For the calls that return it, which then return this table.
---@field async? boolean As for the other collectives.
---@field overlap? boolean As for the other collectives.
---@field root? integer Of `gatherV` and `scatterV`; 1 by default.
---@field op? nccl.Op Of `reduceScatterV`; `'sum'` by default.

--- Joins the ranks' rows on every rank.
---@param input nccl.Buffers
---@param options? nccl.UnevenOptions
---@return nccl.Tensor|nccl.Tensor[] output
---@return integer[] incoming
---@return nccl.Work work if async
function comm:allGatherV(input, options) end

--- Joins them on the root. A process that is not the root gets nil, and `incoming`.
---@param input nccl.Buffers
---@param options? nccl.UnevenOptions
---@return nccl.Tensor? output
---@return integer[] incoming
---@return nccl.Work work if async
function comm:gatherV(input, options) end

--- Sends the next `counts[i]` rows to rank i, and joins what comes.
---
--- On lists, `counts` and `incoming` have a list for each rank. It has no in-place form.
---@param input nccl.Buffers
---@param counts integer[]|integer[][]
---@param options? nccl.UnevenOptions
---@return nccl.Tensor|nccl.Tensor[] output
---@return integer[]|integer[][] incoming
---@return nccl.Work work if async
function comm:allToAllV(input, counts, options) end

--- Gives rank i the next `counts[i]` of the root's rows. All ranks give the same counts.
---
--- Away from the root, `input` gives only the type and the shape of a row. It may be nil if `output` gives those.
---@param input nccl.Buffer|nil
---@param counts integer[]
---@param options? nccl.UnevenOptions
---@return nccl.Tensor|nccl.Tensor[] output
---@return nccl.Work work if async
function comm:scatterV(input, counts, options) end

--- Combines the inputs, and gives rank i the next `counts[i]` rows. All ranks give the same counts.
---@param input nccl.Buffers
---@param counts integer[]
---@param options? nccl.UnevenOptions
---@return nccl.Tensor|nccl.Tensor[] output
---@return nccl.Work work if async
function comm:reduceScatterV(input, counts, options) end

--- As `comm:allGatherV`, on a list.
---@param inputs nccl.Buffer[]
---@param options? nccl.UnevenOptions
---@return nccl.Tensor[] outputs
---@return integer[] incoming
---@return nccl.Work work if async
function nccl.allGatherV(inputs, options) end

--- As `comm:gatherV`, on a list.
---@param inputs nccl.Buffer[]
---@param options? nccl.UnevenOptions
---@return nccl.Tensor output
---@return integer[] incoming
---@return nccl.Work work if async
function nccl.gatherV(inputs, options) end

--- As `comm:allToAllV`, on a list.
---@param inputs nccl.Buffer[]
---@param counts integer[][]
---@param options? nccl.UnevenOptions
---@return nccl.Tensor[] outputs
---@return integer[][] incoming
---@return nccl.Work work if async
function nccl.allToAllV(inputs, counts, options) end

--- As `comm:scatterV`. It needs the list `output`, which says where the ranks are.
---@param input nccl.Buffer
---@param counts integer[]
---@param options nccl.UnevenOptions
---@return nccl.Tensor[] outputs
---@return nccl.Work work if async
function nccl.scatterV(input, counts, options) end

--- As `comm:reduceScatterV`, on a list.
---@param inputs nccl.Buffer[]
---@param counts integer[]
---@param options? nccl.UnevenOptions
---@return nccl.Tensor[] outputs
---@return nccl.Work work if async
function nccl.reduceScatterV(inputs, counts, options) end
