//! An open simulated device: it checks each call, keeps count of memory, and puts the call's cost on a queue.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hotseat_backend_api::op::{Experts, KvCache, Matmul, State};
use hotseat_backend_api::{
    Backend, BufferId, DeviceInfo, Error, ExpertStore, IdTable, Matrix, MatrixId, Op, Overlap, PoolId, Result,
    SlotWriter, StateId, Usage, View,
};

use crate::buffers::Buffer;
use crate::cost::{Cost, MatrixSize, Visits};
use crate::meter::Task;
use crate::overlap::{Read, Recorded, Recording};
use crate::queues::Gpu;
use crate::slots::{Pool, Writer};

/// Writes are copied through this many floats, as a real back end copies them to memory that its device can read.
const STAGING_FLOATS: usize = 1 << 20;

pub(crate) struct PacedBackend {
    info: DeviceInfo,
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) buffers: IdTable<Buffer>,
    states: IdTable<KvCache>,
    matrices: Vec<MatrixSize>,
    pools: Vec<Arc<Pool>>,
    held_bytes: u64,
    /// Without the uploads, which other threads count.
    pub(crate) usage: Usage,
    uploads: Arc<AtomicU64>,
    staging: Vec<f32>,
    tokens_routed: u64,
    pub(crate) read: Option<Read>,
    pub(crate) recording: Recording,
    /// When kernels run, if that is being recorded.
    spans: Option<Vec<Range<Instant>>>,
}

/// An operation that has been checked and costed.
pub(crate) struct Work {
    task: Task,
    cost: Cost,
    effect: Effect,
}

/// What an operation does besides taking time.
enum Effect {
    /// It writes its output, and perhaps up to two more buffers.
    Writes {
        output: BufferId,
        updated: [Option<BufferId>; 2],
    },
    Routes {
        routing: View,
        experts: usize,
    },
    ReadsSlots {
        pool: Arc<Pool>,
        slots: Vec<usize>,
        output: BufferId,
    },
}

impl PacedBackend {
    pub(crate) fn new(info: DeviceInfo, gpu: Arc<Gpu>) -> Self {
        Self {
            info,
            gpu,
            buffers: IdTable::new("buffer"),
            states: IdTable::new("state"),
            matrices: Vec::new(),
            pools: Vec::new(),
            held_bytes: 0,
            usage: Usage::default(),
            uploads: Arc::default(),
            staging: vec![0.0; STAGING_FLOATS],
            tokens_routed: 0,
            read: None,
            recording: Recording::None,
            spans: None,
        }
    }

    pub(crate) fn buffer_floats(&self, buffer: BufferId) -> usize {
        self.buffers.get(buffer.0).map_or(0, |buffer| buffer.floats)
    }

    fn allocate(&mut self, bytes: usize) -> Result<()> {
        self.refuse_in_recording("an allocation")?;
        let free_bytes = self.gpu.card.memory - self.held_bytes;
        if bytes as u64 > free_bytes {
            let detail = format!(
                "{} MiB more, with {} MiB of its simulated memory free",
                bytes.div_ceil(1 << 20),
                free_bytes >> 20
            );
            return Err(Error::OutOfMemory { device: self.info.id.clone(), detail });
        }
        self.held_bytes += bytes as u64;
        self.usage.allocations += 1;
        self.usage.peak_bytes = self.usage.peak_bytes.max(self.held_bytes);
        Ok(())
    }

    fn create_pool(&mut self, slots: usize, slot_bytes: usize) -> Result<PoolId> {
        if slots == 0 || slot_bytes == 0 {
            return Err(Error::Invalid(format!("a pool cannot have {slots} slots of {slot_bytes} bytes")));
        }
        self.allocate(slots.saturating_mul(slot_bytes))?;
        self.pools.push(Arc::new(Pool::new(slots, slot_bytes, self.gpu.clock.now())));
        Ok(PoolId(self.pools.len() - 1))
    }

