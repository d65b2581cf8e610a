//! The back end: what it holds, and which of its kernels it trusts.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use candle_core::Tensor;
use hotseat_backend_api::op::State;
use hotseat_backend_api::{
    Backend, BufferId, DeviceInfo, Error, ExpertStore, IdTable, Matrix, MatrixId, Op, Overlap, PoolId, Result,
    SlotWriter, StateId, Usage, View,
};

use crate::driver::{Driver, Stream};
use crate::graphs::Graphs;
use crate::kernels::{Cores, Launcher};
use crate::kv_memory::KvMemory;
use crate::overlap::Kept;
use crate::queue::Queue;
use crate::reads::Reads;
use crate::slots::{Arena, StreamWriter};
use crate::spans::Spans;
use crate::strict::Bound;
use crate::trust::Family;
use crate::weights::{self, DeviceMatrix};

/// How operations run.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Way {
    /// By kernels where those have agreed with their twins.
    Checked,
    Kernels(Cores),
    Twins,
}

pub(crate) struct CandleBackend<D: Driver> {
    pub(crate) device: DeviceInfo,
    // Graphs are dropped before the driver, whose kernels they name.
    pub(crate) kept: Option<Kept<D>>,
    pub(crate) graphs: Graphs<D>,
    pub(crate) uses_graphs: bool,
    pub(crate) launcher: Launcher<D>,
    pub(crate) way: Way,
    trusted: HashMap<Family, Option<Cores>>,
    pub(crate) warnings: Vec<String>,
    /// Without what the launcher and the pools count for themselves.
    pub(crate) usage: Usage,
    /// What buffers, states, matrices and pools take of the device's memory.
    held_bytes: u64,
    pub(crate) buffers: IdTable<Tensor>,
    pub(crate) matrices: Vec<DeviceMatrix>,
    pub(crate) states: IdTable<KvMemory>,
    pub(crate) pools: Vec<Arc<Arena<D>>>,
    /// Whether anything has been queued since the compute stream was last flushed.
    pub(crate) has_unsubmitted: bool,
    pub(crate) reads: Reads<D>,
    /// `None` until they are asked for.
    pub(crate) spans: Option<Spans<D>>,
}

/// An error without the backtrace that candle may append.
pub(crate) fn first_line(error: &candle_core::Error) -> String {
    error.to_string().lines().next().unwrap_or_default().to_owned()
}

pub(crate) fn explain(device: &DeviceInfo, error: &candle_core::Error) -> Error {
    let device = device.id.clone();
    let detail = first_line(error);
    if detail.contains("OUT_OF_MEMORY") || detail.contains("ALLOC_FAILED") {
        return Error::OutOfMemory { device, detail: "the driver refused an allocation".into() };
    }
    Error::Device { device, detail }
}

impl<D: Driver> CandleBackend<D> {
    pub(crate) fn new(driver: Arc<D>, device: DeviceInfo) -> Self {
        let way = if driver.has_kernels() { Way::Checked } else { Way::Twins };
        Self::running(way, driver, device)
    }

    pub(crate) fn running(way: Way, driver: Arc<D>, device: DeviceInfo) -> Self {
        Self {
            device,
            launcher: Launcher::new(driver),
            way,
            trusted: HashMap::new(),
            warnings: Vec::new(),
            usage: Usage::default(),
            held_bytes: 0,
            buffers: IdTable::new("buffer"),
            matrices: Vec::new(),
            states: IdTable::new("state"),
            pools: Vec::new(),
            has_unsubmitted: false,
            reads: Reads::default(),
            kept: None,
            graphs: Graphs::default(),
            uses_graphs: true,
            spans: None,
        }
    }

    pub(crate) fn queue(&self) -> &Queue<D> {
        &self.launcher.queue
    }

    pub(crate) fn driver(&self) -> &Arc<D> {
        &self.launcher.driver
    }

    pub(crate) fn explained<T>(&self, result: candle_core::Result<T>) -> Result<T> {
        result.map_err(|error| explain(&self.device, &error))
    }

    /// The cores on which a family's kernels run, or `None` if its twins do. The first question checks them.
    pub(crate) fn kernels_for(&mut self, family: Family) -> Option<Cores> {
        match self.way {
            Way::Twins => return None,
            Way::Kernels(cores) => return Some(if family.suits_tensor_cores() { cores } else { Cores::Plain }),
            Way::Checked => {}
        }
        if let Some(&verdict) = self.trusted.get(&family) {
            return verdict;
        }
        let tensor_cores = (self.driver().has_tensor_cores() && family.suits_tensor_cores()).then_some(Cores::Tensor);
        let verdict = tensor_cores.into_iter().chain([Cores::Plain]).find(|&cores| self.passes_check(family, cores));
        self.trusted.insert(family, verdict);
        verdict
    }

