//! Waits for other ranks, and inspects a launch that stands still.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::peers::Audience;
use super::recorder::NumberedCall;
use super::remote::RemoteView;
use super::snapshot::{Depth, Snapshot};
use super::{Fault, Monitor, Peers, diagnosis};
use crate::error::Result;
use crate::wait::{self, Condition};

/// How often a stalled launch is inspected at first.
pub const TICK: Duration = Duration::from_millis(20);
/// The same once it has stood still for a second.
pub(super) const LONGEST_TICK: Duration = Duration::from_millis(250);
/// A stall is reported to other machines after this many polls, or a quarter of the timeout.
const POLLS_BEFORE_REPORT: u32 = 2;

/// What a transport promises about its calls, which decides how early two different ones can be
/// told apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pacing {
    /// No rank gets past a call before all that it involves have entered it.
    Lockstep,
    /// A rank may finish its part and go on, as the root of NCCL's broadcast does.
    Free,
}

/// The ranks of other machines with which a transport has messages outstanding.
#[derive(Default)]
pub struct Outstanding {
    pub ranks: Vec<usize>,
    /// Those of them whose connection has broken.
    pub disconnected: Vec<usize>,
}

/// What a transport waits for.
pub trait PeerCondition: Condition {
    fn outstanding(&self) -> Outstanding {
        Outstanding::default()
    }
}

impl<F: FnMut() -> Result<bool>> PeerCondition for F {}

type Verdict = std::result::Result<(), Fault>;

impl Monitor {
    /// Waits for `condition`, for as long as the oldest open launch can still finish. For a
    /// transport in lockstep.
    #[inline(always)]
    pub fn wait_for_peers(&self, condition: &mut impl PeerCondition) -> Result<()> {
        self.wait_further(condition, Duration::ZERO).map(drop)
    }

    /// As [`Monitor::wait_for_peers`], under one deadline with earlier waits that took `earlier`.
    /// Gives the time of all.
    #[inline(always)]
    pub fn wait_further(
        &self,
        condition: &mut impl PeerCondition,
        earlier: Duration,
    ) -> Result<Duration> {
        if wait::spin(condition)? {
            return Ok(earlier);
        }
        let first_check = self.time_to_next_inspection(earlier);
        let waited = wait::until_met(condition, first_check, |condition, waited| {
            self.check_failure()?;
            let stalled_for = earlier + waited;
            let calls = self.recorder.lock().oldest_launch();
            self.inspect_calls(
                &calls,
                stalled_for,
                Pacing::Lockstep,
                &condition.outstanding(),
            )?;
            Ok(self.time_to_next_inspection(stalled_for))
        })?;
        Ok(earlier + waited)
    }

    fn time_to_next_inspection(&self, stalled_for: Duration) -> Duration {
        let tick = (stalled_for / 4).clamp(TICK, LONGEST_TICK);
        let time_left = self.timeout.saturating_sub(stalled_for);
        tick.min(self.timeout / 4).min(time_left)
    }

    /// Errs if launch `sequence`, which has stood still for `stalled_for` as the oldest open one,
    /// cannot finish or is overdue.
    pub fn inspect(&self, sequence: u64, stalled_for: Duration, pacing: Pacing) -> Verdict {
        // Another thread may have completed it just now, and the next must not inherit its time.
        let calls = self.recorder.lock().open_until(sequence);
        self.inspect_calls(&calls, stalled_for, pacing, &Outstanding::default())
    }

    fn inspect_calls(
        &self,
        calls: &[NumberedCall],
        stalled_for: Duration,
        pacing: Pacing,
        outstanding: &Outstanding,
    ) -> Verdict {
        let Some(first) = calls.first() else {
            return Ok(());
        };
        let is_overdue = stalled_for >= self.timeout;
        let Some(peers) = &self.peers else {
            if is_overdue {
                return Err(Fault::BlindTimeout {
                    call: first.record,
                    timeout: self.timeout,
                });
            }
            return Ok(());
        };
        self.report_stall(peers, first.sequence, stalled_for);

        if is_overdue {
            let snapshot = full_snapshot(peers, calls);
            let silent = &outstanding.ranks;
            return Err(diagnosis::of_timeout(
                &snapshot,
                calls,
                self.timeout,
                silent,
            ));
        }
        let remote = poll_remote(peers, calls, stalled_for, pacing, outstanding);
        let snapshot = Snapshot::take(peers, calls, Depth::Routine, remote);
        diagnosis::of_stall(&snapshot, calls, pacing)
    }

    /// For a transport that has lost a connection and cannot say whose. Errs if that explains why
    /// the oldest open launch cannot finish.
    pub fn find_lost_rank(&self) -> Verdict {
        let calls = self.recorder.lock().oldest_launch();
        match &self.peers {
            Some(peers) if !calls.is_empty() => {
                diagnosis::of_stall(&full_snapshot(peers, &calls), &calls, Pacing::Free)
            }
            Some(_) | None => Ok(()),
        }
    }

    fn report_stall(&self, peers: &Peers, sequence: u64, stalled_for: Duration) {
        let audience = if let Some(remote) = peers.remote()
            && stalled_for >= (remote.poll_interval() * POLLS_BEFORE_REPORT).min(self.timeout / 4)
            && self.last_reported_remotely.swap(sequence, Relaxed) != sequence
        {
            Audience::AllMachines
        } else {
            Audience::ThisMachine
        };
        peers.publish(&self.report(), audience);
        peers.show_waiting();
        self.reported_stall.store(sequence, Relaxed);
    }

    /// For a launch that has finished after all. No counter shows that for a send or a recv between
    /// machines, so its report would put the blame for a later stall on its peer.
    #[cold]
    pub(super) fn retract_stall(&self) {
        let sequence = self.reported_stall.swap(0, Relaxed);
        let Some(peers) = &self.peers else {
            return;
        };
        let audience = if self.last_reported_remotely.load(Relaxed) == sequence {
            Audience::AllMachines
        } else {
            Audience::ThisMachine
        };
        peers.publish(&self.report(), audience);
    }
}

fn full_snapshot(peers: &Peers, calls: &[NumberedCall]) -> Snapshot {
    let ranks = peers.remote_ranks();
    let remote = match peers.remote() {
        Some(remote) => remote.inquire(&ranks),
        None => RemoteView {
            reports: ranks.into_iter().map(|rank| (rank, None)).collect(),
            ..RemoteView::default()
        },
    };
    Snapshot::take(peers, calls, Depth::Full, remote)
}

/// Asks the store about the ranks of other machines that the launch needs.
fn poll_remote(
    peers: &Peers,
    calls: &[NumberedCall],
    stalled_for: Duration,
    pacing: Pacing,
    outstanding: &Outstanding,
) -> RemoteView {
    let Some(remote) = peers.remote() else {
        return RemoteView::default();
    };
    if !outstanding.disconnected.is_empty() {
        return remote.explain_disconnection(&outstanding.disconnected);
    }
    // A rank that is free to run ahead may fail with its part done, and without knowing so.
    if pacing == Pacing::Free || stalled_for < remote.poll_interval() {
        return RemoteView::default();
    }
    if calls.iter().any(NumberedCall::is_collective) && outstanding.ranks.is_empty() {
        // It waits for a neighbour, who may be late enough to hide a death elsewhere for long.
        return remote.poll(&peers.remote_ranks(), false);
    }
    if outstanding.ranks.is_empty() {
        return RemoteView::default();
    }
    let has_point_to_point = calls.iter().any(|call| !call.is_collective());
    remote.poll(&outstanding.ranks, has_point_to_point)
}
