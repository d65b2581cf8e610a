//! The release's options and routes remain, and what it answered or wrote keeps its fields.

use std::collections::{BTreeMap, BTreeSet};

use super::*;

fn recorded() -> Value {
    read_json(&fixture("interface.json"))
}

/// The keys in `top_logprobs` of `/v1/completions` are tokens, not names of fields. The release gave U+FFFD for every
/// token that is part of a character, so those overwrote each other. Each is now named by its bytes.
fn released_key<'a>(path: &str, key: &'a str) -> &'a str {
    let is_part_of_character = path.ends_with(".logprobs.top_logprobs[]") && key.starts_with(r"bytes:\x");
    if is_part_of_character { "\u{fffd}" } else { key }
}

/// The types that each field has, by paths such as `.choices[].text`.
#[derive(Default)]
struct Fields(BTreeMap<String, BTreeSet<&'static str>>);

impl Fields {
    fn of(value: &Value) -> Self {
        let mut fields = Self::default();
        fields.add(String::new(), value);
        fields
    }

    /// A stream counts as a list of its chunks, and Prometheus's text as an object of its metrics.
    fn of_reply(body: &str) -> Self {
        let after = |prefix| body.lines().filter_map(move |line| line.strip_prefix(prefix));
        if body.contains("data: ") {
            let chunks = after("data: ").filter(|&chunk| chunk != "[DONE]");
            Self::of(&chunks.map(|chunk| serde_json::from_str::<Value>(chunk).unwrap()).collect())
        } else if body.contains("# TYPE ") {
            Self::of(&after("# TYPE ").map(|metric| metric.split_once(' ').unwrap()).collect())
        } else {
            Self::of(&serde_json::from_str(body).unwrap())
        }
    }

    fn add(&mut self, path: String, value: &Value) {
        let kind = match value {
            Value::Object(members) => {
                for (key, member) in members {
                    self.add(format!("{path}.{}", released_key(&path, key)), member);
                }
                "object"
            }
            Value::Array(items) => {
                for item in items {
                    self.add(format!("{path}[]"), item);
                }
                "list"
            }
            Value::String(_) => "string",
            Value::Number(_) => "number",
            Value::Bool(_) => "boolean",
            Value::Null => "null",
        };
        self.0.entry(path).or_default().insert(kind);
    }

    /// `released` is `PATH=TYPE PATH=TYPE...`. A field that was null may have any type.
    #[track_caller]
    fn assert_has(&self, released: &Value, source: &str) {
        for field in text(released).split(' ') {
            let (path, kind) = field.split_once('=').unwrap();
            let kinds = self.0.get(path).unwrap_or_else(|| panic!("{source} has lost `{path}`"));
            assert!(kind == "null" || kinds.contains(kind), "{source}: `{path}` was a {kind}, and is {kinds:?}");
        }
    }
}

#[test]
fn each_option_is_in_the_help_and_is_accepted_in_each_spelling_with_each_value() {
    let bench = released_bench();
    for (command, options) in recorded()["options"].as_object().unwrap() {
        let help = bench.run(&format!("help {command}")).out;
        let words: BTreeSet<&str> = help.split(|c: char| !c.is_ascii_alphanumeric() && c != '-').collect();
        for option in options.as_array().unwrap().iter().map(text) {
            let (spellings, values) = option.split_once(' ').unwrap_or((option, ""));
            let mut line = vec![command.as_str()];
            for spelling in spellings.split(',') {
                assert!(words.contains(spelling), "the help of `{command}` has lost {spelling}");
                for value in values.split(',') {
                    line.extend([spelling, value]);
                }
            }
            // The words before `--help` are parsed, and then nothing runs.
            line.push("--help");
            line.retain(|word| !word.is_empty());
            bench.run(&line.join(" "));
        }
        // That would prove nothing if `--help` excused a mistake before it.
        bench.assert_refused(&format!("{command} --no-such-option --help"), 2, "--no-such-option");
    }
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        assert!(bench.run(&format!("completions {shell}")).out.contains("moe-cache-mib"));
    }
}

#[test]
fn each_route_answers_with_its_fields() {
    let recorded = &recorded()["server"];
    let bench = released_bench();
    let server = Server::start(&bench, text(&recorded["options"]));
    for request in list(&recorded["requests"]) {
        let method = text(&request["method"]);
        let body = if request["body"].is_null() { String::new() } else { request["body"].to_string() };
        for path in list(&request["paths"]).iter().map(text) {
            let source = format!("{method} {path} {body}");
            let reply = server.send(method, path, &body);
            assert_eq!(request["status"], reply.status, "{source}: {}", reply.body);
            Fields::of_reply(&reply.body).assert_has(&request["fields"], &source);
        }
    }
    assert!(server.send("GET", "/", "").body.contains("<script"));
}

#[test]
fn what_commands_print_as_json_keeps_its_fields() {
    let bench = released_bench();
    for (line, fields) in recorded()["outputs"].as_object().unwrap() {
        Fields::of(&bench.json(line)).assert_has(fields, line);
    }
}

/// Nothing of ours reads either file, so the promise is to the programs that do.
#[test]
fn statistics_and_timelines_keep_their_fields() {
    let recorded = &recorded()["run"];
    let bench = released_bench();
    bench.run(text(&recorded["line"]));
    Fields::of(&read_json(&bench.path("stats.json"))).assert_has(&recorded["stats"], "--stats");

    let released = read_json(&fixture("timeline.json"));
    let current = read_json(&bench.path("timeline.json"));
    assert_eq!(current["version"], released["version"]);
    for event in list(&released["traceEvents"]) {
        let is_like = |other: &Value| {
            event.as_object().unwrap().iter().all(|(key, value)| match key.as_str() {
                "ts" | "dur" => other[key].is_number(),
                _ => other[key] == *value,
            })
        };
        assert!(list(&current["traceEvents"]).iter().any(is_like), "the timeline has no event like {event}");
    }
}
