//! The `ncclComm_t`s of one process for one communicator, from their making to their end.
//!
//! <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api/comms.html>

mod registration;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use nccl_sys::{Comm, Status, UniqueId};

use super::bindings::Binding;
use super::library::GroupState;
use super::passes::Pass;
use super::{Library, NcclConfig, average};
use crate::collective::Call;
use crate::device::Op;
use crate::device::cuda::Gpu;
use crate::error::Result;
use crate::transport::GpuLaunch;
use crate::wait::{self, Awaited};
pub use registration::{NcclRegistration, RegistrationKind};

#[derive(Clone, Copy)]
struct Handle(Comm);

// SAFETY: NCCL ties a communicator to no thread. Each method below says which threads may be using
// it.
unsafe impl Send for Handle {}
// SAFETY: a shared handle is only copied.
unsafe impl Sync for Handle {}

/// Dropping it aborts the communicators, unless they have ended.
pub struct RawComms {
    pub library: &'static Library,
    /// One for each rank held here.
    handles: Vec<Handle>,
    /// The first rank's. On a thread with no context, NCCL would make one on GPU 0.
    gpu: &'static Gpu,
    holds_all_ranks: bool,
    /// `NCCL_COMM_BLOCKING=0` makes them so, whatever we ask for.
    is_non_blocking: bool,
    /// Whether all ranks have made a window, and so take their registered tensors for windows.
    has_windows: AtomicBool,
    has_ended: AtomicBool,
}

