//! Which kernel or twin runs each operation.

use candle_core::Tensor;
use hotseat_backend_api::op::{Matmul, Pooling};
use hotseat_backend_api::{Error, Op, Result};

use crate::backend::{CandleBackend, Way};
use crate::delta::Delta;
use crate::driver::Driver;
use crate::kernels::{self, Chosen, Cores, Output};
use crate::strict::Bound;
use crate::trust::Family;
use crate::twins;
use crate::weights::Form;

/// With no more tokens, a plain F32 matrix is read once for each. It is a router of a few MB, which stays in the L2
/// cache, and cuBLAS would allocate and keep the layer out of a graph.
const MOST_TOKENS_WITHOUT_CUBLAS: usize = 32;

impl<D: Driver> CandleBackend<D> {
    /// Without their kernels, routed experts would have to be widened, and the operations that only save time would
    /// save none, so they are declined. An operation with no state or matrix to create has its kernel compiled and
    /// checked when it is first asked about or queued.
    pub(crate) fn can_run(&mut self, op: &Op) -> bool {
        match op {
            Op::Experts(_)
            | Op::AddNorm(_)
            | Op::GatedNorm(_)
            | Op::ScaledGate(_)
            | Op::Gather(_)
            | Op::ScatterAdd(_) => self.way == Way::Twins || self.cores_for(op).is_some(),
            Op::Convolve(_) => {
                self.kernels_for(Family::Convolve);
                true
            }
            Op::DeltaRule(op) if op.heads.divide() => {
                self.kernels_for(Family::DeltaRule(op.heads));
                true
            }
            Op::PoolKeys(op) if !matches!(op.pooling, Pooling::Mean { .. } | Pooling::Gated { .. }) => false,
            Op::NormAdd(_)
            | Op::SoftCap(_)
            | Op::Hadamard(_)
            | Op::GateStreams(_)
            | Op::WeighStreams(_)
            | Op::WriteStreams(_)
            | Op::GateByMatch(_)
            | Op::ChannelDeltaRule(_)
            | Op::PoolKeys(_)
            | Op::ChoosePools(_) => {
                // The views choose the kernel, and a mere question need not have real ones.
                if op.check(|_| usize::MAX).is_ok() {
                    self.cores_for(op);
                }
                true
            }
            Op::SparseAttention(_) => true,
            op => matches!(
                op,
                Op::Add(_) | Op::RmsNorm(_) | Op::Matmul(_) | Op::Attention(_) | Op::Gate(_) | Op::Route(_)
            ),
        }
    }

    /// The cores on which an operation's kernels run, or `None` if its twin does.
    pub(crate) fn cores_for(&mut self, op: &Op) -> Option<Cores> {
        self.kernels_for(match op {
            Op::Attention(op) => Family::attention(self.states[op.state.0].shape),
            Op::Convolve(_) => Family::Convolve,
            Op::DeltaRule(op) => Family::DeltaRule(op.heads),
            Op::Experts(op) => Family::experts(op.shape),
            Op::AddNorm(_) | Op::GatedNorm(_) | Op::ScaledGate(_) => Family::Fused,
            Op::Gather(_) | Op::ScatterAdd(_) => Family::PickedRows,
            Op::NormAdd(_) => Family::NormAdd,
            Op::SoftCap(_) => Family::SoftCap,
            Op::Hadamard(_) => Family::Hadamard,
            Op::GateStreams(op) => Family::Streams(op.count()),
            Op::WeighStreams(op) => Family::Streams(op.count()),
            Op::WriteStreams(op) => Family::Streams(op.count()),
            Op::GateByMatch(op) => Family::Streams(op.count()),
            Op::ChannelDeltaRule(op) => Family::ChannelDeltaRule(op.heads),
            Op::PoolKeys(_) => Family::PoolKeys,
            Op::ChoosePools(op) => Family::ChoosePools { heads: op.heads(), dim: op.keys.width },
            Op::SparseAttention(op) => Family::sparse_attention(self.states[op.attention.state.0].shape),
            _ => Family::Rowwise,
        })
    }

