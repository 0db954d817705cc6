//! Captures a stretch's NCCL calls in graphs, and launches those.
//!
//! All ranks of a call must capture it, or none. So whether a run is captured depends only on what
//! ranks that plan alike have in common, and never on the mode or the memory.
//!
//! <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/usage/cudagraph.html>

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::abandon::run_abandonably;
use super::group::await_room;
use super::library::GroupState;
use super::passes::Pass;
use super::watchdog::Watchdog;
use crate::device::cuda::{Gpu, launch_lock};
use crate::error::Result;
use crate::transport::GpuLaunch;
use crate::transport::replay::{Graphs, Replay, Source};

/// With several ranks in the process, a graph has at most this many steps. A launch that filled the
/// driver's queue would wait for its own kernels, which wait for the next rank's launch.
const STEPS_PER_GRAPH: usize = 128;

/// Whether graphs of this communicator run, and end at an abort. Its ranks here are on `gpus`.
pub fn are_safe(watchdog: &Watchdog, gpus: &[&Gpu]) -> bool {
    let library = watchdog.comms.library;
    // NCCL keeps that order for a whole GPU, so one rank's graph would wait for all of another's.
    let is_taken = |index: usize| {
        gpus[..index]
            .iter()
            .any(|gpu| gpu.ordinal == gpus[index].ordinal)
    };
    if library.orders_launches() && (1..gpus.len()).any(is_taken) {
        return false;
    }
    library.has_safe_graphs() && !may_use_network(watchdog)
}

/// A graph hands its network operations to NCCL's proxy thread only as it runs, through a pool of
/// 2,048. A failure ends that thread, and once the pool is used up the graph waits for it for good,
/// even after an abort (`ncclLocalOpAppend` in NCCL's proxy.cc).
fn may_use_network(watchdog: &Watchdog) -> bool {
    let may_span_machines = match &watchdog.monitor.peers {
        Some(peers) => peers.table().machine_count() > 1,
        // Ranks that met through an id alone do not know where the others are.
        None => watchdog.spans_processes(),
    };
    may_span_machines
        || watchdog
            .comms
            .library
            .is_told_to_use_network(watchdog.spans_processes())
}

/// # Safety
/// `launch` is of the replay's stretch, and its streams have the use of the methods' buffers too.
#[inline]
pub unsafe fn launch(watchdog: &Arc<Watchdog>, launch: &GpuLaunch, replay: &Replay) -> Result<()> {
    await_room(watchdog, launch)?;
    let is_first = replay.graphs.is_empty();
    if is_first {
        capture_abandonably(watchdog, launch, replay).map_err(|error| watchdog.explain(error))?;
    }
    let has_several_ranks = launch.streams().len() > 1;
    let _launching = has_several_ranks.then(launch_lock);
    let _in_use = watchdog.begin_use()?;
    if is_first && has_several_ranks {
        // Setting a graph up may wait for the GPU, so it must not come between two ranks' launches.
        replay.graphs.upload(launch.streams())?;
    }
    // SAFETY: these are the graphs of the launch's stretch, and `_in_use` keeps the communicators
    // that they name from ending.
    unsafe { replay.graphs.launch(launch) }
}

/// Captures on a thread that can be given up. NCCL registers buffers with its peers then, and may
/// connect. The launch is open meanwhile, so the watchdog keeps the deadline.
#[cold]
fn capture_abandonably(
    watchdog: &Arc<Watchdog>,
    launch: &GpuLaunch,
    replay: &Replay,
) -> Result<()> {
    // A communicator cannot be aborted while that thread is inside NCCL, so none of its kernels may
    // be running.
    watchdog.wait_for(launch.sequence() - 1)?;
    let gpus: Vec<_> = launch.streams().iter().map(|stream| stream.gpu).collect();
    let (source, graphs) = (replay.source.clone(), replay.graphs.clone());
    let for_thread = watchdog.clone();
    let task =
        move || for_thread.while_connecting(|| capture(&for_thread, &source, &gpus, &graphs));
    run_abandonably(task, |_| watchdog.monitor.check_failure())
}

fn capture(
    watchdog: &Watchdog,
    source: &Source,
    gpus: &[&'static Gpu],
    graphs: &Arc<Graphs>,
) -> Result<()> {
    let has_several_ranks = gpus.len() > 1;
    let steps_per_graph = if has_several_ranks {
        STEPS_PER_GRAPH / Pass::most(watchdog.comms.library)
    } else {
        usize::MAX
    };
    let _launching = has_several_ranks.then(launch_lock);
    // Held throughout, since an abort would wait for the graphs that are still being captured.
    let _in_use = watchdog.begin_use()?;
    let comms = &watchdog.comms;
    let enqueue = |step: &GpuLaunch| {
        let _context = gpus[0].push_context()?;
        for pass in Pass::all_for(comms.library, step.calls().iter()) {
            // SAFETY: `_in_use` keeps the communicators from ending.
            let state = comms
                .library
                .group(|| unsafe { comms.enqueue(step, pass) })?;
            if state == GroupState::InProgress {
                // SAFETY: `_in_use` keeps the communicators from ending, and other threads
                // from using them.
                unsafe { comms.await_group("ncclGroupEnd") }?;
            }
        }
        Ok(())
    };
    let captured = source.capture(gpus, steps_per_graph, false, |steps| {
        steps.iter().try_for_each(enqueue)
    })?;
    graphs.set(captured);
    watchdog.graphs.add(graphs);
    Ok(())
}

/// The graphs that have a communicator's calls. NCCL does not finish destroying or aborting it
/// until all of them are gone, and a plan may live much longer.
#[derive(Default)]
pub struct CapturedGraphs {
    of_plans: Mutex<Vec<Weak<Graphs>>>,
    /// Whether the program has captured a call itself. Only it can destroy that graph.
    has_program_capture: AtomicBool,
    has_plan_capture: AtomicBool,
}

impl CapturedGraphs {
    fn add(&self, graphs: &Arc<Graphs>) {
        self.has_plan_capture.store(true, Relaxed);
        let mut all = self.of_plans.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(graphs));
    }

    pub fn record_program_capture(&self) {
        self.has_program_capture.store(true, Relaxed);
    }

    pub fn has_program_capture(&self) -> bool {
        self.has_program_capture.load(Relaxed)
    }

    /// Whether there has ever been one. NCCL lets go of a graph some time after it is destroyed.
    pub fn has_had_any(&self) -> bool {
        self.has_plan_capture.load(Relaxed) || self.has_program_capture()
    }

    /// Destroys those of plans.
    pub fn destroy(&self) {
        let all = std::mem::take(&mut *self.of_plans.lock());
        for graphs in all.iter().filter_map(Weak::upgrade) {
            graphs.destroy();
        }
    }

    /// Destroys them on another thread while `abort` runs. Doing so first could block, behind a
    /// thread that is in the driver and waits for the kernel that only the abort ends.
    pub fn destroy_during(&self, abort: impl FnOnce()) {
        if self.of_plans.lock().is_empty() {
            return abort();
        }
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("nccl-graphs".into());
            if thread.spawn_scoped(scope, || self.destroy()).is_err() {
                self.destroy();
            }
            abort();
        });
    }
}
