//! How far a communicator's queued calls have come, and waiting for one of them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use smallvec::SmallVec;

use super::cuda::Event;
use crate::error;
use crate::error::{Error, Result};
use crate::fork::Birth;
use crate::handoff::Level;
use crate::stopwatch::pause;

/// A communicator's launches are numbered from 1, and finish in that order. After a failure all later ones fail.
#[derive(Default)]
pub struct Progress {
    /// The last launch that no longer touches its buffers.
    pub(crate) finished: Level,
    /// The last launch that was sound, and what went wrong after it.
    failure: OnceLock<(u64, Error)>,
    reported: AtomicBool,
    pub(crate) birth: Birth,
}

impl Progress {
    /// Fails every launch that has not finished. The first failure stands.
    pub fn fail(&self, error: Error) {
        self.failure.get_or_init(|| (self.finished.get(), error));
    }

    #[inline]
    pub fn failure(&self) -> Option<&Error> {
        self.failure.get().map(|(_, error)| error)
    }

    fn failure_of(&self, serial: u64) -> Option<&Error> {
        self.failure.get().filter(|(sound, _)| serial > *sound).map(|(_, error)| error)
    }

    /// How launch `serial` ended.
    #[inline]
    pub fn outcome(&self, serial: u64) -> Result<()> {
        self.failure_of(serial).map_or(Ok(()), |error| {
            self.mark_reported();
            Err(error.clone())
        })
    }

    pub fn is_reported(&self) -> bool {
        self.reported.load(Relaxed)
    }

    /// Notes that the program has been told of the failure, and returns whether that is news.
    pub fn mark_reported(&self) -> bool {
        !self.reported.swap(true, Relaxed)
    }
}

/// The end of one launch.
pub struct Fence {
    progress: Arc<Progress>,
    serial: u64,
    /// One for each stream of a launch on GPUs. With none, a thread finishes it.
    events: SmallVec<[Event; 1]>,
    /// Whether the events have been seen to pass. Asking the driver again costs a microsecond.
    passed: AtomicBool,
}

impl Fence {
    pub fn new(progress: &Arc<Progress>, serial: u64, events: SmallVec<[Event; 1]>) -> Arc<Self> {
        Arc::new(Self { progress: progress.clone(), serial, events, passed: AtomicBool::new(false) })
    }

    pub fn events(&self) -> &[Event] {
        &self.events
    }

    pub fn belongs_to(&self, progress: &Arc<Progress>) -> bool {
        Arc::ptr_eq(&self.progress, progress)
    }

    /// Whether passing this fence means having passed `other`.
    pub fn covers(&self, other: &Fence) -> bool {
        self.belongs_to(&other.progress) && self.serial >= other.serial
    }

    /// Waits for the launch to end, well or not. False if the deadline comes first.
    pub fn pass(&self, deadline: Option<Instant>) -> Result<bool> {
        if self.events.is_empty() {
            if self.progress.birth.is_inherited() && self.progress.finished.get() < self.serial {
                self.progress.fail(error!(Unavailable, "work that was queued before a fork runs only in the parent"));
                self.progress.finished.raise(u64::MAX);
            }
            return Ok(self.progress.finished.wait(self.serial, deadline));
        } else if self.passed.load(Relaxed) {
            return Ok(true);
        }
        let start = Instant::now();
        for event in &self.events {
            let Some(deadline) = deadline else {
                event.synchronize()?;
                continue;
            };
            while !event.is_done()? {
                if Instant::now() >= deadline {
                    return Ok(false);
                }
                pause(start.elapsed());
            }
        }
        self.passed.store(true, Relaxed);
        Ok(true)
    }

    /// Waits, and raises the launch's failure.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<bool> {
        Ok(self.pass(deadline)? && self.progress.outcome(self.serial).map(|()| true)?)
    }

    /// Waits, and raises the launch's failure unless the program has been told of it.
    pub fn settle(&self) -> Result<()> {
        self.pass(None)?;
        match self.failure() {
            Some(error) if self.progress.mark_reported() => Err(error.clone()),
            _ => Ok(()),
        }
    }

    fn failure(&self) -> Option<&Error> {
        self.progress.failure_of(self.serial)
    }

    /// The failure of a launch that has ended, unless the program has been told of it.
    pub fn unseen_failure(&self) -> Result<()> {
        self.failure().filter(|_| !self.progress.is_reported()).cloned().map_or(Ok(()), Err)
    }

    /// Whether [`Fence::settle`] would neither wait nor raise.
    pub fn is_settled(&self) -> bool {
        self.pass(Some(Instant::now())).unwrap_or(false) && self.unseen_failure().is_ok()
    }
}
