//! The status segment: shared memory in which each rank of a machine shows its state, its progress
//! and its report.
//!
//! It is a header, and then a slot for each of the machine's ranks.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use memmap2::MmapRaw;
use strum::FromRepr;

use super::report::REPORT_BYTES;
use super::roll_call::{Ballot, Deciders};
use super::taint::{SegmentTaint, SlotTaint};
use super::{Lane, Report};
use crate::bootstrap::Segment;
use crate::handoff::{Counter, SeqLock};

pub const MAX_LOCAL_RANKS: usize = 256;

/// In the order in which a rank can pass through them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr)]
#[repr(u64)]
pub enum RankState {
    Absent,
    Present,
    Left,
    Failed,
}

#[repr(C, align(4096))]
struct Header {
    taint: SegmentTaint,
    /// For a rank of another communicator, which does not know this one's size.
    slot_count: AtomicU64,
    deciders: Deciders,
}

/// Read by all ranks. Only its own rank writes it, apart from the taint.
#[repr(C, align(4096))]
pub(super) struct Slot {
    pub taint: SlotTaint,
    state: AtomicU64,
    collectives: Counter,
    sends: [Counter; MAX_LOCAL_RANKS],
    receives: [Counter; MAX_LOCAL_RANKS],
    report: SeqLock<[AtomicU64; REPORT_BYTES / 8]>,
    /// When the rank last inspected a stalled launch, in milliseconds.
    last_inspection: AtomicU64,
    pub ballot: Ballot,
}

impl Slot {
    pub fn state(&self) -> RankState {
        RankState::from_repr(self.state.load(Acquire)).unwrap_or(RankState::Failed)
    }

    /// A state only moves on, so a failure is not hidden by the leaving that follows it.
    pub fn advance(&self, state: RankState) {
        self.state.fetch_max(state as u64, Release);
    }

    /// How many calls of a lane this rank has finished. The lane's peer is a slot's index.
    #[inline]
    pub fn finished(&self, lane: Lane) -> &Counter {
        match lane {
            Lane::Collectives => &self.collectives,
            Lane::SendsTo(peer) => &self.sends[peer],
            Lane::ReceivesFrom(peer) => &self.receives[peer],
        }
    }

    pub fn last_inspection(&self) -> Duration {
        Duration::from_millis(self.last_inspection.load(Relaxed))
    }

    pub fn set_last_inspection(&self, time: Duration) {
        self.last_inspection.store(time.as_millis() as u64, Relaxed);
    }

    /// For one thread at a time.
    pub fn write_report(&self, report: &Report) {
        let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(report));
        self.report.write(words.iter().copied());
    }

    /// `None` if there is none yet.
    pub fn read_report(&self) -> Option<Report> {
        Report::parse(bytemuck::cast_slice(&self.report.read()?))
    }
}

pub struct StatusSegment {
    mapping: MmapRaw,
    slot_count: usize,
}

impl StatusSegment {
    /// What `size` ranks need at the start of their segment: a whole number of pages.
    pub fn bytes(size: usize) -> usize {
        size_of::<Header>() + size.min(MAX_LOCAL_RANKS) * size_of::<Slot>()
    }

    /// Maps the start of the segment of a machine with `size` ranks.
    pub fn map(segment: &Segment, size: usize) -> io::Result<Self> {
        let slot_count = size.min(MAX_LOCAL_RANKS);
        let status = Self {
            mapping: segment.map(0..Self::bytes(size))?,
            slot_count,
        };
        status.header().slot_count.store(slot_count as u64, Relaxed);
        Ok(status)
    }

    /// Maps that of a world to which this process need not belong.
    pub(super) fn map_other(segment: &Segment) -> io::Result<Self> {
        let header_only = Self {
            mapping: segment.map(0..Self::bytes(0))?,
            slot_count: 0,
        };
        let slot_count =
            MAX_LOCAL_RANKS.min(header_only.header().slot_count.load(Relaxed) as usize);
        Ok(Self {
            mapping: segment.map(0..Self::bytes(slot_count))?,
            slot_count,
        })
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the mapping is page-aligned and starts with a header. That is all atomics, valid
        // for any bytes.
        unsafe { &*self.mapping.as_ptr().cast() }
    }

    #[inline]
    pub(super) fn taint(&self) -> &SegmentTaint {
        &self.header().taint
    }

    pub(super) fn deciders(&self) -> &Deciders {
        &self.header().deciders
    }

    #[inline]
    pub(super) fn slots(&self) -> &[Slot] {
        // SAFETY: the mapping has that many after the header, page-aligned. A slot is all atomics.
        unsafe {
            let first = self.mapping.as_ptr().add(size_of::<Header>());
            std::slice::from_raw_parts(first.cast(), self.slot_count)
        }
    }
}
