//! The monitor's part in keeping the wrong data of an abort from passing for a result.
//! [`taint`](super::taint) says why there is such data.

use std::sync::Arc;
use std::time::Duration;

use super::remote::RemoteView;
use super::snapshot::{Depth, Snapshot};
use super::{Monitor, Peers, diagnosis};

impl Monitor {
    /// Makes `dependent` fail if launch `sequence` does. False if it is too late for that, or there
    /// are too many.
    pub fn add_dependent(&self, sequence: u64, dependent: &Arc<Monitor>) -> bool {
        let peers = self.peers.as_ref();
        if !self.dependents.add(peers, dependent, sequence) {
            return false;
        }
        // Looked at afterwards, so that a failure which is not seen here sees the new entry.
        let is_sound =
            self.progress.failure().is_none() && !peers.is_some_and(Peers::is_any_tainted);
        if !is_sound {
            self.dependents.release(peers, self.progress.last_sound());
        }
        is_sound
    }

    /// For a communicator that has failed with launches in flight, before they are aborted: fails
    /// everything on this machine that their wrong data can reach. Gives the longest poll interval
    /// of the worlds that it reaches.
    pub fn taint(self: &Arc<Self>) -> Duration {
        // The peers put a taint without a failure down to another communicator.
        self.publish_failure();
        self.dependents
            .release(self.peers.as_ref(), self.progress.last_sound());
        let mut longest_poll = Duration::ZERO;
        let mut reached = vec![self.clone()];
        let mut next = 0;
        while let Some(monitor) = reached.get(next).cloned() {
            next += 1;
            if let Some(peers) = &monitor.peers {
                longest_poll = longest_poll.max(peers.taint());
            }
            let Some(failure) = monitor.progress.failure() else {
                continue;
            };
            for dependent in monitor.dependents.all() {
                if !reached.iter().any(|known| Arc::ptr_eq(known, &dependent)) {
                    dependent.fail(
                        failure
                            .clone()
                            .about("an earlier call on another communicator failed:"),
                    );
                    reached.push(dependent);
                }
            }
        }
        longest_poll
    }

    /// Fails the communicator at the first launch up to `sequence` that a tainted rank may have
    /// reached.
    #[inline]
    pub fn check_taint(&self, sequence: u64) {
        if let Some(peers) = &self.peers
            && peers.is_any_tainted()
            && self.progress.failure().is_none()
        {
            self.fail_if_reached(peers, sequence);
        }
    }

    #[cold]
    fn fail_if_reached(&self, peers: &Peers, sequence: u64) {
        let open = self.recorder.lock().open_until(sequence);
        if open.is_empty() {
            return;
        }
        let snapshot = Snapshot::take(peers, &open, Depth::Full, RemoteView::default());
        for calls in open.chunk_by(|one, next| one.sequence == next.sequence) {
            if let Err(fault) = diagnosis::of_taint(&snapshot, calls) {
                let last_sound = calls[0].sequence - 1;
                self.complete_soundly(last_sound);
                self.progress.finish(last_sound);
                self.fail(fault.into());
                return;
            }
        }
    }

    /// Tells the other machines that this rank is about to abort.
    pub fn post_abort_notice(&self) {
        if let Some(remote) = self.remote_peers() {
            remote.post_abort_notice(self.rank, &self.report());
        }
    }

    /// Fails the communicator if some rank has said that it is about to abort.
    pub fn heed_abort_notice(&self) {
        if let Some((rank, report)) = self.remote_peers().and_then(|remote| remote.abort_notice()) {
            self.fail(diagnosis::of_abort_notice(rank, &report).into());
        }
    }
}
