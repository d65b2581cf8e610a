//! `serve`, through a real socket.

mod apis;
mod clients;
mod completions;
mod constraints;
mod disk;
mod embedded;
mod infill;
mod limits;
mod models;
mod page;
mod pasted;
mod several;
mod soak;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::ops::Deref;
use std::process::{Child, ChildStderr};
use std::time::Duration;

use serde_json::json;

use crate::*;

const CACHED: &str = "-m . -dev cpu -t 1 --moe-cache-mib 0.3 --cache-policy lru --upload-mib unlimited";

/// Sends requests to a server.
struct Client {
    address: String,
}

/// The program, serving.
struct Server {
    process: Child,
    log: BufReader<ChildStderr>,
    client: Client,
    early_log: String,
}

struct Reply {
    status: u16,
    head: String,
    body: String,
}

impl Reply {
    fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("{}: {}", self.status, self.body))
    }

    #[track_caller]
    fn assert_refused(&self, status: u16, cause: &str) {
        assert_eq!(self.status, status, "{cause}: {}", self.body);
        assert!(self.json()["error"]["message"].as_str().unwrap().contains(cause), "{cause}: {}", self.body);
    }

    fn chunks(&self) -> Vec<Value> {
        self.body.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
    }

    fn read(mut socket: TcpStream) -> Self {
        let mut text = Vec::new();
        // A server that refuses a body may reset the connection after its answer.
        _ = socket.read_to_end(&mut text);
        let text = String::from_utf8(text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_lowercase(), body: body.into() }
    }
}

fn eventually(mut holds: impl FnMut() -> bool) {
    assert!(
        (0..3000).any(|_| holds() || {
            std::thread::sleep(Duration::from_millis(20));
            false
        }),
        "it never happened"
    );
}

