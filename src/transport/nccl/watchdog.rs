//! A thread for each NCCL communicator, which keeps its deadline and releases it at the end.
//!
//! An NCCL kernel waits for its peers for good, and so does every thread that waits for its stream.
//! The one way out is `ncclCommAbort` from another thread, which makes the kernel quit. So no wait
//! on a stream has a deadline of its own. The watchdog goes through three phases:
//!
//! 1. **Patrol.** At each tick it reads the [marks](super::marks), and completes the launches that
//!    the streams have passed. If the oldest open launch is the same as at the last tick, it has
//!    the monitor inspect that launch, and asks NCCL for errors on its own threads. This ends when
//!    the communicator has failed, here or on any other thread, or is closed with nothing in
//!    flight.
//! 2. **Announce.** An abort lets other ranks' kernels finish with wrong data. So if launches are in
//!    flight, it first taints this machine's ranks, and gives the [listeners](super::listener) of
//!    other machines time to hear of it.
//! 3. **Release.** It waits until no other thread is inside NCCL, and then aborts the communicator,
//!    or destroys it if it has not failed. Either may wait for other processes, which is why the
//!    program's thread never does it. Both wait for the [graphs](super::graphs) that have its
//!    calls, so it destroys those too.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::graphs::CapturedGraphs;
use super::listener::{Listener, POLLS_OF_GRACE};
use super::marks::Marks;
use super::raw_comms::RawComms;
use super::registry::Registry;
use crate::device::contain_panic;
use crate::device::cuda::{Gpu, LAUNCHING};
use crate::error::{Error, Result};
use crate::interrupt;
use crate::monitor::{Monitor, Pacing, TICK};
use crate::threads;
use crate::wait::{self, Awaited, Stopwatch};

/// A launch that holds the communicator this long is blocked in the driver, behind the stalled
/// kernel.
const BLOCKED_LAUNCH: Duration = Duration::from_millis(500);

pub struct Watchdog {
    pub monitor: Arc<Monitor>,
    pub comms: RawComms,
    pub marks: Marks,
    pub graphs: CapturedGraphs,
    pub registry: Registry,
    /// Held around every launch, so that the communicator is not released under it.
    in_use: Mutex<()>,
    /// Whether a launch is on a thread of its own, where NCCL may be stuck connecting and cannot be
    /// aborted.
    is_connecting: AtomicBool,
    is_closing: Mutex<bool>,
    closed: Condvar,
    has_released: AtomicBool,
    was_found_failed: AtomicBool,
}

impl Watchdog {
    pub fn start(
        monitor: Arc<Monitor>,
        comms: RawComms,
        gpu: &'static Gpu,
    ) -> Result<(Arc<Self>, JoinHandle<()>)> {
        let marks = Marks::new(gpu, comms.held_ranks())?;
        let verifier: Weak<Monitor> = Arc::downgrade(&monitor);
        monitor.progress.set_verifier(verifier);
        let listener = Listener::start(&monitor)?;
        let watchdog = Arc::new(Self {
            monitor,
            comms,
            marks,
            graphs: CapturedGraphs::default(),
            registry: Registry::default(),
            in_use: Mutex::new(()),
            is_connecting: AtomicBool::new(false),
            is_closing: Mutex::new(false),
            closed: Condvar::new(),
            has_released: AtomicBool::new(false),
            was_found_failed: AtomicBool::new(false),
        });
        let for_thread = watchdog.clone();
        let thread = threads::spawn("nccl-watchdog", move || for_thread.run(listener))?;
        Ok((watchdog, thread))
    }

    #[inline]
    pub fn spans_processes(&self) -> bool {
        self.comms.held_ranks() < self.monitor.size
    }

