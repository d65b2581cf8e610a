//! Each CPU operation beside candle's own, both on every core, at the sizes of Qwen3-30B-A3B.

use candle_core::quantized::{GgmlDType, QMatMul, ggml_file::qtensor_from_ggml};
use candle_core::{Device, Module, Tensor};
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, Criterion, Throughput};
use hotseat_backend_api::op::{self, Activation, KvCache, RopePairs, State};
use hotseat_backend_api::{Backend, DType, ExpertStore, Matrix, Op, View};
use hotseat_backend_cpu::{CpuBackend, KernelLevel, default_threads};

const HIDDEN: usize = 2048;
const WIDTH: usize = 768;
const BATCHES: [usize; 2] = [1, 64];
/// The sizes of steps with drafts, or with several requests.
const FEW_TOKENS: [usize; 3] = [2, 4, 8];

pub(crate) fn all(criterion: &mut Criterion) {
    let rig = &mut Rig(CpuBackend::new(default_threads(), KernelLevel::from_environment().unwrap()).unwrap());
    println!("cpu: {}", rig.0.device().name);
    matmul(criterion, rig);
    forms(criterion, rig);
    experts(criterion, rig);
    attention(criterion, rig);
    rowwise(criterion, rig);
    queue_round_trip(criterion, rig);
}

struct Rig(CpuBackend);

impl Rig {
    /// The same random activations for Hotseat and for candle.
    fn activations(&mut self, rows: usize, width: usize) -> (View, Tensor) {
        let values = Matrix::random(DType::F32, rows, width, 1).unwrap().to_f32();
        let view = View::new(self.0.create_buffer(values.len()).unwrap(), rows, width);
        self.0.write(view, &values).unwrap();
        (view, Tensor::from_vec(values, (rows, width), &Device::Cpu).unwrap())
    }

    fn time(&mut self, group: &mut BenchmarkGroup<WallTime>, case: &str, ours: Op) {
        group.bench_function(format!("{case}/hotseat"), |bencher| bencher.iter(|| self.0.enqueue(&ours).unwrap()));
    }

    fn compare(
        &mut self,
        group: &mut BenchmarkGroup<WallTime>,
        case: &str,
        ours: Op,
        theirs: impl Fn() -> candle_core::Result<Tensor>,
    ) {
        self.time(group, case, ours);
        group.bench_function(format!("{case}/candle"), |bencher| bencher.iter(|| theirs().unwrap()));
    }
}

/// `None` for the IQ types, MXFP4, NVFP4 and Q2_0, which candle lacks.
fn in_candle(matrix: &Matrix) -> Option<QMatMul> {
    use GgmlDType::*;
    let name = matrix.dtype().to_string().replace("_K", "K");
    let dtype = [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K]
        .into_iter()
        .find(|dtype| format!("{dtype:?}") == name)?;
    QMatMul::from_qtensor(
        qtensor_from_ggml(dtype, matrix.bytes(), vec![matrix.rows(), matrix.cols()], &Device::Cpu).ok()?,
    )
    .ok()
}

fn matmul(criterion: &mut Criterion, rig: &mut Rig) {
    let mut group = criterion.benchmark_group("matmul");
    for &dtype in DType::ALL {
        let matrix = Matrix::random(dtype, HIDDEN, HIDDEN, 0).unwrap();
        let (ours, theirs) = ([rig.0.load_matrix(&matrix.to_tiled().unwrap()).unwrap()], in_candle(&matrix));
        for tokens in BATCHES {
            let ((input, tensor), (output, _)) = (rig.activations(tokens, HIDDEN), rig.activations(tokens, HIDDEN));
            group.throughput(Throughput::Elements((tokens * HIDDEN * HIDDEN) as u64));
            let (case, op) = (format!("{dtype}/{tokens} tokens"), Op::Matmul(op::Matmul::new(input, &ours, output)));
            match &theirs {
                Some(theirs) => rig.compare(&mut group, &case, op, || theirs.forward(&tensor)),
                None => rig.time(&mut group, &case, op),
            }
        }
    }
}

/// Hotseat alone: steps of a few tokens, and the forms that weights have under `--load-mode mmap` and `--widen`.
fn forms(criterion: &mut Criterion, rig: &mut Rig) {
    let mut group = criterion.benchmark_group("forms");
    for &dtype in DType::ALL {
        let stored = Matrix::random(dtype, HIDDEN, HIDDEN, 0).unwrap();
        let widened = stored.widened().unwrap();
        let mut cases = vec![("tiled", stored.to_tiled().unwrap(), &FEW_TOKENS[..]), ("mapped", stored, &BATCHES)];
        if widened.wide().is_some() {
            cases.push(("wide", widened, &[1, 4, 64]));
        }
        for (form, matrix, steps) in cases {
            let weights = [rig.0.load_matrix(&matrix).unwrap()];
            for &tokens in steps {
                let [input, output] = [(); 2].map(|()| rig.activations(tokens, HIDDEN).0);
                group.throughput(Throughput::Elements((tokens * HIDDEN * HIDDEN) as u64));
                let op = Op::Matmul(op::Matmul::new(input, &weights, output));
                rig.time(&mut group, &format!("{dtype}/{form}/{tokens} tokens"), op);
            }
        }
    }
}

