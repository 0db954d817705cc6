//! Process-wide values that are made at first use.

use std::sync::OnceLock;

use parking_lot::ReentrantMutex;

use crate::error::Result;

/// A failure is not remembered, so the next use tries again.
#[inline]
pub fn lazily<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    static MAKING: ReentrantMutex<()> = ReentrantMutex::new(());
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let _alone = MAKING.lock();
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
