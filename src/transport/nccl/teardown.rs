//! Keeps the program's exit status when a thread is still inside NCCL as the process exits.
//!
//! The exit handlers of NCCL and CUDA free what that thread uses, which can crash it or them.
//! Nothing can stop the thread, and `_exit` would skip the program's own handlers with theirs. So
//! the exit goes on, and a crash in it is caught.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use rustix::thread::gettid;

use crate::stdio;

/// A use of freed memory, and glibc's own finding of one.
const CRASH_SIGNALS: [c_int; 3] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT];
/// How long a thread that has crashed leaves the exit to finish. There is a limit because the exit
/// may be waiting for a lock that this thread holds.
const GRACE_SECONDS: c_uint = 5;
const WARNING: &str = "nccl: warning: the process crashed as it exited, with a thread still inside \
    NCCL. It keeps its exit status, but some exit handlers may not have run.\n";

static EXIT_STATUS: AtomicI32 = AtomicI32::new(0);
static EXITING_THREAD: AtomicI32 = AtomicI32::new(0);

#[cfg(target_env = "gnu")]
unsafe extern "C" {
    /// As `atexit`, and tells the handler the status. Only glibc has it, which CUDA needs anyway.
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// For an exit handler that has given up waiting for a thread.
pub fn keep_exit_status() {
    // A signal handler cannot flush.
    stdio::flush_all();
    // SAFETY: the module is never unloaded. A handler that is registered by another runs next.
    #[cfg(target_env = "gnu")]
    unsafe {
        on_exit(catch_crashes, std::ptr::null_mut())
    };
}

extern "C" fn catch_crashes(status: c_int, _: *mut c_void) {
    EXIT_STATUS.store(status, Relaxed);
    EXITING_THREAD.store(gettid().as_raw_pid(), Relaxed);
    let handler = end_with_status as extern "C" fn(c_int) as libc::sighandler_t;
    for signal in CRASH_SIGNALS {
        // SAFETY: the handler makes only calls that are safe in one.
        unsafe { libc::signal(signal, handler) };
    }
}

extern "C" fn end_with_status(_: c_int) {
    let can_exit_go_on = gettid().as_raw_pid() != EXITING_THREAD.load(Relaxed);
    // SAFETY: all three are async-signal-safe, and `write` reads only the text.
    unsafe {
        if can_exit_go_on {
            libc::sleep(GRACE_SECONDS);
        }
        libc::write(libc::STDERR_FILENO, WARNING.as_ptr().cast(), WARNING.len());
        libc::_exit(EXIT_STATUS.load(Relaxed));
    }
}
