//! Keeps a communicator's record, and decides whether a call that has stalled can still finish.
//!
//! A healthy call only adds to the journal. Clocks, `/proc` and other ranks' reports are read after a stall.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::journal::{Entry, Journal, RECENT};
use super::report::Report;
use crate::collective::{Call, Note};
use crate::device::Progress;
use crate::error;
use crate::error::{Error, ErrorKind, Result};
use crate::rendezvous::{Health, Lane, Peers, Standing, name_ranks};

/// How often a stalled call is inspected.
pub const TICK: Duration = Duration::from_millis(20);
/// A stall is shown to other machines once it is this long, or a quarter of the timeout.
const SHOWN_AFTER: Duration = Duration::from_secs(2);

pub struct Watch {
    pub progress: Arc<Progress>,
    pub peers: Option<Peers>,
    pub rank: usize,
    pub size: usize,
    pub timeout: Duration,
    journal: Mutex<Journal>,
    /// The last launch whose stall went to the store.
    shown: AtomicU64,
}

impl Watch {
    pub fn new(rank: usize, size: usize, timeout: Duration, peers: Option<Peers>) -> Arc<Self> {
        Arc::new(Self {
            progress: Arc::default(),
            peers,
            rank,
            size,
            timeout,
            journal: Mutex::default(),
            shown: 0.into(),
        })
    }

    /// Records a launch that may stall.
    #[inline]
    pub fn open(&self, serial: u64, calls: &[Call]) {
        self.journal.lock().record(serial, calls);
    }

    /// Records a launch that waits for no other rank.
    #[inline]
    pub fn note(&self, calls: &[Call]) {
        let mut journal = self.journal.lock();
        journal.record(0, &calls[calls.len().saturating_sub(RECENT)..]);
        journal.retire(0, |_| ());
    }

    /// Tells the peers which calls have finished, so that this rank's leaving does not fail those.
    #[inline]
    pub fn retire(&self, serial: u64) {
        self.journal.lock().retire(serial, |entry| {
            self.peers.as_ref().inspect(|peers| peers.set_finished(entry.lane(), entry.number));
        });
    }

    pub fn recent(&self) -> Vec<Note> {
        self.journal.lock().recent()
    }

    /// The oldest launch that has not finished.
    pub fn oldest_open(&self) -> Option<u64> {
        let journal = self.journal.lock();
        let (mut entries, finished) = journal.entries();
        entries.nth(finished).map(|entry| entry.serial)
    }

    /// Shows this rank's calls to the ranks of this machine, or of all.
    pub fn publish(&self, everywhere: bool) {
        if let Some(peers) = &self.peers {
            let report = Report::new(&self.journal.lock(), self.progress.failure());
            peers.publish(bytemuck::bytes_of(&report), everywhere);
        }
    }

    /// Fails the communicator and tells the peers. Gives the first failure, which may be an earlier one.
    pub fn fail(&self, error: Error) -> Error {
        self.progress.fail(error.clone());
        self.publish(false);
        self.peers.as_ref().inspect(|peers| peers.announce(Standing::Failed));
        self.progress.failure().cloned().unwrap_or(error)
    }

    /// Errs if the oldest open launch, which has stood still for `stalled`, never will or may no longer finish.
    /// With `lockstep`, no rank gets past a collective before all have entered it.
    pub fn inspect(&self, stalled: Duration, lockstep: bool) -> Result<()> {
        let calls = self.journal.lock().oldest_open();
        let Some(first) = calls.first() else { return Ok(()) };
        let shown =
            stalled >= SHOWN_AFTER.min(self.timeout / 4) && self.shown.swap(first.serial, Relaxed) != first.serial;
        self.publish(shown);
        let seconds = self.timeout.as_secs_f64();
        let Some(peers) = &self.peers else {
            return match stalled >= self.timeout {
                true => Err(error!(
                    Timeout,
                    "{} did not finish within {seconds} s, and nothing is known of the other ranks", first.note
                )),
                false => Ok(()),
            };
        };
        let stall = Stall { rank: self.rank, size: self.size, peers, calls: &calls };
        if stalled >= self.timeout {
            let why = stall.explain()?.unwrap_or("every rank has made the call".into());
            return Err(error!(Timeout, "{} did not finish within {seconds} s: {why}", first.note));
        }
        stall.check_departures()?;
        if lockstep { stall.check_crossed_calls() } else { Ok(()) }
    }
}

/// A launch that is standing still, and what can be seen of the ranks that it needs.
struct Stall<'a> {
    rank: usize,
    size: usize,
    peers: &'a Peers,
    calls: &'a [Entry],
}

