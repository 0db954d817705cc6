//! Passes on the ranks' output a line at a time, each behind its rank.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::signals::block_broken_pipe;
use crate::threads;
use crate::wait;

/// A longer line is broken, so that a rank cannot make the launcher grow.
const LONGEST_LINE: u64 = 1 << 20;
/// How long a thread sleeps on its pipe before it looks whether the ranks have ended.
const POLL_TIMEOUT: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 100_000_000,
};

/// A thread for each pipe, so that a slow reader of our output never delays the supervisor.
/// Dropping it waits until what the ranks wrote has been passed on.
#[derive(Default)]
pub struct Relay {
    threads: Vec<JoinHandle<io::Result<()>>>,
    ranks_ended: Arc<AtomicBool>,
}

impl Relay {
    pub fn add(
        &mut self,
        rank: usize,
        pipe: OwnedFd,
        sink: impl Write + Send + 'static,
    ) -> io::Result<()> {
        let source = Source {
            pipe: pipe.into(),
            ranks_ended: Arc::clone(&self.ranks_ended),
            bytes_left: None,
        };
        let thread = threads::start("nccl-relay", move || {
            // The last lines are written once signals have their old meaning again.
            block_broken_pipe();
            copy_lines(rank, source, sink)
        })?;
        self.threads.push(thread);
        Ok(())
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.ranks_ended.store(true, Ordering::Release);
        for thread in self.threads.drain(..) {
            // A thread whose reader had gone closed its pipe, which is how the rank would have
            // found out by itself.
            let _ = thread.join();
        }
    }
}

/// A pipe that ends with the ranks, even if something that they started still holds it open.
struct Source {
    pipe: File,
    ranks_ended: Arc<AtomicBool>,
    /// What remains of the bytes that the pipe held when the ranks had ended.
    bytes_left: Option<u64>,
}

impl Source {
    /// `None` if the pipe stays empty for a while.
    fn try_read(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        if self.ranks_ended.load(Ordering::Acquire) {
            return self.read_remainder(buffer).map(Some);
        }
        let mut pipes = [PollFd::new(&self.pipe, PollFlags::IN)];
        if poll(&mut pipes, Some(&POLL_TIMEOUT))? == 0 {
            return Ok(None);
        }
        self.pipe.read(buffer).map(Some)
    }

    fn read_remainder(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let bytes_left = match self.bytes_left {
            Some(bytes_left) => bytes_left,
            None => rustix::io::ioctl_fionread(&self.pipe)?,
        };
        let count = (&self.pipe).take(bytes_left).read(buffer)?;
        self.bytes_left = Some(bytes_left - count as u64);
        Ok(count)
    }
}

impl Read for Source {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        wait::until_io(|| self.try_read(buffer))
    }
}

fn copy_lines(rank: usize, source: impl Read, mut sink: impl Write) -> io::Result<()> {
    let mut source = BufReader::new(source);
    loop {
        let mut line = format!("[{}] ", rank + 1).into_bytes();
        let count = source
            .by_ref()
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)?;
        if count == 0 {
            return Ok(());
        }
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        sink.write_all(&line)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copied(input: &[u8]) -> Vec<u8> {
        let mut output = Vec::new();
        copy_lines(1, input, &mut output).unwrap();
        output
    }

    #[test]
    fn every_line_gets_its_rank_and_an_end() {
        assert_eq!(copied(b"a\n\n\xff\0b"), b"[2] a\n[2] \n[2] \xff\0b\n");
        assert_eq!(copied(b""), b"");
        assert!(copied(&vec![b'x'; LONGEST_LINE as usize + 1]).ends_with(b"x\n[2] x\n"));
    }

    #[test]
    fn a_pipe_that_stays_open_is_emptied_and_left() {
        let (source, mut writer) = io::pipe().unwrap();
        let (mut reader, sink) = io::pipe().unwrap();
        let mut relay = Relay::default();
        relay.add(0, source.into(), sink).unwrap();
        writer.write_all(b"last words").unwrap();
        drop(relay);
        assert_eq!(io::read_to_string(&mut reader).unwrap(), "[1] last words\n");
    }
}
