//! Refusing images, audio, videos and files. The template of a model that can see would write a placeholder for one,
//! and the model would answer as if it had seen something.

use serde_json::{Map, Value};

use crate::{Error, Result};

/// Something that is not text.
struct Medium {
    /// With its article, for a message.
    noun: &'static str,
    /// What clients call it: the `type` of a part of a message, or a field of a part, a message or a request.
    names: &'static [&'static str],
}

/// As the APIs of OpenAI, Anthropic, Google, Ollama, llama-server, vLLM and SGLang name them, and transformers.
const MEDIA: [Medium; 4] = [
    Medium {
        noun: "an image",
        names: &[
            "image",
            "images",
            "image_url",
            "input_image",
            "image_data",
            "image_file",
            "image_embeds",
            "image_pil",
        ],
    },
    Medium { noun: "audio", names: &["audio", "audios", "audio_url", "input_audio", "audio_data", "audio_embeds"] },
    Medium { noun: "a video", names: &["video", "videos", "video_url", "input_video", "video_data"] },
    Medium {
        noun: "an image or another file",
        names: &["file", "input_file", "inline_data", "inlineData", "multimodal_data", "multi_modal_data"],
    },
];

/// The fields that can hold parts.
const HOLDERS: [&str; 4] = ["content", "parts", "output", "prompt"];

/// Says what is wrong, if `name` is a medium's.
fn problem_with(name: &str) -> Option<String> {
    let noun = MEDIA.iter().find(|medium| medium.names.contains(&name))?.noun;
    Some(format!("{noun} (`{name}`) is not supported, since Hotseat reads text only; leave it out"))
}

/// Clients send the fields that they do not use as well.
fn is_unused(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.trim().is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Bool(true) | Value::Object(_) => false,
    }
}

fn problem_in_field(name: &str, value: &Value) -> Option<String> {
    if is_unused(value) {
        None
    } else if HOLDERS.contains(&name) {
        problem_in(value)
    } else {
        problem_with(name)
    }
}

/// Looks at a message, a part, or a list of parts.
fn problem_in(value: &Value) -> Option<String> {
    match value {
        Value::Array(parts) => parts.iter().find_map(problem_in),
        // Such a result is the tool's own data, in which `image` may mean anything.
        Value::Object(_) if value["role"] == "tool" && value["content"].is_object() => None,
        Value::Object(fields) => {
            let by_type = value["type"].as_str().and_then(problem_with);
            by_type.or_else(|| fields.iter().find_map(|(name, field)| problem_in_field(name, field)))
        }
        _ => None,
    }
}

pub(crate) fn refuse_in_messages(messages: &[Value]) -> Result<()> {
    for (index, message) in messages.iter().enumerate() {
        if let Some(problem) = problem_in(message) {
            return Err(Error::NotText { field: format!("messages[{index}]"), problem });
        }
    }
    Ok(())
}

/// Fails with [`Error::NotText`] if any field of a request, or any of its messages, has something that is not text.
pub fn refuse_in_request(fields: &Map<String, Value>) -> Result<()> {
    for (name, value) in fields {
        if let Some(problem) = problem_in_field(name, value) {
            return Err(Error::NotText { field: name.clone(), problem });
        }
    }
    match fields.get("messages") {
        Some(Value::Array(messages)) => refuse_in_messages(messages),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn check(request: Value) -> Result<()> {
        refuse_in_request(request.as_object().unwrap())
    }

    #[test]
    fn a_medium_is_found_however_a_message_holds_it() {
        let user = |content: Value| json!({"role": "user", "content": content});
        let image = json!({"type": "image", "source": {"type": "base64", "data": "AA=="}});
        for (message, cause) in [
            (user(json!([{"type": "text", "text": "a"}, {"type": "image_url"}])), "an image (`image_url`)"),
            (user(json!([{"type": "input_audio", "input_audio": {"data": "AA=="}}])), "audio (`input_audio`)"),
            (user(json!([{"type": "video_url", "video_url": {"url": "a.mp4"}}])), "a video (`video_url`)"),
            (user(json!([{"type": "file", "file": {"file_id": "1"}}])), "file (`file`)"),
            // Qwen3-VL's template goes by the field, whatever the type says.
            (user(json!([{"type": "text", "image": "a.png"}])), "an image (`image`)"),
            (user(image.clone()), "an image"),
            (user(json!([{"type": "tool_result", "content": [image]}])), "an image"),
            (json!({"role": "tool", "content": [{"output": [image]}]}), "an image"),
            (json!({"role": "user", "content": "a", "images": ["AA=="]}), "an image (`images`)"),
            (json!({"role": "user", "parts": [{"inlineData": {"data": "AA=="}}]}), "(`inlineData`)"),
        ] {
            let error = check(json!({"messages": [user("a".into()), message]})).unwrap_err().to_string();
            assert!(error.starts_with("`messages[1]`: ") && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn empty_fields_and_a_tool_s_own_data_are_no_media() {
        let data = json!({"type": "file", "image": "debian"});
        let request = json!({"image_data": [], "audio": null, "tools": [data], "messages": [
            {"role": "user", "content": [{"type": "text", "text": "image", "image": null}], "images": []},
            {"role": "assistant", "audio": null, "tool_calls": [{"function": {"name": "run", "arguments": data}}]},
            {"role": "tool", "content": data},
        ]});
        check(request).unwrap();
    }
}
