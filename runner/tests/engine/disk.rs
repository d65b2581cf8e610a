//! Experts that stay on disk, with RAM as their cache.

use std::fs::File;
use std::path::Path;

use hotseat_cache_policies::Input;
use hotseat_runner::{Counters, DiskReads, RamCacheSize, Runner};
use hotseat_test_models::{EXPERTS, LAYERS, TOP_K};

use crate::together::take_turns;
use crate::*;

/// The same options, with this many experts in RAM.
fn on_disk(mut options: Options, slots: usize, policy_name: &str) -> Options {
    options.ram_cache = RamCacheSize::Bytes((slots * EXPERT_BYTES) as u64);
    options.ram_policy = Some(policy(policy_name));
    options
}

/// The files must outlive it.
fn open(path: &Path, options: &Options) -> Engine {
    Engine::load(&Checkpoint::open(path).unwrap(), &plugins(), options).unwrap()
}

/// A prompt, some decoded tokens, and another prompt.
fn converse(engine: &mut Engine) -> Logits {
    let mut logits = score(engine, &text()[..12]);
    logits.extend(text()[12..30].iter().map(|&token| engine.decode(token).unwrap().to_vec1().unwrap()));
    logits.extend(score(engine, &text()[30..]));
    logits
}

/// Two sequences in steps of every kind.
fn in_turns(path: &Path, mut options: Options) -> ([Logits; 2], Counters) {
    options.micro_batch = Some(16);
    options.sequences = 2;
    let mut runner = Runner::load(&Checkpoint::open(path).unwrap(), &plugins(), &options).unwrap();
    (take_turns(&mut runner), runner.stats().decode)
}

#[test]
fn no_policy_or_size_changes_a_bit_of_the_logits() {
    let folder = TinyModel::mixtral().save();
    let (want, _) = in_turns(folder.path(), options("cpu", 16));
    let registry = Registry::builtin();
    let live = registry.kinds().iter().filter(|kind| !kind.needs(Input::Future));
    for (name, slots) in live.map(|kind| (kind.name(), 9)).chain([("lru", 0), ("lru", TOP_K), ("lru", 99)]) {
        let (got, counters) = in_turns(folder.path(), on_disk(options("cpu", 16), slots, name));
        assert!(got == want, "{name} with {slots} slots");
        assert_eq!(counters.ram_hits + counters.ram_misses, counters.accesses, "{name}");
        assert!(counters.disk_reads >= counters.ram_misses && counters.disk_bytes > 0, "{name}: {counters:?}");
    }
}

#[test]
fn reordered_biased_and_scaled_experts_give_the_same_bits_in_both_formats_and_both_ways_of_reading() {
    for family in ["gpt_oss", "gemma4_text", "qwen3_5_moe_text", "deepseek_v3"] {
        let (model, _) = TinyModel::recorded(family);
        let folder = model.save();
        let gguf = model.save_gguf();
        for (path, disk_reads) in [(folder.path(), DiskReads::Auto), (gguf.path(), DiskReads::Ordinary)] {
            let mut from_disk = on_disk(options("cpu", 16), 4, "lru");
            from_disk.disk_reads = disk_reads;
            let mut engine = open(path, &from_disk);
            assert!(converse(&mut engine) == converse(&mut open(path, &options("cpu", 16))), "{family}");
            assert!(engine.stats().decode.disk_bytes > 0, "{family}");
        }
    }
}

#[test]
fn a_prompt_reads_each_absent_expert_once_and_leaves_the_cache_as_it_was() {
    let folder = TinyModel::mixtral().save();
    let mut engine = open(folder.path(), &on_disk(options("cpu", 64), 10, "lru"));
    engine.prefill(&text()).unwrap();
    let cold = engine.take_stats().prefill;
    assert_eq!([cold.accesses, cold.disk_reads], [(LAYERS * EXPERTS) as u64; 2]);
    assert_eq!(cold.disk_bytes, (LAYERS * EXPERTS * EXPERT_BYTES) as u64);

    // One token leaves its 9 experts in RAM. They serve the prompt, and are all there afterwards.
    let reads_of_one_token = |engine: &mut Engine| {
        engine.truncate(0);
        engine.decode(5).unwrap();
        engine.take_stats().decode.disk_reads
    };
    assert_eq!(reads_of_one_token(&mut engine), 9);
    engine.truncate(0);
    engine.prefill(&text()).unwrap();
    let warm = engine.take_stats().prefill;
    assert_eq!([warm.ram_hits, warm.disk_reads, warm.disk_bytes], [9, 15, 15 * EXPERT_BYTES as u64]);
    assert_eq!(reads_of_one_token(&mut engine), 0);
    engine.reset_cache().unwrap();
    assert_eq!(reads_of_one_token(&mut engine), 9);
}

