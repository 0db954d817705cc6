//! Each kind of call, as NCCL's functions.

use std::ffi::c_void;

use nccl_sys::{Comm, DataType, RedOp};

use super::Library;
use super::passes::Pass;
use crate::collective::{Call, Kind, Part, RankCall};
use crate::device::{DType, Op};
use crate::error::Result;
use crate::memory::Buffer;

/// The type that NCCL is told, and how many of its elements make one of ours.
fn data_type(dtype: DType) -> (DataType, usize) {
    let own = match dtype {
        DType::I8 => DataType::Int8,
        DType::U8 => DataType::Uint8,
        DType::I32 => DataType::Int32,
        DType::U32 => DataType::Uint32,
        DType::I64 => DataType::Int64,
        DType::U64 => DataType::Uint64,
        DType::F16 => DataType::Float16,
        DType::BF16 => DataType::Bfloat16,
        DType::F32 => DataType::Float32,
        DType::F64 => DataType::Float64,
        // These go as bytes. The checks let only `bool` be reduced, by the ops that suit its bytes.
        DType::Bool | DType::I16 | DType::U16 | DType::E4M3 | DType::E5M2 => {
            return (DataType::Uint8, dtype.size());
        }
    };
    (own, 1)
}

fn red_op(op: Op) -> RedOp {
    match op {
        Op::Sum => RedOp::Sum,
        Op::Prod => RedOp::Prod,
        Op::Min => RedOp::Min,
        Op::Max => RedOp::Max,
        Op::Avg => RedOp::Avg,
    }
}

/// The functions of NCCL's that a call is made of.
enum Function {
    AllReduce,
    Reduce,
    Broadcast,
    AllGather,
    ReduceScatter,
    /// A reduce to each rank.
    ReduceParts,
    /// Sends and receives.
    Exchange,
}

impl Function {
    #[inline]
    fn of(call: &Call) -> Self {
        // NCCL's kernels for windows need equal offsets, to which no uneven call is held.
        let is_even = call.routing().has_equal_parts() && !call.registered().is_any();
        match call.kind() {
            Kind::AllGatherV if is_even => Self::AllGather,
            Kind::ReduceScatterV if is_even => Self::ReduceScatter,
            Kind::ReduceScatterV => Self::ReduceParts,
            Kind::AllGatherV | Kind::GatherV | Kind::ScatterV | Kind::AllToAllV => Self::Exchange,
            Kind::AllReduce | Kind::Barrier => Self::AllReduce,
            Kind::Reduce => Self::Reduce,
            Kind::Bcast => Self::Broadcast,
            Kind::AllGather => Self::AllGather,
            Kind::ReduceScatter => Self::ReduceScatter,
            Kind::Gather | Kind::Scatter | Kind::AllToAll | Kind::Send | Kind::Recv => {
                Self::Exchange
            }
        }
    }
}

/// Whether NCCL sees the call as sends and receives.
pub fn is_exchange(call: &Call) -> bool {
    matches!(Function::of(call), Function::Exchange)
}

/// One rank's call, with the arguments that NCCL's functions share.
pub struct Binding<'a> {
    library: &'a Library,
    call: &'a Call,
    rank: RankCall<'a>,
    /// A rank with one buffer passes it for both, as NCCL wants for a broadcast in place.
    send_buffer: *const c_void,
    recv_buffer: *mut c_void,
    /// Elements of `dtype` that go from one rank to one other.
    count: usize,
    dtype: DataType,
    /// Elements of `dtype` in one of the call's.
    scale: usize,
    op: RedOp,
    root: i32,
    comm: Comm,
    stream: nccl_sys::Stream,
}

impl<'a> Binding<'a> {
    /// For this process's rank at `index`. `op` is what is left for NCCL to do of the call's.
    ///
    /// # Safety
    /// `comm` is that rank's communicator, and lives as long as the result. The call's buffers stay
    /// valid until `stream` has passed it.
    #[inline]
    pub unsafe fn new(
        library: &'a Library,
        call: &'a Call,
        op: Op,
        index: usize,
        comm: Comm,
        stream: nccl_sys::Stream,
    ) -> Self {
        let rank = call.rank(index);
        let (input, output) = (rank.operands().input(), rank.operands().output());
        let send_buffer = input.or(output).expect("every rank has a buffer");
        let recv_buffer = output.unwrap_or(send_buffer);
        let signature = call.signature();
        let (dtype, scale) = data_type(signature.dtype);
        let avoids_windows = signature.kind == Kind::AllReduce
            && op == Op::Avg
            && library.fails_to_average_windows();
        let address_of = |buffer: &Buffer| {
            if avoids_windows {
                call.unregistered_address(buffer)
            } else {
                buffer.address()
            }
        };
        Self {
            library,
            call,
            rank,
            send_buffer: address_of(send_buffer).as_ptr(),
            recv_buffer: address_of(recv_buffer).as_mut_ptr(),
            count: call.routing().largest_part() * scale,
            dtype,
            scale,
            op: red_op(op),
            root: signature.root as i32,
            comm,
            stream,
        }
    }

    /// Adds to the open NCCL group what `pass` has of the call.
    #[inline]
    pub fn enqueue(&self, pass: Pass) -> Result<()> {
        match Function::of(self.call) {
            Function::Exchange => self.exchange(pass),
            _ if !pass.has_collectives() => Ok(()),
            Function::AllReduce => self.all_reduce(),
            Function::Reduce => self.reduce(),
            Function::Broadcast => self.broadcast(),
            Function::AllGather => self.all_gather(),
            Function::ReduceScatter => self.reduce_scatter(),
            Function::ReduceParts => self.reduce_parts(),
        }
    }

