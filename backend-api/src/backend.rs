//! The traits that a back end implements.

use std::ops::Range;
use std::time::Instant;

use crate::op::{Experts, State};
use crate::{
    BufferId, Error, ExpertFeed, ExpertStore, Extensions, Matrix, MatrixId, Op, Overlap, PoolId, Result, StateId, View,
};

/// What sort of processor a device is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A GPU with memory of its own.
    Discrete,
    /// A GPU that shares the host's memory.
    Integrated,
    /// The host's processor.
    Cpu,
    /// A GPU imitated on the CPU: it proves correctness and says nothing of speed.
    Software,
    /// A stand-in that takes as long as a stated GPU would, and computes nothing.
    Simulated,
}

impl DeviceKind {
    /// Whether it is a GPU in hardware.
    pub fn is_real_gpu(self) -> bool {
        matches!(self, Self::Discrete | Self::Integrated)
    }

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Discrete => "discrete",
            Self::Integrated => "integrated",
            Self::Cpu => "cpu",
            Self::Software => "software",
            Self::Simulated => "simulated",
        }
    }
}

/// A device that a plugin can open.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// What selects it, such as `wgpu0`. It starts with its plugin's name.
    pub id: String,
    /// What its maker calls it.
    pub name: String,
    /// What it is.
    pub kind: DeviceKind,
    /// Its memory in bytes, if the driver tells.
    pub memory: Option<u64>,
    /// How much of that was free when it was listed, if the driver tells.
    pub free_memory: Option<u64>,
    /// Its driver and that driver's version, if it tells.
    pub driver: String,
    /// Its PCI address, such as `0000:01:00.0`, by which two back ends know the same card.
    pub bus: Option<String>,
    /// Its maker's PCI id.
    pub vendor: Option<u32>,
    /// What its back end understands beyond the first set of operations.
    pub extensions: Extensions,
}

impl DeviceInfo {
    /// A device whose memory is unknown.
    pub fn new(id: impl Into<String>, name: impl Into<String>, kind: DeviceKind) -> Self {
        Self {
            id: id.into(),
            name: name.into(),
            kind,
            memory: None,
            free_memory: None,
            driver: String::new(),
            bus: None,
            vendor: None,
            extensions: Extensions::default(),
        }
    }

    /// The error with which this device declines something.
    pub fn unsupported(&self, what: impl Into<String>) -> Error {
        Error::Unsupported { device: self.id.clone(), what: what.into() }
    }
}

/// What a device has been asked for since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Times that the calling thread waited for the device.
    pub syncs: u64,
    /// Buffers created on the device or for transfers to and from it.
    pub allocations: u64,
    /// The most device memory held at once, in bytes.
    pub peak_bytes: u64,
    /// Kernels that the device was given, whether one by one or in a graph.
    pub launches: u64,
    /// Times that queued work was handed to the driver to be started, uploads included.
    pub submits: u64,
}

/// How a CPU device uses a machine with several NUMA nodes. The names and what they do to threads are llama.cpp's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Numa {
    /// Threads are spread evenly over all nodes, and each node holds the slice of each matrix that its threads read.
    Distribute,
    /// Threads and weights keep to the node on which the process started.
    Isolate,
    /// Threads keep to the processors that `numactl` or `taskset` allowed, and no weights are moved.
    Numactl,
}

/// Whether a CPU plugin that finds its number of threads by timing them may do so. Other plugins have no use for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ThreadTrial {
    /// Unless it has kept a result.
    #[default]
    Kept,
    /// Even if an earlier process has kept a result.
    Fresh,
    /// No: it goes by the topology alone.
    Skipped,
}

/// How to open a device.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct OpenOptions {
    /// Busy threads for a CPU device, the caller among them; by default one for each core that the process may use.
    pub threads: Option<usize>,
    /// Where a CPU device's threads and weights go; by default that is left to its plugin.
    pub numa: Option<Numa>,
    /// How [`threads`](Self::threads) may be found if it is not given.
    pub thread_trial: ThreadTrial,
}

/// A family of devices.
pub trait Plugin: Send + Sync {
    /// What its devices' ids start with.
    fn name(&self) -> &'static str;

    /// The devices present. Listing may load a driver, so it is asked only when one of them may be wanted.
    fn devices(&self) -> Vec<DeviceInfo>;

    /// Why a device that a user may expect is not listed, if the driver has said.
    fn trouble(&self) -> Option<String> {
        None
    }

    /// Whether its [`trouble`](Self::trouble) hides a card that the driver has shown to be there. A user who names no
    /// device is warned of that, but not of a missing driver, which is usual on a machine without such a card.
    fn hides_a_card(&self) -> bool {
        false
    }

    /// Opens one of [`devices`](Self::devices). One that is found to compute wrongly gives [`Error::Untrusted`].
    fn open(&self, device: &DeviceInfo, options: &OpenOptions) -> Result<Box<dyn Backend>>;
}

/// An open device. Writes and operations take effect in the order of the calls, but may run later: what waits for them
/// is [`read`](Self::read) and [`read_state`](Self::read_state).
///
/// A buffer or a state lives until it is freed or the back end is dropped. Matrices and pools live as long as the back
/// end. A back end may decline to save and to free, by leaving those methods as they are.
pub trait Backend: Send {
    /// The device.
    fn device(&self) -> &DeviceInfo;

    /// Its counters.
    fn usage(&self) -> Usage;

    /// The device memory that it holds by the driver's own count, where the driver gives one. Asking may be slow.
    fn driver_bytes(&self) -> Option<u64> {
        None
    }

    /// What has gone wrong without stopping it, since the last call.
    fn take_warnings(&mut self) -> Vec<String> {
        Vec::new()
    }

