//! The planner on described machines. The first three are those on which others have published what goes wrong.

mod by_type;
mod drafts;
mod kv;
mod ram_cache;
#[cfg(unix)]
mod real_size;
mod sharing;

use hotseat_backend_api::op::KvCache;
use hotseat_backend_api::{DType, DeviceKind};
use hotseat_cache_policies::Registry;

use super::outline::{Load, MatrixOutline};
use super::*;
use crate::model::Memory;
use crate::{CacheBudget, LoadMode, Uploads};

fn outline(layers: usize, dense_mib: u64, [experts, top_k]: [usize; 2], expert_kib: u64) -> Outline {
    let load = |bytes: u64| Load { bytes, work: bytes as f64, matrices: Vec::new() };
    let tensors = [("attn_q", 3), ("attn_output", 3), ("ffn_gate_inp", 2)]
        .map(|(name, eighths)| (name.into(), (dense_mib << 17) * eighths));
    let memory = Memory { kv_caches: vec![KvCache::new(16, 2, 128, 1)], ..Memory::default() };
    let layer = LayerOutline {
        dense: load(dense_mib << 20),
        expert: load(expert_kib << 10),
        shape: None,
        memory,
        operations: 12,
        tensors: tensors.into(),
    };
    let of_vocabulary = |dtype| Load::new([MatrixOutline::new(dtype, 150_000, 2048)]);
    let output = of_vocabulary(DType::Q6_K);
    let buffers = BufferSizes::without_attention(2048, vec![2048, 8192, 8192, 8192], 512, layers, top_k);
    Outline {
        name: "model".into(),
        layers: vec![layer; layers],
        output,
        embedding_bytes: of_vocabulary(DType::Q4_K).bytes,
        ngram_table_bytes: 0,
        is_tied: false,
        is_in_ram: false,
        has_expert_files: true,
        experts_are_reordered: false,
        experts,
        top_k,
        trained_context: 1 << 17,
        buffers,
        drafts: DraftOutline::default(),
    }
}

/// 20 GiB, like Qwen3.5-35B-A3B in Q4_K_M.
fn medium() -> Outline {
    outline(40, 32, [256, 8], 1900)
}

/// 93 GB, with 2,200 MiB of experts for a token, like GLM-5.3-Flash in IQ1_S.
fn large() -> Outline {
    outline(44, 160, [288, 8], 6400)
}

fn machine(free_mib: u64, read: f64, link: f64) -> Vec<Described> {
    let device = |id: &str, kind, free: u64, speeds| {
        let mut info = DeviceInfo::new(id, id, kind);
        (info.memory, info.free_memory) = (Some(free << 20), Some(free << 20));
        Described {
            info,
            speeds,
            by_type: TypeSpeeds::default(),
            declined: Vec::new(),
            cannot_save: false,
            cannot_copy: false,
            lock_limit: None,
            disk: Disk::nominal(Default::default()),
            ram_for_requests: 0,
        }
    };
    let gpu = Speeds { read, link, contended_link: 0.9 * link, ..Speeds::GPU };
    vec![
        device("cpu", DeviceKind::Cpu, 120 << 10, Speeds { read: 50e9, ..Speeds::HOST }),
        device("gpu0", DeviceKind::Discrete, free_mib, gpu),
    ]
}

fn plan(outline: Outline, devices: &[Described], adjust: impl Fn(&mut Options)) -> Result<Plan, String> {
    let mut options = Options::default();
    adjust(&mut options);
    Plan::choose(outline, devices, &options).map_err(|error| error.to_string())
}

fn speed(plan: &Plan, placement: &str) -> f64 {
    plan.alternatives.iter().find(|alternative| alternative.placement == placement).unwrap().predicted_decode_ts
}

fn places(plan: &Plan) -> String {
    plan.layout.placement.layers.iter().map(|place| format!("{}{} ", place.device, place.experts)).collect()
}

