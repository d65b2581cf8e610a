//! The sizes of real models. Kernels are emulated where that is quick, and otherwise only launched.

use std::sync::Arc;

use hotseat_backend_api::op::{
    Attention, ChannelDeltaRule, ChoosePools, Convolve, DeltaHeads, DeltaRule, Experts, KvCache, Matmul, NextNorm,
    PoolKeys, Pooling, RopePairs, Route, Sinkhorn, SoftCap, SparseAttention, State, StreamLogits, WriteStreams,
};
use hotseat_backend_api::{Backend, DType, ExpertShape, ExpertStore, Matrix, Op, Overlap, Plugin, StateId, View};

use super::emulated;
use crate::backend::{CandleBackend, Way};
use crate::driver::host::Host;
use crate::kernels::Cores;
use crate::{CandleCpuPlugin, CountingPlugin};

const UBATCH: usize = 4096;
const CONTEXT: usize = 1 << 20;
const POOL: usize = 4;
const BUDGET: usize = 512;

pub(super) fn twins() -> CandleBackend<Host> {
    CandleBackend::new(Arc::new(Host::default()), CandleCpuPlugin.devices().remove(0))
}

fn zeros(backend: &mut dyn Backend, rows: usize, width: usize) -> View {
    View::new(backend.create_buffer(rows * width).unwrap(), rows, width)
}

pub(super) fn put(backend: &mut dyn Backend, rows: usize, values: &[f32]) -> View {
    let view = zeros(backend, rows, values.len() / rows);
    backend.write(view, values).unwrap();
    view
}

pub(super) fn read(backend: &mut dyn Backend, view: View) -> Vec<f32> {
    let mut values = Vec::new();
    backend.read(&[view], &mut values).unwrap();
    values
}

/// The same for the same size.
fn random_values(count: usize) -> Vec<f32> {
    Matrix::random(DType::F32, count / 8, 8, count as u64).unwrap().to_f32()
}

fn random(backend: &mut dyn Backend, rows: usize, width: usize) -> View {
    put(backend, rows, &random_values(rows * width))
}

/// `work` queues operations, and returns their result.
fn assert_like_twins(kernels: &mut dyn Backend, tolerance: f32, work: impl Fn(&mut dyn Backend) -> View) {
    let both: [&mut dyn Backend; 2] = [kernels, &mut twins()];
    let [got, want] = both.map(|backend| {
        let result = work(backend);
        read(backend, result)
    });
    let squares: f32 = got.iter().zip(&want).map(|(got, want)| (got - want).powi(2)).sum();
    let error = (squares / want.iter().map(|want| want * want).sum::<f32>()).sqrt();
    assert!(error <= tolerance, "off by {error:e}");
}

