//! An allReduce by `avg` on a window, as a scaling and then a sum.
//!
//! NCCL's kernels for windows cannot average in an allReduce. Its others multiply each input by
//! 1/n, rounded to the type, and then add. Doing that first step ourselves gives the same terms,
//! and leaves NCCL a sum, for which it has those kernels.

use crate::collective::{Call, Kind};
use crate::device::cuda::{Stream, elementwise};
use crate::device::{DType, Op, Scalar, Update};
use crate::error::Result;
use crate::memory::Buffer;

/// In a smaller call the scaling's launch costs more than the window saves.
const LEAST_BYTES: usize = 1 << 20;

/// Whether the collective of a launch gains from it, if its registered tensors are windows. All
/// ranks get one answer, since they agree on their collectives and on places in those tensors.
///
/// It must be the launch's only collective. A scaling for each call of a group would break the
/// bounds that keep the driver's queue from filling, which count launches.
#[inline]
pub fn suits(calls: &[Call]) -> bool {
    let mut collectives = calls.iter().filter(|call| !call.kind().is_point_to_point());
    let (Some(call), None) = (collectives.next(), collectives.next()) else {
        return false;
    };
    let signature = call.signature();
    let operands = &call.operands()[0];
    signature.op == Op::Avg
        && signature.kind == Kind::AllReduce
        // The types that NCCL sums on windows.
        && matches!(signature.dtype, DType::F32 | DType::F16 | DType::BF16)
        && signature.count * signature.dtype.size() >= LEAST_BYTES
        && call.registered().is_any()
        // The scaling changes the input.
        && operands.input().map(Buffer::address) == operands.output().map(Buffer::address)
}

/// Scales the buffer of this process's rank at `index`, for a collective that [`suits`].
///
/// # Safety
/// `stream` is on that rank's GPU, and has the use of its buffer.
pub unsafe fn scale(call: &Call, index: usize, stream: Stream) -> Result<()> {
    let signature = call.signature();
    let output = call.operands()[index].output().expect("an output");
    let exact = Scalar::Real(1.0 / call.routing().senders().len() as f64);
    let share = signature.dtype.round(exact);
    // SAFETY: the buffer has that many elements, and the stream has the use of it.
    unsafe {
        elementwise::update(
            stream,
            signature.dtype,
            signature.count,
            [output.address(); 2],
            Update::Mul,
            share,
        )
    }
}
