//! What becomes of NCCL's communicators when the process exits.
//!
//! Exiting tears down CUDA's runtime, which crashes the process if a thread is still using it. So
//! the exit waits for the watchdogs, though never for good.

use std::sync::Arc;
use std::time::Duration;

use super::teardown;
use super::watchdog::Watchdog;
use crate::bootstrap::close_stores_at_exit;
use crate::exit_list::ExitList;
use crate::{error, stdio, wait};

/// How long an exiting process lets NCCL deliver what its finished calls have sent.
const EXIT_GRACE: Duration = Duration::from_secs(3);
/// How long, before that, it waits for each kernel that is slow to notice an abort.
const SLOW_ABORT_GRACE: Duration = Duration::from_secs(60);

/// The communicators with other processes, which the exit ends.
static SPANNING: ExitList<Watchdog> = ExitList::new(end_spanning);
/// Those within this process. No peer waits for them, so only the ones that are already ending
/// matter.
static LOCAL: ExitList<Watchdog> = ExitList::new(await_local);

pub fn register(watchdog: &Arc<Watchdog>) {
    if watchdog.spans_processes() {
        close_stores_at_exit();
        SPANNING.add(watchdog);
    } else {
        LOCAL.add(watchdog);
    }
}

/// Whether this process has a communicator with other processes, whose kernels anything on the GPU
/// may be behind.
pub fn any_spans_processes() -> bool {
    SPANNING.is_any_alive()
}

/// Those of this process's communicators with other processes.
pub fn watchdogs() -> Vec<Arc<Watchdog>> {
    SPANNING.alive()
}

extern "C" fn end_spanning() {
    let watchdogs = watchdogs();
    for watchdog in &watchdogs {
        watchdog.catch_up();
        if watchdog.monitor.oldest_open().is_some() {
            watchdog
                .monitor
                .fail(error!(Closed, "its process exited with the call in flight"));
        }
        watchdog.close();
    }
    watchdogs
        .iter()
        .for_each(|watchdog| await_slow_kernels(watchdog));
    await_releases(&watchdogs);
}

extern "C" fn await_local() {
    // `end_spanning` waits for these too, after it has ended the kernels that they may be behind.
    if !SPANNING.has_handler() {
        await_releases(&[]);
    }
}

/// Waits for those of `spanning`, and of the communicators within this process that are ending.
fn await_releases(spanning: &[Arc<Watchdog>]) {
    let local = LOCAL.alive();
    let spanning = || spanning.iter().filter(|watchdog| watchdog.awaits_release());
    // An abort of a spanning one can fail more of these at any time.
    let local = || {
        let ending = local.iter().filter(|watchdog| watchdog.is_ending());
        ending.filter(|watchdog| watchdog.awaits_release())
    };
    wait::at_most(EXIT_GRACE, || {
        // A release waits until the program destroys its own graphs, and it is too late for that.
        spanning().count() == 0 && local().all(|watchdog| watchdog.graphs.has_program_capture())
    });
    if spanning().chain(local()).count() > 0 {
        teardown::keep_exit_status();
    }
}

/// Each queued kernel must notice the abort for itself.
fn await_slow_kernels(watchdog: &Watchdog) {
    if !watchdog.comms.library.aborts_slowly() {
        return;
    }
    let marks = &watchdog.marks;
    let has_kernels = || watchdog.awaits_release() && !marks.are_all_written();
    while has_kernels() {
        // A launcher may end the process during the wait.
        stdio::flush_all();
        let passed = marks.last_passed();
        let has_moved = || marks.last_passed() > passed || !has_kernels();
        wait::at_most(SLOW_ABORT_GRACE, has_moved);
        if !has_moved() {
            return;
        }
    }
}
