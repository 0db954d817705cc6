//! Vector loops over host memory, on threads.

pub mod elementwise;
pub mod index;
mod non_temporal;
pub mod pointwise;
pub mod staged;
mod threads;
pub mod transfer;
mod usage;

pub use threads::{spread, thread_count};
pub use usage::usage;
