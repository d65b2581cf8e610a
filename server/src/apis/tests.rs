//! The requests are shortened from those that Claude Code 2.1.358 and Codex 0.177.4 have sent.

use super::*;
use crate::json::merged;

fn translated(dialect: Dialect, changes: Value) -> Result<Fields> {
    let least = match dialect {
        Dialect::Messages => json!({"messages": [{"role": "user", "content": "Hi"}]}),
        _ => json!({"input": "Hi"}),
    };
    let mut fields = Fields::parse(merged(least, changes).to_string().as_bytes())?;
    translate(&mut fields, dialect)?;
    Ok(fields)
}

/// One of the chat route's fields, as the translation of a request has it.
fn chat_field(dialect: Dialect, changes: Value, name: &str) -> Value {
    translated(dialect, changes).unwrap().raw(name).cloned().unwrap_or_default()
}

fn call(id: &str, name: &str, arguments: &str) -> Value {
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn names_of(tools: &Value) -> Value {
    tools.as_array().unwrap().iter().map(|tool| tool["function"]["name"].clone()).collect()
}

#[test]
fn claude_code_s_turns_become_chat_messages() {
    let text = |text: &str| json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}});
    let request = json!({
        "system": [text("x-anthropic-billing-header: cc_version=2.1.358.1c6;"), text("You act."), text("Be brief.")],
        "messages": [
            {"role": "user", "content": [text("A reminder."), text("Read both.")]},
            {"role": "system", "content": [text("It is Monday.")]},
            {"role": "system", "content": "Only for now.", "clear_at": "next_user_message"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "", "signature": wrap_thought("Two files.")},
                {"type": "redacted_thinking", "data": "AA=="},
                text("Reading."),
                {"type": "tool_use", "id": "a", "name": "Read", "input": {"path": "a"}},
                {"type": "tool_use", "id": "b", "name": "Read", "input": {}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": [text("one"), text("two")]},
                {"type": "tool_result", "tool_use_id": "b", "content": "no path", "is_error": true},
                {"type": "document", "title": "Notes", "source": {"type": "text", "data": "None."}},
            ]},
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "AA=="}, text("So")]},
        ],
    });
    let want = json!([
        {"role": "system", "content": "You act.\nBe brief."},
        {"role": "user", "content": "A reminder.\nRead both."},
        {"role": "system", "content": "It is Monday."},
        {"role": "assistant", "content": "Reading.", "reasoning_content": "Two files.",
            "tool_calls": [call("a", "Read", r#"{"path":"a"}"#), call("b", "Read", "{}")]},
        {"role": "tool", "tool_call_id": "a", "content": "one\ntwo"},
        {"role": "tool", "tool_call_id": "b", "content": "Error: no path"},
        {"role": "user", "content": "Notes\nNone."},
        {"role": "assistant", "content": "So", "reasoning_content": "Hm."},
    ]);
    assert_eq!(chat_field(Dialect::Messages, request, "messages"), want);
}

#[test]
fn a_reminder_after_a_result_joins_it() {
    let request = json!({"messages": [
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Done."}]},
        {"role": "system", "content": "A file has changed."},
    ]});
    let want = json!([{"role": "tool", "tool_call_id": "a", "content": "Done.\nA file has changed."}]);
    assert_eq!(chat_field(Dialect::Messages, request, "messages"), want);
}

#[test]
fn a_system_message_changes_the_tools_on_offer() {
    let tool = |name: &str| json!({"name": name, "input_schema": {"type": "object"}, "defer_loading": true});
    let changes = json!([
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool("new")}},
    ]);
    let request = json!({"tools": [tool("old"), tool("kept")], "messages": [{"role": "system", "content": changes}]});
    assert_eq!(names_of(&chat_field(Dialect::Messages, request, "tools")), json!(["kept", "new"]));
}

