//! The clock, against times that are worked out on paper. All times in comments are in milliseconds.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::{Value, json};

use crate::replay::{Outcome, Replayer, Settings};
use crate::timing::{Machine, Timing, Workload};
use crate::trace::Trace;
use crate::*;

pub(super) const EXPERT_BYTES: u64 = 1_000_000;

/// An expert takes the link 10, the CPU 2 and the GPU 0.1, and the rest of a token takes 1.
pub(super) fn machine() -> Machine {
    Machine::new(1e8, 5e8, 1e10, 1e-3)
}

/// The rate at which an expert takes so many milliseconds.
pub(super) fn rate(milliseconds: f64) -> f64 {
    EXPERT_BYTES as f64 / milliseconds * 1e3
}

pub(super) fn read(
    expert_bytes: &[u64],
    top_k: usize,
    more_of_header: Value,
    lines: impl IntoIterator<Item = Value>,
) -> Trace {
    let mut header = json!({
        "format": "hotseat-trace", "version": 1, "layers": expert_bytes.len(), "experts": 8, "top_k": top_k,
        "expert_bytes": expert_bytes,
    });
    header.as_object_mut().unwrap().extend(more_of_header.as_object().unwrap().clone());
    let text: String = std::iter::once(header).chain(lines).map(|line| format!("{line}\n")).collect();
    Trace::read(text.as_bytes()).unwrap()
}

pub(super) fn step(layers: Value) -> Value {
    json!({"request": 0, "phase": "decode", "experts": [layers]})
}

/// A trace of one layer, with each step's experts.
pub(super) fn one_layer(steps: &[&[u16]]) -> Trace {
    read(&[EXPERT_BYTES], steps[0].len(), json!({}), steps.iter().map(|experts| step(json!([experts]))))
}

pub(super) fn on(machine: Machine, on_miss: OnMiss) -> Settings {
    Settings { machine: Some(machine), on_miss: Some(on_miss), ..Settings::default() }
}

pub(super) fn builtin(name: &str) -> PolicyChoice {
    Registry::builtin().resolve(name).unwrap()
}

pub(super) fn custom(kind: PolicyKind) -> PolicyChoice {
    let name = kind.name();
    let mut registry = Registry::builtin();
    registry.register(kind);
    registry.resolve(name).unwrap()
}

fn replay(trace: &Trace, policy: &PolicyChoice, slots: usize, settings: Settings) -> Outcome {
    let geometry = Geometry::new(&trace.header().shape, CacheSize::Slots(slots));
    Replayer::new(trace, settings).run(policy, geometry, |_| ()).unwrap()
}

fn time_lru(trace: &Trace, slots: usize, settings: Settings) -> Timing {
    replay(trace, &builtin("lru"), slots, settings).timing.unwrap()
}

fn ms(seconds: f64) -> f64 {
    (seconds * 1e9).round() / 1e6
}

/// The rest, the CPU, the GPU, the link and contention.
fn parts(timing: &Timing) -> [f64; 5] {
    let spent = timing.spent;
    [spent.rest, spent.cpu, spent.gpu, spent.link, spent.contention].map(ms)
}

#[test]
fn each_layer_waits_for_its_slower_side() {
    // The first token misses twice in both layers: 4 + 4. The second hits twice in one, which takes this GPU 2, and
    // misses twice in the other. A token's hits and misses taken together would hide the 2 behind the 4.
    let steps = [step(json!([[0, 1], [0, 1]])), step(json!([[0, 1], [2, 3]]))];
    let trace = read(&[EXPERT_BYTES; 2], 2, json!({}), steps);
    let machine = Machine { link: rate(0.01), gpu: rate(1.0), ..machine() };
    assert_eq!(parts(&time_lru(&trace, 8, on(machine, OnMiss::Cpu))), [2.0, 12.0, 2.0, 0.0, 0.0]);
}

