//! `/v1/responses`.

use super::*;

fn ask(server: &Server, changes: Value) -> Reply {
    let request = json!({
        "model": "local",
        "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Rain?"}]}],
        "tool_choice": "auto",
        "parallel_tool_calls": true,
        "store": false,
        "prompt_cache_key": "a",
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": "a"},
    });
    server.post("/v1/responses", &changed(request, changes))
}

/// The response at the end of a stream, whose items must be what the events before it have built.
fn accumulated(reply: &Reply) -> Value {
    let events = typed_events(reply);
    assert_eq!(events[0]["type"], "response.created");
    let mut items = Vec::new();
    let mut open = Value::Null;
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        if event["response"].is_object() {
            continue;
        }
        assert_eq!(event["output_index"], items.len());
        assert!(event["item_id"].is_null() || event["item_id"] == open["id"], "{event}");
        match event["type"].as_str().unwrap().strip_prefix("response.").unwrap() {
            "output_item.added" => open = event["item"].clone(),
            "content_part.added" => open["content"] = json!([event["part"]]),
            "reasoning_summary_part.added" => open["summary"] = json!([event["part"]]),
            "output_text.delta" | "reasoning_text.delta" => append(&mut open["content"][0]["text"], &event["delta"]),
            "reasoning_summary_text.delta" => append(&mut open["summary"][0]["text"], &event["delta"]),
            "function_call_arguments.delta" => append(&mut open["arguments"], &event["delta"]),
            "custom_tool_call_input.delta" => append(&mut open["input"], &event["delta"]),
            "output_item.done" => {
                for field in ["id", "call_id", "content", "summary", "arguments", "input"] {
                    assert_eq!(open[field], event["item"][field]);
                }
                items.push(event["item"].clone());
            }
            other => assert!(other.ends_with(".done"), "{other}"),
        }
    }
    let last = events.last().unwrap();
    assert_eq!(last["type"], format!("response.{}", last["response"]["status"].as_str().unwrap()));
    assert_eq!(last["response"]["output"], json!(items));
    last["response"].clone()
}

/// The response, which must be the same whole and streamed.
fn response(server: &Server, changes: Value) -> Value {
    let changes = changed(changes, json!({"cache_prompt": false}));
    let mut whole = ask(server, changes.clone()).json();
    let mut streamed = accumulated(&ask(server, changed(changes, json!({"stream": true}))));
    for response in [&mut whole, &mut streamed] {
        response["output"] = without_ids(response["output"].take());
        for item in response["output"].as_array_mut().unwrap() {
            // A stream may space its JSON as the model did.
            if let Some(arguments) = item["arguments"].as_str() {
                item["arguments"] = serde_json::from_str(arguments).unwrap();
            }
        }
    }
    for field in ["model", "status", "incomplete_details", "output", "usage"] {
        assert_eq!(whole[field], streamed[field], "{field}");
    }
    whole
}

#[test]
fn a_call_comes_back_as_the_kind_of_item_that_its_tool_has() {
    let (_bench, server) = calling(&[
        json!({"name": "run", "arguments": {"cmd": "ls"}}),
        json!({"name": "goals__get", "arguments": {}}),
        json!({"name": "patch", "arguments": {"input": "+\"a\"\n"}}),
        json!({"name": "tool_search", "arguments": {"query": "q"}}),
    ]);
    let tools = json!([
        {"type": "function", "name": "run", "strict": false, "parameters": {"type": "object"}},
        {"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "get"}]},
        {"type": "custom", "name": "patch"},
        {"type": "tool_search", "execution": "client"},
        {"type": "web_search", "external_web_access": false},
    ]);
    let reply = response(&server, json!({"tools": tools}));
    let items = reply["output"].as_array().unwrap();
    assert_eq!(items[0]["content"], json!([{"type": "reasoning_text", "text": "Hm."}]));
    assert_eq!(items[1]["content"][0]["text"].as_str().unwrap().trim_end(), "Looking.");
    let calls = [
        json!({"type": "function_call", "name": "run", "arguments": {"cmd": "ls"}}),
        json!({"type": "function_call", "namespace": "goals", "name": "get", "arguments": {}}),
        json!({"type": "custom_tool_call", "name": "patch", "input": "+\"a\"\n"}),
        json!({"type": "tool_search_call", "execution": "client", "arguments": {"query": "q"}}),
    ];
    assert_eq!(items[2..], calls.map(|call| changed(call, json!({"status": "completed"}))));
    assert!(reply["status"] == "completed" && reply["tools"] == tools, "{reply}");
}

#[test]
fn a_thought_goes_where_it_is_asked_for_and_a_cut_reply_is_incomplete() {
    let (_bench, server) = calling(&[]);
    let changes =
        json!({"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"], "max_output_tokens": 5});
    let reply = response(&server, changes);
    let thought = &reply["output"][0];
    assert_eq!(thought["summary"], json!([{"type": "summary_text", "text": "Hm."}]));
    assert_eq!(reply["usage"]["output_tokens_details"]["reasoning_tokens"], 3);
    assert_eq!([&reply["status"], &reply["output"][1]["status"]], ["incomplete"; 2]);
    assert_eq!(reply["incomplete_details"]["reason"], "max_output_tokens");

    let wrapped = json!({"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]});
    let count = |input: Value| server.post("/v1/responses/input_tokens", &json!({"input": input})).json();
    let said = json!({"role": "assistant", "content": [{"type": "output_text", "text": "Hm."}]});
    assert_eq!(count(json!([wrapped]))["input_tokens"].as_u64().unwrap(), count(json!([said]))["input_tokens"]);
}

#[test]
fn prewarming_computes_the_prompt_and_no_reply() {
    let (_bench, server) = calling(&[]);
    let warmed = ask(&server, json!({"prompt_cache_options": {"prewarm": true}, "max_output_tokens": 5})).json();
    assert!(warmed["output"] == json!([]) && warmed["usage"]["output_tokens"] == 0, "{warmed}");
    let usage = ask(&server, json!({})).json()["usage"].take();
    assert_eq!(usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"].as_u64().unwrap() - 1);
}

#[test]
fn what_cannot_be_honoured_is_named_as_the_client_spelt_it() {
    let (_bench, server) = calling(&[]);
    let image = json!([{"type": "input_image", "image_url": "data:image/png;base64,AA=="}]);
    for (changes, field) in [
        (json!({"input": null}), "input"),
        (json!({"input": []}), "input"),
        (json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        (json!({"background": true}), "background"),
        (json!({"reasoning": {"mode": "pro"}}), "reasoning.mode"),
        (json!({"reasoning": {"context": "some"}}), "reasoning.context"),
        (json!({"max_output_tokens": u64::MAX}), "max_output_tokens"),
        (json!({"include": ["message.output_text.logprobs"]}), "include[0]"),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0]"),
        (json!({"text": {"format": {"type": "json_schema"}}}), "text.format.schema"),
        (json!({"input": [{"type": "item_reference", "id": "msg_1"}]}), "input[0]"),
        (json!({"input": [{"role": "user", "content": image}]}), "input[0].content[0]"),
        (json!({"input": [{"type": "function_call_output", "call_id": "a", "output": image}]}), "input[0].output[0]"),
    ] {
        let reply = ask(&server, changes);
        reply.assert_refused(400, &format!("`{field}`"));
        assert_eq!(reply.json()["error"]["param"], field);
    }
    let too_long = ask(&server, json!({"input": "a".repeat(3000), "stream": true}));
    assert!(too_long.status == 400 && too_long.json()["error"]["code"] == "context_length_exceeded");
}