    fn prepare(&self, op: &Op) -> Result<Work> {
        let output = op.check(|buffer| self.buffer_floats(buffer))?;
        let card = &self.gpu.card;
        let cost = match op {
            Op::Add(op) => card.light(&[op.input, output, output]),
            Op::RmsNorm(op) => card.light(&[op.input, op.weight, output]),
            Op::AddNorm(op) => card.light(&[op.addend, op.sum, op.sum, op.weight, output]),
            Op::Gate(op) => card.light(&[op.gate, op.up, output]),
            Op::GatedNorm(op) => card.light(&[op.input, op.weight, op.gate, output]),
            Op::ScaledGate(op) => card.light(&[op.gate, op.up, op.overall, output]),
            Op::Convolve(op) => card.light(&[op.input, op.weight, op.state, op.state, output]),
            Op::Route(op) => card.light(&[op.logits, output]),
            // Each touches only the picked rows of its larger view, which are as many as its smaller view has.
            Op::Gather(_) => card.light(&[output, output]),
            Op::ScatterAdd(op) => card.light(&[op.input, op.input, op.input]),
            Op::DeltaRule(op) => card.delta_rule(op),
            Op::Matmul(op) => self.cost_of_matmul(op)?,
            Op::Attention(op) => {
                let cache = self.states.get(op.state.0)?;
                cache.check_use(op)?;
                card.attention(op, cache)
            }
            Op::NormAdd(op) => card.handover(&[op.weight], op.addend, op.extra, op.sum, op.next),
            Op::Hadamard(op) => card.light(&[op.input, output]),
            Op::SoftCap(_) => card.light(&[output, output]),
            Op::GateStreams(op) => card.light(&[op.streams, op.gates, output]),
            Op::WeighStreams(op) => card.light(&[op.streams, op.logits.raw, op.logits.affine, op.weight, output]),
            Op::WriteStreams(op) => {
                card.handover(&[op.logits.raw, op.logits.affine], op.addend, op.extra, op.streams, op.next)
            }
            Op::GateByMatch(op) => card.light(&[op.queries, op.keys, op.value, output]),
            Op::ChannelDeltaRule(op) => card.channel_delta_rule(op),
            Op::PoolKeys(op) => card.pool_keys(op),
            Op::ChoosePools(op) => card.choose_pools(op),
            Op::SparseAttention(op) => {
                let cache = self.states.get(op.attention.state.0)?;
                cache.check_sparse_use(op)?;
                card.sparse_attention(op, cache)
            }
            Op::Experts(op) => return self.prepare_experts(op),
            _ => return Err(self.info.unsupported(format!("{op:?}, whose cost is not simulated"))),
        };
        let task = match op {
            Op::Add(_) | Op::RmsNorm(_) | Op::AddNorm(_) | Op::NormAdd(_) | Op::WriteStreams(_) => Task::NormOrAdd,
            Op::Route(_) => Task::Route,
            _ => Task::Other,
        };
        let writes = |updated: [Option<View>; 2]| Effect::Writes {
            output: output.buffer,
            updated: updated.map(|view| Some(view?.buffer)),
        };
        let effect = match op {
            Op::Route(op) => Effect::Routes { routing: output, experts: op.logits.width },
            Op::AddNorm(op) => writes([Some(op.sum), None]),
            Op::Convolve(op) => writes([Some(op.state), None]),
            Op::DeltaRule(op) => writes([Some(op.state), None]),
            Op::ChannelDeltaRule(op) => writes([Some(op.state), None]),
            Op::PoolKeys(op) => writes([Some(op.state), None]),
            Op::NormAdd(op) => writes([Some(op.addend), op.next.map(|next| next.output)]),
            Op::WriteStreams(op) => writes([Some(op.addend), op.next.map(|next| next.output)]),
            _ => writes([None; 2]),
        };
        Ok(Work { task, cost, effect })
    }

    fn cost_of_matmul(&self, op: &Matmul) -> Result<Cost> {
        op.check_weights(|id| self.matrices.get(id.0).map(|matrix| (matrix.rows, matrix.cols * matrix.heads)))?;
        Ok(op.weights.iter().map(|id| self.gpu.card.product(op, self.matrices[id.0])).sum())
    }

