//! A launch that the program can wait for.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::Communicator;
use crate::device::Fence;
use crate::error::Result;

/// A communicator's share of the launch. One that queued nothing has no fence until somebody asks.
pub(super) type Share = (Rc<Communicator>, Option<Arc<Fence>>);

#[derive(Default)]
pub struct Work(pub(super) SmallVec<[Share; 1]>);

impl Work {
    /// Whether it is known to be complete without asking anybody.
    #[inline]
    pub fn is_nothing(&self) -> bool {
        self.0.is_empty()
    }

    /// Waits for every share, even after one has failed.
    pub(super) fn complete(&mut self) -> Result<()> {
        self.0.drain(..).map(|share| Work([share].into()).wait(None).map(drop)).fold(Ok(()), Result::and)
    }

    /// Raises the launch's failure. False if `patience` runs out first.
    pub fn wait(&mut self, patience: Option<Duration>) -> Result<bool> {
        let deadline = patience.map(|patience| Instant::now() + patience);
        while let Some((comm, fence)) = self.0.last_mut() {
            let fence = match fence {
                Some(fence) => fence,
                // The result is then complete when the devices' earlier work is.
                None => {
                    let streams = comm.ranks.devices.iter().filter_map(|device| device.stream().transpose());
                    let events = streams.map(|stream| stream?.record()).collect::<Result<_>>()?;
                    fence.insert(Fence::new(&comm.watch.progress, 0, events))
                }
            };
            if !fence.wait(deadline)? {
                return Ok(false);
            }
            comm.ranks.devices.iter().filter_map(|device| device.gpu()).for_each(|gpu| gpu.reap());
            self.0.pop();
        }
        Ok(true)
    }
}
