//! Before a kernel of our own is used, it must agree with its twin on the device at hand.

use hotseat_backend_api::op::{self, KvCache, RopePairs, State};
use hotseat_backend_api::{Backend, DType, ExpertStore, Matrix, Op, Result, View};

/// Enough for the batched kernels, beside a single token for the others.
const BATCH: usize = 40;

/// Kernels that are checked together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Family {
    Rowwise,
    /// With a context of 0.
    Attention(KvCache),
    Dense(DType),
    Experts([DType; 3]),
}

impl Family {
    pub(crate) fn attention(mut shape: KvCache) -> Self {
        shape.context = 0;
        Self::Attention(shape)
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
            Self::Experts(dtypes) if !dtypes.iter().all(|dtype| dtype.is_float()) => 3e-2,
            _ => 1e-3,
        }
    }

    fn exercise(self, backend: &mut dyn Backend) -> Result<Vec<Vec<f32>>> {
        let mut rig = Rig { backend, seed: 0, results: Vec::new() };
        match self {
            Self::Rowwise => rig.rowwise(),
            Self::Attention(shape) => rig.attention(shape),
            Self::Dense(dtype) => rig.dense(dtype),
            Self::Experts(dtypes) => rig.experts(dtypes),
        }?;
        Ok(rig.results)
    }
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

    fn random(&mut self, rows: usize, width: usize) -> Result<View> {
        let values = self.matrix(DType::F32, (rows * width).div_ceil(8), 8)?.to_f32();
        self.put(rows, &values[..rows * width])
    }

    fn run(&mut self, op: Op, output: View) -> Result<()> {
        self.backend.enqueue(&op)?;
        let mut result = Vec::new();
        self.backend.read(&[output], &mut result).map(|()| self.results.push(result))
    }

    fn rowwise(&mut self) -> Result<()> {
        let (input, weight, output) = (self.random(3, 600)?, self.random(1, 300)?, self.random(3, 300)?);
        let (half, routing) = (input.slice_columns(300..600), self.random(3, 8)?);
        self.run(Op::Add(op::Add::new(half, output)), output)?;
        self.run(Op::RmsNorm(op::RmsNorm::new(half, weight, output, 150, 1e-5)), output)?;
        self.run(Op::Gate(op::Gate::new(input, output)), output)?;
        self.run(Op::Route(op::Route::new(half, routing, true)), routing.slice_columns(0..4))?;
        self.run(Op::Route(op::Route::new(half, routing, false)), routing.slice_columns(4..8))
    }

    fn attention(&mut self, mut shape: KvCache) -> Result<()> {
        shape.context = 2 * BATCH + 1;
        let state = self.backend.create_state(&State::KvCache(shape))?;
        for (position, tokens, pairs) in [(0, 2 * BATCH, RopePairs::Halves), (2 * BATCH, 1, RopePairs::Adjacent)] {
            let (qkv, rotation) = (self.random(tokens, shape.qkv_width())?, self.random(tokens, shape.head_dim / 2)?);
            let output = self.random(tokens, shape.heads * shape.head_dim)?;
            self.run(Op::Attention(op::Attention::new(qkv, rotation, pairs, state, position, 1.0, output)), output)?;
        }
        Ok(())
    }

    fn dense(&mut self, dtype: DType) -> Result<()> {
        let matrix = self.matrix(dtype, 72, 512)?;
        let weights = [self.backend.load_matrix(&matrix)?];
        [1, BATCH].into_iter().try_for_each(|tokens| {
            let (input, output) = (self.random(tokens, 512)?, self.random(tokens, 72)?);
            self.run(Op::Matmul(op::Matmul::new(input, &weights, output)), output)
        })
    }

    fn experts(&mut self, [gate, up, down]: [DType; 3]) -> Result<()> {
        const SIZE: usize = 256;
        let expert =
            |_| Ok([self.matrix(gate, SIZE, SIZE)?, self.matrix(up, SIZE, SIZE)?, self.matrix(down, SIZE, SIZE)?]);
        let store = ExpertStore::new((0..2).map(expert).collect::<Result<_>>()?)?;
        let pool = self.backend.load_experts(&store)?;
        [1, BATCH].into_iter().try_for_each(|tokens| {
            let (input, output) = (self.random(tokens, SIZE)?, self.put(tokens, &vec![0.0; tokens * SIZE])?);
            let routing = self.put(tokens, &[2.0, 1.0, 0.0, 0.5, 0.3, 0.2].repeat(tokens))?;
            let op = op::Experts::new(pool, store.shape(), input, routing, output, 1.0);
            self.run(Op::Experts(op.in_slots(&[Some(1), None, Some(0)])), output)
        })
    }
}
