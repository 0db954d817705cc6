//! The kernel of `index` and `indexCopy`, in the words of [`crate::device::packing`].

use super::Stream;
use super::kernels::{self, THREADS, argument};
use super::ptx::Kernel;
use crate::device::Address;
use crate::device::packing::{Direction, Packing};
use crate::error::Result;

/// So many indices go among the kernel's parameters, which takes no allocation and no wait.
pub const MAX_LISTED: usize = THREADS;
/// `DEPTH` in `kernels/index.cu`: the units that a thread has in flight.
const DEPTH: usize = 4;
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
    slabs: usize,
    size: usize,
    count: usize,
    width: usize,
    abreast: usize,
    unit_bytes: u32,
    unpacks: u32,
    listed: [u64; MAX_LISTED],
    positions: [u8; MAX_LISTED],
}

impl Job {
    /// An unpacking sweep gets them sorted, so that neighbouring threads write neighbouring bytes.
    /// Scattered reads cost far less than scattered writes.
    fn list(&mut self, indices: &[u64]) {
        let positions = &mut self.positions[..indices.len()];
        if self.abreast > 0 && self.unpacks == 1 {
            positions.sort_unstable_by_key(|&position| indices[usize::from(position)]);
        }
        for (listed, &mut position) in self.listed.iter_mut().zip(positions) {
            *listed = indices[usize::from(position)];
        }
    }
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
    let width = packing.run_bytes / unit_bytes;
    let slab_units = packing.index_count * width;
    let most_blocks = BLOCKS_PER_MULTIPROCESSOR * stream.gpu.multiprocessors()?;
    let abreast = (most_blocks * THREADS)
        .div_ceil(slab_units)
        .min(packing.slabs / DEPTH);
    let blocks = if abreast > 0 {
        (abreast * slab_units).div_ceil(THREADS)
    } else {
        most_blocks.min((packing.slabs * slab_units).div_ceil(THREADS * DEPTH))
    };
    let mut job = Job {
        whole,
        packed,
        indices: Address::NULL,
        slabs: packing.slabs,
        size: packing.size,
        count: packing.index_count,
        width,
        abreast,
        unit_bytes: unit_bytes as u32,
        unpacks: u32::from(packing.direction == Direction::Unpack),
        listed: [0; MAX_LISTED],
        positions: std::array::from_fn(|position| position as u8),
    };
    match indices {
        Indices::Listed(list) => job.list(list),
        Indices::At(address) => job.indices = address,
    }
    // SAFETY: the kernel takes one job, whose addresses the caller vouches for.
    unsafe { kernels::launch(stream, Kernel::Index, blocks, &mut [argument(&job)]) }
}
