//! Starting the module's background threads.
//!
//! A new thread allocates a loaded library's thread-local data at its first use, and glibc ends the
//! process if that fails. So a thread starts only with room to spare, and is waited for until it
//! has its data.

use std::io;
use std::sync::mpsc::sync_channel;
use std::thread::{Builder, JoinHandle};

use memmap2::MmapMut;

use crate::error::{Error, Result};

/// Rust's default.
const STACK_BYTES: usize = 2 << 20;
/// What malloc maps when its heap cannot grow.
const SPARE_BYTES: usize = 1 << 20;

/// `name` is what a debugger and `top` show.
pub fn spawn<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> Result<JoinHandle<T>> {
    start(name, body).map_err(|cause| Error::io("start a thread", cause))
}

/// As [`spawn`], with the system's own error.
pub fn start<T: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    drop(MmapMut::map_anon(STACK_BYTES + SPARE_BYTES)?);
    let (started, has_started) = sync_channel(1);
    let builder = Builder::new().name(name.into()).stack_size(STACK_BYTES);
    let thread = builder.spawn(move || {
        let _ = started.send(());
        body()
    })?;
    let _ = has_started.recv();
    Ok(thread)
}
