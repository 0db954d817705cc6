//! The transport for ranks that are all in this process and on one GPU: one kernel runs many calls
//! for all of them.

use super::{GpuLaunch, Replay, transfers};
use crate::device::cuda::transfer::{Blocks, Packer, tiles_of};
use crate::error::Result;

/// One block takes this many tiles in turn in less time than a graph takes from one kernel to the
/// next.
const CHAINED_TILES: usize = 2;

#[inline]
fn packer_for(launch: &GpuLaunch) -> Packer {
    let blocks = if launch.is_overlapped() {
        Blocks::Overlapped
    } else {
        Blocks::All
    };
    Packer::new(launch.streams()[0], blocks)
}

/// Launches all but the last kernel, which is left in `packer`. That is on the launch's stream.
#[inline]
fn pack(launch: &GpuLaunch, packer: &mut Packer) -> Result<()> {
    // SAFETY: each address is a part of a checked call's buffer, and a `GpuLaunch` gives its stream
    // the use of those.
    transfers::for_each(launch.calls(), |transfer| unsafe { packer.add(transfer) })
}

pub fn start(launch: &GpuLaunch) -> Result<()> {
    let mut packer = packer_for(launch);
    pack(launch, &mut packer)?;
    packer.flush()
}

fn is_small(launch: &GpuLaunch) -> bool {
    let mut tiles = 0;
    let counted = transfers::for_each(launch.calls(), |transfer| {
        tiles += tiles_of(transfer.borrowed());
        Ok(())
    });
    counted.is_ok() && tiles <= CHAINED_TILES
}

/// Starts launches of one stream, each of which may depend on those before it. Small ones that
/// follow each other share a kernel.
fn start_in_order(launches: &[GpuLaunch]) -> Result<()> {
    for chain in launches.chunk_by(|a, b| is_small(a) && is_small(b)) {
        if let [launch] = chain {
            start(launch)?;
            continue;
        }
        let mut packer = Packer::new(chain[0].streams()[0], Blocks::One);
        for launch in chain {
            pack(launch, &mut packer)?;
        }
        packer.flush()?;
    }
    Ok(())
}

/// # Safety
/// `launch` is of the replay's stretch, and its stream has the use of the methods' buffers too.
#[inline]
pub unsafe fn start_replay(launch: &GpuLaunch, replay: &Replay) -> Result<()> {
    let is_overlapped = launch.is_overlapped();
    let graphs = if is_overlapped {
        &replay.overlapped_graphs
    } else {
        &*replay.graphs
    };
    if graphs.is_empty() {
        let gpus = [launch.streams()[0].gpu];
        graphs.set(
            replay
                .source
                .capture(&gpus, usize::MAX, is_overlapped, start_in_order)?,
        );
    }
    // SAFETY: these are the graphs of the launch's stretch.
    unsafe { graphs.launch(launch) }
}

/// Starts the launch, and waits a moment for it. False if its stream must still be waited for.
pub fn start_and_spin(launch: &GpuLaunch) -> Result<bool> {
    // The owner of foreign memory may ask the driver whether the stream is done, which it learns
    // after we do.
    if !launch.is_plain() {
        return start(launch).map(|()| false);
    }
    let mut packer = packer_for(launch);
    pack(launch, &mut packer)?;
    packer.flush_and_spin()
}
