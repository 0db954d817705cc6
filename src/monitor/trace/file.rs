//! One rank's trace file: a header, and a ring of records.
//!
//! Records are written and not mapped, since a full disk or a file that someone cuts short answers
//! a store to a mapping with SIGBUS. A write takes microseconds, so a record goes to the kernel at
//! once only while the [`Budget`] allows. Otherwise it is *held* until the next write that is
//! allowed. If none comes, as when the rank hangs, a thread writes it after [`LONGEST_HOLD`].

use std::cell::RefCell;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytemuck::Zeroable;
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::process::{Resource, getrlimit};

use super::budget::Budget;
use crate::bootstrap::{host, random_number};
use crate::fork::OriginProcess;
use crate::stdio::Stream;
use crate::threads;
use crate::trace::format::{self, Header, MAX_FILE_BYTES, Record, SLOT_BYTES};
use crate::{clock, file_limit};

const LONGEST_HOLD: Duration = Duration::from_millis(50);
const MOST_HELD: usize = 4096;

thread_local! {
    /// A thread's and not the process's, since Lua states on several threads may be a rank each.
    static OWN: RefCell<Option<Owner>> = const { RefCell::new(None) };
}

/// It is dropped when its thread ends or calls `exit`.
struct Owner {
    origin: OriginProcess,
    /// `None` if it could not be made.
    file: Option<Arc<TraceFile>>,
}

impl Drop for Owner {
    fn drop(&mut self) {
        if let Some(file) = &self.file
            && !self.origin.is_inherited()
        {
            let mut state = file.state.lock();
            state.may_hold = false;
            file.write_held(&mut state);
            file.has_held.notify_one();
        }
    }
}

pub struct TraceFile {
    file: File,
    path: PathBuf,
    /// How many records the ring holds.
    capacity: u64,
    state: Mutex<State>,
    has_held: Condvar,
}

struct State {
    header: Header,
    last_serial: u64,
    budget: Budget,
    /// By rising serial number.
    held: Vec<Record>,
    /// Whether there is a thread to write what is held.
    may_hold: bool,
}

impl TraceFile {
    /// This thread's, which is made in `folder` if it has none. A forked child makes its own.
    pub fn own(folder: &Path) -> Option<Arc<Self>> {
        let find = |own: &RefCell<Option<Owner>>| {
            if let Some(owner) = &*own.borrow()
                && !owner.origin.is_inherited()
            {
                return owner.file.clone();
            }
            let created = Self::create(folder).inspect_err(|cause| warn(folder, cause));
            let file = created.ok().map(Self::with_thread);
            own.replace(Some(Owner {
                origin: OriginProcess::default(),
                file: file.clone(),
            }));
            file
        };
        OWN.try_with(find).ok().flatten()
    }

    fn with_thread(self) -> Arc<Self> {
        let file = Arc::new(self);
        let for_thread = file.clone();
        if threads::start("nccl-trace", move || for_thread.write_overdue()).is_err() {
            file.state.lock().may_hold = false;
        }
        file
    }

    /// Returns once the owner has gone.
    fn write_overdue(&self) {
        let mut state = self.state.lock();
        while state.may_hold {
            if state.held.is_empty() {
                self.has_held.wait(&mut state);
            }
            MutexGuard::unlocked(&mut state, || std::thread::sleep(LONGEST_HOLD));
            self.write_held(&mut state);
        }
    }

    fn create(folder: &Path) -> io::Result<Self> {
        file_limit::check(2 * SLOT_BYTES as u64)?;
        let allowed = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let header = new_header();
        let (process_id, name) = (header.process_id, header.world);
        let path = folder.join(format!("{process_id}-{name:016x}.{}", format::EXTENSION));
        fs::create_dir_all(folder)?;
        let trace = Self {
            file: File::create_new(&path)?,
            path,
            capacity: allowed.min(MAX_FILE_BYTES) / SLOT_BYTES as u64 - 1,
            state: Mutex::new(State {
                header,
                last_serial: 0,
                budget: Budget::default(),
                held: Vec::new(),
                may_hold: true,
            }),
            has_held: Condvar::new(),
        };
        if let Err(cause) = trace.write_slots(0, bytemuck::bytes_of(&header)) {
            // An empty file is no trace, and says nothing that the warning does not.
            let _ = fs::remove_file(&trace.path);
            return Err(cause);
        }
        Ok(trace)
    }

