//! Calls that NCCL may never return from, on threads that can be given up.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{TryRecvError, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::teardown;
use crate::error::Result;
use crate::fork::OriginProcess;
use crate::monitor::TICK;
use crate::wait::{self, Awaited};
use crate::{error, stdio, threads};

/// By this age a call has usually done its own setting up, and only waits for its peers on a socket.
const SETTLED: Duration = Duration::from_secs(3);
/// On a busy GPU that takes longer, so a call of any age gets this long after it is given up. It is
/// within the time that our launcher leaves a rank.
const LAST_CHANCE: Duration = Duration::from_secs(2);

struct Abandoned {
    thread: JoinHandle<()>,
    settled_at: Instant,
    /// A forked child has none of its parent's threads.
    origin: OriginProcess,
}

static ABANDONED: Mutex<Vec<Abandoned>> = Mutex::new(Vec::new());
static HAS_ABANDONED: AtomicBool = AtomicBool::new(false);

/// Registers [`let_settle`] again as the exit begins. NCCL and CUDA register handlers of their own
/// as they start, which the abandoned thread may do at any time, and the latest runs first.
struct SettleFirst;

impl Drop for SettleFirst {
    fn drop(&mut self) {
        if HAS_ABANDONED.load(Relaxed) {
            settle_at_exit();
        }
    }
}

thread_local! {
    /// `exit` drops its thread's locals before it runs any handler.
    static SETTLE_FIRST: SettleFirst = const { SettleFirst };
}

fn settle_at_exit() {
    // SAFETY: the module is never unloaded.
    unsafe { libc::atexit(let_settle) };
}

/// Exiting tears down CUDA's runtime, which can crash under a thread that is still loading kernels
/// through it.
extern "C" fn let_settle() {
    let abandoned = std::mem::take(&mut *ABANDONED.lock());
    for Abandoned {
        thread,
        settled_at,
        origin,
    } in abandoned
    {
        if !origin.is_inherited() {
            // A launcher may end the process during the wait.
            stdio::flush_all();
            wait::at_most(settled_at.saturating_duration_since(Instant::now()), || {
                thread.is_finished()
            });
            if !thread.is_finished() {
                teardown::keep_exit_status();
            }
        }
    }
}

/// Runs `task` on a thread of its own, and gives it up when `check`, which is told the time waited,
/// errs.
pub fn run_abandonably<T: Send + 'static>(
    task: impl FnOnce() -> Result<T> + Send + 'static,
    check: impl FnMut(Duration) -> Result<()>,
) -> Result<T> {
    // Its first use takes the dynamic loader's lock, which the task may later be stuck with.
    let _ = SETTLE_FIRST.try_with(|_| ());
    let started = Instant::now();
    let (sender, receiver) = channel();
    let thread = threads::spawn("nccl-connect", move || {
        // If the task has been given up, its result is dropped here.
        let _ = sender.send(task());
    })?;
    let take_outcome = || match receiver.try_recv() {
        Ok(outcome) => Ok(Some(outcome)),
        Err(TryRecvError::Empty) => Ok(None),
        Err(TryRecvError::Disconnected) => {
            Err(error!(Nccl, "the thread that was calling NCCL ended"))
        }
    };
    match wait::until_checked(Awaited::Peer, TICK, take_outcome, check) {
        Ok(outcome) => outcome,
        Err(error) => {
            ABANDONED.lock().push(Abandoned {
                thread,
                settled_at: (started + SETTLED).max(Instant::now() + LAST_CHANCE),
                origin: OriginProcess::default(),
            });
            HAS_ABANDONED.store(true, Relaxed);
            // This covers an exit from another thread, which does not drop this thread's locals.
            settle_at_exit();
            Err(error)
        }
    }
}
