//! Finds the driver, and turns its statuses into errors.

use std::ffi::CStr;

use cudarc::driver::sys::{self, CUresult};

use crate::error;
use crate::error::{Error, ErrorKind, Result};

const LIBRARY: &str = "libcuda.so.1";
const OLDEST: i32 = 12_000;

/// Calls a driver function and checks its status. The caller's `unsafe` block vouches for the arguments.
macro_rules! cu {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::driver::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(super) use cu;

/// Calls a driver function whose first argument receives its result.
macro_rules! cu_get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut out = std::mem::zeroed();
        $crate::device::cuda::driver::cu!($function(&mut out, $($argument),*)).map(|()| out)
    }};
}
pub(super) use cu_get;

#[inline]
pub(super) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(describe(function, status)) }
}

#[cold]
fn describe(function: &str, status: CUresult) -> Error {
    let text = |get: unsafe fn(CUresult, *mut *const std::ffi::c_char) -> CUresult| {
        let mut text = std::ptr::null();
        // SAFETY: the driver stores a static C string, or null for a status that it does not know.
        unsafe {
            get(status, &mut text);
            if text.is_null() { "unknown".into() } else { CStr::from_ptr(text).to_string_lossy() }
        }
    };
    let kind = if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Cuda };
    let (name, explanation) = (text(sys::cuGetErrorName), text(sys::cuGetErrorString));
    Error::new(kind, format!("{function} failed with {name} ({}): {explanation}", status as u32))
}

pub enum Probe {
    /// There is no driver or no visible GPU, for this reason.
    Absent(String),
    Present {
        gpus: usize,
        version: i32,
    },
}

/// Looks for a driver. One that is there and fails is an error.
pub fn probe() -> Result<Probe> {
    // SAFETY: this is NVIDIA's library, by the name that its drivers install.
    match unsafe { libloading::Library::new(LIBRARY) } {
        // cudarc opens it again, and panics if it cannot.
        Ok(library) => std::mem::forget(library),
        Err(cause) => {
            let cause = nccl_sys::LoadError::from(cause).to_string();
            if cause.starts_with(LIBRARY) && cause.contains("No such file") {
                return Ok(Probe::Absent(format!("there is no NVIDIA driver ({cause})")));
            }
            return Err(error!(Unavailable, "the NVIDIA driver does not load: {cause}"));
        }
    }
    // SAFETY: these take plain values, and every driver has them.
    unsafe {
        let version = match cu_get!(cuDriverGetVersion()).and_then(|version| cu!(cuInit(0)).map(|()| version)) {
            Ok(version) => version,
            Err(cause) if cause.message().contains("CUDA_ERROR_NO_DEVICE") => 0,
            Err(cause) => {
                // cudarc opens libcuda.so first, and the toolkit's stub of that name cannot even name its status.
                let advice = match cause.message().contains("(34)") {
                    true => "libcuda.so is the CUDA toolkit's stub: take its folder out of LD_LIBRARY_PATH",
                    false => "mend the NVIDIA driver, or set LUA_NCCL_BACKEND=cpu to run without it",
                };
                return Err(Error::new(cause.kind(), format!("{}; {advice}", cause.message())));
            }
        };
        match if version == 0 { 0 } else { cu_get!(cuDeviceGetCount())? } {
            0 => Ok(Probe::Absent("the NVIDIA driver shows no GPU".into())),
            _ if version < OLDEST => Err(error!(
                Unavailable,
                "the NVIDIA driver supports CUDA {}.{}, but 12.0 (driver 525) or later is needed",
                version / 1000,
                version % 1000 / 10
            )),
            gpus => Ok(Probe::Present { gpus: gpus as usize, version }),
        }
    }
}
