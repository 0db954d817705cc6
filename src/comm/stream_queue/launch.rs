//! One launch on GPUs: its streams, what they wait for before it, and what waits for them after it.

use std::cell::RefCell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{StreamQueue, Streams, device_streams, upstream};
use crate::comm::Mode;
use crate::comm::batch::{Batch, Fences};
use crate::device::cuda::Stream;
use crate::device::{Fence, with_unspecified_outputs};
use crate::error::{Error, Result};
use crate::memory::Access;
use crate::monitor::DeviceTiming;
use crate::transport::GpuLaunch;

/// The launches were started as one, so a failure of any closes all their communicators. Gives the
/// error to raise.
#[cold]
pub(super) fn fail_all(launches: &[Launch], mut error: Error) -> Error {
    for launch in launches {
        for dependency in &launch.stream_dependencies {
            // What did start must still come before the frees of its buffers. A driver that fails
            // here runs neither.
            let _ = dependency.other.follow(dependency.launch);
        }
        error = launch.batch.monitor.fail_and_raise(error);
    }
    with_unspecified_outputs(&error)
}

/// A stream that a launch runs on, and another on which its rank's buffers are used: the device's
/// or a foreign owner's.
#[derive(Clone, Copy, PartialEq)]
struct StreamDependency {
    launch: Stream,
    other: Stream,
}

/// One batch on its way to the transport.
pub(super) struct Launch<'a> {
    pub queue: &'a StreamQueue,
    batch: Batch<'a>,
    mode: Mode,
    /// 0 until [`Launch::begin`].
    sequence: u64,
    streams: Streams,
    stream_dependencies: SmallVec<[StreamDependency; 2]>,
    /// The launches of other communicators that it follows, and that may yet turn out to have
    /// failed.
    upstream: Vec<Arc<Fence>>,
    /// Set while a traced launch is being put on its streams.
    timing: RefCell<Option<DeviceTiming>>,
}

impl<'a> Launch<'a> {
    /// Chooses the streams, and puts them behind all that the batch must follow.
    #[inline]
    pub fn prepare(queue: &'a StreamQueue, batch: Batch<'a>, mode: Mode) -> Result<Self> {
        let upstream = upstream::guard(batch, mode)?;
        let device_streams = device_streams(batch)?;
        let wanted = &device_streams[..queue.transport.stream_count(device_streams.len())];
        // Two ranks on one stream would wait for each other.
        let has_twice = (1..wanted.len()).any(|index| wanted[..index].contains(&wanted[index]));
        let streams = if mode == Mode::Overlapped || has_twice {
            queue.side_streams(wanted)?
        } else {
            Streams::from_slice(wanted)
        };

        let mut launch = Self {
            queue,
            batch,
            mode,
            sequence: 0,
            streams,
            stream_dependencies: SmallVec::new(),
            upstream,
            timing: RefCell::new(None),
        };
        launch.follow_own_overlapped_work()?;
        // Another process may make this call before its side of the overlapped ones, and wait for
        // it. So between processes, only overlapped launches follow each other.
        let may_follow = mode == Mode::Overlapped || !batch.ranks.span_processes();
        if may_follow && queue.transport.needs_explicit_order() {
            let first_streams = if queue.transport.compares_calls() {
                &device_streams
            } else {
                &launch.streams
            };
            follow_other_communicators(batch, first_streams)?;
        }
        for (index, &device_stream) in device_streams.iter().enumerate() {
            launch.follow_users_of_buffers(index, device_stream)?;
        }
        Ok(launch)
    }

    /// A launch that the transport drops must not seem to finish before the earlier ones.
    #[inline]
    fn follow_own_overlapped_work(&self) -> Result<()> {
        if self.queue.transport.drops_empty_launches()
            && self
                .batch
                .calls
                .iter()
                .all(|call| call.signature().count == 0)
        {
            for (stream, &side_stream) in self
                .streams
                .iter()
                .zip(self.queue.side_streams.borrow().iter())
            {
                stream.follow(side_stream)?;
            }
        }
        Ok(())
    }

    /// Puts the stream of the rank at `index` behind the other streams on which its buffers are in
    /// use.
    #[inline]
    fn follow_users_of_buffers(&mut self, index: usize, device_stream: Stream) -> Result<()> {
        // A transport with one stream runs every rank on it.
        let stream = self.streams[index.min(self.streams.len() - 1)];
        if !self.batch.is_plain {
            for (buffer, access) in self.batch.uses_of_rank(index) {
                if let Some(foreign_stream) = buffer.memory().foreign_stream() {
                    self.add_dependency(stream, foreign_stream)?;
                }
                // In the other modes, the device's stream is behind that work already.
                if self.mode == Mode::Overlapped {
                    for fence in buffer.conflicts(access) {
                        if !fence.belongs_to(&self.batch.monitor.progress) {
                            fence.hold_back(stream)?;
                        }
                    }
                }
            }
        }
        self.add_dependency(stream, device_stream)
    }