    pub(crate) fn check(&self, op: &Op) -> Result<()> {
        let written = op.check(|id| self.floats(id))?;
        // An indexer's keys have a row for each pool of the context.
        let rows = if let Op::PoolKeys(op) = op { op.input.rows } else { written.rows };
        let fits = |holds: bool| {
            holds.then_some(()).ok_or_else(|| Error::Invalid(format!("{op:?} does not fit what the device holds")))
        };
        match op {
            _ if rows > kernels::MOST_ROWS => Err(self.device.unsupported(format!("{rows} tokens at once; lower -ub"))),
            Op::Matmul(op) => op.check_weights(|id| self.matrices.get(id.0).map(|matrix| (matrix.rows, matrix.cols))),
            Op::Attention(op) => self.states.get(op.state.0)?.shape.check_use(op),
            Op::SparseAttention(op) => self.states.get(op.attention.state.0)?.shape.check_sparse_use(op),
            Op::ChoosePools(op) if op.keys.rows > kernels::MOST_POOLS => {
                Err(self.device.unsupported(format!("an indexer with {} pools; lower -c", op.keys.rows)))
            }
            Op::Experts(op) => {
                fits(self.pools.get(op.pool.0).is_some_and(|pool| op.fits_pool(pool.slots, pool.slot_bytes)))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn run(&self, op: &Op, cores: Option<Cores>) -> candle_core::Result<()> {
        let (launcher, bind, by_kernels) = (&self.launcher, |view| self.bind(view), cores.is_some());
        match op {
            Op::Add(op) if by_kernels => {
                launcher.store(bind(op.input), Output { rows: bind(op.output), scale: 1.0, accumulate: true })
            }
            Op::Add(op) => bind(op.output).add_scaled(1.0, &bind(op.input).get()?),
            Op::RmsNorm(op) if by_kernels => launcher.rms_norm(op, [op.input, op.weight, op.output].map(bind)),
            Op::RmsNorm(op) => twins::rms_norm(op, [op.input, op.weight, op.output].map(bind)),
            Op::Gate(op) if by_kernels => launcher.gate(op.activation, [op.gate, op.up, op.output].map(bind)),
            Op::Gate(op) => twins::gate(op.activation, [op.gate, op.up, op.output].map(bind)),
            Op::AddNorm(op) => {
                let bound = [op.addend, op.sum, op.weight, op.output].map(bind);
                if by_kernels { launcher.add_norm(op, bound) } else { twins::add_norm(op, bound) }
            }
            Op::GatedNorm(op) => {
                let bound = [op.input, op.weight, op.gate, op.output].map(bind);
                if by_kernels { launcher.gated_norm(op, bound) } else { twins::gated_norm(op, bound) }
            }
            Op::ScaledGate(op) => {
                let bound = [op.gate, op.up, op.output].map(bind);
                if by_kernels {
                    launcher.scaled_gate(op.activation, bound, Some(bind(op.overall)))
                } else {
                    twins::scaled_gate(op.activation, bound, bind(op.overall))
                }
            }
            Op::Gather(op) => {
                let bound = [op.input, op.rows, op.output].map(bind);
                if by_kernels { launcher.gather(bound) } else { twins::picked::gather(bound) }
            }
            Op::ScatterAdd(op) => {
                let bound = [op.input, op.rows, op.output].map(bind);
                if by_kernels { launcher.scatter_add(bound) } else { twins::picked::scatter_add(bound) }
            }
            Op::Route(op) => {
                let (bound, bias) = ([op.logits, op.routing].map(bind), op.sigmoid.map(|how| bind(how.bias)));
                let by_kernels = by_kernels && op.logits.width <= kernels::MOST_EXPERTS;
                if by_kernels { launcher.route(op, bound, bias) } else { twins::routing::route(op, bound, bias) }
            }
            Op::Matmul(op) => self.matmul(op, by_kernels),
            Op::Attention(op) => match cores {
                Some(cores) => launcher.attend(op, &self.states[op.state.0], cores, None, &bind),
                None => self.states[op.state.0].attend(op, &bind),
            },
            Op::SparseAttention(op) => {
                let state = &self.states[op.attention.state.0];
                let chosen = Chosen { pools: bind(op.chosen), pool: op.pool };
                match cores {
                    Some(cores) => launcher.attend(&op.attention, state, cores, Some(chosen), &bind),
                    None => state.attend_sparsely(op, &bind),
                }
            }
            Op::PoolKeys(op) if by_kernels => launcher.pool_keys(op, &bind),
            Op::PoolKeys(op) => twins::indexer::pool_keys(op, &bind),
            Op::ChoosePools(op) if by_kernels => launcher.choose_pools(op, &bind),
            Op::ChoosePools(op) => twins::indexer::choose_pools(op, &bind),
            Op::Hadamard(op) if by_kernels => launcher.hadamard(op, &bind),
            Op::Hadamard(op) => twins::hadamard::transform(op, &bind),
            Op::SoftCap(op) if by_kernels => launcher.soft_cap(op, bind(op.values)),
            Op::SoftCap(op) => twins::soft_cap(op, bind(op.values)),
            Op::NormAdd(op) if by_kernels => launcher.norm_add(op, &bind),
            Op::NormAdd(op) => twins::streams::norm_add(op, &bind),
            Op::GateStreams(op) if by_kernels => launcher.gate_streams(op, &bind),
            Op::GateStreams(op) => twins::streams::gate(op, &bind),
            Op::WeighStreams(op) if by_kernels => launcher.weigh_streams(op, &bind),
            Op::WeighStreams(op) => twins::streams::weigh(op, &bind),
            Op::WriteStreams(op) if by_kernels => launcher.write_streams(op, &bind),
            Op::WriteStreams(op) => twins::streams::write(op, &bind),
            Op::GateByMatch(op) if by_kernels => launcher.gate_by_match(op, &bind),
            Op::GateByMatch(op) => twins::streams::gate_by_match(op, &bind),
            Op::Convolve(op) => {
                let bound = [op.input, op.weight, op.state, op.output].map(bind);
                if by_kernels { launcher.convolve(op, bound) } else { twins::recurrent::convolve(op, bound) }
            }
            Op::DeltaRule(op) => self.delta_rule(&op.into(), by_kernels),
            Op::ChannelDeltaRule(op) => self.delta_rule(&op.into(), by_kernels),
            Op::Experts(op) => {
                let (pool, bound) = (&self.pools[op.pool.0], [op.input, op.routing, op.output].map(bind));
                pool.reading(op.slots, || match cores {
                    Some(cores) => launcher.experts(op, pool, cores, bound),
                    None => twins::experts(op, &pool.bytes, pool.slot_bytes, bound),
                })
            }
            _ => candle_core::bail!("no way to run {op:?}"),
        }
    }

    fn delta_rule(&self, op: &Delta, by_kernels: bool) -> candle_core::Result<()> {
        let bind = |view| self.bind(view);
        if by_kernels { self.launcher.delta_rule(op, &bind) } else { twins::recurrent::delta_rule(op, &bind) }
    }

    /// `by_kernels` is about matrices of floats. A tiled one had its kernels checked when it was loaded.
    fn matmul(&self, op: &Matmul, by_kernels: bool) -> candle_core::Result<()> {
        let (input, mut first) = (self.bind(op.input), 0);
        for matrix in op.weights.iter().map(|id| &self.matrices[id.0]) {
            let rows = self.bind(op.output.slice_columns(first..first + matrix.rows));
            let output = Output { rows, scale: op.scale, accumulate: op.accumulate };
            first += matrix.rows;
            match &matrix.form {
                Form::Tiled(tiles) => self.launcher.dense(tiles, input, output),
                Form::Floats(weights) => self.float_matmul(weights, input, output, by_kernels),
            }?;
        }
        Ok(())
    }

    fn float_matmul(
        &self,
        weights: &Tensor,
        input: Bound,
        output: Output,
        by_kernels: bool,
    ) -> candle_core::Result<()> {
        let has_heads = weights.dim(0)? > 1;
        if by_kernels && input.view.rows <= MOST_TOKENS_WITHOUT_CUBLAS && !has_heads {
            return self.launcher.float_matvec(weights, input, output);
        }
        let product = twins::matmul(&input.get()?, weights)?;
        let Output { rows, scale, accumulate } = output;
        if by_kernels {
            self.launcher.store(kernels::as_rows(&product, rows.view.rows, rows.view.width), output)
        } else if accumulate {
            rows.add_scaled(scale, &product)
        } else {
            rows.set(&product.affine(scale.into(), 0.0)?)
        }
    }
}
