-- Matrix products on nccl's tensors, by BLAS on the CPU and cuBLAS on a GPU. Any kernel of your own is called in
-- the same way: on `t:data()`, and on a GPU in the stream `nccl.getStream(device)`.
local ffi = require 'ffi'
local nccl = require 'nccl'

ffi.cdef [[
void cblas_sgemm(int order, int transA, int transB, int m, int n, int k, float alpha,
                 const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc);

int cuPointerGetAttribute(void *value, int attribute, uintptr_t pointer);
int cuDevicePrimaryCtxRetain(void **context, int gpu);
int cuCtxSetCurrent(void *context);

int cublasCreate_v2(void **handle);
int cublasSetStream_v2(void *handle, void *stream);
int cublasSgemm_v2(void *handle, int transA, int transB, int m, int n, int k, const float *alpha,
                   const float *a, int lda, const float *b, int ldb, const float *beta, float *c, int ldc);
]]

local CBLAS_ROW_MAJOR, CBLAS_TRANSPOSE = 101, { N = 111, T = 112 }
local CUBLAS_TRANSPOSE = { N = 0, T = 1 }
local CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9

local function loadFirst(names, advice)
  local failures = {}
  for i, name in ipairs(names) do
    local found, library = pcall(ffi.load, name)
    if found then
      return library
    end
    failures[i] = library
  end
  error(('%s\n%s'):format(table.concat(failures, '\n'), advice), 0)
end

local function onCpu()
  local blas = loadFirst({ 'libopenblas.so.0', 'libblas.so.3', 'libcblas.so.3' }, 'Install OpenBLAS.')
  return function(transA, transB, m, n, k, a, b, beta, c)
    transA, transB = CBLAS_TRANSPOSE[transA], CBLAS_TRANSPOSE[transB]
    -- data() returns once nccl's queued work on those bytes is over.
    blas.cblas_sgemm(
      CBLAS_ROW_MAJOR,
      transA,
      transB,
      m,
      n,
      k,
      1,
      a:data(),
      a:size(2),
      b:data(),
      b:size(2),
      beta,
      c:data(),
      n
    )
  end
end

local function onGpu()
  local cuda = ffi.load('libcuda.so.1')
  local cublas = loadFirst(
    { 'libcublas.so.13', 'libcublas.so.12', 'libcublas.so' },
    'Put the folder that holds cuBLAS in LD_LIBRARY_PATH, or set LUA_NCCL_BACKEND=cpu.'
  )
  local function call(library, name, ...)
    local status = library[name](...)
    if status ~= 0 then
      error(('%s failed with status %d'):format(name, status), 2)
    end
  end

  -- nccl leaves the thread's CUDA context alone, so choosing the GPU for cuBLAS is up to us.
  local sessions = {}
  local function handleFor(tensor)
    local device = tensor:getDevice()
    local session = sessions[device]
    if session then
      call(cuda, 'cuCtxSetCurrent', session.context[0])
    else
      session = { context = ffi.new('void *[1]'), handle = ffi.new('void *[1]') }
      local gpu, address = ffi.new('int[1]'), ffi.cast('uintptr_t', tensor:data())
      call(cuda, 'cuPointerGetAttribute', gpu, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
      call(cuda, 'cuDevicePrimaryCtxRetain', session.context, gpu[0])
      call(cuda, 'cuCtxSetCurrent', session.context[0])
      call(cublas, 'cublasCreate_v2', session.handle)
      call(cublas, 'cublasSetStream_v2', session.handle[0], nccl.getStream(device))
      sessions[device] = session
    end
    return session.handle[0]
  end

  local scalars = ffi.new('float[2]', 1, 0)
  return function(transA, transB, m, n, k, a, b, beta, c)
    transA, transB, scalars[1] = CUBLAS_TRANSPOSE[transA], CUBLAS_TRANSPOSE[transB], beta
    -- data() makes the device's stream wait for overlapped work on those bytes. cuBLAS is column-major, so it is
    -- asked for the transposed product.
    local left, right, result = b:data(), a:data(), c:data()
    call(
      cublas,
      'cublasSgemm_v2',
      handleFor(c),
      transB,
      transA,
      n,
      m,
      k,
      scalars,
      left,
      b:size(2),
      right,
      a:size(2),
      scalars + 1,
      result,
      n
    )
  end
end

local sgemm
local blas = {}

--- `c = a * b + beta * c` for float32 matrices on one device. `transA` and `transB` are 'T' to transpose, or 'N'.
function blas.gemm(c, beta, a, transA, b, transB)
  sgemm = sgemm or (nccl.backend() == 'cuda' and onGpu or onCpu)()
  sgemm(transA, transB, c:size(1), c:size(2), a:size(transA == 'T' and 1 or 2), a, b, beta, c)
end

return blas
