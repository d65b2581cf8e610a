//! Times against figures worked out on paper. The clock moves only when the device moves it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hotseat_backend_api::op::{
    Add, Attention, ChoosePools, DeltaHeads, DeltaRule, Experts, KvCache, Matmul, NextNorm, NormAdd, PoolKeys, Pooling,
    RopePairs, Route, SparseAttention, State,
};
use hotseat_backend_api::{Backend, DType, Error, ExpertShape, Matrix, Op, OpenOptions, Overlap, Plugin, PoolId, View};

use crate::clock::Clock;
use crate::{Card, Meter, PacedPlugin, Task};

struct PaperClock {
    origin: Instant,
    passed: Mutex<Passed>,
}

#[derive(Clone, Copy, Default)]
struct Passed {
    asleep: Duration,
    spinning: Duration,
}

impl Clock for PaperClock {
    fn now(&self) -> Instant {
        let passed = self.passed.lock().unwrap();
        self.origin + passed.asleep + passed.spinning
    }

    fn sleep_until(&self, instant: Instant) {
        let time = instant.saturating_duration_since(self.now());
        self.passed.lock().unwrap().asleep += time;
    }

    fn spin_until(&self, instant: Instant) {
        let time = instant.saturating_duration_since(self.now());
        self.passed.lock().unwrap().spinning += time;
    }
}

/// In a microsecond it moves a byte, does 10 operations on floats or 100 on tensor cores, and takes 4 bytes over the link.
fn card() -> Card {
    Card {
        name: "card".into(),
        memory: 1 << 30,
        bandwidth: 1e6,
        tensor_rate: 100e6,
        float_rate: 10e6,
        link: 4e6,
        kernel: Duration::from_micros(5),
        launch: Duration::from_micros(3),
        submit: Duration::from_micros(2),
        replay: Duration::from_micros(7),
        round_trip: Duration::from_micros(20),
    }
}

/// Three matrices of 32 × 32 in blocks of 34 bytes: 3,264 bytes.
fn expert_shape() -> ExpertShape {
    ExpertShape::new(32, 32, [DType::Q8_0; 3])
}

struct Rig {
    gpu: Box<dyn Backend>,
    meter: Meter,
    clock: Arc<PaperClock>,
}

impl Rig {
    fn new(card: Card) -> Self {
        let clock = Arc::new(PaperClock { origin: Instant::now(), passed: Mutex::default() });
        let plugin = PacedPlugin::with_clock([card], &(Arc::clone(&clock) as Arc<dyn Clock>));
        let gpu = plugin.open(&plugin.devices()[0], &OpenOptions::default()).unwrap();
        Self { gpu, meter: plugin.meters().remove(0), clock }
    }

    fn view(&mut self, rows: usize, width: usize) -> View {
        View::new(self.gpu.create_buffer(rows * width).unwrap(), rows, width)
    }

    /// An addition of 10 floats, which moves 120 bytes and so takes 125 µs.
    fn add(&mut self) -> Add {
        Add::new(self.view(1, 10), self.view(1, 10))
    }

    fn experts(&mut self, pool: PoolId, tokens: usize, top_k: usize) -> Experts<'static> {
        Experts::new(
            pool,
            expert_shape(),
            self.view(tokens, 32),
            self.view(tokens, 2 * top_k),
            self.view(tokens, 32),
            1.0,
        )
    }

    fn overlap(&mut self) -> &mut dyn Overlap {
        self.gpu.overlap().unwrap()
    }

    fn micros(&self, instant: Instant) -> u128 {
        (instant - self.clock.origin).as_micros()
    }

    fn now(&self) -> u128 {
        self.micros(self.clock.now())
    }

    /// Queues an operation, and returns when it starts and ends.
    fn run(&mut self, op: Op) -> [u128; 2] {
        let (queued, log) = self.meter.log(|| self.gpu.enqueue(&op));
        queued.unwrap();
        [self.micros(log[0].span.start), self.micros(log[0].span.end)]
    }

    fn time(&mut self, op: Op) -> u128 {
        let before = self.meter.busy();
        self.gpu.enqueue(&op).unwrap();
        self.meter.busy().since(before).compute.as_micros()
    }

    fn read(&mut self, view: View) -> Vec<f32> {
        let mut out = Vec::new();
        self.gpu.read(&[view], &mut out).unwrap();
        out
    }
}

