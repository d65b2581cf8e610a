//! What a token costs at the driver, with experts on the host and a cache.

use std::ops::Range;

use hotseat_backend_api::op::{
    Activation, Add, Attention, ChoosePools, Experts, Gate, KvCache, Matmul, PoolKeys, Pooling, RmsNorm, RopePairs,
    Route, SparseAttention, State,
};
use hotseat_backend_api::{
    Backend, DType, ExpertShape, Matrix, MatrixId, Op, Overlap, PoolId, Result, SlotWriter, StateId, View,
};

use crate::mock::{self, Mock, put};

const LAYERS: usize = 3;
const HIDDEN: usize = 256;
const EXPERTS: usize = 8;
/// The first tokens make the graphs, the scratch memory and the events.
const WARM_UP: usize = 3;
/// Deep enough for attention to be split among blocks.
const FIRST_POSITION: usize = 200;

/// A model whose sums are real. Its other kernels are launched as in any model, and do nothing.
struct Decoder {
    backend: Box<dyn Backend>,
    writer: Box<dyn SlotWriter>,
    pool: PoolId,
    shape: ExpertShape,
    states: Vec<StateId>,
    projection: MatrixId,
    router: MatrixId,
    ones: View,
    residual: View,
    host_sum: View,
    normed: View,
    qkv: View,
    rotation: View,
    attended: View,
    logits: View,
    routing: View,
    position: usize,
    /// What each float of the residual should be.
    expected: f32,
}

impl Decoder {
    fn new(mut backend: Box<dyn Backend>) -> Result<Self> {
        let cache = KvCache::new(4, 2, HIDDEN / 4, 512);
        let shape = ExpertShape::new(HIDDEN, HIDDEN, [DType::Q4_K; 3]);
        let (pool, writer) = backend.create_slots(2, shape.bytes())?;
        let mut row = |width: usize, value: f32| put(&mut *backend, 1, &vec![value; width]);
        Ok(Self {
            ones: row(HIDDEN, 1.0)?,
            residual: row(HIDDEN, 0.0)?,
            host_sum: row(HIDDEN, 0.0)?,
            normed: row(HIDDEN, 0.0)?,
            qkv: row(cache.qkv_width(), 0.0)?,
            rotation: row(cache.head_dim, 0.0)?,
            attended: row(HIDDEN, 0.0)?,
            logits: row(EXPERTS, 0.0)?,
            routing: row(4, 7.0)?,
            states: (0..LAYERS).map(|_| backend.create_state(&State::KvCache(cache))).collect::<Result<_>>()?,
            projection: backend.load_matrix(&Matrix::random(DType::Q4_K, cache.qkv_width(), HIDDEN, 0)?)?,
            router: backend.load_matrix(&Matrix::random(DType::F32, EXPERTS, HIDDEN, 0)?)?,
            backend,
            writer,
            pool,
            shape,
            position: FIRST_POSITION,
            expected: 0.0,
        })
    }

    fn overlap(&mut self) -> &mut dyn Overlap {
        self.backend.overlap().unwrap()
    }

    /// Adds the host's sum, attends, routes and reads. In place of a shared expert it then gates, and adds one.
    fn record_layer(&mut self, layer: usize) -> Result<()> {
        let Self { ones, residual, normed, qkv, rotation, attended, logits, routing, position, .. } = *self;
        let attention = Attention::new(qkv, rotation, RopePairs::Halves, self.states[layer], position, 1.0, attended);
        self.overlap().begin_recording()?;
        self.backend.enqueue(&Op::Add(Add::new(self.host_sum, residual)))?;
        self.backend.enqueue(&Op::RmsNorm(RmsNorm::new(residual, ones, normed, HIDDEN, 1e-5)))?;
        self.backend.enqueue(&Op::Matmul(Matmul::new(normed, &[self.projection], qkv)))?;
        self.backend.enqueue(&Op::Attention(attention))?;
        self.backend.enqueue(&Op::Matmul(Matmul::new(attended, &[self.router], logits)))?;
        self.backend.enqueue(&Op::Route(Route::new(logits, routing, true)))?;
        self.overlap().begin_read(&[routing, residual])?;
        self.backend.enqueue(&Op::Gate(Gate::new(normed, ones, Activation::Silu, attended)))?;
        self.backend.enqueue(&Op::Add(Add::new(ones, residual)))?;
        self.backend.submit()?;
        self.overlap().end_recording()
    }

