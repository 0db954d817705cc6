//! Calls that are noted now and launched together later.

use std::rc::Rc;

use super::launch::{Batch, launch};
use super::{Communicator, Mode, Transport, Work};
use crate::collective::Call;
use crate::device::Claims;
use crate::error::Result;
use crate::refuse;

pub const MAX_CALLS: usize = 1 << 16;

/// A thread has at most one at a time, since the claims on bytes are the thread's.
#[derive(Default)]
pub struct Group {
    comms: Vec<Rc<Communicator>>,
    /// The index of each call's communicator.
    owners: Vec<usize>,
    calls: Vec<Call>,
}

impl Group {
    pub fn call_count(&self) -> usize {
        self.calls.len()
    }

    /// Takes the call's operands.
    pub fn add(&mut self, comm: &Rc<Communicator>, call: &mut Call) -> Result<()> {
        if self.calls.len() == MAX_CALLS {
            refuse!("the group already has {MAX_CALLS} calls, which is the limit");
        }
        Claims::add(&call.uses())?;
        let known = self.comms.iter().position(|other| Rc::ptr_eq(other, comm));
        self.owners.push(known.unwrap_or(self.comms.len()));
        self.comms.extend(known.is_none().then(|| comm.clone()));
        self.calls.push(Call { ranks: std::mem::take(&mut call.ranks), ..*call });
        Ok(())
    }

    /// Forgets all but the first `count` calls.
    pub fn truncate(&mut self, count: usize) {
        self.calls.truncate(count);
        self.owners.truncate(count);
        self.comms.truncate(self.owners.iter().max().map_or(0, |last| last + 1));
        Claims::clear();
        self.calls.iter().for_each(|call| Claims::add(&call.uses()).expect("these claims were granted before"));
    }

    pub fn launch(mut self, mode: Mode) -> Result<Work> {
        Claims::clear();
        let mut work = Work::default();
        if let [comm] = &self.comms[..] {
            let batch = Batch::new(comm, &self.calls);
            // Foreign memory that is let go under running work keeps its owner until some later wait.
            if mode != Mode::Blocking || comm.transport != Transport::SharedGpu || !batch.is_plain {
                return launch(&[batch], mode, &mut work).map(|()| work);
            }
            // Letting go of many calls takes long enough to be worth doing while the GPU runs.
            launch(&[batch], Mode::Queued, &mut work)?;
            self.calls.clear();
            work.complete()?;
            return comm.ranks.devices.iter().try_for_each(|device| device.settle()).map(|()| work);
        }
        let mut shares = vec![Vec::new(); self.comms.len()];
        self.calls.drain(..).zip(&self.owners).for_each(|(call, &owner)| shares[owner].push(call));
        let batches: Vec<_> = self.comms.iter().zip(&shares).map(|(comm, calls)| Batch::new(comm, calls)).collect();
        launch(&batches, mode, &mut work).map(|()| work)
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        Claims::clear();
    }
}
