//! The loaded libnccl: what its version does, the calls that take no communicator, and its statuses
//! as errors.

mod search;

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nccl_sys::{Api, Status, UniqueId, Version};
use once_cell::sync::OnceCell;

use crate::error::{Error, ErrorKind, Result};
use crate::settings::{self, variable};

const GRAPH_REGISTER: &str = "NCCL_GRAPH_REGISTER";

pub struct Library {
    pub api: Api,
    /// What the loader was given, which may be a bare file name.
    pub path: PathBuf,
    /// How many communicators that hold all their ranks are connected. The cache makes one for each
    /// order of devices.
    pub(super) list_communicators: AtomicUsize,
}

/// How far an NCCL group has come when `ncclGroupEnd` returns.
#[derive(PartialEq)]
#[must_use]
pub enum GroupState {
    Launched,
    /// A thread of NCCL's is still at it, as always under `NCCL_COMM_BLOCKING=0`.
    InProgress,
}

/// One of NCCL's own variables that holds a number.
fn numeric_variable(name: &str) -> Option<i64> {
    variable(name)?.parse().ok()
}

/// Whether one of NCCL's own switches is set to any number but 0.
fn is_switched_on(name: &str) -> bool {
    numeric_variable(name).is_some_and(|value| value != 0)
}

/// In a graph, NCCL by default registers whatever memory it can, on each rank by itself. That would
/// undo a [block's alias](super::block), and lets ranks differ in what is registered.
fn turn_off_graph_registration() {
    if variable(GRAPH_REGISTER).is_none() {
        // SAFETY: Rust's own readers take a lock. C code that reads the environment on another
        // thread just now would race, and NCCL offers no other switch.
        unsafe { std::env::set_var(GRAPH_REGISTER, "0") };
    }
}

/// Copies a C string. Null gives an empty one.
///
/// # Safety
/// `text` is null, or points to a C string that stays valid during the call.
unsafe fn copy_c_string(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: `text` is not null, so by this function's contract it is a valid C string.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_string_lossy().into_owned()
}

