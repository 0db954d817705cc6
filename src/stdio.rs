//! Standard output and error for the command, which inherits them in any state: non-blocking, full
//! or closed.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{LazyLock, Mutex};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::fstat;
use rustix::io::Errno;

use crate::file_limit;

static STDOUT_LOCK: Mutex<()> = Mutex::new(());
static STDERR_LOCK: Mutex<()> = Mutex::new(());

/// A pipe mixes long writes, so after `2>&1` both streams take one lock. Otherwise neither waits
/// for the other.
static ARE_ONE_FILE: LazyLock<bool> =
    LazyLock::new(|| match (fstat(io::stdout()), fstat(io::stderr())) {
        (Ok(stdout), Ok(stderr)) => {
            (stdout.st_dev, stdout.st_ino) == (stderr.st_dev, stderr.st_ino)
        }
        _ => false,
    });

#[derive(Clone, Copy, Debug)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "standard output",
            Self::Stderr => "standard error",
        }
    }

    /// Writes all of `bytes` with no other thread's between them, however long the reader takes.
    pub fn write_all(self, bytes: &[u8]) -> io::Result<()> {
        let _guard = self.lock().lock();
        file_limit::guard(|| match self {
            Self::Stdout => write_blocking(io::stdout().as_fd(), bytes),
            Self::Stderr => write_blocking(io::stderr().as_fd(), bytes),
        })
    }

    fn lock(self) -> &'static Mutex<()> {
        match self {
            Self::Stdout => &STDOUT_LOCK,
            Self::Stderr if *ARE_ONE_FILE => &STDOUT_LOCK,
            Self::Stderr => &STDERR_LOCK,
        }
    }
}

/// `O_NONBLOCK` is shared with whoever else has the file open, so this waits for room and leaves
/// the flag alone.
fn write_blocking(file: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(file, bytes) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => wait_for_room(file)?,
            // Whoever closed the stream with `>&-` wants no output.
            Err(Errno::BADF) => return Ok(()),
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

fn wait_for_room(file: BorrowedFd) -> io::Result<()> {
    match poll(&mut [PollFd::new(&file, PollFlags::OUT)], None) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

unsafe extern "C" {
    #[link_name = "stdin"]
    static C_STDIN: *mut libc::FILE;
    #[link_name = "stdout"]
    static C_STDOUT: *mut libc::FILE;
    fn ftrylockfile(stream: *mut libc::FILE) -> libc::c_int;
    fn funlockfile(stream: *mut libc::FILE);
}

/// Writes out what Lua's files hold, which C would do only at the very end of an exit.
///
/// That takes every stream's lock, and a thread that waits for input holds standard input's for
/// good. Only standard output is written out then.
pub fn flush_all() {
    // SAFETY: C's standard streams stay valid, and null means every stream.
    unsafe {
        if ftrylockfile(C_STDIN) == 0 {
            funlockfile(C_STDIN);
            libc::fflush(std::ptr::null_mut());
        } else {
            libc::fflush(C_STDOUT);
        }
    }
}
