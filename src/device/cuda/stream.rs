//! Streams, events, and the memory calls that a stream orders.

use cudarc::driver::sys::{self, CUresult};

use super::Gpu;
use super::driver::{Handle, check, cu, cu_get};
use crate::device::Address;
use crate::error::Result;
use crate::refuse;

/// A `CUstream`, which may or may not be alive.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct StreamHandle(usize);

impl StreamHandle {
    /// CUDA's default stream.
    pub const DEFAULT: Self = Self(0);
    /// `CU_STREAM_PER_THREAD`.
    const PER_THREAD: Self = Self(2);

    #[inline]
    pub const fn new(number: usize) -> Self {
        Self(number)
    }

    #[inline]
    pub const fn get(self) -> usize {
        self.0
    }
}

/// Which stream's kernels a GPU starts first.
#[derive(Clone, Copy)]
pub enum Priority {
    Normal = 0,
    /// The driver clamps it to its own range.
    Highest = -100,
}

/// One end of a copy.
#[derive(Clone, Copy)]
pub struct Location {
    /// `None` in host memory.
    pub gpu: Option<&'static Gpu>,
    pub address: Address,
}

/// A stream that is alive.
#[derive(Clone, Copy)]
pub struct Stream {
    pub gpu: &'static Gpu,
    handle: StreamHandle,
}

impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        self.handle == other.handle && std::ptr::eq(self.gpu, other.gpu)
    }
}

/// Whether the status of a query says that the work is done.
pub(super) fn query(function: &str, status: CUresult) -> Result<bool> {
    if status == CUresult::CUDA_ERROR_NOT_READY {
        Ok(false)
    } else {
        check(function, status).map(|()| true)
    }
}

impl Stream {
    /// A stream that does not synchronise with the default one.
    pub fn create(gpu: &'static Gpu, priority: Priority) -> Result<Self> {
        let _context = gpu.enter()?;
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the call takes flags and a priority, and only writes its result.
        let raw = unsafe { cu_get!(cuStreamCreateWithPriority(flags, priority as i32)) }?;
        Ok(Self {
            gpu,
            handle: StreamHandle(raw as usize),
        })
    }

    /// # Safety
    /// `handle` is a stream that outlives every use of the result.
    #[inline]
    pub unsafe fn from_handle(gpu: &'static Gpu, handle: StreamHandle) -> Self {
        Self { gpu, handle }
    }

    /// Refuses a stream of another GPU or context.
    pub fn check_context(self) -> Result<()> {
        if self.handle == StreamHandle::PER_THREAD {
            refuse!(
                "the per-thread default stream cannot be used, \
                 since calls are launched from several threads"
            );
        }
        let _context = self.gpu.enter()?;
        let mut context = std::ptr::null_mut();
        // SAFETY: a `Stream` is alive, and its context is current.
        unsafe { cu!(cuStreamGetCtx(self.raw(), &mut context)) }?;
        if context != self.gpu.context()? {
            refuse!(
                "the stream does not belong to the primary context of GPU {}",
                self.gpu.ordinal + 1
            );
        }
        Ok(())
    }

    /// Releases a stream from [`Stream::create`] once its work is done.
    ///
    /// # Safety
    /// No copy of it is used afterwards.
    pub unsafe fn destroy(self) {
        let Ok(_context) = self.gpu.enter() else {
            return;
        };
        // SAFETY: the stream is alive, and the caller uses no copy of it afterwards.
        let _ = unsafe { cu!(cuStreamDestroy_v2(self.raw())) };
    }

    pub fn handle(self) -> StreamHandle {
        self.handle
    }

    /// For a call to the driver or NCCL, after which the stream may have work.
    #[inline]
    pub(crate) fn raw(self) -> sys::CUstream {
        self.gpu.idle_stream.forget(self.handle);
        self.handle.get() as sys::CUstream
    }

    pub fn synchronize(self) -> Result<()> {
        self.check_can_wait()?;
        let _context = self.gpu.enter()?;
        // SAFETY: a `Stream` is alive, and its context is current.
        unsafe { cu!(cuStreamSynchronize(self.raw())) }?;
        self.mark_idle();
        Ok(())
    }

