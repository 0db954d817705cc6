//! Runs `src/handoff.rs` under loom, which tries the interleavings and reorderings that the memory
//! model allows and fails on a data race in a cell or on a deadlock.

#[path = "../src/handoff.rs"]
mod handoff;

mod sync {
    pub use loom::sync::atomic::{AtomicU64, fence};
    pub use loom::sync::{Condvar, Mutex};
}

use handoff::{Counter, Ring, SeqLock, Timeline, place};
use loom::sync::Arc;
use loom::thread::{spawn, yield_now};

/// Stands for the memory that is handed over.
#[derive(Default)]
struct Cell(loom::cell::Cell<u64>);

impl Cell {
    fn get(&self) -> u64 {
        self.0.get()
    }

    fn set(&self, value: u64) {
        self.0.set(value);
    }
}

// SAFETY: loom fails the test if two threads use it without order between them.
unsafe impl Sync for Cell {}

fn model(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(test);
}

#[derive(Default)]
struct Stage {
    step: Counter,
    data: Cell,
}

/// Two ranks' two stages each.
type Stages = [[Stage; 2]; 2];

fn model_two_ranks(run: fn(&Stages, usize)) {
    model(move || {
        let stages = Arc::<Stages>::default();
        let shared = stages.clone();
        let peer = spawn(move || run(&shared, 1));
        run(&stages, 0);
        peer.join().unwrap();
    });
}

fn spin_until(mut ready: impl FnMut() -> bool) {
    while !ready() {
        yield_now();
    }
}

/// The steps of the shared-memory transport's collectives.
#[test]
fn a_stage_is_written_again_only_after_all_have_read_it() {
    fn run(stages: &Stages, rank: usize) {
        for step in 1..=3 {
            let own = &stages[rank][place(step)];
            let other = &stages[1 - rank][place(step)];
            own.data.set(10 * step + rank as u64);
            own.step.set(step);
            spin_until(|| other.step.get() == step);
            assert_eq!(other.data.get(), 10 * step + 1 - rank as u64);
        }
    }
    model_two_ranks(run);
}

/// Its two-step reduction and its reversed slots write to a peer's stage in this way.
#[test]
fn an_answer_left_in_a_stage_is_there_after_the_next_step() {
    fn run(stages: &Stages, rank: usize) {
        let take_step = |step: u64| {
            stages[rank][place(step)].step.set(step);
            spin_until(|| stages[1 - rank][place(step)].step.get() == step);
        };
        for step in [1, 3] {
            let own = &stages[rank][place(step)].data;
            let other = &stages[1 - rank][place(step)].data;
            own.set(step);
            take_step(step);
            other.set(other.get() + 10);
            take_step(step + 1);
            assert_eq!(own.get(), step + 10);
        }
    }
    model_two_ranks(run);
}

#[derive(Default)]
struct Channel {
    posted: Counter,
    taken: Counter,
    chunks: [Cell; 2],
    last_received: Cell,
}

impl Channel {
    fn ring(&self) -> Ring<'_> {
        Ring {
            posted: &self.posted,
            taken: &self.taken,
        }
    }
}

/// A channel of the shared-memory transport.
#[test]
fn a_ring_delivers_in_order_and_a_send_ends_after_its_last_chunk_is_taken() {
    model(|| {
        let sender = Arc::<Channel>::default();
        let receiver = sender.clone();
        let peer = spawn(move || {
            for chunk in 1..=3 {
                let read = |place: usize| {
                    if receiver.chunks[place].get() != chunk {
                        return Err("out of order");
                    }
                    receiver.last_received.set(chunk);
                    Ok(())
                };
                spin_until(|| receiver.ring().take(read).unwrap());
            }
        });
        for chunk in 1..=3 {
            spin_until(|| sender.ring().post(|place| sender.chunks[place].set(chunk)));
        }
        spin_until(|| sender.ring().is_empty());
        assert_eq!(sender.last_received.get(), 3);
        peer.join().unwrap();
    });
}

/// A rank whose report cannot be read passes for one that has not made the call.
#[test]
fn a_sequence_lock_is_read_whole_wherever_its_writer_stands() {
    model(|| {
        let reader = Arc::<SeqLock<[sync::AtomicU64; 2]>>::default();
        assert_eq!(reader.read(), None);
        reader.write([1; 2].into_iter());
        let writer = reader.clone();
        // The last of these reuses the copy of the first words.
        let thread = spawn(move || {
            for word in 2..=3 {
                writer.write([word; 2].into_iter());
            }
        });
        let words = reader.read().expect("the words of a write that has ended");
        assert!(matches!(words[..], [1, 1] | [2, 2] | [3, 3]), "{words:?}");
        thread.join().unwrap();
        assert_eq!(reader.read(), Some(vec![3, 3]));
    });
}

#[test]
fn a_writer_that_stands_still_halfway_holds_no_reader_up() {
    model(|| {
        let lock = SeqLock::<[sync::AtomicU64; 2]>::default();
        lock.write([1; 2].into_iter());
        let read_between_words = |_: &u64| assert_eq!(lock.read(), Some(vec![1, 1]));
        lock.write([2; 2].into_iter().inspect(read_between_words));
        assert_eq!(lock.read(), Some(vec![2, 2]));
    });
}

#[test]
fn a_sleeper_is_woken_and_sees_the_workers_writes() {
    #[derive(Default)]
    struct Work {
        finished: Timeline,
        output: Cell,
    }
    model(|| {
        let sleeper = Arc::<Work>::default();
        let worker = sleeper.clone();
        let thread = spawn(move || {
            worker.finished.raise(1);
            worker.finished.wake();
            worker.output.set(7);
            worker.finished.raise(2);
            worker.finished.wake();
        });
        assert!(sleeper.finished.wait(2, None));
        assert_eq!(sleeper.output.get(), 7);
        thread.join().unwrap();
    });
}