fn experts(criterion: &mut Criterion, rig: &mut Rig) {
    const TOP_K: usize = 8;
    let matrix = |(rows, cols)| Matrix::random(DType::Q4_K, rows, cols, 0).unwrap();
    let experts: Vec<_> = (0..TOP_K).map(|_| [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)].map(matrix)).collect();
    let theirs: Vec<_> =
        experts.iter().map(|expert| expert.each_ref().map(|matrix| in_candle(matrix).unwrap())).collect();
    let store = ExpertStore::new(experts).unwrap().to_tiled().unwrap();
    let pool = rig.0.load_experts(&store).unwrap();
    let mut group = criterion.benchmark_group("experts");
    for tokens in BATCHES {
        let [(input, tensor), (output, _), (routing, _)] =
            [HIDDEN, HIDDEN, 2 * TOP_K].map(|width| rig.activations(tokens, width));
        let every_expert: Vec<f32> = (0..TOP_K).map(|expert| expert as f32).chain([0.125; TOP_K]).collect();
        rig.0.write(routing, &every_expert.repeat(tokens)).unwrap();
        let op = Op::Experts(op::Experts::new(pool, store.shape(), input, routing, output, 1.0));
        rig.compare(&mut group, &format!("Q4_K/{tokens} tokens"), op, || {
            theirs.iter().try_fold(tensor.clone(), |sum, [gate, up, down]| {
                sum + down.forward(&(gate.forward(&tensor)?.silu()? * up.forward(&tensor)?)?)? * 0.125
            })
        });
    }
}

fn attention(criterion: &mut Criterion, rig: &mut Rig) {
    const DEPTH: usize = 2048;
    let shape = KvCache::new(32, 4, 128, DEPTH);
    let state = rig.0.create_state(&State::KvCache(shape)).unwrap();
    let widths = [shape.qkv_width(), shape.head_dim, shape.heads * shape.head_dim];
    let [qkv, rotation, output] = widths.map(|width| rig.activations(DEPTH, width).0);
    let last = |tokens: usize| {
        let [qkv, rotation, output] = [qkv, rotation, output].map(|view| view.slice_rows(DEPTH - tokens..DEPTH));
        Op::Attention(op::Attention::new(qkv, rotation, RopePairs::Halves, state, DEPTH - tokens, 0.1, output))
    };
    rig.0.enqueue(&last(DEPTH)).unwrap();
    let by_head = |rows: usize| Tensor::randn(0f32, 1.0, (shape.kv_heads, rows, shape.head_dim), &Device::Cpu).unwrap();
    let (keys, values) = (by_head(DEPTH), by_head(DEPTH));
    let mut group = criterion.benchmark_group("attention");
    for tokens in BATCHES {
        let queries = by_head(tokens * shape.heads / shape.kv_heads);
        let theirs = || candle_nn::ops::softmax_last_dim(&(queries.matmul(&keys.t()?)? * 0.1)?)?.matmul(&values);
        rig.compare(&mut group, &format!("depth {DEPTH}/{tokens} tokens"), last(tokens), theirs);
    }
}

fn rowwise(criterion: &mut Criterion, rig: &mut Rig) {
    let mut group = criterion.benchmark_group("rowwise");
    for tokens in BATCHES {
        let [(input, x), (output, y), (up, _), (logits, scores), (routing, _)] =
            [HIDDEN, HIDDEN, HIDDEN, 128, 16].map(|width| rig.activations(tokens, width));
        let (weight, w) = rig.activations(1, HIDDEN);
        let w = w.flatten_all().unwrap();
        let norm = Op::RmsNorm(op::RmsNorm::new(input, weight, output, HIDDEN, 1e-6));
        rig.compare(&mut group, &format!("rms norm/{tokens} tokens"), norm, || candle_nn::ops::rms_norm(&x, &w, 1e-6));
        let gate = Op::Gate(op::Gate::new(input, up, Activation::Silu, output));
        rig.compare(&mut group, &format!("gate/{tokens} tokens"), gate, || x.silu()? * &y);
        rig.compare(&mut group, &format!("add/{tokens} tokens"), Op::Add(op::Add::new(input, output)), || &x + &y);
        let route = || candle_nn::ops::softmax_last_dim(&scores)?.arg_sort_last_dim(false)?.narrow(1, 0, 8);
        rig.compare(
            &mut group,
            &format!("route/{tokens} tokens"),
            Op::Route(op::Route::new(logits, routing, true)),
            route,
        );
    }
}

/// A job for every worker with next to nothing in it: what remains is the trip through their queues and back.
fn queue_round_trip(criterion: &mut Criterion, rig: &mut Rig) {
    let [input, output] = [(); 2].map(|()| rig.activations(16 * default_threads(), 8).0);
    let op = Op::Add(op::Add::new(input, output));
    criterion.bench_function("queue round trip", |bencher| bencher.iter(|| rig.0.enqueue(&op).unwrap()));
}
