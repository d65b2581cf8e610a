//! Anthropic's Messages and OpenAI's Responses. The requests are shortened from those that Claude Code 2.1.358 and
//! Codex 0.177.4 have sent. `.ci/clients.py` tests the same routes with the official SDKs.

mod messages;
mod responses;

use super::*;

/// Prints the tools and every field of every message, so that two prompts are equal only if the conversations are.
const TEMPLATE: &str = "{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}\
    {{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}{{ m.tool_call_id }}{% endfor %}[assistant]";

/// A server whose model thinks "Hm.", says "Looking." and then writes these calls, each as JSON.
fn calling(calls: &[Value]) -> (Bench, Server) {
    let calls: Vec<String> = calls.iter().map(|call| format!("\n<tool_call>\n{call}\n</tool_call>")).collect();
    let mut script = vec!["<think>", "Hm", ".", "</think>", "Look", "ing."];
    script.extend(calls.iter().map(String::as_str));
    reciting(&script)
}

/// A server whose model writes these tokens.
fn reciting(script: &[&str]) -> (Bench, Server) {
    let bench = replies::reciting(script);
    bench.write("chat_template.jinja", TEMPLATE);
    let server = Server::start(&bench, "-m . -dev cpu -t 1 -c 2000");
    (bench, server)
}

