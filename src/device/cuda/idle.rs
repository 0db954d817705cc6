//! Whether a stream is idle, as far as that is known without a call to the driver.
//!
//! Each GPU remembers the stream that was last waited for, until that stream is used again.
//! Another thread may queue work just as a wait ends, so the answer is good for timing a launch,
//! and never for ordering one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Stream, StreamHandle, may_be_capturing};

/// The default stream stands for none. It is the program's, so it is never known to be idle.
const NONE: StreamHandle = StreamHandle::DEFAULT;

pub(super) struct IdleStream(AtomicUsize);

impl IdleStream {
    pub fn new() -> Self {
        Self(AtomicUsize::new(NONE.get()))
    }

    #[inline]
    pub fn forget(&self, stream: StreamHandle) {
        if self.0.load(Relaxed) == stream.get() {
            self.0.store(NONE.get(), Relaxed);
        }
    }
}

impl Stream {
    /// For when a wait for all of its work has just ended.
    #[inline]
    pub fn mark_idle(self) {
        self.gpu.idle_stream.0.store(self.handle().get(), Relaxed);
    }

    /// Once the program has a stream, it may queue work that is not seen here.
    pub fn is_known_idle(self) -> bool {
        self.handle() != NONE
            && self.gpu.idle_stream.0.load(Relaxed) == self.handle().get()
            && !may_be_capturing()
    }
}
