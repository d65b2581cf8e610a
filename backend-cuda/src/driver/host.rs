//! candle's CPU device, with a copy stream that is as late as the protocol allows: a copy happens only when something
//! waits for it. A missing wait then shows as a wrong answer.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use candle_core::{Device, Result, Tensor, bail};
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, OpenOptions, Plugin};

use super::cpu_memory::{self, Landing};
use super::{Driver, EventUse, Launch, Node, Read, Stream, describe};
use crate::backend::CandleBackend;
use crate::kernels::Kernel;

/// Offers `candle0`: the CUDA back end's own code on candle's CPU device. It is slow, and serves to test that code.
#[derive(Clone, Copy, Debug, Default)]
pub struct CandleCpuPlugin;

impl Plugin for CandleCpuPlugin {
    fn name(&self) -> &'static str {
        "candle"
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        vec![describe("candle0", "candle's CPU device", DeviceKind::Software)]
    }

    fn open(&self, device: &DeviceInfo, _: &OpenOptions) -> hotseat_backend_api::Result<Box<dyn Backend>> {
        Ok(Box::new(CandleBackend::new(Arc::new(Host::default()), device.clone())))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    stream: Stream,
    /// What had been queued on that stream: copies, or for the compute stream events.
    pub(crate) position: usize,
    time: Instant,
}

#[derive(Default)]
pub(crate) struct Streams {
    pending: VecDeque<(Tensor, usize, Vec<u8>)>,
    copied: usize,
    recorded: usize,
    /// The latest of the compute stream's events that the copy stream has been told to wait for.
    pub(crate) copies_follow: usize,
    pub(crate) graphs_made: usize,
    pub(crate) nodes_updated: usize,
}

#[derive(Default)]
pub(crate) struct Host {
    streams: Mutex<Streams>,
    #[cfg(test)]
    pub(crate) emulator: Option<super::emulator::Emulator>,
    /// Whether the emulated GPU is one from before tensor cores.
    pub(crate) lacks_tensor_cores: bool,
}

impl Host {
    pub(crate) fn streams(&self) -> MutexGuard<'_, Streams> {
        self.streams.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// As on a GPU, a graph has its own copy of its nodes, which only an update changes.
pub(crate) enum GraphNode {
    Launch { kernel: Kernel, blocks: [usize; 3], arguments: Vec<u64> },
    Read(Read<Host>),
}

impl From<Launch<'_>> for GraphNode {
    fn from(launch: Launch) -> Self {
        Self::Launch { kernel: launch.kernel, blocks: launch.blocks, arguments: launch.arguments.to_vec() }
    }
}

impl Driver for Host {
    type Event = Event;
    type Landing = Landing;
    type Graph = Vec<GraphNode>;

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        cpu_memory::address(tensor)
    }

    fn copy(&self, stream: Stream, to: &Tensor, byte_offset: usize, bytes: &[u8]) -> Result<()> {
        if stream == Stream::Compute {
            return cpu_memory::write(to, byte_offset, bytes);
        }
        self.streams().pending.push_back((to.clone(), byte_offset, bytes.to_vec()));
        Ok(())
    }

    fn new_landing(&self, bytes: usize) -> Result<Landing> {
        Ok(Landing::new(bytes))
    }

    fn begin_read(&self, read: &Read<Self>) -> Result<()> {
        read.landing.fill(&read.parts)
    }

    fn has_landed(&self, _: &Landing) -> Result<bool> {
        Ok(true)
    }

    fn finish_read(&self, landing: &Landing, bytes: usize, take: impl FnOnce(&[u8])) -> Result<()> {
        landing.lend(bytes, take);
        Ok(())
    }

    fn record(&self, stream: Stream, _: EventUse) -> Result<Event> {
        let mut streams = self.streams();
        streams.recorded += usize::from(stream == Stream::Compute);
        let position = if stream == Stream::Copy { streams.copied + streams.pending.len() } else { streams.recorded };
        Ok(Event { stream, position, time: Instant::now() })
    }

    fn order(&self, stream: Stream, after: &Event) -> Result<()> {
        if (stream, after.stream) == (Stream::Copy, Stream::Compute) {
            let mut streams = self.streams();
            streams.copies_follow = streams.copies_follow.max(after.position);
        }
        self.wait(after)
    }

    fn wait(&self, event: &Event) -> Result<()> {
        let mut streams = self.streams();
        while event.stream == Stream::Copy && streams.copied < event.position {
            streams.copied += 1;
            streams.pending.pop_front().map_or(Ok(()), |(to, offset, bytes)| cpu_memory::write(&to, offset, &bytes))?;
        }
        Ok(())
    }

    fn between(&self, earlier: &Event, later: &Event) -> Result<Duration> {
        Ok(later.time - earlier.time)
    }

    fn has_kernels(&self) -> bool {
        #[cfg(test)]
        return self.emulator.is_some();
        #[cfg(not(test))]
        false
    }

    fn has_tensor_cores(&self) -> bool {
        self.has_kernels() && !self.lacks_tensor_cores
    }

    fn poisons_scratch(&self) -> bool {
        true
    }

    /// Few, so that small tests meet launches of every shape.
    fn multiprocessors(&self) -> usize {
        8
    }

    fn launch(&self, launch: Launch) -> Result<()> {
        #[cfg(test)]
        if let Some(emulator) = &self.emulator {
            let arguments = Vec::from_iter(launch.arguments.iter().copied().map(crate::kernels::Argument::Word));
            return emulator.launch(launch.kernel, launch.blocks, &arguments);
        }
        bail!("the CPU device cannot launch {:?}", launch.kernel)
    }

    fn new_graph(&self, nodes: &[Node<Self>]) -> Result<Self::Graph> {
        self.streams().graphs_made += 1;
        let copy = |node: &Node<Self>| match *node {
            Node::Launch(launch) => launch.into(),
            Node::Read(read) => GraphNode::Read(read.clone()),
        };
        Ok(nodes.iter().map(copy).collect())
    }

    fn update_graph(&self, graph: &mut Self::Graph, node: usize, launch: Launch) -> Result<()> {
        self.streams().nodes_updated += 1;
        graph[node] = launch.into();
        Ok(())
    }

    fn launch_graph(&self, graph: &Self::Graph) -> Result<()> {
        for node in graph {
            match *node {
                GraphNode::Launch { kernel, blocks, ref arguments } => {
                    self.launch(Launch { kernel, blocks, arguments })?
                }
                GraphNode::Read(ref read) => self.begin_read(read)?,
            }
        }
        Ok(())
    }
}
