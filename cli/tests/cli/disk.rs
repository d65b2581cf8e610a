//! `--ram-cache-mib` and the options that go with it. The tiny model has 24 experts, and a token uses 9.

use hotseat_test_models::{EXPERT_BYTES, EXPERTS, LAYERS, TOP_K};
use serde_json::Value;

use crate::{Bench, read_json};

/// The option for a RAM cache of so many of the tiny model's experts.
pub(crate) fn ram_cache(slots: usize) -> String {
    format!("--ram-cache-mib {}", mib_of(slots))
}

fn mib_of(experts: usize) -> f64 {
    (experts * EXPERT_BYTES) as f64 / 1048576.0
}

fn count(value: &Value) -> usize {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no count")) as usize
}

#[test]
fn a_plan_goes_by_the_disk_that_was_measured_once() {
    let mut bench = Bench::new();
    let line = format!("plan -m . -dev cpu -t 1 {} --disk-reads ordinary", ram_cache(6));
    let nominal = bench.run(&format!("{line} --deterministic")).out;
    assert!(nominal.contains("caches 6 of 24 experts") && nominal.contains("ordinary reads at 3.00 GB/s (assumed)"));
    assert!(!bench.path("cache").exists(), "something was measured");

    let tier = bench.json(&format!("{line} -o json"))["disk_tier"].take();
    assert!(tier["is_disk_measured"] == true && tier["assumed_hit_rate"] == 0.5, "{tier}");
    let records = bench.path("cache/calibration").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let path = records.into_iter().find(|path| read_json(path).get("disk").is_some()).unwrap();
    let mut record = read_json(&path);
    record["speed"]["bytes_per_second_beside_cpu"] = EXPERT_BYTES.into();
    record["speed"]["why_ordinary"] = "of the weather".into();
    std::fs::write(&path, record.to_string()).unwrap();
    // Half of a token's experts are read, at one a second.
    let slowed = bench.json(&format!("{line} -o json"));
    let speed = slowed["placements"][0]["predicted_decode_ts"].as_f64().unwrap();
    assert!((speed * 4.5 - 1.0).abs() < 0.05, "{speed}");
    assert!(bench.run(&line).out.contains("from the page cache, since of the weather"));

    record["version"] = 99.into();
    std::fs::write(&path, record.to_string()).unwrap();
    assert!(bench.json(&format!("{line} -o json"))["disk_tier"]["why_ordinary"].is_null());

    // No folder can be made inside a file.
    bench.environment.push(("HOTSEAT_CACHE", bench.path("config.json/cache").display().to_string()));
    assert!(bench.run(&format!("run -m . -dev cpu -t 1 -p hi -n 2 {}", ram_cache(6))).err.contains("(measured)"));
}

#[test]
fn a_run_says_what_each_tier_held_and_a_replay_counts_the_same_reads() {
    let bench = Bench::new();
    let line = "run -m . -dev cpu -t 1 -p hi -n 30 -s 4 --ignore-eos --spec-type none";
    let want = bench.run(&format!("{line} --load-mode mmap")).out;
    // The look-ahead that the default needs is computed for the RAM cache's sake alone.
    for policy in ["lru", "default"] {
        let options = format!("{} --ram-cache-policy {policy} --stats s.json --trace t.jsonl", ram_cache(12));
        let done = bench.run(&format!("{line} {options}"));
        assert_eq!(done.out, want);
        let stats = read_json(&bench.path("s.json"));
        let decode = &stats["decode"];
        let needed = 29 * LAYERS * TOP_K;
        assert_eq!(count(&decode["ram_hits"]) + count(&decode["ram_misses"]), needed);
        assert_eq!(stats["disk_tier"]["slots"], 12);
        let in_ram = 100.0 * count(&decode["ram_hits"]) as f64 / needed as f64;
        for part in [format!("needed, {in_ram:.1}% in RAM"), format!("decode read {} experts", decode["disk_reads"])] {
            assert!(done.err.contains(&part), "{part}: {}", done.err);
        }

        let replay = format!("compare t.jsonl --policies lru --sizes 0 --ram-sizes {}MiB", mib_of(12));
        let rows = bench.json(&format!("{replay} --ram-cache-policy {policy} -o json"));
        assert_eq!(rows[0]["disk_reads"], decode["disk_reads"], "{policy}");
    }
}

#[test]
fn bench_sweeps_sizes_and_policies_and_fills_the_cache_or_says_that_it_is_cold() {
    let sizes = format!("0,{}", mib_of(LAYERS * EXPERTS));
    let options = format!("--ram-cache-mib {sizes} --ram-cache-policy lru,slru");
    let rows = Bench::new().json(&format!("bench -m . -dev cpu -t 1 -p 0 -n 2 -r 2 {options} -o json"));
    let [none, _, _, all] = rows.as_array().unwrap().as_slice() else { panic!("{rows}") };
    assert_eq!(count(&none["disk_reads"]), 4 * LAYERS * TOP_K);
    assert_eq!(count(&none["disk_bytes"]), 4 * LAYERS * TOP_K * EXPERT_BYTES);
    assert!(none["ram_hit_rate"] == 0.0 && none["caveats"] == "", "{none}");
    assert!(all["ram_policy"].as_str().unwrap().starts_with("slru") && all["ram_hit_rate"].as_f64() > Some(0.0));
    assert!(all["caveats"] == "" && all["disk_reads"] == 0, "{all}");

    let line = format!("bench -m . -dev cpu -t 1 -p 8 -n 0 -r 1 --ram-cache-mib {} -o json", mib_of(LAYERS * EXPERTS));
    assert_eq!(Bench::new().json(&line)[0]["disk_reads"], 0, "a prompt is timed with a warm cache too");
    assert_eq!(Bench::new().json(&format!("{line} --no-warmup"))[0]["caveats"], "no warm-up, cold RAM cache");
}

#[test]
fn the_default_policy_does_without_a_look_ahead_that_a_forced_routing_lacks() {
    let bench = Bench::new();
    bench.run("run -m . -dev cpu -t 1 -p hi -n 9 --ignore-eos --trace t.jsonl");
    let line = format!("bench -m . -dev cpu -t 1 -p 0 -n 4 -r 1 --routing t.jsonl {}", ram_cache(12));
    let row = bench.json(&format!("{line} -o json"))[0].take();
    assert_eq!(count(&row["disk_reads"]), count(&row["ram_misses"]), "something was prefetched");
    bench.assert_refused(&format!("{line} --ram-cache-policy mixtral-offloading"), 1, "--signals look-ahead");
}

#[test]
fn a_mistake_gets_its_cause_and_an_idle_option_a_warning() {
    let mut bench = Bench::new();
    for (options, status, cause) in [
        ("--ram-cache-mib lots", 2, "or auto"),
        ("--ram-cache-policy lur", 2, "pinned"),
        ("--ram-cache-policy belady", 2, "belady"),
        ("--ram-cache-mib 1 --load-mode mmap", 1, "leave one of the two out"),
    ] {
        bench.assert_refused(&format!("run -m . -dev cpu -p a {options}"), status, cause);
    }
    bench.environment.push(("LLAMA_ARG_RAM_CACHE_POLICY", "lru".into()));
    let warnings = bench.run("plan -m . -dev cpu --deterministic").err;
    assert!(warnings.contains("--ram-cache-policy has no effect, since all experts are kept in RAM"), "{warnings}");
}
