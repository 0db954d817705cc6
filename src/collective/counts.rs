//! The counts of an uneven call: as the program gives them, and as cuts in its buffers.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use crate::error;
use crate::error::Result;

/// A number of rows for each rank. Those of a small world need no allocation.
pub type Rows = SmallVec<[usize; 8]>;

/// Counts are rows of the first dimension.
pub enum Counts {
    /// Those that each rank gives to a gather, or gets from a scatter. Every rank knows them all.
    OfRanks(Rows),
    /// For an all-to-all, those of each rank that this process holds. No rank knows the others'.
    OfPairs(Vec<PeerRows>),
}

/// One rank's rows in an all-to-all, by peer.
#[derive(Clone, Default)]
pub struct PeerRows {
    pub sent: Rows,
    pub incoming: Rows,
}

impl Counts {
    /// What ranks compare, besides the signature.
    pub(super) fn digest(&self, row_dims: &[usize]) -> u64 {
        let known_to_all: &[usize] = match self {
            Self::OfRanks(rows) => rows,
            Self::OfPairs(_) => &[],
        };
        BuildHasherDefault::<DefaultHasher>::new().hash_one((row_dims, known_to_all))
    }
}

/// It saturates, and no shape has that many rows.
pub(super) fn total(rows: &[usize]) -> usize {
    rows.iter().fold(0, |sum, &rows| sum.saturating_add(rows))
}

/// A buffer cut into a part for each rank. Ranges count elements.
pub(super) struct Cut {
    /// Where each part ends, and the next starts.
    ends: SmallVec<[usize; 8]>,
}

impl Cut {
    /// The rows together fit a shape.
    pub fn new(rows: &[usize], row_elements: usize) -> Self {
        let mut ends = SmallVec::with_capacity(rows.len());
        let mut end = 0;
        for count in rows {
            end += count * row_elements;
            ends.push(end);
        }
        Self { ends }
    }

    #[inline]
    pub fn part(&self, rank: usize) -> Range<usize> {
        let start = rank.checked_sub(1).map_or(0, |before| self.ends[before]);
        start..self.ends[rank]
    }

    pub fn largest_part(&self) -> usize {
        let lengths = (0..self.ends.len()).map(|rank| self.part(rank).len());
        lengths.max().unwrap_or(0)
    }
}

/// What one rank of an uneven all-to-all shows another, in elements.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PairCounts {
    pub sent: usize,
    pub expected: usize,
}

impl PairCounts {
    /// Errs unless `peer`'s counts are the other side of these of `rank`. A row has `row_elements`
    /// elements.
    #[inline]
    pub fn compare(self, rank: usize, peer: usize, other: Self, row_elements: usize) -> Result<()> {
        for (sender, sent, receiver, expected) in [
            (rank, self.sent, peer, other.expected),
            (peer, other.sent, rank, self.expected),
        ] {
            if sent != expected {
                let disagreement = describe_disagreement(
                    sender,
                    sent / row_elements,
                    receiver,
                    expected / row_elements,
                );
                return Err(error!(Mismatch, "{disagreement}"));
            }
        }
        Ok(())
    }
}

/// `sent` and `expected` are rows.
#[cold]
pub(super) fn describe_disagreement(
    sender: usize,
    sent: usize,
    receiver: usize,
    expected: usize,
) -> String {
    let (sender, receiver) = (sender + 1, receiver + 1);
    format!(
        "rank {sender} has counts[{receiver}] = {sent}, \
         but rank {receiver} has incoming[{sender}] = {expected}"
    )
}
