//! The fields that keep a reply to a form. The model's weights are random, so it keeps to one only if it is made to.

use super::*;

const YES_OR_NO: &str = r#"root ::= "yes" | "no""#;

fn schema() -> Value {
    let properties = json!({"age": {"type": "integer", "minimum": 0, "maximum": 120}, "pet": {"enum": ["cat", "dog"]}});
    json!({"type": "object", "properties": properties, "required": ["age", "pet"]})
}

#[track_caller]
fn assert_fits_schema(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap_or_else(|_| panic!("{text:?}"));
    let has_pet = value["pet"] == "cat" || value["pet"] == "dog";
    assert!(text == text.trim() && value["age"].as_u64().unwrap() <= 120 && has_pet, "{text:?}");
}

/// A chat with room for the whole form. It asks to ignore the end token, which the form overrules.
fn chat(server: &Server, mut changes: Value) -> Reply {
    changes["max_tokens"] = 900.into();
    server.chat(changes)
}

fn serve_with_tools(bench: &Bench) -> Server {
    bench.write("t.jinja", "{{ 'tools' if tools }} {{ messages[0].content }}");
    Server::start(bench, "-m . -dev cpu -t 1 -c 1024 --chat-template-file t.jinja")
}

fn tools() -> Value {
    json!([
        {"type": "function", "function": {"name": "adopt", "parameters": schema()}},
        {"type": "function", "function": {"name": "wait"}},
    ])
}

#[test]
fn every_spelling_of_a_form_holds_on_every_route() {
    let bench = Bench::new();
    let server = Server::start(&bench, "-m . -dev cpu -t 1 -c 1024");
    for fields in [
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "strict": true, "schema": schema()}}}),
        json!({"response_format": {"type": "json_object", "schema": schema()}}),
        json!({"response_format": {"type": "json_object"}, "json_schema": schema(), "grammar": ""}),
    ] {
        let reply = chat(&server, fields);
        assert_eq!(reply.json()["choices"][0]["finish_reason"], "stop");
        assert_fits_schema(&content(&reply));
    }
    let closing = json!({"response_format": {"type": "json_object"}, "logit_bias": {"125": 100}});
    assert_eq!(content(&chat(&server, closing)), "{}");

    let native = server.post("/completion", &json!({"prompt": "a", "json_schema": schema()})).json();
    assert_fits_schema(native["content"].as_str().unwrap());
    let request = json!({"prompt": "a", "grammar": YES_OR_NO, "json_schema": {}, "logit_bias": {"110": 100}});
    assert_eq!(server.post("/v1/completions", &request).json()["choices"][0]["text"], "no");
}

#[test]
fn drafts_leave_a_constrained_reply_as_it_is() {
    let bench = Bench::new();
    let replies = ["", " --spec-type ngram-simple --spec-draft-n-max 4"].map(|drafts| {
        let server = Server::start(&bench, &format!("-m . -dev cpu -t 1{drafts}"));
        let request = json!({"prompt": "a", "seed": 3, "grammar": r#"root ::= ("the same words " [a-c]){12}"#});
        server.post("/completion", &request).json()
    });
    assert_eq!(replies[0]["content"].as_str().unwrap().len(), 12 * 16);
    assert_eq!(replies[0]["content"], replies[1]["content"]);
    assert!(replies[1]["timings"]["draft_n_accepted"].as_u64() > Some(0), "{}", replies[1]);
}

#[test]
fn tool_choice_forces_a_call() {
    let bench = Bench::new();
    let server = serve_with_tools(&bench);
    let only_call = |choice: Value, more: Value| {
        let mut request = json!({"tools": tools(), "tool_choice": choice});
        request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        let reply = chat(&server, request).json();
        assert_eq!(reply["choices"][0]["finish_reason"], "tool_calls", "{reply}");
        let calls = reply["choices"][0]["message"]["tool_calls"].as_array().unwrap();
        assert_eq!(calls.len(), 1);
        calls[0]["function"].clone()
    };
    let named = |name: &str| json!({"type": "function", "function": {"name": name}});
    let call = only_call(named("adopt"), json!({"grammar": YES_OR_NO}));
    assert_fits_schema(call["arguments"].as_str().unwrap());

    let one = json!({"parallel_tool_calls": false});
    only_call(json!("required"), one.clone());
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("wait")]}});
    assert_eq!(only_call(allowed, one.clone())["name"], "wait");

    // Beside a form, the first character decides between a call and an answer.
    only_call(json!("auto"), json!({"parallel_tool_calls": false, "json_schema": schema(), "logit_bias": {"60": 100}}));
    let answer = chat(&server, json!({"tools": tools(), "json_schema": schema(), "logit_bias": {"123": 100}}));
    assert_fits_schema(&content(&answer));
}

#[test]
fn a_form_that_cannot_be_kept_is_refused_by_its_field_and_harms_no_other_request() {
    let bench = Bench::new();
    let server = serve_with_tools(&bench);
    let unique = json!({"properties": {"ids": {"uniqueItems": true}}});
    let unique_tool = json!([{"type": "function", "function": {"name": "pick", "parameters": unique}}]);
    for (fields, cause) in [
        (json!({"grammar": "root ::= ("}), "`grammar`: line 1"),
        (json!({"grammar": 7}), "`grammar`"),
        (json!({"grammar": "root ::= <think>"}), "`grammar`: the model has no token <think>"),
        (json!({"grammar": YES_OR_NO, "json_schema": schema()}), "`grammar`: a schema is given too"),
        (json!({"grammar": YES_OR_NO, "grammar_lazy": true}), "`grammar_lazy`"),
        (json!({"json_schema": unique}), "`json_schema`: `uniqueItems`"),
        (json!({"response_format": {"type": "json_schema"}}), "`response_format`: `json_schema.schema` is required"),
        (json!({"response_format": {"type": "json_object", "schema": {"type": 1}}}), "`response_format`: `type`"),
        (json!({"tool_choice": "required"}), "`tool_choice`: it asks for a call"),
        (json!({"tool_choice": "always", "tools": tools()}), "`tool_choice`: it must be"),
        (json!({"tool_choice": {"type": "function", "function": {"name": "x"}}, "tools": tools()}), "no function `x`"),
        (json!({"tool_choice": "required", "tools": unique_tool}), "`tools`: the parameters of `pick`: `uniqueItems`"),
    ] {
        chat(&server, fields).assert_refused(400, cause);
    }
    server.post("/completion", &json!({"prompt": "a", "tool_choice": "required"})).assert_refused(400, "`tool_choice`");
    let dead_end = json!({"grammar": "root ::= \"a\" stuck | \"b\"\nstuck ::= stuck", "logit_bias": {"97": 100}});
    chat(&server, dead_end).assert_refused(500, "cannot be kept to");
    assert_fits_schema(&content(&chat(&server, json!({"json_schema": schema()}))));
}
