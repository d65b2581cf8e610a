//! What a device offers beyond candle: a second stream, events, reads that do not block, kernels of our own, and graphs.

pub(crate) mod counting;
mod cpu_memory;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cuda_events;
#[cfg(feature = "cuda")]
mod cuda_graph;
#[cfg(feature = "cuda")]
mod cuda_pinned;
#[cfg(feature = "cuda")]
pub(crate) mod cuda_plugin;
#[cfg(feature = "cuda")]
mod cuda_registered;
#[cfg(feature = "cuda")]
mod cuda_toolkit;
#[cfg(test)]
pub(crate) mod emulator;
pub(crate) mod host;

use std::sync::Arc;
use std::time::Duration;

use candle_core::{Device, Result, Tensor, bail};
use hotseat_backend_api::{DeviceInfo, DeviceKind, Extensions, HostBytes};

use crate::kernels::Kernel;

/// Work on one stream runs in order. Between streams only [`Driver::order`] orders it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    /// The one that candle's operations use.
    Compute,
    Copy,
}

/// What an event is for. CUDA must know that when it creates one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EventUse {
    /// Another stream waits for it.
    Ordering,
    /// A thread sleeps until it has passed, and leaves its core to the CPU's experts.
    Sleeping,
    Timing,
}

/// A kernel, its grid, and its arguments, each in the low bytes of a word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Launch<'a> {
    pub(crate) kernel: Kernel,
    pub(crate) blocks: [usize; 3],
    pub(crate) arguments: &'a [u64],
}

/// Rows of bytes in a contiguous tensor.
#[derive(Clone)]
pub(crate) struct Rows {
    pub(crate) tensor: Tensor,
    pub(crate) first_byte: usize,
    pub(crate) count: usize,
    pub(crate) row_bytes: usize,
    /// The bytes from the start of one row to the start of the next.
    pub(crate) pitch: usize,
}

impl Rows {
    /// One row.
    pub(crate) fn without_gaps(tensor: &Tensor, first_byte: usize, bytes: usize) -> Self {
        Self { tensor: tensor.clone(), first_byte, count: 1, row_bytes: bytes, pitch: bytes }
    }

    pub(crate) fn bytes(&self) -> usize {
        self.count * self.row_bytes
    }
}

impl PartialEq for Rows {
    fn eq(&self, other: &Self) -> bool {
        let extent = |rows: &Self| [rows.first_byte, rows.count, rows.row_bytes, rows.pitch];
        self.tensor.id() == other.tensor.id() && extent(self) == extent(other)
    }
}

/// A copy to the host: the parts, one after another and without gaps, to the start of a landing that has room for them.
pub(crate) struct Read<D: Driver> {
    pub(crate) parts: Vec<Rows>,
    pub(crate) landing: Arc<D::Landing>,
}

impl<D: Driver> Read<D> {
    pub(crate) fn bytes(&self) -> usize {
        self.parts.iter().map(Rows::bytes).sum()
    }
}

impl<D: Driver> Clone for Read<D> {
    fn clone(&self) -> Self {
        Self { parts: self.parts.clone(), landing: Arc::clone(&self.landing) }
    }
}

impl<D: Driver> PartialEq for Read<D> {
    fn eq(&self, other: &Self) -> bool {
        self.parts == other.parts && Arc::ptr_eq(&self.landing, &other.landing)
    }
}

