//! One layer's sparse attention on the CPU, part by part and as a whole, beside dense attention over the same cache.
//!
//! Attention itself should cost the same at both depths. Only the choice goes with the depth.

use criterion::{Criterion, SamplingMode, Throughput};
use hotseat_backend_api::op::{Attention, ChoosePools, KvCache, PoolKeys, Pooling, RopePairs, SparseAttention, State};
use hotseat_backend_api::{Backend, DType, Matrix, Op, StateId, View};
use hotseat_backend_cpu::{CpuBackend, KernelLevel, default_threads};

const DEPTHS: [usize; 2] = [4096, 65_536];
/// A decoded token, and a micro-batch that is small enough for dense attention to be timed at the greater depth.
const BATCHES: [usize; 2] = [1, 64];
const POOL: usize = 4;
/// In pools.
const BUDGET: usize = 512;
const INDEX_DIM: usize = 128;

/// The sizes of one model's sparse layers.
struct Shape {
    name: &'static str,
    cache: KvCache,
    /// The dimensions that rope turns, in attention and in the indexer.
    rotated: usize,
    index_heads: usize,
    /// Whether pools are gated and the indexer's heads weighted.
    is_gated: bool,
}

fn shapes(depth: usize) -> [Shape; 2] {
    let mut grouped = KvCache::new(24, 2, 256, depth);
    grouped.sparse = true;
    let mut latent = KvCache::new(64, 1, 512, depth);
    latent.sparse = true;
    latent.latent = Some(512);
    latent.values_in_keys = true;
    [
        Shape { name: "Flash-Next", cache: grouped, rotated: 64, index_heads: 4, is_gated: false },
        Shape { name: "GLM-5.3-Flash", cache: latent, rotated: 0, index_heads: 32, is_gated: true },
    ]
}

pub(crate) fn all(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("sparse");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for depth in DEPTHS {
        for shape in shapes(depth) {
            let mut layer = Layer::new(shape);
            for tokens in BATCHES {
                group.throughput(Throughput::Elements(tokens as u64));
                let step = layer.last_step(tokens);
                let together =
                    [Op::PoolKeys(step.keys), Op::ChoosePools(step.choice), Op::SparseAttention(step.sparse)];
                // Attention that is timed alone still needs a choice to follow.
                layer.run(&together);
                for (part, ops) in [
                    ("keys", &together[..1]),
                    ("choice", &together[1..2]),
                    ("attention", &together[2..]),
                    ("together", &together[..]),
                    ("dense", &[Op::Attention(step.sparse.attention)][..]),
                ] {
                    let case = format!("{}/depth {depth}/{tokens} tokens/{part}", layer.shape.name);
                    group.bench_function(case, |bencher| bencher.iter(|| layer.run(ops)));
                }
            }
        }
    }
}

/// The operations of one step.
struct Step {
    keys: PoolKeys,
    choice: ChoosePools,
    sparse: SparseAttention,
}

/// A layer whose cache and indexer are full of random numbers.
struct Layer {
    cpu: CpuBackend,
    shape: Shape,
    state: StateId,
    index_keys: View,
}

impl Layer {
    fn new(shape: Shape) -> Self {
        let mut cpu = CpuBackend::new(default_threads(), KernelLevel::from_environment().unwrap()).unwrap();
        let depth = shape.cache.context;
        let state = cpu.create_state(&State::KvCache(shape.cache)).unwrap();
        // A saved cache of halves is nothing but halves, so any will do. They repeat, which spares making them all.
        let some_positions = Matrix::random(DType::F16, DEPTHS[0], shape.cache.bytes() / depth / 2, 0).unwrap();
        cpu.write_state(state, depth, &some_positions.bytes().repeat(depth / DEPTHS[0])).unwrap();
        let index_keys = random(&mut cpu, depth / POOL, INDEX_DIM);
        Self { cpu, shape, state, index_keys }
    }

    /// The step that takes the last `tokens` of the context.
    fn last_step(&mut self, tokens: usize) -> Step {
        let Shape { cache, rotated, index_heads, is_gated, .. } = self.shape;
        let cpu = &mut self.cpu;
        let position = cache.context - tokens;
        let qkv = random(cpu, tokens, cache.qkv_width());
        let rotation = if rotated > 0 { random(cpu, tokens, rotated) } else { qkv.slice_columns(0..0) };

        let width = if is_gated { 2 * INDEX_DIM } else { INDEX_DIM };
        let pooling = if is_gated {
            Pooling::Gated { biases: random(cpu, 1, POOL * INDEX_DIM) }
        } else {
            Pooling::Mean { rotation }
        };
        let input = random(cpu, tokens, width);
        let norm = random(cpu, 1, width);
        let unfinished = random(cpu, 1, POOL * width);
        let keys = PoolKeys::new(input, pooling, norm, 1e-6, position, unfinished, self.index_keys);

        let queries = random(cpu, tokens, index_heads * INDEX_DIM);
        let chosen = random(cpu, tokens, BUDGET);
        let mut choice = ChoosePools::new(queries, self.index_keys, POOL, position, chosen);
        choice.rotation = (rotated > 0).then_some(rotation);
        choice.head_weights = is_gated.then(|| random(cpu, tokens, index_heads));

        let output = random(cpu, tokens, cache.heads * cache.value_dim());
        let attention = Attention::new(qkv, rotation, RopePairs::Halves, self.state, position, 0.0625, output);
        Step { keys, choice, sparse: SparseAttention::new(attention, chosen, POOL) }
    }

    fn run(&mut self, ops: &[Op]) {
        for op in ops {
            self.cpu.enqueue(op).unwrap();
        }
    }
}

fn random(cpu: &mut CpuBackend, rows: usize, width: usize) -> View {
    let values = Matrix::random(DType::F32, rows, width, rows as u64).unwrap().to_f32();
    let view = View::new(cpu.create_buffer(values.len()).unwrap(), rows, width);
    cpu.write(view, &values).unwrap();
    view
}
