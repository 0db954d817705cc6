//! The ways that bytes move between ranks, and the watch that turns a stall into an error.

mod journal;
pub mod local;
pub mod nccl;
mod report;
pub mod shm;
mod watch;

pub use watch::{TICK, Watch};
