//! From the messages that clients send to those that chat templates expect.

use serde_json::{Map, Value, json};

use crate::Text;
use crate::refusal::{Refusal, Result};
use crate::request::Fields;

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub(crate) struct Conversation {
    messages: Vec<Value>,
    variables: Map<String, Value>,
    /// The start of the reply, where the last message is the assistant's own.
    begun: Option<String>,
    /// Those that the reply may call.
    pub(crate) tools: Vec<Value>,
    pub(crate) calls_in_parallel: bool,
}

fn plain_text(content: &Value) -> Result<String, String> {
    let of_part = |part: &Value| match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text.to_owned()),
        _ => Err(format!("a part of type {} is not supported, only text", part["type"])),
    };
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => Ok(parts.iter().map(of_part).collect::<Result<Vec<_>, _>>()?.join("\n")),
        _ => Err("its content must be a string or a list of parts".into()),
    }
}

fn normalise(mut message: Map<String, Value>) -> Result<Value, String> {
    message.retain(|name, value| !value.is_null() && (name != "tool_calls" || *value != json!([])));
    let role = message.get("role").and_then(Value::as_str).filter(|role| ROLES.contains(role));
    let is_assistant = role.ok_or_else(|| format!("its role must be one of {}", ROLES.join(", ")))? == "assistant";
    let content = match message.get("content") {
        None if is_assistant => String::new(),
        content => plain_text(content.unwrap_or_default())?,
    };
    message.insert("content".into(), content.into());
    Ok(message.into())
}

/// Clients send a call's arguments as JSON text.
fn parse_arguments(message: &mut Value) {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
        if let Some(Ok(parsed @ Value::Object(_))) = arguments.as_str().map(serde_json::from_str) {
            *arguments = parsed;
        }
    }
}

impl Conversation {
    pub(crate) fn new(fields: &Fields) -> Result<Self> {
        let messages = fields.require::<Vec<_>>("messages")?.into_iter().enumerate();
        let messages = messages.map(|(index, message)| {
            normalise(message).map_err(|problem| Refusal::field(&format!("messages[{index}]"), problem))
        });
        let messages = messages.collect::<Result<Vec<_>>>()?;
        if messages.is_empty() {
            return Err(Refusal::field("messages", "it is empty"));
        }
        let mut tools: Vec<Value> = fields.get("tools")?.unwrap_or_default();
        if !tools.iter().all(|tool| tool["function"]["name"].is_string()) {
            return Err(Refusal::field("tools", "each must be a function with a name"));
        }
        let mut variables: Map<_, _> = fields.get("chat_template_kwargs")?.unwrap_or_default();
        let (asks_for_turn, last) = (fields.get("add_generation_prompt")?, &messages[messages.len() - 1]);
        let continues = fields
            .get("continue_final_message")?
            .unwrap_or(asks_for_turn.is_none() && last["role"] == "assistant" && last["tool_calls"].is_null());
        let begun = last["content"].as_str().filter(|begun| continues && !begun.trim().is_empty()).map(str::to_owned);
        variables.insert("add_generation_prompt".into(), (begun.is_none() && asks_for_turn != Some(false)).into());
        variables
            .extend(fields.get::<String>("reasoning_effort")?.map(|effort| ("reasoning_effort".into(), effort.into())));
        variables.extend((!tools.is_empty()).then(|| ("tools".into(), tools.clone().into())));
        if fields.raw("tool_choice").is_some_and(|choice| choice == "none") {
            tools.clear();
        }
        Ok(Self {
            messages,
            variables,
            begun,
            tools,
            calls_in_parallel: fields.get("parallel_tool_calls")?.unwrap_or(true),
        })
    }

    pub(crate) fn render(&self, text: &Text) -> Result<String> {
        let template = text
            .template
            .as_ref()
            .ok_or_else(|| Refusal::field("messages", "the model has no chat template; use /v1/completions"))?;
        if !self.tools.is_empty() && !template.source().contains("tool") {
            return Err(Refusal::field("tools", "the model's chat template has no place for them"));
        }
        let mut messages = self.messages.clone();
        for message in &mut messages {
            if message["role"] == "developer" && !template.source().contains("developer") {
                message["role"] = "system".into();
            }
            // gpt-oss has its own name for it, and takes it only in place of content beside a call.
            if message["reasoning_content"].is_string()
                && message["content"] == ""
                && template.source().contains("message.thinking")
            {
                message["thinking"] = message["reasoning_content"].clone();
            }
        }
        // The template will end the turn, so the prompt is cut at a mark that follows the reply's start.
        const MARK: &str = "HOTSEAT-REPLY-CONTINUES-HERE";
        if let (Some(begun), Some(last)) = (&self.begun, messages.last_mut()) {
            last["content"] = format!("{begun}{MARK}").into();
        }
        let render = |messages: &[Value]| {
            let variables = text.defaults.template_variables.clone().into_iter().chain(self.variables.clone());
            template.render(&variables.chain([("messages".into(), messages.into())]).collect())
        };
        // Most templates want arguments as an object, and a few as the text that they came in.
        let mut parsed = messages.clone();
        parsed.iter_mut().for_each(parse_arguments);
        let rendered = render(&parsed)
            .or_else(|error| if parsed == messages { Err(error) } else { render(&messages).or(Err(error)) });
        let prompt = rendered.map_err(|error| Refusal::field("messages", error))?;
        if self.begun.is_none() {
            return Ok(prompt);
        }
        let cut = prompt.rsplit_once(MARK).map(|(begun, _)| begun.to_owned());
        cut.ok_or_else(|| Refusal::field("messages", "the template leaves out the last one, so it cannot be continued"))
    }
}
