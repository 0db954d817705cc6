//! Runs a stretch of a plan as one launch, of graphs.
//!
//! Nothing is known of a graph's progress until it ends. So the stretch has one sequence number and
//! one deadline, and its calls are diagnosed as a group's are.

use super::{Launch, StreamQueue, enter_first_gpu, fail_all};
use crate::comm::Mode;
use crate::comm::batch::{Batch, Fences};
use crate::device::contain_panic;
use crate::error::Result;
use crate::transport::Replay;

impl StreamQueue {
    /// `batch` and `replay` are of one stretch, which has run before. Unless the launch is
    /// blocking, this adds its fences.
    #[inline]
    pub fn replay(
        &self,
        batch: Batch,
        replay: &Replay,
        mode: Mode,
        fences: &mut Fences,
    ) -> Result<()> {
        assert!(batch.stretch.is_some_and(|stretch| replay.is_of(stretch)));
        if mode != Mode::Overlapped {
            batch.acquire()?;
        }
        self.transport.connect()?;
        let _context = enter_first_gpu(batch)?;
        let mut launch = Launch::prepare(self, batch, mode)?;
        launch.begin();
        let outcome = contain_panic(|| {
            // SAFETY: the wait, the fence or else `fail_all` puts later work behind the streams.
            let for_transport = unsafe { launch.for_transport() };
            // SAFETY: the batch is the replay's stretch, so its uses include those of the methods.
            unsafe { self.transport.start_replay(&for_transport, replay) }?;
            if mode != Mode::Blocking {
                launch.stop_timing();
                return launch.leave_fence(fences);
            }
            self.transport.wait(&for_transport)?;
            launch.complete()
        });
        if let Err(error) = outcome {
            return Err(fail_all(&[launch], error));
        }
        if mode == Mode::Blocking {
            batch.ranks.settle_devices()?;
        }
        Ok(())
    }
}
