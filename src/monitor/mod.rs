//! Follows a communicator's launches, and turns one that cannot finish into an error.
//!
//! A healthy call only adds itself to the [flight recorder](recorder). Once a launch stands still,
//! the monitor takes a [snapshot] of the ranks that it needs, and the [diagnosis] of that snapshot
//! is a [`Fault`] or nothing.
//!
//! The monitor alone gives a launch its sequence number, marks it as complete, or fails it.

mod abort;
mod dependents;
mod diagnosis;
mod fault;
mod peers;
mod recorder;
mod remote;
mod report;
mod roll_call;
mod setup;
mod snapshot;
mod stall;
mod status;
mod taint;
mod trace;

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use dependents::Dependents;
pub use fault::Fault;
use peers::Audience;
pub use peers::Peers;
use recorder::FlightRecorder;
pub use recorder::Lane;
pub use remote::RemotePeers;
pub use report::Report;
pub use roll_call::{MAX_ROUNDS, Roll, RollCall};
pub use stall::{Outstanding, Pacing, PeerCondition, TICK};
pub use status::{MAX_LOCAL_RANKS, RankState, StatusSegment};
pub use trace::DeviceTiming;
use trace::Tracer;

use crate::clock;
use crate::collective::{Call, CallRecord, Ranks};
use crate::device::cuda::Stream;
use crate::device::{Progress, Verifier, with_unspecified_outputs};
use crate::error::{Error, Result};

pub struct Monitor {
    pub progress: Arc<Progress>,
    /// `None` where all ranks are in this process, or the others have no side channel.
    pub peers: Option<Peers>,
    /// The first rank that this process holds.
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    recorder: Mutex<FlightRecorder>,
    /// The sequence number of the last launch. Only the communicator's own thread changes it.
    last_begun: AtomicU64,
    /// The launch that this rank's report shows to have stalled, or 0.
    reported_stall: AtomicU64,
    /// The last launch whose stall went to the store.
    last_reported_remotely: AtomicU64,
    dependents: Dependents,
    tracer: OnceLock<Arc<Tracer>>,
}

impl Monitor {
    pub fn new(rank: usize, size: usize, timeout: Duration, peers: Option<Peers>) -> Arc<Self> {
        Arc::new(Self {
            progress: Arc::default(),
            peers,
            rank,
            size,
            timeout,
            recorder: Mutex::default(),
            last_begun: AtomicU64::new(0),
            reported_stall: AtomicU64::new(0),
            last_reported_remotely: AtomicU64::new(0),
            dependents: Dependents::default(),
            tracer: OnceLock::new(),
        })
    }

    /// Records the launches from now on in `folder` too. `name` is the same on all ranks.
    pub fn start_trace(&self, folder: &Path, name: u64, ranks: &Ranks) {
        if let Some(tracer) = Tracer::new(folder, name, ranks, self.progress.clone()) {
            let observer: Weak<Tracer> =
                Arc::downgrade(self.tracer.get_or_init(|| Arc::new(tracer)));
            self.progress.set_observer(observer);
        }
    }

    /// Records a launch, and gives its sequence number. One that waits for other ranks stays open,
    /// and so can be inspected, until [`Monitor::complete`].
    #[inline]
    pub fn begin(&self, calls: &[Call], waits_for_peers: bool) -> u64 {
        self.record(calls, waits_for_peers, false)
    }

    /// As [`Monitor::begin`], for a launch beside which the program and its device can go on.
    #[inline]
    pub fn begin_async(&self, calls: &[Call], waits_for_peers: bool) -> u64 {
        self.record(calls, waits_for_peers, true)
    }

    #[inline]
    fn record(&self, calls: &[Call], waits_for_peers: bool, is_async: bool) -> u64 {
        let sequence = self.last_begun() + 1;
        self.last_begun.store(sequence, Relaxed);
        if waits_for_peers {
            self.recorder.lock().open(sequence, calls);
        } else {
            self.recorder.lock().add_finished(calls);
        }
        if let Some(tracer) = self.tracer.get() {
            tracer.begin(sequence, calls, is_async);
        }
        sequence
    }

    /// Records and runs a launch that needs no sequence number, since nothing waits for it and it
    /// waits for no other rank.
    #[inline]
    pub fn run_unordered<T>(&self, calls: &[Call], run: impl FnOnce() -> Result<T>) -> Result<T> {
        self.recorder.lock().add_finished(calls);
        match self.tracer.get() {
            Some(tracer) => tracer.around(calls, run),
            None => run(),
        }
    }

    /// For a launch in host memory that was queued, when its turn comes.
    #[inline]
    pub fn mark_started(&self, sequence: u64) {
        if let Some(tracer) = self.tracer.get() {
            tracer.start(sequence, clock::nanoseconds());
        }
    }

