//! Tensors, collectives and communicators behind the Lua module `nccl`. Nothing here knows Lua.
//!
//! Imports point one way: `comm -> transport -> rendezvous, collective -> tensor -> device`.
//! Ranks and indexes are 0-based here, and 1-based in every message.

pub mod collective;
pub mod comm;
pub mod device;
pub mod error;
pub mod launcher;
pub mod rendezvous;
pub mod settings;
pub mod tensor;
pub mod transport;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