impl Stall<'_> {
    fn report(&self, peer: usize) -> Option<Report> {
        Report::parse(&self.peers.report(peer)?)
    }

    fn others(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&peer| peer != self.rank)
    }

    /// The calls whose other side `peer` has not finished.
    fn owed_by(&self, peer: usize) -> impl Iterator<Item = &Entry> {
        let owed = move |call: &&Entry| {
            call.involves(peer) && self.peers.finished(peer, call.other_lane(self.rank)) < call.number
        };
        self.calls.iter().filter(owed)
    }

    /// Errs if a rank of this machine has gone without doing its part.
    fn check_departures(&self) -> Result<()> {
        let mut failed = None;
        for peer in self.others().filter(|&peer| self.owed_by(peer).next().is_some()) {
            // What a rank wrote before it went is read after seeing that it has gone.
            let exited = self.peers.health(peer) == Health::Gone;
            let standing = self.peers.standing(peer);
            let Some(call) = self.owed_by(peer).next() else { continue };
            let went = match standing {
                Some(Standing::Failed) => {
                    failed = failed.or(Some((peer, call)));
                    continue;
                }
                Some(Standing::Left) => "left the communicator",
                _ if exited => "exited",
                _ => continue,
            };
            return Err(error!(PeerLost, "rank {} {went} before its part of {}", peer + 1, call.note));
        }
        let Some((peer, call)) = failed else { return Ok(()) };
        let cause = self
            .report(peer)
            .and_then(|report| report.failure())
            .unwrap_or_else(|| error!(Closed, "it did not say why"));
        if cause.kind() == ErrorKind::Mismatch {
            return Err(cause);
        } else if cause.kind() == ErrorKind::Timeout
            && let Some(why) = self.explain()?
        {
            return Err(error!(Timeout, "{} ran into the deadline of rank {}: {why}", call.note, peer + 1));
        }
        Err(error!(PeerLost, "rank {} gave up before its part of {}: {cause}", peer + 1, call.note))
    }

    /// Errs if this rank waits in a send or recv for one that waits for it in a collective.
    fn check_crossed_calls(&self) -> Result<()> {
        let entered = self.calls.iter().filter(|call| call.lane() == Lane::Collectives).map(|call| call.number).max();
        let entered = entered.unwrap_or_else(|| self.peers.finished(self.rank, Lane::Collectives));
        for peer in self.others().filter(|&peer| self.peers.standing(peer).is_some()) {
            let Some(report) = self.report(peer) else { continue };
            let ahead = report.waiting_in().filter(|other| other.lane() == Lane::Collectives && other.number > entered);
            if let Some(other) = ahead
                && let Some(own) = self.owed_by(peer).find(|call| call.lane() != Lane::Collectives)
            {
                return Err(Note::mismatch((self.rank, &own.note), (peer, &other.note)));
            }
        }
        Ok(())
    }

    /// Says which ranks the launch is waiting for, if any. Errs if one of them made a different call.
    fn explain(&self) -> Result<Option<String>> {
        let (mut missing, mut details) = (Vec::new(), Vec::new());
        for peer in self.others().filter(|&peer| self.calls.iter().any(|call| call.involves(peer))) {
            let report = self.report(peer);
            for own in self.calls.iter().filter(|call| call.involves(peer)) {
                let other = report.as_ref().and_then(|report| report.find(own.other_lane(self.rank), own.number));
                if let Some(other) = other.filter(|other| !own.note.signature().matches(&other.note.signature())) {
                    return Err(Note::mismatch((self.rank, &own.note), (peer, &other.note)));
                }
            }
            let reached =
                |own: &Entry| report.is_some_and(|report| report.has_reached(own.other_lane(self.rank), own.number));
            if self.peers.health(peer) == Health::Stopped {
                details.push(format!("rank {} is stopped", peer + 1));
            } else if self.owed_by(peer).all(reached) || self.peers.standing(peer) == Some(Standing::Failed) {
                continue;
            } else if let Some(other) = report.as_ref().and_then(Report::waiting_in)
                && self.peers.finished(peer, other.lane()) < other.number
            {
                details.push(format!("rank {} is in {}", peer + 1, other.note));
            }
            missing.push(peer);
        }
        self.check_crossed_calls()?;
        details.truncate(4);
        details.insert(0, format!("it is waiting for {}", name_ranks(&missing)));
        Ok((!missing.is_empty()).then(|| details.join("; ")))
    }
}
