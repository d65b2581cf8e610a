//! From the messages that clients send to those that chat templates expect.

use hotseat_checkpoint::{Chat, ChatPrompt, ChatTemplate};
use hotseat_runner::constraint::ChatReply;
use hotseat_runner::reply::Turn;
use serde_json::{Map, Value};

use crate::constraint::ToolChoice;
use crate::refusal::{Refusal, Result};
use crate::request::Fields;
use crate::{Defaults, Text};

const ROLES: [&str; 5] = ["system", "developer", "user", "assistant", "tool"];

pub(crate) struct Conversation {
    messages: Vec<Value>,
    /// The request's own variables for the template.
    variables: Map<String, Value>,
    /// The request's `add_generation_prompt`.
    asks_for_turn: Option<bool>,
    /// The request's `continue_final_message`.
    continues: Option<bool>,
    /// Whether the request's `reasoning_format` leaves a thought in the content.
    reasoning_in_content: Option<bool>,
    tool_choice: ToolChoice,
}

fn text_of_part(part: &Value) -> Result<&str, String> {
    match part["text"].as_str() {
        Some(text) if part["type"] == "text" => Ok(text),
        _ => Err(format!("a part of type {} is not supported, since Hotseat reads text only", part["type"])),
    }
}

/// Takes a message's empty fields away, and makes its content one string. It works in place, since there may be very many.
fn normalise(message: &mut Value) -> Result<(), String> {
    let role = message["role"].as_str().filter(|role| ROLES.contains(role));
    let role = role.ok_or_else(|| format!("its role must be one of {}", ROLES.join(", ")))?;
    match &message["content"] {
        Value::String(_) => {}
        // A tool may have nothing to say, and the assistant nothing but a call.
        Value::Null if role == "assistant" || role == "tool" || message.get("content").is_some() => {
            message["content"] = "".into();
        }
        Value::Array(parts) => {
            let text = parts.iter().map(text_of_part).collect::<Result<Vec<_>, _>>()?.join("\n");
            message["content"] = text.into();
        }
        _ => return Err("its content must be a string or a list of parts".into()),
    }
    if let Value::Object(fields) = message {
        fields.retain(|name, value| !(value.is_null() || name == "tool_calls" && *value == Value::Array(Vec::new())));
    }
    Ok(())
}

fn take_messages(fields: &mut Fields) -> Result<Vec<Value>> {
    let mut messages = match fields.raw_mut("messages").map(Value::take) {
        None | Some(Value::Null) => return Err(Refusal::field("messages", "it is required")),
        Some(Value::Array(messages)) => messages,
        Some(_) => return Err(Refusal::field("messages", "it must be a list")),
    };
    if messages.is_empty() {
        return Err(Refusal::field("messages", "it is empty"));
    }
    for (index, message) in messages.iter_mut().enumerate() {
        normalise(message).map_err(|problem| Refusal::field(&format!("messages[{index}]"), problem))?;
    }
    Ok(messages)
}

fn variables_of(fields: &Fields) -> Result<Map<String, Value>> {
    let mut variables: Map<_, _> = fields.get("chat_template_kwargs")?.unwrap_or_default();
    if let Some(effort) = fields.get::<String>("reasoning_effort")? {
        variables.insert("reasoning_effort".into(), effort.into());
    }
    // In quotes it would be true to a template, whatever it said.
    if let Some(thinks) = variables.get("enable_thinking").and_then(|text| text.as_str()?.parse::<bool>().ok()) {
        variables.insert("enable_thinking".into(), thinks.into());
    }
    let budget = fields.raw("reasoning_budget_tokens").or(fields.raw("thinking_budget_tokens"));
    // The second is how OpenAI's Responses API and OpenRouter spell it.
    let asks_for_no_thought = variables.get("reasoning_effort").is_some_and(|effort| effort == "none")
        || fields.raw("reasoning").is_some_and(|reasoning| reasoning["effort"] == "none")
        || budget.is_some_and(|budget| *budget == 0);
    // Said outright, so that it overrules a server that thinks by default.
    if asks_for_no_thought {
        variables.entry("enable_thinking").or_insert(false.into());
    }
    Ok(variables)
}

impl Conversation {
    /// Takes the messages out of `fields`.
    pub(crate) fn new(fields: &mut Fields) -> Result<Self> {
        let messages = take_messages(fields)?;
        let tools: Vec<Value> = fields.get("tools")?.unwrap_or_default();
        if !tools.iter().all(|tool| tool["function"]["name"].is_string()) {
            return Err(Refusal::field("tools", "each must be a function with a name"));
        }
        let mut variables = variables_of(fields)?;
        if !tools.is_empty() {
            variables.insert("tools".into(), tools.clone().into());
        }
        Ok(Self {
            messages,
            variables,
            asks_for_turn: fields.get("add_generation_prompt")?,
            continues: fields.get("continue_final_message")?,
            reasoning_in_content: fields.raw("reasoning_format").and_then(|format| match format.as_str()? {
                "none" => Some(true),
                "auto" | "deepseek" => Some(false),
                _ => None,
            }),
            tool_choice: ToolChoice::of(fields, tools)?,
        })
    }

    pub(crate) fn messages(&self) -> &[Value] {
        &self.messages
    }