    /// A failure becomes a warning.
    fn passes_check(&mut self, family: Family, cores: Cores) -> bool {
        let [mut kernels, mut twins] = [Way::Kernels(cores), Way::Twins]
            .map(|way| Self::running(way, Arc::clone(self.driver()), self.device.clone()));
        let Err(why) = family.check(&mut kernels, &mut twins) else { return true };
        let which = if cores == Cores::Tensor { "tensor-core kernels" } else { "kernels" };
        let device = &self.device.id;
        self.warnings.push(format!("{device}: the {which} for {family:?} failed their check and are not used: {why}"));
        false
    }

    /// Counts memory that lasts. The kernels' scratch memory counts as allocations, but not towards the peak.
    fn hold<T>(&mut self, bytes: usize, created: candle_core::Result<T>) -> Result<T> {
        self.usage.allocations += 1;
        let created = self.explained(created)?;
        self.held_bytes += bytes as u64;
        self.usage.peak_bytes = self.usage.peak_bytes.max(self.held_bytes);
        Ok(created)
    }

    pub(crate) fn floats(&self, id: BufferId) -> usize {
        self.buffers.get(id.0).map_or(0, Tensor::elem_count)
    }

    pub(crate) fn bind(&self, view: View) -> Bound<'_> {
        Bound { buffer: &self.buffers[view.buffer.0], view, is_recorded: self.queue().is_recording() }
    }

    fn add_pool(&mut self, slots: usize, slot_bytes: usize, has_writer: bool) -> Result<(PoolId, Arc<Arena<D>>)> {
        self.require_no_recording("creating a pool")?;
        self.has_unsubmitted = true;
        let arena = Arc::new(self.hold(slots * slot_bytes, Arena::new(self.driver(), slots, slot_bytes, has_writer))?);
        self.pools.push(Arc::clone(&arena));
        Ok((PoolId(self.pools.len() - 1), arena))
    }

    /// Called before operations are queued.
    pub(crate) fn start_work(&mut self) -> Result<()> {
        self.has_unsubmitted = true;
        self.with_spans(Spans::start)
    }

    pub(crate) fn end_span(&mut self) -> Result<()> {
        self.with_spans(Spans::end)
    }

    pub(crate) fn settle_spans(&mut self) -> Result<()> {
        self.with_spans(Spans::settle)
    }

    fn with_spans(&mut self, action: fn(&mut Spans<D>, &D) -> candle_core::Result<()>) -> Result<()> {
        let Some(spans) = &mut self.spans else { return Ok(()) };
        let outcome = action(spans, &self.launcher.driver);
        self.explained(outcome)
    }

    /// Starts what has been queued since the last time, if anything has.
    pub(crate) fn flush(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.has_unsubmitted) {
            return Ok(());
        }
        self.usage.submits += 1;
        self.explained(self.driver().flush(Stream::Compute))
    }
}

impl<D: Driver> Backend for CandleBackend<D> {
    fn device(&self) -> &DeviceInfo {
        &self.device
    }

    fn usage(&self) -> Usage {
        let mut usage = self.usage;
        usage.allocations += self.launcher.scratch_allocations();
        usage.launches += self.queue().launches();
        usage.submits += self.pools.iter().map(|pool| pool.submits()).sum::<u64>();
        usage
    }

    fn driver_bytes(&self) -> Option<u64> {
        self.driver().memory_in_use()
    }

    fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    fn supports(&mut self, op: &Op) -> bool {
        self.can_run(op)
    }

    fn create_buffer(&mut self, floats: usize) -> Result<BufferId> {
        self.require_no_recording("creating a buffer")?;
        if floats > u32::MAX as usize {
            return Err(self.device.unsupported(format!("a buffer of {floats} floats; lower -ub")));
        }
        let buffer = self
            .hold(floats * size_of::<f32>(), Tensor::zeros(floats, candle_core::DType::F32, self.driver().device()))?;
        Ok(BufferId(self.buffers.insert(buffer)))
    }

    fn create_state(&mut self, state: &State) -> Result<StateId> {
        self.require_no_recording("creating a state")?;
        let State::KvCache(shape) = state else { return Err(self.device.unsupported(format!("{state:?}"))) };
        shape.check()?;
        let memory = self.hold(shape.bytes(), KvMemory::new(*shape, self.driver().device()))?;
        self.kernels_for(Family::attention(*shape));
        if shape.sparse {
            self.kernels_for(Family::sparse_attention(*shape));
        }
        Ok(StateId(self.states.insert(memory)))
    }

    /// A dropped tensor is freed in the order of the compute stream, so after the kernels that are queued on it.
    fn free_buffer(&mut self, buffer: BufferId) -> Result<()> {
        self.require_no_recording("freeing a buffer")?;
        let tensor = self.buffers.remove(buffer.0)?;
        self.graphs.forget_reads(|read| read.parts.iter().any(|part| part.tensor.id() == tensor.id()));
        self.held_bytes -= (tensor.elem_count() * size_of::<f32>()) as u64;
        Ok(())
    }