#[test]
fn uploads_take_turns_and_the_cpu_computes_what_is_late() {
    // The uploads end at 10 and 19. The routers come at 1, 6 (both late), 11, 14 and 17 (one late), and 20.
    let machine = Machine { link: rate(9.0), ..machine() };
    let timing = time_lru(&one_layer(&[&[0_u16, 1][..]; 6]), 2, on(machine, OnMiss::Cpu));
    assert_eq!((ms(timing.seconds()), timing.late), (20.2, 5));
    // The steps take 5, 5, 3, 3, 3 and 1.2.
    assert_eq!([timing.step.p50, timing.step.p90, timing.step.p99].map(ms), [3.0, 5.0, 5.0]);
}

#[test]
fn an_eviction_cancels_an_upload_but_not_the_piece_under_way() {
    // Expert 0 keeps the link from 1 to 11. Expert 1 never starts, so expert 2 arrives at 21. The routers come at 1, 4
    // and 7; at 10, 13, 16 and 19, which are late; and at 22.
    let trace = one_layer(&[&[0], &[1], &[2], &[2], &[2], &[2], &[2], &[2]]);
    let timing = time_lru(&trace, 1, on(machine(), OnMiss::Cpu));
    assert_eq!((ms(timing.seconds()), timing.late, timing.cancelled), (22.1, 4, 2));
}

#[test]
fn the_cpu_and_the_link_slow_each_other_while_both_read() {
    // Together they want 0.75 GB/s and get 0.6, so a millisecond of work takes 1.25. The link needs 4: it does 2 beside
    // the first miss, 1 alone, and 1 beside the late hit.
    let machine = Machine { link: rate(4.0), ram: 6e8, ..machine() };
    let timing = time_lru(&one_layer(&[&[0], &[0], &[0]]), 1, on(machine, OnMiss::Cpu));
    assert_eq!((parts(&timing), timing.late), ([3.0, 4.0, 0.1, 0.0, 0.75], 1));
}

#[test]
fn awaited_misses_cross_once_and_wait_for_the_piece_under_way() {
    let trace = one_layer(&[&[0, 1], &[2, 3]]);
    assert_eq!(parts(&time_lru(&trace, 4, on(machine(), OnMiss::Upload))), [2.0, 0.0, 0.4, 40.0, 0.0]);

    // Expert 0 is awaited until 11. Expert 1 then has the link until 21, and only then can expert 2 go.
    assert_eq!(parts(&time_lru(&trace, 4, on(machine(), OnMiss::Split(0.5)))), [2.0, 0.0, 0.2, 10.0 + 18.9, 0.0]);
}

/// At the first layer it admits the miss, and then prefetches the second layer's expert 5.
fn ahead() -> PolicyChoice {
    struct Ahead;
    impl Policy for Ahead {
        fn decode(&mut self, event: &Event, slots: &mut Slots) {
            if event.layer == 0 {
                slots.admit(event.misses[0], None).unwrap();
                slots.admit(slots.geometry().key(1, 5), None).unwrap();
            }
        }
        fn adopt(&mut self, _: Key, _: usize) {}
    }
    custom(PolicyKind::new("ahead", "", |_| Ahead))
}

#[test]
fn a_prefetch_overtakes_a_miss_that_was_admitted_before_it() {
    let policy = ahead();
    let trace = read(&[EXPERT_BYTES; 2], 1, json!({}), [step(json!([[0], [5]]))]);
    let time = |link_ms| {
        let machine = Machine { link: rate(link_ms), ..machine() };
        let timing = replay(&trace, &policy, 2, on(machine, OnMiss::Cpu)).timing.unwrap();
        (ms(timing.seconds()), timing.late)
    };
    // The second router comes 2.5 after the first, which is time for one upload of 2.4 and for none of 2.6.
    assert_eq!([time(2.4), time(2.6)], [(3.1, 0), (5.0, 1)]);
}

#[test]
fn belady_pays_for_its_uploads_like_any_other() {
    // It keeps expert 0, whose upload ends at 11, and lets 1 pass. The routers come at 1, 4, 7 (late), 10 (late) and 13.
    let trace = one_layer(&[&[0], &[1], &[0], &[0], &[0]]);
    let timing = replay(&trace, &builtin("belady"), 1, on(machine(), OnMiss::Cpu)).timing.unwrap();
    assert_eq!((ms(timing.seconds()), timing.late), (13.1, 2));
}