#[test]
fn odd_real_sizes_give_what_the_twins_do() {
    let Some(mut kernels) = emulated(|source| source) else { return };
    kernels.way = Way::Kernels(Cores::Tensor);
    for [rows, cols] in [[4, 16_384], [24, 16_384], [24, 320], [24, 704], [24, 2112], [24, 160]] {
        for tokens in [1, 5] {
            assert_like_twins(&mut kernels, 1e-2, |backend| {
                let weights = [backend.load_matrix(&Matrix::random(DType::Q8_0, rows, cols, 0).unwrap()).unwrap()];
                let op = Matmul::new(random(backend, tokens, cols), &weights, zeros(backend, tokens, rows));
                backend.enqueue(&Op::Matmul(op)).unwrap();
                op.output
            });
        }
    }
    assert_like_twins(&mut kernels, 1e-5, |backend| {
        let [input, weight, state, output] =
            [[2, 1], [1, 4], [1, 3], [2, 1]].map(|[rows, taps]| random(backend, rows, taps * 24_576));
        backend.enqueue(&Op::Convolve(Convolve::new(input, weight, state, false, output))).unwrap();
        output
    });

    let small_expert = |seed| [0, 1, 2].map(|part| Matrix::random(DType::Q8_0, 32, 32, 3 * seed + part).unwrap());
    for [experts, top_k] in [[512, 10], [288, 8]] {
        let store = ExpertStore::new((0..experts as u64).map(small_expert).collect()).unwrap();
        assert_like_twins(&mut kernels, 3e-2, |backend| {
            let mut route = Route::new(random(backend, 3, experts), zeros(backend, 3, 2 * top_k), true);
            if experts == 288 {
                route = route.by_sigmoid(random(backend, 1, experts), 1, 1);
            }
            let pool = backend.load_experts(&store).unwrap();
            let op =
                Experts::new(pool, store.shape(), random(backend, 3, 32), route.routing, zeros(backend, 3, 32), 1.0);
            backend.enqueue(&Op::Route(route)).unwrap();
            backend.enqueue(&Op::Experts(op)).unwrap();
            op.output
        });
    }

    // A token at the end of the longest context. Whole numbers make the scores exact, and many of them tie.
    let whole = |count| Vec::from_iter(random_values(count).iter().map(|value| (40.0 * value).round()));
    assert_like_twins(&mut kernels, 0.0, |backend| {
        let keys = put(backend, CONTEXT / POOL, &whole(CONTEXT / POOL * 8));
        let op = ChoosePools::new(put(backend, 1, &whole(8)), keys, POOL, CONTEXT - 1, zeros(backend, 1, BUDGET));
        backend.enqueue(&Op::ChoosePools(op)).unwrap();
        op.output
    });
}

/// GLM-5.3-Flash's indexer and attention.
struct SparseLayer {
    pooling: PoolKeys,
    queries: View,
    chosen: View,
    state: StateId,
    qkv: View,
    output: View,
}

impl SparseLayer {
    fn new(backend: &mut dyn Backend, tokens: usize, context: usize) -> Self {
        let mut cache = KvCache::new(64, 1, 512, context);
        cache.latent = Some(512);
        cache.values_in_keys = true;
        cache.sparse = true;
        // Zeroed bytes, unlike zeroed halves, take no memory until they are used.
        cache.key_type = DType::Q8_0;
        cache.value_type = DType::Q8_0;
        let state = backend.create_state(&State::KvCache(cache)).unwrap();
        let mut new = |rows, width| zeros(backend, rows, width);
        let gated = Pooling::Gated { biases: new(1, POOL * 128) };
        let keys = new(context / POOL, 128);
        Self {
            pooling: PoolKeys::new(new(tokens, 256), gated, new(1, 256), 1e-5, 0, new(1, POOL * 256), keys),
            queries: new(tokens, 32 * 128),
            chosen: new(tokens, BUDGET),
            state,
            qkv: new(tokens, cache.qkv_width()),
            output: new(tokens, 64 * 512),
        }
    }

    fn enqueue(&self, backend: &mut dyn Backend, position: usize) {
        let mut pooling = self.pooling;
        pooling.position = position;
        let choosing = ChoosePools::new(self.queries, pooling.keys, POOL, position, self.chosen);
        let no_rope = self.qkv.slice_columns(0..0);
        let attention = Attention::new(self.qkv, no_rope, RopePairs::Halves, self.state, position, 1.0, self.output);
        backend.enqueue(&Op::PoolKeys(pooling)).unwrap();
        backend.enqueue(&Op::ChoosePools(choosing)).unwrap();
        backend.enqueue(&Op::SparseAttention(SparseAttention::new(attention, self.chosen, POOL))).unwrap();
    }
}

/// Four streams of 4,096, mixed and then normalised.
fn write_streams(backend: &mut dyn Backend, tokens: usize) -> Op<'static> {
    let mut new = |rows, width| zeros(backend, rows, width);
    let logits = StreamLogits::new(new(tokens, 20), new(1, 40));
    let mut op = WriteStreams::new(new(tokens, 4096), logits, Some(Sinkhorn::new(20, 1e-6)), new(tokens, 16_384));
    op.extra = Some(new(tokens, 4096));
    op.next = Some(NextNorm::new(new(1, 16_384), 16_384, 1e-5, new(tokens, 16_384)));
    Op::WriteStreams(op)
}