/// One of the things that a graph does, each after the one before.
pub(crate) enum Node<'a, D: Driver> {
    Launch(Launch<'a>),
    Read(&'a Read<D>),
}

pub(crate) trait Driver: Sized + Send + Sync + 'static {
    /// A point in a stream.
    type Event: Clone + Send + Sync;
    /// Host memory that reads are copied to, with the means to wait for the latest of them.
    type Landing: Send + Sync;
    /// Nodes that one call queues, again and again.
    type Graph: Send;

    fn device(&self) -> &Device;

    /// Where a tensor's storage starts.
    fn address(&self, tensor: &Tensor) -> Result<u64>;

    /// Puts a matrix's bytes on the device.
    fn weights(&self, bytes: &[u8]) -> Result<Tensor> {
        Tensor::new(bytes, self.device())
    }

    /// Queues a copy into a contiguous tensor. `bytes` may be reused at once, unless they are pinned.
    fn copy(&self, stream: Stream, to: &Tensor, byte_offset: usize, bytes: &[u8]) -> Result<()>;

    /// A pinned one, or a pageable one if no more memory can be pinned.
    fn new_landing(&self, bytes: usize) -> Result<Self::Landing>;

    /// A read into such a landing blocks from its beginning, and is not for a graph.
    fn is_pageable(_landing: &Self::Landing) -> bool {
        false
    }

    /// Queues a read on the compute stream.
    fn begin_read(&self, read: &Read<Self>) -> Result<()>;

    /// Whether the latest read into a landing has ended.
    fn has_landed(&self, landing: &Self::Landing) -> Result<bool>;

    /// Waits for the latest read into a landing, and for nothing after it. Then lends out the landing's first bytes,
    /// which are aligned for floats.
    fn finish_read(&self, landing: &Self::Landing, bytes: usize, take: impl FnOnce(&[u8])) -> Result<()>;

    /// Sees to it that what is queued on a stream starts.
    fn flush(&self, _stream: Stream) -> Result<()> {
        Ok(())
    }

    fn record(&self, stream: Stream, purpose: EventUse) -> Result<Self::Event>;

    /// Holds back what is queued on a stream from now on, until an event has passed.
    fn order(&self, stream: Stream, after: &Self::Event) -> Result<()>;

    /// Blocks until an event has passed.
    fn wait(&self, event: &Self::Event) -> Result<()>;

    /// The time between two events for timing that have passed.
    fn between(&self, earlier: &Self::Event, later: &Self::Event) -> Result<Duration>;

    fn has_kernels(&self) -> bool;

    fn has_tensor_cores(&self) -> bool;

    /// Whether scratch memory is filled with NaNs before each use, which shows a kernel that reads what none has written.
    fn poisons_scratch(&self) -> bool {
        false
    }

    /// How many the device has. Launches are shaped to fill them.
    fn multiprocessors(&self) -> usize;

    /// Queues a kernel on the compute stream, compiling it the first time.
    fn launch(&self, launch: Launch) -> Result<()>;

    /// Prepares a graph, and runs nothing. The caller keeps alive what the nodes name.
    fn new_graph(&self, nodes: &[Node<Self>]) -> Result<Self::Graph>;

    /// Gives a node another grid and other arguments, for the launches of the graph from now on.
    fn update_graph(&self, graph: &mut Self::Graph, node: usize, launch: Launch) -> Result<()>;

    /// Queues a graph on the compute stream.
    fn launch_graph(&self, graph: &Self::Graph) -> Result<()>;

    /// Lets the copy stream read these bytes directly, for as long as the driver lives.
    fn pin(&self, _bytes: &HostBytes) -> Result<()> {
        Ok(())
    }

    /// The device memory that has been taken since it was opened.
    fn memory_in_use(&self) -> Option<u64> {
        None
    }
}

/// A device of this back end, which understands the same on any driver.
fn describe(id: impl Into<String>, name: impl Into<String>, kind: DeviceKind) -> DeviceInfo {
    let mut device = DeviceInfo::new(id, name, kind);
    device.extensions = Extensions::ALL;
    device
}

/// Refuses a copy that would leave its tensor.
fn check_copy(tensor: &Tensor, byte_offset: usize, bytes: usize) -> Result<()> {
    if byte_offset.saturating_add(bytes) > tensor.elem_count() * tensor.dtype().size_in_bytes() {
        bail!("{bytes} bytes at {byte_offset} are beyond a tensor of {:?} {:?}", tensor.shape(), tensor.dtype());
    }
    Ok(())
}
