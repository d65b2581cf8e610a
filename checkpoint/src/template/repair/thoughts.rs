//! Repairs that put a thought where a template looks for it.

use serde_json::Value;

use super::{calls_of, joined};

/// The thought of an assistant's turn, under any of the names that clients have for it.
pub(in crate::template) fn thought_of(message: &Value) -> Option<&str> {
    if message["role"] != "assistant" {
        return None;
    }
    let mut thoughts = ["reasoning_content", "reasoning", "thinking"].iter().filter_map(|name| message[name].as_str());
    thoughts.find(|thought| !thought.trim().is_empty())
}

pub(super) fn copy_to(messages: &mut [Value], fields: &[&str]) {
    for message in messages {
        let Some(thought) = thought_of(message).map(Value::from) else { continue };
        for field in fields {
            message[field] = thought.clone();
        }
    }
}

/// gpt-oss calls it `thinking`, and takes it only in place of content.
pub(super) fn copy_in_place_of_empty_content(messages: &mut [Value]) {
    for message in messages {
        if message["reasoning_content"].is_string() && message["content"] == "" {
            message["thinking"] = message["reasoning_content"].clone();
        }
    }
}

/// Beside a call, gpt-oss prints either the thought or the content as its analysis, and refuses to have both.
pub(super) fn join_with_content(messages: &mut [Value]) {
    for message in messages {
        if !calls_of(message).is_empty()
            && let Some(thought) = thought_of(message)
        {
            message["thinking"] = joined(thought.into(), message["content"].as_str().unwrap_or_default()).into();
            message["content"] = "".into();
        }
    }
}

/// gpt-oss refuses content that still has its analysis, as a reply does whose thought was not parted from it.
pub(super) fn take_out_of_content(messages: &mut [Value]) {
    for message in messages {
        if message["role"] == "assistant"
            && let Some(content) = message["content"].as_str().map(str::to_owned)
            && let Some(analysis) = content.strip_prefix("<|channel|>analysis<|message|>")
        {
            let (thought, rest) = analysis.split_once("<|end|>").unwrap_or((analysis, ""));
            message["thinking"] = thought.into();
            message["content"] = rest.rsplit("<|channel|>final<|message|>").next().into();
        }
    }
}
