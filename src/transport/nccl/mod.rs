//! Collectives through NVIDIA's NCCL.
//!
//! The communicators are blocking ones, which launch at full speed. Deadlines come from a
//! [`watchdog`], and from making the calls that may connect on a thread that can be
//! [abandoned](abandon).

mod abandon;
mod average;
mod bindings;
mod block;
mod compare;
mod config;
mod connect;
mod exit;
mod graphs;
mod group;
mod library;
mod listener;
mod marks;
mod passes;
mod raw_comms;
mod registry;
mod teardown;
mod warm_shapes;
mod watchdog;

use std::cell::OnceCell;
use std::sync::Arc;

pub use config::NcclConfig;
use connect::Connection;
pub use library::Library;
use nccl_sys::UniqueId;
use smallvec::SmallVec;

use super::{AllGather, GpuLaunch, Replay};
use crate::collective::Ranks;
use crate::device::Device;
use crate::device::cuda::Gpu;
use crate::error::Result;
use crate::memory::Memory;
use crate::monitor::Monitor;
use crate::refuse;
use crate::wait::spin_briefly;

pub struct NcclTransport {
    monitor: Arc<Monitor>,
    /// One for each rank held here.
    devices: Vec<Device>,
    compares_calls: bool,
    config: NcclConfig,
    connection: OnceCell<Connection>,
}

impl NcclTransport {
    pub(super) fn new(
        monitor: Arc<Monitor>,
        ranks: &Ranks,
        compares_calls: bool,
        config: NcclConfig,
    ) -> Self {
        Self {
            monitor,
            devices: ranks.devices.clone(),
            compares_calls,
            config,
            connection: OnceCell::new(),
        }
    }

