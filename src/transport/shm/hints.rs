//! Cache hints that shorten a small message's way between two cores. They change no memory, and are no-ops on
//! processors that do not have them.

/// Past this, a hint costs more than it saves.
const SMALL_BYTES: usize = 2 << 10;

macro_rules! hint {
    ($instruction:literal, $address:expr, $bytes:expr) => {
        for _line in ($address..$address + if $bytes <= SMALL_BYTES { $bytes } else { 0 }).step_by(64) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a hint never faults, whatever its address.
            unsafe {
                std::arch::asm!(concat!($instruction, " [{}]"), in(reg) _line, options(nostack, preserves_flags));
            }
        }
    };
}

/// Another core reads these bytes next, so they should wait in the cache that the cores share.
#[inline]
pub fn offer(address: usize, bytes: usize) {
    hint!("cldemote", address, bytes);
}

/// This core writes these bytes next, so it can take them back from their readers meanwhile.
#[inline]
pub fn reclaim(address: usize, bytes: usize) {
    hint!("prefetchw", address, bytes);
}
