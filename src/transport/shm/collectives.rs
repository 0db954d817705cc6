//! The collectives, in steps: every rank writes its stage, waits for all, and reads the others' stages.
//!
//! Every `unsafe` block here rests on the same facts: a checked call's buffers hold what its signature says,
//! ranks agree on the signature before any reads a stage, and stages are used as `handoff::place` says.

use smallvec::smallvec;

use super::hints::{offer, reclaim};
use super::layout::STAGE_BYTES;
use super::{Shm, copy};
use crate::collective::{Call, Kind, Note, Signature};
use crate::device::cpu::transfer::{self, STREAMED_FROM};
use crate::device::{Addresses, Transfer};
use crate::error::Result;

/// What one rank gives one other in a step: small enough to stay in cache, large enough to pay for the wait.
const CHUNK_BYTES: usize = 128 << 10;
/// Up to here, every rank reducing everything is cheaper than a second step.
const ONE_STEP_BYTES: usize = 8 << 10;

struct Run<'a> {
    shm: &'a Shm,
    steps: &'a mut u64,
    call: &'a Call,
    /// Until the first step has compared it.
    note: Option<Note>,
    rank: usize,
    ranks: usize,
    /// 0 where this rank has none.
    input: usize,
    output: usize,
    /// Bytes that go from one rank to one other.
    part: usize,
    /// Whether the output is written around the cache.
    streamed: bool,
}

/// # Safety
/// No other thread uses the call's output or writes its input.
pub unsafe fn run(shm: &Shm, steps: &mut u64, call: &Call, company: usize) -> Result<()> {
    let (rank, ranks, signature) = (shm.watch.rank, shm.watch.size, call.signature);
    let ((input, output), part) = (call.ranks[0].addresses(), signature.part(ranks) * signature.dtype.size());
    let written = call.ranks[0].output.as_ref().map_or(0, |output| output.bytes());
    let streamed = input != output && written * ranks >= STREAMED_FROM;
    let mut run =
        Run { shm, steps, call, note: Some(call.note().among(company)), rank, ranks, input, output, part, streamed };
    let slot = CHUNK_BYTES.min(STAGE_BYTES / ranks / 64 * 64);
    match signature.kind {
        _ if part == 0 => run.step(),
        Kind::AllReduce | Kind::Reduce if part > ONE_STEP_BYTES && (ranks > 2 || signature.kind == Kind::AllReduce) => {
            run.chunks(slot * ranks, Run::reduce_in_slices)
        }
        kind if kind.splits() => run.chunks(slot, Run::deal),
        _ => run.chunks(CHUNK_BYTES, Run::show),
    }
}

