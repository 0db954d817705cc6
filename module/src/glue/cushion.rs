//! Rust aborts the process when a small allocation fails. Memory that is set aside lets the call in progress
//! finish, and the next one is refused. It is never touched, so it costs only address space.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use nccl_core::error;
use nccl_core::error::Result;

const CUSHION: Layout = Layout::new::<[u8; 4 << 20]>();
static HELD: AtomicPtr<u8> = AtomicPtr::new(null_mut());

struct Cushioned;

#[global_allocator]
static ALLOCATOR: Cushioned = Cushioned;

fn replace(cushion: *mut u8) {
    let old = HELD.swap(cushion, AcqRel);
    if !old.is_null() {
        // SAFETY: `check` allocated it, and the swap gave it to this thread alone.
        unsafe { System.dealloc(old, CUSHION) };
    }
}

#[inline]
fn attempt(bytes: usize, allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let first = allocate();
    if !first.is_null() || bytes > CUSHION.size() / 4 {
        return first;
    }
    replace(null_mut());
    allocate()
}

// SAFETY: each method passes its caller's promises on to the system's allocator, and a failed attempt changes nothing.
unsafe impl GlobalAlloc for Cushioned {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        attempt(layout.size(), || unsafe { System.alloc(layout) })
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        attempt(layout.size(), || unsafe { System.alloc_zeroed(layout) })
    }

    unsafe fn realloc(&self, start: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        // SAFETY: see above.
        attempt(bytes, || unsafe { System.realloc(start, layout, bytes) })
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: see above.
        unsafe { System.dealloc(start, layout) }
    }
}

/// Errs if the cushion has been spent and cannot be had again.
#[inline]
pub fn check() -> Result<()> {
    if HELD.load(Relaxed).is_null() {
        // SAFETY: the size is not zero.
        let fresh = unsafe { System.alloc(CUSHION) };
        if fresh.is_null() {
            return Err(error!(OutOfMemory, "the process has no memory left"));
        }
        replace(fresh);
    }
    Ok(())
}
