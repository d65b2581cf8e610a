//! Replays with a RAM cache: against a live pair of caches, and against times that are worked out on paper.
//!
//! All times in comments are in milliseconds.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::timings::{EXPERT_BYTES, builtin, custom, machine, on, one_layer, rate, read, step};
use crate::replay::{Outcome, RamSettings, Replayer, Settings, Size};
use crate::testing::{RandomChoices, random_verdicts};
use crate::timing::{Machine, Timing, Workload};
use crate::trace::{Choices, Control, Header, Phase, RamSetup, Trace, Writer};
use crate::*;

/// What a live run counted, and the trace that it wrote.
struct Live {
    device: Counts,
    ram: RamCounts,
    trace: Trace,
}

/// Layer 0 has its experts on a GPU, layer 1 has none, layer 2 is on the host alone, and the others may be cached too.
fn shapes() -> [ModelShape; 2] {
    let mut ram = ModelShape::new(12, 3, vec![100, 0, 100, 100, 160, 100]);
    ram.pools[0] = None;
    let mut device = ram.clone();
    device.pools[2] = None;
    [device, ram]
}

fn device_geometry() -> Geometry {
    Geometry::new(&shapes()[0], CacheSize::Bytes(1300))
}

/// Drives both caches as a runner does, through prompts, joint steps, drafts and a reset.
fn run_live(device_policy: &PolicyChoice, ram_policy: &PolicyChoice) -> Live {
    let [shape, ram_shape] = shapes();
    let ram_geometry = Geometry::new(&ram_shape, CacheSize::Bytes(2500));
    let mut header = Header::new("m", shape.clone());
    header.ram = Some(RamSetup::new(&ram_geometry, ram_policy));
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = Writer::new(file.reopen().unwrap(), &header).unwrap();
    let mut device = Cache::new(device_geometry(), device_policy).unwrap();
    let mut ram = RamCache::new(ram_geometry, ram_policy).unwrap();
    let mut total = RamCounts::default();
    let mut rng = ChaCha8Rng::seed_from_u64(5);

    for step in 0..60 {
        let request = step / 20;
        let tokens = if step % 3 == 0 { rng.random_range(2..=4) } else { 1 };
        let ids: Vec<_> = (0..tokens).map(|_| Some(rng.random_range(0..8))).collect();
        let mut choices = RandomChoices::new(&shape, tokens, &mut rng);
        choices.add_signals(&shape, &mut rng);
        if step == 30 {
            writer.control(&Control::Reset).unwrap();
            device.reset(device_policy).unwrap();
            ram.cache_mut().reset(ram_policy).unwrap();
        }
        let has_prompt = step % 20 == 0;
        if has_prompt {
            writer.step(request, Phase::Prefill, 1, &[7], &choices).unwrap();
        }
        let verdicts = random_verdicts(tokens, &mut rng);
        let is_draft: Vec<bool> = verdicts.iter().map(|verdict| verdict.is_draft()).collect();
        writer.verifying_step(&vec![request; tokens], &ids, &verdicts, &choices).unwrap();
        for cache in [&mut device, ram.cache_mut()] {
            cache.set_requests(&[request]);
            if has_prompt {
                cache.prefill(Some(7), (0..shape.layers()).map(|layer| choices.experts(0, layer)));
            }
            cache.begin_verifying_step(&ids, &is_draft);
        }
        for layer in ram_shape.cached_layers() {
            let is_cached = shape.pools[layer].is_some();
            if is_cached {
                device.access_step(layer, &choices);
            }
            total += ram.access_step(layer, &choices, is_cached.then_some(&device));
        }
        device.end_verifying_step(&verdicts);
        ram.cache_mut().end_verifying_step(&verdicts);
    }
    Live { device: device.counts(), ram: total, trace: Trace::read(file).unwrap() }
}

fn sum(parts: &[RamCounts]) -> RamCounts {
    let mut total = RamCounts::default();
    for &part in parts {
        total += part;
    }
    total
}

