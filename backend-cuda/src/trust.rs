//! Before a kernel of our own is used, it must agree with its twin on the device at hand.

mod sparse;
mod streams;

use hotseat_backend_api::op::RopePairs::{Adjacent, Halves};
use hotseat_backend_api::op::{self, Activation, DeltaHeads, KvCache, State};
use hotseat_backend_api::{Backend, DType, ExpertShape, ExpertStore, Matrix, Op, PoolId, Result, View};

use crate::kernels::{self, Blocking};

/// Enough for the batched kernels, beside a single token for the others.
const BATCH: usize = 40;
/// Tokens, and whether they are the first. Each step shows whether the one before left the right state.
const RECURRENT_STEPS: [(usize, bool); 3] = [(BATCH / 2, true), (1, false), (2, false)];
/// With a limit that the random activations often pass.
const CLAMPED: Activation = Activation::Clamped { slope: 1.7, limit: 0.4 };

/// Kernels that are checked together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Rowwise,
    /// Two light operations in one.
    Fused,
    /// Gathering and scattering.
    PickedRows,
    /// For any context, window and ring.
    Attention(KvCache),
    SparseAttention(KvCache),
    PoolKeys,
    ChoosePools {
        heads: usize,
        dim: usize,
    },
    NormAdd,
    SoftCap,
    Hadamard,
    /// All operations on so many residual streams.
    Streams(usize),
    Convolve,
    DeltaRule(DeltaHeads),
    ChannelDeltaRule(DeltaHeads),
    Dense(DType),
    Experts {
        dtypes: [DType; 3],
        biased: bool,
        scaled: bool,
    },
}

impl Family {
    pub(crate) fn attention(shape: KvCache) -> Self {
        Self::Attention(kernels::heads_only(shape))
    }

    pub(crate) fn sparse_attention(shape: KvCache) -> Self {
        Self::SparseAttention(kernels::heads_only(shape))
    }

    pub(crate) fn experts(shape: ExpertShape) -> Self {
        Self::Experts { dtypes: shape.dtypes, biased: shape.biased, scaled: shape.scaled }
    }

    /// Whether it has a second set of kernels, for the tensor cores.
    pub(crate) fn suits_tensor_cores(self) -> bool {
        match self {
            Self::Attention(shape) | Self::SparseAttention(shape) => Blocking::on_tensor_cores(&shape).is_some(),
            Self::Dense(dtype) => !dtype.is_float(),
            Self::Experts { dtypes, .. } => dtypes.iter().all(|dtype| !dtype.is_float()),
            _ => false,
        }
    }

    /// Runs a few operations both ways. The error says how they differ.
    pub(crate) fn check(self, kernels: &mut dyn Backend, twins: &mut dyn Backend) -> Result<(), String> {
        let [got, want] =
            [self.exercise(kernels), self.exercise(twins)].map(|results| results.map_err(|error| error.to_string()));
        for (got, want) in got?.iter().zip(&want?) {
            let squares: f32 = got.iter().zip(want).map(|(got, want)| (got - want).powi(2)).sum();
            let error = (squares / want.iter().map(|want| want * want).sum::<f32>()).sqrt();
            if error.is_nan() || error > self.tolerance() {
                return Err(format!("they are off by {error:.1e}"));
            }
        }
        Ok(())
    }

    /// Against quantised weights a kernel rounds its activations to 8 bits, and a twin does not.
    fn tolerance(self) -> f32 {
        match self {
            Self::Dense(dtype) if !dtype.is_float() => 1e-2,
            Self::Experts { dtypes, .. } if !dtypes.iter().all(|dtype| dtype.is_float()) => 3e-2,
            // A choice is right or wrong.
            Self::ChoosePools { .. } => 0.0,
            _ => 1e-3,
        }
    }

