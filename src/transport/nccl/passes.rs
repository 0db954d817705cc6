//! Divides a launch among several of NCCL's groups, where an old NCCL cannot run it as one.
//!
//! NCCL 2.18 has two faults in a group of several calls:
//!
//! - With a collective and a send to a peer, its kernel can end in an illegal address.
//! - With two rounds of sends, it can pair a rank's send to itself with another receive than its
//!   own, which gives wrong data: <https://github.com/NVIDIA/nccl/issues/1021>.
//!
//! So each sort of operation gets a group of its own, which is a *pass* over the launch's calls.

use smallvec::{SmallVec, smallvec};

use super::Library;
use super::bindings::is_exchange;
use crate::collective::Call;

/// Which of a launch's operations go into one of NCCL's groups.
#[derive(Clone, Copy, PartialEq)]
pub enum Pass {
    Everything,
    /// The calls that are not made of sends and receives.
    Collectives,
    /// Each rank's sends to itself, and their receives.
    WithSelf,
    /// All other sends and receives.
    WithPeers,
}

const DIVIDED: [Pass; 3] = [Pass::Collectives, Pass::WithSelf, Pass::WithPeers];

pub type Passes = SmallVec<[Pass; DIVIDED.len()]>;

impl Pass {
    /// The passes of calls that start together, in their order. It takes the calls of all their
    /// communicators, so that every rank starts its collectives before any of its sends.
    #[inline]
    pub fn all_for<'a>(library: &Library, calls: impl Iterator<Item = &'a Call> + Clone) -> Passes {
        let is_divided = library.has_faulty_groups()
            && calls.clone().count() > 1
            && calls.clone().any(is_exchange);
        if !is_divided {
            return smallvec![Self::Everything];
        }
        let is_needed = |pass: &Self| calls.clone().any(|call| pass.has_part_of(call));
        DIVIDED.into_iter().filter(is_needed).collect()
    }

    /// The most passes, and so kernels, that one launch has.
    #[inline]
    pub fn most(library: &Library) -> usize {
        if library.has_faulty_groups() {
            DIVIDED.len()
        } else {
            1
        }
    }

    fn has_part_of(self, call: &Call) -> bool {
        if !is_exchange(call) {
            return self.has_collectives();
        }
        let mut held = (0..call.operands().len()).map(|index| call.rank(index));
        held.any(|own| own.peers().any(|peer| self.has_pair(own.rank(), peer)))
    }

    #[inline]
    pub fn has_collectives(self) -> bool {
        matches!(self, Self::Everything | Self::Collectives)
    }

    /// Whether it has the sends and receives between these two ranks.
    #[inline]
    pub fn has_pair(self, rank: usize, peer: usize) -> bool {
        match self {
            Self::Everything => true,
            Self::Collectives => false,
            Self::WithSelf => peer == rank,
            Self::WithPeers => peer != rank,
        }
    }
}
