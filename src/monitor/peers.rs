//! The side channel of a world: the status segment for the ranks of this machine, and a store for
//! the others.

use std::time::Duration;

use parking_lot::Mutex;

use super::stall::LONGEST_TICK;
use super::status::Slot;
use super::taint::{self, SlotAddress};
use super::{Lane, RankState, RemotePeers, Report, StatusSegment};
use crate::bootstrap::{Health, PeerTable, Segment, WatchedProcess, name_ranks};
use crate::clock;
use crate::error;
use crate::error::Result;
use crate::handoff::Counter;
use crate::wait::{self, Awaited, Deadline};

/// How often a rank that waits for its machine's others to join looks for a reason to stop.
const JOIN_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Looking at a process costs several system calls. Up to this many ranks, each looks at all.
const MAX_RANKS_ALWAYS_LOOKED_AT: usize = 8;

/// Who is shown a report. Other machines cost a request to the store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Audience {
    ThisMachine,
    AllMachines,
}

/// A rank of this machine.
#[derive(Clone, Copy)]
struct LocalRank {
    slot: usize,
    process: WatchedProcess,
}

pub struct Peers {
    rank: usize,
    own_slot: usize,
    table: PeerTable,
    status: StatusSegment,
    /// The ranks of this machine, by slot.
    local_ranks: Vec<usize>,
    /// By rank. `None` for those of other machines.
    locals: Vec<Option<LocalRank>>,
    /// Whether this rank has published its failure. Several threads publish its report, and each
    /// holds this lock meanwhile.
    has_shown_failure: Mutex<bool>,
    remote: Option<RemotePeers>,
    /// Kept open by a world that can be tainted, so that ranks of other worlds reach its status
    /// through this process.
    segment: Option<Segment>,
}

/// On a clock that all processes of a machine share.
fn now() -> Duration {
    Duration::from_nanos(clock::nanoseconds())
}

impl Peers {
    /// Takes this rank's slot. `status` has one for each rank of its machine.
    pub fn new(rank: usize, table: PeerTable, status: StatusSegment) -> Self {
        let local_ranks = table.local_ranks(rank);
        let mut locals = vec![None; table.size()];
        for (slot, &peer) in local_ranks.iter().enumerate() {
            let process = table.peer(peer).process.watch();
            locals[peer] = Some(LocalRank { slot, process });
        }
        let peers = Self {
            rank,
            own_slot: locals[rank].expect("a rank is on its own machine").slot,
            table,
            status,
            local_ranks,
            locals,
            has_shown_failure: Mutex::default(),
            remote: None,
            segment: None,
        };
        peers.own().advance(RankState::Present);
        peers
    }

    fn absent_ranks(&self) -> impl Iterator<Item = usize> {
        self.local_ranks()
            .filter(|&peer| self.state(peer) == Some(RankState::Absent))
    }

    /// Waits for the machine's other ranks to take their slots, or until `check` errs.
    pub fn await_local_ranks(
        &self,
        deadline: &Deadline,
        check: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let attempt = || Ok(self.absent_ranks().next().is_none().then_some(()));
        wait::until_checked(Awaited::Peer, JOIN_CHECK_INTERVAL, attempt, |_| {
            check()?;
            // A dead rank's record vanishes from the store, so those that have not read it never
            // come.
            let has_exited = |&peer: &usize| self.table.peer(peer).process.has_exited();
            if let Some(peer) = self.local_ranks().find(has_exited) {
                let peer = peer + 1;
                return Err(error!(
                    PeerLost,
                    "rank {peer} exited while the ranks were meeting"
                ));
            }
            if deadline.has_passed() {
                let absent = name_ranks(&self.absent_ranks().collect::<Vec<_>>());
                let seconds = deadline.seconds();
                return Err(error!(
                    Timeout,
                    "{absent} came but did not join within {seconds} s"
                ));
            }
            Ok(())
        })
    }

    pub fn table(&self) -> &PeerTable {
        &self.table
    }

    /// For a world with ranks on other machines.
    pub fn set_remote(&mut self, remote: RemotePeers) {
        self.status
            .taint()
            .set_poll_interval(remote.poll_interval());
        self.remote = Some(remote);
    }

    /// Lets other worlds taint this one. It costs a file descriptor.
    pub fn keep_reachable(&mut self, segment: Segment) {
        self.segment = Some(segment);
    }

