//! The bytes that the calls noted in an open group will read and write.
//!
//! A group runs from start to end on one thread, so its claims are the thread's.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use super::{Access, Buffer, Use};
use crate::error::Result;
use crate::refuse;

/// Ranges that do not overlap, by their start.
#[derive(Default)]
struct Ranges(BTreeMap<usize, usize>);

impl Ranges {
    fn meeting(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let (&start, &end) = self.0.range(..range.end).next_back()?;
        (end > range.start && !range.is_empty()).then_some(start..end)
    }

    fn add(&mut self, mut range: Range<usize>) {
        while let Some(other) = self.meeting(&range) {
            self.0.remove(&other.start);
            range = range.start.min(other.start)..range.end.max(other.end);
        }
        self.0.insert(range.start, range.end);
    }
}

#[derive(Default)]
pub struct Claims {
    read: Ranges,
    written: Ranges,
}

thread_local!(static CLAIMS: RefCell<Option<Claims>> = const { RefCell::new(None) });

impl Claims {
    /// Claims one call's buffers, all or none.
    pub fn add<'a>(uses: impl Iterator<Item = Use<'a>> + Clone) -> Result<()> {
        CLAIMS.with_borrow_mut(|claims| {
            let claims = claims.get_or_insert_default();
            for (buffer, access) in uses.clone() {
                let range = buffer.range();
                if claims.written.meeting(&range).is_some() {
                    refuse!("this call uses bytes that an earlier call in the group writes, and a group has no order");
                } else if access == Access::Write && claims.read.meeting(&range).is_some() {
                    refuse!("this call writes bytes that an earlier call in the group reads, and a group has no order");
                }
            }
            for (buffer, access) in uses.filter(|(buffer, _)| buffer.count > 0) {
                if access == Access::Write { &mut claims.written } else { &mut claims.read }.add(buffer.range());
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
        let claimed = |claims: &RefCell<Option<Claims>>| {
            let claims = claims.borrow();
            claims
                .iter()
                .flat_map(|claims| [&claims.read, &claims.written])
                .any(|r| r.meeting(&buffer.range()).is_some())
        };
        if CLAIMS.try_with(claimed).unwrap_or(false) {
            refuse!("the tensor is in a call of the open group, which has not been launched yet");
        }
        Ok(())
    }
}