    fn token(&mut self, mock: &Mock) -> Result<()> {
        let mut read = Vec::new();
        let mut table = [None; EXPERTS];
        table[..2].copy_from_slice(&[Some(0), Some(1)]);
        self.record_layer(0)?;
        for layer in 0..LAYERS {
            let host_sum = (self.position + layer) as f32;
            self.backend.write(self.host_sum, &[host_sum; HIDDEN])?;
            self.overlap().queue_recording()?;
            assert_eq!(mock.count("unflushed work"), 0);
            if layer + 1 < LAYERS {
                self.record_layer(layer + 1)?;
            }

            self.overlap().finish_read(&mut read)?;
            assert!(mock.count("pending work") >= 2, "the read has waited for the shared expert");
            assert_eq!(read, [&[7.0; 4][..], &[self.expected + host_sum; HIDDEN]].concat());
            self.expected += host_sum + 1.0;

            let hits = Experts::new(self.pool, self.shape, self.normed, self.routing, self.attended, 1.0);
            self.backend.enqueue(&Op::Experts(hits.in_slots(&table)))?;
            self.backend.submit()?;
            assert_eq!(mock.count("unflushed work"), 0);
        }
        self.backend.read(&[self.residual], &mut read)?;
        assert_eq!(read, [self.expected; HIDDEN]);
        self.writer.write(self.position % 2, 0, &[0; 64])?;
        self.position += 1;
        self.writer.finish()
    }

    fn tokens(&mut self, count: usize, mock: &Mock) -> Result<()> {
        for _ in 0..count {
            self.token(mock)?;
        }
        Ok(())
    }
}

#[test]
fn a_token_creates_nothing_and_launches_one_graph_a_layer() {
    const MADE_OR_FREED: [&str; 8] = [
        "cuMemAllocAsync",
        "cuMemFreeAsync",
        "cuMemHostAlloc",
        "cuEventCreate",
        "cuEventDestroy_v2",
        "cuGraphInstantiateWithFlags",
        "cuModuleLoadData",
        "pageable copies",
    ];
    mock::run(|mock| {
        let mut decoder = Decoder::new(mock.open_unchecked()?)?;
        let at_first = mock.counts_of(MADE_OR_FREED, || decoder.tokens(WARM_UP, mock))?;
        assert_eq!(at_first[5], LAYERS as i64);
        let before = decoder.backend.usage();
        assert_eq!(mock.counts_of(MADE_OR_FREED, || decoder.tokens(100, mock))?, [0; 8]);
        assert_eq!(decoder.backend.usage().allocations, before.allocations);
        assert_eq!(mock.count("write-combined allocations"), 0);

        let before = decoder.backend.usage();
        let calls = ["cuGraphLaunch", "cuGraphExecKernelNodeSetParams", "cuLaunchKernelEx", "cuLaunchKernel"];
        let [graphs, updates, alone, by_candle] = mock.counts_of(calls, || decoder.token(mock))?;
        // Two of attention's three kernels know the position. The hits take three launches.
        assert_eq!([graphs, updates, alone, by_candle], [1, 2, 3, 0].map(|each| each * LAYERS as i64));
        let after = decoder.backend.usage();
        assert_eq!(after.launches - before.launches, (10 + 3) * LAYERS as u64);
        // Beside each layer's graph and hits, there are the last read and one upload.
        assert_eq!(after.submits - before.submits, 2 * LAYERS as u64 + 2);
        assert_eq!(decoder.backend.take_warnings(), [""; 0]);
        Ok(())
    });
}

