//! The back end: what it holds, and the calls that reach it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use hotseat_backend_api::op::State;
use hotseat_backend_api::{
    Backend, BufferId, DeviceInfo, ExpertStore, IdTable, Matrix, MatrixId, Op, Overlap, PoolId, Result, SlotWriter,
    StateId, Usage, View,
};

use crate::clock::Clock;
use crate::features::Features;
use crate::gpu::{Gpu, Storage};
use crate::kernels::unpacker;
use crate::kv_memory::KvMemory;
use crate::ops::experts::ExpertScratch;
use crate::ops::run::declined;
use crate::ops::{Executor, SMALLER_BATCH};
use crate::overlap::Unfinished;
use crate::readback::Readback;
use crate::receipts::Receipts;
use crate::recorder::Recorder;
use crate::staging::{Filler, Staging};
use crate::weights::{DeviceMatrix, SlotPool};
use crate::writer::QueueWriter;

pub(crate) struct WgpuBackend {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) executor: Executor,
    /// The most bytes of weights in one buffer.
    pub(crate) piece_bytes: usize,
    pub(crate) buffers: IdTable<Storage>,
    pub(crate) matrices: Vec<DeviceMatrix>,
    pub(crate) states: IdTable<KvMemory>,
    pub(crate) pools: Vec<Arc<SlotPool>>,
    pub(crate) experts: ExpertScratch,
    /// Attention's partials, or the indexer's ranks. Neither outlasts its operation.
    pub(crate) shared_scratch: Option<Storage>,
    pub(crate) readback: Readback,
    pub(crate) unfinished: Unfinished,
    pub(crate) warnings: Vec<String>,
}

impl WgpuBackend {
    pub(crate) fn open(adapter: &wgpu::Adapter, mut info: DeviceInfo, features: Features) -> Result<Self> {
        info.name = [vec![&*info.name], features.names()].concat().join(", ");
        let gpu = Arc::new(Gpu::open(adapter, info, features)?);
        let mut recorder = Recorder::new(&gpu, Staging::small(&gpu, Filler::Model)?);
        if Receipts::are_needed(adapter) {
            recorder.receipts = Some(Receipts::new(&gpu)?);
        }
        Ok(Self {
            executor: Executor::new(recorder)?,
            piece_bytes: gpu.binding_bytes,
            buffers: IdTable::new("buffer"),
            matrices: Vec::new(),
            states: IdTable::new("state"),
            pools: Vec::new(),
            experts: ExpertScratch::default(),
            shared_scratch: None,
            readback: Readback::new(&gpu)?,
            unfinished: Unfinished::default(),
            warnings: Vec::new(),
            gpu,
        })
    }

    pub(crate) fn floats(&self, id: BufferId) -> usize {
        self.buffers.get(id.0).map_or(0, Storage::floats)
    }

    fn add_pool(&mut self, slots: usize, slot_bytes: usize) -> Result<(PoolId, Arc<SlotPool>)> {
        self.executor.recorder.refuse_in_recording("creating a pool")?;
        let pool = Arc::new(SlotPool::new(&self.gpu, slots, slot_bytes, self.piece_bytes)?);
        self.pools.push(Arc::clone(&pool));
        Ok((PoolId(self.pools.len() - 1), pool))
    }
}

impl Backend for WgpuBackend {
    fn device(&self) -> &DeviceInfo {
        &self.gpu.info
    }

    fn usage(&self) -> Usage {
        let mut usage = self.gpu.usage();
        usage.launches += self.executor.recorder.queued_launches() as u64;
        usage
    }

    fn driver_bytes(&self) -> Option<u64> {
        self.gpu.driver_bytes()
    }

    fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    fn supports(&mut self, op: &Op) -> bool {
        declined(op).is_none()
    }

    fn create_buffer(&mut self, floats: usize) -> Result<BufferId> {
        self.executor.recorder.refuse_in_recording("creating a buffer")?;
        let storage = self.gpu.storage(floats.saturating_mul(size_of::<f32>()), SMALLER_BATCH)?;
        Ok(BufferId(self.buffers.insert(storage)))
    }

