//! The bytes that the calls noted in an open group will read and write.
//!
//! A group runs from start to end on one thread, so its claims are the thread's.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Access, Buffer, Use};
use crate::error::Result;
use crate::refuse;

/// Ranges that do not overlap, by their start.
#[derive(Default)]
struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    fn meets(&self, range: &Range<usize>) -> bool {
        !range.is_empty() && self.0.range(..range.end).next_back().is_some_and(|(_, &end)| end > range.start)
    }

    /// Joins neighbours too, so that the views of one flat tensor stay one entry.
    fn add(&mut self, mut range: Range<usize>) {
        while let Some((&start, end)) =
            self.0.range_mut(..=range.end).next_back().filter(|(_, end)| **end >= range.start)
        {
            if start <= range.start {
                *end = range.end.max(*end);
                return;
            }
            range.end = range.end.max(*end);
            self.0.remove(&start);
        }
        self.0.insert(range.start, range.end);
    }
}

/// Most calls name memory that no other call of the group does, and need no search.
pub struct Claims {
    /// Marks the memory that this group has claimed some of.
    number: usize,
    /// Whether it has claimed foreign memory, which may be another name for any.
    has_foreign: bool,
    /// Claims that no search has needed yet.
    unsorted: Vec<(Range<usize>, Access)>,
    read: Ranges,
    written: Ranges,
}

thread_local!(static CLAIMS: RefCell<Option<Claims>> = const { RefCell::new(None) });

impl Claims {
    fn new() -> Self {
        static GROUPS: AtomicUsize = AtomicUsize::new(1);
        let (read, written) = Default::default();
        Self { number: GROUPS.fetch_add(1, Relaxed), has_foreign: false, unsorted: Vec::new(), read, written }
    }

    /// How a use conflicts with a claim, if it does.
    #[inline]
    fn conflict(&mut self, (buffer, access): Use) -> Option<Access> {
        let memory = buffer.memory();
        if memory.claimed_by.load(Relaxed) != self.number && !self.has_foreign && !memory.is_shared() {
            return None;
        }
        self.search((buffer, access))
    }

    #[inline(never)]
    fn search(&mut self, (buffer, access): Use) -> Option<Access> {
        for (range, access) in self.unsorted.drain(..) {
            if access == Access::Write { &mut self.written } else { &mut self.read }.add(range);
        }
        let read = || (access == Access::Write && self.read.meets(&buffer.range())).then_some(Access::Read);
        self.written.meets(&buffer.range()).then_some(Access::Write).or_else(read)
    }

    /// Claims one call's buffers, all or none.
    pub fn add(uses: &[Use]) -> Result<()> {
        CLAIMS.with_borrow_mut(|claims| {
            let claims = claims.get_or_insert_with(Self::new);
            match uses.iter().find_map(|&one| claims.conflict(one)) {
                Some(Access::Write) => {
                    refuse!("this call uses bytes that an earlier call in the group writes, and a group has no order")
                }
                Some(Access::Read) => {
                    refuse!("this call writes bytes that an earlier call in the group reads, and a group has no order")
                }
                None => uses.iter().filter(|(buffer, _)| buffer.count > 0).for_each(|&(buffer, access)| {
                    buffer.memory().claimed_by.store(claims.number, Relaxed);
                    claims.has_foreign |= buffer.memory().is_shared();
                    claims.unsorted.push((buffer.range(), access));
                }),
            }
            Ok(())
        })
    }

    pub fn clear() {
        CLAIMS.take();
    }

    /// Refuses a use of claimed bytes by anything but the group.
    #[inline]
    pub(super) fn check(buffer: &Buffer) -> Result<()> {
        let conflict =
            |claims: &RefCell<Option<Claims>>| claims.borrow_mut().as_mut()?.conflict((buffer, Access::Write));
        if CLAIMS.try_with(conflict).is_ok_and(|conflict| conflict.is_some()) {
            refuse!("it touches bytes of a call in the open group, which has not been launched yet");
        }
        Ok(())
    }
}
