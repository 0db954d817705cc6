//! Predicts whether a launch may make NCCL connect to a peer, where it can stall beyond the reach
//! of an abort.
//!
//! NCCL connects when it first uses an algorithm or a peer, and picks algorithms by kind, type and
//! size. The *shape* of a launch is those facts for each of its calls, with the size as a power of
//! two. A launch is known to be safe if launches of its shape, one no larger and one no smaller,
//! have gone through.
//!
//! The shape also has the numbers of the calls' registered tensors. NCCL picks other algorithms for
//! those, and shows a registered buffer to its peers at its first use.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeInclusive;

use super::average;
use crate::collective::{Call, Signature};

/// Past this many shapes the record starts again, which only costs time.
const MAX_SHAPES: usize = 1 << 14;

#[derive(Default)]
pub struct WarmShapes {
    /// By the hash of each shape, the least and most elements that its launches have had.
    counts: HashMap<u64, RangeInclusive<usize>>,
}

impl WarmShapes {
    /// Records a launch, and says whether it may connect.
    pub fn insert(&mut self, calls: &[Call]) -> bool {
        if self.counts.len() >= MAX_SHAPES {
            self.counts.clear();
        }
        let shape = hash_shape(calls);
        let count = calls.iter().map(|call| call.signature().count).sum();
        let Some(seen) = self.counts.get_mut(&shape) else {
            self.counts.insert(shape, count..=count);
            return true;
        };
        let is_new = !seen.contains(&count);
        *seen = count.min(*seen.start())..=count.max(*seen.end());
        is_new
    }
}

fn hash_shape(calls: &[Call]) -> u64 {
    let mut hasher = DefaultHasher::new();
    average::suits(calls).hash(&mut hasher);
    for call in calls {
        let Signature {
            kind,
            dtype,
            op,
            root,
            count,
        } = *call.signature();
        // A reduction uses the same links whatever its root.
        let root = if kind.reduces() { 0 } else { root };
        [
            kind as usize,
            dtype as usize,
            op as usize,
            root,
            count.leading_zeros() as usize,
            // Between them, these decide which of NCCL's functions an uneven call uses.
            usize::from(call.routing().has_equal_parts()),
            usize::from(call.registered().is_any()),
        ]
        .hash(&mut hasher);
        for (buffer, _) in call.operands()[0].uses() {
            if let Some(registration) = buffer.memory().registration() {
                registration.number.hash(&mut hasher);
            }
        }
    }
    hasher.finish()
}
