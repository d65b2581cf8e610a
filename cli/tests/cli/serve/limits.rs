//! Bodies that are too large, clients that are too slow, and too many of them; other origins; odd queries.

use hotseat_server::Settings;

use super::embedded::Embedded;
use super::*;

const TIMEOUT: Duration = Duration::from_secs(1);

fn impatient() -> Settings {
    let mut settings = Settings::default();
    settings.timeout = TIMEOUT;
    settings
}

/// Sends these bytes and no more.
fn begin(server: &Client, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&server.address).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

#[cfg(target_os = "linux")]
fn peak_mib(server: &Server) -> usize {
    server.memory_kib("VmHWM") / 1024
}

#[cfg(target_os = "linux")]
#[test]
fn millions_of_values_are_refused_in_little_memory_on_every_route_at_once() {
    let bench = Bench::new();
    let server = Server::start(&bench, CACHED);
    let before = peak_mib(&server);
    let bodies = ["1, ", "[],", "{},", "\"\","].map(|item| format!("{{\"prompt\": [{}1]}}", item.repeat(4_000_000)));
    let routes = ["completion", "v1/completions", "v1/chat/completions", "tokenize", "detokenize", "apply-template"];
    let client = &server.client;
    std::thread::scope(|scope| {
        for route in routes.into_iter().chain(["v1/cache"]) {
            for body in &bodies {
                scope.spawn(move || {
                    client.send(&format!("POST /{route}"), "", body).assert_refused(400, "context size")
                });
            }
        }
    });
    server.post("/tokenize", &json!({"content": "word ".repeat(2_000_000)})).assert_refused(400, "in pieces");
    let grown = peak_mib(&server) - before;
    assert!(grown < 100, "{grown} MiB");
    assert_eq!(server.chat(json!({})).status, 200);
}