impl Run<'_> {
    fn chunks(&mut self, bytes: usize, each: impl Fn(&mut Self, usize, usize) -> Result<()>) -> Result<()> {
        (0..self.part).step_by(bytes).try_for_each(|at| each(self, at, bytes.min(self.part - at)))
    }

    /// Where this rank writes for the coming step.
    #[inline]
    fn next_stage(&self) -> usize {
        self.shm.layout.stage(self.rank, *self.steps + 1).data()
    }

    /// Where `rank` wrote for the last step.
    #[inline]
    fn stage_of(&self, rank: usize) -> usize {
        self.shm.layout.stage(rank, *self.steps).data()
    }

    /// Shows this rank's stage and waits for all the others'. A call's first step compares the calls.
    #[inline]
    fn step(&mut self) -> Result<()> {
        *self.steps += 1;
        let (step, layout) = (*self.steps, &self.shm.layout);
        let (note, own) = (self.note.take(), &layout.stage(self.rank, step).post);
        if let Some(note) = note {
            // SAFETY: see the module's note.
            unsafe { own.note.get().write(note) };
        }
        own.count.set(step);
        let mut waiting_for = (0..self.ranks).filter(|&peer| peer != self.rank).peekable();
        self.shm.wait(|| {
            while let Some(peer) = waiting_for.next_if(|&peer| layout.stage(peer, step).post.count.get() == step) {
                // SAFETY: see the module's note.
                let other = unsafe { &*layout.stage(peer, step).post.note.get() };
                note.as_ref().map_or(Ok(()), |note| note.check(self.rank, (peer, other)))?;
            }
            Ok(waiting_for.peek().is_none())
        })
    }

    /// Combines `bytes` from each rank, in rank order: this rank's at `own`, the others' at `offset` in their stages.
    #[inline]
    fn reduce(&self, own: usize, offset: usize, targets: Addresses, bytes: usize) {
        let Signature { dtype, op, .. } = self.call.signature;
        let mut transfer = Transfer { sources: Addresses::new(), targets, count: bytes / dtype.size(), dtype, op };
        for rank in 0..self.ranks {
            transfer.sources.push(if rank == self.rank { own } else { self.stage_of(rank) + offset });
        }
        // SAFETY: see the module's note.
        unsafe { transfer::run(&transfer, 0..transfer.count, self.streamed.into()) };
    }

    /// Fills the output at `at` from each rank that gives to it.
    #[inline]
    fn receive(&self, own: usize, offset: usize, at: usize, bytes: usize) {
        let Signature { kind, root, .. } = self.call.signature;
        let source = |rank| if rank == self.rank { own } else { self.stage_of(rank) + offset };
        // SAFETY: see the module's note.
        unsafe {
            if kind.reduces() {
                self.reduce(own, offset, smallvec![self.output + at], bytes);
            } else if kind.joins() {
                // Starting at its own rank spreads the readers over the stages.
                for rank in (self.rank..self.ranks).chain(0..self.rank) {
                    copy(self.output + rank * self.part + at, source(rank), bytes, self.streamed);
                }
            } else {
                copy(self.output + at, source(root), bytes, self.streamed);
            }
        }
    }

    /// One step in which a rank shows the same bytes to all.
    #[inline]
    fn show(&mut self, at: usize, bytes: usize) -> Result<()> {
        let only_reader = self.call.signature.kind.ends_at_root() && self.output != 0;
        if self.input != 0 && !only_reader {
            // SAFETY: see the module's note.
            unsafe { copy(self.next_stage(), self.input + at, bytes, false) };
            offer(self.next_stage(), bytes);
        }
        self.step()?;
        if self.output != 0 {
            self.receive(self.input + at, 0, at, bytes);
        }
        if self.input != 0 {
            reclaim(self.next_stage(), bytes);
        }
        Ok(())
    }

    /// One step in which a rank shows each other rank its own part.
    fn deal(&mut self, at: usize, bytes: usize) -> Result<()> {
        let (stride, input) = (bytes.next_multiple_of(64), |run: &Self, rank: usize| run.input + rank * run.part + at);
        for rank in (0..self.ranks).filter(|&rank| rank != self.rank && self.input != 0) {
            // SAFETY: see the module's note.
            unsafe { copy(self.next_stage() + rank * stride, input(self, rank), bytes, false) };
            offer(self.next_stage() + rank * stride, bytes);
        }
        self.step()?;
        self.receive(input(self, self.rank), self.rank * stride, at, bytes);
        Ok(())
    }

    /// Two steps: each rank reduces one slice, and then those with an output collect the slices.
    fn reduce_in_slices(&mut self, at: usize, bytes: usize) -> Result<()> {
        let width = bytes.div_ceil(self.ranks).next_multiple_of(64);
        let slice = |rank: usize| bytes.min(rank * width)..bytes.min((rank + 1) * width);
        let (own, input, output, stage) = (slice(self.rank), self.input + at, self.output + at, self.next_stage());
        // SAFETY: see the module's note.
        unsafe {
            copy(stage, input, own.start, false);
            copy(stage + own.end, input + own.end, bytes - own.end, false);
        }
        self.step()?;
        let Signature { kind, root, .. } = self.call.signature;
        let mut targets: Addresses = (self.output != 0).then_some(output + own.start).into_iter().collect();
        // A result that replaces its input goes back in cache lines that this core has just fetched, and that only
        // their owner reads next. Nobody else touches this slice of a stage between the two steps.
        let takers = (0..self.ranks).filter(|&rank| rank != self.rank && (kind == Kind::AllReduce || rank == root));
        targets.extend(takers.map(|rank| self.stage_of(rank) + own.start));
        self.reduce(input + own.start, own.start, targets, own.len());
        self.step()?;
        for rank in (self.rank + 1..self.ranks).chain(0..self.rank).filter(|_| self.output != 0) {
            // SAFETY: see the module's note.
            unsafe { copy(output + slice(rank).start, stage + slice(rank).start, slice(rank).len(), self.streamed) };
        }
        Ok(())
    }
}
