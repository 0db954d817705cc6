//! Collectives among ranks that share one memory, as transfers. The host's loops or one GPU's kernel run them.

use smallvec::{SmallVec, smallvec};

use crate::collective::{Call, Kind, Signature};
use crate::device::{Addresses, Transfer};

pub type Transfers = SmallVec<[Transfer; 1]>;

/// The transfers of calls whose ranks are all in this process. None is empty, and none depends on another.
#[inline]
pub fn transfers(calls: &[Call]) -> Transfers {
    let mut all = Transfers::new();
    // In a world of one, each recv takes the next send.
    let mut sends = calls.iter().filter(|call| call.signature.kind == Kind::Send);
    for call in calls {
        let Signature { kind, dtype, op, root, .. } = call.signature;
        let (ranks, count) = (call.ranks.len(), call.signature.part(call.ranks.len()));
        let input = |rank: usize, part: usize| call.ranks[rank].addresses().0 + part * count * dtype.size();
        let output = |rank: usize, part: usize| call.ranks[rank].addresses().1 + part * count * dtype.size();
        let inputs = |part| (0..ranks).map(|rank| input(rank, part)).collect::<Addresses>();
        let outputs = |part| {
            (0..ranks).filter(|&rank| call.ranks[rank].output.is_some()).map(|rank| output(rank, part)).collect()
        };
        let mut add = |sources: Addresses, mut targets: Addresses| {
            if let [source] = sources[..] {
                targets.retain(|target| *target != source);
            }
            if count > 0 && !targets.is_empty() {
                all.push(Transfer { sources, targets, count, dtype, op });
            }
        };
        match kind {
            Kind::AllReduce | Kind::Reduce if ranks == 1 && input(0, 0) == output(0, 0) => {}
            Kind::AllReduce | Kind::Reduce => add(inputs(0), outputs(0)),
            Kind::Bcast => add(smallvec![input(root, 0)], outputs(0)),
            Kind::AllGather | Kind::Gather => (0..ranks).for_each(|rank| add(smallvec![input(rank, 0)], outputs(rank))),
            Kind::ReduceScatter => (0..ranks).for_each(|rank| add(inputs(rank), smallvec![output(rank, 0)])),
            Kind::Scatter => (0..ranks).for_each(|rank| add(smallvec![input(root, rank)], smallvec![output(rank, 0)])),
            Kind::AllToAll => (0..ranks * ranks)
                .map(|pair| (pair / ranks, pair % ranks))
                .for_each(|(from, to)| add(smallvec![input(from, to)], smallvec![output(to, from)])),
            Kind::Recv => {
                sends.next().into_iter().for_each(|send| add(smallvec![send.ranks[0].addresses().0], outputs(0)))
            }
            Kind::Send | Kind::Barrier => {}
        }
    }
    all
}
