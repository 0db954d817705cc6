//! The memory that is registered with a communicator.
//!
//! A tensor is made a symmetric *window* where NCCL can make one, or else a registered *buffer*,
//! which is the older and slower way. Where neither works on every rank, it is ordinary memory.
//!
//! Dropping a tensor calls nothing here, since NCCL may then wait for other processes. Its memory
//! stays registered until a later tensor is made, when the ranks find out which ones all of them
//! have dropped, or until the communicator ends.
//!
//! <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/usage/bufferreg.html>

use std::sync::Arc;
use std::time::Duration;

use nccl_sys::Version;
use parking_lot::Mutex;

use super::abandon::run_abandonably;
use super::block::Block;
use super::raw_comms::{NcclRegistration, RawComms, RegistrationKind};
use super::watchdog::Watchdog;
use crate::device::cuda::{Heap, launch_lock};
use crate::error::Result;
use crate::transport::AllGather;

/// Windows came with 2.27. But until this version their kernels do not heed an abort, so that a
/// lost peer would hang the GPU for good.
const WINDOWS_SINCE: Version = Version(2, 29, 7);

/// One registered tensor, with a block and a registration for each rank held here.
struct Entry {
    blocks: Vec<Arc<Block>>,
    registrations: Vec<NcclRegistration>,
}

/// Every rank has the same entries, in the order in which they were made.
#[derive(Default)]
pub struct Registry(Mutex<Vec<Entry>>);

impl Registry {
    /// A bit for each entry, which is set if this process has finished with it.
    fn unused(&self) -> Vec<u64> {
        let entries = self.0.lock();
        let mut words = vec![0; entries.len().div_ceil(64)];
        for (index, entry) in entries.iter().enumerate() {
            words[index / 64] |=
                u64::from(entry.blocks.iter().all(Block::is_unused)) << (index % 64);
        }
        words
    }

    /// Deregisters and forgets the entries whose index `is_chosen`.
    ///
    /// # Safety
    /// `comms` are this registry's, have not ended, and are used by no other thread. No unfinished
    /// call has a chosen entry's memory.
    unsafe fn remove(&self, comms: &RawComms, is_chosen: impl Fn(usize) -> bool) -> Result<()> {
        let mut entries = self.0.lock();
        for index in (0..entries.len()).rev().filter(|&index| is_chosen(index)) {
            // After an error the entry stays, so that its memory outlasts the communicator.
            let registrations = std::mem::take(&mut entries[index].registrations);
            // SAFETY: they are these communicators', and no call is using their memory.
            unsafe { comms.deregister(registrations) }?;
            entries.remove(index);
        }
        Ok(())
    }

    /// For a communicator that is about to be destroyed. After an abort, NCCL has done this itself.
    ///
    /// # Safety
    /// `comms` are this registry's, have not ended, and have no call in flight on any thread.
    pub unsafe fn deregister_all(&self, comms: &RawComms) {
        for entry in self.0.lock().iter_mut() {
            // SAFETY: they are these communicators', which are idle. What fails here is left to the
            // destroy.
            let _ = unsafe { comms.deregister(std::mem::take(&mut entry.registrations)) };
        }
    }

    /// For a communicator that has ended. Frees the memory whose tensors have gone, which waits for
    /// the GPU.
    pub fn clear(&self) {
        let entries = std::mem::take(&mut *self.0.lock());
        let Some(first) = entries.first() else {
            return;
        };
        let heaps: Vec<_> = first.blocks.iter().map(|block| block.heap()).collect();
        for block in entries.iter().flat_map(|entry| &entry.blocks) {
            block.drop_alias();
        }
        drop(entries);
        for heap in heaps {
            heap.free_retired();
        }
    }
}