    fn gpus(&self) -> Vec<&'static Gpu> {
        self.devices
            .iter()
            .filter_map(|device| device.gpu())
            .collect()
    }

    /// Connects to the other processes that have this id.
    pub(super) fn connect_to(&self, id: UniqueId) -> Result<()> {
        let connection = Connection::open(&self.monitor, id, self.gpus(), self.config.clone())?;
        self.connection.get_or_init(|| connection);
        Ok(())
    }

    /// Unless it is connected already, all its ranks are in this process, and it makes their id
    /// itself.
    #[inline]
    pub(super) fn connect(&self) -> Result<()> {
        if self.connection.get().is_some() {
            return Ok(());
        }
        let id = {
            let _context = self.gpus()[0].enter()?;
            Library::get()?.unique_id()?
        };
        self.connect_to(id)
    }

    #[inline]
    fn connection(&self) -> &Connection {
        self.connection
            .get()
            .expect("a transport that is connected")
    }

    #[inline]
    pub(super) fn needs_explicit_order(&self) -> bool {
        !self.connection().is_ordered_by_nccl
    }

    #[inline]
    pub(super) fn compares_calls(&self) -> bool {
        self.compares_calls
    }

    pub(super) fn handles(&self) -> Vec<usize> {
        self.connection().watchdog.comms.handles()
    }

    pub(super) fn catch_up(&self) {
        if let Some(connection) = self.connection.get() {
            connection.watchdog.catch_up();
        }
    }

    pub(super) fn drain(&self) {
        if let Some(connection) = self.connection.get() {
            // The monitor keeps the failure.
            let _ = connection.watchdog.wait_for(self.monitor.last_begun());
        }
    }

    pub(super) fn has_abandoned_launch(&self) -> bool {
        self.connection
            .get()
            .is_some_and(|connection| connection.watchdog.is_connecting())
    }

    /// Registered memory for each rank held here. All processes get `None` where ordinary memory
    /// must do.
    pub(super) fn allocate_registered(
        &self,
        bytes: usize,
        all_gather: AllGather,
    ) -> Result<Option<Vec<Arc<Memory>>>> {
        self.connect()?;
        let heaps: Vec<_> = self
            .devices
            .iter()
            .filter_map(|device| device.heap())
            .collect();
        let Some(blocks) =
            registry::allocate_registered(&self.connection().watchdog, &heaps, bytes, all_gather)?
        else {
            return Ok(None);
        };
        let mut memories = Vec::new();
        for (&device, block) in self.devices.iter().zip(blocks) {
            // SAFETY: the block has that many bytes, on this device's GPU.
            memories.push(unsafe { Memory::of_registered_block(device, block, bytes) });
        }
        Ok(Some(memories))
    }

    pub(super) fn check_can_capture(&self) -> Result<()> {
        if self.compares_calls {
            refuse!("under check a call waits for its peers, and so cannot be captured");
        }
        if self.connection.get().is_none() {
            refuse!(
                "NCCL cannot connect during a capture: call nccl.createCommunicators before it"
            );
        }
        Ok(())
    }

    /// Makes the hidden calls of a check, and gives the launch as a member of an NCCL group.
    #[inline]
    fn prepare<'a>(&'a self, launch: &GpuLaunch<'a>) -> Result<group::Member<'a>> {
        let connection = self.connection();
        if self.compares_calls {
            compare::compare(
                connection,
                launch.sequence(),
                launch.calls(),
                self.devices[0],
            )?;
        }
        Ok(group::Member {
            connection,
            launch: *launch,
        })
    }

    /// Starts the launch, and waits a moment for it. False if its streams must still be waited for:
    /// asking the driver costs microseconds for each stream, even one that is done.
    pub(super) fn start_and_spin(&self, launch: &GpuLaunch) -> Result<bool> {
        group::launch(&[self.prepare(launch)?])?;
        self.connection().watchdog.marks.queue(launch)?;
        Ok(self.spin(launch))
    }

    /// Waits a moment for a launch that has started. False if that was not enough.
    #[inline]
    pub(super) fn spin(&self, launch: &GpuLaunch) -> bool {
        let marks = &self.connection().watchdog.marks;
        spin_briefly(|| marks.last_passed() >= launch.sequence())
    }

    /// For a stretch that has run before. `moves_bytes` is whether any of its calls does.
    pub(super) fn suits_graphs(&self, moves_bytes: bool) -> bool {
        let Some(connection) = self.connection.get() else {
            return false;
        };
        let watchdog = &connection.watchdog;
        // A check makes calls of its own before each launch, and reads their results.
        !self.compares_calls
            && graphs::are_safe(watchdog, &self.gpus())
            && (moves_bytes || watchdog.spans_processes())
    }

    /// # Safety
    /// `launch` is of the replay's stretch, and its streams have the use of the methods' buffers
    /// too.
    #[inline]
    pub(super) unsafe fn start_replay(&self, launch: &GpuLaunch, replay: &Replay) -> Result<()> {
        let watchdog = &self.connection().watchdog;
        // SAFETY: the launch is of that stretch, and its streams may use all of its buffers.
        unsafe { graphs::launch(watchdog, launch, replay) }?;
        watchdog.marks.queue(launch)
    }
}

/// Adds the launches, together, to the graphs that the program is capturing.
pub(super) fn capture_group(launches: &[(&NcclTransport, GpuLaunch)]) -> Result<()> {
    if launches.is_empty() {
        return Ok(());
    }
    let mut members = Vec::new();
    for &(transport, launch) in launches {
        let connection = transport.connection();
        connection.watchdog.graphs.record_program_capture();
        members.push(group::Member { connection, launch });
    }
    group::capture(&members)
}

/// Starts the launches together.
#[inline]
pub(super) fn start_group(launches: &mut [(&NcclTransport, GpuLaunch)]) -> Result<()> {
    if launches.is_empty() {
        return Ok(());
    }
    // A check waits for its peers, so all ranks must make the checks in one order.
    launches.sort_by_key(|(transport, _)| transport.connection().sort_key);
    let mut members = SmallVec::<[_; 1]>::new();
    for (transport, launch) in launches.iter() {
        members.push(transport.prepare(launch)?);
    }
    group::launch(&members)?;
    for (transport, launch) in launches.iter() {
        transport.connection().watchdog.marks.queue(launch)?;
    }
    Ok(())
}