    /// `None` if no store joins this world's machines.
    pub fn remote(&self) -> Option<&RemotePeers> {
        self.remote.as_ref()
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn local_ranks(&self) -> impl Iterator<Item = usize> {
        self.local_ranks.iter().copied()
    }

    pub fn remote_ranks(&self) -> Vec<usize> {
        (0..self.locals.len())
            .filter(|&peer| self.locals[peer].is_none())
            .collect()
    }

    #[inline]
    fn local(&self, rank: usize) -> Option<&LocalRank> {
        self.locals.get(rank)?.as_ref()
    }

    #[inline]
    fn slot(&self, rank: usize) -> Option<&Slot> {
        Some(&self.status.slots()[self.local(rank)?.slot])
    }

    #[inline]
    fn own(&self) -> &Slot {
        &self.status.slots()[self.own_slot]
    }

    /// `None` if either end of the lane is on another machine.
    #[inline]
    fn counter(&self, rank: usize, lane: Lane) -> Option<&Counter> {
        let lane_by_slot = match lane {
            Lane::Collectives => lane,
            Lane::SendsTo(peer) => Lane::SendsTo(self.local(peer)?.slot),
            Lane::ReceivesFrom(peer) => Lane::ReceivesFrom(self.local(peer)?.slot),
        };
        Some(self.slot(rank)?.finished(lane_by_slot))
    }

    /// `None` for a rank of another machine.
    pub fn state(&self, rank: usize) -> Option<RankState> {
        self.slot(rank).map(Slot::state)
    }

    /// Tells the peers that this rank takes no further part, in calls or in a roll call.
    pub fn withdraw(&self) {
        self.own().advance(RankState::Left);
        self.own().ballot.withdraw();
        if let Some(remote) = &self.remote {
            remote.close();
        }
    }

    /// For a rank whose launch has stalled. It spares the others from asking the kernel about it.
    pub(super) fn show_waiting(&self) {
        self.own().set_last_inspection(now());
    }

    /// Whether a rank of this machine has just shown that it runs, in a world so large that this
    /// is worth going by.
    pub(super) fn is_seen_waiting(&self, rank: usize) -> bool {
        let is_recent = |slot: &Slot| now().abs_diff(slot.last_inspection()) < 2 * LONGEST_TICK;
        self.local_ranks.len() > MAX_RANKS_ALWAYS_LOOKED_AT
            && self.slot(rank).is_some_and(is_recent)
    }

    pub(super) fn status(&self) -> &StatusSegment {
        &self.status
    }

    /// A rank of another machine counts as running.
    pub fn health(&self, rank: usize) -> Health {
        self.local(rank)
            .map_or(Health::Running, |local| local.process.health())
    }

    /// `None` for a rank of another machine.
    pub fn process_id(&self, rank: usize) -> Option<libc::pid_t> {
        Some(self.local(rank)?.process.process.id as libc::pid_t)
    }

    /// How many calls of a lane `rank` is known to have finished.
    pub(super) fn finished(&self, rank: usize, lane: Lane) -> u64 {
        self.counter(rank, lane).map_or(0, Counter::get)
    }

    #[inline]
    pub(super) fn set_finished(&self, lane: Lane, number: u64) {
        if let Some(counter) = self.counter(self.rank, lane) {
            counter.set(number);
        }
    }

    /// Drops a report that one thread took before this rank's failure, if another has shown that
    /// failure since.
    pub(super) fn publish(&self, report: &Report, audience: Audience) {
        let has_shown_failure = self.has_shown_failure.lock();
        if *has_shown_failure && report.failure().is_none() {
            return;
        }
        self.own().write_report(report);
        if audience == Audience::AllMachines
            && let Some(remote) = &self.remote
        {
            remote.publish(self.rank, report);
        }
    }

    /// Shows a report with this rank's failure to every machine. The store gets only the first.
    pub(super) fn publish_failure(&self, report: &Report) {
        let mut has_shown_failure = self.has_shown_failure.lock();
        self.own().write_report(report);
        // Before the state, which makes other ranks fail and publish that in turn.
        if !*has_shown_failure && let Some(remote) = &self.remote {
            remote.publish_failure(self.rank, report);
        }
        *has_shown_failure = true;
        self.own().advance(RankState::Failed);
    }

    /// `None` for a rank of another machine.
    pub(super) fn report(&self, rank: usize) -> Option<Report> {
        self.slot(rank)?.read_report()
    }

    /// Marks this rank as tainted, and every rank of this machine that has calls queued behind this
    /// world's. Gives the longest interval at which the other machines of those worlds poll.
    pub(super) fn taint(&self) -> Duration {
        taint::spread(&self.status, self.own_slot)
    }

    #[inline]
    pub(super) fn is_any_tainted(&self) -> bool {
        self.status.taint().is_set()
    }

    /// False for a rank of another machine.
    pub(super) fn is_tainted(&self, rank: usize) -> bool {
        self.slot(rank).is_some_and(|slot| slot.taint.is_set())
    }

    /// `None` for a world that cannot be tainted.
    pub(super) fn slot_address(&self) -> Option<SlotAddress> {
        Some(SlotAddress::new(self.segment.as_ref()?, self.own_slot))
    }

    /// Lists this process's slot in another world as tainted by whatever taints this world.
    pub(super) fn set_dependent(&self, index: usize, address: Option<SlotAddress>) {
        if let Some(proc_id) = self.table.peer(self.rank).process.proc_id {
            self.own().taint.set_dependent(index, proc_id, address);
        }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.withdraw();
    }
}
