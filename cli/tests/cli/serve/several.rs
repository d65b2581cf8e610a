//! Several clients at once, and the conversations that are kept between their requests.

use super::*;

/// Like Qwen's templates, it opens a thought, and prints only those since the user's last question.
const FORGETFUL: &str = "\
    {% set last = namespace(question=0) %}\
    {% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}\
    {% for m in messages %}<{{ m.role }}>\
        {% if m.role == 'assistant' and loop.index0 > last.question %}<think>{{ m.reasoning_content }}</think>{% endif %}\
        {{ m.content }}{% for call in m.tool_calls or [] %}[{{ call.function.name }}]{% endfor %}</>\
    {% endfor %}<assistant><think>";

fn turn(role: &str, content: impl ToString) -> Value {
    json!({"role": role, "content": content.to_string()})
}

fn prompt_of(server: &Server, messages: &[Value]) -> String {
    server.post("/apply-template", &json!({"messages": messages})).json()["prompt"].as_str().unwrap().into()
}

#[test]
fn an_agent_s_turn_reuses_nearly_all_that_it_shares_whatever_comes_between() {
    for family in ["qwen3_5_moe_text", "gpt_oss", "qwen2_moe"] {
        let bench = Bench { folder: TinyModel::recorded(family).0.save(), environment: Vec::new() };
        bench.write("chat_template.jinja", FORGETFUL);
        let server = Server::start(&bench, "-m . -dev cpu -t 1 -c 8192 -ub 128 -np 2");
        let mut messages = vec![turn("system", "You are an agent. ".repeat(20))];
        let mut last_prompt = String::new();
        let mut ask = |messages: &[Value]| {
            // The model has a token for each byte.
            let prompt = prompt_of(&server, messages);
            let shared = prompt.bytes().zip(last_prompt.bytes()).take_while(|(new, old)| new == old).count();
            let request = json!({"messages": messages, "max_tokens": 3, "temperature": 0});
            let reply = server.chat(request).json();
            let reused = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_f64().unwrap();
            assert!(reused >= 0.95 * shared as f64, "{family}: {reused} of {shared} at {} messages", messages.len());
            last_prompt = prompt;

            let on_top = [messages, &[turn("user", "What might come next?")]].concat();
            for side in [on_top, vec![turn("user", messages.len())], vec![turn("user", "Name this chat.")]] {
                assert_eq!(server.chat(json!({"messages": side, "max_tokens": 3})).status, 200);
            }
            reply
        };
        let mut last_reply = Value::Null;
        for task in 0..3 {
            messages.push(turn("user", format!("Task {task}.")));
            for step in 0..6 {
                ask(&messages);
                let call = json!({"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}});
                messages.push(json!({"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]}));
                messages.push(turn("tool", format!("Result {step}. ").repeat(6)));
            }
            last_reply = ask(&messages);
        }
        let afresh = json!({"messages": messages, "max_tokens": 3, "temperature": 0, "cache_prompt": false});
        assert_eq!(server.chat(afresh).json()["choices"], last_reply["choices"], "{family}");
    }
}

#[test]
fn clients_share_steps_that_replay_exactly_and_each_gets_what_it_would_alone() {
    let bench = Bench::new();
    let request = |client: usize| {
        // So few tokens are likely that look-up has something to find.
        let likely = json!([[97, 9], [98, 8]]);
        let prompt = format!("Client {client}.");
        json!({"prompt": prompt, "n_predict": 400, "seed": client, "logit_bias": likely, "ignore_eos": true, "cache_prompt": false})
    };
    let alone = Server::start(&bench, "-m . -dev cpu -t 1 -np 1 --spec-type none");
    let want = [0, 1, 2].map(|client| alone.post("/completion", &request(client)).json()["content"].take());

    for drafts in ["none", "ngram --deterministic"] {
        let server = Server::start(&bench, &format!("{CACHED} -c 1000000 --trace t.jsonl --spec-type {drafts}"));
        assert_eq!(server.get("/props")["total_slots"], 4);
        // It keeps every step company, and its leaving disturbs nobody.
        let endless = server.open("POST /completion", "", r#"{"prompt": "a", "ignore_eos": true}"#);
        server.wait_for_metric("llamacpp:requests_processing 1");
        let [first, rest @ ..] =
            [0, 1, 2].map(|client| server.open("POST /completion", "", &request(client).to_string()));
        server.post("/completion", &json!({"prompt": [999]})).assert_refused(400, "999");
        assert_eq!(Reply::read(first).json()["content"], want[0]);
        drop(endless);
        assert_eq!(rest.map(|socket| Reply::read(socket).json()["content"].take()), want[1..]);
        server.wait_for_metric("llamacpp:requests_processing 0");
        let live = server.get("/v1/cache");
        server.stop();

        let trace = std::fs::read_to_string(bench.path("t.jsonl")).unwrap();
        let steps = trace.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let is_shared = |step: &Value| step["requests"].as_array().is_some_and(|all| all.first() != all.last());
        assert!(steps.filter(is_shared).count() >= 100);
        let replayed = &bench.json("compare t.jsonl --policies lru --sizes 0.3MiB -o json")[0];
        for count in ["accesses", "hits", "misses", "uploads"] {
            assert_eq!(replayed[count], live[count], "{count} with drafts from {drafts}");
        }
    }
}

#[test]
fn plan_shows_what_a_server_would_share() {
    let bench = Bench::new();
    assert_eq!(bench.json("plan -m . -dev cpu -o json")["sharing"], Value::Null);
    let sharing = json!({"parallel": 3, "context_each": 512, "cache_ram_mib": 16.0});
    assert_eq!(bench.json("plan -m . -dev cpu -o json -np 3 -cram 16")["sharing"], sharing);
    assert_eq!(bench.json("plan -m . -dev cpu -o json -np -1 -cram -1")["sharing"]["parallel"], 4);
    bench.assert_refused("serve -m . --cache-ram lots", 2, "number of MiB");
}

#[test]
fn each_client_keeps_to_its_own_form_or_else_the_server_s_in_steps_with_drafts() {
    let bench = Bench::new();
    let server =
        Server::start(&bench, r#"-m . -dev cpu -t 1 --spec-type ngram --deterministic --grammar root::="ab"{90}"#);
    let grammars = [Value::Null, json!(r#"root ::= "xyz"{60}"#), json!(r#"root ::= ("1" | "2"){150}"#)];
    let request = |grammar: &Value| json!({"prompt": "a", "grammar": grammar}).to_string();
    let sockets = grammars.each_ref().map(|grammar| server.open("POST /completion", "", &request(grammar)));
    let replies = sockets.map(|socket| Reply::read(socket).json());
    assert_eq!([&replies[0]["content"], &replies[1]["content"]], [&"ab".repeat(90), &"xyz".repeat(60)]);
    let digits = replies[2]["content"].as_str().unwrap();
    assert!(digits.len() == 150 && digits.chars().all(|digit| digit == '1' || digit == '2'), "{digits}");
    assert!(
        replies
            .iter()
            .all(|reply| reply["stop_type"] == "eos" && reply["timings"]["draft_n_accepted"].as_u64() > Some(0))
    );
}
