//! Experts that stay on disk. `large()` has 79,200 MiB of them, in 12,672 experts of 6.25 MiB.

use super::*;
use crate::model::RecurrentState;
use crate::{CacheRam, DiskReads, RamCacheSize};

/// A CPU alone, with 128 GiB of RAM of which so much is available.
fn cpu_with(available_mib: u64) -> Vec<Described> {
    let mut devices = with_ram(available_mib);
    devices.truncate(1);
    devices
}

fn automatic(options: &mut Options) {
    options.ram_cache = RamCacheSize::Auto;
}

fn stated(mib: u64) -> impl Fn(&mut Options) {
    move |options| options.ram_cache = RamCacheSize::Bytes(mib << 20)
}

fn cache_mib(plan: &Plan) -> f64 {
    plan.disk_tier().unwrap().cache_mib
}

fn layers_on_disk(plan: &Plan) -> Vec<usize> {
    plan.ram_cache().unwrap().shape().cached_layers().collect()
}

#[test]
fn auto_leaves_experts_on_disk_only_where_they_do_not_fit_and_the_load_mode_is_open() {
    assert!(plan(large(), &cpu_with(100_000), automatic).unwrap().ram_cache().is_none());
    assert!(plan(large(), &cpu_with(30_000), |_| ()).unwrap().ram_cache().is_none());
    for load_mode in [LoadMode::Mapped, LoadMode::Copied] {
        let plan = plan(large(), &cpu_with(30_000), |options| {
            automatic(options);
            options.load_mode = load_mode;
        });
        assert!(plan.unwrap().ram_cache().is_none());
    }

    let short = plan(large(), &cpu_with(30_000), automatic).unwrap();
    assert_eq!(layers_on_disk(&short), Vec::from_iter(0..44));
    assert!(short.repack && short.warnings.is_empty(), "{:?}", short.warnings);
    assert_eq!(short.layout.holding.of(Part::Experts(3)), Held::Mapped);
    assert_eq!(short.layout.holding.of(Part::Dense(3)), Held::Tiled);

    // The dense weights alone take over 7,000 MiB.
    let hopeless = plan(large(), &cpu_with(6000), automatic).unwrap();
    assert!(hopeless.ram_cache().is_none() && !hopeless.repack);
}

#[test]
fn an_automatic_cache_takes_all_but_a_tenth_of_the_ram_with_the_context_full() {
    for available_mib in [12_000, 30_000, 60_000, 85_000] {
        let plan = plan(large(), &cpu_with(available_mib), automatic).unwrap();
        let unused_mib = 0.9 * available_mib as f64 - plan.memory()[HOST].total_mib;
        assert!((0.0..6.3).contains(&unused_mib), "{unused_mib} MiB of {available_mib} are unused");
    }
}

#[test]
fn a_stated_cache_takes_the_ram_worked_out_by_hand() {
    let with_micro_batch = |options: &mut Options| options.micro_batch = Some(512);
    let resident = plan(large(), &cpu_with(100_000), with_micro_batch).unwrap();
    let cached = plan(large(), &cpu_with(100_000), |options| {
        stated(1000)(options);
        with_micro_batch(options);
    });
    let before = resident.layout.footprints[HOST];
    let after = cached.unwrap().layout.footprints[HOST];
    let padded_expert = (6400 + 12) << 10;
    assert_eq!(before.weights - after.weights, 79_200 << 20);
    assert_eq!(after.cache, 160 * padded_expert);
    // Twice a token's eight experts, 48 MiB for prefill and 42 for the policy.
    assert_eq!(after.scratch - before.scratch, 16 * padded_expert + (90 << 20));
}