#[test]
fn a_product_takes_the_longer_of_its_bytes_and_its_arithmetic() {
    let mut rig = Rig::new(card());
    let mut product = |dtype, tokens| {
        let ids = [rig.gpu.load_matrix(&Matrix::random(dtype, 1000, 640, 0).unwrap()).unwrap()];
        let op = Matmul::new(rig.view(tokens, 640), &ids, rig.view(tokens, 1000));
        rig.time(Op::Matmul(op))
    };
    // 680,000 bytes of weights and 6,560 of activations, against 12,800 µs of arithmetic.
    assert_eq!(product(DType::Q8_0, 1), 5 + 686_560);
    // 1,280,000 operations for each token.
    assert_eq!(product(DType::Q8_0, 1000), 5 + 12_800_000);
    assert_eq!(product(DType::F32, 1000), 5 + 128_000_000);
}

#[test]
fn attention_reads_what_its_window_sees_and_the_delta_rule_its_state_twice() {
    let mut rig = Rig::new(card());
    let mut attend = |window, position, tokens| {
        let mut cache = KvCache::new(4, 1, 8, 1000);
        cache.window = window;
        let state = rig.gpu.create_state(&State::KvCache(cache)).unwrap();
        let [qkv, rotation, output] = [48, 8, 32].map(|width| rig.view(tokens, width));
        rig.time(Op::Attention(Attention::new(qkv, rotation, RopePairs::Halves, state, position, 1.0, output)))
    };
    // A position has 32 bytes in the cache, and a token 320 of activations.
    assert_eq!(attend(None, 99, 1), 10 + 100 * 32 + 320);
    assert_eq!(attend(Some(10), 99, 1), 10 + 10 * 32 + 320);
    // 500,500 pairs of 128 operations, against 352,000 bytes.
    assert_eq!(attend(None, 0, 1000), 10 + 640_640);

    let inputs = [24, 2, 2].map(|width| rig.view(1, width));
    let op = DeltaRule::new(DeltaHeads::new(1, 1, 8, 8), inputs, rig.view(1, 64), false, rig.view(1, 8));
    assert_eq!(rig.time(Op::DeltaRule(op)), 5 + 4 * (24 + 2 + 2 * 64 + 8));
}

#[test]
fn sparse_attention_costs_its_budget_and_the_choice_its_keys() {
    let mut rig = Rig::new(card());
    let mut cache = KvCache::new(4, 1, 8, 10_000);
    cache.sparse = true;
    let state = rig.gpu.create_state(&State::KvCache(cache)).unwrap();
    let keys = rig.view(2500, 8);
    let [input, norm, rotation, unfinished] = [8, 8, 8, 32].map(|width| rig.view(1, width));
    let [queries, chosen, qkv, output] = [16, 10, 48, 32].map(|width| rig.view(1, width));
    for pools in [100, 2000] {
        let position = 4 * pools - 1;
        let pooling = PoolKeys::new(input, Pooling::Mean { rotation }, norm, 1e-6, position, unfinished, keys);
        assert_eq!(rig.time(Op::PoolKeys(pooling)), 5 + 4 * (8 + 8 + 32 + 8));
        // A pool has a key of 32 bytes, and a score that is written and read.
        let choice = ChoosePools::new(queries, keys, 4, position, chosen);
        assert_eq!(rig.time(Op::ChoosePools(choice)), 10 + pools as u128 * (32 + 8) + 4 * (16 + 10));
        let attention = Attention::new(qkv, rotation, RopePairs::Halves, state, position, 1.0, output);
        assert_eq!(rig.time(Op::SparseAttention(SparseAttention::new(attention, chosen, 4))), 10 + 40 * 32 + 320);
    }
}

#[test]
fn a_handover_pays_for_every_view_and_writes_the_next_norm() {
    let mut rig = Rig::new(card());
    let [addend, extra, weight, sum, normed] = [10; 5].map(|width| rig.view(1, width));
    let mut op = NormAdd::new(addend, weight, 1e-6, sum);
    assert_eq!(rig.time(Op::NormAdd(op)), 5 + 5 * 40);
    op.extra = Some(extra);
    op.next = Some(NextNorm::new(weight, 10, 1e-6, normed));
    assert_eq!(rig.time(Op::NormAdd(op)), 5 + 8 * 40);
    assert!(rig.read(normed).iter().all(|value| value.is_normal()));
}

