//! Which code runs each operation.

use hotseat_backend_api::op::{ChannelDeltaRule, DeltaRule};
use hotseat_backend_api::{Error, Op, Result, View};

use super::attention::Call;
use super::experts::ExpertViews;
use super::gate::GateViews;
use super::recurrent::{LONGEST_DELTA_KEY, MOST_TAPS};
use super::rounded::Role;
use super::route::{MOST_CHOSEN, MOST_EXPERTS};
use super::{Buffers, MAX_GROUPS, SMALLER_BATCH};
use crate::backend::WgpuBackend;
use crate::kernels::{Fading, unpacker};

/// What the shaders cannot do of an operation, if anything.
pub(crate) fn declined(op: &Op) -> Option<String> {
    match op {
        Op::Add(_) | Op::RmsNorm(_) | Op::Matmul(_) | Op::Attention(_) | Op::Gate(_) => None,
        Op::AddNorm(_) | Op::GatedNorm(_) | Op::ScaledGate(_) | Op::Gather(_) | Op::ScatterAdd(_) => None,
        Op::NormAdd(_) | Op::SoftCap(_) | Op::Hadamard(_) | Op::GateByMatch(_) => None,
        Op::GateStreams(_) | Op::WeighStreams(_) | Op::WriteStreams(_) => None,
        Op::PoolKeys(_) | Op::ChoosePools(_) | Op::SparseAttention(_) => None,
        Op::Route(op) => (op.logits.width > MOST_EXPERTS || op.routing.width / 2 > MOST_CHOSEN)
            .then(|| format!("routing among more than {MOST_EXPERTS} experts, or to more than {MOST_CHOSEN}")),
        Op::Convolve(op) => (op.taps() > MOST_TAPS).then(|| format!("a convolution of more than {MOST_TAPS} taps")),
        Op::DeltaRule(DeltaRule { heads, .. }) | Op::ChannelDeltaRule(ChannelDeltaRule { heads, .. }) => {
            (heads.key_dim > LONGEST_DELTA_KEY)
                .then(|| format!("a delta net with keys longer than {LONGEST_DELTA_KEY}"))
        }
        Op::Experts(op) => {
            op.shape.dtypes.iter().find(|&&dtype| unpacker(dtype).is_none()).map(|dtype| format!("experts in {dtype}"))
        }
        op => Some(format!("{op:?}")),
    }
}

impl WgpuBackend {
    /// Checks an operation, and queues its kernels.
    pub(crate) fn run(&mut self, op: &Op) -> Result<()> {
        let result = op.check(|id| self.floats(id))?;
        // An indexer's keys have a row for each pool of the whole context.
        let tokens = if let Op::PoolKeys(op) = op { op.input.rows } else { result.rows };
        if tokens > MAX_GROUPS {
            return Err(self.gpu.info.unsupported(format!("more than {MAX_GROUPS} tokens at once; {SMALLER_BATCH}")));
        }
        if let Some(what) = declined(op) {
            return Err(self.gpu.info.unsupported(format!("{what}; use -dev cpu")));
        }
        let executor = &mut self.executor;
        let buffers = Buffers(&self.buffers);
        let bind = |view: View| buffers.bind(view);
        match op {
            Op::Add(op) => executor.add(op, buffers),
            Op::Gather(op) => executor.gather(op, buffers),
            Op::ScatterAdd(op) => executor.scatter_add(op, buffers),
            Op::RmsNorm(op) => executor.rms_norm(op, buffers),
            Op::AddNorm(op) => executor.add_norm(op, buffers),
            Op::GatedNorm(op) => executor.gated_norm(op, buffers),
            Op::NormAdd(op) => executor.norm_add(op, buffers),
            Op::Hadamard(op) => executor.hadamard(op, buffers),
            Op::SoftCap(op) => executor.soft_cap(op, buffers),
            Op::GateStreams(op) => executor.gate_streams(op, buffers),
            Op::WeighStreams(op) => executor.weigh_streams(op, buffers),
            Op::WriteStreams(op) => executor.write_streams(op, buffers),
            Op::GateByMatch(op) => executor.gate_by_match(op, buffers),
            Op::Gate(op) => {
                let views = GateViews { gate: bind(op.gate), up: bind(op.up), overall: None, output: bind(op.output) };
                executor.gate(op.activation, views, Some(Role::Inner))
            }
            Op::ScaledGate(op) => {
                let overall = Some(bind(op.overall));
                let views = GateViews { gate: bind(op.gate), up: bind(op.up), overall, output: bind(op.output) };
                executor.gate(op.activation, views, Some(Role::Inner))
            }
            Op::Route(op) => executor.route(op, buffers),
            Op::Convolve(op) => executor.convolve(op, buffers),
            Op::DeltaRule(op) => executor.delta_rule(op, buffers),
            Op::ChannelDeltaRule(op) => executor.fade_and_write(op, Fading::ByChannel, buffers),
            Op::PoolKeys(op) => executor.pool_keys(op, buffers),
            Op::ChoosePools(op) => executor.choose_pools(op, buffers, &mut self.shared_scratch),
            Op::Matmul(op) => {
                op.check_weights(|id| self.matrices.get(id.0).map(|matrix| (matrix.rows, matrix.heads * matrix.cols)))?;
                executor.matmul(op, &self.matrices, [op.input, op.output].map(bind))
            }
            Op::Attention(op) => {
                let state = self.states.get(op.state.0)?;
                state.shape.check_use(op)?;
                executor.attend(Call::Plain(op), buffers, state, &mut self.shared_scratch)
            }
            Op::SparseAttention(op) => {
                let state = self.states.get(op.attention.state.0)?;
                state.shape.check_sparse_use(op)?;
                executor.attend(Call::Sparse(op), buffers, state, &mut self.shared_scratch)
            }
            Op::Experts(op) => {
                let pool = self.pools.get(op.pool.0).ok_or_else(|| Error::Invalid(format!("no {:?}", op.pool)))?;
                let views = ExpertViews { input: bind(op.input), routing: bind(op.routing), output: bind(op.output) };
                self.experts.run(executor, op, pool, views)
            }
            _ => Err(self.gpu.info.unsupported(format!("{op:?}"))),
        }
    }
}