    fn free_state(&mut self, state: StateId) -> Result<()> {
        self.require_no_recording("freeing a state")?;
        let memory = self.states.remove(state.0)?;
        self.held_bytes -= memory.shape.bytes() as u64;
        Ok(())
    }

    fn read_state(&mut self, state: StateId, tokens: usize) -> Result<Vec<u8>> {
        self.require_no_recording("saving a state")?;
        let saved = self.save(state, tokens)?;
        self.usage.syncs += 1;
        Ok(saved)
    }

    fn write_state(&mut self, state: StateId, tokens: usize, bytes: &[u8]) -> Result<()> {
        self.require_no_recording("restoring a state")?;
        self.has_unsubmitted = true;
        let memory = self.states.get(state.0)?;
        memory.shape.check_saved(tokens, bytes)?;
        self.explained(memory.restore(&**self.driver(), tokens, bytes))
    }

    fn load_matrix(&mut self, matrix: &Matrix) -> Result<MatrixId> {
        self.require_no_recording("loading a matrix")?;
        let dtype = matrix.dtype();
        let cores = if weights::wants_tiles(matrix) { self.kernels_for(Family::Dense(dtype)) } else { None };
        if cores.is_none() && !dtype.is_float() && self.way == Way::Checked {
            // The twin would need them as floats, in many times the memory that was planned.
            let why = self.warnings.join("; ");
            return Err(self.device.unsupported(format!("{dtype} weights; use -dev wgpu0 or -dev cpu ({why})")));
        }
        let (matrix, bytes) = self.explained(DeviceMatrix::upload(matrix, &**self.driver(), cores))?;
        let matrix = self.hold(bytes, Ok(matrix))?;
        self.matrices.push(matrix);
        self.kernels_for(Family::Rowwise);
        Ok(MatrixId(self.matrices.len() - 1))
    }

    fn load_experts(&mut self, store: &ExpertStore) -> Result<PoolId> {
        let (size, mut scratch) = (store.shape().bytes(), Vec::new());
        let (id, arena) = self.add_pool(store.experts(), size, false)?;
        let copy = |expert| {
            self.driver().copy(Stream::Compute, &arena.bytes, expert * size, store.slot_bytes(expert, &mut scratch))
        };
        self.explained((0..store.experts()).try_for_each(copy)).map(|()| id)
    }

    fn create_slots(&mut self, slots: usize, slot_bytes: usize) -> Result<(PoolId, Box<dyn SlotWriter>)> {
        let (id, arena) = self.add_pool(slots, slot_bytes, true)?;
        Ok((id, Box::new(StreamWriter { arena, device: self.device.clone() })))
    }

    fn prepare_uploads(&mut self, stores: &[&ExpertStore]) {
        let stores = Vec::from_iter(stores.iter().filter_map(|store| store.contiguous()));
        for (pinned, bytes) in stores.iter().enumerate() {
            if let Err(error) = self.driver().pin(bytes) {
                self.warnings.push(format!(
                    "{}: the experts of only {pinned} of {} layers could be pinned in RAM, and the others are uploaded \
                     more slowly: {}",
                    self.device.id,
                    stores.len(),
                    first_line(&error)
                ));
                return;
            }
        }
    }

    fn write(&mut self, view: View, data: &[f32]) -> Result<()> {
        self.require_no_recording("a write")?;
        view.check_transfer(self.floats(view.buffer), data.len())?;
        self.has_unsubmitted = true;
        let copy = |(at, run): (usize, Range<usize>)| {
            let bytes = bytemuck::cast_slice(&data[at * run.len()..][..run.len()]);
            self.driver().copy(Stream::Compute, &self.buffers[view.buffer.0], run.start * size_of::<f32>(), bytes)
        };
        self.explained(view.runs().enumerate().try_for_each(copy))
    }

    fn enqueue(&mut self, op: &Op) -> Result<()> {
        self.check(op)?;
        if !self.supports(op) {
            return Err(self.device.unsupported(format!("{op:?}")));
        }
        let cores = self.cores_for(op);
        if self.queue().is_recording() {
            return self.record(op, cores);
        }
        self.start_work()?;
        self.explained(self.run(op, cores))
    }

    fn submit(&mut self) -> Result<()> {
        if self.queue().is_recording() {
            // A recording is started as a whole.
            return Ok(());
        }
        self.end_span()?;
        self.flush()
    }

    fn read(&mut self, views: &[View], out: &mut Vec<f32>) -> Result<()> {
        self.require_no_recording("a whole read")?;
        let read = self.prepare_read(views)?;
        self.start_read(&read)?;
        self.await_floats(out)?;
        self.settle_spans()
    }

    fn overlap(&mut self) -> Option<&mut dyn Overlap> {
        Some(self)
    }

    fn record_spans(&mut self) -> bool {
        self.spans.get_or_insert_default();
        true
    }

    fn take_spans(&mut self) -> Vec<Range<Instant>> {
        self.spans.as_mut().map(|spans| std::mem::take(&mut spans.settled)).unwrap_or_default()
    }
}