#[track_caller]
fn assert_warns(plan: &Plan, parts: &[&str]) {
    assert!(plan.warnings.iter().any(|warning| parts.iter().all(|part| warning.contains(part))), "{:?}", plan.warnings);
}

#[test]
fn a_12_gb_card_keeps_experts_on_the_cpu_and_stays_under_its_budget() {
    let plan = plan(medium(), &machine(11_300, 400e9, 20e9), |_| ()).unwrap();
    assert_eq!(places(&plan), "10 ".repeat(40));
    assert!((10_400.0..=11_300.0 - 768.0).contains(&plan.memory()[1].total_mib), "{:?}", plan.memory());
    assert!(speed(&plan, "experts on the CPU") > speed(&plan, "split by layers") && plan.warnings.is_empty());
}

#[test]
fn a_narrow_link_is_not_waited_for_and_a_cache_too_large_is_refused() {
    let devices = machine(16_311, 380e9, 6.8e9);
    assert_eq!(plan(large(), &devices, |_| ()).unwrap().on_miss(), OnMiss::Cpu);

    let mut model = large();
    let cached = |model: &Outline, mib: u64| {
        plan(model.clone(), &devices, |options| {
            (options.cache, options.context, options.micro_batch) =
                (Some(CacheBudget::Bytes(mib << 20)), Some(4096), Some(512));
        })
    };
    let used = cached(&model, 6600).unwrap().layout.footprints[1];
    model.output.bytes += (8487 << 20) - (used.total() - used.cache);
    let refusal = cached(&model, 8800).unwrap_err();
    // 16,311 free, less the margin of 768 and the model's 8,487.
    assert!(
        ["8800 MiB", "8487 MiB", "--moe-cache-mib 7056 at most"].iter().all(|part| refusal.contains(part)),
        "{refusal}"
    );
    assert!(cached(&model, 7056).is_ok());
}

#[test]
fn experts_that_cannot_stay_mapped_must_fit_in_ram() {
    let mut devices = machine(11_300, 400e9, 20e9);
    devices[0].info.memory = Some(16 << 30);
    devices[0].info.free_memory = Some(12 << 30);
    assert_warns(&plan(large(), &devices, |_| ()).unwrap(), &["read from disk"]);
    let refusal = plan(Outline { experts_are_reordered: true, ..large() }, &devices, |_| ()).unwrap_err();
    assert!(refusal.contains("cannot stay mapped") && refusal.contains("GGUF"), "{refusal}");
}

#[test]
fn the_ngram_table_may_be_sent_to_the_cpu_where_it_is() {
    let warnings = |device: &str| {
        let model = Outline { ngram_table_bytes: 1 << 30, ..medium() };
        let rule = ("per_layer_token_embd".to_owned(), device.to_owned());
        let plan = plan(model, &machine(11_300, 400e9, 20e9), |options| {
            options.tensor_overrides = vec![rule.clone()];
        });
        plan.unwrap().warnings.into_iter().filter(|warning| warning.contains("-ot")).collect::<Vec<_>>()
    };
    assert_eq!(warnings("CPU"), [""; 0]);
    assert_eq!(warnings("gpu0"), ["-ot cannot move the n-gram table, which is looked up on the CPU"]);
}

#[test]
fn a_wide_link_gets_the_cache_and_a_share_of_the_misses() {
    let plan = plan(large(), &machine(23_500, 850e9, 24e9), |_| ()).unwrap();
    assert!(plan.cache().bytes() > 12 << 30 && speed(&plan, "expert cache") > 1.3 * speed(&plan, "experts on the CPU"));
    assert!(matches!(plan.on_miss(), OnMiss::Split(0.25..0.4)) && plan.micro_batch() > 512, "{plan}");
}