    pub fn is_idle(self) -> Result<bool> {
        let _context = self.gpu.enter()?;
        // SAFETY: a `Stream` is alive, and its context is current.
        query("cuStreamQuery", unsafe { sys::cuStreamQuery(self.raw()) })
    }

    /// Marks the work queued so far.
    pub fn record(self) -> Result<Event> {
        let _context = self.gpu.enter()?;
        let spare = self.gpu.spare_events.lock().pop();
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let raw = match spare {
            Some(raw) => raw,
            // SAFETY: the call takes flags, and only writes its result.
            None => Handle(unsafe { cu_get!(cuEventCreate(flags)) }?),
        };
        let event = Event { gpu: self.gpu, raw };
        // SAFETY: the event and the stream are alive, and of this context.
        unsafe { cu!(cuEventRecord(raw.0, self.raw())) }?;
        Ok(event)
    }

    /// Makes later work on this stream wait for `event`.
    pub fn wait(self, event: &Event) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the event and the stream are alive.
        unsafe { cu!(cuStreamWaitEvent(self.raw(), event.raw.0, 0)) }
    }

    /// Makes later work on this stream wait for what `other` has queued so far.
    #[inline]
    pub fn follow(self, other: Stream) -> Result<()> {
        if self == other {
            Ok(())
        } else {
            self.wait(&other.record()?)
        }
    }

    /// Copies between any two of this GPU, another GPU and the host.
    ///
    /// # Safety
    /// Both ranges stay valid until the stream has passed the copy, and do not overlap.
    pub unsafe fn copy(self, target: Location, source: Location, bytes: usize) -> Result<()> {
        let _context = self.gpu.enter()?;
        let to = target.address.as_device_ptr();
        let from = source.address.as_device_ptr();
        let raw = self.raw();
        // SAFETY: the ranges are apart and outlast the copy, and each arm's call suits where they
        // are.
        unsafe {
            match (target.gpu, source.gpu) {
                (None, _) => cu!(cuMemcpyDtoHAsync_v2(
                    target.address.as_mut_ptr(),
                    from,
                    bytes,
                    raw
                )),
                (_, None) => cu!(cuMemcpyHtoDAsync_v2(
                    to,
                    source.address.as_ptr(),
                    bytes,
                    raw
                )),
                (Some(to_gpu), Some(from_gpu)) if std::ptr::eq(to_gpu, from_gpu) => {
                    cu!(cuMemcpyDtoDAsync_v2(to, from, bytes, raw))
                }
                (Some(to_gpu), Some(from_gpu)) => cu!(cuMemcpyPeerAsync(
                    to,
                    to_gpu.context()?,
                    from,
                    from_gpu.context()?,
                    bytes,
                    raw
                )),
            }
        }
    }

    /// Stores `value`, which is above the last, once the work queued so far is done.
    ///
    /// # Safety
    /// `address` is 8 aligned bytes of [`Pinned`](super::Pinned) memory that stay valid until then.
    pub unsafe fn write_when_done(self, address: Address, value: u64) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: both halves are inside the 8 pinned bytes, which outlast the writes.
        let write = |offset, half| unsafe {
            cu!(cuStreamWriteValue32_v2(
                self.raw(),
                address.as_device_ptr() + offset,
                half,
                0
            ))
        };
        // Not every GPU writes 64 bits. With the low half first, a reader never sees more than is
        // true.
        write(0, value as u32)?;
        let high_half = (value >> 32) as u32;
        if high_half != 0 {
            write(4, high_half)?;
        }
        Ok(())
    }
}

/// A point in a stream. Dropping it early is harmless: a wait already queued still holds.
pub struct Event {
    gpu: &'static Gpu,
    raw: Handle<sys::CUevent>,
}

impl Event {
    pub fn is_done(&self) -> Result<bool> {
        let _context = self.gpu.enter()?;
        // SAFETY: the event is valid until dropped.
        query("cuEventQuery", unsafe { sys::cuEventQuery(self.raw.0) })
    }

    pub fn synchronize(&self) -> Result<()> {
        let _context = self.gpu.enter()?;
        // SAFETY: the event is valid until dropped.
        unsafe { cu!(cuEventSynchronize(self.raw.0)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.gpu.spare_events.lock().push(self.raw);
    }
}
