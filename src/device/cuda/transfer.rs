//! Runs [`Transfer`]s on one GPU, as many to a launch as fit in the kernel's parameters.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::kernels::{self, BLOCK_BYTES, argument};
use super::ptx::Kernel;
use super::{Pinned, Stream, fan_out};
use crate::device::{Address, DType, Op, Transfer, TransferRef};
use crate::error::Result;
use crate::wait::spin_briefly;

/// The length of the table's `words`.
const WORDS: usize = 254;
/// Their length in `kernels/transfer_short.cu`.
const SHORT_WORDS: usize = 29;
// The longest transfer fits in an empty table.
const _: () = assert!(2 + 2 * crate::settings::MAX_DEVICES <= WORDS);
/// Enough blocks on each multiprocessor to keep memory busy, with a quarter of its registers left
/// for other kernels. Every multiprocessor gets as many, or another kernel's blocks would crowd
/// onto the emptier ones.
const OVERLAPPED_BLOCKS: usize = 3;
/// The first bits of a header's two lists, in its second word.
const SOURCE_LIST: u32 = 32;
const TARGET_LIST: u32 = 48;
/// The most blocks whose words the host watches: one cache line of them.
const WATCHED_BLOCKS: usize = 16;

/// `Table` in `kernels/transfer.cu`. Two-word headers fill `words` from the front, addresses from
/// the back.
#[repr(C)]
struct Parameters {
    tiles: u32,
    transfers: u16,
    op: u16,
    /// A bit per transfer whose addresses are not all alike modulo 16. Each takes four words, so 64
    /// bits are enough.
    skewed: u64,
    /// Pinned memory in which each block sets a word when it is done. The kernel skips a null one.
    done: Address,
    words: [u64; WORDS],
}

/// How many blocks share a launch's tiles.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocks {
    /// One for each tile.
    All,
    /// Few enough to leave room on the GPU for other work.
    Overlapped,
    /// One, which takes the tiles in order. Only then may transfers depend on each other.
    One,
}

/// The number of tiles in a transfer. One block takes a tile in one pass.
#[inline]
pub(crate) fn tiles_of(transfer: TransferRef) -> usize {
    transfer.bytes().div_ceil(BLOCK_BYTES)
}

/// Packs transfers into as few kernel launches as it can.
pub struct Packer {
    stream: Stream,
    blocks: Blocks,
    table: Parameters,
    dtype: DType,
    /// Unset while there are only copies, which fit any op.
    op: Option<Op>,
    /// The first of the table's words that holds an address.
    addresses_from: usize,
}

impl Packer {
    #[inline]
    pub fn new(stream: Stream, blocks: Blocks) -> Self {
        let table = Parameters {
            tiles: 0,
            transfers: 0,
            op: 0,
            skewed: 0,
            done: Address::NULL,
            words: [0; WORDS],
        };
        Self {
            stream,
            blocks,
            table,
            dtype: DType::U8,
            op: None,
            addresses_from: WORDS,
        }
    }

    fn most_blocks(&self) -> Result<usize> {
        Ok(match self.blocks {
            Blocks::All => usize::MAX,
            Blocks::Overlapped => OVERLAPPED_BLOCKS * self.stream.gpu.multiprocessors()?,
            Blocks::One => 1,
        })
    }

    /// Puts a list in the table, and gives the two bytes by which a header names it: its first word
    /// and its length.
    fn place(&mut self, addresses: &[Address]) -> u64 {
        self.addresses_from -= addresses.len();
        let words = &mut self.table.words[self.addresses_from..];
        for (word, address) in words.iter_mut().zip(addresses) {
            *word = address.as_device_ptr();
        }
        self.addresses_from as u64 | (addresses.len() as u64) << 8
    }