    /// Whether it can run an operation of this sort, whatever its views. It may try its kernels out to answer.
    fn supports(&mut self, op: &Op) -> bool;

    /// A zeroed buffer.
    fn create_buffer(&mut self, floats: usize) -> Result<BufferId>;

    /// An empty state.
    fn create_state(&mut self, state: &State) -> Result<StateId>;

    /// Gives a buffer's memory back. Operations that are already queued on it still run, and the call may wait for
    /// them. From then on its id gives [`Error::Invalid`].
    fn free_buffer(&mut self, _buffer: BufferId) -> Result<()> {
        Err(self.device().unsupported("freeing a buffer"))
    }

    /// Gives a state's memory back, as [`free_buffer`](Self::free_buffer) does a buffer's.
    fn free_state(&mut self, _state: StateId) -> Result<()> {
        Err(self.device().unsupported("freeing a state"))
    }

    /// Waits for what is queued on a state, and copies its first `tokens` positions to the host.
    ///
    /// The bytes are in a form that only this back end reads. Their number goes with `tokens`, not with the context.
    /// Halves should be little-endian and at even offsets, since after a failed step they are searched for an overflow.
    /// More `tokens` than the context is [`Error::Invalid`]. Of a ring, only the
    /// [`saved_positions`](crate::op::KvCache::saved_positions) are copied.
    fn read_state(&mut self, _state: StateId, _tokens: usize) -> Result<Vec<u8>> {
        Err(self.device().unsupported("saving a state"))
    }

    /// Queues a write that makes a state's first `tokens` positions, bit for bit, those that
    /// [`read_state`](Self::read_state) returned for the same `tokens`. What the state held beyond them is forgotten.
    ///
    /// The state may be any of this back end's with the shape and types of the one that was read. Its context may
    /// differ. A context shorter than `tokens`, or a wrong number of bytes, is [`Error::Invalid`].
    fn write_state(&mut self, _state: StateId, _tokens: usize, _bytes: &[u8]) -> Result<()> {
        Err(self.device().unsupported("restoring a state"))
    }

    /// Takes a matrix in either layout.
    fn load_matrix(&mut self, matrix: &Matrix) -> Result<MatrixId>;

    /// Takes a whole layer's experts, expert i in slot i. A CPU shares the store and does not copy it.
    fn load_experts(&mut self, store: &ExpertStore) -> Result<PoolId>;

    /// Empty slots for cached experts, and the means to fill them from another thread.
    fn create_slots(&mut self, _slots: usize, _slot_bytes: usize) -> Result<(PoolId, Box<dyn SlotWriter>)> {
        Err(self.device().unsupported("an expert cache"))
    }

    /// Hears of the experts that will be uploaded, so that it can make that faster.
    fn prepare_uploads(&mut self, _stores: &[&ExpertStore]) {}

    /// Times plain reads of the experts that it holds, in bytes a second: the limit of decoding. It gives nothing if
    /// they are too few to outgrow the processor's caches, or if the back end cannot tell.
    fn measure_read_bandwidth(&mut self) -> Result<Option<f64>> {
        Ok(None)
    }

    /// Queues a write of one float for each of the view's.
    fn write(&mut self, view: View, data: &[f32]) -> Result<()>;

    /// Queues an operation.
    fn enqueue(&mut self, op: &Op) -> Result<()>;

    /// As [`enqueue`](Self::enqueue), and calls `meanwhile` once on this thread. A CPU has its workers start on the
    /// operation first, and this thread joins them afterwards.
    fn enqueue_beside(&mut self, op: &Op, meanwhile: &mut dyn FnMut()) -> Result<()> {
        meanwhile();
        self.enqueue(op)
    }

    /// As [`enqueue`](Self::enqueue), with the experts that `feed` delivers in place of the operation's pool and slots.
    /// Only the host is asked, and only for experts that stay on disk.
    #[doc(hidden)]
    fn enqueue_fed(&mut self, _op: &Experts, _feed: &mut dyn ExpertFeed) -> Result<()> {
        Err(self.device().unsupported("experts that are read from disk"))
    }

    /// Starts what is queued, without waiting for it.
    fn submit(&mut self) -> Result<()>;

    /// Waits once for what is queued, and replaces `out` with the views' contents, one after another.
    fn read(&mut self, views: &[View], out: &mut Vec<f32>) -> Result<()>;

    /// The calls that let the host work while this device does, if it has them.
    fn overlap(&mut self) -> Option<&mut dyn Overlap> {
        None
    }

    /// Starts to time its work by the device's own clock, and tells whether it can.
    fn record_spans(&mut self) -> bool {
        false
    }

    /// When the device was at work, up to the last [`read`](Self::read) and since the last call.
    fn take_spans(&mut self) -> Vec<Range<Instant>> {
        Vec::new()
    }
}

/// Fills the slots of one pool.
pub trait SlotWriter: Send {
    /// Copies part of [`ExpertStore::slot_bytes`], unchanged, at an offset and of a length that are multiples of 4.
    ///
    /// Work submitted before the call reads the old bytes, and work submitted after it the new.
    fn write(&mut self, slot: usize, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Fills several slots, each from its start, as [`write`](Self::write) would one after another.
    fn write_all(&mut self, experts: &[(usize, &[u8])]) -> Result<()> {
        for &(slot, bytes) in experts {
            self.write(slot, 0, bytes)?;
        }
        Ok(())
    }

    /// Waits until all that was written has crossed the link.
    fn finish(&mut self) -> Result<()>;

    /// Whether uploads travel on the queue that computes, and so hold it up.
    fn shares_compute_queue(&self) -> bool;
}