#[test]
fn a_token_of_sparse_attention_creates_nothing_and_launches_one_graph() {
    const POOL: usize = 4;
    const BUDGET: usize = 40;
    mock::run(|mock| {
        let mut backend = mock.open_unchecked()?;
        let mut cache = KvCache::new(4, 2, 64, 1024);
        cache.sparse = true;
        let state = backend.create_state(&State::KvCache(cache))?;
        let mut zeros = |rows: usize, width: usize| put(&mut *backend, rows, &vec![0.0; rows * width]);
        let rotation = zeros(1, 16)?;
        let keys = zeros(cache.context / POOL, 32)?;
        let mean = Pooling::Mean { rotation };
        let mut pooling = PoolKeys::new(zeros(1, 32)?, mean, zeros(1, 32)?, 1e-5, 0, zeros(1, POOL * 32)?, keys);
        let mut choosing = ChoosePools::new(zeros(1, 4 * 32)?, keys, POOL, 0, zeros(1, BUDGET)?);
        let qkv = zeros(1, cache.qkv_width())?;
        let mut attention = Attention::new(qkv, rotation, RopePairs::Halves, state, 0, 1.0, zeros(1, 4 * 64)?);

        let mut tokens = |positions: Range<usize>| {
            for position in positions {
                pooling.position = position;
                choosing.position = position;
                attention.position = position;
                backend.overlap().unwrap().begin_recording()?;
                backend.enqueue(&Op::PoolKeys(pooling))?;
                backend.enqueue(&Op::ChoosePools(choosing))?;
                backend.enqueue(&Op::SparseAttention(SparseAttention::new(attention, choosing.output, POOL)))?;
                backend.overlap().unwrap().end_recording()?;
                backend.overlap().unwrap().queue_recording()?;
            }
            Ok(())
        };
        tokens(FIRST_POSITION..FIRST_POSITION + WARM_UP)?;
        let later = FIRST_POSITION + WARM_UP..cache.context;
        let calls = ["cuGraphLaunch", "cuGraphInstantiateWithFlags", "cuLaunchKernelEx", "cuMemAllocAsync"];
        assert_eq!(mock.counts_of(calls, || tokens(later.clone()))?, [later.len() as i64, 0, 0, 0]);
        assert_eq!(backend.take_warnings(), [""; 0]);
        Ok(())
    });
}

#[test]
fn the_kernels_of_a_graph_overlap_where_card_and_driver_allow_it() {
    mock::run(|mock| {
        mock.set("toolkit version", 12000);
        // Of a layer's ten kernels, the first and the one after the read follow no kernel.
        for [capability, driver, edges] in [[89, 13000, 0], [90, 12020, 0], [90, 12030, 8]] {
            mock.set("capability", capability);
            mock.set("driver version", driver);
            let mut decoder = Decoder::new(mock.open_unchecked()?)?;
            assert_eq!(
                mock.counts_of(["programmatic edges"], || decoder.tokens(WARM_UP, mock))?,
                [edges * LAYERS as i64]
            );
        }
        Ok(())
    });
}

#[test]
fn when_a_graph_is_refused_there_is_a_warning_and_the_kernels_go_one_by_one() {
    mock::run(|mock| {
        for fault in ["refuses to instantiate", "refuses to update", "refuses to launch graphs"] {
            mock.set(fault, 1);
            let mut decoder = Decoder::new(mock.open_unchecked()?)?;
            decoder.tokens(WARM_UP, mock)?;
            let warnings = decoder.backend.take_warnings();
            assert!(warnings.len() == 1 && warnings[0].contains("CUDA_ERROR_NOT_SUPPORTED"), "{fault}: {warnings:?}");
            assert_eq!(mock.counts_of(["cuGraphLaunch"], || decoder.token(mock))?, [0]);
            mock.set(fault, 0);
        }
        Ok(())
    });
}

#[test]
fn each_graph_and_each_group_of_hits_is_a_span() {
    mock::run(|mock| {
        let mut decoder = Decoder::new(mock.open_unchecked()?)?;
        assert!(decoder.backend.record_spans());
        decoder.token(mock)?;
        let spans = decoder.backend.take_spans();
        assert_eq!(spans.len(), 2 * LAYERS);
        assert!(spans.iter().all(|span| span.start < span.end) && spans.is_sorted_by(|a, b| a.end <= b.start));
        Ok(())
    });
}
