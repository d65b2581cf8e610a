//! A layer's products on pools of many sizes: the barriers that they take, and that their results are the same.

use hotseat_backend_api::op::{
    Attention, ChoosePools, Experts, KvCache, Matmul, PoolKeys, Pooling, RmsNorm, RopePairs, Route, SparseAttention,
};
use hotseat_backend_api::{DType, Delivery};

use super::*;
use crate::pool::{Pool, Seats};

const HIDDEN: usize = 512;
const WIDTH: usize = 512;
const EXPERTS: usize = 32;
const TOP_K: usize = 8;
const HEAD_DIM: usize = 64;

struct Weights {
    qkv: Matrix,
    out: Matrix,
    router: Matrix,
    experts: ExpertStore,
}

fn kv_cache() -> KvCache {
    KvCache::new(HIDDEN / HEAD_DIM, 4, HEAD_DIM, 512)
}

impl Weights {
    fn new(dtype: DType) -> Self {
        let matrix = |rows, cols, seed| Matrix::random(dtype, rows, cols, seed).unwrap().to_tiled().unwrap();
        let expert =
            |seed| [matrix(WIDTH, HIDDEN, seed), matrix(WIDTH, HIDDEN, seed + 100), matrix(HIDDEN, WIDTH, seed)];
        Self {
            qkv: matrix(kv_cache().qkv_width(), HIDDEN, 201),
            out: matrix(HIDDEN, HIDDEN, 202),
            router: Matrix::random(DType::F32, EXPERTS, HIDDEN, 203).unwrap(),
            experts: ExpertStore::new((0..EXPERTS as u64).map(expert).collect()).unwrap(),
        }
    }
}

/// A back end whose threads are split into nodes, though they are not bound to any.
fn backend(threads_by_node: &[usize]) -> CpuBackend {
    let mut backend = CpuBackend::new(1, KernelLevel::from_environment().unwrap()).unwrap();
    backend.executor.pool = Pool::seated(Seats::new(threads_by_node.iter().copied()), |_| ()).unwrap();
    backend
}

fn filled(backend: &mut CpuBackend, rows: usize, width: usize) -> View {
    let view = View::new(backend.create_buffer(rows * width).unwrap(), rows, width);
    backend.write(view, &Vec::from_iter((0..rows * width).map(|at| (at as f32).sin()))).unwrap();
    view
}

/// Runs operations, and gives the barriers that they took.
fn run(backend: &mut CpuBackend, ops: &[Op]) -> usize {
    let before = backend.executor.pool.barriers();
    for op in ops {
        backend.enqueue(op).unwrap();
    }
    backend.executor.pool.barriers() - before
}

/// Adds a layer's routed experts to the `residual`, and gives the barriers.
fn feed_forward(backend: &mut CpuBackend, weights: &Weights, residual: View) -> usize {
    let router = [backend.load_matrix(&weights.router).unwrap()];
    let pool = backend.load_experts(&weights.experts).unwrap();
    let scales = filled(backend, 1, HIDDEN);
    let [normed, logits, routing] = [HIDDEN, EXPERTS, 2 * TOP_K].map(|width| filled(backend, residual.rows, width));
    let ops = [
        Op::RmsNorm(RmsNorm::new(residual, scales, normed, HIDDEN, 1e-6)),
        Op::Matmul(Matmul::new(normed, &router, logits)),
        Op::Route(Route::new(logits, routing, true)),
        Op::Experts(Experts::new(pool, weights.experts.shape(), normed, routing, residual, 1.0)),
    ];
    run(backend, &ops)
}

/// Adds a layer's attention to the `residual`, and gives the barriers of each operation.
fn attention(backend: &mut CpuBackend, weights: &Weights, residual: View) -> [usize; 4] {
    let [before, after] = [&weights.qkv, &weights.out].map(|matrix| [backend.load_matrix(matrix).unwrap()]);
    let state = backend.create_state(&State::KvCache(kv_cache())).unwrap();
    let scales = filled(backend, 1, HIDDEN);
    let widths = [HIDDEN, kv_cache().qkv_width(), HEAD_DIM, HIDDEN];
    let [normed, qkv, rotation, mixed] = widths.map(|width| filled(backend, residual.rows, width));
    let ops = [
        Op::RmsNorm(RmsNorm::new(residual, scales, normed, HIDDEN, 1e-6)),
        Op::Matmul(Matmul::new(normed, &before, qkv)),
        Op::Attention(Attention::new(qkv, rotation, RopePairs::Halves, state, 100, 0.125, mixed)),
        Op::Matmul(Matmul::new(mixed, &after, residual).accumulating()),
    ];
    ops.map(|op| run(backend, &[op]))
}

#[test]
fn a_layer_takes_as_few_barriers_for_eight_tokens_as_for_one() {
    let weights = Weights::new(DType::Q4_K);
    for threads in [2, 8, 64] {
        let mut backend = backend(&[threads]);
        for tokens in [1, 2, 4, 8] {
            let residual = filled(&mut backend, tokens, HIDDEN);
            let [norm, before, attention, after] = attention(&mut backend, &weights, residual);
            assert_eq!([norm, before, after], [0, 1, 1], "{tokens} tokens on {threads} threads");
            assert_eq!(attention, 1, "{tokens} tokens on {threads} threads");
            assert_eq!(feed_forward(&mut backend, &weights, residual), 3, "{tokens} tokens on {threads} threads");
        }
    }
}

