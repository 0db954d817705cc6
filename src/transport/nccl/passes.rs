//! Divides a launch among several of NCCL's groups, where an old NCCL cannot run it as one.
//!
//! NCCL 2.18 has two faults in a group of several calls:
//!
//! - With a collective and a send to a peer, its kernel can end in an illegal address.
//! - With two rounds of sends, it can pair a rank's send to itself with another receive than its
//!   own, which gives wrong data: <https://github.com/NVIDIA/nccl/issues/1021>.
//!
//! So each sort of operation gets a group of its own, which is a *pass* over the launch's calls.

use super::Library;
use super::bindings::is_exchange;
use crate::collective::Call;

/// Which of a launch's operations go into one of NCCL's groups.
#[derive(Clone, Copy)]
pub enum Pass {
    Everything,
    /// The calls that NCCL has a function for.
    Collectives,
    /// Each rank's sends to itself, and their receives.
    WithSelf,
    /// All other sends and receives.
    WithPeers,
}

impl Pass {
    /// The passes of one communicator's launch, in their order. Within a group, too, NCCL runs the
    /// collectives first.
    #[inline]
    pub fn all_for(library: &Library, calls: &[Call]) -> &'static [Self] {
        if library.has_faulty_groups() && calls.len() > 1 && calls.iter().any(is_exchange) {
            &[Self::Collectives, Self::WithSelf, Self::WithPeers]
        } else {
            &[Self::Everything]
        }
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