#[test]
fn a_replay_of_both_tiers_counts_what_the_live_run_did() {
    let registry = Registry::builtin();
    let live_kinds = registry.kinds().iter().filter(|kind| !kind.needs(Input::Future));
    let mut passed_through = 0;
    for (kind, device_policy) in live_kinds.zip(["mixtral-offloading", "foresight", "lru"].into_iter().cycle()) {
        let device_policy = builtin(device_policy);
        let live = run_live(&device_policy, &builtin(kind.name()));
        let header = live.trace.header();
        let ram_policy = builtin(&header.ram.as_ref().unwrap().policy);
        let ram_geometry = Size::recorded_ram(header).unwrap().lay_out_ram(header).unwrap();
        // The clock runs too, since it must take whatever any policy does.
        let settings =
            Settings { ram: Some(RamSettings::new(ram_policy, ram_geometry)), ..on(with_disk(), OnMiss::Cpu) };
        let outcome = Replayer::new(&live.trace, settings).run(&device_policy, device_geometry(), |_| ()).unwrap();

        let ram = outcome.ram.unwrap();
        assert_eq!((outcome.total, ram.total), (live.device, live.ram), "{}", kind.name());
        assert_eq!([&ram.by_layer, &ram.by_request, &ram.by_time].map(|parts| sum(parts)), [ram.total; 3]);
        assert_eq!(ram.by_layer[0], RamCounts::default());
        assert!(ram.by_layer[2].misses > 0 && outcome.by_layer[2].accesses() == 0);
        assert!(outcome.timing.unwrap().seconds().is_finite(), "{}", kind.name());
        passed_through += ram.total.passed_through;
    }
    assert!(passed_through > 0);
}

/// Replays with `lru` on the device.
fn replay(trace: &Trace, device_slots: usize, ram: &PolicyChoice, ram_slots: usize, settings: Settings) -> Outcome {
    try_replay(trace, device_slots, ram, ram_slots, settings).unwrap()
}

fn try_replay(
    trace: &Trace,
    device_slots: usize,
    ram: &PolicyChoice,
    ram_slots: usize,
    mut settings: Settings,
) -> Result<Outcome, Error> {
    let slots = |slots| Geometry::new(&trace.header().shape, CacheSize::Slots(slots));
    settings.ram = Some(RamSettings::new(ram.clone(), slots(ram_slots)));
    Replayer::new(trace, settings).run(&builtin("lru"), slots(device_slots), |_| ())
}

#[test]
fn a_warmup_fills_ram_uncounted_and_belady_runs_only_without_a_device_cache() {
    let trace = one_layer(&[&[0], &[1], &[2], &[0], &[1]]);
    let reads = |policy, warmup| {
        let settings = Settings { warmup, ..Settings::default() };
        replay(&trace, 0, &builtin(policy), 2, settings).ram.unwrap().total.disk_reads
    };
    assert_eq!([reads("lru", 0), reads("belady", 0), reads("lru", 3), reads("belady", 3)], [5, 3, 2, 0]);
    let refusal = try_replay(&trace, 1, &builtin("belady"), 2, Settings::default()).unwrap_err();
    assert!(refusal.to_string().contains("--sizes 0"), "{refusal}");
}

/// An expert takes the disk 6, and so a piece 2.
fn with_disk() -> Machine {
    Machine { disk: rate(6.0), ..machine() }
}

/// An expert takes the CPU 2 and the disk 6, and each layer takes 1 up to its router.
fn cpu_only(layers: usize) -> Machine {
    Machine { disk: rate(6.0), ..Machine::without_gpu(rate(2.0), layers as f64 * 1e-3) }
}

fn ms(seconds: f64) -> f64 {
    (seconds * 1e6).round() / 1e3
}

#[test]
fn the_cpu_computes_what_ram_has_and_then_each_expert_as_it_lands() {
    let trace = one_layer(&[&[0, 1], &[0, 2], &[0, 2]]);
    let timing = |machine| replay(&trace, 0, &builtin("lru"), 2, on(machine, OnMiss::Cpu)).timing.unwrap();

    // The first step's experts land at 6 and 12, and are done at 14. The second computes 0 while 2 is read, and is done
    // at 8. The third takes 4.
    let spent = timing(cpu_only(1)).spent;
    assert_eq!([spent.rest, spent.cpu, spent.disk, spent.total()].map(ms), [3.0, 12.0, 14.0, 29.0]);
    // Only the first piece's latency shows in a step.
    assert_eq!(ms(timing(Machine { disk_latency: 1e-3, ..cpu_only(1) }).seconds()), 31.0);
    // Asking costs nothing while the CPU would wait anyway. At 2 a piece, the first step takes 12 + 4 and the second 6 + 4.
    assert_eq!(ms(timing(Machine { read_overhead: 1e-3, ..cpu_only(1) }).seconds()), 29.0);
    assert_eq!(ms(timing(Machine { read_overhead: 2e-3, ..cpu_only(1) }).seconds()), 33.0);

    // Two reads, one and none have the chances 1/4, 1/2 and 1/4.
    let mean = cpu_only(1).mean_seconds_from_disk(&Workload::new(1, 2, EXPERT_BYTES as f64, 0.0), OnMiss::Cpu, 0.5);
    assert_eq!(ms(mean), 1.0 + 14.0 / 4.0 + 8.0 / 2.0 + 4.0 / 4.0);
}

