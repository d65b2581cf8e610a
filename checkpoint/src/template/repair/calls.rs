//! Repairs to tools, calls and their results.

use std::collections::{HashMap, VecDeque};

use serde_json::{Map, Value, json};

use super::calls_of;
use crate::template::chat::Draft;

type Object = Map<String, Value>;

fn calls_in(messages: &mut [Value]) -> impl Iterator<Item = &mut Object> {
    let lists = messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut());
    lists.flatten().filter_map(Value::as_object_mut)
}

fn arguments_in(messages: &mut [Value]) -> impl Iterator<Item = &mut Value> {
    calls_in(messages).filter_map(|call| call.get_mut("function")?.get_mut("arguments"))
}

fn fill(object: &mut Object, field: &str, value: Value) {
    if object.get(field).is_none_or(Value::is_null) {
        object.insert(field.into(), value);
    }
}

/// Gives the fields that the API lets a client leave out the values that mean the same.
pub(super) fn fill_gaps(draft: &mut Draft) {
    let tools = draft.variables.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten();
    for tool in tools.filter_map(Value::as_object_mut) {
        let Some(Value::Object(function)) = tool.get_mut("function") else { continue };
        fill(function, "description", "".into());
        fill(function, "parameters", json!({}));
        if let Some(Value::Object(parameters)) = function.get_mut("parameters") {
            fill(parameters, "type", "object".into());
            fill(parameters, "properties", json!({}));
            let properties = parameters["properties"].as_object_mut().into_iter().flat_map(Map::values_mut);
            for property in properties.filter_map(Value::as_object_mut) {
                fill(property, "description", "".into());
            }
        }
        fill(tool, "type", "function".into());
    }

    let mut names = HashMap::new();
    for call in calls_in(&mut draft.messages) {
        fill(call, "type", "function".into());
        let id = call.get("id").cloned().unwrap_or_default();
        let Some(Value::Object(function)) = call.get_mut("function") else { continue };
        if function.get("arguments").is_none_or(is_blank) {
            function.insert("arguments".into(), json!({}));
        }
        if let Some(name) = function.get("name") {
            names.insert(id, name.clone());
        }
    }
    for message in draft.messages.iter_mut().filter_map(Value::as_object_mut) {
        fill(message, "content", "".into());
        if let Some(name) = message.get("tool_call_id").and_then(|id| names.get(id)) {
            fill(message, "name", name.clone());
        }
    }
}

fn is_blank(arguments: &Value) -> bool {
    arguments.is_null() || arguments.as_str().is_some_and(|text| matches!(text.trim(), "" | "null"))
}

/// Clients send a call's arguments as JSON text, and most templates want an object.
pub(super) fn parse_arguments(messages: &mut [Value]) {
    for arguments in arguments_in(messages) {
        if let Some(Ok(parsed @ Value::Object(_))) = arguments.as_str().map(serde_json::from_str) {
            *arguments = parsed;
        }
    }
}

/// Arguments that are no object, as those of a call that was cut short, become the only field of one.
pub(super) fn arguments_as_objects(messages: &mut [Value]) {
    parse_arguments(messages);
    for arguments in arguments_in(messages) {
        if is_blank(arguments) {
            *arguments = json!({});
        } else if !arguments.is_object() {
            *arguments = json!({"arguments": arguments.take()});
        }
    }
}

pub(super) fn arguments_as_text(messages: &mut [Value]) {
    for arguments in arguments_in(messages) {
        if !arguments.is_string() {
            *arguments = arguments.to_string().into();
        }
    }
}

/// DeepSeek-R1's templates print a turn's calls only if its content is null.
pub(super) fn null_for_empty_content(messages: &mut [Value]) {
    for message in messages {
        if !calls_of(message).is_empty() && message["content"] == "" {
            message["content"] = Value::Null;
        }
    }
}

/// Mistral's templates insist on nine letters or digits. Ids are numbered in order, so earlier turns keep theirs.
pub(super) fn shorten_ids(messages: &mut [Value]) {
    let mut numbers = HashMap::new();
    let mut shorten = |id: &mut Value| {
        if id.as_str().is_none_or(|id| id.len() != 9) {
            let next = numbers.len();
            *id = format!("call{:05}", numbers.entry(id.take()).or_insert(next)).into();
        }
    };
    for message in messages {
        if message["role"] == "tool" {
            shorten(&mut message["tool_call_id"]);
        }
        for call in calls_in(std::slice::from_mut(message)) {
            shorten(call.entry("id").or_insert(Value::Null));
        }
    }
}

/// Turns calls that were made together into a turn each, followed by its result. Llama 3's template refuses several in
/// one turn, and gpt-oss's prints only the first.
pub(super) fn one_per_turn(messages: &mut Vec<Value>) {
    let mut rest = VecDeque::from(std::mem::take(messages));
    while let Some(mut message) = rest.pop_front() {
        if calls_of(&message).len() < 2 {
            messages.push(message);
            continue;
        }
        let calls = calls_of(&message).to_vec();
        let result_count = rest.iter().take_while(|next| next["role"] == "tool").count();
        let mut results: VecDeque<Value> = rest.drain(..result_count).collect();
        let has_ids = results.iter().any(|result| !result["tool_call_id"].is_null());
        for call in calls {
            let own = results.iter().position(|result| !has_ids || result["tool_call_id"] == call["id"]);
            message["tool_calls"] = json!([call]);
            messages.push(message);
            messages.extend(own.and_then(|index| results.remove(index)));
            message = json!({"role": "assistant", "content": ""});
        }
        messages.extend(results);
    }
}
