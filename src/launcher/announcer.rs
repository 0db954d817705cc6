//! The launcher's own messages.

use std::io;
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

use super::signals::block_broken_pipe;
use crate::stdio::Stream;
use crate::threads;

/// Writes on a thread, so that a stderr that nobody reads never delays the supervisor. Dropping it
/// waits until everything has been said.
pub struct Announcer {
    /// The queue of lines, and the thread that writes them. `None` only during the drop.
    writer: Option<(Sender<String>, JoinHandle<()>)>,
}

impl Announcer {
    pub fn start() -> io::Result<Announcer> {
        let (sender, lines) = channel::<String>();
        let thread = threads::start("nccl-announcer", || {
            // A closed stderr must not replace the job's status, even once signals have their old
            // meaning again.
            block_broken_pipe();
            for line in lines {
                // There is nowhere else to say that standard error cannot be written.
                let _ = Stream::Stderr.write_all(line.as_bytes());
            }
        })?;
        Ok(Announcer {
            writer: Some((sender, thread)),
        })
    }

    pub fn say(&self, message: &str) {
        if let Some((sender, _)) = &self.writer {
            let _ = sender.send(format!("lua-nccl run: {message}\n"));
        }
    }
}

impl Drop for Announcer {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.writer.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}