impl RawComms {
    /// Blocks until every rank has come, without a deadline.
    pub fn init(
        library: &'static Library,
        id: UniqueId,
        gpus: &[&'static Gpu],
        first_rank: usize,
        size: usize,
        config: &NcclConfig,
    ) -> Result<Self> {
        let mut config = config.to_raw(library.api.version)?;
        let mut handles = vec![Handle(std::ptr::null_mut()); gpus.len()];
        let _context = gpus[0].push_context()?;
        let outcome = library.group(|| {
            for (index, Handle(handle)) in handles.iter_mut().enumerate() {
                let _context = gpus[index].enter()?;
                let (rank, size) = ((first_rank + index) as i32, size as i32);
                if let Some(config) = &mut config {
                    let init = library.api.comm_init_rank_config;
                    // SAFETY: `handle`, the record and its name stay in place until the group ends.
                    let status = unsafe { init(handle, size, id, rank, config) };
                    library.check("ncclCommInitRankConfig", status)?;
                } else {
                    // SAFETY: `handle` stays in place until the group ends.
                    let status = unsafe { (library.api.comm_init_rank)(handle, size, id, rank) };
                    library.check("ncclCommInitRank", status)?;
                }
            }
            Ok(())
        });
        // A group that fails leaves its communicators to us, and dropping `comms` aborts them.
        handles.retain(|handle| !handle.0.is_null());
        let comms = Self {
            library,
            holds_all_ranks: handles.len() == size,
            handles,
            gpu: gpus[0],
            is_non_blocking: matches!(outcome, Ok(GroupState::InProgress)),
            has_windows: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
        };
        if comms.holds_all_ranks {
            library.list_communicators.fetch_add(1, Relaxed);
        }
        if outcome? == GroupState::InProgress {
            // SAFETY: they have just been made, and no other thread has them.
            unsafe { comms.await_group("ncclCommInitRank") }?;
        }
        Ok(comms)
    }

    #[inline]
    pub fn held_ranks(&self) -> usize {
        self.handles.len()
    }

    pub fn is_non_blocking(&self) -> bool {
        self.is_non_blocking
    }

    pub fn record_window(&self) {
        self.has_windows.store(true, Relaxed);
    }

    pub fn handles(&self) -> Vec<usize> {
        self.handles
            .iter()
            .map(|handle| handle.0 as usize)
            .collect()
    }

    /// Adds to the open NCCL group what `pass` has of the launch's calls.
    ///
    /// # Safety
    /// The communicators have not ended.
    #[inline]
    pub unsafe fn enqueue(&self, launch: &GpuLaunch, pass: Pass) -> Result<()> {
        // Some collectives are sends and receives to NCCL, which pairs those by their order alone.
        // Ranks may place their own among the collectives differently, so those go last.
        let calls = launch.calls().iter();
        let is_point_to_point = |call: &&Call| call.kind().is_point_to_point();
        let collectives = calls.clone().filter(|call| !is_point_to_point(call));
        let averages_on_window = self.has_windows.load(Relaxed) && average::suits(launch.calls());
        for call in collectives.chain(calls.filter(is_point_to_point)) {
            if call.signature().count == 0 {
                continue;
            }
            let scales_first = averages_on_window && !is_point_to_point(&call);
            let op = if scales_first {
                Op::Sum
            } else {
                call.signature().op
            };
            for (index, handle) in self.handles.iter().enumerate() {
                let stream = launch.streams()[index];
                if scales_first && pass.has_collectives() {
                    // SAFETY: a `GpuLaunch` gives each rank's stream the use of its buffers.
                    unsafe { average::scale(call, index, stream) }?;
                }
                let stream = stream.raw().cast();
                // SAFETY: the handle is this rank's and has not ended, and a `GpuLaunch` gives its
                // streams the use of its calls' buffers.
                unsafe { Binding::new(self.library, call, op, index, handle.0, stream) }
                    .enqueue(pass)?;
            }
        }
        Ok(())
    }

    /// Errs with a failure of `what` on NCCL's own threads.
    ///
    /// # Safety
    /// The communicator has not ended.
    unsafe fn state(&self, handle: Handle, what: &str) -> Result<Status> {
        let mut state = Status::SUCCESS;
        // SAFETY: a handle is valid until it ends, and NCCL writes only `state`.
        let status = unsafe { (self.library.api.comm_get_async_error)(handle.0, &mut state) };
        self.library.check("ncclCommGetAsyncError", status)?;
        self.library.check(what, state)?;
        Ok(state)
    }

    /// Waits until a group that was left in progress has been launched, as a blocking communicator
    /// would.
    ///
    /// # Safety
    /// The communicators have not ended, and no other thread is using them.
    pub unsafe fn await_group(&self, what: &str) -> Result<()> {
        for &handle in &self.handles {
            wait::until(Awaited::OwnWork, |_| {
                // SAFETY: the handle is one of these communicators', which have not ended.
                let state = unsafe { self.state(handle, what) }?;
                Ok((state != Status::IN_PROGRESS).then_some(()))
            })?;
        }
        Ok(())
    }

    /// Errs with a failure that NCCL's own threads have met. A blocking communicator allows this
    /// beside any other call.
    ///
    /// # Safety
    /// The communicators have not ended.
    pub unsafe fn check_async_error(&self) -> Result<()> {
        for &handle in &self.handles {
            // SAFETY: the handle is one of these communicators', which have not ended.
            unsafe { self.state(handle, "a queued NCCL call") }?;
        }
        Ok(())
    }

    /// Makes the kernels give up, which unlike an abort is allowed while another thread is inside a
    /// call. False if this NCCL cannot.
    ///
    /// # Safety
    /// The communicators have not ended.
    pub unsafe fn revoke(&self) -> bool {
        const DEFAULT_FLAGS: i32 = 0;
        let Some(revoke) = self.library.api.comm_revoke else {
            return false;
        };
        let _context = self.gpu.push_context();
        self.handles.iter().all(|handle| {
            // SAFETY: a handle is valid until it ends, and NCCL allows this beside any other call.
            let status = unsafe { revoke(handle.0, DEFAULT_FLAGS) };
            self.library.check("ncclCommRevoke", status).is_ok()
        })
    }

    /// Releases the communicators once their kernels have finished.
    ///
    /// # Safety
    /// No other thread is using them.
    pub unsafe fn destroy(&self) {
        // SAFETY: no other thread is inside NCCL with a handle that `ncclCommDestroy` frees.
        unsafe { self.end(self.library.api.comm_destroy) }
    }

    /// Makes their kernels give up, and releases the communicators.
    ///
    /// # Safety
    /// No other thread is using them.
    pub unsafe fn abort(&self) {
        // SAFETY: no other thread is inside NCCL with a handle that `ncclCommAbort` frees.
        unsafe { self.end(self.library.api.comm_abort) }
    }

    /// # Safety
    /// No other thread is using the communicators.
    unsafe fn end(&self, function: unsafe extern "C" fn(Comm) -> Status) {
        if self.has_ended.swap(true, AcqRel) {
            return;
        }
        if self.holds_all_ranks {
            self.library.list_communicators.fetch_sub(1, Relaxed);
        }
        let _context = self.gpu.push_context();
        for handle in &self.handles {
            // SAFETY: `has_ended` lets each handle get here once, and no other thread is using it.
            // Nothing can be done about a failure.
            unsafe { function(handle.0) };
        }
    }
}

impl Drop for RawComms {
    fn drop(&mut self) {
        // SAFETY: `&mut self` shows that no other thread has them.
        unsafe { self.abort() };
    }
}
