//! Making NCCL's communicators under a deadline, and letting them go.

use std::cell::RefCell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use nccl_sys::UniqueId;

use super::abandon::run_abandonably;
use super::raw_comms::RawComms;
use super::warm_shapes::WarmShapes;
use super::watchdog::Watchdog;
use super::{Library, NcclConfig, exit};
use crate::device::Table;
use crate::device::cuda::{Gpu, launch_lock};
use crate::error::Result;
use crate::monitor::Monitor;
use crate::wait;

/// How long the end of a communicator is waited for, if a graph of the program's may hold it up.
const RELEASE_PATIENCE: Duration = Duration::from_secs(3);
/// How long a new communicator waits for failed ones to be aborted. That mostly takes half a
/// second, but may wait for a peer that is stopped.
const ABORT_PATIENCE: Duration = Duration::from_secs(2);

pub struct Connection {
    pub watchdog: Arc<Watchdog>,
    watchdog_thread: Option<JoinHandle<()>>,
    pub warm_shapes: RefCell<WarmShapes>,
    /// The same on every rank, so that all can take several communicators in one order.
    pub sort_key: u64,
    /// Whether NCCL itself starts the kernels of different communicators in the order of their
    /// calls.
    pub is_ordered_by_nccl: bool,
}

impl Connection {
    /// Connects the ranks held here, one on each of `gpus`, to the rest of the monitor's world.
    pub fn open(
        monitor: &Arc<Monitor>,
        id: UniqueId,
        gpus: Vec<&'static Gpu>,
        config: NcclConfig,
    ) -> Result<Self> {
        let library = Library::get()?;
        // Peers with no abort to wait for are already using up their deadline.
        await_aborts(ABORT_PATIENCE.min(monitor.timeout / 4));
        let _launching = (gpus.len() > 1).then(launch_lock);
        if library.touches_peer_buffers() {
            for gpu in &gpus {
                for peer in &gpus {
                    Table::get()?.heap(gpu).grant_access(peer)?;
                }
            }
        }

        let (first_rank, size, task_gpus) = (monitor.rank, monitor.size, gpus.clone());
        let init = move || RawComms::init(library, id, &task_gpus, first_rank, size, &config);
        let comms = run_abandonably(init, |waited| monitor.check_connecting(waited));
        // NCCL sees a lost peer as a broken socket, and cannot name it.
        let comms =
            comms.map_err(|error| monitor.check_peers_can_connect().err().unwrap_or(error))?;

        let (watchdog, thread) = Watchdog::start(monitor.clone(), comms, gpus[0])?;
        exit::register(&watchdog);
        Ok(Self {
            watchdog,
            watchdog_thread: Some(thread),
            warm_shapes: RefCell::default(),
            sort_key: BuildHasherDefault::<DefaultHasher>::new().hash_one(id.0),
            is_ordered_by_nccl: library.orders_launches(),
        })
    }
}

/// An abort frees memory, which waits for every kernel on the GPU and holds up the driver meanwhile.
/// A new communicator's first launch could then be held inside NCCL with its kernel started, where
/// no abort may reach it. If its peer failed too, each would wait for the other for good.
fn await_aborts(patience: Duration) {
    let mut failed = exit::watchdogs();
    failed.retain(|watchdog| watchdog.is_newly_failed());
    wait::at_most(patience, || {
        !failed.iter().any(|watchdog| watchdog.awaits_release())
    });
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.watchdog.catch_up();
        self.watchdog.close();
        // Releasing waits for the GPU. A finalizer leaves that to the watchdog if it could mean
        // another process.
        if !exit::any_spans_processes()
            && let Some(thread) = self.watchdog_thread.take()
        {
            if self.watchdog.graphs.has_program_capture() {
                wait::at_most(RELEASE_PATIENCE, || thread.is_finished());
            } else {
                // The thread has turned any panic into the communicator's failure.
                let _ = thread.join();
            }
        }
    }
}
