//! The ways in which threads and processes hand memory to each other. `tests/handoff.rs`
//! model-checks this file, by giving it loom's primitives as `crate::sync`.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::Instant;

use crate::sync::{AtomicU64, Condvar, Mutex, fence};

/// A number that one side raises after it has finished with some memory. Zeroed bytes are a counter
/// at 0.
#[derive(Default)]
#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Release);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }
}

/// Double buffering: which of two places step or chunk `number` uses.
///
/// In a step, each rank writes its place, sets that place's counter to the step, waits for the
/// others' counters and reads their places. So a rank that writes a place again knows that all have
/// finished reading it. A reader may leave an answer in what it has read, which the place's owner
/// takes after the next step.
#[inline]
pub fn place(number: u64) -> usize {
    number as usize % 2
}

/// Chunks on their way from one sender to one receiver, through two places.
pub struct Ring<'a> {
    pub posted: &'a Counter,
    pub taken: &'a Counter,
}

impl Ring<'_> {
    /// For the sender: has `fill` write a free place. False if there is none.
    pub fn post(&self, fill: impl FnOnce(usize)) -> bool {
        let posted = self.posted.get();
        let in_flight = posted - self.taken.get();
        if in_flight >= 2 {
            return false;
        }
        fill(place(posted));
        self.posted.set(posted + 1);
        true
    }

    /// For the sender: whether all that it posted has been taken.
    pub fn is_empty(&self) -> bool {
        self.posted.get() == self.taken.get()
    }

    /// For the receiver: has `read` take the oldest chunk, which stays if that fails. False if
    /// there is none.
    pub fn take<E>(&self, read: impl FnOnce(usize) -> Result<(), E>) -> Result<bool, E> {
        let taken = self.taken.get();
        let has_chunk = self.posted.get() > taken;
        if has_chunk {
            read(place(taken))?;
            self.taken.set(taken + 1);
        }
        Ok(has_chunk)
    }
}

/// A sequence lock with two copies: words that one writer replaces and any number read. Neither
/// side waits for the other. While the writer fills one copy, the readers take the other, so a
/// writer that is preempted, stopped or killed halfway leaves them its last whole write.
#[derive(Default)]
#[repr(C)]
pub struct SeqLock<Words> {
    /// How many writes have ended. Its [`place`] is the copy to read.
    written: Counter,
    copies: [Words; 2],
}

impl<Words: AsRef<[AtomicU64]>> SeqLock<Words> {
    pub fn write(&self, words: impl Iterator<Item = u64>) {
        let number = self.written.get() + 1;
        // A slow reader of this copy that sees a new word also sees that the count has moved on.
        fence(Release);
        for (slot, word) in self.copies[place(number)].as_ref().iter().zip(words) {
            slot.store(word, Relaxed);
        }
        self.written.set(number);
    }

    /// `None` before the first write has ended. It starts again only if a write ends meanwhile.
    pub fn read(&self) -> Option<Vec<u64>> {
        loop {
            let number = self.written.get();
            if number == 0 {
                return None;
            }
            let copy = self.copies[place(number)].as_ref();
            let words = copy.iter().map(|word| word.load(Relaxed)).collect();
            fence(Acquire);
            if self.written.get() == number {
                return Some(words);
            }
        }
    }
}

/// A timeline semaphore: a number that only rises, and that threads can sleep on.
#[derive(Default)]
pub struct Timeline {
    value: AtomicU64,
    lock: Mutex<()>,
    raised: Condvar,
}

impl Timeline {
    #[inline]
    pub fn get(&self) -> u64 {
        self.value.load(Acquire)
    }

    /// Threads that sleep on it learn of this at the next [`Timeline::wake`].
    #[inline]
    pub fn raise(&self, value: u64) {
        self.value.fetch_max(value, AcqRel);
    }

    pub fn wake(&self) {
        // A sleeper that has seen the old value holds the lock until it is asleep.
        drop(self.lock.lock());
        self.raised.notify_all();
    }

    /// Sleeps until the number is `value` or more. False if the deadline comes first.
    #[inline]
    pub fn wait(&self, value: u64, deadline: Option<Instant>) -> bool {
        self.get() >= value || self.sleep(value, deadline)
    }

    fn sleep(&self, value: u64, deadline: Option<Instant>) -> bool {
        let mut guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        while self.get() < value {
            let Some(deadline) = deadline else {
                guard = self
                    .raised
                    .wait(guard)
                    .unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let time_left = deadline.saturating_duration_since(Instant::now());
            if time_left.is_zero() {
                return false;
            }
            let woken = self.raised.wait_timeout(guard, time_left);
            (guard, _) = woken.unwrap_or_else(PoisonError::into_inner);
        }
        true
    }
}