#[test]
fn overheads_are_paid_by_the_batch_and_by_the_piece() {
    let machine = Machine {
        cpu_overhead: 0.3e-3,
        gpu_overhead: 0.05e-3,
        upload_overhead: 0.5e-3,
        overlapped: 0.25e-3,
        ..machine()
    };
    // An expert of 5 MB is three pieces. The shared experts hide behind a miss, but not behind a hit.
    let trace = read(&[5 * EXPERT_BYTES], 1, json!({}), [step(json!([[0]])), step(json!([[0]]))]);
    assert_eq!(parts(&time_lru(&trace, 1, on(machine, OnMiss::Upload))), [0.75 + 1.0, 0.0, 1.1, 51.5, 0.0]);
    assert_eq!(parts(&time_lru(&trace, 0, on(machine, OnMiss::Cpu))), [1.5, 20.6, 0.0, 0.0, 0.0]);
}

#[test]
fn on_a_shared_queue_a_layer_waits_for_what_has_been_released() {
    let machine = Machine { shares_queue: true, ..machine() };
    let unlimited = time_lru(&one_layer(&[&[0], &[0]]), 1, on(machine, OnMiss::Cpu));
    assert_eq!((parts(&unlimited), unlimited.late), ([2.0, 0.0, 0.1, 10.0, 0.0], 0));

    // At a quarter of an expert a token, the fourth token can afford it. It and the fifth each release half.
    let mut settings = on(machine, OnMiss::Cpu);
    settings.allowance = Some(Allowance::BytesPerToken(EXPERT_BYTES / 4));
    let limited = time_lru(&one_layer(&[&[0_u16][..]; 5]), 1, settings);
    assert_eq!((parts(&limited), limited.late), ([5.0, 6.0, 0.0, 10.0, 0.0], 1));
}

#[test]
fn a_layer_outside_the_cache_is_the_gpus_and_gives_the_link_time() {
    // Each layer has 1 of the rest. The second has no experts, and the third has its own. So the second token's first
    // router comes 2 + 1 + 1.1 + 1 after the first's.
    let lines = [step(json!([[0], [], [3]])), step(json!([[0], [], [4]]))];
    let trace = read(&[EXPERT_BYTES, 0, EXPERT_BYTES], 1, json!({"pools": [0, null, null]}), lines);
    let time = |link_ms| time_lru(&trace, 1, on(Machine { link: rate(link_ms), rest: 3e-3, ..machine() }, OnMiss::Cpu));
    assert_eq!(parts(&time(5.05)), [6.0, 2.0, 0.3, 0.0, 0.0]);
    assert_eq!(parts(&time(5.15)), [6.0, 4.0, 0.2, 0.0, 0.0]);
}

#[test]
fn a_step_of_several_tokens_reads_each_expert_once_and_shares_its_time() {
    // Three distinct experts take the CPU 6, and the rest is 1 + 3 × 0.2.
    let verifying = json!({
        "phase": "decode", "requests": [7, 7, 7, 9], "verdicts": ["sampled", "accepted", "rejected", "sampled"],
        "experts": [[[0]], [[1]], [[2]], [[0]]],
    });
    let trace = read(&[EXPERT_BYTES], 1, json!({}), [verifying]);
    let timing = time_lru(&trace, 0, on(Machine { further_token: 0.2e-3, ..machine() }, OnMiss::Cpu));
    assert_eq!((ms(timing.seconds()), timing.tokens), (7.6, 3));
    let by_request: Vec<_> = timing.by_request.iter().map(|request| (request.tokens, ms(request.seconds))).collect();
    assert_eq!(by_request, [(2, 5.7), (1, 1.9)]);
}

#[test]
fn a_warmup_passes_uncounted_and_a_prompt_lets_uploads_end() {
    let mut settings = on(machine(), OnMiss::Cpu);
    settings.warmup = 1;
    let timing = time_lru(&one_layer(&[&[0], &[0]]), 1, settings.clone());
    assert_eq!((ms(timing.seconds()), timing.late), (3.0, 1));

    let prompt = json!({"request": 0, "phase": "prefill", "experts": [[[3]]]});
    let trace = read(&[EXPERT_BYTES], 1, json!({}), [step(json!([[0]])), prompt, step(json!([[0]]))]);
    let timing = time_lru(&trace, 1, settings);
    assert_eq!((ms(timing.seconds()), timing.late), (1.1, 0));
}