    fn exercise(self, backend: &mut dyn Backend) -> Result<Vec<Vec<f32>>> {
        let mut rig = Rig { backend, seed: 0, results: Vec::new() };
        match self {
            Self::Rowwise => rig.rowwise(),
            Self::Fused => rig.fused(),
            Self::PickedRows => rig.picked_rows(),
            Self::Attention(shape) => rig.attention(shape),
            Self::SparseAttention(shape) => rig.sparse_attention(shape),
            Self::PoolKeys => rig.pool_keys(),
            Self::ChoosePools { heads, dim } => rig.choose_pools(heads, dim),
            Self::NormAdd => rig.norm_add(),
            Self::Hadamard => rig.hadamard(),
            Self::SoftCap => rig.soft_cap(),
            Self::Streams(count) => rig.streams(count),
            Self::ChannelDeltaRule(heads) => rig.channel_delta_rule(heads),
            Self::Convolve => rig.convolve(),
            Self::DeltaRule(heads) => rig.delta_rule(heads),
            Self::Dense(dtype) => rig.dense(dtype),
            Self::Experts { dtypes, biased, scaled } => rig.experts(dtypes, biased, scaled),
        }?;
        Ok(rig.results)
    }
}

/// Who knows which experts the tokens have chosen. Each has kernels of its own.
#[derive(Clone, Copy, PartialEq)]
enum Routing {
    OnDevice,
    AlsoOnHost,
}

struct Rig<'a> {
    backend: &'a mut dyn Backend,
    seed: u64,
    results: Vec<Vec<f32>>,
}

