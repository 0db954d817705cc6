//! The CUDA driver: GPUs, streams, memory and our kernels. Every call leaves the thread's context
//! as it was.

mod allocator;
mod block_cache;
mod driver;
pub mod elementwise;
mod fan_out;
mod gpu;
mod graph;
mod heap;
mod idle;
pub mod index;
mod kernels;
mod launch_lock;
mod mapping;
mod pinned;
mod pinned_block;
mod pointers;
mod program_capture;
mod ptx;
mod stream;
mod timestamp;
pub mod transfer;

pub use driver::{Probe, probe};
pub use gpu::{ContextGuard, Gpu};
pub use graph::{Capture, Graph};
pub use heap::Heap;
pub use launch_lock::{LAUNCHING, blocking_call_lock, launch_lock};
pub use mapping::{Alias, Mapping};
pub use pinned::Pinned;
pub use pinned_block::PinnedBlock;
pub use program_capture::{expect_captures, may_be_capturing};
pub use stream::{Event, Location, Priority, Stream, StreamHandle};
pub use timestamp::{DeviceClock, Timestamp};