    /// Makes this the file of that rank, unless it is already that of a world which is as large.
    pub fn join(&self, world: u64, rank: usize, size: usize) {
        let header = &mut self.state.lock().header;
        if size as u32 <= header.size {
            return;
        }
        (header.world, header.rank, header.size) = (world, rank as u32, size as u32);
        if let Err(cause) = self.write_slots(0, bytemuck::bytes_of(header)) {
            self.stop(header, &cause);
        }
    }

    /// Gives the records their serial numbers, and writes them over the oldest.
    pub fn append(&self, records: &mut [Record]) {
        let mut state = self.state.lock();
        for record in records.iter_mut() {
            state.last_serial += 1;
            record.serial = state.last_serial;
        }
        self.write(&mut state, records);
    }

    /// Writes again the records of one [`TraceFile::append`].
    pub fn update(&self, records: &[Record]) {
        self.write(&mut self.state.lock(), records);
    }

    pub fn flush(&self) {
        self.write_held(&mut self.state.lock());
    }

    fn write(&self, state: &mut State, records: &[Record]) {
        let Some(first) = records.first() else {
            return;
        };
        // A launch's records are held all together or not at all.
        let index = state
            .held
            .partition_point(|held| held.serial < first.serial);
        if state
            .held
            .get(index)
            .is_some_and(|held| held.serial == first.serial)
        {
            state.held[index..][..records.len()].copy_from_slice(records);
        } else {
            state.held.splice(index..index, records.iter().copied());
        }
        let now = clock::nanoseconds();
        if state.may_hold && state.held.len() < MOST_HELD && !state.budget.allows_write(now) {
            self.has_held.notify_one();
            return;
        }
        self.write_held(state);
        state.budget.spend(now, clock::nanoseconds());
    }

    fn write_held(&self, state: &mut State) {
        let mut held = std::mem::take(&mut state.held);
        for run in held.chunk_by(|a, b| a.serial + 1 == b.serial) {
            self.write_to_ring(state, run);
        }
        held.clear();
        state.held = held;
    }

    /// The records' serial numbers are consecutive.
    fn write_to_ring(&self, state: &mut State, records: &[Record]) {
        let last_overwritten = state.last_serial.saturating_sub(self.capacity);
        let first_kept = records.partition_point(|record| record.serial <= last_overwritten);
        let mut rest = &records[first_kept..];
        while state.header.has_stopped == 0
            && let Some(first) = rest.first()
        {
            let index = (first.serial - 1) % self.capacity;
            let room = (self.capacity - index) as usize;
            let (run, wrapped) = rest.split_at(rest.len().min(room));
            if let Err(cause) = self.write_slots(1 + index, bytemuck::cast_slice(run)) {
                self.stop(&mut state.header, &cause);
            }
            rest = wrapped;
        }
    }

    fn write_slots(&self, first: u64, bytes: &[u8]) -> io::Result<()> {
        file_limit::guard(|| self.file.write_all_at(bytes, first * SLOT_BYTES as u64))
    }

    #[cold]
    fn stop(&self, header: &mut Header, cause: &io::Error) {
        header.has_stopped = 1;
        // The header has its room already, so most full disks still take this.
        let _ = self.write_slots(0, bytemuck::bytes_of(header));
        warn(&self.path, cause);
    }
}

/// Of a job of its own, until it joins a world.
fn new_header() -> Header {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut header = Header {
        magic: format::MAGIC,
        version: format::VERSION,
        world: random_number(),
        size: 1,
        wall_time: since_1970.as_nanos() as u64,
        monotonic_time: clock::nanoseconds(),
        clock: host::clock_name(),
        process_id: std::process::id(),
        ..Header::zeroed()
    };
    let system = rustix::system::uname();
    for (field, &byte) in header.host.iter_mut().zip(system.nodename().to_bytes()) {
        *field = byte;
    }
    header
}

fn warn(path: &Path, cause: &io::Error) {
    let path = path.display();
    let warning =
        format!("nccl: cannot write the trace in {path}: {cause}; the job goes on without it\n");
    // Standard error may be on the same full disk.
    let _ = Stream::Stderr.write_all(warning.as_bytes());
}
