//! The raw NCCL communicators of one process, and the calls on them.

use std::sync::atomic::{AtomicBool, Ordering::AcqRel};

use nccl_sys::{Comm, DataType, RedOp, Status, UniqueId};

use super::Library;
use crate::collective::{Call, Kind, Signature};
use crate::device::cuda::{Gpu, Stream};
use crate::device::{DType, Op};
use crate::error::Result;

/// One `ncclComm_t` for each rank held here. Dropping it without [`Clique::end`] aborts them.
pub struct Clique {
    pub library: &'static Library,
    comms: Vec<usize>,
    /// The first rank's. On a thread with no context, NCCL would make one on GPU 0.
    gpu: &'static Gpu,
    first: usize,
    size: usize,
    ended: AtomicBool,
}

fn data_type(dtype: DType) -> DataType {
    use DataType::*;
    [Int8, Uint8, Int32, Uint32, Int64, Uint64, Float16, Bfloat16, Float32, Float64][dtype as usize]
}

fn red_op(op: Op) -> RedOp {
    [RedOp::Sum, RedOp::Prod, RedOp::Min, RedOp::Max, RedOp::Avg][op as usize]
}

impl Clique {
    /// Blocks until every rank has come, without a deadline.
    pub fn connect(
        library: &'static Library,
        id: UniqueId,
        gpus: &[&'static Gpu],
        first: usize,
        size: usize,
    ) -> Result<Self> {
        let mut handles: Vec<Comm> = vec![std::ptr::null_mut(); gpus.len()];
        let _context = gpus[0].shield()?;
        let joined = library.group(|| {
            handles.iter_mut().zip(gpus).enumerate().try_for_each(|(index, (handle, gpu))| {
                let _context = gpu.enter()?;
                // SAFETY: `handle` stays in place until the group ends.
                let status = unsafe { (library.api.comm_init_rank)(handle, size as i32, id, (first + index) as i32) };
                library.check("ncclCommInitRank", status)
            })
        });
        // A group that fails leaves its communicators to us, and dropping the clique aborts them.
        let comms = handles.into_iter().filter(|handle| !handle.is_null()).map(|handle| handle as usize).collect();
        let clique = Self { library, comms, gpu: gpus[0], first, size, ended: AtomicBool::new(false) };
        joined.map(|()| clique)
    }

    pub fn handles(&self) -> Vec<usize> {
        self.comms.clone()
    }

    /// Notes `call` in the open NCCL group, on a stream for each rank.
    ///
    /// # Safety
    /// The clique has not ended, and the call's buffers stay valid until the streams have passed it.
    pub unsafe fn enqueue(&self, call: &Call, streams: &[Stream]) -> Result<()> {
        let Signature { kind, dtype, op, root, .. } = call.signature;
        let (api, count) = (&self.library.api, call.signature.part(self.size));
        let (dtype, bytes, op) = (data_type(dtype), count * dtype.size(), red_op(op));
        for (index, operands) in call.ranks.iter().enumerate().filter(|_| count > 0) {
            let (rank, (input, output)) = (self.first + index, operands.addresses());
            let (comm, stream) = (self.comms[index] as Comm, streams[index].handle() as nccl_sys::Stream);
            // A rank with one buffer passes it for both, as NCCL wants for a broadcast in place.
            let (from, to) =
                (if input == 0 { output } else { input } as _, if output == 0 { input } else { output } as _);
            // SAFETY: the caller's promise, and a checked call's buffers hold what its signature says.
            let (function, status) = unsafe {
                match kind {
                    Kind::AllReduce | Kind::Barrier => {
                        ("ncclAllReduce", (api.all_reduce)(from, to, count, dtype, op, comm, stream))
                    }
                    Kind::Reduce => ("ncclReduce", (api.reduce)(from, to, count, dtype, op, root as i32, comm, stream)),
                    Kind::Bcast => {
                        ("ncclBroadcast", (api.broadcast)(from, to, count, dtype, root as i32, comm, stream))
                    }
                    Kind::AllGather => ("ncclAllGather", (api.all_gather)(from, to, count, dtype, comm, stream)),
                    Kind::ReduceScatter => {
                        ("ncclReduceScatter", (api.reduce_scatter)(from, to, count, dtype, op, comm, stream))
                    }
                    Kind::Send => ("ncclSend", (api.send)(from, count, dtype, root as i32, comm, stream)),
                    Kind::Recv => ("ncclRecv", (api.recv)(to, count, dtype, root as i32, comm, stream)),
                    Kind::Gather | Kind::Scatter | Kind::AllToAll => {
                        for peer in 0..self.size {
                            let from = input + if kind.splits() { peer * bytes } else { 0 };
                            let to = output + if kind.joins() { peer * bytes } else { 0 };
                            let moves = peer != rank || from != to;
                            if moves && input != 0 && (kind != Kind::Gather || peer == root) {
                                self.library.check(
                                    "ncclSend",
                                    (api.send)(from as _, count, dtype, peer as i32, comm, stream),
                                )?;
                            }
                            if moves && output != 0 && (kind != Kind::Scatter || peer == root) {
                                self.library
                                    .check("ncclRecv", (api.recv)(to as _, count, dtype, peer as i32, comm, stream))?;
                            }
                        }
                        continue;
                    }
                }
            };
            self.library.check(function, status)?;
        }
        Ok(())
    }

    /// A failure that NCCL's own threads have met.
    ///
    /// # Safety
    /// The clique has not ended.
    pub unsafe fn async_error(&self) -> Result<()> {
        self.comms.iter().try_for_each(|&comm| {
            let mut status = Status::SUCCESS;
            // SAFETY: the caller's promise. NCCL allows this call beside any other.
            self.library.check("ncclCommGetAsyncError", unsafe {
                (self.library.api.comm_get_async_error)(comm as Comm, &mut status)
            })?;
            if status == Status::IN_PROGRESS { Ok(()) } else { self.library.check("a queued NCCL call", status) }
        })
    }

    /// Releases the communicators, once. An abort also makes their kernels give up.
    ///
    /// # Safety
    /// No other thread is using them.
    pub unsafe fn end(&self, abort: bool) {
        let end = if abort { self.library.api.comm_abort } else { self.library.api.comm_destroy };
        if !self.ended.swap(true, AcqRel) {
            let _context = self.gpu.shield();
            for &comm in &self.comms {
                // SAFETY: the caller's promise, and each handle gets here once. Nothing can be done about a failure.
                unsafe { end(comm as Comm) };
            }
        }
    }
}

impl Drop for Clique {
    fn drop(&mut self) {
        // SAFETY: nobody else has it.
        unsafe { self.end(true) };
    }
}
