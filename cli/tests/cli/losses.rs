//! What a refused prompt, or a second run, must not lose.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;

use crate::*;

const TOO_LONG: &str = "a message that is far too long for a context of sixty-four tokens, at one byte each";

fn requests_in(bench: &Bench, trace: &str) -> usize {
    let text = std::fs::read_to_string(bench.path(trace)).unwrap();
    let lines = text.lines().map(|line| line.parse::<Value>().unwrap());
    lines.filter_map(|line| line["request"].as_u64()).collect::<BTreeSet<_>>().len()
}

fn with_input(bench: &Bench, line: &str, input: &str) -> Done {
    bench.write("input", input);
    bench.attempt(line, File::open(bench.path("input")).unwrap())
}

#[test]
fn a_refused_run_leaves_earlier_outputs_and_the_next_run_replaces_them() {
    for trace in ["t.jsonl", "t.jsonl.gz"] {
        let bench = Bench::new();
        let line = format!("run -m . -dev cpu -c 64 --ignore-eos --spec-type none --trace {trace} --stats s.json");
        let outputs = || [trace, "s.json"].map(|name| std::fs::read(bench.path(name)).unwrap());
        bench.run(&format!("{line} -p hi -n 30"));
        let earlier = outputs();
        bench.write("long", TOO_LONG);
        bench.assert_refused(&format!("{line} -f long"), 1, "do not fit");
        assert!(outputs() == earlier);

        // The new trace is the shorter, so anything that was left of the old one would show.
        bench.run(&format!("{line} -p hi -n 4"));
        let replay = bench.run(&format!("compare {trace} --policies lru --sizes 9 -o json"));
        assert_eq!(replay.out.parse::<Value>().unwrap()[0]["steps"], 3);
        assert!(!replay.err.contains("warning"), "{}", replay.err);
    }
}

#[test]
fn a_second_run_into_one_trace_is_refused_while_the_first_goes_on() {
    let bench = Bench::new();
    bench.write("t.jsonl", "an earlier trace");
    let mut command = bench.command("run -m . -dev cpu -t 1 -p hi --ignore-eos -c 1000000 --trace t.jsonl");
    let mut first = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    first.stdout.as_mut().unwrap().read_exact(&mut [0; 32]).unwrap();
    let second = "run -m . -dev cpu -p hi -n 2 --trace ./t.jsonl";
    let refusal = bench.attempt(second, Stdio::null());
    first.kill().and_then(|()| first.wait()).unwrap();

    assert!(refusal.status == 1 && refusal.err.contains("another run is recording"), "{}", refusal.err);
    assert!(bench.json("compare t.jsonl --policies lru --sizes 9 -o json")[0]["steps"].as_u64() > Some(5));
    bench.run(second);
}

#[test]
fn a_list_goes_on_past_a_prompt_that_does_not_fit() {
    let bench = Bench::new();
    bench.write("list", format!("one\n\n{TOO_LONG}\nfour\n"));
    for command in ["run", "compare --policies lru --sizes 9 -o json"] {
        let line = format!("{command} -m . -dev cpu -c 64 -n 3 --ignore-eos --prompts list --trace t.jsonl");
        let done = bench.attempt(&line, Stdio::null());
        assert!(done.status == 1 && done.err.contains("line 3") && done.err.contains("1 of 3"), "{}", done.err);
        assert_eq!(requests_in(&bench, "t.jsonl"), 2);
        if command != "run" {
            assert_eq!(done.out.parse::<Value>().unwrap()[0]["steps"], 2 + 2);
        }
    }
}

#[test]
fn a_chat_drops_a_message_that_does_not_fit_and_keeps_its_history() {
    let bench = replies::reciting(&["Yes."]);
    let line = "run -m . -dev cpu -c 64 --stats s.json";
    let prompt_tokens = || read_json(&bench.path("s.json"))["timings"]["prompt_n"].clone();
    with_input(&bench, line, "one\ntwo\n");
    let undisturbed = prompt_tokens();
    // The second would fit by itself, but the history is far from filling the context.
    for message in [TOO_LONG, &TOO_LONG[..40]] {
        let done = with_input(&bench, line, &format!("one\n{message}\ntwo\n"));
        assert_eq!((done.status, &*done.out), (1, "Yes.\nYes.\n"), "{}", done.err);
        assert_eq!(prompt_tokens(), undisturbed);
    }
}

#[test]
fn a_chat_whose_history_is_full_starts_afresh() {
    let bench = replies::reciting(&["Yes."]);
    let done = with_input(&bench, "run -m . -dev cpu -c 64", &"again\n".repeat(7));
    assert_eq!((done.status, done.out), (0, "Yes.\n".repeat(7)), "{}", done.err);
    assert!(done.err.contains("starts afresh"), "{}", done.err);
}

#[test]
fn a_bad_place_for_plots_or_an_export_is_refused_before_the_model_is_looked_for() {
    let bench = Bench::new();
    bench.assert_refused("compare -m absent.gguf --plots config.json/plots", 1, "give --plots another folder");
    bench.assert_refused("compare -m absent.gguf --export absent/t.npz", 1, "absent/t.npz");
}

#[test]
fn a_prompt_may_come_from_a_pipe_and_its_escapes_are_read_on_request() {
    let bench = Bench::new();
    let prompt_tokens = |options: &str| {
        let done = with_input(&bench, &format!("run -m . -dev cpu -n 1 --raw --stats s.json {options}"), r"a\nb");
        assert_eq!(done.status, 0, "{}", done.err);
        read_json(&bench.path("s.json"))["timings"]["prompt_n"].clone()
    };
    assert_eq!(prompt_tokens("-f -"), 4);
    assert_eq!(prompt_tokens("-f - -e"), 3);
    assert_eq!(prompt_tokens("--prompts - -e"), 3);
    assert_eq!(prompt_tokens("-p -"), 1);
    // With no prompt, the chat is the second reader.
    for options in ["-f - -sysf -", "-sysf -"] {
        let twice = with_input(&bench, &format!("run -m . -dev cpu -n 1 {options}"), "hi");
        assert!(twice.status == 1 && twice.err.contains("only once"), "{}", twice.err);
    }
}
