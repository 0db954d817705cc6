//! Launches the calls of one or more communicators between `ncclGroupStart` and `ncclGroupEnd`.
//!
//! <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/usage/groups.html>

use std::time::Duration;

use smallvec::SmallVec;

use super::abandon::run_abandonably;
use super::connect::Connection;
use super::library::GroupState;
use super::passes::{Pass, Passes};
use super::watchdog::Watchdog;
use crate::device::cuda::launch_lock;
use crate::error::Result;
use crate::monitor::Monitor;
use crate::transport::GpuLaunch;

/// Kernels that may be unfinished before the next launch waits. The driver's own queue, which
/// blocks, is longer.
const MAX_IN_FLIGHT: usize = 128;

/// One communicator's launch in a group.
pub struct Member<'a> {
    pub connection: &'a Connection,
    pub launch: GpuLaunch<'a>,
}

/// What of a member NCCL needs. Unlike a connection, a watchdog can go to another thread.
#[derive(Clone, Copy)]
struct Submission<'a> {
    watchdog: &'a Watchdog,
    launch: GpuLaunch<'a>,
}

/// Waits until the communicator has few enough launches in flight for this one to join them.
#[inline]
pub fn await_room(watchdog: &Watchdog, launch: &GpuLaunch) -> Result<()> {
    let most = MAX_IN_FLIGHT / Pass::most(watchdog.comms.library);
    watchdog.wait_for(launch.sequence().saturating_sub(most as u64))
}

pub fn launch(members: &[Member]) -> Result<()> {
    let mut may_connect = false;
    let mut submissions = SmallVec::<[Submission; 1]>::new();
    for &Member { connection, launch } in members {
        let watchdog = &*connection.watchdog;
        await_room(watchdog, &launch)?;
        if watchdog.spans_processes() {
            may_connect |= connection.warm_shapes.borrow_mut().insert(launch.calls());
        }
        submissions.push(Submission { watchdog, launch });
    }
    let passes = passes_of(members);
    let outcome = if may_connect {
        connect_and_enqueue(members, &passes)
    } else {
        passes
            .iter()
            .try_for_each(|&pass| enqueue(&submissions, pass))
    };
    outcome.map_err(|mut error| {
        for submission in &submissions {
            error = submission.watchdog.explain(error);
        }
        error
    })
}

/// For streams that the program is capturing. NCCL registers buffers with its peers then, and may
/// connect. No launch is open, so this keeps its own deadline.
pub fn capture(members: &[Member]) -> Result<()> {
    let last_begun = |member: &Member| member.connection.watchdog.monitor.last_begun();
    let check = |monitor: &Monitor, waited| monitor.check_setup(waited, "capture the call");
    for pass in passes_of(members) {
        enqueue_abandonably(members, pass, last_begun, check)?;
    }
    Ok(())
}

#[inline]
fn passes_of(members: &[Member]) -> Passes {
    let calls = members.iter().flat_map(|member| member.launch.calls());
    Pass::all_for(members[0].connection.watchdog.comms.library, calls)
}

#[cold]
fn connect_and_enqueue(members: &[Member], passes: &[Pass]) -> Result<()> {
    let previous = |member: &Member| member.launch.sequence() - 1;
    // The watchdogs keep the deadline.
    let check = |monitor: &Monitor, _| monitor.check_failure();
    for &pass in passes {
        enqueue_abandonably(members, pass, previous, check)?;
        // No abort could end these kernels while a later pass is stuck connecting.
        if pass == Pass::Collectives {
            for stream in members.iter().flat_map(|member| member.launch.streams()) {
                stream.synchronize()?;
            }
        }
    }
    Ok(())
}

fn enqueue(submissions: &[Submission], pass: Pass) -> Result<()> {
    let has_several_ranks = submissions
        .iter()
        .any(|submission| submission.launch.streams().len() > 1);
    let _launching = has_several_ranks.then(launch_lock);
    let mut in_use = SmallVec::<[_; 1]>::new();
    for submission in submissions {
        in_use.push(submission.watchdog.begin_use()?);
    }
    let _context = submissions[0].launch.streams()[0].gpu.push_context()?;
    let state = submissions[0].watchdog.comms.library.group(|| {
        for submission in submissions {
            // SAFETY: `in_use` keeps the communicators from ending.
            unsafe { submission.watchdog.comms.enqueue(&submission.launch, pass) }?;
        }
        Ok(())
    })?;
    // What is queued on the streams next must come after the kernels.
    if state == GroupState::InProgress {
        for submission in submissions {
            // SAFETY: `in_use` keeps the communicators from ending, and other threads from using
            // them.
            unsafe { submission.watchdog.comms.await_group("ncclGroupEnd") }?;
        }
    }
    Ok(())
}

/// Launches from a thread that can be given up, since NCCL may stall there for good while it
/// connects. `previous` gives the number of the launch before a member's, and `check` ends the
/// wait.
#[cold]
fn enqueue_abandonably(
    members: &[Member],
    pass: Pass,
    previous: impl Fn(&Member) -> u64,
    check: impl Fn(&Monitor, Duration) -> Result<()>,
) -> Result<()> {
    let mut owned = Vec::new();
    for member @ Member { connection, launch } in members {
        let watchdog = connection.watchdog.clone();
        // A communicator cannot be aborted while that thread is inside NCCL, so none of its kernels
        // may be running.
        watchdog.wait_for(previous(member))?;
        owned.push((watchdog, launch.to_detached()));
    }
    let task = move || {
        let submissions: Vec<_> = owned
            .iter()
            .map(|(watchdog, detached)| Submission {
                watchdog,
                // SAFETY: the original lives while this thread is waited for. If the thread is
                // given up, its copies of the calls keep the buffers allocated, the queue keeps the
                // streams, and the failure has declared the outputs unspecified.
                launch: unsafe { detached.as_launch() },
            })
            .collect();
        for submission in &submissions {
            submission.watchdog.set_connecting(true);
        }
        let outcome = enqueue(&submissions, pass);
        for submission in &submissions {
            submission.watchdog.set_connecting(false);
        }
        outcome
    };
    run_abandonably(task, |waited| {
        members
            .iter()
            .try_for_each(|member| check(&member.connection.watchdog.monitor, waited))
    })
}
