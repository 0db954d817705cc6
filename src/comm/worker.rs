//! A thread that runs a communicator's queued launches in host memory, in order.

use std::sync::mpsc::{SyncSender, sync_channel};

use crate::error;
use crate::error::{Error, Result};

/// Launches that may be queued before the next one waits.
const QUEUE: usize = 128;

type Job = Box<dyn FnOnce() + Send>;

/// When it is dropped, the thread finishes the queue and ends.
pub struct Worker {
    jobs: SyncSender<Job>,
    process: u32,
}

impl Worker {
    pub fn start() -> Result<Self> {
        let (sender, jobs) = sync_channel::<Job>(QUEUE);
        let thread =
            std::thread::Builder::new().name("nccl-worker".into()).spawn(|| jobs.into_iter().for_each(|job| job()));
        thread
            .map(|_| Self { jobs: sender, process: std::process::id() })
            .map_err(|cause| Error::io("start a thread", cause))
    }

    /// A fork copies the queue but not the thread.
    pub fn check_process(&self) -> Result<&Self> {
        if self.process == std::process::id() {
            return Ok(self);
        }
        Err(error!(
            Unavailable,
            "this process was forked after the communicator started its thread, so it cannot queue work"
        ))
    }

    pub fn push(&self, job: impl FnOnce() + Send + 'static) {
        self.jobs.send(Box::new(job)).expect("the thread outlives its sender");
    }
}
