//! The ways in which families write a call.

use serde_json::{Map, Value};

pub(super) const DEEPSEEK_CALLS: &str = "<｜tool▁calls▁begin｜>";

pub(crate) struct Call {
    pub(crate) name: String,
    /// An object.
    pub(crate) arguments: Value,
}

/// Every call in a text, or none if any part of it is not one.
pub(super) fn parse(text: &str, openers: &[&str], tools: &[Value]) -> Option<Vec<Call>> {
    let text = text.trim();
    let Some(&opener) = openers.iter().find(|&opener| text.starts_with(opener)) else { return in_json(text) };
    let read = |body: &str| match body.trim() {
        body if opener == DEEPSEEK_CALLS => body.split("<｜tool▁call▁begin｜>").skip(1).map(after_separator).collect(),
        body if body.starts_with(['{', '[']) => in_json(body.trim_end_matches("</tool_call>")),
        body => in_tags(body, tools).map(|call| vec![call]),
    };
    Some(text.split(opener).skip(1).map(read).collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

pub(super) fn with_json(name: &str, arguments: &str) -> Option<Call> {
    Some(Call { name: name.trim().into(), arguments: serde_json::from_str(arguments).ok().filter(Value::is_object)? })
}

/// Qwen2 and Qwen3, Granite, Llama and Mixtral: an object, or a list of them.
fn in_json(text: &str) -> Option<Vec<Call>> {
    let call = |call: &Value| match (call["name"].as_str()?, call.get("arguments").or(call.get("parameters"))?) {
        (name, Value::String(arguments)) => with_json(name, arguments),
        (name, arguments) => arguments.is_object().then(|| Call { name: name.into(), arguments: arguments.clone() }),
    };
    let calls: Value = serde_json::from_str(text).ok()?;
    calls.as_array().map_or(std::slice::from_ref(&calls), Vec::as_slice).iter().map(call).collect()
}

/// DeepSeek: the name and then JSON, which before V3.1 stood in a code block.
fn after_separator(text: &str) -> Option<Call> {
    let (name, arguments) = text.split_once("<｜tool▁call▁end｜>")?.0.split_once("<｜tool▁sep｜>")?;
    let (name, arguments) = arguments.split_once("```json").filter(|_| name == "function").unwrap_or((name, arguments));
    with_json(name, arguments.trim_end().trim_end_matches("```"))
}

/// Qwen3.5 and GLM: a tag for each argument. Values are not quoted, so only the tool's schema tells text from JSON.
fn in_tags(text: &str, tools: &[Value]) -> Option<Call> {
    let text = text.rsplit_once("</tool_call>")?.0;
    let (text, [before_key, after_key, before_value, after_value]) = match text.strip_prefix("<function=") {
        Some(rest) => (rest, ["<parameter=", ">", "", "</parameter>"]),
        None => (text, ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]),
    };
    let name = text.split(['<', '>']).next()?.trim();
    let schema = &tools.iter().find(|tool| tool["function"]["name"] == name)?["function"]["parameters"]["properties"];
    let (mut arguments, mut rest) = (Map::new(), text);
    while let Some((_, argument)) = rest.split_once(before_key) {
        let (key, argument) = argument.split_once(after_key)?;
        let mut value;
        (value, rest) = argument.split_once(before_value)?.1.split_once(after_value)?;
        if before_value.is_empty() {
            value = value.strip_prefix('\n').unwrap_or(value);
            value = value.strip_suffix('\n').unwrap_or(value);
        }
        let kind = &schema[key.trim()];
        let is_text = kind["type"] == "string" || kind["type"][0] == "string" || kind["anyOf"][0]["type"] == "string";
        let as_json = match value {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        arguments.insert(
            key.trim().into(),
            serde_json::from_str(as_json).ok().filter(|_| !is_text).unwrap_or_else(|| value.into()),
        );
    }
    Some(Call { name: name.into(), arguments: arguments.into() })
}
