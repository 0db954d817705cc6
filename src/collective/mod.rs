//! What a call is: its checks, output shapes and cost. Nothing here launches anything.

mod check;
mod kind;
mod signature;

use smallvec::SmallVec;

pub use check::{Checked, Ranks, Request, Slots, check, check_inputs};
pub use kind::{Description, Kind};
pub use signature::{Note, Signature, Site};

use crate::device::{Access, Buffer, Use};

/// What one rank reads and writes.
#[derive(Clone, Default)]
pub struct Operands {
    pub input: Option<Buffer>,
    pub output: Option<Buffer>,
}

impl Operands {
    #[inline]
    pub fn uses(&self) -> impl Iterator<Item = Use<'_>> + Clone {
        let input = self.input.iter().map(|buffer| (buffer, Access::Read));
        input.chain(self.output.iter().map(|buffer| (buffer, Access::Write)))
    }

    /// The input's and the output's address, with 0 for one that is absent.
    #[inline]
    pub fn addresses(&self) -> (usize, usize) {
        let address = |buffer: &Option<Buffer>| buffer.as_ref().map_or(0, |buffer| buffer.address);
        (address(&self.input), address(&self.output))
    }
}

/// A valid call, with operands for each rank that this process holds.
#[derive(Clone)]
pub struct Call {
    pub signature: Signature,
    pub site: Site,
    pub ranks: SmallVec<[Operands; 1]>,
}

impl Call {
    #[inline]
    pub fn uses(&self) -> impl Iterator<Item = Use<'_>> + Clone {
        self.ranks.iter().flat_map(Operands::uses)
    }

    #[inline]
    pub fn note(&self) -> Note {
        Note { signature: self.signature.pack(), site: self.site }
    }
}
