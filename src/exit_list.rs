//! What a process must end when it exits, since `os.exit` runs no finalizer.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;

use crate::fork::OriginProcess;

pub struct ExitList<T> {
    entries: Mutex<Vec<(OriginProcess, Weak<T>)>>,
    /// The process that last added one, or 0. A forked child must not wait for its parent's lock.
    owner: AtomicU32,
    handler: extern "C" fn(),
    registration: Once,
}

impl<T> ExitList<T> {
    /// `handler` runs at exit, and ends what is [alive](ExitList::alive).
    pub const fn new(handler: extern "C" fn()) -> Self {
        Self {
            entries: Mutex::new(Vec::new()),
            owner: AtomicU32::new(0),
            handler,
            registration: Once::new(),
        }
    }

    /// Handlers run in the reverse order of their registration. So this one runs before those of
    /// the libraries that are in use by now.
    pub fn register_handler(&self) {
        self.registration.call_once(|| {
            // SAFETY: the module is never unloaded.
            unsafe { libc::atexit(self.handler) };
        });
    }

    pub fn has_handler(&self) -> bool {
        self.registration.is_completed()
    }

    pub fn add(&self, value: &Arc<T>) {
        self.register_handler();
        self.owner.store(std::process::id(), Relaxed);
        let mut entries = self.entries.lock();
        entries.retain(|(origin, other)| !origin.is_inherited() && other.strong_count() > 0);
        entries.push((OriginProcess::default(), Arc::downgrade(value)));
    }

    /// Whether any is alive. Unlike [`ExitList::alive`], it never becomes the last owner of one.
    pub fn is_any_alive(&self) -> bool {
        let entries = self.entries.lock();
        entries.iter().any(|(_, value)| value.strong_count() > 0)
    }

    /// A forked child has none of its parent's, since it lacks their threads.
    pub fn alive(&self) -> Vec<Arc<T>> {
        if self.owner.load(Relaxed) != std::process::id() {
            return Vec::new();
        }
        let entries = self.entries.lock();
        entries
            .iter()
            .filter_map(|(_, value)| value.upgrade())
            .collect()
    }
}