    /// <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api/colls.html#ncclallreduce>
    fn all_reduce(&self) -> Result<()> {
        let Self {
            send_buffer,
            recv_buffer,
            count,
            dtype,
            op,
            comm,
            stream,
            ..
        } = *self;
        // SAFETY: both buffers of a checked allReduce have `count` elements, and `new` was promised
        // the rest.
        let status = unsafe {
            (self.library.api.all_reduce)(send_buffer, recv_buffer, count, dtype, op, comm, stream)
        };
        self.library.check("ncclAllReduce", status)
    }

    /// <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api/colls.html#ncclreduce>
    fn reduce(&self) -> Result<()> {
        let Self {
            send_buffer,
            recv_buffer,
            count,
            dtype,
            op,
            root,
            comm,
            stream,
            ..
        } = *self;
        // SAFETY: both buffers have `count` elements, and NCCL writes only the root's.
        let status = unsafe {
            (self.library.api.reduce)(
                send_buffer,
                recv_buffer,
                count,
                dtype,
                op,
                root,
                comm,
                stream,
            )
        };
        self.library.check("ncclReduce", status)
    }

    /// <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api/colls.html#ncclbroadcast>
    fn broadcast(&self) -> Result<()> {
        let Self {
            send_buffer,
            recv_buffer,
            count,
            dtype,
            root,
            comm,
            stream,
            ..
        } = *self;
        // SAFETY: the one buffer has `count` elements, and NCCL does not write the root's when it
        // is in place.
        let status = unsafe {
            (self.library.api.broadcast)(send_buffer, recv_buffer, count, dtype, root, comm, stream)
        };
        self.library.check("ncclBroadcast", status)
    }

    /// <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api/colls.html#ncclallgather>
    fn all_gather(&self) -> Result<()> {
        let Self {
            send_buffer,
            recv_buffer,
            count,
            dtype,
            comm,
            stream,
            ..
        } = *self;
        // SAFETY: the input has `count` elements, and the output as many for each rank.
        let status = unsafe {
            (self.library.api.all_gather)(send_buffer, recv_buffer, count, dtype, comm, stream)
        };
        self.library.check("ncclAllGather", status)
    }

    /// <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api/colls.html#ncclreducescatter>
    fn reduce_scatter(&self) -> Result<()> {
        let Self {
            send_buffer,
            recv_buffer,
            count,
            dtype,
            op,
            comm,
            stream,
            ..
        } = *self;
        // SAFETY: the output has `count` elements, and the input as many for each rank.
        let status = unsafe {
            (self.library.api.reduce_scatter)(
                send_buffer,
                recv_buffer,
                count,
                dtype,
                op,
                comm,
                stream,
            )
        };
        self.library.check("ncclReduceScatter", status)
    }

    /// An uneven reduceScatter, which NCCL lacks, as a reduce to each rank.
    fn reduce_parts(&self) -> Result<()> {
        for root in self.rank.peers() {
            let part = self.rank.sends_to(root).expect("a part for each rank");
            if part.count() == 0 {
                continue;
            }
            let is_root = root == self.rank.rank();
            let reduction = Self {
                send_buffer: part.address().as_ptr(),
                recv_buffer: if is_root {
                    self.recv_buffer
                } else {
                    part.address().as_mut_ptr()
                },
                count: part.count() * self.scale,
                root: root as i32,
                ..*self
            };
            reduction.reduce()?;
        }
        Ok(())
    }

    /// Any call that does not reduce, as sends and receives. NCCL's own gather, scatter and
    /// all-to-all are this loop, and came only with 2.28. Empty parts go too, so that the first
    /// call makes every connection that later counts could need.
    ///
    /// <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/usage/p2p.html>
    fn exchange(&self, pass: Pass) -> Result<()> {
        let peers = self.rank.peers();
        for peer in peers.filter(|&peer| pass.has_pair(self.rank.rank(), peer)) {
            let (sent, received) = (self.rank.sends_to(peer), self.rank.receives_from(peer));
            let is_in_place = sent
                .zip(received)
                .is_some_and(|(sent, received)| sent.address() == received.address());
            if is_in_place && peer == self.rank.rank() {
                continue;
            }
            if let Some(part) = sent {
                self.send(part, peer)?;
            }
            if let Some(part) = received {
                self.recv(part, peer)?;
            }
        }
        Ok(())
    }

    /// <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api/p2p.html#ncclsend>
    fn send(&self, part: Part, peer: usize) -> Result<()> {
        let Self {
            dtype,
            comm,
            stream,
            ..
        } = *self;
        let buffer = part.unregistered_address(self.call).as_ptr();
        let count = part.count() * self.scale;
        // SAFETY: a part lies inside the call's input.
        let status =
            unsafe { (self.library.api.send)(buffer, count, dtype, peer as i32, comm, stream) };
        self.library.check("ncclSend", status)
    }

    /// <https://docs.nvidia.com/deeplearning/nccl/user-guide/docs/api/p2p.html#ncclrecv>
    fn recv(&self, part: Part, peer: usize) -> Result<()> {
        let Self {
            dtype,
            comm,
            stream,
            ..
        } = *self;
        let buffer = part.unregistered_address(self.call).as_mut_ptr();
        let count = part.count() * self.scale;
        // SAFETY: a part lies inside the call's output.
        let status =
            unsafe { (self.library.api.recv)(buffer, count, dtype, peer as i32, comm, stream) };
        self.library.check("ncclRecv", status)
    }
}
