//! `compare` with a RAM cache: beside live runs, and on a trace that is short enough to time on paper.

use serde_json::json;

use crate::*;

#[test]
fn a_run_from_disk_replays_count_for_count_and_is_timed_for_the_planned_machine() {
    let bench = Bench::new();
    bench.write("prompts.txt", "one\ntwo\n");
    let engine = "-m . -dev cpu --ram-cache-mib 0.3";
    bench.run(&format!("run {engine} --prompts prompts.txt -n 8 --ignore-eos --stats stats.json --trace t.jsonl"));
    let live = &read_json(&bench.path("stats.json"))["decode"];
    let plan = bench.json(&format!("plan {engine} -o json"));
    bench.write("plan.json", plan.to_string());

    let rows = bench.json("compare t.jsonl --ram-cache-policy recorded --machine-of plan.json -o json");
    let row = &rows[0];
    for count in ["disk_reads", "ram_hits"] {
        assert!(live[count].as_u64() > Some(0) && live[count] == row[count], "{count}: {live}, {row}");
    }
    let disk = plan["disk_tier"]["disk_gb_per_s"].as_f64().unwrap() as f32;
    let machine = row["machine"].as_str().unwrap();
    assert!(machine.starts_with("no GPU") && machine.contains(&format!("disk {disk} GB/s")), "{machine}");
    assert!(bench.run("compare t.jsonl --policies lru").err.contains("--ram-sizes recorded"));
}

/// Three tokens, which use experts 0 and 1, then twice 0 and 2. Each is 1 MB.
fn with_trace() -> Bench {
    let bench = Bench::new();
    let header = json!({"format": "hotseat-trace", "version": 1, "layers": 1, "experts": 4, "top_k": 2, "expert_bytes": [1_000_000]});
    let steps =
        [[0, 1], [0, 2], [0, 2]].map(|experts| json!({"request": 0, "phase": "decode", "experts": [[experts]]}));
    bench.write("t.jsonl", [header].iter().chain(&steps).map(|line| format!("{line}\n")).collect::<String>());
    bench
}

#[test]
fn a_machine_without_a_gpu_waits_for_its_disk() {
    // An expert takes the disk 5 ms and the CPU 2. With 1 ms for the rest, the tokens take 13, 8 and 5.
    let machine =
        "--machine cpu-only --cpu-gbs 0.5 --rest-ms 1 --disk-gbs 0.2 --disk-latency-us 0 --read-overhead-us 0";
    let rows = with_trace().json(&format!("compare t.jsonl --ram-sizes 2 --ram-cache-policy lru {machine} -o json"));
    let want = json!({"policy": "none", "disk_reads": 3, "predicted_ts": 115.385, "predicted_disk_ms": 3.667});
    for (column, value) in want.as_object().unwrap() {
        assert_eq!(&rows[0][column], value, "{column}");
    }
}

#[test]
fn options_that_could_have_no_effect_are_refused() {
    let bench = with_trace();
    for (options, status, cause) in [
        ("--disk-gbs 3", 2, "add --ram-sizes"),
        ("--ram-sizes 2 --ram-cache-mib 2", 2, "leave the first out"),
        ("--ram-sizes 2 --machine cpu-only --link-gbs 3", 2, "no GPU"),
        ("--ram-sizes 2 --machine cpu-only --sizes 2", 1, "no GPU"),
        ("--ram-sizes 2 --ram-policies belady --sizes 2", 1, "below a device cache"),
        ("--ram-sizes 2 --machine-of t.jsonl", 1, "hotseat plan -o json"),
    ] {
        bench.assert_refused(&format!("compare t.jsonl {options}"), status, cause);
    }
    let without_signal = bench.run("compare t.jsonl --ram-sizes 2 --ram-cache-policy default");
    assert!(without_signal.err.contains("--signals look-ahead"), "{}", without_signal.err);
}