    #[inline]
    fn add_dependency(&mut self, launch: Stream, other: Stream) -> Result<()> {
        let dependency = StreamDependency { launch, other };
        if launch != other && !self.stream_dependencies.contains(&dependency) {
            launch.follow(other)?;
            self.stream_dependencies.push(dependency);
        }
        Ok(())
    }

    /// From here on, an error fails the communicator.
    #[inline]
    pub fn begin(&mut self) {
        let monitor = self.batch.monitor;
        let waits_for_peers = self.queue.transport.waits_for_peers();
        self.sequence = match self.mode {
            Mode::Blocking | Mode::Queued => monitor.begin(self.batch.calls, waits_for_peers),
            Mode::Overlapped => monitor.begin_async(self.batch.calls, waits_for_peers),
        };
        let timing = monitor.time_on_device(self.sequence, self.streams[0], waits_for_peers);
        *self.timing.get_mut() = timing;
    }

    /// For when the transport has queued all of a launch that is not waited for.
    #[inline]
    pub fn stop_timing(&self) {
        if let Some(timing) = self.timing.take() {
            timing.stop();
        }
    }

    /// # Safety
    /// Later work on the buffers, and their frees, come behind what the transport queues.
    #[inline]
    pub unsafe fn for_transport(&self) -> GpuLaunch<'_> {
        let is_overlapped = self.mode == Mode::Overlapped;
        let Batch {
            calls, is_plain, ..
        } = self.batch;
        // SAFETY: `prepare` has chosen as many different streams as the transport takes, and put
        // them behind the buffers' earlier work. Later work is this function's own condition.
        unsafe { GpuLaunch::new(self.sequence, calls, &self.streams, is_overlapped, is_plain) }
    }

    /// Ends a blocking launch that the transport has waited for. Its kernels may have finished only
    /// because a peer aborted.
    #[inline]
    pub fn complete(&self) -> Result<()> {
        let monitor = self.batch.monitor;
        monitor.complete(self.sequence);
        if let Some(failure) = monitor.progress.failure_of(self.sequence) {
            // The failure has ended it in the trace.
            return Err(failure.clone());
        }
        if let Some(timing) = self.timing.take() {
            timing.stop_after_wait();
        }
        Ok(())
    }

    /// Orders what comes next after a launch that has started, and adds what the program must wait
    /// for.
    pub fn leave_fence(&self, fences: &mut Fences) -> Result<()> {
        let mut events = SmallVec::new();
        for stream in &self.streams {
            events.push(stream.record()?);
        }
        let fence = Fence::new(&self.batch.monitor.progress, self.sequence, events);
        if self.mode == Mode::Overlapped {
            self.order_uses_of_buffers(&fence);
        } else {
            self.order_devices(&fence)?;
        }
        fences.extend(self.upstream.iter().cloned());
        fences.push(fence);
        Ok(())
    }

    fn order_uses_of_buffers(&self, fence: &Arc<Fence>) {
        self.batch.record_overlapped(fence);
        // A read of the outputs waits for no device's stream, so it must find an earlier failure on
        // its bytes.
        for earlier in &self.upstream {
            for (buffer, access) in self.batch.uses() {
                if access == Access::Write {
                    buffer.record_overlapped(access, earlier);
                }
            }
        }
    }

    fn order_devices(&self, fence: &Arc<Fence>) -> Result<()> {
        for (&stream, event) in self.streams.iter().zip(fence.events()) {
            for dependency in &self.stream_dependencies {
                if dependency.launch == stream {
                    dependency.other.wait(event)?;
                }
            }
        }
        // The streams do the waiting. The devices keep only the fences that can fail without a
        // stream saying so: those of the earlier launches, whose results this one carries to all
        // its devices, and perhaps its own.
        for earlier in &self.upstream {
            self.batch.order_after(earlier);
        }
        if self.queue.transport.waits_for_peers() {
            self.batch.order_after(fence);
        }
        Ok(())
    }
}

/// Two communicators' kernels that wait for peers can deadlock if they start in different orders on
/// different GPUs. So each rank's stream is put behind its device's overlapped launches of that
/// sort. All others are on the device's stream, which it follows anyway.
fn follow_other_communicators(batch: Batch, streams: &[Stream]) -> Result<()> {
    for (device, &stream) in batch.ranks.devices.iter().zip(streams) {
        for fence in device.unverified_overlapped_of_others(&batch.monitor.progress) {
            fence.hold_back(stream)?;
        }
    }
    Ok(())
}
