//! Words in pinned memory in which the streams write the number of each launch that they have
//! passed.
//!
//! The watchdog learns of progress from these, and not from events: a driver call could block
//! behind another thread's, which is itself waiting for the stalled kernel.

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use crate::device::Address;
use crate::device::cuda::{Gpu, Pinned};
use crate::error::Result;
use crate::transport::GpuLaunch;

/// One rank's marks. Overlapped launches have their own, since two streams that wrote one word
/// could take it back.
#[derive(Default)]
#[repr(C)]
struct RankMarks {
    in_order: AtomicU64,
    overlapped: AtomicU64,
}

impl RankMarks {
    #[inline]
    fn of(&self, launch: &GpuLaunch) -> &AtomicU64 {
        if launch.is_overlapped() {
            &self.overlapped
        } else {
            &self.in_order
        }
    }

    #[inline]
    fn read(&self) -> (u64, u64) {
        (self.in_order.load(Acquire), self.overlapped.load(Acquire))
    }
}

pub struct Marks {
    page: ManuallyDrop<Pinned>,
    /// The last value that was queued for each mark.
    queued: Vec<RankMarks>,
}

impl Marks {
    pub fn new(gpu: &'static Gpu, ranks: usize) -> Result<Self> {
        assert!(ranks * size_of::<RankMarks>() <= Pinned::BYTES);
        let page = ManuallyDrop::new(Pinned::new(gpu)?);
        let marks = Self {
            page,
            queued: (0..ranks).map(|_| RankMarks::default()).collect(),
        };
        for rank in marks.written() {
            rank.in_order.store(0, Relaxed);
            rank.overlapped.store(0, Relaxed);
        }
        Ok(marks)
    }

    #[inline]
    fn written(&self) -> &[RankMarks] {
        // SAFETY: `new` has checked that they fit in the page, which is aligned. The GPU writes
        // whole words.
        unsafe {
            std::slice::from_raw_parts(self.page.address().as_ptr::<RankMarks>(), self.queued.len())
        }
    }

    /// Has each rank's stream say when it has passed the launch.
    pub fn queue(&self, launch: &GpuLaunch) -> Result<()> {
        for (rank, stream) in launch.streams().iter().enumerate() {
            let mark = self.written()[rank].of(launch);
            // SAFETY: the mark is pinned, and is not freed while a stream has yet to write it.
            unsafe { stream.write_when_done(Address::of(mark.as_ptr()), launch.sequence()) }?;
            self.queued[rank]
                .of(launch)
                .store(launch.sequence(), Relaxed);
        }
        Ok(())
    }

    /// The last launch that all ranks have passed. NCCL runs a communicator's launches in order,
    /// whatever their streams.
    #[inline]
    pub fn last_passed(&self) -> u64 {
        let last_of_each = self.written().iter().map(|rank| {
            let (in_order, overlapped) = rank.read();
            in_order.max(overlapped)
        });
        last_of_each.min().unwrap_or(0)
    }

    /// Whether the streams have passed every launch that was queued.
    pub fn are_all_written(&self) -> bool {
        let mut pairs = self.written().iter().zip(&self.queued);
        pairs.all(|(written, queued)| written.read() == queued.read())
    }
}

impl Drop for Marks {
    fn drop(&mut self) {
        // A page that a stream has yet to write must not go to anything else.
        if self.are_all_written() {
            // SAFETY: this is the only drop of the page, and nothing uses it afterwards.
            unsafe { ManuallyDrop::drop(&mut self.page) };
        }
    }
}
