//! Spreads large loops over the cores. The pool starts at the first such loop.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon_core::{ThreadPool, ThreadPoolBuilder};
use rustix::process::{Resource, getrlimit};

use crate::fork::OriginProcess;

/// Bytes of traffic that pay for waking one more thread.
const BYTES_PER_THREAD: usize = 1 << 20;
/// Under `ulimit -v`, what it takes for one more thread. malloc sets 64 MiB aside for each, and most
/// of the limit must be left for tensors.
const ADDRESS_SPACE_PER_THREAD: u64 = 256 << 20;
/// Elements that a thread takes at a time. It is fixed, so that float sums do not depend on the
/// number of cores.
pub const PIECE: usize = 1 << 17;
/// The most pieces that are listed at a time, so that no such list grows with the data.
pub const ROUND: usize = 1 << 12;

/// How many threads a large loop runs on, the caller's included.
pub fn thread_count() -> usize {
    static COUNT: OnceLock<usize> = OnceLock::new();
    *COUNT.get_or_init(|| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let address_space = getrlimit(Resource::As).current.unwrap_or(u64::MAX);
        let affordable = 1 + address_space / ADDRESS_SPACE_PER_THREAD;
        cores.min(affordable.min(64) as usize)
    })
}

/// `None` where threads cannot be started, and in a process forked since they were: the caller then
/// does all the work.
fn pool() -> Option<&'static ThreadPool> {
    static POOL: OnceLock<(OriginProcess, Option<ThreadPool>)> = OnceLock::new();
    let builder = || {
        ThreadPoolBuilder::new()
            .num_threads(thread_count() - 1)
            .spawn_handler(|thread| crate::threads::start("nccl-loop", || thread.run()).map(drop))
    };
    let (origin, pool) = POOL.get_or_init(|| (OriginProcess::default(), builder().build().ok()));
    if origin.is_inherited() {
        return None;
    }
    pool.as_ref()
}

/// Whether `traffic` bytes are too few for a second thread.
#[inline]
pub fn is_small(traffic: usize) -> bool {
    traffic < 2 * BYTES_PER_THREAD
}

/// Calls `task` once for each index below `tasks`, which together move `traffic` bytes.
pub fn spread(tasks: usize, traffic: usize, task: &(dyn Fn(usize) + Sync)) {
    let threads = (traffic / BYTES_PER_THREAD).min(tasks).min(thread_count());
    let pool = if threads > 1 { pool() } else { None };
    let Some(pool) = pool else {
        for index in 0..tasks {
            task(index);
        }
        return;
    };
    let next = AtomicUsize::new(0);
    let work = || loop {
        let index = next.fetch_add(1, Relaxed);
        if index >= tasks {
            break;
        }
        task(index);
    };
    pool.in_place_scope(|scope| {
        // This thread is one of them.
        for _ in 1..threads {
            scope.spawn(|_| work());
        }
        work();
    });
}

/// Calls `task` for each piece of `count` elements.
pub fn spread_elements(count: usize, traffic: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    spread(count.div_ceil(PIECE), traffic, &|piece| {
        task(piece * PIECE..count.min((piece + 1) * PIECE))
    });
}