#[test]
fn a_prediction_is_the_sum_worked_out_by_hand() {
    let mut model = outline(2, 100, [16, 4], 10 << 10);
    model.output = Load::default();
    for layer in &mut model.layers {
        layer.memory = Memory::default();
    }
    let plan = plan(model, &machine(9000, 400e9, 8e9), |_| ()).unwrap();
    // Each layer: dense weights on the GPU, 16 operations, four experts on the CPU, and a wait. Then one more wait.
    let seconds = 2.0 * (100.0 * MIB / 400e9 + 16.0 * 5e-6 + 40.0 * MIB / 50e9 + 50e-6) + 50e-6;
    assert!((speed(&plan, "experts on the CPU") * seconds - 1.0).abs() < 1e-9);
    assert_eq!(places(&plan), "11 11 ");
}

#[test]
fn a_cached_layer_waits_for_its_slower_side_and_pays_for_uploads() {
    let mut model = outline(2, 100, [16, 2], 10 << 10);
    model.output = Load::default();
    for layer in &mut model.layers {
        layer.memory = Memory::default();
    }
    let seconds = |uploads| {
        let plan = plan(model.clone(), &machine(9000, 400e9, 10e9), |options| {
            options.cache = Some(CacheBudget::Bytes(80 << 20));
            options.on_miss = Some(OnMiss::Cpu);
            options.uploads = uploads;
        });
        plan.unwrap().alternatives.iter().find(|alternative| alternative.chosen).unwrap().predicted_decode_ts.recip()
    };
    // A quarter of the experts is cached, so half hit. Of four layers one misses twice, two once, and one never.
    let on_cpu = 10.0 * MIB / 50e9;
    let on_gpu = 10.0 * MIB / 400e9;
    let experts = (2.0 * on_cpu + 2.0 * on_cpu + 2.0 * on_gpu) / 4.0;
    let without_uploads = 2.0 * (100.0 * MIB / 400e9 + 16.0 * 5e-6 + experts + 50e-6) + 50e-6;
    assert!((seconds(Uploads::Bytes(0)) / without_uploads - 1.0).abs() < 1e-9);
    // Side by side, CPU and link keep nine tenths of their rates. Three layers in four upload beside a miss.
    let lost = 0.75 * (2.0 * MIB / 10e9) / 9.0;
    assert!((seconds(Uploads::Bytes(2 << 20)) / (without_uploads + lost) - 1.0).abs() < 1e-9);
}

#[test]
fn no_budget_is_overflowed_and_the_choice_never_loses_to_cmoe() {
    for (free, link) in (400..30_000).step_by(930).flat_map(|free| [(free, 1e9), (free, 40e9)]) {
        let plan = plan(medium(), &machine(free, 400e9, link), |_| ()).unwrap();
        let chosen = plan.alternatives.iter().find(|alternative| alternative.chosen).unwrap();
        assert!(plan.alternatives.iter().all(|other| other.predicted_decode_ts <= chosen.predicted_decode_ts));
        assert!(plan.memory()[1..].iter().all(|gpu| gpu.total_mib + gpu.margin_mib <= free as f64), "{free}");
    }
}

#[test]
fn flags_are_kept_gain_no_cache_and_are_refused_with_what_would_fit() {
    let devices = machine(11_300, 400e9, 20e9);
    assert_eq!(plan(medium(), &devices, |options| options.cpu_expert_layers = Some(99)).unwrap().cache().slots(), 0);
    let refusal = plan(medium(), &devices, |options| options.gpu_layers = Some(99)).unwrap_err();
    let after = |flag: &str| refusal.split(flag).nth(1).unwrap().split(' ').next().unwrap().parse::<usize>().unwrap();
    let fits = |layers, experts| {
        plan(medium(), &devices, |options| {
            (options.gpu_layers, options.cpu_expert_layers, options.micro_batch, options.context) =
                (Some(layers), Some(experts), Some(512), Some(4096))
        })
    };
    assert!(
        fits(after("-ngl ") + 1, 0).is_err()
            && fits(99, after("-ncmoe ") - 1).is_err()
            && fits(99, after("-ncmoe ")).is_ok()
    );
    assert_warns(&fits(after("-ngl "), 0).unwrap(), &["layers are on the CPU", "times as fast", "-cmoe"]);
    assert!(
        plan(medium(), &devices, |options| (options.gpu_layers, options.device_bytes) = (Some(99), Some(30 << 30)))
            .is_ok()
    );
}

