//! Speculative decoding, from the command line.

use hotseat_runner::candle_core::quantized::gguf_file;
use hotseat_runner::candle_core::{Device, safetensors};

use crate::*;

/// A tiny random model soon repeats itself at a temperature of 0, so look-up has something to find.
const RUN: &str = "run -m . -dev cpu --raw -p abcabcabc -n 60 --temp 0 --ignore-eos --deterministic --stats stats.json";

fn bench_with_head() -> Bench {
    Bench { folder: TinyModel::recorded_with_head("qwen3_5_moe_text").0.save(), environment: Vec::new() }
}

fn drafted(bench: &Bench) -> Option<u64> {
    read_json(&bench.path("stats.json"))["timings"]["draft_n"].as_u64()
}

#[test]
fn run_drafts_by_default_unless_it_records_a_trace_and_the_text_is_the_same() {
    let bench = Bench::new();
    let plain = bench.run(&format!("{RUN} --spec-type none"));
    assert!(drafted(&bench).is_none() && !plain.err.contains("drafts"));
    for options in ["-t 1", "--spec-type ngram-mod --draft-max 9", "--spec-type suffix:n_max=2,p_min=0.1", "-md ."] {
        let done = bench.run(&format!("{RUN} {options}"));
        assert!(done.out == plain.out && drafted(&bench).is_some(), "{options}: {}", done.err);
        assert!(done.err.contains("drafts  up to") && done.err.contains("tokens accepted"), "{}", done.err);
    }
    bench.run(&format!("{RUN} --trace t.jsonl"));
    assert_eq!(drafted(&bench), None);
    bench.run(&format!("{RUN} --trace t.jsonl --spec-type auto"));
    assert!(std::fs::read_to_string(bench.path("t.jsonl")).unwrap().contains(r#""accepted""#));
}

#[test]
fn a_named_type_drafts_its_longest_when_deterministic_but_never_beyond_the_reply() {
    let bench = bench_with_head();
    // Of 60 tokens the first comes from the prompt. The last three steps have room for 2, 1 and 0 drafts.
    bench.run(&format!("{RUN} --spec-type draft-mtp --spec-synth-rates 0,0,0"));
    assert_eq!(drafted(&bench), Some(56 * 3 + 2 + 1));
    assert_eq!(read_json(&bench.path("stats.json"))["simulated"], true);
    bench.run(&format!("{RUN} --spec-type draft-mtp --spec-draft-p-min 1"));
    assert_eq!(drafted(&bench), None);
}

#[test]
fn plan_and_bench_show_drafts() {
    let bench = bench_with_head();
    let plan = bench.json("plan -m . -dev cpu --deterministic -o json");
    assert_eq!(plan["drafts"]["sources"], serde_json::json!(["look-up", "prediction-head"]));
    let rows = bench.json(
        "bench -m . -dev cpu -p 0 -n 9 -r 2 --deterministic --spec-type none,draft-mtp --spec-synth-len 4 -o json",
    );
    // The first token has no hidden state before it, and the last is never drafted. The seven between are 1 + 3 and 1 + 2.
    assert_eq!([&rows[0]["draft_n"], &rows[1]["draft_n_accepted"]], [&Value::Null, &Value::from(10)]);
    assert!(rows[1]["tokens"] == 18 && rows[1]["caveats"] == "forced acceptance", "{}", rows[1]);
}

#[test]
fn score_saves_the_heads_logits() {
    let bench = bench_with_head();
    bench.write("ids.json", "[3, 10, 31, 66]");
    let score = "score -m . -dev cpu --ids ids.json";
    assert_eq!(bench.run(&format!("{score} --save-draft-logits d.safetensors")).out, bench.run(score).out);
    let saved = safetensors::load(bench.path("d.safetensors"), &Device::Cpu);
    let rows: Vec<Vec<f32>> = saved.unwrap()["logits"].to_vec2().unwrap();
    let (_, recorded) = TinyModel::recorded_with_head("qwen3_5_moe_text");
    assert!(rows.len() == 3 && rows[2].len() == VOCABULARY && (rows[2][0] - recorded.logits[2][0]).abs() < 0.01);
}

#[test]
fn what_cannot_draft_is_named() {
    let bench = Bench::new();
    bench.write("ids.json", "[3, 10]");
    bench.assert_refused("score -m . -dev cpu --ids ids.json --save-draft-logits d", 1, "no prediction head");
    assert!(!bench.path("d").exists());
    bench.assert_refused(&format!("{RUN} --spec-type nonsense"), 2, "give auto, none");
    bench.assert_refused(&format!("{RUN} -md absent.gguf"), 1, "absent.gguf");
    bench.assert_refused(&format!("{RUN} -md . --spec-type draft-mtp"), 1, "use --spec-type draft-simple");
    let mut assistant = TinyModel::mixtral().to_gguf();
    assistant.metadata.insert("general.architecture".into(), gguf_file::Value::String("gemma4-assistant".into()));
    std::fs::copy(assistant.save(), bench.path("assistant.gguf")).unwrap();
    for (options, warning) in [
        ("--spec-type draft-mtp", "no prediction head is supported for this family"),
        ("--spec-type draft-simple", "give one with -md"),
        ("--spec-type draft-eagle3 -md absent.gguf", "the draft model is not used"),
        ("--spec-type draft-mtp -md assistant.gguf", "drafts from `gemma4-assistant` are not supported"),
        ("--spec-type draft-simple -md . -ngld 0 --spec-default", "from look-up and a draft model"),
        ("--spec-type none --draft-max 4", "their settings have no effect"),
    ] {
        let done = bench.run(&format!("{RUN} {options}"));
        assert!(done.err.contains(warning), "{options}: {}", done.err);
    }
}