#[test]
fn three_tiers_agree_with_the_cpu_and_read_nothing_uncounted() {
    let folder = TinyModel::mixtral().save();
    let (want, _) = in_turns(folder.path(), options("cpu", 16));
    for gpu in gpus() {
        for (device_policy, ram_policy, ram_slots, on_miss, gpu_layers) in [
            ("lru", "lru", 6, OnMiss::Cpu, 99),
            ("default", "pinned", 4, OnMiss::Cpu, 99),
            ("mixtral-offloading", "mixtral-offloading", 9, OnMiss::Split(0.5), 99),
            ("pinned", "lru", 0, OnMiss::Upload, 99),
            ("lru", "lru", 9, OnMiss::Cpu, 3),
        ] {
            let mut options = on_disk(cached(&gpu, 9, device_policy), ram_slots, ram_policy);
            options.on_miss = Some(on_miss);
            options.gpu_layers = Some(gpu_layers);
            // Slow enough that some uploads are late, and have to keep their experts in RAM.
            options.link_limit = Some(EXPERT_BYTES as f64 * 5000.0);
            let (got, counters) = in_turns(folder.path(), options.clone());
            assert_close(&got.concat(), &want.concat(), &options);
            assert!(counters.disk_bytes <= counters.disk_reads * EXPERT_BYTES as u64, "{counters:?} of {options:?}");
            if gpu_layers == 99 {
                assert_eq!(counters.ram_hits + counters.ram_misses, counters.misses, "{options:?}");
            }
        }
    }
}

#[test]
fn a_prompt_streams_from_disk_to_a_gpu() {
    let model = crate::prefill::with_wider_experts(crate::prefill::long_model(), 16);
    let folder = model.save();
    let prompt = crate::prefill::long_text(200);
    let want = score(&mut open(folder.path(), &options("cpu", 256)), &prompt);
    for gpu in gpus() {
        let mut options = on_disk(options(&gpu, 256), 6 * 16, "lru");
        options.stream_from = Some(100);
        options.deterministic = true;
        let mut engine = open(folder.path(), &options);
        engine.decode(5).unwrap();
        engine.truncate(0);
        assert_close(&score(&mut engine, &prompt), &want, &gpu);
        let counters = engine.stats().prefill;
        assert!(counters.uploads > 6, "{counters:?}");
        assert_eq!([counters.ram_hits, counters.disk_reads], [6, 18]);
        assert_eq!(counters.disk_bytes, 18 * 16 * EXPERT_BYTES as u64);
    }
}

#[test]
fn a_saved_state_fills_ram_before_the_first_token() {
    let folder = TinyModel::mixtral().save();
    let options = on_disk(options("cpu", 16), 12, "lru");
    let state = tempfile::NamedTempFile::new().unwrap();
    let mut first = open(folder.path(), &options);
    first.keep_cache_state(None).unwrap();
    first.decode(5).unwrap();
    first.save_cache_state(state.reopen().unwrap()).unwrap();

    let mut second = open(folder.path(), &options);
    second.keep_cache_state(Some(&hotseat_cache_policies::trace::Trace::read(state).unwrap())).unwrap();
    second.decode(5).unwrap();
    let counters = second.stats().decode;
    assert_eq!([counters.ram_hits, counters.disk_reads, counters.disk_bytes], [9, 0, 0]);
}

#[test]
fn a_file_that_changes_fails_the_step_by_name_and_the_engine_goes_on_once_it_is_back() {
    let folder = TinyModel::mixtral().save();
    let path = folder.path().join("model.safetensors");
    let original = std::fs::read(&path).unwrap();
    let modified = path.metadata().unwrap().modified().unwrap();
    let want = converse(&mut open(folder.path(), &options("cpu", 16)));
    for (device, on_miss) in [("cpu", OnMiss::Cpu), ("candle0", OnMiss::Cpu), ("candle0", OnMiss::Split(0.5))] {
        let mut options = on_disk(cached(device, 6, "lru"), 6, "lru");
        options.on_miss = Some(on_miss);
        options.micro_batch = Some(16);
        let mut engine = open(folder.path(), &options);
        File::options().write(true).open(&path).unwrap().set_len(1000).unwrap();
        for error in
            [engine.prefill(&text()).unwrap_err(), engine.decode(5).unwrap_err(), engine.decode(6).unwrap_err()]
        {
            let message = error.to_string();
            assert!(message.contains("model.safetensors") && message.contains(".experts."), "{message}");
        }

        std::fs::write(&path, &original).unwrap();
        File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
        engine.truncate(0);
        assert_close(&converse(&mut engine), &want, device);
    }
}
