//! The back end: what it holds, and which code runs each operation. Operations run as they are queued.

#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use hotseat_backend_api::op::{Experts, State};
use hotseat_backend_api::{
    Backend, BufferId, DeviceInfo, Error, ExpertFeed, ExpertStore, IdTable, Matrix, MatrixId, Op, Plugin, PoolId,
    Result, StateId, Usage, View,
};

use crate::activations::Activations;
use crate::buffers::Buffers;
use crate::machine::{CallerSeat, Placer, Seating, start_pool};
use crate::ops::attention::{Choice, KvMemory};
use crate::ops::experts::{ExpertScratch, FedResults};
use crate::ops::indexer::{self, ChoiceScratch};
use crate::ops::{Executor, bandwidth, channel_decay, hadamard, handover, matmul, recurrent, rowwise, streams};
use crate::pool::{Grid, GridMut, Relay};
use crate::{CpuPlugin, KernelLevel};

/// The host's processor as a device. It reads weights where they are, and never copies them.
pub struct CpuBackend {
    device: DeviceInfo,
    executor: Executor,
    /// Absent with one thread.
    relay: Option<Relay>,
    caller_seat: CallerSeat,
    placer: Placer,
    pub(crate) warnings: Vec<String>,
    buffers: Buffers,
    matrices: Vec<Matrix>,
    states: IdTable<KvMemory>,
    pools: Vec<ExpertStore>,
    activations: Activations,
    experts: ExpertScratch,
    fed_results: FedResults,
    choice: ChoiceScratch,
    /// Tens of megabytes with many threads, so all layers and sequences share it.
    attention_partials: Vec<f32>,
}

impl CpuBackend {
    /// Starts `threads − 1` workers; the thread that calls the back end is the other.
    pub fn new(threads: usize, level: KernelLevel) -> Result<Self> {
        Self::seated(&Seating::anywhere(threads), level)
    }

    pub(crate) fn seated(seating: &Seating, level: KernelLevel) -> Result<Self> {
        let mut device = CpuPlugin.devices().remove(0);
        let kernels = level.kernels().ok_or_else(|| device.unsupported(format!("{level} kernels")))?;
        let mut warnings = Vec::new();
        let mut pool = start_pool(seating, &mut warnings)?;
        let plural = if pool.threads() == 1 { "" } else { "s" };
        let nodes = match seating.nodes() {
            [] => String::new(),
            [node] => format!(" on NUMA node {node}"),
            nodes => format!(" on {} NUMA nodes", nodes.len()),
        };
        device.name = format!("{}, {} thread{plural}{nodes}, {level}", device.name, pool.threads());
        Ok(Self {
            device,
            relay: pool.take_relay(),
            caller_seat: CallerSeat::new(seating),
            placer: Placer::new(seating.nodes()),
            warnings,
            executor: Executor { pool, kernels },
            buffers: Buffers::new(),
            matrices: Vec::new(),
            states: IdTable::new("state"),
            pools: Vec::new(),
            activations: Activations::default(),
            experts: ExpertScratch::default(),
            fed_results: FedResults::default(),
            choice: ChoiceScratch::default(),
            attention_partials: Vec::new(),
        })
    }

    /// Runs an operation, with this thread as the leader.
    fn run(&mut self, op: &Op) -> Result<()> {
        let Self { executor, buffers, .. } = self;
        let output = op.check(|id| buffers.floats(id))?;
        match op {
            Op::NormAdd(op) => handover::norm_add(executor, buffers, op),
            Op::GateStreams(op) => streams::gate(executor, buffers, op),
            Op::WeighStreams(op) => streams::weigh(executor, buffers, op),
            Op::WriteStreams(op) => streams::write(executor, buffers, op),
            Op::GateByMatch(op) => streams::gate_by_match(executor, buffers, op),
            Op::ChannelDeltaRule(op) => channel_decay::delta_rule(executor, buffers, op),
            Op::PoolKeys(op) => indexer::pool_keys(executor, buffers, &self.device, op),
            Op::ChoosePools(op) => self.choice.choose(executor, buffers, op),
            _ => self.run_into(op, output),
        }
    }

