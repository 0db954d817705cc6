//! Runs an exchange, through shared memory and UCX together.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::message::{Exchange, Message, OwnPart, Purpose};
use super::remote_lane::RemoteLane;
use super::topology::Topology;
use super::worker::Worker;
use crate::device::contain_panic;
use crate::error;
use crate::error::{Error, Result};
use crate::memory::region::{self, Stores};
use crate::monitor::{Monitor, Outstanding, PeerCondition};
use crate::transport::shm::{Advance, Layout, Sleeper, Transit};
use crate::wait::Condition;

/// How often UCX is called while no message is awaited from it.
pub const PROGRESS_INTERVAL: Duration = Duration::from_millis(20);
/// No one sleep ends both at a doorbell and at a packet, so a rank that waits for both naps.
const NAP: Duration = Duration::from_micros(500);
/// What a peer sent before it closed its connections may arrive a little after the news of that.
const DRAIN_TIME: Duration = Duration::from_millis(50);
/// How long a rank that leaves waits for its peers to have all that it has sent.
const FLUSH_TIME: Duration = Duration::from_secs(5);
/// How much of its own part a rank copies between two looks at the network.
const OWN_CHUNK_BYTES: usize = 128 << 10;

pub struct Links {
    monitor: Arc<Monitor>,
    topology: Arc<Topology>,
    layout: Layout,
    /// `None` once the links are closed.
    worker: Option<Worker>,
    /// How long the call has stood still. The ranks may come to an opening one after another, so
    /// its messages do not count as progress.
    stalled_for: Duration,
}

impl Links {
    pub fn new(
        monitor: Arc<Monitor>,
        topology: Arc<Topology>,
        layout: Layout,
        worker: Worker,
    ) -> Self {
        Self {
            monitor,
            topology,
            layout,
            worker: Some(worker),
            stalled_for: Duration::ZERO,
        }
    }

    pub fn restart_deadline(&mut self) {
        self.stalled_for = Duration::ZERO;
    }

    /// Lets UCX do what is left over from earlier calls, or what a peer asks of it.
    pub fn make_progress(&mut self) {
        if let Some(worker) = &mut self.worker {
            while worker.progress() {}
        }
    }

    /// Fails the communicator and closes the links. Gives its first failure.
    pub fn fail(&mut self, error: Error) -> Error {
        let failure = self.monitor.fail(error);
        self.close();
        failure
    }

    /// For when no exchange is under way.
    pub fn close(&mut self) {
        let Some(mut worker) = self.worker.take() else {
            return;
        };
        if self.monitor.progress.failure().is_some() {
            publish_cause(&self.monitor);
        } else {
            worker.flush(FLUSH_TIME);
            self.monitor.leave();
        }
    }
}

fn publish_cause(monitor: &Monitor) {
    monitor.publish_failure();
    if let Some(remote) = monitor.remote_peers() {
        remote.flush();
    }
}

impl Exchange for Links {
    fn exchange(&mut self, messages: &mut [Message], own: Option<OwnPart>) -> Result<()> {
        let Some(worker) = &mut self.worker else {
            return Err(error!(Closed, "the process is exiting"));
        };
        // Sends come first, so that they are on their way while the receives are posted.
        let lane_of = |message: &Message| {
            (
                !message.payload.is_outgoing(),
                message.peer,
                message.purpose,
            )
        };
        messages.sort_by_key(lane_of);
        let is_opening = messages
            .first()
            .is_some_and(|first| first.purpose == Purpose::Opening);

        let mut lanes = Lanes {
            topology: &self.topology,
            layout: &self.layout,
            worker,
            local: Vec::new(),
            remote: SmallVec::new(),
            own,
            sleeper: None,
        };
        let outcome = contain_panic(|| {
            for lane in messages.chunk_by(|one, next| lane_of(one) == lane_of(next)) {
                // SAFETY: all lanes are done below, or else they are abandoned and the worker is
                // dropped before this returns.
                unsafe { lanes.add(lane) }?;
            }
            while !lanes.are_done() {
                let waited = self.monitor.wait_further(&mut lanes, self.stalled_for)?;
                self.stalled_for = if is_opening { waited } else { Duration::ZERO };
                lanes.sleeper = None;
            }
            Ok(())
        });
        let Err(error) = outcome else {
            return Ok(());
        };

        let failure = self.monitor.fail(error);
        publish_cause(&self.monitor);
        let frames = lanes.abandon();
        self.worker = None;
        drop(frames);
        Err(failure)
    }
}

/// The messages of an exchange that go one way between two ranks of this machine.
struct LocalLane<'a> {
    /// The first is in transit.
    messages: &'a [Message<'a>],
    transit: Transit<'a>,
}

