//! A driver that computes nothing and takes no time, so that what remains to be timed is the back end's own host code.

use std::sync::Arc;
use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Tensor, bail};
use hotseat_backend_api::{Backend, DeviceInfo, DeviceKind, OpenOptions, Plugin};

use super::cpu_memory::{self, Landing};
use super::{Driver, EventUse, Launch, Node, Read, Stream, describe};
use crate::backend::{CandleBackend, Way};
use crate::kernels::{Cores, MOST_ROWS};

/// Those of an RTX 4070. They shape the launches.
const MULTIPROCESSORS: usize = 46;

/// Offers `counting0`: the CUDA back end's host code, whose launches are counted and never run.
///
/// Buffers can be written and read back. Weights, slots and quantised KV caches keep nothing, so their memory is never
/// touched.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CountingPlugin;

impl Plugin for CountingPlugin {
    fn name(&self) -> &'static str {
        "counting"
    }

    fn devices(&self) -> Vec<DeviceInfo> {
        let name = "CUDA's host code on a simulated driver that computes nothing";
        vec![describe("counting0", name, DeviceKind::Simulated)]
    }

    fn open(&self, device: &DeviceInfo, _: &OpenOptions) -> hotseat_backend_api::Result<Box<dyn Backend>> {
        Ok(Box::new(CandleBackend::running(Way::Kernels(Cores::Tensor), Arc::new(Counting), device.clone())))
    }
}

struct Counting;

impl Driver for Counting {
    type Event = Instant;
    type Landing = Landing;
    /// Of a graph's nodes, only a read has any effect.
    type Graph = Option<Read<Self>>;

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn address(&self, tensor: &Tensor) -> Result<u64> {
        cpu_memory::address(tensor)
    }

    fn weights(&self, bytes: &[u8]) -> Result<Tensor> {
        Tensor::zeros(bytes.len(), DType::U8, &Device::Cpu)
    }

    fn copy(&self, _: Stream, to: &Tensor, byte_offset: usize, bytes: &[u8]) -> Result<()> {
        if to.dtype() == DType::U8 {
            return super::check_copy(to, byte_offset, bytes.len());
        }
        cpu_memory::write(to, byte_offset, bytes)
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

    fn record(&self, _: Stream, _: EventUse) -> Result<Instant> {
        Ok(Instant::now())
    }

    fn order(&self, _: Stream, _: &Instant) -> Result<()> {
        Ok(())
    }

    fn wait(&self, _: &Instant) -> Result<()> {
        Ok(())
    }

    fn between(&self, earlier: &Instant, later: &Instant) -> Result<Duration> {
        Ok(*later - *earlier)
    }

    fn has_kernels(&self) -> bool {
        true
    }

    fn has_tensor_cores(&self) -> bool {
        true
    }

    fn multiprocessors(&self) -> usize {
        MULTIPROCESSORS
    }

    /// Refuses a grid that a GPU would, by "Technical Specifications per Compute Capability" in CUDA's programming guide.
    fn launch(&self, launch: Launch) -> Result<()> {
        let limits = [i32::MAX as usize, MOST_ROWS, MOST_ROWS];
        if launch.blocks.into_iter().zip(limits).any(|(blocks, most)| !(1..=most).contains(&blocks)) {
            bail!("{:?} cannot have a grid of {:?}", launch.kernel, launch.blocks);
        }
        Ok(())
    }

    fn new_graph(&self, nodes: &[Node<Self>]) -> Result<Self::Graph> {
        Ok(nodes.iter().find_map(|node| match node {
            Node::Read(read) => Some((*read).clone()),
            Node::Launch(_) => None,
        }))
    }

    fn update_graph(&self, _: &mut Self::Graph, _: usize, _: Launch) -> Result<()> {
        Ok(())
    }

    fn launch_graph(&self, graph: &Self::Graph) -> Result<()> {
        match graph {
            Some(read) => self.begin_read(read),
            None => Ok(()),
        }
    }
}