#[test]
fn a_sparse_layer_keeps_its_graph_and_its_memory_from_token_to_token() {
    const SHORTER_CONTEXT: usize = 1 << 14;
    let Some(mut backend) = emulated(|source| source) else { return };
    backend.way = Way::Kernels(Cores::Tensor);
    let layer = SparseLayer::new(&mut backend, 1, SHORTER_CONTEXT);
    let writing = write_streams(&mut backend, 1);
    let host = Arc::clone(backend.driver());
    let mut token = |position| {
        let launches = host.emulator.as_ref().unwrap().launches_of(|| {
            backend.begin_recording().unwrap();
            layer.enqueue(&mut backend, position);
            backend.enqueue(&writing).unwrap();
            backend.end_recording().unwrap();
            backend.queue_recording().unwrap();
        });
        let names = Vec::from_iter(launches.iter().map(|launch| launch.kernel.name()));
        let expected =
            "pool_keys score_pools select_pools store_kv attend_tensor_cores_sparse merge_splits write_streams";
        assert_eq!(names.join(" "), expected);
        backend.usage().allocations
    };
    let first = BUDGET * POOL;
    let allocations = token(first);
    for position in (first + 1..first + 9).chain([SHORTER_CONTEXT - 1]) {
        assert_eq!(token(position), allocations);
    }
    assert_eq!(host.streams().graphs_made, 1);
}

/// The counting driver refuses a grid that a GPU would, and any driver a size beyond 32 bits.
#[test]
fn a_whole_micro_batch_at_the_end_of_the_longest_context_can_be_launched() {
    let backend = &mut *CountingPlugin.open(&CountingPlugin.devices()[0], &Default::default()).unwrap();
    let launches = |backend: &mut dyn Backend, op: Op| {
        let before = backend.usage().launches;
        backend.enqueue(&op).unwrap();
        backend.usage().launches - before
    };
    SparseLayer::new(backend, UBATCH, CONTEXT).enqueue(backend, CONTEXT - UBATCH);
    // One pools. A turn of the indexer is 32 tokens, and one of attention 512.
    assert_eq!(backend.usage().launches, 1 + 2 * 128 + 2 * 8);
    let writing = write_streams(backend, UBATCH);
    assert_eq!(launches(backend, writing), 1);

    let heads = DeltaHeads::new(64, 64, 128, 128);
    let mut new = |rows, width| zeros(backend, rows, width);
    let convolving =
        Convolve::new(new(UBATCH, 24_576), new(1, 4 * 24_576), new(1, 3 * 24_576), true, new(UBATCH, 24_576));
    let inputs = [convolving.output, new(UBATCH, 64), new(1, 64 + 8192)];
    let rule = DeltaRule::new(heads, inputs, new(1, heads.state_floats()), true, new(UBATCH, 8192));
    let fading = ChannelDeltaRule::new(rule, new(UBATCH, 8192), -5.0);
    let logits = new(256, 262_144);
    let last = new(256, 32);
    let [input, routing, output] = [2560, 20, 2560].map(|width| new(UBATCH, width));
    assert_eq!(launches(backend, Op::Convolve(convolving)), 1);
    assert_eq!(launches(backend, Op::ChannelDeltaRule(fading)), 1);

    let vocabulary = [backend.load_matrix(&Matrix::random(DType::Q4_0, logits.width, 32, 0).unwrap()).unwrap()];
    assert_eq!(launches(backend, Op::Matmul(Matmul::new(last, &vocabulary, logits))), 2);
    assert_eq!(launches(backend, Op::SoftCap(SoftCap::new(logits, 30.0))), 1);

    let shape = ExpertShape::new(2560, 640, [DType::Q2_0; 3]);
    let (pool, _writer) = backend.create_slots(512, shape.bytes()).unwrap();
    // Sorting and rounding, and then four launches for each of ten passes.
    assert_eq!(launches(backend, Op::Experts(Experts::new(pool, shape, input, routing, output, 1.0))), 2 + 4 * 10);
}