#[test]
fn a_token_shares_only_its_scoring_and_its_sparse_attention_among_threads() {
    const POOL: usize = 4;
    const POSITION: usize = 4095;
    let mut shape = KvCache::new(8, 2, HEAD_DIM, POSITION + 1);
    shape.sparse = true;
    for threads in [2, 64] {
        let backend = &mut backend(&[threads]);
        let state = backend.create_state(&State::KvCache(shape)).unwrap();
        let keys = filled(backend, shape.context / POOL, HEAD_DIM);
        let [input, norm, rotation] = [HEAD_DIM; 3].map(|width| filled(backend, 1, width));
        let [unfinished, queries, chosen] = [POOL * HEAD_DIM, 2 * HEAD_DIM, 128].map(|width| filled(backend, 1, width));
        let [qkv, mixed] = [shape.qkv_width(), HIDDEN].map(|width| filled(backend, 1, width));
        let attention = Attention::new(qkv, rotation, RopePairs::Halves, state, POSITION, 0.125, mixed);
        let ops = [
            Op::PoolKeys(PoolKeys::new(input, Pooling::Mean { rotation }, norm, 1e-6, POSITION, unfinished, keys)),
            Op::ChoosePools(ChoosePools::new(queries, keys, POOL, POSITION, chosen)),
            Op::SparseAttention(SparseAttention::new(attention, chosen, POOL)),
        ];
        assert_eq!(ops.map(|op| run(backend, &[op])), [0, 1, 1], "{threads} threads");
    }
}

#[test]
fn a_tokens_experts_give_the_same_bits_on_any_threads_and_beside_any_tokens() {
    let bits = |weights: &Weights, threads_by_node: &[usize], tokens: usize| {
        let mut backend = backend(threads_by_node);
        let residual = filled(&mut backend, tokens, HIDDEN);
        feed_forward(&mut backend, weights, residual);
        let mut floats = Vec::new();
        backend.read(&[residual], &mut floats).unwrap();
        assert!(floats.iter().all(|value| value.is_finite()));
        Vec::from_iter(floats.into_iter().map(f32::to_bits))
    };
    for dtype in [DType::Q4_K, DType::Q8_0] {
        let weights = Weights::new(dtype);
        let eight = bits(&weights, &[1], 8);
        for threads_by_node in [&[2][..], &[7], &[64], &[4, 4], &[5, 2, 3]] {
            for tokens in [1, 3, 8] {
                let few = bits(&weights, threads_by_node, tokens);
                assert!(few == eight[..few.len()], "{dtype}, {tokens} tokens on {threads_by_node:?}");
            }
        }
        // One thread rounds as it goes and takes all tokens through down at once. These do neither.
        assert!(bits(&weights, &[1], 257) == bits(&weights, &[9, 3], 257), "{dtype}, a batch");
    }
}

/// Delivers a store's experts in the groups given.
struct Groups<'a> {
    store: &'a ExpertStore,
    groups: std::vec::IntoIter<Vec<u16>>,
    is_ascending: bool,
}

impl ExpertFeed for Groups<'_> {
    fn is_ascending(&self) -> bool {
        self.is_ascending
    }

    fn would_wait(&self) -> bool {
        !self.is_ascending
    }

    fn next_delivery(&mut self) -> Option<Delivery> {
        let ids = self.groups.next()?;
        let matrices = ids.iter().map(|&id| self.store.matrices(id.into()).clone()).collect();
        Some(Delivery::new(ids, ExpertStore::new(matrices).unwrap()))
    }
}

#[test]
fn experts_that_arrive_in_any_groups_give_the_bits_that_they_give_together() {
    let weights = Weights::new(DType::Q4_K);
    let store = &weights.experts;
    let ascending: Vec<Vec<u16>> = vec![vec![0], (1..20).collect(), (20..32).collect()];
    let scattered: Vec<Vec<u16>> = [2, 0, 1].map(|first| (first..32).step_by(3).collect()).into();
    for (threads, tokens) in [(2, 1), (3, 5), (2, 40), (16, 260)] {
        let backend = &mut backend(&[threads]);
        let router = [backend.load_matrix(&weights.router).unwrap()];
        let pool = backend.load_experts(store).unwrap();
        let [input, logits, routing] = [HIDDEN, EXPERTS, 2 * TOP_K].map(|width| filled(backend, tokens, width));
        run(backend, &[Op::Matmul(Matmul::new(input, &router, logits)), Op::Route(Route::new(logits, routing, true))]);
        let mut result = |feed: Option<Groups>| {
            let op = Experts::new(pool, store.shape(), input, routing, filled(backend, tokens, HIDDEN), 0.7);
            match feed {
                Some(mut feed) => backend.enqueue_fed(&op, &mut feed).unwrap(),
                None => backend.enqueue(&Op::Experts(op)).unwrap(),
            }
            let mut floats = Vec::new();
            backend.read(&[op.output], &mut floats).unwrap();
            floats
        };
        let together = result(None);
        for (groups, is_ascending) in [(&ascending, true), (&scattered, false)] {
            let fed = result(Some(Groups { store, groups: groups.clone().into_iter(), is_ascending }));
            assert!(fed == together, "{tokens} tokens on {threads} threads, ascending: {is_ascending}");
        }
    }
}