#[test]
fn experts_cost_only_the_visits_that_have_a_slot() {
    let mut rig = Rig::new(card());
    let (pool, _writer) = rig.gpu.create_slots(4, 3264).unwrap();
    let op = rig.experts(pool, 2, 2);
    rig.gpu.write(op.routing, &[0.0, 1.0, 0.5, 0.5, 1.0, 3.0, 0.5, 0.5]).unwrap();
    // A visit moves 512 bytes of activations.
    assert_eq!(rig.time(Op::Experts(op)), 10 + 3 * 3264 + 4 * 512);
    let in_slots = op.in_slots(&[None, Some(3), Some(0), None]);
    assert_eq!(rig.time(Op::Experts(in_slots)), 10 + 3264 + 2 * 512);
    assert_eq!(rig.time(Op::Experts(in_slots.knowing(&[2, 1, 0, 3]))), 10 + 2 * 3264 + 2 * 512);
}

#[test]
fn the_host_pays_for_launches_and_sleeps_through_most_of_a_wait() {
    let mut rig = Rig::new(card());
    assert!(rig.gpu.record_spans());
    let add = rig.add();
    assert_eq!(rig.run(Op::Add(add)), [3 + 10, 138]);
    assert_eq!(rig.run(Op::Add(add)), [138, 263]);
    rig.gpu.submit().unwrap();
    assert_eq!(rig.now(), 8);
    assert!(rig.gpu.take_spans().is_empty());

    rig.read(add.output);
    // 40 bytes cross the link, and the host hears of it.
    assert_eq!(rig.now(), 263 + 10 + 10);
    assert_eq!(rig.clock.passed.lock().unwrap().spinning.as_micros(), 8 + 3 + 150);
    let spans = rig.gpu.take_spans();
    assert_eq!(Vec::from_iter(spans.iter().map(|span| [span.start, span.end].map(|at| rig.micros(at)))), [[13, 263]]);
    let usage = rig.gpu.usage();
    assert_eq!([usage.launches, usage.submits, usage.syncs], [2, 2, 1]);
}

#[test]
fn uploads_and_kernels_wait_for_each_other_only_where_they_share_a_slot() {
    let mut rig = Rig::new(card());
    let (pool, mut writer) = rig.gpu.create_slots(2, 3264).unwrap();
    let reader = rig.experts(pool, 1, 1);
    let add = rig.add();
    let expert = [0; 3264];

    // An upload takes 816 µs, and a reader 3,786.
    writer.write(0, 0, &expert).unwrap();
    assert_eq!(rig.run(Op::Add(add)), [16, 141]);
    assert_eq!(rig.run(Op::Experts(reader)), [13 + 816, 4615]);

    writer.write(1, 0, &expert).unwrap();
    writer.finish().unwrap();
    assert_eq!(rig.now(), 13 + 2 * 816 + 10);
    writer.write(0, 0, &expert).unwrap();
    writer.finish().unwrap();
    assert_eq!(rig.now(), 4615 + 816 + 10);

    // Six launches, and none of the waiting.
    assert_eq!(rig.clock.passed.lock().unwrap().spinning.as_micros(), 6 * 3);
    assert_eq!(rig.meter.busy().to_device.as_micros(), 3 * 816);
}

#[test]
fn only_a_large_write_waits_behind_uploads() {
    let mut rig = Rig::new(card());
    let (_, mut writer) = rig.gpu.create_slots(1, 4000).unwrap();
    let small = rig.view(1, 100);
    let large = rig.view(1, 20_000);
    writer.write(0, 0, &[0; 4000]).unwrap();
    let (_, log) = rig.meter.log(|| {
        rig.gpu.write(small, &[0.0; 100]).unwrap();
        rig.gpu.write(large, &vec![0.0; 20_000]).unwrap();
    });
    assert_eq!(Vec::from_iter(log.iter().map(|entry| rig.micros(entry.span.end))), [16 + 100, 1013 + 20_000]);
}