impl Rig<'_> {
    fn matrix(&mut self, dtype: DType, rows: usize, cols: usize) -> Result<Matrix> {
        self.seed += 1;
        Matrix::random(dtype, rows, cols, self.seed)
    }

    fn put(&mut self, rows: usize, values: &[f32]) -> Result<View> {
        let view = View::new(self.backend.create_buffer(values.len())?, rows, values.len() / rows);
        self.backend.write(view, values).map(|()| view)
    }

    /// With a deviation of about a third.
    fn values(&mut self, count: usize) -> Result<Vec<f32>> {
        let mut values = self.matrix(DType::F32, count.div_ceil(8), 8)?.to_f32();
        values.truncate(count);
        Ok(values)
    }

    fn random(&mut self, rows: usize, width: usize) -> Result<View> {
        let values = self.values(rows * width)?;
        self.put(rows, &values)
    }

    /// From −2 to 2.
    fn whole_numbers(&mut self, rows: usize, width: usize) -> Result<View> {
        let values = Vec::from_iter(self.values(rows * width)?.iter().map(|value| (4.0 * value).round()));
        self.put(rows, &values)
    }

    /// For half of what a head can rotate, which may be nothing.
    fn rotation(&mut self, shape: &KvCache, qkv: View) -> Result<View> {
        match shape.query_columns(0)[0].len() / 2 {
            0 => Ok(qkv.slice_columns(0..0)),
            rotated => self.random(qkv.rows, rotated),
        }
    }

    fn run(&mut self, op: Op, output: View) -> Result<()> {
        self.backend.enqueue(&op)?;
        self.keep(output)
    }

    /// Adds what a view holds to the results that are compared.
    fn keep(&mut self, output: View) -> Result<()> {
        let mut result = Vec::new();
        self.backend.read(&[output], &mut result).map(|()| self.results.push(result))
    }

    fn rowwise(&mut self) -> Result<()> {
        let (input, weight, output) = (self.random(3, 600)?, self.random(1, 300)?, self.random(3, 300)?);
        let (half, routing) = (input.slice_columns(300..600), self.random(3, 8)?);
        self.run(Op::Add(op::Add::new(half, output)), output)?;
        self.run(Op::Add(op::Add::new(weight, output)), output)?;
        for span in [150, 300] {
            self.run(Op::RmsNorm(op::RmsNorm::new(half, weight, output, span, 1e-5)), output)?;
        }
        for (activation, gates) in [(Activation::Silu, 0..300), (CLAMPED, 0..300), (Activation::Sigmoid, 0..1)] {
            self.run(Op::Gate(op::Gate::new(input.slice_columns(gates), half, activation, output)), output)?;
        }
        // GELU's cubic term shows only in large gates.
        let large = self.whole_numbers(3, 300)?;
        self.run(Op::Gate(op::Gate::new(large, half, Activation::Gelu, output)), output)?;
        let router = self.matrix(DType::F32, 8, 600)?;
        let router = [self.backend.load_matrix(&router)?];
        self.run(Op::Matmul(op::Matmul::new(input, &router, routing)), routing)?;
        // Ids and weights apart, since the ids would drown the weights' errors.
        for (normalise, columns) in [(true, 0..4), (true, 4..8), (false, 4..8)] {
            let (op, result) = (op::Route::new(half, routing, normalise), routing.slice_columns(columns));
            self.run(Op::Route(op), result)?;
            self.run(Op::Route(op.by_sigmoid(weight, 10, 2)), result)?;
        }
        Ok(())
    }

    fn fused(&mut self) -> Result<()> {
        let inputs = self.random(3, 600)?;
        let input = inputs.slice_columns(0..300);
        let gate = inputs.slice_columns(300..600);
        let weight = self.random(1, 300)?;
        let sum = self.random(3, 300)?;
        let output = self.random(3, 300)?;

        self.run(Op::AddNorm(op::AddNorm::new(input, sum, weight, 1e-5, output)), output)?;
        self.keep(sum)?;
        // One span that a warp takes, and one that takes a block.
        for span in [150, 300] {
            let norm = op::RmsNorm::new(input, weight, output, span, 1e-5);
            self.run(Op::GatedNorm(op::GatedNorm::new(norm, gate, Activation::Silu, output)), output)?;
        }
        let overall = sum.slice_columns(7..8);
        self.run(Op::ScaledGate(op::ScaledGate::new(gate, input, CLAMPED, overall, output)), output)
    }

    fn picked_rows(&mut self) -> Result<()> {
        let all = self.random(6, 300)?.slice_columns(100..300);
        let picked = self.random(5, 200)?;
        // The last three name no row.
        let numbers = self.put(1, &[4.0, 0.0, 6.0, -1.0, f32::NAN])?;
        self.run(Op::ScatterAdd(op::ScatterAdd::new(picked, numbers, all)), all)?;
        self.run(Op::Gather(op::Gather::new(all, numbers, picked)), picked)
    }

    fn attention(&mut self, mut shape: KvCache) -> Result<()> {
        // The first step's positions are not split among blocks. The later steps span more than one tile, and are.
        let earlier = Blocking::plain(&shape, 1).tile + 16;
        let sinks = self.random(1, shape.heads)?;
        let qkv = self.random(earlier + 1, shape.qkv_width())?;
        let views = [qkv, self.rotation(&shape, qkv)?, self.random(earlier + 1, shape.heads * shape.value_dim())?];
        for (window, sinks) in [(None, None), (Some(20), Some(sinks))] {
            shape.window = window;
            shape.ring = window.map(|window| KvCache::ring_for(window, earlier));
            // The tokens start shortly before a ring's end. A new cache holds zeros for those before them.
            let start = shape.ring.map_or(0, |ring| ring - 10);
            shape.context = start + earlier + 1;
            let state = self.backend.create_state(&State::KvCache(shape))?;
            for (tokens, pairs) in [(0..2, Halves), (2..earlier, Halves), (earlier..earlier + 1, Adjacent)] {
                let [qkv, rotation, output] = views.map(|view| view.slice_rows(tokens.clone()));
                let mut op = op::Attention::new(qkv, rotation, pairs, state, start + tokens.start, 1.0, output);
                op.sinks = sinks;
                self.run(Op::Attention(op), output)?;
            }
        }
        Ok(())
    }

    fn convolve(&mut self) -> Result<()> {
        let (weight, state) = (self.random(1, 4 * 200)?, self.random(1, 3 * 200)?);
        RECURRENT_STEPS.into_iter().try_for_each(|(tokens, fresh)| {
            let (input, output) = (self.random(tokens, 200)?, self.random(tokens, 200)?);
            self.run(Op::Convolve(op::Convolve::new(input, weight, state, fresh, output)), output)
        })
    }

    fn delta_rule(&mut self, heads: DeltaHeads) -> Result<()> {
        let count = heads.value_heads;
        let decay = self.put(1, &Vec::from_iter((0..2 * count).map(|at| -0.1 * (1 + at % 3) as f32)))?;
        let state = self.random(1, heads.state_floats())?;
        RECURRENT_STEPS.into_iter().try_for_each(|(tokens, fresh)| {
            let inputs = [self.random(tokens, heads.qkv_width())?, self.random(tokens, 2 * count)?, decay];
            let output = self.random(tokens, count * heads.value_dim)?;
            self.run(Op::DeltaRule(op::DeltaRule::new(heads, inputs, state, fresh, output)), output)
        })
    }

    fn channel_delta_rule(&mut self, heads: DeltaHeads) -> Result<()> {
        let count = heads.value_heads;
        let channels = count * heads.key_dim;
        let rates = (0..count).map(|head| (1 + head % 3) as f32);
        let biases = self.values(channels)?.into_iter().map(|bias| bias - 1.0);
        let decay = self.put(1, &Vec::from_iter(rates.chain(biases)))?;
        let state = self.random(1, heads.state_floats())?;
        for (tokens, fresh) in RECURRENT_STEPS {
            let inputs = [self.random(tokens, heads.qkv_width())?, self.random(tokens, count)?, decay];
            let output = self.random(tokens, count * heads.value_dim)?;
            let rule = op::DeltaRule::new(heads, inputs, state, fresh, output);
            let op = op::ChannelDeltaRule::new(rule, self.random(tokens, channels)?, -5.0);
            self.run(Op::ChannelDeltaRule(op), output)?;
        }
        Ok(())
    }

    /// In heads, so that `F32` is tiled too.
    fn dense(&mut self, dtype: DType) -> Result<()> {
        let matrix = self.matrix(dtype, 2 * 72, 512)?.in_heads(2)?;
        let weights = [self.backend.load_matrix(&matrix)?];
        [1, BATCH].into_iter().try_for_each(|tokens| {
            let (input, output) = (self.random(tokens, 2 * 512)?, self.random(tokens, 2 * 72)?);
            self.run(Op::Matmul(op::Matmul::new(input, &weights, output)), output)
        })
    }

    fn experts(&mut self, [gate, up, down]: [DType; 3], biased: bool, scaled: bool) -> Result<()> {
        const SIZE: usize = 256;
        let expert =
            |_| Ok([self.matrix(gate, SIZE, SIZE)?, self.matrix(up, SIZE, SIZE)?, self.matrix(down, SIZE, SIZE)?]);
        let mut store = ExpertStore::new((0..2).map(expert).collect::<Result<_>>()?)?;
        if biased {
            store = store.with_activation(CLAMPED).with_biases(self.matrix(DType::F32, 2 * 3, SIZE)?.to_f32())?;
        }
        if scaled {
            store = store.with_scales(vec![[0.5, 1.5, -2.0], [1.25, -0.75, 3.0]])?;
        }
        let pool = self.backend.load_experts(&store)?;
        for tokens in [1, BATCH] {
            self.visit_experts(pool, store.shape(), tokens, Routing::OnDevice)?;
        }
        for tokens in [1, BATCH / 4] {
            self.visit_experts(pool, store.shape(), tokens, Routing::AlsoOnHost)?;
        }
        Ok(())
    }

    fn visit_experts(&mut self, pool: PoolId, shape: ExpertShape, tokens: usize, known: Routing) -> Result<()> {
        const SLOTS: [Option<u32>; 5] = [Some(1), None, Some(0), None, None];
        const WEIGHTS: [f32; 3] = [0.5, 0.3, 0.2];
        let mut ids = Vec::new();
        let mut routing = Vec::new();
        for token in 0..tokens {
            // Every fourth token visits no expert that has a slot.
            let own_ids: [u16; 3] = if token % 4 == 1 { [1, 3, 4] } else { [2, 1, 0] };
            ids.extend(own_ids);
            routing.extend(own_ids.map(f32::from));
            routing.extend(WEIGHTS);
        }
        let routing = self.put(tokens, &routing)?;
        let input = self.random(tokens, shape.hidden)?;
        let output = self.put(tokens, &vec![0.0; tokens * shape.hidden])?;
        let mut op = op::Experts::new(pool, shape, input, routing, output, 1.0).in_slots(&SLOTS);
        if known == Routing::AlsoOnHost {
            op = op.knowing(&ids);
        }
        self.run(Op::Experts(op), output)
    }
}