#[test]
fn the_context_shrinks_before_a_dense_layer_leaves_the_gpu() {
    let plan = plan(medium(), &machine(9000, 400e9, 20e9), |options| options.device_bytes = Some(1700 << 20)).unwrap();
    assert_eq!((places(&plan), plan.context(), plan.micro_batch()), ("10 ".repeat(40), 2048, 128));
}

#[test]
fn a_small_card_gets_small_scratch_and_auto_means_the_default() {
    let devices = machine(9000, 400e9, 20e9);
    let small = plan(medium(), &devices, |options| {
        (options.device, options.device_bytes) = (Some("gpu0".into()), Some(280 << 20))
    })
    .unwrap();
    assert_eq!((small.layout.placement.output, small.micro_batch()), (1, 32));
    let fitting =
        plan(outline(3, 32, [8, 2], 1000), &devices, |options| options.cache = Some(CacheBudget::Auto)).unwrap();
    assert_eq!((places(&fitting), fitting.warnings.len()), ("11 11 11 ".into(), 0));
    assert!(plan(medium(), &devices[..1], |options| options.context = Some(1 << 24)).unwrap_err().contains("of RAM"));
}

#[test]
fn a_slow_gpu_is_used_only_when_it_is_named() {
    let devices = machine(9000, 10e9, 10e9);
    let unnamed = plan(medium(), &devices, |_| ()).unwrap();
    assert_eq!(unnamed.devices()[0].id, "cpu");
    assert_warns(&unnamed, &["-dev gpu0"]);
    let named = plan(medium(), &devices, |options| options.device = Some("gpu0".into())).unwrap();
    assert!(named.memory()[1].total_mib > 8000.0);
    assert_warns(&named, &["CPU alone", "times as fast"]);
}

#[test]
fn what_is_unknown_or_too_small_is_said() {
    let mut devices = machine(9000, 400e9, 20e9);
    let lru = plan(large(), &devices, |options| {
        options.policy = Registry::builtin().resolve("lru").ok();
        (options.cache, options.device_bytes) = (Some(CacheBudget::Bytes(1000 << 20)), Some(16 << 30));
    });
    assert_warns(&lru.unwrap(), &["below one token's 2200 MiB", "--cache-policy default"]);

    (devices[0].info.free_memory, devices[1].info.free_memory) = (Some(8 << 30), None);
    let blind = plan(medium(), &devices, |_| ()).unwrap();
    assert!(blind.memory()[1].total_mib <= 2048.0 && !blind.repack);
    assert_warns(&blind, &["--vram-mib"]);
    assert_warns(&blind, &["RAM", "times slower"]);
}

#[test]
fn several_gpus_each_get_their_share_and_a_cache_of_their_own() {
    let mut devices = machine(8000, 400e9, 20e9);
    devices.push(machine(4000, 400e9, 20e9).remove(1));
    devices[2].info.id = "gpu1".into();
    let plan = plan(medium(), &devices, |options| options.split = vec![3.0, 1.0]).unwrap();
    assert_eq!(places(&plan), "10 ".repeat(31) + &"20 ".repeat(9));
    assert_eq!(plan.cache().pools().iter().map(|pool| pool.layers.len()).collect::<Vec<_>>(), [31, 9]);
    assert!(plan.memory()[1..].iter().all(|gpu| gpu.cache_mib > 1000.0 && Some(gpu.total_mib) <= gpu.usable_mib));
}