#[test]
fn codex_s_items_become_chat_messages() {
    let parts = |kind: &str, text: &str| json!([{"type": kind, "text": text}]);
    let request = json!({"instructions": "You act.", "input": [
        {"type": "message", "role": "developer", "content": parts("input_text", "Only read.")},
        {"role": "user", "content": "Mend it."},
        {"type": "reasoning", "summary": parts("summary_text", "In short."), "encrypted_content": wrap_thought("Hm.")},
        {"type": "message", "role": "assistant", "content": parts("output_text", "Looking.")},
        {"type": "function_call", "call_id": "a", "namespace": "goals", "name": "get", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "+\"a\""},
        {"type": "function_call_output", "call_id": "a", "output": parts("input_text", "none")},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "done"},
        {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "More."), "encrypted_content": "AA=="},
        {"type": "tool_search_call", "call_id": "c", "execution": "client", "arguments": {"query": "q"}},
        {"type": "tool_search_output", "call_id": "c", "tools": [{"type": "function", "name": "found"}]},
    ]});
    let want = json!([
        {"role": "system", "content": "You act."},
        {"role": "developer", "content": "Only read."},
        {"role": "user", "content": "Mend it."},
        {"role": "assistant", "content": "Looking.", "reasoning_content": "Hm.",
            "tool_calls": [call("a", "goals__get", "{}"), call("b", "apply_patch", r#"{"input":"+\"a\""}"#)]},
        {"role": "tool", "tool_call_id": "a", "content": "none"},
        {"role": "tool", "tool_call_id": "b", "content": "done"},
        {"role": "assistant", "content": "", "reasoning_content": "More.",
            "tool_calls": [call("c", "tool_search", r#"{"query":"q"}"#)]},
        {"role": "tool", "tool_call_id": "c", "content": r#"{"tools":["found"]}"#},
    ]);
    assert_eq!(chat_field(Dialect::Responses, request.clone(), "messages"), want);
    assert_eq!(names_of(&chat_field(Dialect::Responses, request, "tools")), json!(["found"]));
}

#[test]
fn each_kind_of_codex_s_tools_is_offered_as_a_function() {
    let mut request = json!({"tools": [
        {"type": "function", "name": "run", "strict": false, "parameters": {"type": "object"}},
        {"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "get"}]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"}},
        {"type": "tool_search", "execution": "client"},
        {"type": "web_search", "external_web_access": false},
    ]});
    let tools = chat_field(Dialect::Responses, request.clone(), "tools");
    assert_eq!(names_of(&tools), json!(["run", "goals__get", "patch", "tool_search"]));
    assert_eq!(tools[0], json!({"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}));
    assert!(tools[2]["function"]["parameters"]["properties"]["input"].to_string().contains("start: A"));

    request["tool_choice"] = json!({"type": "allowed_tools", "mode": "required", "tools": [{"name": "patch"}]});
    assert_eq!(names_of(&chat_field(Dialect::Responses, request.clone(), "tools")), json!(["patch"]));
    assert_eq!(chat_field(Dialect::Responses, request, "tool_choice"), "required");
}

#[test]
fn a_strict_tool_stays_strict() {
    let schema = json!({"type": "object"});
    let function = json!({"type": "function", "name": "f", "parameters": schema, "strict": true});
    for (dialect, tool) in [
        (Dialect::Messages, json!({"name": "f", "input_schema": schema, "strict": true})),
        (Dialect::Responses, json!({"type": "namespace", "name": "n", "tools": [function]})),
        (Dialect::Responses, function),
    ] {
        assert_eq!(chat_field(dialect, json!({"tools": [tool]}), "tools")[0]["function"]["strict"], true, "{tool}");
    }
}

#[test]
fn settings_get_the_chat_route_s_spelling() {
    use Dialect::{Messages, Responses};
    let format = json!({"type": "json_schema", "schema": {"type": "object"}});
    let chat_format = json!({"type": "json_schema", "json_schema": {"name": "reply", "schema": {"type": "object"}}});
    let forced = json!({"type": "function", "function": {"name": "f"}});
    let one_call = json!({"tool_choice": {"type": "auto", "disable_parallel_tool_use": true}});
    let last_reply = |content: Value| json!({"input": [{"role": "assistant", "content": content}]});
    let effort = |level: &str| json!({"role": "system", "output_config": {"effort": level}});
    let later_efforts = json!({"output_config": {"effort": "high"}, "messages": [effort("max"), effort("low")]});
    let context = |name: &str| json!({"reasoning": {"context": name, "mode": "standard"}});
    let switches = |keeps: bool| json!({"preserve_thinking": keeps, "clear_thinking": !keeps});
    for (dialect, request, name, want) in [
        (Messages, later_efforts, "reasoning_effort", json!("low")),
        (Responses, context("all_turns"), "chat_template_kwargs", switches(true)),
        (Responses, context("current_turn"), "chat_template_kwargs", switches(false)),
        (Responses, context("auto"), "chat_template_kwargs", Value::Null),
        (Messages, json!({"tool_choice": {"type": "any"}}), "tool_choice", json!("required")),
        (Messages, json!({"tool_choice": {"type": "tool", "name": "f"}}), "tool_choice", forced.clone()),
        (Messages, one_call, "parallel_tool_calls", json!(false)),
        (Messages, json!({"output_config": {"format": format}}), "response_format", chat_format.clone()),
        (Messages, json!({"output_format": format}), "response_format", chat_format.clone()),
        (Messages, json!({"output_config": {"effort": "low"}}), "reasoning_effort", json!("low")),
        (
            Messages,
            json!({"thinking": {"type": "disabled"}}),
            "chat_template_kwargs",
            json!({"enable_thinking": false}),
        ),
        (Messages, json!({"thinking": {"type": "adaptive"}}), "chat_template_kwargs", Value::Null),
        (Responses, json!({"tool_choice": {"type": "function", "name": "f"}}), "tool_choice", forced),
        (Responses, json!({"text": {"format": format}}), "response_format", chat_format),
        (Responses, json!({"reasoning": {"effort": "none"}}), "reasoning_effort", json!("none")),
        (Responses, last_reply(json!("So")), "continue_final_message", Value::Null),
        (
            Responses,
            last_reply(json!([{"type": "output_text", "text": "So."}])),
            "continue_final_message",
            json!(false),
        ),
    ] {
        assert_eq!(chat_field(dialect, request.clone(), name), want, "{request}");
    }
}

#[test]
fn a_refusal_of_the_translation_names_the_client_s_field() {
    let refusal = Refusal::field("response_format.json_schema", "it is too large");
    let error = refusal.renamed(responses::OWN_NAMES).body()["error"].take();
    assert_eq!(error["param"], "text.format");
    assert_eq!(error["message"], "`text.format`: it is too large");
}
