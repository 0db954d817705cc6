//! The order of launches on GPUs: which streams a launch goes on, and how those are ordered with
//! all the others.
//!
//! A launch normally runs on its devices' own streams, and then needs no event at all. It runs on
//! the communicator's *side streams* if it is overlapped, or if two of its ranks' devices have one
//! stream.

pub mod captured;
mod launch;
mod replay;
mod upstream;

use std::cell::RefCell;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Mode;
use super::batch::{Batch, Fences};
use crate::collective::Call;
use crate::device::cuda::{ContextGuard, Priority, Stream};
use crate::device::{Fence, contain_panic};
use crate::error::Result;
use crate::transport::GpuTransport;
use launch::{Launch, fail_all};

type Streams = SmallVec<[Stream; 8]>;

pub(super) struct StreamQueue {
    pub transport: GpuTransport,
    /// Made when they are first needed.
    side_streams: RefCell<Vec<Stream>>,
}

impl StreamQueue {
    pub fn new(transport: GpuTransport) -> Self {
        Self {
            transport,
            side_streams: RefCell::default(),
        }
    }

    /// Returns once the batch is complete.
    pub fn run(&self, batch: Batch) -> Result<()> {
        if batch.is_captured()? {
            return captured::capture_all(&[(self, batch)], Mode::Blocking);
        }
        batch.acquire()?;
        if !needs_transport(batch) {
            let mut devices = batch.ranks.devices.iter();
            let wait = || devices.try_for_each(|device| device.synchronize());
            return batch.monitor.run_unordered(batch.calls, wait);
        }
        self.transport.connect()?;
        let _context = enter_first_gpu(batch)?;
        let mut launch = Launch::prepare(self, batch, Mode::Blocking)?;
        launch.begin();
        let outcome = contain_panic(|| {
            // SAFETY: the streams are waited for, or else `fail_all` puts later work behind them.
            let for_transport = unsafe { launch.for_transport() };
            self.transport.run(&for_transport)?;
            launch.complete()
        });
        if let Err(error) = outcome {
            return Err(fail_all(&[launch], error));
        }
        batch.ranks.settle_devices()
    }

    /// One on the GPU of each of `streams`.
    fn side_streams(&self, streams: &[Stream]) -> Result<Streams> {
        let mut side_streams = self.side_streams.borrow_mut();
        for stream in &streams[side_streams.len()..] {
            side_streams.push(Stream::create(stream.gpu, Priority::Highest)?);
        }
        Ok(Streams::from_slice(&side_streams))
    }
}

impl Drop for StreamQueue {
    fn drop(&mut self) {
        if self.transport.has_abandoned_launch() {
            return;
        }
        for stream in self.side_streams.take() {
            // SAFETY: only this queue's launches use the stream, and none is under way.
            unsafe { stream.destroy() };
        }
    }
}

/// Other processes count even the calls that move nothing. Within one, such a call must work
/// without connecting the transport.
#[inline]
fn needs_transport(batch: Batch) -> bool {
    batch.ranks.span_processes() || batch.calls.iter().any(Call::moves_bytes)
}

/// Starts the batches without waiting for any, and adds their fences.
pub(super) fn submit_all(
    batches: &[(&StreamQueue, Batch)],
    is_overlapped: bool,
    fences: &mut Fences,
) -> Result<()> {
    let mut moving = SmallVec::<[_; 1]>::new();
    for &(queue, batch) in batches {
        if !is_overlapped {
            batch.acquire()?;
        }
        if needs_transport(batch) {
            queue.transport.connect()?;
            moving.push((queue, batch));
        } else {
            let fence = || fence_after_devices(batch);
            fences.push(batch.monitor.run_unordered(batch.calls, fence)?);
        }
    }
    let Some((_, first)) = moving.first() else {
        return Ok(());
    };
    let _context = enter_first_gpu(*first)?;

    let mode = if is_overlapped {
        Mode::Overlapped
    } else {
        Mode::Queued
    };
    let mut launches = SmallVec::<[Launch; 1]>::new();
    for (queue, batch) in moving {
        launches.push(Launch::prepare(queue, batch, mode)?);
    }
    for launch in &mut launches {
        launch.begin();
    }
    let outcome = contain_panic(|| {
        let for_transports = launches.iter().map(|launch| {
            // SAFETY: `leave_fence`, or else `fail_all`, puts later work behind the streams.
            (&launch.queue.transport, unsafe { launch.for_transport() })
        });
        GpuTransport::start_all(for_transports)?;
        launches.iter().for_each(Launch::stop_timing);
        launches
            .iter()
            .try_for_each(|launch| launch.leave_fence(fences))
    });
    outcome.map_err(|error| fail_all(&launches, error))
}

/// Saves the driver calls of a launch from entering that GPU's context one by one.
#[inline]
fn enter_first_gpu(batch: Batch) -> Result<ContextGuard> {
    let gpu = batch.ranks.devices[0].gpu().expect("a device on a GPU");
    gpu.enter()
}

/// A call that moves nothing is complete when its devices' earlier work is.
fn fence_after_devices(batch: Batch) -> Result<Arc<Fence>> {
    let mut events = SmallVec::new();
    for stream in device_streams(batch)? {
        events.push(stream.record()?);
    }
    Ok(Fence::new(&batch.monitor.progress, 0, events))
}

#[inline]
fn device_streams(batch: Batch) -> Result<Streams> {
    let mut streams = Streams::new();
    for device in &batch.ranks.devices {
        streams.push(device.stream()?.expect("a device on a GPU"));
    }
    Ok(streams)
}
