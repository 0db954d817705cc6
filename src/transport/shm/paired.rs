//! Sends and receives. All those of a launch move together, so their order in a group does not matter.
//! A send ends only when its last chunk has been taken: nothing is buffered, as on GPUs.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Shm, copy};
use crate::collective::{Call, Kind, Note};
use crate::error::Result;

/// The calls to or from one peer, in order.
struct Queue<'a> {
    kind: Kind,
    peer: usize,
    calls: VecDeque<&'a Call>,
    /// Chunks of the first call that have been posted or taken.
    moved: usize,
}

/// # Safety
/// No other thread uses the calls' outputs or writes their inputs.
pub unsafe fn run<'a>(shm: &Shm, calls: impl Iterator<Item = &'a Call>) -> Result<()> {
    let mut queues: Vec<Queue> = Vec::new();
    for call in calls {
        let (kind, peer) = (call.signature.kind, call.signature.root);
        match queues.iter_mut().find(|queue| (queue.kind, queue.peer) == (kind, peer)) {
            Some(queue) => queue.calls.push_back(call),
            None => queues.push(Queue { kind, peer, calls: [call].into(), moved: 0 }),
        }
    }
    while !queues.is_empty() {
        // SAFETY: the caller's promise.
        shm.wait(|| queues.iter_mut().try_fold(false, |any, queue| Ok(unsafe { queue.advance(shm) }? || any)))?;
        queues.retain(|queue| !queue.calls.is_empty());
    }
    Ok(())
}

impl Queue<'_> {
    /// Moves one chunk or ends one call, if that needs no wait.
    unsafe fn advance(&mut self, shm: &Shm) -> Result<bool> {
        let (call, rank, layout) = (self.calls[0], shm.watch.rank, &shm.layout);
        let (from, to) = if self.kind == Kind::Send { (rank, self.peer) } else { (self.peer, rank) };
        let channel = layout.channel(from, to);
        let (total, size) = (call.signature.count * call.signature.dtype.size(), layout.chunk_bytes());
        // An empty message is one empty chunk, so that it too is matched and compared.
        let (chunks, at) = (total.div_ceil(size).max(1), self.moved * size);
        let (bytes, (input, output)) = (size.min(total.saturating_sub(at)), call.ranks[0].addresses());
        let ended = if self.kind == Kind::Send {
            let posted = channel.post.count.load(Relaxed);
            let waiting = posted - channel.taken.load(Acquire);
            if waiting == 2 || (self.moved == chunks && waiting > 0) {
                return Ok(false);
            } else if self.moved < chunks {
                // SAFETY: the peer has taken the last message whole, and the chunk that was in this place.
                unsafe {
                    if self.moved == 0 {
                        channel.post.note.get().write(call.note());
                    }
                    copy(layout.chunk(from, to, posted), input + at, bytes, false);
                }
                channel.post.count.store(posted + 1, Release);
            }
            self.moved == chunks
        } else {
            let taken = channel.taken.load(Relaxed);
            if channel.post.count.load(Acquire) == taken {
                return Ok(false);
            }
            // SAFETY: the peer leaves the note alone until its message has been taken whole.
            let sent = unsafe { channel.post.note.get().read() };
            if !call.signature.matches(&sent.signature()) {
                return Err(Note::mismatch((rank, &call.note()), (self.peer, &sent)));
            }
            // SAFETY: the chunk is posted, and both sides agree on its size.
            unsafe { copy(output + at, layout.chunk(from, to, taken), bytes, false) };
            channel.taken.store(taken + 1, Release);
            self.moved + 1 == chunks
        };
        self.moved += 1;
        if ended {
            self.calls.pop_front();
            self.moved = 0;
        }
        Ok(true)
    }
}