    /// For a launch that is about to be put on `stream`. `None` unless it is traced.
    #[inline]
    pub fn time_on_device(
        &self,
        sequence: u64,
        stream: Stream,
        waits_for_peers: bool,
    ) -> Option<DeviceTiming> {
        let tracer = self.tracer.get()?;
        Some(DeviceTiming::start(
            tracer,
            sequence,
            stream,
            waits_for_peers,
        ))
    }

    #[inline]
    pub fn last_begun(&self) -> u64 {
        self.last_begun.load(Relaxed)
    }

    /// Takes the launches up to `sequence` as ended: soundly, unless the communicator has failed or
    /// is tainted.
    #[inline]
    pub fn complete(&self, sequence: u64) {
        self.check_taint(sequence);
        let last_sound = if self.progress.failure().is_some() {
            self.progress.last_sound()
        } else {
            sequence
        };
        self.complete_soundly(last_sound);
        // The program may exit as soon as it sees that the launch has finished.
        if let Some(tracer) = self.tracer.get() {
            tracer.complete(sequence);
        }
        self.progress.finish(sequence);
    }

    /// Tells the peers which calls have finished, so that this rank's leaving does not fail those.
    #[inline]
    fn complete_soundly(&self, sequence: u64) {
        self.recorder.lock().close(sequence, |call| {
            if let Some(peers) = &self.peers {
                peers.set_finished(call.lane(), call.number);
            }
        });
        self.dependents.release(self.peers.as_ref(), sequence);
        if (1..=sequence).contains(&self.reported_stall.load(Relaxed)) {
            self.retract_stall();
        }
    }

    /// The last calls made, oldest first.
    pub fn recent(&self) -> Vec<CallRecord> {
        self.recorder.lock().recent()
    }

    /// Keeps the calls so far, which were not the program's, out of [`Monitor::recent`].
    pub fn hide_recent(&self) {
        self.recorder.lock().forget_finished();
    }

    /// The oldest launch that is still open.
    pub fn oldest_open(&self) -> Option<u64> {
        self.recorder
            .lock()
            .open_calls()
            .next()
            .map(|call| call.sequence)
    }

    /// Errs with the communicator's failure, if it has one.
    #[inline]
    pub fn check_failure(&self) -> Result<()> {
        match self.progress.failure() {
            Some(failure) => Err(failure.clone()),
            None => Ok(()),
        }
    }

    /// Fails the communicator and tells the peers. Gives the first failure, which may be an earlier
    /// one.
    pub fn fail(&self, error: Error) -> Error {
        let error = error.mid_call();
        self.progress.fail(error.clone());
        if let Some(tracer) = self.tracer.get() {
            tracer.fail();
        }
        self.publish_failure();
        self.progress.failure().cloned().unwrap_or(error)
    }

    /// For a communicator that has failed. A thread that sees the failure calls this before it lets
    /// the peers feel it, since the one in [`Monitor::fail`] may not have told them yet.
    pub fn publish_failure(&self) {
        if let Some(peers) = &self.peers {
            peers.publish_failure(&self.report());
        }
    }

    /// As [`Monitor::fail`], for an error that the caller goes on to raise.
    #[cold]
    pub fn fail_and_raise(&self, error: Error) -> Error {
        self.progress.mark_raised();
        self.fail(error)
    }

    /// Raises a failure that the program has not been told of yet.
    pub fn raise_pending(&self) -> Result<()> {
        match self.progress.failure() {
            Some(failure) if self.progress.mark_raised() => Err(with_unspecified_outputs(failure)),
            Some(_) | None => Ok(()),
        }
    }

    /// Tells the peers that this rank makes no more calls. One that has failed stays in touch,
    /// since it may yet shrink the world.
    pub fn leave(&self) {
        if let Some(peers) = &self.peers
            && self.progress.failure().is_none()
        {
            if let Some(remote) = peers.remote() {
                remote.publish_leaving(self.rank);
            }
            peers.withdraw();
        }
    }

    fn report(&self) -> Report {
        Report::new(&self.recorder.lock(), self.progress.failure())
    }

    /// Shows this rank's last calls and its failure to the ranks of this machine.
    pub fn publish_report(&self) {
        if let Some(peers) = &self.peers {
            peers.publish(&self.report(), Audience::ThisMachine);
        }
    }

    pub fn remote_peers(&self) -> Option<&RemotePeers> {
        self.peers.as_ref()?.remote()
    }
}

impl Verifier for Monitor {
    #[inline]
    fn verify(&self, sequence: u64) {
        self.complete(sequence);
    }
}

#[cfg(test)]
mod tests;