    /// How to read the reply to `prompt`, which is this conversation as text.
    pub(crate) fn turn(&self, prompt: &str, defaults: &Defaults) -> Turn {
        let mut turn = Turn::new(prompt, self.begun(defaults));
        turn.keeps_thought_in_content = self.reasoning_in_content.unwrap_or(defaults.reasoning_in_content);
        turn.tools = self.tool_choice.tools.clone();
        turn.calls_in_parallel = self.tool_choice.calls_in_parallel;
        // A client that describes its tools in a message reads the calls from the content, by their markers.
        turn.shows_unused_markers = true;
        turn
    }

    /// What a constraint has to know of the reply to `prompt`, which is read as `turn` says.
    pub(crate) fn reply<'a>(&'a self, prompt: &'a str, turn: &'a Turn, text: &'a Text) -> Result<ChatReply<'a>> {
        let mut reply = ChatReply::new(turn, self.template(text)?.source(), prompt);
        reply.begun = self.begun(&text.defaults);
        reply.must_call = self.tool_choice.must_call;
        reply.may_think = self.chat(&text.defaults).variables.get("enable_thinking") != Some(&false.into());
        Ok(reply)
    }

    /// The content of the last message if the reply continues that, and otherwise nothing.
    fn begun(&self, defaults: &Defaults) -> &str {
        match self.messages.last() {
            Some(last) if self.continues_last_message(defaults) => last["content"].as_str().unwrap_or_default(),
            _ => "",
        }
    }

    /// The prompt as plain text.
    pub(crate) fn render(&self, text: &Text) -> Result<String> {
        let rendered = self.template(text)?.render_chat(&self.chat(&text.defaults));
        rendered.map_err(|error| Refusal::field("messages", error))
    }

    /// The prompt as tokens, if it fits in the context.
    pub(crate) fn encode(&self, text: &Text, context: usize) -> Result<ChatPrompt> {
        let encoded = self.template(text)?.encode_chat(&self.chat(&text.defaults), &text.tokenizer, context);
        encoded.map_err(|error| match error {
            hotseat_checkpoint::Error::TooLong { tokens, .. } => Refusal::context_full(tokens, context),
            other => Refusal::field("messages", other),
        })
    }

    fn template<'a>(&self, text: &'a Text) -> Result<&'a ChatTemplate> {
        let Some(template) = &text.template else {
            return Err(Refusal::field("messages", "the model has no chat template; use /v1/completions"));
        };
        let template = if self.variables.contains_key("tools") {
            template.for_tools().map_err(|error| Refusal::field("tools", error))?
        } else {
            template
        };
        if !self.tool_choice.tools.is_empty() && !template.source().contains("tool") {
            let problem =
                "the model's chat template has no place for them; leave them out, or use --chat-template-file";
            return Err(Refusal::field("tools", problem));
        }
        Ok(template)
    }

    fn chat(&self, defaults: &Defaults) -> Chat<'_> {
        let mut variables = defaults.template_variables.clone();
        // DeepSeek's name for the same switch would otherwise overrule the request.
        if self.variables.contains_key("enable_thinking") {
            variables.shift_remove("thinking");
        }
        variables.extend(self.variables.clone());
        let continues = self.continues_last_message(defaults);
        variables.insert("add_generation_prompt".into(), (!continues && self.asks_for_turn != Some(false)).into());
        let mut chat = Chat::new(&self.messages, variables);
        chat.continues = continues;
        chat.translates = true;
        chat
    }

    fn continues_last_message(&self, defaults: &Defaults) -> bool {
        let Some(last) = self.messages.last() else { return false };
        let has_text = last["content"].as_str().is_some_and(|content| !content.trim().is_empty());
        let is_begun_reply = last["role"] == "assistant" && last["tool_calls"].is_null();
        let by_default = is_begun_reply && self.asks_for_turn.is_none() && defaults.prefill_assistant != Some(false);
        has_text && self.continues.unwrap_or(by_default)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn conversation(mut request: Value) -> Conversation {
        request["messages"] = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So,"}]);
        Conversation::new(&mut Fields::parse(request.to_string().as_bytes()).unwrap()).unwrap()
    }

    #[test]
    fn a_request_overrules_the_server_s_thinking() {
        let mut defaults = Defaults::default();
        defaults.template_variables.insert("enable_thinking".into(), true.into());
        for (request, thinks) in [
            (json!({}), true),
            (json!({"reasoning_effort": "none"}), false),
            (json!({"reasoning": {"effort": "none"}}), false),
            (json!({"chat_template_kwargs": {"enable_thinking": false}}), false),
            (json!({"chat_template_kwargs": {"enable_thinking": "false"}}), false),
            (json!({"reasoning_budget_tokens": 0}), false),
            (json!({"thinking_budget_tokens": 0}), false),
        ] {
            assert_eq!(conversation(request).chat(&defaults).variables["enable_thinking"], thinks);
        }
    }

    #[test]
    fn a_begun_reply_is_continued_unless_that_is_switched_off() {
        let off = Defaults { prefill_assistant: Some(false), ..Defaults::default() };
        assert!(conversation(json!({})).chat(&Defaults::default()).continues);
        assert!(!conversation(json!({})).chat(&off).continues);
        assert!(conversation(json!({"continue_final_message": true})).chat(&off).continues);
    }
}
