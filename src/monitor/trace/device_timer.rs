//! Finds when a GPU started and finished each traced launch, without making the program wait.
//!
//! A launch lies between two timestamps in its stream. A thread reads those that the streams have
//! passed, and ends their launches in the trace. Each costs a microsecond or two, so it is left out
//! where the host knows the time: a launch on an idle stream starts when it is made, and a blocking
//! one ends when its wait does. The host's time is also taken where the driver gives none.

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
    /// `None` if it starts when it is made.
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
        Self {
            tracer: tracer.clone(),
            sequence,
            stream,
            start: (!stream.is_known_idle())
                .then(|| take_timestamp(stream))
                .flatten(),
            waits_for_peers,
        }
    }

    /// For when all of the launch is on the stream.
    pub fn stop(mut self) {
        let Some(end) = take_timestamp(self.stream) else {
            return self.tracer.finish(self.sequence, clock::nanoseconds());
        };
        let start = self.start.take();
        self.submit(Timestamps::Queued { start, end });
    }

    /// For when the wait for the launch has just ended well.
    pub fn stop_after_wait(mut self) {
        let finished = clock::nanoseconds();
        self.stream.mark_idle();
        match self.start.take() {
            Some(start) => self.submit(Timestamps::Blocking { start, finished }),
            None => self.tracer.finish(self.sequence, finished),
        }
    }

    fn submit(self, timestamps: Timestamps) {
        SUBMITTED.lock().push(Submitted {
            tracer: self.tracer,
            sequence: self.sequence,
            waits_for_peers: self.waits_for_peers,
            timestamps,
        });
        HAS_WORK.notify_one();
    }
}

/// `None` if the driver gives none, or there is no thread to read it.
fn take_timestamp(stream: Stream) -> Option<Timestamp> {
    OWNER.get_or_init(start_thread).as_ref()?;
    stream.timestamp().ok()
}

enum Timestamps {
    Queued {
        start: Option<Timestamp>,
        end: Timestamp,
    },
    Blocking {
        start: Timestamp,
        finished: u64,
    },
}

struct Submitted {
    tracer: Arc<Tracer>,
    sequence: u64,
    waits_for_peers: bool,
    timestamps: Timestamps,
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
                if let Some(started) = started {
                    self.tracer.start(self.sequence, started);
                }
                finished
            }
            Ok(None) if !has_failed => return false,
            Ok(None) | Err(_) => clock::nanoseconds(),
        };
        self.tracer.finish(self.sequence, finished);
        true
    }

    /// When it started, if that was timed, and when it finished. `None` until those can be read.
    fn read(&self, clocks: &mut Vec<DeviceClock>) -> Result<Option<(Option<u64>, u64)>> {
        let last = match &self.timestamps {
            Timestamps::Queued { end, .. } => end,
            Timestamps::Blocking { start, .. } => start,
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
        Ok(Some(match &self.timestamps {
            Timestamps::Queued { start: None, .. } => (None, time),
            Timestamps::Queued {
                start: Some(start),
                end,
            } => (Some(time.saturating_add_signed(start.since(end)?)), time),
            // The two clocks agree only to microseconds.
            Timestamps::Blocking { finished, .. } => (Some(time.min(*finished)), *finished),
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
