//! `--signals`, the policies that need them, and `compare --batch`.

use serde_json::Value;

use crate::{Bench, read_json};

const RECORD: &str = "compare -m . -dev cpu --prompts prompts.txt -n 6 --ignore-eos --sizes 12 -o json";

fn with_three_prompts() -> Bench {
    let bench = Bench::new();
    bench.write("prompts.txt", "one\ntwo\nthree\n");
    bench
}

fn policies(rows: &Value) -> Vec<&str> {
    rows.as_array().unwrap().iter().map(|row| row["policy"].as_str().unwrap()).collect()
}

#[test]
fn compare_records_signals_on_request_and_otherwise_leaves_their_policies_out_in_one_line() {
    let bench = with_three_prompts();
    let plain = bench.run(&format!("{RECORD} --trace plain.jsonl"));
    let left_out: Vec<&str> = plain.err.lines().filter(|line| line.contains("left out")).collect();
    assert_eq!(
        left_out,
        ["left out: read-ahead, hybrimoe, mixtral-offloading; record with `--signals all` to compare them"]
    );
    bench.assert_refused("compare plain.jsonl --policies hybrimoe", 1, "--signals scores");
    bench.assert_refused("compare plain.jsonl --signals all", 2, "leave it out to replay");

    let with_scores = bench.run(&format!("{RECORD} --signals scores"));
    assert!(with_scores.err.contains("left out: read-ahead, mixtral-offloading; record with `--signals look-ahead`"));
    assert!(policies(&serde_json::from_str(&with_scores.out).unwrap()).contains(&"hybrimoe"));
    // Naming a policy is a request for what it needs.
    assert_eq!(policies(&bench.json(&format!("{RECORD} --policies mixtral-offloading"))), ["mixtral-offloading"]);
}

#[test]
fn a_live_run_of_a_baseline_replays_count_for_count() {
    let bench = with_three_prompts();
    for policy in ["hybrimoe", "mixtral-offloading", "moe-infinity"] {
        let cache = format!("--moe-cache-mib 0.3 --cache-policy {policy} --stats stats.json --trace t.jsonl");
        bench.run(&format!("run -m . -dev cpu --prompts prompts.txt -n 6 --ignore-eos {cache}"));
        let live = &read_json(&bench.path("stats.json"))["decode"];
        let replayed = &bench.json("compare t.jsonl --policies recorded --sizes 0.3MiB -o json")[0];
        for count in ["hits", "misses", "uploads"] {
            assert!(live[count].as_u64() > Some(0) && live[count] == replayed[count], "{policy}: {live}, {replayed}");
        }
    }
}

#[test]
fn a_paced_device_takes_signals_from_a_forced_routing() {
    let bench = with_three_prompts();
    bench.run(&format!("{RECORD} --signals all --trace t.jsonl --policies lru"));
    let line = "bench -m . -dev paced0 -ngl 99 -cmoe --moe-cache-mib 0.3 -p 0 -n 8 -r 1 -o json --stats stats.json";
    bench.run(&format!("{line} --cache-policy mixtral-offloading --routing t.jsonl"));
    assert!(read_json(&bench.path("stats.json"))["decode"]["useful_prefetches"].as_u64() > Some(0));
    bench.run(&format!("{line} --cache-policy hybrimoe --signals all"));
}

#[test]
fn a_batch_makes_joint_steps_and_the_rows_say_so() {
    let bench = with_three_prompts();
    let alone = &bench.json(&format!("{RECORD} --trace t.jsonl --policies lru"))[0];
    assert_eq!(alone.get("batch"), None);
    for option in ["--batch 3", "-np 3"] {
        let row = &bench.json(&format!("compare t.jsonl --policies lru --sizes 12 -o json {option}"))[0];
        assert_eq!(row["batch"], 3);
        assert_eq!(row["steps"].as_u64().unwrap() * 3, alone["steps"]);
        assert!(row["conditions"].as_str().unwrap().contains("a batch of 3"), "{row}");
    }
    assert!(bench.run("compare t.jsonl --policies lru --batch 2").err.contains("a step has 1.5 on average"));
    bench.assert_refused("compare t.jsonl --batch 4", 1, "the trace has 3");
    bench.assert_refused(&format!("{RECORD} --batch 4"), 2, "there are 3 prompts");
}

#[test]
fn the_variables_of_a_server_do_not_batch_a_replay() {
    let mut bench = with_three_prompts();
    bench.environment = vec![("LLAMA_ARG_BATCH", "2".into()), ("LLAMA_ARG_N_PARALLEL", "2".into())];
    assert_eq!(bench.json(&format!("{RECORD} --policies lru"))[0].get("batch"), None);
}