impl Client {
    /// In HTTP/1.0, so that the reply is not cut into chunks and ends with the connection.
    fn open(&self, route: &str, headers: &str, body: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        let host = if headers.contains("Host:") { String::new() } else { format!("Host: {}\r\n", self.address) };
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let request = format!("{route} HTTP/1.0\r\n{host}{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        // A server that refuses a body from its length may close before all of it is sent.
        _ = socket.write_all(request.as_bytes());
        socket
    }

    fn send(&self, route: &str, headers: &str, body: &str) -> Reply {
        Reply::read(self.open(route, headers, body))
    }

    fn get(&self, path: &str) -> Value {
        self.send(&format!("GET {path}"), "", "").json()
    }

    fn post(&self, path: &str, body: &Value) -> Reply {
        self.send(&format!("POST {path}"), "", &body.to_string())
    }

    fn chat(&self, changes: Value) -> Reply {
        let mut request =
            json!({"messages": [{"role": "user", "content": "hi"}], "seed": 4, "max_tokens": 40, "ignore_eos": true});
        request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        self.post("/v1/chat/completions", &request)
    }

    fn wait_for_metric(&self, line: &str) {
        eventually(|| self.send("GET /metrics", "", "").body.lines().any(|own| own == line));
    }

    fn wait_for_health(&self, status: u16) {
        eventually(|| self.send("GET /health", "", "").status == status);
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Server {
    fn start(bench: &Bench, options: &str) -> Self {
        Self::spawn(bench.command(&format!("serve --port 0 {options}")))
    }

    fn spawn(mut command: Command) -> Self {
        let mut process = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(process.stderr.take().unwrap());
        let mut early_log = String::new();
        while !early_log.contains("http://") {
            assert!(log.read_line(&mut early_log).unwrap() > 0, "{early_log}");
        }
        let client = Client { address: early_log.split("http://").nth(1).unwrap().trim().into() };
        let server = Self { process, log, client, early_log };
        server.wait_for_health(200);
        server
    }

    /// One of the kernel's figures for its memory, such as `VmRSS`.
    #[cfg(target_os = "linux")]
    fn memory_kib(&self, figure: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        status.split(&format!("{figure}:")).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Returns all that it has logged.
    fn wait(mut self) -> String {
        self.log.read_to_string(&mut self.early_log).unwrap();
        assert!(self.process.wait().unwrap().success(), "{}", self.early_log);
        std::mem::take(&mut self.early_log)
    }

    fn stop(self) -> String {
        signal(&self.process, "TERM");
        self.wait()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn content(reply: &Reply) -> String {
    reply.json()["choices"][0]["message"]["content"].as_str().unwrap().into()
}

#[test]
fn every_route_gives_what_run_does_whole_or_streamed() {
    let bench = Bench::new();
    let want = bench.run("run -m . -dev cpu -t 1 -p hi -n 40 -s 4 --ignore-eos").out;
    let want = want.strip_suffix('\n').unwrap();
    // Without drafts, whose experts would be counted too.
    let server = Server::start(&bench, &format!("{CACHED} --spec-type none"));
    let whole = server.chat(json!({}));
    assert_eq!((&*content(&whole), &whole.json()["usage"]["total_tokens"]), (want, &json!(60)));
    assert_eq!(whole.json()["cache"]["decode"]["accesses"], 39 * LAYERS * TOP_K);

    let parts = json!([{"role": "user", "content": [{"type": "text", "text": "hi"}]}]);
    let streamed = server.chat(json!({"messages": parts, "stream": true, "stream_options": {"include_usage": true}}));
    let chunks = streamed.chunks();
    assert_eq!(
        chunks.iter().filter_map(|chunk| chunk["choices"][0]["delta"]["content"].as_str()).collect::<String>(),
        want
    );
    let [.., last, usage] = &chunks[..] else { panic!("too few chunks") };
    assert!(
        last["choices"][0]["finish_reason"] == "length"
            && last["timings"]["cache_n"] == 19
            && usage["usage"]["completion_tokens"] == 40
    );
    assert!(streamed.body.ends_with("data: [DONE]\n\n"));

    let prompt = server.post("/apply-template", &json!({"messages": parts})).json()["prompt"].take();
    for start in ["So, ", "<", "end"] {
        let begun = json!({"messages": [parts[0], {"role": "assistant", "content": start}]});
        assert_eq!(server.post("/apply-template", &begun).json()["prompt"], format!("user: hi<end>assistant: {start}"));
    }
    let tokens = server.post("/tokenize", &json!({"content": prompt})).json()["tokens"].take();
    assert_eq!(server.post("/detokenize", &json!({"tokens": tokens})).json()["content"], prompt);
    let native = server
        .post(
            "/completion",
            &json!({"prompt": tokens, "n_predict": 40, "seed": 4, "ignore_eos": true, "cache_prompt": false}),
        )
        .json();
    assert!(
        native["content"] == want && native["timings"]["prompt_n"] == 20 && native["stop_type"] == "limit",
        "{native}"
    );

    let start = want
        .char_indices()
        .map(|(at, _)| at)
        .skip(3)
        .find(|&at| want.get(at..at + 2).is_some_and(str::is_ascii))
        .unwrap();
    let request =
        json!({"prompt": prompt, "max_tokens": 40, "seed": 4, "ignore_eos": true, "stop": want[start..start + 2]});
    let stopped = &server.post("/v1/completions", &request).json()["choices"][0];
    assert!(stopped["text"] == want[..start] && stopped["finish_reason"] == "stop", "{stopped}");
    assert!(!server.stop().contains("user: hi"));
}

#[test]
fn logprobs_are_those_that_score_gives() {
    let (bench, biased) =
        (Bench::new(), json!({"prompt": [7], "max_tokens": 1, "logprobs": 2, "logit_bias": {"65": 100}}));
    bench.write("ids", "[7, 65]");
    let perplexity: f64 = bench.run("score -m . -dev cpu --ids ids").out.split(' ').nth(1).unwrap().parse().unwrap();
    let scored =
        Server::start(&bench, CACHED).post("/v1/completions", &biased).json()["choices"][0]["logprobs"]["content"][0]
            .take();
    assert!(scored["token"] == "A" && (scored["logprob"].as_f64().unwrap() + perplexity.ln()).abs() < 1e-4, "{scored}");
    assert!(scored["top_logprobs"][0]["logprob"].as_f64() > scored["top_logprobs"][1]["logprob"].as_f64());
}

#[test]
fn bad_input_is_named_and_the_server_carries_on() {
    let bench = Bench::new();
    let template = "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system turns') }}{% endif %}{{ m.content }}{% endfor %}";
    bench.write("chat_template.jinja", template);
    let server = Server::start(&bench, &format!("{CACHED} --body-limit-mib 0.01"));
    let said = |role: &str, content: Value| json!({"messages": [{"role": role, "content": content}]});
    for (reply, status, cause) in [
        (server.send("POST /v1/chat/completions", "", "{\"messages\": ["), 400, "JSON"),
        (server.chat(json!({"messages": []})), 400, "`messages`"),
        (server.chat(said("developer", "a".into())), 400, "no system turns"),
        (server.chat(said("user", json!([{"type": "image_url"}]))), 400, "image_url"),
        (server.chat(said("user", "a".repeat(600).into())), 400, "context of 512"),
        (server.chat(said("user", "a".repeat(11_000).into())), 413, "limit"),
        (server.chat(json!({"n": 2})), 400, "`n`"),
        (server.chat(json!({"response_format": {"type": "yaml"}})), 400, "`response_format`"),
        (server.chat(json!({"tools": [{"function": {"name": "f"}}]})), 400, "`tools`"),
        (server.chat(json!({"top_p": 2})), 400, "`top_p`"),
        (server.chat(json!({"max_tokens": "many"})), 400, "`max_tokens`"),
        (server.post("/completion", &json!({"prompt": [999]})), 400, "999"),
        (server.post("/v1/cache", &json!({"policy": "belady"})), 400, "replay"),
        (server.post("/nowhere", &json!({})), 404, "/nowhere"),
        (server.send("GET /completion", "", ""), 405, "GET"),
    ] {
        assert!(
            reply.status == status && reply.json()["error"]["message"].as_str().unwrap().contains(cause),
            "{cause}: {}",
            reply.body
        );
    }
    assert_eq!(server.chat(json!({"n": 1, "mirostat": 0, "typical_p": 1.0, "user": "me", "stop": null})).status, 200);
}

#[test]
fn key_host_and_origin_are_checked() {
    const KEY: &str = "Authorization: Bearer secret\r\n";
    let bench = Bench::new();
    let server =
        Server::start(&bench, &format!("{CACHED} -np 1 --api-key other,secret --cors-origin http://friend.test"));
    for (route, headers, status) in [
        ("GET /", "".into(), 200),
        ("GET /v1/health", "".into(), 200),
        ("GET /v1/models", "".into(), 401),
        ("GET /metrics", "Authorization: Bearer secre\r\n".into(), 401),
        ("GET /props", KEY.into(), 200),
        ("GET /props", format!("{KEY}Host: localhost:1\r\nOrigin: http://localhost:1\r\n"), 200),
        ("GET /props", format!("{KEY}Host: localhost.foe.test\r\n"), 403),
        ("GET /props", format!("{KEY}Host: host.docker.internal:8080\r\n"), 200),
        ("GET /props", format!("{KEY}Host: Host.Containers.Internal\r\n"), 200),
        ("GET /props", format!("{KEY}Host: host.docker.internal.foe.test\r\n"), 403),
        ("GET /props", format!("{KEY}Host: foe.host.docker.internal\r\n"), 403),
        ("GET /props", format!("{KEY}Host: host.docker.internal@foe.test\r\n"), 403),
        ("GET /props", format!("{KEY}Host: foe.internal\r\n"), 403),
        ("GET /props", format!("{KEY}Origin: http://foe.test\r\n"), 403),
        ("GET /props", format!("{KEY}Origin: http://friend.test\r\n"), 200),
        ("OPTIONS /v1/cache", "Origin: http://friend.test\r\n".into(), 204),
    ] {
        let (headers, reply): (&String, _) = (&headers, server.send(route, &headers, ""));
        assert_eq!(
            (reply.status, reply.head.contains("allow-origin")),
            (status, headers.contains("friend")),
            "{route} {headers}"
        );
    }
}

#[test]
fn the_queue_is_bounded_a_disconnect_cancels_and_sigterm_lets_a_reply_finish() {
    let bench = Bench::new();
    let server = Server::start(&bench, &format!("{CACHED} -np 1 --queue 1 -c 1000000"));
    let request = |tokens: i32| json!({"prompt": "a", "n_predict": tokens, "ignore_eos": true}).to_string();
    let endless = server.open("POST /completion", "", &request(-1));
    server.wait_for_metric("llamacpp:requests_processing 1");
    let waiting = server.open("POST /completion", "", &request(3));
    server.wait_for_metric("llamacpp:requests_deferred 1");
    let refused = server.chat(json!({}));
    assert!(refused.status == 503 && refused.head.contains("retry-after"));
    assert_eq!(server.post("/v1/cache", &json!({"policy": "arc"})).json()["policy"], "arc");
    drop(endless);
    assert_eq!(Reply::read(waiting).json()["tokens_predicted"], 3);

    let last = server.open("POST /completion", "", &request(3000).replace('{', "{\"stream\": true, "));
    last.peek(&mut [0]).unwrap();
    signal(&server.process, "TERM");
    assert_eq!(Reply::read(last).chunks().pop().unwrap()["tokens_predicted"], 3000);
    server.wait();
}

#[test]
fn shadows_and_a_warm_start_count_what_a_replay_does() {
    let (bench, options) =
        (Bench::new(), format!("{CACHED} --shadow slru,default --cache-state state --trace t.jsonl.gz"));
    let mut saved = None;
    for warm_steps in [0, 39] {
        let server = Server::start(&bench, &options);
        saved.iter().for_each(|map| assert_eq!(server.get("/v1/cache/map"), *map));
        server.chat(json!({}));
        let cache = server.get("/v1/cache");
        saved = Some(server.get("/v1/cache/map"));
        server.stop();
        let rows = bench.json(&format!(
            "compare t.jsonl.gz --policies lru,slru,default --sizes 0.3MiB --warmup {warm_steps} -o json"
        ));
        let counts = |row: &Value| [row["hits"].clone(), row["uploads"].clone()];
        assert_eq!(
            [&cache, &cache["shadows"][0], &cache["shadows"][1]].map(counts),
            [&rows[0], &rows[1], &rows[2]].map(counts)
        );
        assert_eq!(cache["resident"], 12);
    }
    let dense = Bench { folder: TinyModel::recorded("llama").0.save(), environment: Vec::new() };
    let server = Server::start(&dense, "-m . -dev cpu --cache-state state");
    server.chat(json!({}));
    assert!(server.stop().contains("does nothing") && !dense.path("state").exists());
    bench.write("state", "damaged");
    bench.assert_refused(&format!("serve --port 0 {options}"), 1, "cache state");
}

#[test]
fn a_request_chooses_among_presets_and_names_no_file() {
    let (bench, other) = (Bench::new(), TinyModel::qwen3_moe(1, true).save());
    let ini = format!(
        "[*]\ndev = cpu\ncache-reuse = 9\n[one]\nm = .\n[two]\nm = {}\nc = 99\n[broken]\nm = absent.gguf\n",
        other.path().display()
    );
    bench.write("models.ini", ini);
    let server = Server::start(&bench, "--models-preset models.ini --trace t.jsonl");
    let ask = |model: &str| server.chat(json!({"model": model}));
    let first = content(&ask("one"));
    assert_ne!(content(&ask("two")), first);
    assert_eq!(server.get("/props")["default_generation_settings"]["n_ctx"], 99);
    assert_eq!(
        [0, 1].map(|nth| server.get("/v1/models")["data"][nth]["status"]["value"].take()),
        ["unloaded", "loaded"]
    );
    assert_eq!([ask(".").status, ask("broken").status], [404, 500]);
    eventually(|| server.send("GET /health", "", "").status == 200);
    assert_eq!(server.send("GET /props?model=%6Fne", "", "").status, 400);
    assert_eq!(content(&ask("one")), first);
    let log = server.stop();
    assert!(log.contains("cache-reuse") && log.contains("absent.gguf") && bench.path("2-t.jsonl").exists());
}

#[test]
fn drafts_change_no_token_stop_or_probability_and_are_counted() {
    let bench = Bench::new();
    let ask = |server: &Server, stops: Value| {
        let request = json!({"prompt": "abcabc", "n_predict": 50, "seed": 4, "temperature": 0.2, "n_probs": 2, "stop": stops, "logit_bias": [[97, 9], [98, 9]]});
        let mut reply = server.post("/completion", &request).json();
        let timings = reply["timings"].take();
        (
            json!([reply["content"], reply["completion_probabilities"], reply["tokens_predicted"], reply["stop_type"]]),
            timings,
        )
    };
    let plain = Server::start(&bench, "-m . -dev cpu --spec-type none");
    let drafting =
        Server::start(&bench, "-m . -dev cpu --spec-type draft-simple -md . --deterministic --spec-draft-n-max 5");
    let (whole, timings) = ask(&drafting, json!([]));
    assert_eq!(whole, ask(&plain, json!([])).0);
    assert!(timings["draft_n_accepted"].as_u64().unwrap() > 10, "{timings}");
    drafting.wait_for_metric(&format!("llamacpp:spec_decode_num_draft_tokens_total {}", timings["draft_n"]));

    let stops = json!([whole[0].as_str().unwrap()[14..22]]);
    assert_eq!(ask(&drafting, stops.clone()).0, ask(&plain, stops).0);
}

#[test]
fn a_preset_is_served_without_the_drafts_that_cannot_be_had() {
    let bench = Bench::new();
    bench.write("models.ini", "[*]\nmodel-draft = absent.gguf\nspec-type = unheard-of\n[tiny]\nmodel = .\n");
    let server = Server::start(&bench, "-dev cpu --models-preset models.ini");
    assert_eq!(server.chat(json!({})).json()["usage"]["total_tokens"], 60);
    let log = server.stop();
    assert!(log.contains("is served without drafts") && log.contains("absent.gguf"), "{log}");
}