    fn create_state(&mut self, state: &State) -> Result<StateId> {
        self.executor.recorder.refuse_in_recording("creating a state")?;
        let State::KvCache(shape) = state else { return Err(self.gpu.info.unsupported(format!("{state:?}"))) };
        shape.check()?;
        Ok(StateId(self.states.insert(KvMemory::new(&self.gpu, *shape)?)))
    }

    fn free_buffer(&mut self, buffer: BufferId) -> Result<()> {
        self.executor.recorder.refuse_in_recording("freeing a buffer")?;
        self.executor.recorder.begin_epoch();
        self.executor.free(self.buffers.remove(buffer.0)?)
    }

    fn free_state(&mut self, state: StateId) -> Result<()> {
        self.executor.recorder.refuse_in_recording("freeing a state")?;
        self.executor.recorder.begin_epoch();
        let memory = self.states.remove(state.0)?;
        self.executor.free(memory.keys)?;
        self.executor.free(memory.values)
    }

    fn read_state(&mut self, state: StateId, tokens: usize) -> Result<Vec<u8>> {
        self.executor.recorder.refuse_in_recording("saving a state")?;
        self.unfinished.refuse_during_read("saving a state")?;
        self.states.get(state.0)?.save(&mut self.executor.recorder, &self.readback, tokens)
    }

    fn write_state(&mut self, state: StateId, tokens: usize, bytes: &[u8]) -> Result<()> {
        self.executor.recorder.begin_epoch();
        self.states.get(state.0)?.restore(&mut self.executor.recorder, tokens, bytes)
    }

    fn load_matrix(&mut self, matrix: &Matrix) -> Result<MatrixId> {
        self.executor.recorder.refuse_in_recording("loading a matrix")?;
        unpacker(matrix.dtype()).ok_or_else(|| self.gpu.info.unsupported(format!("{} weights", matrix.dtype())))?;
        self.matrices.push(DeviceMatrix::upload(&mut self.executor.recorder, matrix, self.piece_bytes)?);
        Ok(MatrixId(self.matrices.len() - 1))
    }

    fn load_experts(&mut self, store: &ExpertStore) -> Result<PoolId> {
        let (id, pool) = self.add_pool(store.experts(), store.shape().bytes())?;
        let mut scratch = Vec::new();
        for expert in 0..store.experts() {
            pool.write(&mut self.executor.recorder, expert, 0, store.slot_bytes(expert, &mut scratch))?;
        }
        Ok(id)
    }

    fn create_slots(&mut self, slots: usize, slot_bytes: usize) -> Result<(PoolId, Box<dyn SlotWriter>)> {
        let (id, pool) = self.add_pool(slots, slot_bytes)?;
        Ok((id, Box::new(QueueWriter::new(&self.gpu, pool)?)))
    }

    fn write(&mut self, view: View, data: &[f32]) -> Result<()> {
        view.check_transfer(self.floats(view.buffer), data.len())?;
        self.executor.recorder.begin_epoch();
        for (at, run) in view.runs().enumerate() {
            let bytes = bytemuck::cast_slice(&data[at * run.len()..][..run.len()]);
            self.executor.recorder.write(&self.buffers[view.buffer.0], size_of::<f32>() * run.start, bytes)?;
        }
        Ok(())
    }

    fn enqueue(&mut self, op: &Op) -> Result<()> {
        if let Op::Experts(_) = op {
            self.executor.recorder.refuse_in_recording("running experts")?;
        }
        self.run(op)
    }

    fn submit(&mut self) -> Result<()> {
        self.executor.recorder.submit().map(drop)
    }

    fn read(&mut self, views: &[View], out: &mut Vec<f32>) -> Result<()> {
        self.executor.recorder.refuse_in_recording("a whole read")?;
        self.begin_read(views)?;
        self.finish_read(out)
    }

    fn overlap(&mut self) -> Option<&mut dyn Overlap> {
        Some(self)
    }

    fn record_spans(&mut self) -> bool {
        let clock = &mut self.executor.recorder.clock;
        if clock.is_none() && self.gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            *clock = Clock::new(&self.gpu).ok();
        }
        clock.is_some()
    }

    fn take_spans(&mut self) -> Vec<Range<Instant>> {
        self.executor.recorder.clock.as_mut().map(|clock| std::mem::take(&mut clock.spans)).unwrap_or_default()
    }
}