#[test]
fn tensors_are_placed_by_name() {
    let placed = |rules: &[(&str, &str)]| {
        plan(outline(3, 32, [8, 2], 1000), &machine(9000, 400e9, 20e9), |options| {
            options.tensor_overrides = rules.iter().map(|&(pattern, device)| (pattern.into(), device.into())).collect();
        })
    };
    assert_eq!(places(&placed(&[(r"blk\.1\..*exps", "GPU0"), ("exps", "CPU")]).unwrap()), "10 11 10 ");
    assert_eq!(places(&placed(&[(r"blk\.0\.", "CPU")]).unwrap()), "00 11 11 ");
    assert_eq!(places(&placed(&[(r"blk\.(?!1\.).*exps", "CPU")]).unwrap()), "10 11 10 ");
    let foreign = placed(&[(r"blk\.1\..*exps", "CUDA3"), ("exps", "CUDA_Host")]).unwrap();
    assert_eq!(places(&foreign), "10 11 10 ");
    assert_warns(&foreign, &["CUDA3", "each layer's own GPU"]);
    let divided = placed(&[(r"blk\.2\.ffn_.*", "CPU"), ("nothing", "CPU")]).unwrap();
    assert_eq!(places(&divided), "11 11 10 ");
    assert_warns(&divided, &["divides", "1 layers"]);
    assert_warns(&divided, &["nothing matches no"]);
    assert!(
        placed(&[("(", "CPU")]).unwrap_err().contains("-ot (")
            && placed(&[("exps", "gpu7")]).unwrap_err().contains("cpu, gpu0")
    );
}

/// 37 GB, like Qwen3.5-35B-A3B in Q8_0.
fn thirty_seven_gb() -> Outline {
    outline(40, 40, [256, 8], 3340)
}

/// A 23,000 MiB card, in a machine of 128 GiB of which this much is available.
fn with_ram(available_mib: u64) -> Vec<Described> {
    let mut devices = machine(23_000, 850e9, 24e9);
    devices[HOST].info.memory = Some(128 << 10 << 20);
    devices[HOST].info.free_memory = Some(available_mib << 20);
    devices
}

fn chosen(plan: &Plan) -> &'static str {
    plan.alternatives.iter().find(|alternative| alternative.chosen).unwrap().placement
}

fn roomy(options: &mut Options) {
    options.default_context = 32_768;
}

#[test]
fn experts_live_on_the_gpu_where_ram_cannot_hold_them_all_for_a_cache() {
    let ample = plan(thirty_seven_gb(), &with_ram(60_000), roomy).unwrap();
    assert_eq!(chosen(&ample), "expert cache");

    let devices = with_ram(22_000);
    let short = plan(thirty_seven_gb(), &devices, roomy).unwrap();
    assert_eq!(chosen(&short), "some experts on the CPU");
    assert!(short.memory()[HOST].total_mib < 22_000.0 && short.context() == 32_768, "{short}");
    assert!(short.repack && short.warnings.is_empty(), "{:?}", short.warnings);
    assert!(speed(&short, "expert cache") < speed(&short, "some experts on the CPU"));

    let by_hand = plan(thirty_seven_gb(), &devices, |options| options.cpu_expert_layers = Some(99)).unwrap();
    assert_eq!(places(&by_hand), "10 ".repeat(40));
    assert_warns(&by_hand, &["22000 MiB of RAM", "-ncmoe", "would fit"]);
}

#[test]
fn where_nothing_fits_in_ram_the_least_is_read_from_disk() {
    let plan = plan(thirty_seven_gb(), &with_ram(8000), roomy).unwrap();
    assert_eq!(chosen(&plan), "some experts on the CPU");
    assert!(!plan.repack);
    assert_warns(&plan, &["8000 MiB of RAM", "times slower", "smaller file"]);
}

#[test]
fn with_more_ram_a_plan_that_fitted_never_stops_fitting() {
    let fits = |mib| plan(thirty_seven_gb(), &with_ram(mib), roomy).unwrap().warnings.is_empty();
    let fitting: Vec<bool> = (12_000..40_000).step_by(700).map(fits).collect();
    assert!(fitting.is_sorted() && !fitting[0] && fitting[6], "{fitting:?}");
}

