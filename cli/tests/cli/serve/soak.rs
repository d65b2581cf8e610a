//! Sixteen clients on all three APIs, with disconnects and policy swaps. The long run reads the server's memory:
//! `cargo test --workspace --test cli -- --ignored --nocapture soak`.

use std::sync::atomic::{AtomicUsize, Ordering};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

const CLIENTS: u64 = 16;
const REPLY_TOKENS: usize = 16;
const POLICIES: [&str; 4] = ["slru", "default", "arc", "lru"];

#[derive(Clone, Copy, Debug)]
enum Api {
    Chat,
    Messages,
    Responses,
}

impl Api {
    fn route(self) -> &'static str {
        match self {
            Self::Chat => "POST /v1/chat/completions",
            Self::Messages => "POST /v1/messages",
            Self::Responses => "POST /v1/responses",
        }
    }

    fn request(self, messages: &Value, tokens: usize, is_stream: bool) -> String {
        let mut request = match self {
            Self::Chat | Self::Messages => json!({"messages": messages, "max_tokens": tokens}),
            Self::Responses => json!({"input": messages, "max_output_tokens": tokens}),
        };
        request["model"] = "any".into();
        request["temperature"] = 0.into();
        request["stream"] = is_stream.into();
        request.to_string()
    }

    fn text(self, reply: &Reply, is_stream: bool) -> String {
        assert_eq!(reply.status, 200, "{}", reply.body);
        let pointer = match (self, is_stream) {
            (Self::Chat, false) => "/choices/0/message/content",
            (Self::Chat, true) => "/choices/0/delta/content",
            (Self::Messages, false) => "/content/0/text",
            (Self::Messages, true) => "/delta/text",
            (Self::Responses, false) => "/output/0/content/0/text",
            (Self::Responses, true) => "/delta",
        };
        let parts = if is_stream { reply.chunks() } else { vec![reply.json()] };
        parts.iter().filter_map(|part| part.pointer(pointer)?.as_str()).collect()
    }
}

/// Some messages, and the reply that they get from a server which has no other client and reuses nothing.
struct Case {
    messages: Value,
    reply: String,
}

/// Twelve conversations at each of three lengths. Each starts as a third of the others do.
fn cases(bench: &Bench) -> Vec<Case> {
    let lone = Server::start(bench, "-m . -dev cpu -t 1 -c 1024 -np 1 --cache-ram 0 --spec-type none");
    let mut cases = Vec::new();
    for conversation in 0..12 {
        let mut messages = Vec::new();
        for turn in 0..3 {
            let question =
                format!("{}Question {turn} of {conversation}.", format!("Topic {}. ", conversation % 3).repeat(9));
            messages.push(json!({"role": "user", "content": question}));
            let request =
                json!({"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0, "cache_prompt": false});
            let reply = content(&lone.post("/v1/chat/completions", &request));
            cases.push(Case { messages: messages.clone().into(), reply });
            messages.push(json!({"role": "assistant", "content": "An answer."}));
        }
    }
    cases
}

#[derive(Default, Debug)]
struct Tally {
    replies: AtomicUsize,
    disconnects: AtomicUsize,
    swaps: AtomicUsize,
}

fn act_as_client(client: &Client, cases: &[Case], seed: u64, actions: usize, tally: &Tally) {
    let mut chance = ChaCha8Rng::seed_from_u64(seed);
    for _ in 0..actions {
        let api = [Api::Chat, Api::Messages, Api::Responses][chance.random_range(0..3)];
        let case = &cases[chance.random_range(0..cases.len())];
        let counter = match chance.random_range(0..10) {
            0 => {
                let policy = POLICIES[chance.random_range(0..POLICIES.len())];
                assert_eq!(client.post("/v1/cache", &json!({"policy": policy})).status, 200);
                &tally.swaps
            }
            // It leaves while it waits, or once its reply has begun.
            leaves @ (1 | 2) => {
                let socket = client.open(api.route(), "", &api.request(&case.messages, 200, true));
                if leaves == 2 {
                    socket.peek(&mut [0]).unwrap();
                }
                &tally.disconnects
            }
            _ => {
                let is_stream = chance.random();
                let reply = client.send(api.route(), "", &api.request(&case.messages, REPLY_TOKENS, is_stream));
                assert_eq!(api.text(&reply, is_stream), case.reply, "{api:?}: {}", case.messages);
                &tally.replies
            }
        };
        counter.fetch_add(1, Ordering::Relaxed);
    }
}

/// Calls `after_round` whenever every client has done so many things, and the server is idle.
fn soak(rounds: u64, actions: usize, mut after_round: impl FnMut(&Server)) -> Tally {
    let bench = Bench { folder: TinyModel::recorded("qwen3_5_moe_text").0.save(), environment: Vec::new() };
    let cases = cases(&bench);
    // There is RAM for only some of the conversations.
    let server = Server::start(&bench, &format!("{CACHED} -c 1024 --cache-ram 8 --shadow lru"));
    let tally = Tally::default();
    for round in 0..rounds {
        std::thread::scope(|scope| {
            for seed in round * CLIENTS..(round + 1) * CLIENTS {
                let (client, cases, tally) = (&server.client, &cases, &tally);
                scope.spawn(move || act_as_client(client, cases, seed, actions, tally));
            }
        });
        server.wait_for_metric("llamacpp:requests_processing 0");
        server.wait_for_metric("llamacpp:requests_deferred 0");
        after_round(&server);
    }
    let log = server.stop();
    // The only warning is that the context is longer than the model's own. A failure of the server's would be another.
    assert_eq!(log.matches("warning").count(), 1, "{log}");
    tally
}

#[test]
fn sixteen_clients_on_three_apis_each_get_the_right_replies() {
    let tally = soak(1, 8, |_| ());
    assert!([tally.replies, tally.disconnects, tally.swaps].into_iter().all(|count| count.into_inner() > 5));
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "takes minutes"]
fn so_they_do_for_ten_thousand_requests_at_level_memory() {
    let mut resident_kib = Vec::new();
    let tally = soak(10, 70, |server| resident_kib.push(server.memory_kib("VmRSS")));
    println!("{tally:?}; KiB after each round: {resident_kib:?}");
    let (early, late) = resident_kib.split_at(3);
    assert!(*late.iter().max().unwrap() <= early.iter().max().unwrap() * 11 / 10);
}
