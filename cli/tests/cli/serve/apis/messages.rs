//! `/v1/messages`.

use super::*;

fn ask(server: &Server, changes: Value) -> Reply {
    let request = json!({
        "model": "local",
        "max_tokens": 32000,
        "messages": [{"role": "user", "content": "Rain?"}],
        "tools": [{"name": "rain", "input_schema": {"type": "object"}}],
        "metadata": {"user_id": "me"},
        "resumption": {"type": "disabled"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    });
    server.post("/v1/messages?beta=true", &changed(request, changes))
}

/// Puts a message together from its stream.
fn accumulated(reply: &Reply) -> Value {
    let mut events = typed_events(reply);
    events.retain(|event| event["type"] != "ping");
    assert_eq!(events.pop().unwrap()["type"], "message_stop");
    let last = events.pop().unwrap();
    let message = events.remove(0)["message"].take();
    let mut blocks = Vec::new();
    let mut open = Value::Null;
    let mut input = json!("");
    for event in events {
        assert_eq!(event["index"], blocks.len());
        let delta = &event["delta"];
        match delta["type"].as_str().or(event["type"].as_str()).unwrap() {
            "content_block_start" => open = event["content_block"].clone(),
            "text_delta" => append(&mut open["text"], &delta["text"]),
            "thinking_delta" => append(&mut open["thinking"], &delta["thinking"]),
            "signature_delta" => open["signature"] = delta["signature"].clone(),
            "input_json_delta" => append(&mut input, &delta["partial_json"]),
            "content_block_stop" => {
                if open["type"] == "tool_use" {
                    open["input"] = serde_json::from_str(input.as_str().unwrap()).unwrap();
                    input = json!("");
                }
                blocks.push(open.take());
            }
            other => panic!("{other} is out of place"),
        }
    }
    changed(changed(message, last["delta"].clone()), json!({"content": blocks, "usage": last["usage"]}))
}

/// The message, which must be the same whole and streamed.
fn message(server: &Server, changes: Value) -> Value {
    let changes = changed(changes, json!({"cache_prompt": false}));
    let mut whole = ask(server, changes.clone()).json();
    let mut streamed = accumulated(&ask(server, changed(changes, json!({"stream": true}))));
    for message in [&mut whole, &mut streamed] {
        message["content"] = without_ids(message["content"].take());
    }
    for field in ["type", "role", "model", "content", "stop_reason", "stop_sequence", "usage"] {
        assert_eq!(whole[field], streamed[field], "{field}");
    }
    whole
}

#[test]
fn a_thought_a_text_and_calls_are_blocks_in_that_order() {
    let calls = ["Oslo", "Rome"].map(|city| json!({"name": "rain", "arguments": {"city": city}}));
    let (_bench, server) = calling(&calls);
    let reply = message(&server, json!({"thinking": {"type": "enabled", "budget_tokens": 1024}}));
    let blocks = reply["content"].as_array().unwrap();
    assert_eq!(blocks[0]["thinking"], "Hm.");
    assert_eq!(blocks[1]["text"].as_str().unwrap().trim_end(), "Looking.");
    let uses = ["Oslo", "Rome"].map(|city| json!({"type": "tool_use", "name": "rain", "input": {"city": city}}));
    assert_eq!(blocks[2..], uses);
    assert_eq!(reply["stop_reason"], "tool_use");
    assert_eq!(reply["usage"]["output_tokens"], 9);
}

#[test]
fn a_reply_says_why_it_stopped() {
    let (_bench, server) = calling(&[]);
    for (changes, want) in [
        (json!({}), json!(["end_turn", null])),
        (json!({"max_tokens": 3}), json!(["max_tokens", null])),
        (json!({"stop_sequences": ["never", "king"]}), json!(["stop_sequence", "king"])),
    ] {
        let reply = message(&server, changes);
        assert_eq!(json!([reply["stop_reason"], reply["stop_sequence"]]), want);
    }
    let nearly_full = json!({"tools": [], "messages": [{"role": "user", "content": "a".repeat(1980)}]});
    assert_eq!(message(&server, nearly_full)["stop_reason"], "model_context_window_exceeded");
}

#[test]
fn what_follows_a_call_has_a_block_of_its_own() {
    let (_bench, server) = reciting(&[r#"<tool_call>{"name": "rain", "arguments": {}}</tool_call>"#, "Wait."]);
    let want = json!([{"type": "tool_use", "name": "rain", "input": {}}, {"type": "text", "text": "Wait."}]);
    assert_eq!(message(&server, json!({}))["content"], want);
}

#[test]
fn a_stream_has_no_block_after_a_broken_call() {
    let start = r#"<tool_call>{"name": "rain", "arguments": {"city": "Oslo", "#;
    let whole_call = r#"<tool_call>{"name": "rain", "arguments": {}}</tool_call>"#;
    let (_bench, server) = reciting(&[start, "] ?</tool_call>", "Again.", whole_call]);
    let events = typed_events(&ask(&server, json!({"stream": true})));
    let starts = events.iter().filter_map(|event| event.pointer("/content_block/type"));
    assert_eq!(starts.collect::<Vec<_>>(), ["tool_use"]);
    let last_delta = &events[events.len() - 2];
    assert_eq!(last_delta["delta"]["stop_reason"], "max_tokens");
    assert!(last_delta["usage"]["output_tokens"].as_u64().unwrap() < 4, "{last_delta}");
}

#[test]
fn an_omitted_thought_comes_back_in_its_signature_and_the_billing_line_costs_no_reuse() {
    let (_bench, server) = calling(&[]);
    let blocks = message(&server, json!({"thinking": {"type": "adaptive", "display": "omitted"}}))["content"].take();
    assert_eq!(blocks[0]["thinking"], "");

    let next_turn = |thought: &Value, hash: &str| {
        let billing = json!({"type": "text", "text": format!("x-anthropic-billing-header: cc_version={hash};")});
        let request = json!({"system": [billing, {"type": "text", "text": "You act."}], "messages": [
            {"role": "user", "content": "Rain?"},
            {"role": "assistant", "content": [thought, blocks[1]]},
            {"role": "user", "content": "Go on."},
        ]});
        ask(&server, request).json()["usage"]["input_tokens"].take()
    };
    next_turn(&json!({"type": "thinking", "thinking": "Hm.", "signature": ""}), "1c6");
    assert_eq!(next_turn(&blocks[0], "9f2"), 1);
}

#[test]
fn what_cannot_be_honoured_is_named_as_the_client_spelt_it() {
    let (_bench, server) = calling(&[]);
    let said = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let image = json!({"type": "image", "source": {"type": "base64", "data": "AA=="}});
    let bad_format = json!({"type": "json_schema", "schema": {"type": "none"}});
    for (changes, cause) in [
        (json!({"output_format": bad_format}), "`output_format`"),
        (json!({"output_config": {"format": bad_format}}), "`output_config.format`"),
        (json!({"output_config": {"task_budget": {"type": "tokens", "total": 1}}}), "`output_config.task_budget`"),
        (json!({"resumption": {"type": "enabled"}}), "`resumption`"),
        (json!({"max_tokens": null}), "`max_tokens`: it is required"),
        (json!({"messages": []}), "`messages`"),
        (json!({"system": 7}), "`system`"),
        (json!({"stop_sequences": vec!["a"; 100]}), "`stop_sequences`: there may be 64"),
        (json!({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}), "`tools[0]`: `web_search_"),
        (json!({"tool_choice": {"type": "tool"}}), "`tool_choice.name`"),
        (json!({"mcp_servers": [{"name": "a"}]}), "`mcp_servers`"),
        (json!({"context_management": {"edits": [{"type": "compact_20260112"}]}}), "`context_management.edits[0]`"),
        (said(json!([image])), "`messages[0].content[0]`: a block of type `image`"),
        (said(json!([{"type": "tool_result", "tool_use_id": "a", "content": [image]}])), "reads text only"),
        (said(json!([{"type": "document", "source": {"type": "url"}}])), "`messages[0].content[0].source`"),
        (changed(said("a".repeat(3000).into()), json!({"stream": true})), " tokens > 2000 maximum"),
    ] {
        let reply = ask(&server, changes);
        reply.assert_refused(400, cause);
        assert_eq!(reply.json()["type"], "error");
    }
    let thread = ask(&server, json!({"thread": {"type": "create"}}));
    thread.assert_refused(400, "`thread`");
    assert_eq!(thread.json()["error"]["details"], json!({"error_code": "thread_unsupported_request"}));

    let count = server.post("/v1/messages/count_tokens", &said("a".repeat(3000).into())).json();
    assert_eq!(count["input_tokens"], "[user][assistant]".len() + 3000);
}
