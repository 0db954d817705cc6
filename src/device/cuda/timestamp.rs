//! When a stream passed a point, on the host's clock.
//!
//! The driver gives only the time between two events, as a float of milliseconds. So a
//! [`DeviceClock`] keeps an *anchor*: an event on an idle stream, which the host watched happen. It
//! takes new ones as it goes, since the two clocks drift and a float is coarse far from zero.

use cudarc::driver::sys;

use super::driver::{Handle, cu, cu_get};
use super::stream::query;
use super::{Gpu, Priority, Stream, blocking_call_lock};
use crate::clock;
use crate::error::Result;

/// The nanoseconds between two attempts at an anchor, and the most that one may take.
const ANCHOR_INTERVAL: u64 = 100_000_000;
const ANCHOR_PATIENCE: u64 = 20_000_000;
/// An anchor is taken to lose a nanosecond of accuracy in this many.
const DRIFT_PERIOD: u64 = 20_000;

/// An event that keeps its time.
pub struct Timestamp {
    gpu: &'static Gpu,
    raw: Handle<sys::CUevent>,
}

impl Stream {
    /// Marks the work queued so far.
    pub fn timestamp(self) -> Result<Timestamp> {
        let _context = self.gpu.enter()?;
        let spare = self.gpu.spare_timestamps.lock().pop();
        let flags = sys::CUevent_flags::CU_EVENT_DEFAULT as u32;
        let raw = match spare {
            Some(raw) => raw,
            // SAFETY: the call takes flags, and only writes its result.
            None => Handle(unsafe { cu_get!(cuEventCreate(flags)) }?),
        };
        let timestamp = Timestamp { gpu: self.gpu, raw };
        // SAFETY: the event and the stream are alive, and of this context.
        unsafe { cu!(cuEventRecord(raw.0, self.raw())) }?;
        Ok(timestamp)
    }
}

impl Timestamp {
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    pub fn is_done(&self) -> Result<bool> {
        let _context = self.gpu.enter()?;
        // SAFETY: the event is valid until dropped.
        query("cuEventQuery", unsafe { sys::cuEventQuery(self.raw.0) })
    }

    /// In nanoseconds, and below 0 if `other` is the later. Both are done, and of one GPU.
    pub fn since(&self, other: &Self) -> Result<i64> {
        let _context = self.gpu.enter()?;
        // SAFETY: both events are valid until dropped, and the call only writes its result.
        let milliseconds: f32 = unsafe { cu_get!(cuEventElapsedTime(other.raw.0, self.raw.0)) }?;
        Ok((f64::from(milliseconds) * 1e6) as i64)
    }
}

impl Drop for Timestamp {
    fn drop(&mut self) {
        self.gpu.spare_timestamps.lock().push(self.raw);
    }
}

struct Anchor {
    timestamp: Timestamp,
    host_time: u64,
    /// How far `host_time` may be from the truth.
    error: u64,
}

/// Reads one GPU's timestamps. Its stream lasts as long as the process.
pub struct DeviceClock {
    stream: Stream,
    anchor: Option<Anchor>,
    next_attempt: u64,
}

impl DeviceClock {
    pub fn new(gpu: &'static Gpu) -> Result<Self> {
        // If the driver waits for the GPU here, that must not come between two ranks' launches.
        let _launching = blocking_call_lock();
        Ok(Self {
            stream: Stream::create(gpu, Priority::Normal)?,
            anchor: None,
            next_attempt: 0,
        })
    }

    pub fn can_read(&self, timestamp: &Timestamp) -> bool {
        std::ptr::eq(self.stream.gpu, timestamp.gpu)
    }

    /// The host's time of a timestamp that is done. `None` while it has no anchor.
    pub fn read(&mut self, timestamp: &Timestamp) -> Result<Option<u64>> {
        if clock::nanoseconds() >= self.next_attempt {
            self.renew_anchor()?;
            self.next_attempt = clock::nanoseconds() + ANCHOR_INTERVAL;
        }
        let Some(anchor) = &self.anchor else {
            return Ok(None);
        };
        let since_anchor = timestamp.since(&anchor.timestamp)?;
        Ok(Some(anchor.host_time.saturating_add_signed(since_anchor)))
    }

    /// Keeps the old one if that is the better. An idle stream can be slow too: it may share a
    /// hardware queue with a busy one, or the GPU with other processes.
    fn renew_anchor(&mut self) -> Result<()> {
        let before = clock::nanoseconds();
        let timestamp = self.stream.timestamp()?;
        while !timestamp.is_done()? {
            if clock::nanoseconds() - before > ANCHOR_PATIENCE {
                return Ok(());
            }
            std::thread::yield_now();
        }
        let error = (clock::nanoseconds() - before) / 2;
        let host_time = before + error;
        let is_better =
            |old: &Anchor| error <= old.error + (host_time - old.host_time) / DRIFT_PERIOD;
        if self.anchor.as_ref().is_none_or(is_better) {
            self.anchor = Some(Anchor {
                timestamp,
                host_time,
                error,
            });
        }
        Ok(())
    }
}