#[test]
fn a_slow_gpu_is_used_unasked_if_only_then_the_model_fits_in_ram() {
    let mut devices = machine(9000, 10e9, 10e9);
    devices[HOST].info.free_memory = Some(19_000 << 20);
    let plan = plan(medium(), &devices, |_| ()).unwrap();
    assert!(plan.devices()[0].id == "gpu0" && plan.repack, "{plan}");
}

#[test]
fn an_integrated_gpu_spares_no_ram_unless_its_memory_is_set_aside() {
    // The model takes 20,685 MiB, of which the GPU could hold about 8,000.
    let mut devices = machine(9000, 400e9, 20e9);
    devices[HOST].info.free_memory = Some(16_000 << 20);
    devices[1].info.kind = DeviceKind::Integrated;
    let sharing = plan(medium(), &devices, |_| ()).unwrap();
    assert!(!sharing.repack);
    assert_warns(&sharing, &["integrated GPU", "16000 MiB of RAM", "--vram-mib"]);

    // The CPU alone takes about 20,840 MiB. The GPU would add its own scratch, and the whole context at once.
    let mut nearly_enough = devices.clone();
    nearly_enough[HOST].info.free_memory = Some(20_900 << 20);
    assert_warns(&plan(medium(), &nearly_enough, |_| ()).unwrap(), &["gpu0 is not used", "fits in RAM only"]);

    let named = plan(medium(), &devices, |options| options.device_bytes = Some(8000 << 20)).unwrap();
    assert!(named.repack && named.warnings.is_empty(), "{named}");

    devices[HOST].info.memory = Some(18_000 << 20);
    devices[1].info.memory = Some(32_000 << 20);
    let set_aside = plan(medium(), &devices, |_| ()).unwrap();
    assert!(set_aside.repack && set_aside.warnings.is_empty(), "{set_aside}");
}

#[test]
fn a_model_that_fits_the_gpu_whole_stays_there_under_a_longer_default_context() {
    // 20,520 MiB of weights and about 150 of scratch leave room for 16,384 positions of 40 KiB, but not for 24,576.
    let plan = plan(medium(), &machine(24_000, 850e9, 24e9), |options| {
        roomy(options);
        options.device_bytes = Some(21_500 << 20);
    });
    let plan = plan.unwrap();
    assert_eq!(places(&plan), "11 ".repeat(40));
    assert_eq!(plan.context(), 16_384);
    assert_eq!(plan.micro_batch(), 512);
}

#[test]
fn the_summary_says_where_the_context_came_from() {
    let devices = machine(11_300, 400e9, 20e9);
    let summary = |model, adjust: fn(&mut Options)| plan(model, &devices, adjust).unwrap().to_string();
    assert!(summary(medium(), |_| ()).contains("context 4096 (the default; -c sets it)\n"));
    assert!(summary(medium(), roomy).contains("context 32768 (the default; -c sets it)\n"));
    assert!(summary(medium(), |options| options.context = Some(777)).contains("context 777\n"));
    let short = Outline { trained_context: 8000, ..medium() };
    assert!(summary(short, roomy).contains("context 8000 (the model's limit; -c sets it)\n"));

    // 1,520 MiB of weights and about 190 of scratch leave room for 16,384 positions of 40 KiB, but not for 24,576.
    let small_card = summary(medium(), |options| {
        roomy(options);
        options.device_bytes = Some(2500 << 20);
    });
    assert!(small_card.contains("context 16384 (shrunk from 32768 to fit; -c sets it)\n"), "{small_card}");
}