    /// Runs a checked operation whose code is handed its `output`, and does not borrow it for itself.
    fn run_into(&mut self, op: &Op, output: View) -> Result<()> {
        let Self { executor, buffers, .. } = self;
        let (kernels, mut written) = (executor.kernels, buffers.write(output));
        let output = GridMut::of(&mut written, output);
        match op {
            Op::Add(op) => {
                let input = &*buffers.read(op.input);
                executor.for_each_row(output, |row, out| {
                    kernels.add_scaled(out, 1.0, &input[op.input.offset + row * op.input_stride()..])
                })
            }
            Op::RmsNorm(op) => {
                let (input, weight) =
                    ((op.input != op.output).then(|| buffers.read(op.input)), buffers.read(op.weight));
                let (input, weight) = (input.as_deref(), &weight[op.weight.row(0)]);
                executor.for_each_row(output, |row, out| {
                    if let Some(input) = input {
                        out.copy_from_slice(&input[op.input.row(row)]);
                    }
                    rowwise::rms_norm(out, weight, op.span, op.epsilon);
                })
            }
            Op::Gate(op) => {
                let (gates, ups) = (&*buffers.read(op.gate), &*buffers.read(op.up));
                executor.for_each_row(output, |row, out| {
                    match &gates[op.gate.row(row)] {
                        &[gate] => out.fill(gate),
                        gates => out.copy_from_slice(gates),
                    }
                    kernels.gate(op.activation.into(), out, &ups[op.up.row(row)]);
                })
            }
            Op::Hadamard(op) => hadamard::transform(executor, buffers, op, output),
            Op::SoftCap(op) => rowwise::soft_cap(executor, op, output),
            Op::Gather(op) => {
                rowwise::gather(executor, op, &buffers.read(op.input), &buffers.read_row(op.rows), output)
            }
            Op::Route(op) => {
                let (logits, bias) = (&*buffers.read(op.logits), op.sigmoid.map(|how| buffers.read_row(how.bias)));
                let bias = bias.as_deref().unwrap_or_default();
                executor.for_each_row(output, |row, out| rowwise::route(op, &logits[op.logits.row(row)], bias, out))
            }
            Op::Convolve(op) => {
                let (input, state) = (buffers.read(op.input), &mut buffers.write(op.state)[op.state.row(0)]);
                recurrent::convolve(
                    executor,
                    op,
                    Grid::of(&input, op.input),
                    &buffers.read_row(op.weight),
                    state,
                    output,
                )
            }
            Op::DeltaRule(op) => {
                let (qkv, gates, state) =
                    (buffers.read(op.qkv), buffers.read(op.gates), &mut buffers.write(op.state)[op.state.row(0)]);
                let inputs = [Grid::of(&qkv, op.qkv), Grid::of(&gates, op.gates)];
                recurrent::delta_rule(executor, op, inputs, &buffers.read_row(op.decay), state, output)
            }
            Op::Matmul(op) => {
                op.check_weights(|id| {
                    self.matrices.get(id.0).map(|matrix| (matrix.rows(), matrix.heads() * matrix.cols()))
                })?;
                let input = buffers.read(op.input);
                matmul::matmul(executor, &mut self.activations, op, &self.matrices, Grid::of(&input, op.input), output)
            }
            Op::Attention(op) => {
                let state = self.states.get_mut(op.state.0)?;
                state.shape.check_use(op)?;
                state.attend(executor, buffers, op, None, &mut self.attention_partials, output)
            }
            Op::SparseAttention(op) => {
                let state = self.states.get_mut(op.attention.state.0)?;
                state.shape.check_sparse_use(op)?;
                let chosen = buffers.rows(op.chosen);
                let choice = Choice { op, pools: chosen.grid() };
                state.attend(executor, buffers, &op.attention, Some(choice), &mut self.attention_partials, output)
            }
            Op::Experts(op) => {
                let store = self.pools.get(op.pool.0).filter(|store| store.shape() == op.shape);
                let store = store.ok_or_else(|| Error::Invalid(format!("no {:?} of {:?}", op.pool, op.shape)))?;
                let (input, routing) = (buffers.read(op.input), buffers.read(op.routing));
                self.experts.run(
                    executor,
                    op,
                    store,
                    [Grid::of(&input, op.input), Grid::of(&routing, op.routing)],
                    output,
                )
            }
            _ => Err(self.device.unsupported(format!("{op:?}"))),
        }
    }
}

impl Backend for CpuBackend {
    fn device(&self) -> &DeviceInfo {
        &self.device
    }

    /// There is no other device to wait for or to allocate on.
    fn usage(&self) -> Usage {
        Usage::default()
    }

    fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    fn supports(&mut self, op: &Op) -> bool {
        use Op::*;
        matches!(
            op,
            Add(_)
                | RmsNorm(_)
                | Matmul(_)
                | Attention(_)
                | Convolve(_)
                | DeltaRule(_)
                | Gate(_)
                | Route(_)
                | Experts(_)
                | Gather(_)
                | NormAdd(_)
                | SoftCap(_)
                | Hadamard(_)
                | GateStreams(_)
                | WeighStreams(_)
                | WriteStreams(_)
                | GateByMatch(_)
                | ChannelDeltaRule(_)
                | PoolKeys(_)
                | ChoosePools(_)
                | SparseAttention(_)
        )
    }

    fn create_buffer(&mut self, floats: usize) -> Result<BufferId> {
        self.buffers.create(floats)
    }

    fn create_state(&mut self, state: &State) -> Result<StateId> {
        let State::KvCache(shape) = state else { return Err(self.device.unsupported(format!("{state:?}"))) };
        shape.check()?;
        Ok(StateId(self.states.insert(KvMemory::new(*shape)?)))
    }

    fn free_buffer(&mut self, buffer: BufferId) -> Result<()> {
        self.buffers.free(buffer)
    }

    fn free_state(&mut self, state: StateId) -> Result<()> {
        self.states.remove(state.0).map(drop)
    }

    fn read_state(&mut self, state: StateId, tokens: usize) -> Result<Vec<u8>> {
        self.states.get(state.0)?.save(tokens)
    }

    fn write_state(&mut self, state: StateId, tokens: usize, bytes: &[u8]) -> Result<()> {
        self.states.get_mut(state.0)?.restore(tokens, bytes)
    }

    fn load_matrix(&mut self, matrix: &Matrix) -> Result<MatrixId> {
        self.placer.place_dense(&mut self.executor.pool, matrix, &mut self.warnings)?;
        self.matrices.push(matrix.clone());
        Ok(MatrixId(self.matrices.len() - 1))
    }

    fn load_experts(&mut self, store: &ExpertStore) -> Result<PoolId> {
        let matrices: Vec<&Matrix> = (0..store.experts()).flat_map(|expert| store.matrices(expert)).collect();
        self.placer.place_experts(&mut self.executor.pool, &matrices, &mut self.warnings)?;
        self.pools.push(store.clone());
        Ok(PoolId(self.pools.len() - 1))
    }

    fn measure_read_bandwidth(&mut self) -> Result<Option<f64>> {
        bandwidth::measure(&mut self.executor, &self.pools)
    }

    fn write(&mut self, view: View, data: &[f32]) -> Result<()> {
        view.check_transfer(self.buffers.floats(view.buffer), data.len())?;
        let mut buffer = self.buffers.write(view);
        data.chunks_exact(view.width).enumerate().for_each(|(row, data)| buffer[view.row(row)].copy_from_slice(data));
        Ok(())
    }

    fn enqueue(&mut self, op: &Op) -> Result<()> {
        self.caller_seat.take(&mut self.warnings);
        self.run(op)
    }

    fn enqueue_beside(&mut self, op: &Op, meanwhile: &mut dyn FnMut()) -> Result<()> {
        let Some(mut relay) = self.relay.take() else {
            meanwhile();
            return self.enqueue(op);
        };
        self.caller_seat.take(&mut self.warnings);
        let outcome = catch_unwind(AssertUnwindSafe(|| relay.run(|| self.run(op), meanwhile)));
        self.relay = Some(relay);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn enqueue_fed(&mut self, op: &Experts, feed: &mut dyn ExpertFeed) -> Result<()> {
        self.caller_seat.take(&mut self.warnings);
        let Self { executor, buffers, .. } = self;
        let output = Op::Experts(*op).check(|id| buffers.floats(id))?;
        let mut written = buffers.write(output);
        let input = buffers.read(op.input);
        let routing = buffers.read(op.routing);
        let inputs = [Grid::of(&input, op.input), Grid::of(&routing, op.routing)];
        self.fed_results.run(&mut self.experts, executor, op, feed, inputs, GridMut::of(&mut written, output))
    }

    fn submit(&mut self) -> Result<()> {
        Ok(())
    }

    fn read(&mut self, views: &[View], out: &mut Vec<f32>) -> Result<()> {
        out.clear();
        for &view in views {
            view.check_transfer(self.buffers.floats(view.buffer), view.floats())?;
            let buffer = self.buffers.read(view);
            (0..view.rows).for_each(|row| out.extend_from_slice(&buffer[view.row(row)]));
        }
        Ok(())
    }
}
