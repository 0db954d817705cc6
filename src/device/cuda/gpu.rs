//! One physical GPU: its primary context, its properties, and the driver's objects kept for it.

use std::ffi::CStr;
use std::marker::PhantomData;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use once_cell::sync::OnceCell;
use parking_lot::Mutex;

use super::driver::{Handle, cu, cu_get};
use super::idle::IdleStream;
use super::program_capture::RelaxedMode;
use super::ptx::LoadedKernels;
use crate::device::Address;
use crate::error::Result;

/// Nothing is made on a GPU until it is used, so that each process of a job touches only its own.
pub struct Gpu {
    pub ordinal: usize,
    device: sys::CUdevice,
    context: OnceCell<Handle<sys::CUcontext>>,
    pub(super) kernels: LoadedKernels,
    pub(super) idle_stream: IdleStream,
    /// Events that were dropped, for reuse.
    pub(super) spare_events: Mutex<Vec<Handle<sys::CUevent>>>,
    /// The same, of those that keep their time.
    pub(super) spare_timestamps: Mutex<Vec<Handle<sys::CUevent>>>,
    /// Pinned pages that were dropped, for reuse.
    pub(super) spare_pinned: Mutex<Vec<Address>>,
}

/// Keeps a GPU's context current, and this thread's calls from breaking a capture of the program's.
pub struct ContextGuard {
    pushed: bool,
    relaxed_mode: Option<RelaxedMode>,
    _one_thread: PhantomData<*const ()>,
}

impl Drop for ContextGuard {
    fn drop(&mut self) {
        self.relaxed_mode = None;
        if self.pushed {
            // SAFETY: this pops what `push_context` pushed on this thread.
            let _ = unsafe { cu_get!(cuCtxPopCurrent_v2()) };
        }
    }
}

impl Gpu {
    pub fn new(ordinal: usize) -> Result<Self> {
        Ok(Self {
            ordinal,
            // SAFETY: the driver checks the ordinal.
            device: unsafe { cu_get!(cuDeviceGet(ordinal as i32)) }?,
            context: OnceCell::new(),
            kernels: LoadedKernels::default(),
            idle_stream: IdleStream::new(),
            spare_events: Mutex::default(),
            spare_timestamps: Mutex::default(),
            spare_pinned: Mutex::default(),
        })
    }

    pub(super) fn context(&self) -> Result<sys::CUcontext> {
        let context = self.context.get_or_try_init(|| {
            // SAFETY: the device is valid. The context is kept for the life of the process.
            unsafe { cu_get!(cuDevicePrimaryCtxRetain(self.device)) }.map(Handle)
        })?;
        Ok(context.0)
    }

    /// Whether anything has been done on this GPU.
    pub fn is_used(&self) -> bool {
        self.context.get().is_some()
    }

    /// Makes this GPU's context current until the guard is dropped.
    pub fn enter(&self) -> Result<ContextGuard> {
        // SAFETY: the call only writes its result.
        let current = unsafe { cu_get!(cuCtxGetCurrent()) }?;
        if current == self.context()? {
            return Ok(ContextGuard {
                pushed: false,
                relaxed_mode: RelaxedMode::enter(),
                _one_thread: PhantomData,
            });
        }
        self.push_context()
    }

    /// Like [`Gpu::enter`], around calls that may replace the current context, as NCCL's do.
    pub fn push_context(&self) -> Result<ContextGuard> {
        // SAFETY: the context is retained, and the guard pops it.
        unsafe { cu!(cuCtxPushCurrent_v2(self.context()?)) }?;
        Ok(ContextGuard {
            pushed: true,
            relaxed_mode: RelaxedMode::enter(),
            _one_thread: PhantomData,
        })
    }

    pub(super) fn attribute(&self, attribute: Attribute) -> Result<i32> {
        // SAFETY: the call only writes its result.
        unsafe { cu_get!(cuDeviceGetAttribute(attribute, self.device)) }
    }

    pub fn name(&self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: it writes at most that many bytes, and the last stays zero.
        unsafe { cu!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.device)) }?;
        Ok(CStr::from_bytes_until_nul(&name)
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned())
    }

    pub fn capability(&self) -> Result<(i32, i32)> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok((major, minor))
    }

    pub(super) fn multiprocessors(&self) -> Result<usize> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize)
    }

    pub(super) fn cache_bytes(&self) -> Result<usize> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize)
    }

    pub fn total_memory(&self) -> Result<usize> {
        // SAFETY: the call only writes its result.
        unsafe { cu_get!(cuDeviceTotalMem_v2(self.device)) }
    }

    pub fn can_access(&self, peer: &Gpu) -> Result<bool> {
        if self.ordinal == peer.ordinal {
            return Ok(true);
        }
        // SAFETY: both devices are valid, and the call only writes its result.
        let can_access = unsafe { cu_get!(cuDeviceCanAccessPeer(self.device, peer.device)) }?;
        Ok(can_access != 0)
    }
}