#[test]
fn a_longer_default_context_costs_no_option_and_no_layer() {
    let flags: [fn(&mut Options); 7] = [
        |_| (),
        |options| options.gpu_layers = Some(99),
        |options| options.gpu_layers = Some(9),
        |options| options.cpu_expert_layers = Some(34),
        |options| options.cache = Some(CacheBudget::Bytes(2000 << 20)),
        |options| options.micro_batch = Some(8192),
        |options| options.tensor_overrides = vec![("exps".into(), "CPU".into())],
    ];
    let on_gpu = |plan: &Plan| plan.layout.placement.layers.iter().filter(|place| place.device != HOST).count();
    for free in [600, 1500, 2400, 3000, 4800, 5400, 6000, 22_000, 23_000] {
        let devices = machine(free, 400e9, 20e9);
        for (case, adjust) in flags.into_iter().enumerate() {
            let Ok(modest) = plan(medium(), &devices, adjust) else { continue };
            let longer = plan(medium(), &devices, |options| {
                adjust(options);
                roomy(options);
            });
            let longer = longer.unwrap_or_else(|refusal| panic!("{free} MiB, case {case}: {refusal}"));
            assert!(longer.context() >= modest.context() && on_gpu(&longer) >= on_gpu(&modest), "{modest}\n{longer}");
        }
    }
}

#[test]
fn a_default_context_keeps_within_an_assumed_budget() {
    let mut devices = machine(9000, 400e9, 20e9);
    devices[1].info.free_memory = None;
    let plan = plan(medium(), &devices, |options| {
        roomy(options);
        options.gpu_layers = Some(99);
    });
    assert!(plan.unwrap().context() <= MODEST_CONTEXT);
}

#[test]
fn the_default_context_shrinks_to_what_ram_holds() {
    let context = |available_mib: u64| plan(medium(), &with_ram(available_mib)[..1], roomy).unwrap().context();
    // Weights and scratch take about 20,840 MiB, and 1,024 positions take 40.
    assert_eq!([30_000, 21_600, 20_900].map(context), [32_768, 16_384, 4096]);
    // Mapped weights leave a quarter of the RAM to the context.
    assert_eq!([16_000, 2000].map(context), [32_768, 12_288]);

    // On the GPU the context takes the place of experts, which then need RAM.
    let squeezed = plan(thirty_seven_gb(), &with_ram(15_500), roomy).unwrap();
    assert!(squeezed.context() < 32_768 && squeezed.warnings.is_empty(), "{squeezed}");
}

#[test]
fn mlock_says_what_keeps_it_from_locking() {
    let locked = |devices: &[Described]| {
        plan(medium(), &devices[..1], |options| {
            options.lock_memory = true;
            options.load_mode = LoadMode::Copied;
        })
        .unwrap()
    };
    let mut devices = with_ram(60_000);
    assert!(locked(&devices).warnings.is_empty());
    devices[HOST].lock_limit = Some(64 << 20);
    // 19,000 MiB of experts, 1,280 of dense layers, 240 of output and 165 of embeddings.
    assert_warns(&locked(&devices), &["--mlock needs 20685 MiB", "RLIMIT_MEMLOCK is 64 MiB", "ulimit -l"]);

    let too_large = locked(&with_ram(8000));
    assert_eq!(too_large.locking, Locking::Off);
    assert_warns(&too_large, &["--mlock has no effect"]);
}

#[test]
fn an_ngram_table_takes_ram_only_if_all_else_leaves_room_and_changes_no_choice() {
    let with_table = |gib: u64| {
        let outline = Outline { ngram_table_bytes: gib << 30, ..medium() };
        plan(outline, &machine(12 << 10, 400e9, 20e9), |_| ()).unwrap()
    };
    // Of 120 GiB, a tenth is left to other programs and about 19 go to the experts.
    let [none, small, large] = [0, 27, 95].map(with_table);
    assert_eq!([&none, &small, &large].map(|plan| plan.ngram_table_in_ram), [false, true, false]);
    assert_eq!(small.memory()[0].weights_mib, none.memory()[0].weights_mib + 27.0 * 1024.0);
    assert_eq!(large.memory()[0].weights_mib, none.memory()[0].weights_mib);
    assert!(large.to_string().contains("on disk, since RAM has no room") && large.repack);
    assert_eq!([large.cache().slots(), small.cache().slots()], [none.cache().slots(); 2]);
}
