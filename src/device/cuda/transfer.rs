//! Runs [`Transfer`]s on one GPU, as many to a launch as fit in the kernel's parameters.

use super::Stream;
use super::kernels::{self, BLOCK_BYTES, Kernel, argument};
use crate::device::{DType, Op, Transfer};
use crate::error::Result;

const WORDS: usize = 254;

/// `Table` in `kernels/transfer.cu`. Two-word headers fill `words` from the front, addresses from the back.
#[repr(C)]
struct Table {
    transfers: u32,
    op: u32,
    /// A bit per transfer whose addresses are not all alike modulo 16. Each takes four words, so 64 bits are enough.
    skewed: u64,
    words: [u64; WORDS],
}

struct Launch {
    table: Table,
    dtype: DType,
    /// Unset while there are only copies, which fit any op.
    op: Option<Op>,
    blocks: usize,
    addresses_from: usize,
}

impl Launch {
    fn new(dtype: DType) -> Self {
        let table = Table { transfers: 0, op: 0, skewed: 0, words: [0; WORDS] };
        Self { table, dtype, op: None, blocks: 0, addresses_from: WORDS }
    }

    fn place(&mut self, addresses: &[usize]) -> u64 {
        self.addresses_from -= addresses.len();
        let words = &mut self.table.words[self.addresses_from..];
        words.iter_mut().zip(addresses).for_each(|(word, &address)| *word = address as u64);
        self.addresses_from as u64 | (addresses.len() as u64) << 8
    }

    /// Adds the transfer, unless it needs a launch of its own.
    fn add(&mut self, transfer: &Transfer) -> bool {
        let Transfer { sources, targets, count, dtype, op } = transfer;
        let op = (sources.len() > 1).then_some(*op);
        let (index, in_place) = (self.table.transfers as usize, sources == targets);
        let words = 2 * (index + 1) + sources.len() + if in_place { 0 } else { targets.len() };
        if *dtype != self.dtype || op.zip(self.op).is_some_and(|(a, b)| a != b) || words > self.addresses_from {
            return false;
        }
        let from = self.place(sources);
        let to = if in_place { from } else { self.place(targets) };
        self.table.words[2 * index] = *count as u64;
        self.table.words[2 * index + 1] = self.blocks as u64 | from << 32 | to << 48;
        let skewed = sources.iter().chain(targets).any(|address| (address ^ targets[0]) % 16 != 0);
        self.table.skewed |= u64::from(skewed) << index;
        self.table.transfers += 1;
        self.op = self.op.or(op);
        self.blocks += (count * dtype.size()).div_ceil(BLOCK_BYTES);
        true
    }

    unsafe fn start(&mut self, stream: Stream) -> Result<()> {
        self.table.op = self.op.unwrap_or_default() as u32;
        // SAFETY: the kernel takes one table, whose addresses the caller vouches for.
        unsafe { kernels::launch(stream, (Kernel::Transfer, self.dtype), self.blocks, &mut [argument(&self.table)]) }
    }
}

/// Queues independent transfers, none of them empty.
///
/// # Safety
/// Every address is valid on the stream's GPU for its transfer's elements, in the stream's order.
pub unsafe fn run_all(stream: Stream, transfers: &[Transfer]) -> Result<()> {
    let mut rest = transfers;
    while let Some(first) = rest.first() {
        let mut launch = Launch::new(first.dtype);
        rest = &rest[rest.iter().take_while(|transfer| launch.add(transfer)).count()..];
        // SAFETY: the caller's promise.
        unsafe { launch.start(stream) }?;
    }
    Ok(())
}

// The longest transfer fits in an empty table, so every launch takes at least one.
const _: () = assert!(2 + 2 * crate::settings::MAX_DEVICES <= WORDS);