#[test]
fn a_recording_is_paid_for_before_its_turn_and_its_read_is_not_delayed() {
    let mut rig = Rig::new(card());
    let add = rig.add();
    rig.overlap().begin_recording().unwrap();
    rig.gpu.enqueue(&Op::Add(add)).unwrap();
    rig.overlap().begin_read(&[add.output]).unwrap();
    rig.gpu.enqueue(&Op::Add(add)).unwrap();
    rig.overlap().end_recording().unwrap();
    assert_eq!(rig.now(), 9);
    assert_eq!(rig.meter.busy().compute, Duration::ZERO);

    let (_, log) = rig.meter.clone().log(|| rig.overlap().queue_recording().unwrap());
    assert_eq!(Vec::from_iter(log.iter().map(|entry| entry.task)), [Task::NormOrAdd, Task::Read, Task::NormOrAdd]);
    assert_eq!(rig.now(), 9 + 7);
    assert!(!rig.overlap().is_read_ready().unwrap());
    rig.overlap().finish_read(&mut Vec::new()).unwrap();
    assert_eq!(rig.now(), 16 + 10 + 125 + 10 + 10);
}

#[test]
fn reads_give_what_the_host_wrote_or_else_something_usable() {
    let mut rig = Rig::new(card());
    let routing = rig.view(50_000, 4).slice_rows(100..150);
    let route = Op::Route(Route::new(rig.view(50, 10), routing, true));
    rig.gpu.enqueue(&route).unwrap();
    let routed = rig.read(routing);
    assert!(routed.chunks(4).all(|row| row[0] != row[1] && row[0].max(row[1]) < 10.0 && row[2..] == [0.5, 0.5]));
    assert!((0..10).all(|expert| routed.chunks(4).any(|row| row[0] == expert as f32)));

    let forced = [7.0, 2.0, 0.75, 0.25].repeat(50);
    rig.gpu.write(routing, &forced).unwrap();
    rig.overlap().begin_read(&[routing]).unwrap();
    rig.gpu.enqueue(&route).unwrap();
    let mut read = Vec::new();
    rig.overlap().finish_read(&mut read).unwrap();
    assert_eq!(read, forced);

    let add = Add::new(rig.view(3, 2000), rig.view(3, 2000));
    assert_eq!(rig.read(add.output), [0.0; 6000]);
    rig.gpu.enqueue(&Op::Add(add)).unwrap();
    assert_eq!(rig.read(add.output).iter().filter(|value| value.is_normal()).count(), 6000);
}

#[test]
fn misuse_is_refused_as_on_a_real_device() {
    let is_invalid = |outcome: Result<(), Error>| matches!(outcome, Err(Error::Invalid(_)));
    let mut rig = Rig::new(card());
    let add = rig.add();
    let wider = rig.view(1, 11);
    assert!(is_invalid(rig.gpu.enqueue(&Op::Add(Add::new(wider, add.output)))));
    let (pool, mut writer) = rig.gpu.create_slots(1, 3260).unwrap();
    let too_large = rig.experts(pool, 1, 1);
    assert!(is_invalid(rig.gpu.enqueue(&Op::Experts(too_large))));
    assert!(is_invalid(writer.write(1, 0, &[0; 4])) && is_invalid(writer.write(0, 3260, &[0; 4])));

    assert!(is_invalid(rig.overlap().finish_read(&mut Vec::new())) && is_invalid(rig.overlap().queue_recording()));
    rig.overlap().begin_read(&[wider]).unwrap();
    assert!(is_invalid(rig.gpu.read(&[wider], &mut Vec::new())));
    rig.overlap().begin_recording().unwrap();
    assert!(is_invalid(rig.gpu.write(wider, &[0.0; 11])) && is_invalid(rig.overlap().begin_recording()));
    rig.overlap().abandon();
    rig.read(wider);

    let plugin = PacedPlugin::new([Card { link: 0.0, ..card() }]);
    assert!(is_invalid(plugin.open(&plugin.devices()[0], &OpenOptions::default()).map(drop)));
}

#[test]
fn memory_runs_out_and_comes_back() {
    let mut rig = Rig::new(Card { memory: 1000, ..card() });
    let first = rig.gpu.create_buffer(200).unwrap();
    assert!(matches!(rig.gpu.create_buffer(51), Err(Error::OutOfMemory { .. })));
    rig.gpu.free_buffer(first).unwrap();
    rig.gpu.create_buffer(225).unwrap();
    assert_eq!(rig.gpu.usage().peak_bytes, 900);
}