fn changed(mut request: Value, changes: Value) -> Value {
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

/// The data of a stream's events, each of which must be named after its type.
fn typed_events(reply: &Reply) -> Vec<Value> {
    let events = reply.chunks();
    let names: Vec<&str> = reply.body.lines().filter_map(|line| line.strip_prefix("event: ")).collect();
    assert_eq!(names, events.iter().map(|event| event["type"].as_str().unwrap()).collect::<Vec<_>>());
    assert!(!events.is_empty(), "{}", reply.body);
    events
}

fn append(text: &mut Value, more: &Value) {
    *text = [text.as_str().unwrap(), more.as_str().unwrap()].concat().into();
}

/// The objects of a list without their random ids.
fn without_ids(mut list: Value) -> Value {
    for object in list.as_array_mut().unwrap() {
        object.as_object_mut().unwrap().retain(|name, _| name != "id" && name != "call_id");
    }
    list
}

#[test]
fn the_three_apis_make_one_prompt_of_one_conversation() {
    let (_bench, server) = calling(&[]);
    let question = json!({"role": "user", "content": "Rain?"});
    let schema = json!({"type": "object"});
    let call = json!({"id": "a", "type": "function", "function": {"name": "rain", "arguments": r#"{"city":"Oslo"}"#}});
    let chat = json!({"tools": [{"type": "function", "function": {"name": "rain", "parameters": schema}}], "messages": [
        {"role": "system", "content": "Be brief."},
        question,
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Yes."},
    ]});
    let prompt_tokens = server.chat(chat).json()["usage"]["prompt_tokens"].as_u64().unwrap();

    let messages = json!({"system": "Be brief.", "tools": [{"name": "rain", "input_schema": schema}], "messages": [
        question,
        {"role": "assistant", "content": [
            {"type": "thinking", "thinking": "Hm.", "signature": "AA=="},
            {"type": "tool_use", "id": "a", "name": "rain", "input": {"city": "Oslo"}},
        ]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Yes."}]},
    ]});
    assert_eq!(server.post("/v1/messages/count_tokens", &messages).json(), json!({"input_tokens": prompt_tokens}));
    // The last token of a prompt is always computed.
    let usage = server.post("/v1/messages", &changed(messages, json!({"max_tokens": 1}))).json()["usage"].take();
    assert_eq!([&usage["input_tokens"], &usage["cache_read_input_tokens"]], [1, prompt_tokens - 1]);

    let tool = json!({"type": "function", "name": "rain", "parameters": schema});
    let responses = json!({"instructions": "Be brief.", "tools": [tool], "input": [
        question,
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        {"type": "function_call", "call_id": "a", "name": "rain", "arguments": r#"{"city":"Oslo"}"#},
        {"type": "function_call_output", "call_id": "a", "output": "Yes."},
    ]});
    assert_eq!(server.post("/v1/responses/input_tokens", &responses).json()["input_tokens"], prompt_tokens);
    let usage = server.post("/v1/responses", &responses).json()["usage"].take();
    assert_eq!(usage["input_tokens"], prompt_tokens);
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], prompt_tokens - 1);
}

#[test]
fn a_chat_stream_gives_each_call_its_index_and_one_id() {
    let calls = ["Oslo", "Rome"].map(|city| json!({"name": "rain", "arguments": {"city": city}}));
    let (_bench, server) = calling(&calls);
    let request = json!({"tools": [{"function": {"name": "rain"}}], "ignore_eos": false, "stream": true});
    let mut streamed: Vec<Value> = Vec::new();
    for chunk in server.chat(request).chunks() {
        let Some(delta) = chunk.pointer("/choices/0/delta/tool_calls/0") else { continue };
        if delta["id"].is_string() {
            streamed.push(delta["function"].clone());
        } else {
            append(&mut streamed.last_mut().unwrap()["arguments"], &delta["function"]["arguments"]);
        }
        assert_eq!(delta["index"], streamed.len() - 1);
    }
    for call in &mut streamed {
        call["arguments"] = serde_json::from_str(call["arguments"].as_str().unwrap()).unwrap();
    }
    assert_eq!(streamed, calls);
}

#[test]
fn a_whole_reply_is_cut_short_if_its_limit_falls_within_a_call() {
    let (_bench, server) = reciting(&[
        r#"<tool_call>{"name": "rain", "arguments": {"city": "Oslo"}}</tool_call>"#,
        r#"<tool_call>{"name": "rain", "arguments": {"city": "Ro"#,
        r#"me"}}</tool_call>"#,
    ]);
    let reasons = |limit: u32| {
        let chat = json!({"tools": [{"function": {"name": "rain"}}], "max_tokens": limit});
        let messages = json!({
            "tools": [{"name": "rain", "input_schema": {}}],
            "messages": [{"role": "user", "content": "Rain?"}],
            "max_tokens": limit,
        });
        let responses =
            json!({"tools": [{"type": "function", "name": "rain"}], "input": "Rain?", "max_output_tokens": limit});
        [
            server.chat(chat).json()["choices"][0]["finish_reason"].take(),
            server.post("/v1/messages", &messages).json()["stop_reason"].take(),
            server.post("/v1/responses", &responses).json()["status"].take(),
        ]
    };
    assert_eq!(reasons(2), ["length", "max_tokens", "incomplete"]);
    assert_eq!(reasons(3), ["tool_calls", "tool_use", "completed"]);
}

#[test]
fn an_error_before_the_handler_is_in_the_api_s_own_form_too() {
    const KEY: &str = "x-api-key: secret\r\n";
    let bench = Bench::new();
    let server = Server::start(&bench, "-m . -dev cpu -t 1 --api-key secret --body-limit-mib 0.01");
    let large = " ".repeat(11_000);
    for (route, headers, body, status, kind) in [
        ("POST /v1/API", "x-api-key: wrong\r\n", "{}", 401, "authentication_error"),
        ("POST /v1/API", "Origin: http://foe.test\r\n", "{}", 403, "permission_error"),
        ("POST /v1/API/batches", KEY, "{}", 404, "not_found_error"),
        ("GET /v1/API", "Authorization: Bearer other\r\nx-api-key: secret\r\n", "", 405, "invalid_request_error"),
        ("POST /v1/API?beta=true", KEY, "{", 400, "invalid_request_error"),
        ("POST /v1/API", KEY, &large, 413, "request_too_large"),
    ] {
        let reply = server.send(&route.replace("API", "messages"), headers, body);
        assert_eq!(reply.status, status, "{}", reply.body);
        assert_eq!([&reply.json()["type"], &reply.json()["error"]["type"]], ["error", kind]);
        assert!(reply.head.contains(&format!("content-length: {}", reply.body.len())), "{}", reply.head);

        let reply = server.send(&route.replace("API", "responses"), headers, body);
        let error = reply.json()["error"].take();
        assert!(reply.status == status && error["message"].is_string() && error["code"].is_null(), "{error}");
    }
}
