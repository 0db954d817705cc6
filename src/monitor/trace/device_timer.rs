//! Finds when a GPU started and finished each traced launch, without making the program wait.
//!
//! A launch lies between two timestamps in its stream. One that the program waits for has only the
//! first, and ends when that wait does, since a timestamp costs it a microsecond. A thread reads
//! those that the streams have passed, and ends their launches in the trace. Where the driver gives
//! no time, the host's is taken.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::Tracer;
use crate::clock;
use crate::device::cuda::{DeviceClock, Stream, Timestamp};
use crate::error::Result;
use crate::fork::OriginProcess;
use crate::threads;

const TICK: Duration = Duration::from_millis(10);
/// How long an exiting process waits for the timestamps that are left.
const EXIT_GRACE: Duration = Duration::from_millis(200);

/// Launches that the thread has not taken yet. No driver call is made under this lock.
static SUBMITTED: Mutex<Vec<Submitted>> = Mutex::new(Vec::new());
static HAS_WORK: Condvar = Condvar::new();
static READER: Mutex<Reader> = Mutex::new(Reader {
    pending: Vec::new(),
    clocks: Vec::new(),
    has_exited: false,
});
/// The process that has the thread. `None` if none could be started.
static OWNER: OnceLock<Option<OriginProcess>> = OnceLock::new();

/// A launch that is about to be put on a stream.
pub struct DeviceTiming {
    tracer: Arc<Tracer>,
    sequence: u64,
    stream: Stream,
    start: Option<Timestamp>,
    /// Whether its end shows nothing until the monitor has found it sound.
    waits_for_peers: bool,
}

impl DeviceTiming {
    pub fn start(
        tracer: &Arc<Tracer>,
        sequence: u64,
        stream: Stream,
        waits_for_peers: bool,
    ) -> Self {
        let has_thread = OWNER.get_or_init(start_thread).is_some();
        Self {
            tracer: tracer.clone(),
            sequence,
            stream,
            start: has_thread.then(|| stream.timestamp().ok()).flatten(),
            waits_for_peers,
        }
    }

    /// For when all of the launch is on the stream.
    pub fn stop(self) {
        let end = self
            .start
            .as_ref()
            .and_then(|_| self.stream.timestamp().ok());
        self.submit(end.map(End::OnDevice));
    }

    /// For when the wait for the launch has just ended well.
    pub fn stop_after_wait(self) {
        self.submit(Some(End::OnHost(clock::nanoseconds())));
    }

    fn submit(self, end: Option<End>) {
        let (Some(start), Some(end)) = (self.start, end) else {
            return self.tracer.finish(self.sequence, clock::nanoseconds());
        };
        SUBMITTED.lock().push(Submitted {
            tracer: self.tracer,
            sequence: self.sequence,
            waits_for_peers: self.waits_for_peers,
            start,
            end,
        });
        HAS_WORK.notify_one();
    }
}

enum End {
    OnDevice(Timestamp),
    OnHost(u64),
}

struct Submitted {
    tracer: Arc<Tracer>,
    sequence: u64,
    waits_for_peers: bool,
    start: Timestamp,
    end: End,
}

impl Submitted {
    /// Ends the launch in the trace if it is over, and says whether it was.
    fn try_finish(&self, clocks: &mut Vec<DeviceClock>) -> bool {
        let progress = &self.tracer.progress;
        let has_failed = progress.failure_of(self.sequence).is_some();
        if self.waits_for_peers && !has_failed && progress.finished() < self.sequence {
            return false;
        }
        let finished = match self.read(clocks) {
            Ok(Some((started, finished))) => {
                self.tracer.start(self.sequence, started);
                finished
            }
            Ok(None) if !has_failed => return false,
            Ok(None) | Err(_) => clock::nanoseconds(),
        };
        self.tracer.finish(self.sequence, finished);
        true
    }

    fn read(&self, clocks: &mut Vec<DeviceClock>) -> Result<Option<(u64, u64)>> {
        let last = match &self.end {
            End::OnDevice(end) => end,
            End::OnHost(_) => &self.start,
        };
        if !last.is_done()? {
            return Ok(None);
        }
        let index = match clocks.iter().position(|clock| clock.can_read(last)) {
            Some(index) => index,
            None => {
                clocks.push(DeviceClock::new(last.gpu())?);
                clocks.len() - 1
            }
        };
        let Some(time) = clocks[index].read(last)? else {
            return Ok(None);
        };
        Ok(Some(match self.end {
            End::OnDevice(_) => (time.saturating_add_signed(self.start.since(last)?), time),
            // The two clocks agree only to microseconds.
            End::OnHost(finished) => (time.min(finished), finished),
        }))
    }
}

struct Reader {
    pending: Vec<Submitted>,
    clocks: Vec<DeviceClock>,
    /// Set once the driver may be shutting down.
    has_exited: bool,
}

impl Reader {
    fn read_finished(&mut self) {
        self.pending.append(&mut SUBMITTED.lock());
        let clocks = &mut self.clocks;
        self.pending.retain(|launch| !launch.try_finish(clocks));
    }
}

fn start_thread() -> Option<OriginProcess> {
    threads::spawn("nccl-timer", read_until_exit).ok()?;
    // SAFETY: the module is never unloaded. This comes after CUDA's own handlers, so it runs before
    // them.
    unsafe { libc::atexit(read_at_exit) };
    Some(OriginProcess::default())
}

fn read_until_exit() {
    loop {
        std::thread::sleep(TICK);
        let mut reader = READER.lock();
        if reader.has_exited {
            return;
        }
        reader.read_finished();
        let is_idle = reader.pending.is_empty();
        drop(reader);
        if is_idle {
            HAS_WORK.wait_while(&mut SUBMITTED.lock(), |submitted| submitted.is_empty());
        }
    }
}

extern "C" fn read_at_exit() {
    let owner = OWNER.get().and_then(Option::as_ref);
    if owner.is_none_or(OriginProcess::is_inherited) {
        return;
    }
    let deadline = Instant::now() + EXIT_GRACE;
    // The thread may be blocked in the driver, behind a stalled kernel.
    let Some(mut reader) = READER.try_lock_until(deadline) else {
        return;
    };
    reader.has_exited = true;
    reader.read_finished();
    while !reader.pending.is_empty() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
        reader.read_finished();
    }
}