/// A registered block of `bytes` from each of `heaps`, which are those of the ranks held here. All
/// ranks ask together, and all get `None` where ordinary memory must do.
pub fn allocate_registered(
    watchdog: &Arc<Watchdog>,
    heaps: &[&'static Heap],
    bytes: usize,
    all_gather: AllGather,
) -> Result<Option<Vec<Arc<Block>>>> {
    let library = watchdog.comms.library;
    // Only a block's own GPU can reach its alias.
    let needs_peer_access = heaps.len() > 1 && library.touches_peer_buffers();
    if !library.api.can_register() || needs_peer_access {
        return Ok(None);
    }
    remove_unused(watchdog, all_gather)?;
    for heap in heaps {
        heap.free_retired();
    }

    let holds_for_all = |holds: bool| -> Result<bool> {
        Ok(all_gather(&[holds.into()])?.iter().all(|&word| word != 0))
    };
    let allocate = |&heap| {
        let progress = watchdog.monitor.progress.clone();
        Block::new(library, heap, bytes, progress, watchdog.spans_processes())
    };
    let blocks: Result<Vec<_>> = heaps.iter().map(allocate).collect();
    if !holds_for_all(blocks.is_ok())? {
        return Ok(None);
    }
    let blocks = blocks?;

    for kind in [RegistrationKind::Window, RegistrationKind::Buffer] {
        if kind == RegistrationKind::Window && library.api.version < WINDOWS_SINCE {
            continue;
        }
        if holds_for_all(register(watchdog, &blocks, kind)?)? {
            if kind == RegistrationKind::Window {
                watchdog.comms.record_window();
            }
            return Ok(Some(blocks));
        }
        in_nccl(watchdog, |watchdog| {
            let count = watchdog.registry.0.lock().len();
            // SAFETY: `in_nccl` has the communicators to itself, and no call has had the memory.
            unsafe {
                watchdog
                    .registry
                    .remove(&watchdog.comms, |index| index + 1 == count)
            }
        })?;
    }
    drop(blocks);
    for heap in heaps {
        heap.free_retired();
    }
    Ok(None)
}

/// Adds an entry, and says whether every rank held here has its registration.
fn register(
    watchdog: &Arc<Watchdog>,
    blocks: &[Arc<Block>],
    kind: RegistrationKind,
) -> Result<bool> {
    let blocks = blocks.to_vec();
    in_nccl(watchdog, move |watchdog| {
        // SAFETY: `in_nccl` has the communicators to itself, and the entry keeps the blocks. It
        // does so after an error too, since NCCL may have registered some.
        let outcome = unsafe { watchdog.comms.register(&blocks, kind) };
        let (registrations, outcome) = match outcome {
            Ok(registrations) => {
                let is_complete = registrations.len() == blocks.len();
                (registrations, Ok(is_complete))
            }
            Err(error) => (Vec::new(), Err(error)),
        };
        watchdog.registry.0.lock().push(Entry {
            blocks,
            registrations,
        });
        outcome
    })
}

/// Removes the entries that every rank has finished with.
fn remove_unused(watchdog: &Arc<Watchdog>, all_gather: AllGather) -> Result<()> {
    let mut unused = watchdog.registry.unused();
    if unused.is_empty() {
        return Ok(());
    }
    for of_rank in all_gather(&unused)?.chunks(unused.len()) {
        for (word, other) in unused.iter_mut().zip(of_rank) {
            *word &= other;
        }
    }
    if unused.iter().all(|&word| word == 0) {
        return Ok(());
    }
    in_nccl(watchdog, move |watchdog| {
        let is_unused = |index: usize| unused[index / 64] >> (index % 64) & 1 == 1;
        // SAFETY: `in_nccl` has the communicators to itself, and no rank has work on that memory.
        unsafe { watchdog.registry.remove(&watchdog.comms, is_unused) }
    })
}

/// Runs `task` with the communicators to itself, on a thread that can be given up: NCCL waits for
/// its peers on sockets there, with no deadline. An error fails the communicator, since those peers
/// may be waiting still.
fn in_nccl<T: Send + 'static>(
    watchdog: &Arc<Watchdog>,
    task: impl FnOnce(&Watchdog) -> Result<T> + Send + 'static,
) -> Result<T> {
    const TASK: &str = "register the tensor";
    let monitor = &watchdog.monitor;
    let for_thread = watchdog.clone();
    let exclusively = move || {
        for_thread.while_connecting(|| {
            let _launching = (for_thread.comms.held_ranks() > 1).then(launch_lock);
            let _in_use = for_thread.begin_use()?;
            task(&for_thread)
        })
    };
    // A communicator cannot be aborted while that thread is inside NCCL, so none of its kernels may
    // be running.
    let outcome = watchdog
        .wait_for(monitor.last_begun())
        .and_then(|()| run_abandonably(exclusively, |waited| monitor.check_setup(waited, TASK)));
    outcome.map_err(|error| {
        // NCCL sees a lost peer as a broken socket, and cannot name it.
        let cause = monitor.check_setup(Duration::ZERO, TASK).err();
        monitor.fail_and_raise(cause.unwrap_or(error))
    })
}