    fn prepare_experts(&self, op: &Experts) -> Result<Work> {
        self.refuse_in_recording("routed experts")?;
        let Some(pool) = self.pools.get(op.pool.0).filter(|pool| op.fits_pool(pool.slots, pool.slot_bytes)) else {
            return Err(Error::Invalid(format!("{:?} does not have the slots for experts of {:?}", op.pool, op.shape)));
        };
        let in_buffer;
        let chosen = match op.chosen {
            Some(chosen) => chosen,
            None => {
                let forgotten = || self.info.unsupported("a routing that neither a router nor the host has written");
                in_buffer = self.buffers[op.routing.buffer.0].chosen(op.routing).ok_or_else(forgotten)?;
                &in_buffer
            }
        };

        let slot_of = |expert: usize| match op.slots {
            Some(table) => table.get(expert).copied().flatten().map(|slot| slot as usize),
            None => (expert < pool.slots).then_some(expert),
        };
        let mut slots: Vec<usize> = chosen.iter().filter_map(|&expert| slot_of(expert.into())).collect();
        let visits = slots.len();
        slots.sort_unstable();
        slots.dedup();

        let cost = self.gpu.card.experts(op, Visits { experts: slots.len(), visits });
        let effect = Effect::ReadsSlots { pool: Arc::clone(pool), slots, output: op.output.buffer };
        Ok(Work { task: Task::Experts, cost, effect })
    }

    /// Puts work on the compute queue, which it reaches at `arrival`.
    pub(crate) fn start(&mut self, work: &Work, arrival: Instant) -> Result<()> {
        let queue = |earliest| self.gpu.compute(work.task, earliest, work.cost.time);
        let span = match &work.effect {
            Effect::Writes { output, updated } => {
                self.buffers.get_mut(output.0)?.forget();
                for updated in updated.iter().flatten() {
                    self.buffers.get_mut(updated.0)?.forget();
                }
                queue(arrival)
            }
            Effect::Routes { routing, experts } => {
                self.buffers.get_mut(routing.buffer.0)?.route(*routing, *experts, &mut self.tokens_routed);
                queue(arrival)
            }
            Effect::ReadsSlots { pool, slots, output } => {
                self.buffers.get_mut(output.0)?.forget();
                pool.read(slots, arrival, queue)
            }
        };
        self.usage.launches += u64::from(work.cost.kernels);
        if let Some(spans) = &mut self.spans {
            match spans.last_mut() {
                Some(last) if last.end == span.start => last.end = span.end,
                _ => spans.push(span),
            }
        }
        Ok(())
    }
}

impl Backend for PacedBackend {
    fn device(&self) -> &DeviceInfo {
        &self.info
    }

    fn usage(&self) -> Usage {
        let mut usage = self.usage;
        usage.submits += self.uploads.load(Relaxed);
        usage
    }

    fn supports(&mut self, op: &Op) -> bool {
        matches!(
            op,
            Op::Add(_)
                | Op::RmsNorm(_)
                | Op::Matmul(_)
                | Op::Attention(_)
                | Op::Convolve(_)
                | Op::DeltaRule(_)
                | Op::Gate(_)
                | Op::Route(_)
                | Op::Experts(_)
                | Op::AddNorm(_)
                | Op::GatedNorm(_)
                | Op::ScaledGate(_)
                | Op::Gather(_)
                | Op::ScatterAdd(_)
                | Op::NormAdd(_)
                | Op::SoftCap(_)
                | Op::Hadamard(_)
                | Op::GateStreams(_)
                | Op::WeighStreams(_)
                | Op::WriteStreams(_)
                | Op::GateByMatch(_)
                | Op::ChannelDeltaRule(_)
                | Op::PoolKeys(_)
                | Op::ChoosePools(_)
                | Op::SparseAttention(_)
        )
    }

    fn create_buffer(&mut self, floats: usize) -> Result<BufferId> {
        self.allocate(floats.saturating_mul(size_of::<f32>()))?;
        Ok(BufferId(self.buffers.insert(Buffer::new(floats))))
    }

    fn create_state(&mut self, state: &State) -> Result<StateId> {
        let State::KvCache(cache) = state else { return Err(self.info.unsupported(format!("{state:?}"))) };
        cache.check()?;
        self.allocate(cache.bytes())?;
        Ok(StateId(self.states.insert(*cache)))
    }

    fn free_buffer(&mut self, buffer: BufferId) -> Result<()> {
        self.refuse_in_recording("freeing")?;
        self.held_bytes -= (self.buffers.remove(buffer.0)?.floats * size_of::<f32>()) as u64;
        Ok(())
    }