/// At layer 0 it prefetches some experts of layer 1. There it gives a miss the slot of the last of them.
struct Guessing(&'static [usize]);

impl Policy for Guessing {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        let guesses: Vec<Key> = self.0.iter().map(|&expert| slots.geometry().key(1, expert)).collect();
        if event.layer == 0 {
            for guess in guesses {
                slots.admit(guess, None).unwrap();
            }
        } else if let [miss] = event.misses {
            slots.admit(*miss, guesses.last().copied()).unwrap();
        }
    }

    fn adopt(&mut self, _: Key, _: usize) {}
}

#[test]
fn prefetches_take_idle_time_and_finish_only_the_pieces_that_have_begun() {
    let trace = read(&[EXPERT_BYTES; 2], 1, json!({}), [step(json!([[0], [1]]))]);
    let timing = |guesses: &'static [usize]| -> Timing {
        let policy = custom(PolicyKind::new("guessing", "", move |_| Guessing(guesses)));
        replay(&trace, 0, &policy, 4, on(cpu_only(2), OnMiss::Cpu)).timing.unwrap()
    };
    // Layer 0's expert lands at 7, and layer 1's router is done at 10. Its expert then lands at 16.
    assert_eq!(ms(timing(&[]).seconds()), 18.0);
    // A prefetch starts at 7, and lands at 13.
    assert_eq!(ms(timing(&[1]).seconds()), 15.0);
    // A wrong one holds the disk until then.
    assert_eq!(ms(timing(&[5]).seconds()), 21.0);
    // Five pieces have begun by 10, and end at 17. The needed expert overtakes the sixth.
    assert_eq!(ms(timing(&[5, 6, 1]).seconds()), 25.0);
    assert_eq!([&[5][..], &[5, 6, 1], &[5, 6, 7]].map(|guesses| timing(guesses).cancelled_reads), [0, 0, 1]);
}

#[test]
fn an_upload_starts_only_when_its_expert_has_been_read() {
    let trace = one_layer(&[&[0], &[0]]);
    let timing = |machine, on_miss| replay(&trace, 1, &builtin("lru"), 1, on(machine, on_miss)).timing.unwrap();
    // The first step reads for 6 and uploads for 10. The GPU takes 0.1 in each.
    let spent = timing(with_disk(), OnMiss::Upload).spent;
    assert_eq!([spent.disk, spent.link, spent.total()].map(ms), [6.0, 10.0, 18.2]);
    // An upload of 5 from the router on would end before the second router, at 10. From 7 on it does not.
    assert_eq!(timing(Machine { link: rate(5.0), ..with_disk() }, OnMiss::Cpu).late, 1);
}

#[test]
fn a_machine_without_a_gpu_has_no_device_cache() {
    let refusal = try_replay(&one_layer(&[&[0]]), 1, &builtin("lru"), 1, on(cpu_only(1), OnMiss::Cpu)).unwrap_err();
    assert!(refusal.to_string().contains("no GPU"), "{refusal}");
}

#[test]
fn read_ahead_prefetches_the_ranks_that_have_been_right() {
    // Layer 1 needs two new experts in each step. The look-ahead's first guess is right, and its second never is.
    let line = |step: u16| {
        let needed = [step % 3, 3 + step % 3];
        json!({"request": 0, "phase": "decode", "experts": [[[0, 1], needed]], "look_ahead": [[[needed[0], 7], []]]})
    };
    let trace = read(&[EXPERT_BYTES, 2 * EXPERT_BYTES], 2, json!({}), (0..40).map(line));
    let counts = |policy: &str| {
        let two_slots_a_layer = Geometry::new(&trace.header().shape, CacheSize::Bytes(6 * EXPERT_BYTES));
        let ram = Some(RamSettings::new(builtin(policy), two_slots_a_layer));
        let no_device = Geometry::new(&trace.header().shape, CacheSize::Slots(0));
        let replayer = Replayer::new(&trace, Settings { ram, ..Settings::default() });
        replayer.run(&builtin("lru"), no_device, |_| ()).unwrap().ram.unwrap().total
    };
    // The second rank's accuracy falls from 0.75 by a 32nd with each guess, and so passes 0.7 with the third.
    let trusting = counts("read-ahead");
    assert_eq!(trusting.wasted_prefetches, 3);
    assert!(trusting.useful_prefetches >= 20, "{trusting:?}");
    assert_eq!(counts("read-ahead:chance=1").prefetches, 0);

    let without_signal = replay(&one_layer(&[&[0], &[0]]), 0, &builtin("read-ahead"), 1, Settings::default());
    assert_eq!(without_signal.ram.unwrap().total.disk_reads, 1);
}