/// The lanes of an exchange that are not done. As a condition, that one of them has moved.
struct Lanes<'a> {
    topology: &'a Topology,
    layout: &'a Layout,
    worker: &'a mut Worker,
    local: Vec<LocalLane<'a>>,
    remote: SmallVec<[RemoteLane<'a>; 2]>,
    /// What is left to copy.
    own: Option<OwnPart<'a>>,
    sleeper: Option<Sleeper<'a>>,
}

fn start_transit<'a>(
    topology: &Topology,
    layout: &'a Layout,
    message: &Message<'a>,
) -> Transit<'a> {
    let (own, peer) = (
        topology.local_index(topology.rank),
        topology.local_index(message.peer),
    );
    Transit::new(layout, own, peer, message.payload)
}

impl<'a> Lanes<'a> {
    /// # Safety
    /// Unless all lanes are done, they are abandoned and the worker is dropped, before the frames
    /// are dropped or the messages' regions are used again.
    unsafe fn add(&mut self, messages: &'a [Message<'a>]) -> Result<()> {
        let first = &messages[0];
        if self.topology.is_local(first.peer) {
            let transit = start_transit(self.topology, self.layout, first);
            self.local.push(LocalLane { messages, transit });
        } else {
            self.worker.connect(first.peer)?;
            // SAFETY: this lane is abandoned with the others, or else is done.
            let mut lane = unsafe { RemoteLane::new(self.topology.rank, messages) };
            let started = lane.advance(self.worker);
            if !lane.is_done() {
                self.remote.push(lane);
            }
            started?;
        }
        Ok(())
    }

    fn are_done(&self) -> bool {
        self.local.is_empty() && self.remote.is_empty() && self.own.is_none()
    }

    fn advance_remote(&mut self) -> Result<bool> {
        let mut has_advanced = false;
        for lane in &mut self.remote {
            has_advanced |= lane.advance(self.worker)?;
        }
        if has_advanced {
            self.remote.retain(|lane| !lane.is_done());
        }
        Ok(has_advanced)
    }

    fn advance_local(&mut self) -> Result<bool> {
        let mut has_advanced = false;
        for lane in &mut self.local {
            let Message { record, peer, .. } = lane.messages[0];
            let advance = lane.transit.advance(|| *record, self.topology.rank, peer)?;
            has_advanced |= advance != Advance::Blocked;
            if advance == Advance::Done {
                lane.messages = &lane.messages[1..];
                if let Some(next) = lane.messages.first() {
                    lane.transit = start_transit(self.topology, self.layout, next);
                }
            }
        }
        self.local.retain(|lane| !lane.messages.is_empty());
        Ok(has_advanced)
    }

    fn copy_own_chunk(&mut self) -> bool {
        let Some(OwnPart { target, source }) = self.own else {
            return false;
        };
        let is_in_place = target.address() == source.address();
        let is_all_that_is_left = self.local.is_empty() && self.remote.is_empty();
        let bytes = if is_in_place || is_all_that_is_left {
            source.len()
        } else {
            source.len().min(OWN_CHUNK_BYTES)
        };
        region::copy(
            target.slice(0..bytes),
            source.slice(0..bytes),
            Stores::Cached,
        );
        self.own = (bytes < source.len()).then(|| OwnPart {
            target: target.slice(bytes..target.len()),
            source: source.slice(bytes..source.len()),
        });
        true
    }

    /// Gives the frames that must outlive the worker.
    fn abandon(mut self) -> Vec<Vec<u8>> {
        let mut frames = Vec::new();
        for lane in &mut self.remote {
            frames.extend(lane.abandon(self.worker));
        }
        frames
    }
}

impl Condition for Lanes<'_> {
    fn is_met(&mut self) -> Result<bool> {
        let is_network_busy = !self.remote.is_empty() && self.worker.progress();
        let has_advanced = self.advance_remote()? | self.advance_local()?;
        Ok(has_advanced || (!is_network_busy && self.copy_own_chunk()))
    }

    fn sleep(&mut self, limit: Duration) {
        if self.remote.is_empty() {
            // The keeper cannot reach the worker during a call.
            while self.worker.progress() {}
            let limit = limit.min(PROGRESS_INTERVAL);
            let own = self.topology.local_index(self.topology.rank);
            let doorbell = self.layout.channel_doorbell(own);
            self.sleeper
                .get_or_insert_with(|| Sleeper::new(doorbell))
                .sleep(limit);
        } else if self.local.is_empty() {
            self.worker.sleep(limit);
        } else {
            self.worker.sleep(limit.min(NAP));
        }
    }
}

impl PeerCondition for Lanes<'_> {
    fn outstanding(&self) -> Outstanding {
        let mut ranks: Vec<_> = self.remote.iter().map(|lane| lane.peer).collect();
        ranks.sort_unstable();
        ranks.dedup();
        let has_drained = |&rank: &usize| {
            self.worker
                .broken_at(rank)
                .is_some_and(|time| time.elapsed() >= DRAIN_TIME)
        };
        Outstanding {
            disconnected: ranks.iter().copied().filter(has_drained).collect(),
            ranks,
        }
    }
}
