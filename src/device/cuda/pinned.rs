//! Host memory that GPUs write directly.

use cudarc::driver::sys;

use super::Gpu;
use super::driver::{cu, cu_get};
use crate::error::Result;

/// Zeroed and page-aligned, at the same address for the host and every GPU. Dropping it may wait for the GPU.
pub struct Pinned {
    gpu: &'static Gpu,
    address: usize,
}

impl Pinned {
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let _context = gpu.enter()?;
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        // SAFETY: the driver gives `bytes` bytes, which are then cleared.
        unsafe {
            let start = cu_get!(cuMemHostAlloc(bytes, flags))?;
            start.cast::<u8>().write_bytes(0, bytes);
            Ok(Self { gpu, address: start as usize })
        }
    }

    pub fn address(&self) -> usize {
        self.address
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it.
        let _ = self.gpu.enter().and_then(|_context| unsafe { cu!(cuMemFreeHost(self.address as *mut _)) });
    }
}
