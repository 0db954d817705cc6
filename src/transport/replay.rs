//! A stretch of a plan as CUDA graphs, one for each stream of its launch.

use std::sync::Arc;

use parking_lot::Mutex;

use super::GpuLaunch;
use crate::collective::{Ranks, Step, Stretch};
use crate::device::Device;
use crate::device::cuda::{Capture, Gpu, Graph, Stream};
use crate::error::Result;

/// A stretch, and the graphs that a transport has made of it so far.
pub struct Replay {
    pub(super) source: Source,
    pub(super) graphs: Arc<Graphs>,
    /// For a transport whose overlapped kernels differ from its others.
    pub(super) overlapped_graphs: Graphs,
}

impl Replay {
    /// `ranks` are those of the stretch's communicator.
    pub fn new(stretch: Arc<Stretch>, ranks: &Ranks) -> Self {
        Self {
            source: Source {
                stretch,
                devices: ranks.devices.clone(),
            },
            graphs: Arc::default(),
            overlapped_graphs: Graphs::default(),
        }
    }

    #[inline]
    pub fn is_of(&self, stretch: &Arc<Stretch>) -> bool {
        Arc::ptr_eq(&self.source.stretch, stretch)
    }
}

/// What is captured. A copy keeps the buffers allocated.
#[derive(Clone)]
pub(super) struct Source {
    stretch: Arc<Stretch>,
    devices: Vec<Device>,
}

impl Source {
    /// Makes a graph on each of `gpus` for every `steps_per_graph` steps. `enqueue` gets the steps
    /// of calls between two methods, and puts them in order on their streams, where nothing runs.
    pub fn capture(
        &self,
        gpus: &[&'static Gpu],
        steps_per_graph: usize,
        is_overlapped: bool,
        mut enqueue: impl FnMut(&[GpuLaunch]) -> Result<()>,
    ) -> Result<Vec<Graph>> {
        let mut graphs = Vec::new();
        for steps in self.stretch.steps().chunks(steps_per_graph) {
            let mut captures = Vec::new();
            for gpu in gpus {
                captures.push(Capture::begin(gpu)?);
            }
            let streams: Vec<_> = captures.iter().map(Capture::stream).collect();
            let as_launch = |step| {
                // SAFETY: there is a new stream on each GPU. They run nothing, so they need no
                // order.
                unsafe { GpuLaunch::captured(self.stretch.calls_of(step), &streams, is_overlapped) }
            };
            let are_calls =
                |a: &Step, b: &Step| matches!((a, b), (Step::Calls(..), Step::Calls(..)));
            for run in steps.chunk_by(are_calls) {
                match &run[0] {
                    Step::Calls(..) => enqueue(&run.iter().map(as_launch).collect::<Vec<_>>())?,
                    Step::Method(method) => {
                        let stream = self.stream_of(method.sole_device(), &streams);
                        // SAFETY: the stream is on the GPU of the method's device, and runs
                        // nothing.
                        unsafe { method.enqueue_unordered(stream) }?;
                    }
                }
            }
            for capture in captures {
                graphs.push(capture.finish()?);
            }
        }
        Ok(graphs)
    }

    fn stream_of(&self, device: Option<Device>, streams: &[Stream]) -> Stream {
        let index = self.devices.iter().position(|&own| Some(own) == device);
        let index = index.expect("a method on the device of a rank");
        // A transport with one stream runs every rank on it.
        streams[index.min(streams.len() - 1)]
    }
}

/// The result of [`Source::capture`], or none yet. It holds no tensor, so any thread may drop it.
#[derive(Default)]
pub(super) struct Graphs(Mutex<Vec<Graph>>);

impl Graphs {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn set(&self, graphs: Vec<Graph>) {
        *self.0.lock() = graphs;
    }

    /// Waits until no thread is launching them.
    pub fn destroy(&self) {
        self.0.lock().clear();
    }

    pub fn upload(&self, streams: &[Stream]) -> Result<()> {
        for (graph, &stream) in self.0.lock().iter().zip(streams.iter().cycle()) {
            graph.upload(stream)?;
        }
        Ok(())
    }

    /// # Safety
    /// `launch` is of the stretch that was captured, and its streams have the use of the methods'
    /// buffers too.
    #[inline]
    pub unsafe fn launch(&self, launch: &GpuLaunch) -> Result<()> {
        for (graph, &stream) in self.0.lock().iter().zip(launch.streams().iter().cycle()) {
            // SAFETY: the graphs are on the streams' GPUs in turn, and name only the stretch's
            // buffers.
            unsafe { graph.launch(stream) }?;
        }
        Ok(())
    }
}