#[test]
fn the_interval_is_students_over_requests() {
    // One request's token misses and takes 11.1, and the other's hits and takes 1.1. At 2 / 12.2 tokens a millisecond
    // the residuals are ∓10 / 12.2, so the standard error is 20 / 12.2², and t for one degree of freedom is 12.706.
    let lines = [0, 1].map(|request| json!({"request": request, "phase": "decode", "experts": [[[0]]]}));
    let timing = time_lru(&read(&[EXPERT_BYTES], 1, json!({}), lines), 1, on(machine(), OnMiss::Upload));
    let (low, high) = timing.interval().unwrap();
    assert_eq!((low, high.round()), (0.0, (1e3_f64 * (2.0 / 12.2 + 12.706 * 20.0 / (12.2 * 12.2))).round()));
    assert_eq!(time_lru(&one_layer(&[&[0]]), 1, on(machine(), OnMiss::Cpu)).interval(), None);
}

#[test]
fn a_trace_without_sizes_is_timed_only_with_a_tokens_size() {
    let trace = Trace::synthetic(4, 16, 2, 10, 0).unwrap();
    let mut settings = on(machine(), OnMiss::Cpu);
    assert_eq!(replay(&trace, &builtin("lru"), 0, settings.clone()).timing, None);
    settings.token_bytes = Some(8 * EXPERT_BYTES);
    assert_eq!(ms(time_lru(&trace, 0, settings).seconds()), 10.0 * (1.0 + 16.0));
}

/// Synthetic routing, with experts that have a size.
fn sized_trace() -> Trace {
    let mut arrays = Trace::synthetic(4, 16, 4, 60, 1).unwrap().to_arrays();
    arrays.expert_bytes = Some(vec![EXPERT_BYTES; 4]);
    Trace::from_arrays(&arrays).unwrap()
}

const MODES: [OnMiss; 3] = [OnMiss::Cpu, OnMiss::Upload, OnMiss::Split(0.4)];

#[test]
fn a_modes_timing_is_the_same_whichever_mode_was_asked_for() {
    /// It admits only what is free, until the cache is full.
    struct Thrifty;
    impl Policy for Thrifty {
        fn decode(&mut self, event: &Event, slots: &mut Slots) {
            for &miss in event.misses {
                if slots.is_awaited(miss) {
                    _ = slots.admit(miss, None);
                }
            }
        }
        fn adopt(&mut self, _: Key, _: usize) {}
    }
    let trace = sized_trace();
    let machine = Machine { link: rate(1.0), ram: 1.1e9, ..machine() };
    let mut policies = Vec::from(["lru", "pinned", "default", "default:per-layer", "belady"].map(builtin));
    policies.push(custom(PolicyKind::new("thrifty", "", |_| Thrifty)));
    for policy in &policies {
        for allowance in [Allowance::Unlimited, Allowance::BytesPerToken(2 * EXPERT_BYTES)] {
            let settings = |mode| Settings { allowance: Some(allowance), ..on(machine, mode) };
            let alone = MODES.map(|mode| replay(&trace, policy, 20, settings(mode)).timing.unwrap());
            assert_ne!(alone[0].seconds(), alone[1].seconds());
            for asked in MODES {
                let outcome = replay(&trace, policy, 20, Settings { other_modes: MODES.to_vec(), ..settings(asked) });
                let together = MODES.map(|mode| outcome.timing_in(mode).unwrap().clone());
                assert_eq!(together, alone, "{policy}, {allowance:?}, asked for {asked}");
            }
        }
    }
}

