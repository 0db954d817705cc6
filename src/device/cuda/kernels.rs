//! Loads and launches our kernels.

use std::ffi::c_void;

use cudarc::driver::sys;

use super::driver::{Handle, cu, cu_get};
use super::launch_lock::blocking_call_lock;
use super::ptx::Kernel;
use super::{Gpu, Stream};
use crate::error::Result;

/// `THREADS` in the kernels.
pub const THREADS: usize = 256;
/// Bytes of a buffer that one block of `transfer.cu`, `fan.cu`, `update.cu` or `pointwise.cu`
/// takes.
pub const BLOCK_BYTES: usize = THREADS * 2 * 16;

/// Needs a GPU's context to be current. The module is kept for the life of the process.
fn load(kernel: Kernel) -> Result<Handle<sys::CUfunction>> {
    // SAFETY: the PTX ends with a NUL.
    let module = unsafe { cu_get!(cuModuleLoadData(kernel.ptx().as_ptr().cast())) }?;
    // SAFETY: the module is loaded, and the name ends with a NUL.
    let function = unsafe { cu_get!(cuModuleGetFunction(module, c"run".as_ptr())) };
    if function.is_err() {
        // SAFETY: nothing else knows of the module.
        let _ = unsafe { cu!(cuModuleUnload(module)) };
    }
    function.map(Handle)
}

/// Needs the GPU's context to be current.
#[cold]
fn load_for(gpu: &Gpu, kernel: Kernel) -> Result<&Handle<sys::CUfunction>> {
    // Loading a module waits for the whole GPU.
    let _no_launches = blocking_call_lock();
    let load_once = |kernel| gpu.kernels.get(kernel).get_or_try_init(|| load(kernel));
    if let Some(twin) = kernel.twin() {
        load_once(twin)?;
    }
    load_once(kernel)
}

/// The address of a kernel argument.
pub fn argument<T>(value: &T) -> *mut c_void {
    std::ptr::from_ref(value).cast_mut().cast()
}

/// # Safety
/// `arguments` match the kernel's parameters, and the memory that they name is valid in the
/// stream's order.
pub unsafe fn launch(
    stream: Stream,
    kernel: Kernel,
    blocks: usize,
    arguments: &mut [*mut c_void],
) -> Result<()> {
    let _context = stream.gpu.enter()?;
    let function = match stream.gpu.kernels.get(kernel).get() {
        Some(function) => function,
        None => load_for(stream.gpu, kernel)?,
    };
    // SAFETY: the function is of this context, and the caller has matched the arguments to it.
    unsafe {
        cu!(cuLaunchKernel(
            function.0,
            blocks as u32,
            1,
            1,
            THREADS as u32,
            1,
            1,
            0,
            stream.raw(),
            arguments.as_mut_ptr(),
            std::ptr::null_mut()
        ))
    }
}