    /// Keeps the communicator from being released until the guard is dropped. Errs if it has
    /// failed.
    #[inline]
    pub fn begin_use(&self) -> Result<MutexGuard<'_, ()>> {
        let in_use = self.in_use.lock();
        self.monitor.check_failure()?;
        Ok(in_use)
    }

    pub fn is_connecting(&self) -> bool {
        self.is_connecting.load(Acquire)
    }

    pub fn set_connecting(&self, is_connecting: bool) {
        self.is_connecting.store(is_connecting, Release);
    }

    /// Runs `task`, which may be stuck inside NCCL for good.
    pub fn while_connecting<T>(&self, task: impl FnOnce() -> T) -> T {
        self.set_connecting(true);
        let outcome = task();
        self.set_connecting(false);
        outcome
    }

    fn has_released(&self) -> bool {
        self.has_released.load(Acquire)
    }

    /// Whether it is yet to be released, and can be. One that is stuck connecting cannot.
    pub fn awaits_release(&self) -> bool {
        !self.has_released() && !self.is_connecting()
    }

    /// Whether it has failed or been closed, so that its thread will release it.
    pub fn is_ending(&self) -> bool {
        self.monitor.progress.failure().is_some() || *self.is_closing.lock()
    }

    /// True the first time that it is asked after a failure. An abort that never ends then delays
    /// only one new communicator.
    pub fn is_newly_failed(&self) -> bool {
        self.monitor.progress.failure().is_some() && !self.was_found_failed.swap(true, Relaxed)
    }

    /// Completes the launches that the streams have passed.
    pub fn catch_up(&self) {
        self.monitor.complete(self.marks.last_passed());
    }

    /// Waits until launch `sequence` has finished. Errs as soon as the communicator has failed.
    #[inline]
    pub fn wait_for(&self, sequence: u64) -> Result<()> {
        wait::until(Awaited::OwnWork, |_| {
            if self.monitor.progress.finished() < sequence {
                self.catch_up();
            }
            let has_finished = self.monitor.progress.finished() >= sequence;
            self.monitor.check_failure()?;
            Ok(has_finished.then_some(()))
        })
    }

    /// Lets the thread release the communicator, once its queued work has ended.
    pub fn close(&self) {
        *self.is_closing.lock() = true;
        self.closed.notify_all();
    }

    /// NCCL sees a lost peer as a broken socket. Given a moment, the monitor can say which rank it
    /// was.
    pub fn explain(&self, error: Error) -> Error {
        if self.monitor.peers.is_some() {
            std::thread::sleep(TICK);
        }
        match self.monitor.find_lost_rank() {
            Ok(()) => error,
            Err(fault) => fault.into(),
        }
    }

    fn run(&self, listener: Option<Listener>) {
        if let Err(error) = contain_panic(|| self.patrol()) {
            self.monitor.fail(error);
        }
        self.announce_abort(listener);
        self.release();
    }

    /// Returns once the communicator has failed, or is closed and has nothing in flight.
    fn patrol(&self) -> Result<()> {
        let mut watched_launch = None;
        let mut stalled_for = Stopwatch::start();
        let mut last_reported = 0;
        loop {
            let was_closing = *self.is_closing.lock();
            self.catch_up();
            let oldest_open = self.monitor.oldest_open();
            if self.monitor.progress.failure().is_some() || (was_closing && oldest_open.is_none()) {
                return Ok(());
            }
            if let Some(sequence) = oldest_open
                && oldest_open == watched_launch
            {
                self.inspect(sequence, stalled_for.elapsed())?;
            } else {
                watched_launch = oldest_open;
                stalled_for = Stopwatch::start();
                // A peer that stalls in a call which this rank has finished differently finds it in
                // the report.
                let finished = self.monitor.progress.finished();
                if finished != last_reported {
                    last_reported = finished;
                    self.monitor.publish_report();
                }
            }
            let mut is_closing = self.is_closing.lock();
            if *is_closing == was_closing {
                self.closed.wait_for(&mut is_closing, TICK);
            }
        }
    }

    fn inspect(&self, sequence: u64, stalled_for: Duration) -> Result<()> {
        interrupt::check(stalled_for)?;
        self.monitor.inspect(sequence, stalled_for, Pacing::Free)?;
        let in_use = self.in_use.try_lock();
        // A launch on a non-blocking communicator asks NCCL for itself, and two threads must not.
        if in_use.is_none() && self.comms.is_non_blocking() {
            return Ok(());
        }
        // SAFETY: only this thread ends the communicators, and it has not yet.
        let outcome = unsafe { self.comms.check_async_error() };
        drop(in_use);
        outcome.map_err(|error| self.explain(error))
    }

    /// Makes the other ranks fail before an abort lets wrong data reach them.
    fn announce_abort(&self, listener: Option<Listener>) {
        if self.monitor.progress.failure().is_none() || self.monitor.oldest_open().is_none() {
            return;
        }
        let longest_poll = self.monitor.taint();
        if let Some(listener) = &listener {
            listener.post_notice();
        }
        // The watchdogs of the other tainted communicators post their own notices meanwhile.
        std::thread::sleep(longest_poll * POLLS_OF_GRACE);
    }

    /// Waits until no launch is inside NCCL, which an abort requires. `None` if there is no way to
    /// end one.
    fn exclude_launches(&self) -> Option<MutexGuard<'_, ()>> {
        if self.is_connecting() {
            return Some(self.in_use.lock());
        }
        if let Some(unused) = self.in_use.try_lock_for(BLOCKED_LAUNCH) {
            return Some(unused);
        }
        // After a revoke, the abort would not wait for graphs, and would free what they still use.
        if self.graphs.has_had_any() {
            return None;
        }
        // SAFETY: only this thread ends the communicators, and it has not yet.
        let is_revoked = unsafe { self.comms.revoke() };
        is_revoked.then(|| self.in_use.lock())
    }

    fn release(&self) {
        let has_failed = self.monitor.progress.failure().is_some();
        if has_failed {
            self.monitor.publish_failure();
        } else {
            self.monitor.leave();
        }
        let _unused = self.exclude_launches();
        // Freeing waits for the GPU, so it must not come between the launches of this process's
        // other ranks. But the lock cannot be held until the program destroys a graph of its own.
        let has_program_capture = self.graphs.has_program_capture();
        let launching = if self.spans_processes() || has_program_capture {
            None
        } else if has_failed {
            // An abort cannot insist on the lock, whose holder may be waiting for the stalled
            // kernel.
            LAUNCHING.try_lock_for(BLOCKED_LAUNCH)
        } else {
            Some(LAUNCHING.lock())
        };
        // SAFETY: a launch checks for a failure under `in_use`, and a closed communicator makes
        // none. Without a revoke, only the abort frees a launch that is blocked in the
        // driver. That launch leaves NCCL as soon as the kernels quit, which the abort waits for
        // before it frees.
        unsafe {
            if has_failed {
                self.graphs.destroy_during(|| self.comms.abort());
            } else {
                self.graphs.destroy();
                // A replay may still be running. The destroy waits for that, and then deregisters.
                if !has_program_capture {
                    self.registry.deregister_all(&self.comms);
                }
                self.comms.destroy();
            }
        }
        drop(launching);
        self.registry.clear();
        self.has_released.store(true, Release);
    }
}