impl Library {
    /// Loads it at the first call that finds it.
    pub fn get() -> Result<&'static Self> {
        static LOADED: OnceCell<Library> = OnceCell::new();
        LOADED.get_or_try_init(|| {
            let configured = settings::current()?.library;
            let (api, path) = search::find(configured.as_deref())?;
            settings::fix_library(configured);
            turn_off_graph_registration();
            Ok(Self {
                api,
                path,
                list_communicators: AtomicUsize::new(0),
            })
        })
    }

    /// The file that the loader chose, where it was found by name.
    pub fn file(&self) -> PathBuf {
        // SAFETY: the record is only pointers, for which null is a valid value.
        let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
        // SAFETY: `dladdr` only looks the address up, and writes only `info`.
        let status = unsafe { libc::dladdr(self.api.group_start as *const _, &mut info) };
        if status == 0 {
            return self.path.clone();
        }
        // SAFETY: the loader keeps a library's name for as long as it is loaded, which `self.api`
        // ensures.
        unsafe { copy_c_string(info.dli_fname) }.into()
    }

    /// Whether one rank's kernel may read and write the tensors of the process's other ranks. From
    /// 2.23 on, NCCL does so only with buffers that were registered.
    pub fn touches_peer_buffers(&self) -> bool {
        let is_p2p_off = numeric_variable("NCCL_P2P_DISABLE") == Some(1)
            || variable("NCCL_P2P_LEVEL").is_some_and(|level| level == "LOC" || level == "0");
        let is_direct_off = is_switched_on("NCCL_P2P_DIRECT_DISABLE");
        self.api.version < Version(2, 23, 0) && !is_p2p_off && !is_direct_off
    }

    /// Whether NCCL itself starts the kernels of different communicators in the order of their
    /// calls.
    pub fn orders_launches(&self) -> bool {
        is_switched_on("NCCL_LAUNCH_ORDER_IMPLICIT") && self.api.version >= Version(2, 26, 0)
    }

    /// Whether a waiting kernel looks for an abort only once in a million turns of its loop. Where
    /// processes share the GPU, that takes many seconds.
    pub fn aborts_slowly(&self) -> bool {
        self.api.version < Version(2, 26, 0)
    }

    /// Whether a group may need [several passes](super::passes). The wrong data was mended in
    /// 2.19.4. No release note names the illegal address, so this holds until 2.22, which rewrote how
    /// groups are scheduled.
    #[inline]
    pub fn has_faulty_groups(&self) -> bool {
        self.api.version < Version(2, 22, 0)
    }

    /// Whether NCCL keeps a communicator's graphs in order with its other launches, and registers
    /// no memory for them.
    pub fn has_safe_graphs(&self) -> bool {
        numeric_variable("NCCL_GRAPH_MIXING_SUPPORT") != Some(0)
            && numeric_variable(GRAPH_REGISTER) == Some(0)
    }

    /// Whether an allReduce by `avg` on a window makes NCCL pick a kernel that it was built without.
    pub fn fails_to_average_windows(&self) -> bool {
        (Version(2, 30, 0)..Version(2, 32, 7)).contains(&self.api.version)
    }

    /// Whether NCCL has been told something that makes it link the ranks of a machine by a network.
    pub fn is_told_to_use_network(&self, between_processes: bool) -> bool {
        let may_pose_as_machines = between_processes && variable("NCCL_HOSTID").is_some();
        may_pose_as_machines || is_switched_on("NCCL_SHM_DISABLE")
    }

    /// A call that is still in progress has not failed. The end of its group says whether to wait
    /// for it.
    #[inline]
    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == Status::SUCCESS || status == Status::IN_PROGRESS {
            Ok(())
        } else {
            Err(self.error(function, status))
        }
    }

    #[cold]
    fn error(&self, function: &str, status: Status) -> Error {
        // SAFETY: `ncclGetErrorString` gives a static C string for any status.
        let explanation = unsafe { copy_c_string((self.api.get_error_string)(status)) };
        // SAFETY: `ncclGetLastError` ignores its communicator, and gives a static C string.
        let detail = unsafe { copy_c_string((self.api.get_last_error)(std::ptr::null_mut())) };
        let mut message = format!(
            "{function} failed with {} ({}): {explanation}",
            status.name(),
            status.0
        );
        let detail = detail.trim();
        if !detail.is_empty() {
            message += &format!(": {detail}");
        }
        if let Some(advice) = self.memory_advice(status) {
            message += &format!("; {advice}");
        }
        let kind = if status == Status::REMOTE_ERROR {
            ErrorKind::PeerLost
        } else {
            ErrorKind::Nccl
        };
        Error::new(kind, message)
    }

    fn memory_advice(&self, status: Status) -> Option<String> {
        // NCCL has no status for a lack of memory, and gives one of these two whichever resource
        // has run out.
        let may_lack_memory =
            status == Status::UNHANDLED_CUDA_ERROR || status == Status::SYSTEM_ERROR;
        let count = self.list_communicators.load(Relaxed);
        if !may_lack_memory || count < 2 {
            return None;
        }
        Some(format!(
            "this process has {count} communicators for lists of devices, one for each order of \
             them, and all hold memory: nccl.clearCommunicators() releases the cached ones"
        ))
    }

    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; 128]);
        // SAFETY: `ncclGetUniqueId` writes only `id`, which has the size of NCCL's own type.
        let status = unsafe { (self.api.get_unique_id)(&mut id) };
        self.check("ncclGetUniqueId", status)?;
        Ok(id)
    }

    /// Runs `calls` between `ncclGroupStart` and `ncclGroupEnd`, which is reached whatever they
    /// return.
    #[inline]
    pub fn group(&self, calls: impl FnOnce() -> Result<()>) -> Result<GroupState> {
        // SAFETY: `ncclGroupStart` takes no argument, and any thread may call it at any time.
        let status = unsafe { (self.api.group_start)() };
        self.check("ncclGroupStart", status)?;
        let enqueued = calls();
        if enqueued.is_err() {
            self.discard_open_group();
        }
        // SAFETY: this thread has a group open, from `ncclGroupStart` above.
        let status = unsafe { (self.api.group_end)() };
        enqueued?;
        self.check("ncclGroupEnd", status)?;
        if status == Status::IN_PROGRESS {
            Ok(GroupState::InProgress)
        } else {
            Ok(GroupState::Launched)
        }
    }

    /// `ncclGroupEnd` would start the calls made so far, which then wait for the rest. NCCL drops
    /// them all after a call that it refuses, so this makes one.
    #[cold]
    fn discard_open_group(&self) {
        let null = std::ptr::null_mut();
        // SAFETY: NCCL refuses a null communicator before it reads any other argument.
        unsafe { (self.api.send)(null, 0, nccl_sys::DataType::Uint8, 0, null, null) };
    }
}