#[test]
fn a_stated_cache_that_cannot_fit_is_warned_of_or_refused_with_a_size_that_can() {
    let mut devices = cpu_with(30_000);
    let tight = plan(large(), &devices, stated(25_000)).unwrap();
    assert_warns(&tight, &["30000 MiB of RAM is free", "--ram-cache-mib"]);

    devices[HOST].info.memory = Some(32_000 << 20);
    let refusal = plan(large(), &devices, stated(25_000)).unwrap_err();
    let advised: u64 = refusal.split("--ram-cache-mib ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    let advised_plan = plan(large(), &devices, stated(advised)).unwrap();
    assert!(advised > 18_000 && advised_plan.warnings.is_empty(), "{refusal}");
}

#[test]
fn no_option_of_the_ram_cache_is_ignored_in_silence() {
    let roomy = cpu_with(100_000);
    let mapped = plan(large(), &roomy, |options| {
        stated(1000)(options);
        options.load_mode = LoadMode::Mapped;
        assert!(options.check().unwrap_err().to_string().contains("leave one of the two out"));
        options.ram_cache = RamCacheSize::Auto;
        options.disk_reads = DiskReads::Direct;
    });
    assert_warns(&mapped.unwrap(), &["--disk-reads has no effect", "mmap"]);

    let lru = |options: &mut Options| options.ram_policy = Some(Registry::builtin().resolve("lru").unwrap());
    assert_warns(&plan(large(), &roomy, lru).unwrap(), &["--ram-cache-policy has no effect", "all experts are kept"]);
    let for_gpu = plan(large(), &roomy, |options| {
        stated(5000)(options);
        options.policy = Some(Registry::builtin().resolve("lru").unwrap());
    });
    assert_warns(&for_gpu.unwrap(), &["--cache-policy has no effect", "--ram-cache-policy lru"]);
    let dense = plan(outline(4, 100, [0, 0], 0), &roomy, stated(10)).unwrap();
    assert_warns(&dense, &["--ram-cache-mib has no effect", "no routed experts"]);
    let synthetic = plan(Outline { has_expert_files: false, ..large() }, &roomy, stated(10)).unwrap();
    assert_warns(&synthetic, &["--ram-cache-mib has no effect", "in no file"]);
    let on_gpu = plan(outline(4, 100, [16, 4], 1024), &with_ram(100_000), stated(10)).unwrap();
    assert_warns(&on_gpu, &["--ram-cache-mib has no effect", "on the GPU"]);

    assert_warns(&plan(large(), &roomy, stated(40)).unwrap(), &["44 layers are read from disk at every use"]);
    assert!(plan(large(), &roomy, stated(0)).unwrap().warnings.is_empty());
    let cyclic = plan(large(), &roomy, |options| {
        stated(2000)(options);
        lru(options);
    });
    assert_warns(&cyclic.unwrap(), &["lru will hardly ever hit", "--ram-cache-mib 2200 at least"]);
}

#[test]
fn predictions_are_the_sums_worked_out_by_hand() {
    let mut model = outline(2, 0, [16, 1], 10 << 10);
    model.output = Load::default();
    for layer in &mut model.layers {
        layer.memory = Memory::default();
    }
    let mut devices = cpu_with(10_000);
    devices[HOST].disk.speed.bytes_per_second_beside_cpu = 1e9;
    devices[HOST].disk.speed.latency_seconds = 1e-3;
    let plan = plan(model, &devices, stated(80)).unwrap();
    let chosen = &plan.alternatives[0];
    assert_eq!(chosen.assumed_ram_hit_rate, Some(0.5));

    // Each layer has 16 operations and one expert, which half of the time has to be read first.
    let operations = 16.0 * 1e-6;
    let computing = 10.0 * MIB / 50e9;
    let reading = 10.0 * MIB / 1e9;
    let token = 2.0 * (operations + computing + 0.5 * (1e-3 + reading));
    assert!((chosen.predicted_decode_ts * token - 1.0).abs() < 1e-9);
    // The disk is slower than the CPU. A prompt reads all the first layer's experts, and one token's of the last.
    let prompt = 2.0 * (operations + 1e-3) + 17.0 * reading;
    assert!((chosen.predicted_prefill_ts * prompt / plan.micro_batch() as f64 - 1.0).abs() < 1e-6, "{chosen:?}");
    // An expert that a draft adds is read half of the time too.
    assert!((plan.prices.expert / (0.5 * reading) - 1.0).abs() < 1e-9, "{:?}", plan.prices);
}

#[test]
fn a_gpu_takes_experts_so_that_none_is_read_and_failing_that_makes_a_third_tier() {
    let fitted = plan(thirty_seven_gb(), &with_ram(22_000), automatic).unwrap();
    assert!(fitted.ram_cache().is_none() && chosen(&fitted) == "some experts on the CPU", "{fitted}");

    let three_tiers = plan(large(), &with_ram(30_000), automatic).unwrap();
    assert_eq!(chosen(&three_tiers), "expert cache");
    assert!(three_tiers.memory()[HOST].total_mib <= 27_000.0 && three_tiers.warnings.is_empty(), "{three_tiers}");
    let [cpu, bare, filled] =
        ["CPU alone", "experts on the CPU", "some experts on the CPU"].map(|placement| speed(&three_tiers, placement));
    assert!(cpu < bare && bare < filled, "{:?}", three_tiers.alternatives);

    let by_hand = plan(large(), &with_ram(30_000), |options| {
        automatic(options);
        options.cpu_expert_layers = Some(40);
    });
    assert_eq!(layers_on_disk(&by_hand.unwrap()), Vec::from_iter(0..40));
}

#[test]
fn a_default_context_takes_at_most_a_tenth_of_the_cache_and_a_stated_one_what_it_needs() {
    let with_context = |available_mib, context| {
        let adjust = |options: &mut Options| {
            automatic(options);
            roomy(options);
            options.context = context;
            options.micro_batch = Some(512);
        };
        plan(large(), &cpu_with(available_mib), adjust).unwrap()
    };
    // A position takes 44 KiB, so 32,768 take 1,232 MiB more than 4,096 do.
    assert_eq!(with_context(30_000, None).context(), 32_768);
    let modest = with_context(16_000, Some(4096));
    let shrunk = with_context(16_000, None);
    assert!((8192..32_768).contains(&shrunk.context()) && cache_mib(&shrunk) > 0.9 * cache_mib(&modest), "{shrunk}");
    assert_warns(&with_context(16_000, Some(100_000)), &["set aside for a context of 100000", "lower -c"]);
}

#[test]
fn the_micro_batch_grows_as_far_as_its_scratch_is_cheap_beside_the_cache() {
    let micro_batch = |mib| plan(large(), &cpu_with(100_000), stated(mib)).unwrap().micro_batch();
    assert_eq!([micro_batch(500), micro_batch(20_000)], [512, 4096]);
    assert_eq!(plan(large(), &cpu_with(30_000), automatic).unwrap().micro_batch(), 4096);
    assert_eq!(plan(large(), &cpu_with(100_000), automatic).unwrap().micro_batch(), 512);
}

#[test]
fn a_servers_requests_and_kept_conversations_come_out_of_the_cache_and_not_out_of_the_margin() {
    let serving = |parallel, cache_ram| {
        let adjust = |options: &mut Options| {
            automatic(options);
            options.parallel = parallel;
            options.cache_ram = cache_ram;
        };
        plan(large(), &cpu_with(30_000), adjust).unwrap()
    };
    let lone_mib = cache_mib(&serving(1, CacheRam::Bytes(0)));
    for (cache_ram, kept_mib) in [(CacheRam::Auto, lone_mib / 16.0), (CacheRam::Bytes(2000 << 20), 2000.0)] {
        let server = serving(4, cache_ram);
        assert_eq!(server.sharing().unwrap().cache_ram_mib, kept_mib);
        assert!(server.holds_sequences(&[4096, 2048, 2048, 2048]) && !server.holds_sequences(&[4096; 4]));
        // Each further request has 2,048 positions of 44 KiB.
        let taken_mib = server.memory()[HOST].total_mib + kept_mib + 3.0 * 88.0;
        assert!((26_990.0..=27_000.0).contains(&taken_mib) && server.warnings.is_empty(), "{taken_mib}");
    }
    // 999 further requests would take all of the cache.
    assert!(cache_mib(&serving(1000, CacheRam::Auto)) > 0.49 * lone_mib);
}

#[test]
fn a_server_answers_only_the_requests_whose_snapshots_the_cache_leaves_room_for() {
    // A snapshot is 44 layers of 4 MiB, and a request keeps five.
    let snapshots_mib = 5.0 * 44.0 * 4.0;
    let mut hybrid = large();
    for layer in &mut hybrid.layers {
        layer.memory.recurrent.push(RecurrentState::new(1 << 20, 0));
    }
    let serving = |parallel| {
        let adjust = |options: &mut Options| {
            automatic(options);
            options.parallel = parallel;
        };
        plan(hybrid.clone(), &cpu_with(30_000), adjust).unwrap()
    };
    let few = serving(4);
    assert!(few.parallel() == 4 && few.warnings.is_empty(), "{:?}", few.warnings);

    let many = serving(64);
    let free_mib = 27_000.0 - many.memory()[HOST].total_mib;
    assert_eq!(many.parallel(), (free_mib / snapshots_mib) as usize);
    assert_warns(&many, &["requests at once, not 64", "--ram-cache-mib"]);
}

#[test]
fn reordered_experts_stay_on_disk_too_and_an_ngram_table_takes_nothing_from_the_cache() {
    let mut devices = cpu_with(30_000);
    devices[HOST].info.memory = Some(32_000 << 20);
    let model = Outline { experts_are_reordered: true, ngram_table_bytes: 100 << 20, ..large() };
    let plan = plan(model, &devices, |options| {
        automatic(options);
        options.lock_memory = true;
    });
    let plan = plan.unwrap();
    assert!(plan.ram_cache().is_some() && !plan.ngram_table_in_ram && plan.locking == Locking::On);
    assert!(plan.to_string().contains("--mlock covers the dense weights, and not this cache"), "{plan}");
}

/// The release's plans could, and they had no policy for RAM.
#[test]
fn a_plan_can_be_used_inside_catch_unwind() {
    let plan = plan(large(), &cpu_with(30_000), automatic).unwrap();
    assert!(std::panic::catch_unwind(|| plan.disk_tier().is_some()).unwrap());
}
