//! What is timed has not been seen, and the cache is warm. The tiny model has a token for each byte.

use hotseat_test_models::EXPERT_BYTES;
use serde_json::Value;

use super::{BENCH, json_lines};
use crate::Bench;

const ALPHABET: &str = "abcdefghijklmnopqrstuvwxyz";

fn cache_of(experts: usize) -> String {
    format!("--moe-cache-mib {} --deterministic", (experts * EXPERT_BYTES) as f64 / 1048576.0)
}

/// All the text that a trace's steps were fed.
fn fed_text(bench: &Bench) -> String {
    let steps = json_lines(&std::fs::read_to_string(bench.path("t.jsonl")).unwrap());
    let tokens =
        steps.iter().filter(|step| step.contains_key("phase")).flat_map(|step| step["tokens"].as_array().unwrap());
    tokens.map(|token| char::from(token.as_u64().unwrap() as u8)).collect()
}

#[test]
fn the_depth_and_the_warm_up_go_round_the_text_that_is_not_timed() {
    let bench = Bench::new();
    bench.write("text", &ALPHABET[..10]);
    let line = format!("{BENCH} -f text -p 0 -n 3 -d 9 -r 2 --trace t.jsonl -o json");
    assert_eq!(bench.json(&line)[0]["caveats"], "");
    assert_eq!(fed_text(&bench), ["ghijghijg", "hij", "abc", "def"].concat());

    bench.run(&format!("{line} {}", cache_of(6)));
    let fed = fed_text(&bench);
    let untimed = fed.strip_suffix("abcdef").unwrap();
    assert!(untimed.len() >= 9 + 128 && untimed.chars().all(|letter| "ghij".contains(letter)), "{fed}");
}

#[test]
fn a_row_says_when_its_timed_text_was_fed_twice() {
    let bench = Bench::new();
    bench.write("text", &ALPHABET[..10]);
    let rows = bench.json(&format!("{BENCH} -f text -p 4,5,6 -n 4,5 -r 2 -o json"));
    let repeats: Vec<bool> = rows.as_array().unwrap().iter().map(|row| row["caveats"] == "the input repeats").collect();
    assert_eq!(repeats, [false, true, true, false, true]);
}

#[test]
fn a_test_counts_the_same_whatever_ran_before_it() {
    let bench = Bench::new();
    bench.write("text", ALPHABET);
    let line = format!("{BENCH} -f text {} -r 2 -o json", cache_of(12));
    let alone = bench.json(&format!("{line} -p 0 -n 10 -d 30"));
    // The shorter tests are warmed up on text that the last one times.
    let among_others = bench.json(&format!("{line} -p 3 -n 2,10 -d 0,30"));
    for key in ["test", "hits", "misses", "uploads", "warmup_tokens"] {
        assert_eq!(alone[0][key], among_others[5][key], "{key}");
    }
}

#[test]
fn the_cache_is_warm_even_for_a_prompt_or_the_row_is_cold() {
    let bench = Bench::new();
    let line = format!("{BENCH} {} -p 4 -n 1 -r 1 -o json", cache_of(24));
    for row in bench.json(&line).as_array().unwrap() {
        assert!(row["misses"] == 0 && row["caveats"] == "simulated cache", "{row}");
    }
    for row in bench.json(&format!("{line} --no-warmup")).as_array().unwrap() {
        assert!(row["hits"] == 0 && row["warmup_tokens"] == 0, "{row}");
        assert_eq!(row["caveats"], "simulated cache, no warm-up, cold cache");
    }
    let starved = bench.json(&format!("{line} --upload-mib 0"));
    assert_eq!(starved[1]["caveats"], "simulated cache, cold cache");
}

#[test]
fn the_warm_up_leaves_a_recorded_routing_its_timed_steps() {
    let bench = Bench::new();
    // The last token of a reply is never run, so that is 20 steps.
    bench.run("run -m . -dev cpu -t 1 -p hi -n 21 --ignore-eos --trace r.jsonl");
    let row = |steps: usize| -> Value {
        bench.json(&format!("{BENCH} {} --routing r.jsonl -p 0 -n {steps} -r 2 -o json", cache_of(3)))[0].take()
    };
    let says_it_repeats = |row: &Value| row["caveats"].as_str().unwrap().contains("the input repeats");
    let fitting = row(4);
    assert!(fitting["warmup_tokens"] == 20 - 2 * 4 && !says_it_repeats(&fitting), "{fitting}");
    assert!(says_it_repeats(&row(7)));
}

#[test]
fn each_text_of_a_list_is_timed() {
    let bench = Bench::new();
    bench.write("long", ALPHABET);
    bench.write("short", "abc");
    let rows = bench.json(&format!("{BENCH} -f long,short -p 8 -n 0 -r 1 -o json"));
    assert!(rows[0]["file"] == "long" && rows[0]["caveats"] == "", "{rows}");
    assert!(rows[1]["file"] == "short" && rows[1]["caveats"] == "the input repeats", "{rows}");
}

#[test]
fn a_piped_text_serves_a_whole_sweep() {
    let bench = Bench::new();
    bench.write("text", ALPHABET);
    let line = format!("{BENCH} -ub 4,8 -p 8 -n 0 -r 1 -o jsonl --strict");
    let piped = bench.attempt(&format!("{line} -f -"), std::fs::File::open(bench.path("text")).unwrap());
    assert_eq!(piped.status, 0, "{}", piped.err);
    // sha256sum of the alphabet
    let digests: Vec<Value> = json_lines(&piped.out).iter().map(|row| row["options"]["text_sha256"].clone()).collect();
    assert_eq!(digests, ["71c480df93d6"; 2]);
    bench.assert_refused(&format!("{line} -f - --baseline -"), 2, "both read standard input");
}