#[test]
fn one_replay_serves_every_mode_unless_the_policy_could_tell_them_apart() {
    struct Idle;
    impl Policy for Idle {
        fn decode(&mut self, _: &Event, _: &mut Slots) {}
        fn adopt(&mut self, _: Key, _: usize) {}
    }
    let built = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&built);
    let policy = custom(PolicyKind::new("idle", "", move |_| {
        counter.fetch_add(1, Relaxed);
        Idle
    }));
    let replays = |allowance| {
        built.store(0, Relaxed);
        let settings = Settings { allowance, other_modes: MODES.to_vec(), ..on(machine(), OnMiss::Cpu) };
        replay(&sized_trace(), &policy, 20, settings);
        built.load(Relaxed)
    };
    assert_eq!([replays(None), replays(Some(Allowance::BytesPerToken(EXPERT_BYTES)))], [1, 3]);
}

#[test]
fn a_workload_takes_the_mean_of_a_replay_that_has_each_of_its_cases() {
    /// It holds experts 0 and 1 from the first step on.
    struct Fixed;
    impl Policy for Fixed {
        fn decode(&mut self, event: &Event, slots: &mut Slots) {
            for &miss in event.misses {
                _ = slots.admit(miss, None);
            }
        }
        fn adopt(&mut self, _: Key, _: usize) {}
    }
    let policy = custom(PolicyKind::new("fixed", "", |_| Fixed));
    let trace = one_layer(&[&[0, 1], &[0, 1], &[0, 2], &[3, 1], &[2, 3]]);
    let machine = Machine { link: rate(0.5), ram: 2e9, gpu_overhead: 1e-5, ..machine() };
    for mode in MODES {
        let timing = replay(&trace, &policy, 2, Settings { warmup: 1, ..on(machine, mode) }).timing.unwrap();
        let mean = machine.mean_seconds(&Workload::new(1, 2, EXPERT_BYTES as f64, 0.5), mode);
        assert_eq!(ms(timing.seconds() / 4.0), ms(mean), "{mode}");
    }
}

#[test]
fn the_logits_come_after_the_last_layer_and_give_the_link_time() {
    // All of the rest comes after the layer, so the upload begins at 0 and has 2 + 1 until the next router.
    let trace = one_layer(&[&[0], &[0]]);
    let time =
        |link_ms| time_lru(&trace, 1, on(Machine { link: rate(link_ms), logits: 1e-3, ..machine() }, OnMiss::Cpu));
    assert_eq!([time(2.9), time(3.1)].map(|timing| ms(timing.seconds())), [4.1, 6.0]);

    // Between two layers they give it none: the second router comes 2 after the first, and not 2.5.
    let trace = read(&[EXPERT_BYTES; 2], 1, json!({}), [step(json!([[0], [5]]))]);
    let machine = Machine { link: rate(2.4), logits: 1e-3, ..machine() };
    assert_eq!(replay(&trace, &ahead(), 2, on(machine, OnMiss::Cpu)).timing.unwrap().late, 1);
}

#[test]
fn an_automatic_allowance_keeps_to_the_tightest_of_its_three_bounds() {
    // Ten layers of one expert, of which half hit: a token takes 1 + 10, and its hits save 10.
    let experts_allowed = |machine: Machine, hit_rate| {
        let bytes = machine.allowance(&Workload::new(10, 1, EXPERT_BYTES as f64, hit_rate));
        (bytes / EXPERT_BYTES as f64 * 1e3).round() / 1e3
    };
    // The link may be busy for 8.25, however well the cache may come to hit and however slow the GPU is.
    assert_eq!(experts_allowed(machine(), 0.5), 0.825);
    assert_eq!(experts_allowed(Machine { gpu: rate(50.0), ..machine() }, 0.99), 0.825);
    // A fast link gets the five misses.
    assert_eq!(experts_allowed(Machine { link: rate(0.1), ..machine() }, 0.5), 5.0);
    // Here each millisecond side by side costs one more, and half of the uploads meet a miss. They may cost 2.5, so
    // they may take 5.
    assert_eq!(experts_allowed(Machine { link: rate(2.0), ram: rate(2.0), ..machine() }, 0.5), 2.5);
    // On a shared queue they may take 4 of the CPU's 10.
    assert_eq!(experts_allowed(Machine { link: rate(2.0), shares_queue: true, ..machine() }, 0.5), 2.0);
}