    /// Adds a transfer that is not empty, after launching those before it if it cannot join them.
    ///
    /// # Safety
    /// Every address is valid on the stream's GPU for the transfer's elements, in the stream's
    /// order.
    pub unsafe fn add(&mut self, transfer: &Transfer) -> Result<()> {
        let transfer = transfer.borrowed();
        if self.blocks != Blocks::One && fan_out::suits(transfer) {
            // SAFETY: the caller keeps the addresses valid in the order of this stream.
            return unsafe { fan_out::launch(self.stream, transfer, self.most_blocks()?) };
        }
        let TransferRef {
            sources, targets, ..
        } = transfer;
        // A storage type is copied as bytes, and `bool` reduces as its bytes do.
        let (dtype, count) = if transfer.dtype.has_arithmetic() {
            (transfer.dtype, transfer.count)
        } else {
            (DType::U8, transfer.bytes())
        };
        let op = if sources.len() > 1 {
            Some(transfer.op)
        } else {
            None
        };
        // In place, one list serves as both.
        let is_in_place = sources == targets;
        let header_words = 2 * (usize::from(self.table.transfers) + 1);
        let target_words = if is_in_place { 0 } else { targets.len() };
        let fits = header_words + sources.len() + target_words <= self.addresses_from;
        let has_other_op = op.is_some() && self.op.is_some() && op != self.op;
        if dtype != self.dtype || has_other_op || !fits {
            self.flush()?;
        }

        let index = usize::from(self.table.transfers);
        let source_list = self.place(sources);
        let target_list = if is_in_place {
            source_list
        } else {
            self.place(targets)
        };
        let first_tile = u64::from(self.table.tiles);
        self.table.words[2 * index] = count as u64;
        self.table.words[2 * index + 1] =
            first_tile | source_list << SOURCE_LIST | target_list << TARGET_LIST;
        let alignment = targets[0].get() % 16;
        let is_skewed = sources
            .iter()
            .chain(targets)
            .any(|address| address.get() % 16 != alignment);
        self.table.skewed |= u64::from(is_skewed) << index;
        self.table.transfers += 1;
        self.table.tiles += tiles_of(transfer) as u32;
        self.dtype = dtype;
        self.op = self.op.or(op);
        Ok(())
    }

    /// Launches what has been added, and waits a moment for it. A small kernel that says itself
    /// when it is done is heard microseconds before the driver would tell. False if the stream must
    /// still be waited for.
    pub fn flush_and_spin(&mut self) -> Result<bool> {
        let blocks = self.table.tiles as usize;
        if !(1..=WATCHED_BLOCKS).contains(&blocks) {
            self.flush()?;
            return Ok(false);
        }
        let page = Pinned::new(self.stream.gpu)?;
        // SAFETY: the page is aligned, and has a word for each of so few blocks.
        let words =
            unsafe { std::slice::from_raw_parts(page.address().as_ptr::<AtomicU32>(), blocks) };
        for word in words {
            word.store(0, Relaxed);
        }
        self.table.done = page.address();
        self.flush()?;
        if !spin_briefly(|| words.iter().all(|word| word.load(Acquire) == 1)) {
            // The page must not be used again before the kernel has written it.
            self.stream.synchronize()?;
        }
        Ok(true)
    }

    /// Moves the addresses up behind the headers, if all then fit in a short table.
    fn shorten(&mut self) -> bool {
        let header_words = 2 * usize::from(self.table.transfers);
        let gap = self.addresses_from - header_words;
        if WORDS - gap > SHORT_WORDS {
            return false;
        }
        let words = &mut self.table.words;
        words.copy_within(self.addresses_from.., header_words);
        for header in words[..header_words].chunks_exact_mut(2) {
            header[1] -= (gap as u64) << SOURCE_LIST | (gap as u64) << TARGET_LIST;
        }
        true
    }

    /// Launches what has been added.
    pub fn flush(&mut self) -> Result<()> {
        if self.table.transfers == 0 {
            return Ok(());
        }
        self.table.op = self.op.take().unwrap_or_default() as u16;
        let blocks = self.most_blocks()?.min(self.table.tiles as usize);
        let kernel = if self.shorten() {
            Kernel::ShortTransfer(self.dtype)
        } else {
            Kernel::Transfer(self.dtype)
        };
        // SAFETY: the kernel takes one table, or the front of one, whose addresses the callers of
        // `add` vouch for.
        unsafe { kernels::launch(self.stream, kernel, blocks, &mut [argument(&self.table)]) }?;
        self.table.tiles = 0;
        self.table.transfers = 0;
        self.table.skewed = 0;
        self.addresses_from = WORDS;
        Ok(())
    }
}
