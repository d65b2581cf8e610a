//! Lines that were written for llama-cli and llama-bench.

use crate::*;

const GREEDY: &str = "run -m . -dev cpu -t 1 -n 30 --ignore-eos --temp 0";

#[test]
fn one_line_lists_what_has_no_effect_and_the_reply_is_the_same() {
    let bench = Bench::new();
    let plain = bench.run(&format!("{GREEDY} -p hi"));
    let pasted = bench.run(&format!("{GREEDY} -p hi -fa 1 --prio 2 -sm row -rtr --dry-multiplier 0 --port 1 -st"));
    assert_eq!(pasted.out, plain.out);
    let listed = "note: these change no result here: -fa, --prio, -sm row (as layer), -rtr, --dry-multiplier, --port\n";
    assert!(pasted.err.starts_with(listed), "{}", pasted.err);
    bench.assert_refused(&format!("{GREEDY} -p hi --lora a.gguf"), 2, "`--lora` is not supported: merge");
    assert!(bench.run("run --list-devices").out.contains("cpu"));
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_models_recommendation() {
    let mut bench = Bench::new();
    let reply = |bench: &Bench, options: &str| bench.run(&format!("run -m . -dev cpu -t 1 -p hi -n 30 -s 1{options}"));
    let greedy = reply(&bench, " --temp 0").out;
    let usual = reply(&bench, "").out;
    assert_ne!(greedy, usual);

    bench.write("generation_config.json", r#"{"do_sample": true, "top_k": 1}"#);
    let recommended = reply(&bench, "");
    assert_eq!(recommended.out, greedy);
    assert!(recommended.err.contains("--top-k 1, as the model recommends"), "{}", recommended.err);
    bench.environment.push(("LLAMA_ARG_TOP_K", "40".into()));
    assert_eq!(reply(&bench, "").out, usual);
    assert_eq!(reply(&bench, " --top_k 1").out, greedy);
    assert_eq!(reply(&bench, " --top_k 1 --samplers top_p;min_p;temperature").out, reply(&bench, " --top-k 0").out);
}

#[test]
fn biases_stops_escapes_and_templates_are_honoured() {
    let bench = Bench::new();
    // The tiny tokenizer has a token for each byte.
    bench.write("x", "x");
    let only_x = format!("{GREEDY} -p hi -l {}+99", bench.json("tokenize -m . -f x")[0]);
    assert_eq!(bench.run(&only_x).out, format!("{}\n", "x".repeat(30)));
    assert_eq!(bench.run(&format!("{only_x} -r xxx")).out, "xxx\n");

    bench.write("prompt", "a\nb");
    bench.write("bare.jinja", "{{ messages[0].content }}");
    let raw = bench.run(&format!("{GREEDY} -no-cnv -f prompt")).out;
    assert_ne!(raw, bench.run(&format!("{GREEDY} -f prompt")).out);
    assert_eq!(raw, bench.run(&format!(r"{GREEDY} -no-cnv -p a\nb")).out);
    let literal = bench.run(&format!(r"{GREEDY} --raw -p a\nb"));
    assert!(literal.out != raw && literal.err.contains("-e makes it a line break"));
    assert_eq!(raw, bench.run(&format!("{GREEDY} --chat-template-file bare.jinja -f prompt")).out);
    bench.write("empty.jinja", "\n");
    bench.assert_refused(&format!("{GREEDY} --chat-template-file empty.jinja -f prompt"), 1, "empty.jinja is empty");
}

#[test]
fn repeated_lists_add_up_in_bench_and_compare() {
    let bench = Bench::new();
    let rows = bench.json("bench -m . -dev cpu -t 1 -p 4 -p 8-16*2 -n 0 -pg 6,3 -r 2 -fa 1 -o json");
    let tests: Vec<&Value> = rows.as_array().unwrap().iter().map(|row| &row["test"]).collect();
    assert_eq!(tests, ["pp4", "pp8", "pp16", "pp6+tg3"]);
    assert_eq!([&rows[3]["n_prompt"], &rows[3]["n_gen"], &rows[3]["tokens"]], [6, 3, 2 * 3]);

    bench.run(&format!("{GREEDY} -p hi --trace t.jsonl"));
    let rows = bench.json("compare t.jsonl --policies lru --policies fifo,slru --sizes 9 --sizes 12 -o json");
    assert_eq!(rows.as_array().unwrap().len(), 3 * 2);
}

#[test]
fn the_default_context_has_room_for_an_agent() {
    let bench = Bench::new();
    let mut config = read_json(&bench.path("config.json"));
    for (limit, context) in [(262_144, 32_768), (20_000, 20_000)] {
        config["max_position_embeddings"] = limit.into();
        bench.write("config.json", config.to_string());
        assert_eq!(bench.json("plan -m . -dev cpu --port 80 -o json")["context"], context);
    }
}
