//! The forms in which model families write a call of a tool.

use serde_json::{Map, Value};

use super::gemma;

const DEEPSEEK_START: &str = "<｜tool▁calls▁begin｜>";
const CALL_END: &str = "</tool_call>";

/// The markers that calls start with.
pub(super) const STARTS: [&str; 6] =
    ["<tool_call>", "<|tool_call|>", "[TOOL_CALLS]", "<|python_tag|>", DEEPSEEK_START, gemma::CALL_START];
/// Llama 3 also calls with no marker, by a reply that is one JSON object and starts like this.
pub(super) const UNMARKED_STARTS: [&str; 2] = [r#"{"name":"#, r#"{"type": "function""#];
/// What the markers within a call, and at its end, start with.
pub(super) const INNER_MARKERS: [&str; 6] = [CALL_END, "<arg_", "</arg_", "<｜tool▁", gemma::CALL_END, gemma::QUOTE];

/// A call of a tool.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Call {
    /// The tool's name.
    pub name: String,
    /// A JSON object.
    pub arguments: Value,
}

impl Call {
    /// `None` unless `arguments` is the text of a JSON object.
    pub(super) fn with_json(name: &str, arguments: &str) -> Option<Self> {
        let arguments: Map<String, Value> = serde_json::from_str(arguments).ok()?;
        Some(Self { name: name.trim().to_owned(), arguments: arguments.into() })
    }
}

pub(super) fn find_tool<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().find(|tool| tool["function"]["name"] == name)
}

/// Every call in a text, or `None` if any part of it is not one.
pub(super) fn parse(text: &str, tools: &[Value]) -> Option<Vec<Call>> {
    let text = text.trim();
    if text.starts_with(gemma::CALL_START) {
        return gemma::parse_calls(text);
    }
    let Some(start) = STARTS.into_iter().find(|start| text.starts_with(start)) else { return parse_json(text) };
    let mut calls = Vec::new();
    for body in text.split(start).skip(1) {
        let body = body.trim();
        if start == DEEPSEEK_START {
            for call in body.split("<｜tool▁call▁begin｜>").skip(1) {
                calls.push(parse_deepseek(call)?);
            }
        } else if body.starts_with(['{', '[']) {
            calls.extend(parse_json(body.trim_end_matches(CALL_END))?);
        } else {
            calls.push(parse_tagged(body, tools)?);
        }
    }
    Some(calls)
}

/// Qwen2, Qwen3, Granite, Llama and Mixtral write `{"name": "rain", "arguments": {"days": 3}}`, or a list of such.
fn parse_json(text: &str) -> Option<Vec<Call>> {
    match serde_json::from_str(text).ok()? {
        Value::Array(calls) => calls.iter().map(call_from_json).collect(),
        call => Some(vec![call_from_json(&call)?]),
    }
}

fn call_from_json(call: &Value) -> Option<Call> {
    let name = call["name"].as_str()?;
    let arguments = call.get("arguments").or(call.get("parameters"))?;
    match arguments {
        Value::String(text) => Call::with_json(name, text),
        Value::Object(_) => Some(Call { name: name.to_owned(), arguments: arguments.clone() }),
        _ => None,
    }
}

/// DeepSeek writes the name, a separator and JSON. Before V3.1 it wrote `function`, the separator, the name, and the
/// JSON in a code block.
fn parse_deepseek(text: &str) -> Option<Call> {
    let (call, _) = text.split_once("<｜tool▁call▁end｜>")?;
    let (before_separator, after_separator) = call.split_once("<｜tool▁sep｜>")?;
    let after_separator = after_separator.trim_end().trim_end_matches("```");
    if before_separator == "function"
        && let Some((name, arguments)) = after_separator.split_once("```json")
    {
        return Call::with_json(name, arguments);
    }
    Call::with_json(before_separator, after_separator)
}

/// The tags around each argument, in a family that writes no JSON.
struct ArgumentTags {
    before_key: &'static str,
    after_key: &'static str,
    before_value: &'static str,
    after_value: &'static str,
    /// Whether a value stands on lines of its own, so that the line break at each end is no part of it.
    has_value_on_own_lines: bool,
}

/// After `<function=rain>`, Qwen3.5 writes `<parameter=days>`, `3` and `</parameter>`, on a line each.
const QWEN_TAGS: ArgumentTags = ArgumentTags {
    before_key: "<parameter=",
    after_key: ">",
    before_value: "",
    after_value: "</parameter>",
    has_value_on_own_lines: true,
};

/// After `rain`, GLM writes `<arg_key>days</arg_key><arg_value>3</arg_value>`.
const GLM_TAGS: ArgumentTags = ArgumentTags {
    before_key: "<arg_key>",
    after_key: "</arg_key>",
    before_value: "<arg_value>",
    after_value: "</arg_value>",
    has_value_on_own_lines: false,
};

fn parse_tagged(text: &str, tools: &[Value]) -> Option<Call> {
    let (call, _) = text.rsplit_once(CALL_END)?;
    match call.strip_prefix("<function=") {
        Some(call) => parse_with_tags(call, &QWEN_TAGS, tools),
        None => parse_with_tags(call, &GLM_TAGS, tools),
    }
}

/// `call` starts with the tool's name.
fn parse_with_tags(call: &str, tags: &ArgumentTags, tools: &[Value]) -> Option<Call> {
    let name = call.split(['<', '>']).next()?.trim();
    let schemas = &find_tool(tools, name)?["function"]["parameters"]["properties"];
    let mut arguments = Map::new();
    let mut unread = call;
    while let Some((_, from_key)) = unread.split_once(tags.before_key) {
        let (key, after_key) = from_key.split_once(tags.after_key)?;
        let (_, from_value) = after_key.split_once(tags.before_value)?;
        let (mut value, after_value) = from_value.split_once(tags.after_value)?;
        if tags.has_value_on_own_lines {
            value = value.strip_prefix('\n').unwrap_or(value);
            value = value.strip_suffix('\n').unwrap_or(value);
        }
        let key = key.trim();
        arguments.insert(key.to_owned(), typed_value(value, &schemas[key]));
        unread = after_value;
    }
    Some(Call { name: name.to_owned(), arguments: arguments.into() })
}

/// A value between tags has no quotes, so only its schema tells the text `12` from the number.
fn typed_value(text: &str, schema: &Value) -> Value {
    let first_types = [&schema["type"], &schema["type"][0], &schema["anyOf"][0]["type"]];
    if first_types.into_iter().any(|kind| kind == "string") {
        return text.into();
    }
    bare_value(text).unwrap_or_else(|| text.into())
}

/// A value that is no text, or has JSON's quotes.
pub(super) fn bare_value(text: &str) -> Option<Value> {
    // Templates print earlier calls' values in Python's spelling, and models follow them.
    match text {
        "True" => Some(Value::Bool(true)),
        "False" => Some(Value::Bool(false)),
        "None" => Some(Value::Null),
        _ => serde_json::from_str(text).ok(),
    }
}
