//! The kernel of `index` and `indexCopy`, in the words of [`crate::device::packing`].

use super::Stream;
use super::kernels::{self, THREADS, argument};
use super::ptx::Kernel;
use crate::device::Address;
use crate::device::packing::{Direction, Packing};
use crate::error::Result;

/// So many indices go among the kernel's parameters, which takes no allocation and no wait.
pub const MAX_LISTED: usize = THREADS;
/// `THREADS * DEPTH` in `kernels/index.cu`.
const BLOCK_UNITS: usize = THREADS * 4;
/// Each block first reads the listed indices, which takes as long as moving a tile of small units.
/// So a large tensor gets only enough blocks to even out the multiprocessors' work.
const BLOCKS_PER_MULTIPROCESSOR: usize = 32;
const MAX_UNIT_BYTES: usize = 16;

pub enum Indices<'a> {
    Listed(&'a [u64]),
    /// 64-bit integers on the GPU.
    At(Address),
}

/// `Job` in `kernels/index.cu`.
#[repr(C)]
struct Job {
    whole: Address,
    packed: Address,
    indices: Address,
    size: usize,
    count: usize,
    width: usize,
    total: usize,
    unit_bytes: u32,
    unpacks: u32,
    listed: [u64; MAX_LISTED],
}

/// # Safety
/// The target and the source are apart, and valid on the stream's GPU for the bytes that `packing`
/// gives them (at least one), in the stream's order. So are the indices. None that is unpacked
/// comes twice.
pub unsafe fn launch(
    stream: Stream,
    packing: &Packing,
    addresses: [Address; 2],
    indices: Indices,
) -> Result<()> {
    let [whole, packed] = packing.whole_and_packed(addresses);
    // The widest load for which every run of both tensors is aligned.
    let low_bits = whole.get() | packed.get() | packing.run_bytes | MAX_UNIT_BYTES;
    let unit_bytes = 1 << low_bits.trailing_zeros();
    let mut job = Job {
        whole,
        packed,
        indices: Address::NULL,
        size: packing.size,
        count: packing.index_count,
        width: packing.run_bytes / unit_bytes,
        total: packing.packed_bytes() / unit_bytes,
        unit_bytes: unit_bytes as u32,
        unpacks: u32::from(packing.direction == Direction::Unpack),
        listed: [0; MAX_LISTED],
    };
    match indices {
        Indices::Listed(list) => job.listed[..packing.index_count].copy_from_slice(list),
        Indices::At(address) => job.indices = address,
    }
    let most_blocks = BLOCKS_PER_MULTIPROCESSOR * stream.gpu.multiprocessors()?;
    let blocks = most_blocks.min(job.total.div_ceil(BLOCK_UNITS));
    // SAFETY: the kernel takes one job, whose addresses the caller vouches for.
    unsafe { kernels::launch(stream, Kernel::Index, blocks, &mut [argument(&job)]) }
}