    fn free_state(&mut self, state: StateId) -> Result<()> {
        self.refuse_in_recording("freeing")?;
        self.held_bytes -= self.states.remove(state.0)?.bytes() as u64;
        Ok(())
    }

    fn read_state(&mut self, state: StateId, tokens: usize) -> Result<Vec<u8>> {
        self.refuse_in_recording("a whole read")?;
        self.refuse_second_read()?;
        let bytes = self.states.get(state.0)?.saved_bytes(tokens)?;
        self.gpu.charge_host(self.gpu.card.launch);
        self.gpu.clock.wait_until(self.gpu.read(self.gpu.arrival(), bytes));
        self.usage.submits += 1;
        self.usage.syncs += 1;
        Ok(vec![0; bytes])
    }

    fn write_state(&mut self, state: StateId, tokens: usize, bytes: &[u8]) -> Result<()> {
        self.refuse_in_recording("a write")?;
        self.states.get(state.0)?.check_saved(tokens, bytes)?;
        self.gpu.charge_host(self.gpu.card.launch);
        self.gpu.write(bytes.len());
        Ok(())
    }

    /// Loading takes no simulated time.
    fn load_matrix(&mut self, matrix: &Matrix) -> Result<MatrixId> {
        let size = MatrixSize::of(matrix);
        self.allocate(size.bytes)?;
        self.matrices.push(size);
        Ok(MatrixId(self.matrices.len() - 1))
    }

    fn load_experts(&mut self, store: &ExpertStore) -> Result<PoolId> {
        self.create_pool(store.experts(), store.shape().bytes())
    }

    fn create_slots(&mut self, slots: usize, slot_bytes: usize) -> Result<(PoolId, Box<dyn SlotWriter>)> {
        let id = self.create_pool(slots, slot_bytes)?;
        let writer = Writer {
            gpu: Arc::clone(&self.gpu),
            pool: Arc::clone(&self.pools[id.0]),
            uploads: Arc::clone(&self.uploads),
            last_end: self.gpu.clock.now(),
        };
        Ok((id, Box::new(writer)))
    }

    fn write(&mut self, view: View, data: &[f32]) -> Result<()> {
        self.refuse_in_recording("a write")?;
        view.check_transfer(self.buffer_floats(view.buffer), data.len())?;
        for part in data.chunks(STAGING_FLOATS) {
            std::hint::black_box(&mut self.staging)[..part.len()].copy_from_slice(part);
        }
        self.buffers.get_mut(view.buffer.0)?.write(view, data);
        self.gpu.charge_host(self.gpu.card.launch);
        self.gpu.write(size_of_val(data));
        Ok(())
    }

    fn enqueue(&mut self, op: &Op) -> Result<()> {
        let called = self.gpu.clock.now();
        let work = self.prepare(op)?;
        // The stated cost covers a back end's own checks, so the time that these took counts towards it.
        self.gpu.clock.spin_until(called + self.gpu.card.launch * work.cost.kernels);
        if let Recording::Open(recorded) = &mut self.recording {
            recorded.push(Recorded::Work(work));
            return Ok(());
        }
        self.start(&work, self.gpu.arrival())
    }

    /// Work starts as it is queued, so this only costs time. In a recording it does nothing.
    fn submit(&mut self) -> Result<()> {
        if !matches!(self.recording, Recording::Open(_)) {
            self.gpu.charge_host(self.gpu.card.submit);
            self.usage.submits += 1;
        }
        Ok(())
    }

    fn read(&mut self, views: &[View], out: &mut Vec<f32>) -> Result<()> {
        self.refuse_in_recording("a whole read")?;
        self.begin_read(views)?;
        self.finish_read(out)
    }

    fn overlap(&mut self) -> Option<&mut dyn Overlap> {
        Some(self)
    }

    fn record_spans(&mut self) -> bool {
        self.spans.get_or_insert_default();
        true
    }

    /// Those that have ended.
    fn take_spans(&mut self) -> Vec<Range<Instant>> {
        let Some(spans) = &mut self.spans else { return Vec::new() };
        let now = self.gpu.clock.now();
        let ended = spans.partition_point(|span| span.end <= now);
        spans.drain(..ended).collect()
    }
}
