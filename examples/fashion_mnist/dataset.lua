-- Reads Fashion-MNIST's IDX files, gzipped or not, into host tensors.
local ffi = require 'ffi'
local nccl = require 'nccl'

ffi.cdef [[
void *gzopen(const char *path, const char *mode);
int gzread(void *file, void *buffer, unsigned length);
int gzclose(void *file);
]]
local zlib = ffi.load('libz.so.1')

local dataset = { SIDE = 28, CLASSES = 10 }

local UNSIGNED_BYTES = 0x800
local MAX_ITEMS = 1000000

local function need(holds, message, ...)
  if not holds then
    error(message:format(...), 0)
  end
end

--- An IDX file of items of `itemShape`, as a uint8 tensor with a row for each.
local function readIdx(path, itemShape)
  local file = zlib.gzopen(path .. '.gz', 'rb')
  file = file ~= nil and file or zlib.gzopen(path, 'rb')
  need(file ~= nil, 'cannot open %s[.gz]: install dataset-fashion-mnist, or name its folder with --data', path)
  local function read(buffer, length)
    need(zlib.gzread(file, buffer, length) == length, '%s is cut off or damaged', path)
  end
  local function readNumber()
    local bytes = ffi.new('uint8_t[4]')
    read(bytes, 4)
    return ((bytes[0] * 256 + bytes[1]) * 256 + bytes[2]) * 256 + bytes[3]
  end

  need(readNumber() == UNSIGNED_BYTES + 1 + #itemShape, '%s is not the IDX file that its name says', path)
  local count, itemBytes = readNumber(), 1
  need(count >= 1 and count <= MAX_ITEMS, '%s claims %d items: expected 1 to %d', path, count, MAX_ITEMS)
  for _, expected in ipairs(itemShape) do
    local size = readNumber()
    need(size == expected, '%s has images with a side of %d: expected %d', path, size, expected)
    itemBytes = itemBytes * size
  end
  local items = nccl.empty({ count, itemBytes }, { dtype = 'uint8', device = 'cpu' })
  read(items:data(), items:nElement())
  zlib.gzclose(file)
  return items
end

--- The `count`, `images` and `labels` (0 to 9) of the part named 'train' or 't10k'.
function dataset.load(folder, part)
  local stem = folder .. '/' .. part
  local images = readIdx(stem .. '-images-idx3-ubyte', { dataset.SIDE, dataset.SIDE })
  local labels = readIdx(stem .. '-labels-idx1-ubyte', {})
  need(#images == #labels, '%s has %d images but %d labels', stem, #images, #labels)
  need(labels:max() < dataset.CLASSES, '%s has the label %d: expected 0 to 9', stem, labels:max())
  return { count = #images, images = images, labels = labels }
end

return dataset
