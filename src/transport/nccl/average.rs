//! An allReduce by `avg` on a window, as a scaling and then a sum.
//!
//! NCCL's kernels for windows cannot average in an allReduce. Its others multiply each input by
//! 1/n, rounded to the type, and then add. Doing that first step ourselves gives the same terms,
//! and leaves NCCL a sum, which is twice as fast on a window.

use crate::collective::{Call, Kind};
use crate::device::cuda::{Stream, elementwise};
use crate::device::{DType, Op, Scalar, Update};
use crate::error::Result;

/// Whether the call gains from it, if its registered tensors are windows. It must be in place,
/// since the scaling changes the input. Ranks agree on that, as on all places in those tensors.
#[inline]
pub fn suits(call: &Call) -> bool {
    let signature = call.signature();
    let operands = &call.operands()[0];
    signature.op == Op::Avg
        && signature.kind == Kind::AllReduce
        // The types that NCCL sums on windows.
        && matches!(signature.dtype, DType::F32 | DType::F16 | DType::BF16)
        && call.registered().is_any()
        && (operands.input().zip(operands.output())).is_some_and(|(input, output)| input.overlaps(output))
}

/// Scales the buffer of this process's rank at `index`, for a call that [`suits`] and is not empty.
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
