//! The side channel of a world: a board for the ranks of this machine, and a store for the others.

use std::time::Duration;

use parking_lot::Mutex;

use super::board::{Board, Slot};
use super::process::Process;
use super::store::Store;
use super::{BoardFile, Health, Hello, Lane, MAX_LOCAL_RANKS, Standing, name_ranks};
use crate::error::{Error, Result};
use crate::handoff::Counter;
use crate::stopwatch::{Stopwatch, pause};
use crate::{error, refuse};

pub struct Peers {
    rank: usize,
    board: Board,
    /// For each rank of this machine, its slot and its process.
    locals: Vec<Option<(usize, Process)>>,
    store: Mutex<Option<Box<dyn Store>>>,
}

impl Peers {
    /// Joins this machine's board, and waits for its other ranks to do so.
    pub fn join(rank: usize, hellos: &[Hello], file: BoardFile, timeout: Duration) -> Result<Self> {
        let beside: Vec<_> =
            (0..hellos.len()).filter(|&peer| hellos[peer].process.is_beside(&hellos[rank].process)).collect();
        if beside.len() > MAX_LOCAL_RANKS {
            refuse!("{} ranks are on this machine, but the limit is {MAX_LOCAL_RANKS}", beside.len());
        }
        let mut locals = vec![None; hellos.len()];
        beside.iter().enumerate().for_each(|(slot, &peer)| locals[peer] = Some((slot, hellos[peer].process)));
        let board = file.map(&hellos[beside[0]]).map_err(|cause| match cause.kind() {
            std::io::ErrorKind::NotFound => {
                error!(PeerLost, "rank {} left while the ranks were meeting", beside[0] + 1)
            }
            _ => Error::io(format_args!("open the shared memory of rank {}", beside[0] + 1), cause),
        })?;
        let peers = Self { rank, board, locals, store: Mutex::default() };
        peers.own().advance(Standing::Present);

        let mut start = Stopwatch::start();
        loop {
            let is_absent = |peer: &usize| peers.standing(*peer) == Some(Standing::Absent);
            let absent: Vec<_> = beside.iter().copied().filter(is_absent).collect();
            if absent.is_empty() {
                break;
            } else if let Some(peer) = beside.iter().find(|&&peer| peers.health(peer) == Health::Gone)
                // A dead rank's hello vanishes, so those who have not read it never come. Once all are here, it may go.
                && absent.iter().any(is_absent)
            {
                return Err(error!(PeerLost, "rank {} exited while the ranks were meeting", peer + 1));
            } else if start.elapsed() >= timeout {
                return Err(error!(
                    Timeout,
                    "{} came but did not join within {} s",
                    name_ranks(&absent),
                    timeout.as_secs_f64()
                ));
            }
            pause(start.elapsed());
        }
        Ok(peers)
    }

    /// Keeps the store for reports, if there are other machines.
    pub fn keep_store(&self, mut store: Box<dyn Store>) {
        if self.remote_ranks().is_empty() {
            // All have read every hello, and a rank that is killed now cannot remove its own.
            (0..self.locals.len()).for_each(|rank| store.discard(&super::meeting::key(rank)));
        } else {
            *self.store.lock() = Some(store);
        }
    }

    pub fn remote_ranks(&self) -> Vec<usize> {
        (0..self.locals.len()).filter(|&peer| self.locals[peer].is_none()).collect()
    }

    /// The address of the room that [`BoardFile::create`] was asked for.
    #[inline]
    pub fn room(&self) -> usize {
        self.board.room()
    }

    #[inline]
    fn slot_index(&self, rank: usize) -> Option<usize> {
        self.locals[rank].as_ref().map(|(slot, _)| *slot)
    }

    #[inline]
    fn slot(&self, rank: usize) -> Option<&Slot> {
        self.slot_index(rank).map(|index| &self.board.slots()[index])
    }

    #[inline]
    fn own(&self) -> &Slot {
        self.slot(self.rank).expect("a rank is on its own machine")
    }

    #[inline]
    fn counter(&self, rank: usize, lane: Lane) -> Option<&Counter> {
        let lane = match lane {
            Lane::Collectives => lane,
            Lane::SendsTo(peer) => Lane::SendsTo(self.slot_index(peer)?),
            Lane::ReceivesFrom(peer) => Lane::ReceivesFrom(self.slot_index(peer)?),
        };
        Some(self.slot(rank)?.finished(lane))
    }

    /// `None` for a rank of another machine.
    pub fn standing(&self, rank: usize) -> Option<Standing> {
        self.slot(rank).map(Slot::standing)
    }

    /// A rank of another machine counts as running.
    pub fn health(&self, rank: usize) -> Health {
        self.locals[rank].map_or(Health::Running, |(_, process)| process.health())
    }

    /// `None` for a rank of another machine.
    pub fn process_id(&self, rank: usize) -> Option<libc::pid_t> {
        self.locals[rank].map(|(_, process)| process.id as libc::pid_t)
    }

    /// How many calls of a lane `rank` is known to have finished.
    pub fn finished(&self, rank: usize, lane: Lane) -> u64 {
        self.counter(rank, lane).map_or(0, Counter::get)
    }

    #[inline]
    pub fn set_finished(&self, lane: Lane, number: u64) {
        self.counter(self.rank, lane).inspect(|counter| counter.set(number));
    }

    /// Shows a report to this machine's ranks, and with `everywhere` to the others too.
    pub fn publish(&self, report: &[u8], everywhere: bool) {
        let mut store = self.store.lock();
        self.own().write_report(report);
        if let Some(store) = store.as_mut().filter(|_| everywhere) {
            // Reports only improve an error's text, so a store that is down is no failure.
            let _ = store.set(&format!("report.{}", self.rank), report);
        }
    }

    pub fn report(&self, rank: usize) -> Option<Vec<u8>> {
        match self.slot(rank) {
            Some(slot) => slot.read_report(),
            None => self.store.lock().as_mut()?.get(&format!("report.{rank}")).ok()?,
        }
    }

    pub fn announce(&self, standing: Standing) {
        self.own().advance(standing);
    }

    /// Takes this rank's records out of the store.
    pub fn close_store(&self) {
        self.store.lock().take();
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        self.announce(Standing::Left);
    }
}