#[cfg(target_os = "linux")]
#[test]
fn requests_wait_in_the_queue_as_small_as_they_came() {
    let bench = Bench::new();
    let server = Server::start(&bench, &format!("{CACHED} -np 1 -c 1000000"));
    let _endless = server.open("POST /completion", "", r#"{"prompt": "a", "ignore_eos": true}"#);
    server.wait_for_metric("llamacpp:requests_processing 1");
    let before = peak_mib(&server);
    // Parsed, each of these takes over 7 MB.
    let body = json!({"prompt": "a", "unknown": vec![0; 100_000]}).to_string();
    let _waiting: Vec<TcpStream> = (0..30).map(|_| server.open("POST /completion", "", &body)).collect();
    server.wait_for_metric("llamacpp:requests_deferred 30");
    let grown = peak_mib(&server) - before;
    assert!(grown < 100, "{grown} MiB");
}

#[test]
fn a_huge_prompt_is_refused_without_waiting_for_the_reply_in_hand() {
    let server = Embedded::start(Settings::default(), &["one"], &[]);
    let _endless = server.open("POST /completion", "", r#"{"prompt": "a", "ignore_eos": true}"#);
    server.wait_for_metric("llamacpp:requests_processing 1");
    let huge = "word ".repeat(600_000);
    let streamed = json!({"messages": [{"role": "user", "content": huge}], "stream": true});
    server.post("/v1/chat/completions", &streamed).assert_refused(400, "context size");
    server.post("/completion", &json!({"prompt": huge})).assert_refused(400, "context size");
    server.wait_for_metric("llamacpp:requests_processing 1");
}

#[test]
fn a_large_body_waits_for_room_which_those_who_leave_give_back() {
    let mut settings = Settings::default();
    settings.body_limit = 500_000;
    let server = Embedded::start(settings, &["one"], &[]);
    let endless = server.open("POST /completion", "", r#"{"prompt": "a", "ignore_eos": true}"#);
    server.wait_for_metric("llamacpp:requests_processing 1");
    let large = json!({"prompt": "a", "content": "a", "n_predict": 1, "unknown": "a".repeat(400_000)}).to_string();
    let waiting = [(); 2].map(|()| server.open("POST /completion", "", &large));
    server.wait_for_metric("llamacpp:requests_deferred 2");
    assert_eq!(server.post("/tokenize", &json!({"content": "a"})).status, 200);
    drop(waiting);
    assert_eq!(server.send("POST /tokenize", "", &large).status, 200);
    drop(endless);

    let head = "POST /tokenize HTTP/1.1\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n";
    let chunk = format!("{:x}\r\n{large}\r\n", large.len());
    assert_eq!(Reply::read(begin(&server, &format!("{head}{chunk}0\r\n\r\n"))).status, 200);
    let mut too_many = begin(&server, &format!("{head}{chunk}"));
    _ = too_many.write_all(chunk.as_bytes());
    Reply::read(too_many).assert_refused(413, "limit");
}

#[test]
fn idle_and_slow_connections_are_closed() {
    const HEAD: &str = "POST /completion HTTP/1.1\r\nContent-Length: 100000\r\n\r\n";
    let server = Embedded::start(impatient(), &["one"], &[]);
    let silent = begin(&server, "");
    let half_head = begin(&server, "GET /health HTTP/1.1\r\nHo");
    let kept_alive = begin(&server, "GET /health HTTP/1.1\r\n\r\n");
    let half_body = begin(&server, &format!("{HEAD}{{"));
    for (mut socket, answer) in [(silent, ""), (half_head, ""), (kept_alive, "200 OK"), (half_body, "408")] {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        assert!(text.contains(answer), "{text}");
    }
    // A byte now and then keeps neither headers nor a body alive.
    for start in ["GET /health HTTP/1.1\r\nX: ", HEAD] {
        let mut socket = begin(&server, start);
        eventually(|| socket.write_all(b" ").is_err());
    }
}

#[test]
fn the_time_that_the_server_takes_does_not_count() {
    let server = Embedded::start(impatient(), &["one", "two"], &[]);
    let gate = server.controls.gate.lock().unwrap();
    let request = |stream: bool| json!({"model": "two", "prompt": "a", "n_predict": 1, "stream": stream}).to_string();
    let in_hand = server.open("POST /completion", "", &request(false));
    let waiting = server.open("POST /completion", "", &request(true));
    std::thread::sleep(2 * TIMEOUT);
    drop(gate);
    assert_eq!(Reply::read(in_hand).json()["tokens_predicted"], 1);
    assert_eq!(Reply::read(waiting).chunks().pop().unwrap()["tokens_predicted"], 1);
}

#[test]
fn a_stream_that_is_never_read_gives_up_the_engine() {
    let server = Embedded::start(impatient(), &["one"], &[]);
    // Log-probabilities fill the socket's buffers sooner.
    let _unread = server.open(
        "POST /v1/completions",
        "",
        r#"{"prompt": "a", "ignore_eos": true, "stream": true, "logprobs": 100}"#,
    );
    server.wait_for_metric("llamacpp:requests_processing 1");
    assert_eq!(server.chat(json!({"max_tokens": 1})).status, 200);
}

#[cfg(target_os = "linux")]
#[test]
fn running_out_of_file_descriptors_does_not_end_the_server() {
    const DESCRIPTORS: usize = 40;
    let bench = Bench::new();
    let mut command = Command::new("sh");
    let script = format!("ulimit -n {DESCRIPTORS}; exec \"$0\" serve --port 0 {CACHED}");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_hotseat")]).current_dir(bench.path("."));
    command.env("HOTSEAT_CACHE", bench.path("cache")).env_remove("HOTSEAT_API_KEY").env_remove("LLAMA_API_KEY");
    let server = Server::spawn(command);
    let crowd: Vec<TcpStream> = (0..DESCRIPTORS + 10).map(|_| begin(&server, "")).collect();
    // The lowest free descriptor is always the next, so the highest is the last to be taken.
    let highest = PathBuf::from(format!("/proc/{}/fd/{}", server.process.id(), DESCRIPTORS - 1));
    eventually(|| highest.is_symlink());
    drop(crowd);
    assert_eq!(server.chat(json!({})).status, 200);
}

#[test]
fn an_allowed_origin_can_read_even_refusals_and_its_preflight_needs_no_key() {
    const FRIEND: &str = "Origin: http://friend.test\r\n";
    const IS_ALLOWED: &str = "access-control-allow-origin: http://friend.test";
    let mut settings = Settings::default();
    settings.origins = vec!["http://friend.test".into()];
    settings.api_keys = vec!["secret".into()];
    let server = Embedded::start(settings, &["one"], &[]);

    let asking = format!("{FRIEND}Access-Control-Request-Headers: authorization\r\n");
    let preflight = server.send("OPTIONS /v1/chat/completions", &asking, "");
    assert_eq!(preflight.status, 204);
    for line in [IS_ALLOWED, "access-control-allow-methods: get,post", "access-control-allow-headers: authorization"] {
        assert!(preflight.head.lines().any(|own| own == line), "{line}: {}", preflight.head);
    }
    let keyless = server.send("GET /props", FRIEND, "");
    keyless.assert_refused(401, "API key");
    assert!(keyless.head.contains(IS_ALLOWED), "{}", keyless.head);
    assert!(keyless.head.contains("vary: origin"), "{}", keyless.head);

    server.send("OPTIONS /props", "Origin: http://foe.test\r\n", "").assert_refused(403, "Origin");
    server.send("OPTIONS /props", &format!("{FRIEND}Host: foe.test\r\n"), "").assert_refused(403, "Host");
    // Without an origin it is no preflight.
    server.send("OPTIONS /props", "", "").assert_refused(401, "API key");
    server.send("OPTIONS /props", "X-Api-Key: secret\r\n", "").assert_refused(405, "OPTIONS");
}

#[test]
fn a_query_names_a_model_encoded_or_as_typed() {
    let server = Embedded::start(Settings::default(), &["r+", "a b"], &[]);
    for query in ["model=r%2B", "model=r+", "other=1&model=r+", "model=r+&model=a+b"] {
        assert_eq!(server.get(&format!("/props?{query}"))["model_alias"], "r+", "{query}");
    }
    for query in ["model=a%20b", "model=a+b"] {
        server.send(&format!("GET /props?{query}"), "", "").assert_refused(400, "not loaded");
    }
    server.send("GET /props?model=%FF", "", "").assert_refused(404, "no model");
}
