//! Refusing a huge conversation before it is rendered, which takes several copies of it.
//!
//! Only text that is sure to be in the prompt may count against it. Templates trim text and drop old thoughts, and some
//! have no place for tools. So the template is first tried on a small conversation, to see which parts it keeps.

use serde_json::{Value, json};

use super::repair::thought_of;
use super::{Chat, ChatTemplate};
use crate::{Error, Result, Tokenizer};

/// The bytes of a conversation that cost little to render.
const SMALL: usize = 1 << 20;
/// What one message adds to that cost, apart from its text.
const BYTES_PER_MESSAGE: usize = 256;

/// The parts of a conversation that a template prints, even from an early turn.
struct Kept {
    system: bool,
    questions: bool,
    answers: bool,
    /// The content beside a call.
    remarks: bool,
    arguments: bool,
    results: bool,
    descriptions: bool,
    /// The descriptions of a tool's parameters.
    parameters: bool,
    /// The thoughts beside calls that have had no answer yet.
    open_thoughts: bool,
    /// The content beside such calls, where that of earlier ones is dropped.
    only_open_remarks: bool,
}

impl Kept {
    fn by(template: &ChatTemplate) -> Self {
        let prompt_for = |messages: Value, tools: Value| {
            let mut chat = Chat::new(messages.as_array().map_or(&[], Vec::as_slice), serde_json::Map::new());
            chat.variables.insert("tools".into(), tools);
            template.own_text_of(&chat).unwrap_or_default()
        };
        let turn = |role: &str, content: &str| json!({"role": role, "content": content});
        let talk = json!([
            turn("system", "KEPT-SYSTEM"),
            turn("user", "KEPT-QUESTION"),
            turn("assistant", "KEPT-ANSWER"),
            turn("user", "Go on."),
        ]);
        let function = json!({"name": "look", "arguments": {"at": "KEPT-ARGUMENT"}});
        let work = json!([
            turn("user", "Look."),
            {"role": "assistant", "content": "KEPT-REMARK", "tool_calls": [{"id": "123456789", "type": "function", "function": function}]},
            {"role": "tool", "content": "KEPT-RESULT", "tool_call_id": "123456789"},
            turn("assistant", "Done."),
            turn("user", "Go on."),
        ]);
        let mut open_work = json!([work[0], work[1], work[2]]);
        open_work[1]["reasoning_content"] = "KEPT-THOUGHT".into();
        let tools = json!([{"type": "function", "function": {
            "name": "look",
            "description": "KEPT-DESCRIPTION",
            "parameters": {"type": "object", "properties": {"at": {"type": "string", "description": "KEPT-PARAMETER"}}},
        }}]);
        let open_work = prompt_for(open_work, tools.clone());
        let talk = prompt_for(talk, Value::Null);
        let work = prompt_for(work, tools);
        Self {
            system: talk.contains("KEPT-SYSTEM"),
            questions: talk.contains("KEPT-QUESTION"),
            answers: talk.contains("KEPT-ANSWER"),
            remarks: work.contains("KEPT-REMARK"),
            arguments: work.contains("KEPT-ARGUMENT"),
            results: work.contains("KEPT-RESULT"),
            descriptions: work.contains("KEPT-DESCRIPTION"),
            parameters: work.contains("KEPT-PARAMETER"),
            open_thoughts: open_work.contains("KEPT-THOUGHT"),
            only_open_remarks: open_work.contains("KEPT-REMARK") && !work.contains("KEPT-REMARK"),
        }
    }

    fn content_of<'a>(&self, message: &'a Value) -> Option<&'a str> {
        let content = message["content"].as_str()?;
        match message["role"].as_str()? {
            "system" | "developer" if self.system => Some(content),
            "user" if self.questions => Some(content),
            "tool" if self.results => Some(content),
            "assistant" if self.answers && message["tool_calls"].is_null() => Some(after_thought(content)),
            "assistant" if self.remarks && !message["tool_calls"].is_null() => Some(after_thought(content)),
            _ => None,
        }
    }

    /// A text with a line for each part, which has no more tokens than the prompt.
    fn text_of(&self, chat: &Chat) -> String {
        let mut text = String::new();
        let mut add = |part: &str| {
            let part = part.trim();
            if !part.is_empty() {
                text.reserve(part.len() + 1);
                text.push_str(part);
                text.push('\n');
            }
        };
        for message in chat.messages {
            if let Some(content) = self.content_of(message) {
                add(content);
            }
            if self.arguments {
                for call in message["tool_calls"].as_array().into_iter().flatten() {
                    let written = &call["function"]["arguments"];
                    let parsed: Option<Value> = written.as_str().and_then(|text| serde_json::from_str(text).ok());
                    let arguments = parsed.as_ref().unwrap_or(written);
                    if arguments.is_object() {
                        for_each_text(arguments, &mut add);
                    }
                }
            }
        }
        let is_open = |message: &&Value| message["role"] == "tool" || !message["tool_calls"].is_null();
        for message in chat.messages.iter().rev().take_while(is_open).filter(|message| message["role"] == "assistant") {
            if self.open_thoughts {
                add(thought_of(message).unwrap_or_default());
            }
            if self.only_open_remarks {
                add(after_thought(message["content"].as_str().unwrap_or_default()));
            }
        }
        for tool in chat.variables.get("tools").and_then(Value::as_array).into_iter().flatten() {
            let function = &tool["function"];
            if self.descriptions {
                add(function["description"].as_str().unwrap_or_default());
            }
            if self.parameters {
                for (_, parameter) in function["parameters"]["properties"].as_object().into_iter().flatten() {
                    add(parameter["description"].as_str().unwrap_or_default());
                }
            }
        }
        text
    }
}

/// What follows the last tag that could end a thought.
fn after_thought(mut content: &str) -> &str {
    for end_of_tag in ["think>", "THINK]", "|>"] {
        if let Some((_, rest)) = content.rsplit_once(end_of_tag) {
            content = rest;
        }
    }
    content
}

/// Visits the strings in a value, however deep.
fn for_each_text(value: &Value, visit: &mut impl FnMut(&str)) {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => {
            for item in items {
                for_each_text(item, visit);
            }
        }
        Value::Object(fields) => {
            for field in fields.values() {
                for_each_text(field, visit);
            }
        }
        _ => {}
    }
}

impl ChatTemplate {
    /// Refuses a large conversation that is well over the limit. Any other is left to be counted exactly.
    pub(super) fn check_size(&self, chat: &Chat, tokenizer: &Tokenizer, most_tokens: usize) -> Result<()> {
        let mut size = chat.messages.len() * BYTES_PER_MESSAGE;
        for value in chat.messages.iter().chain(chat.variables.values()) {
            for_each_text(value, &mut |text| size += text.len());
        }
        if size <= SMALL.max(most_tokens) {
            return Ok(());
        }
        let kept = Kept::by(self);
        // Even an empty turn takes a token.
        let turns =
            chat.messages.iter().filter(|message| message["role"] != "system" && message["role"] != "developer");
        let turns = turns.filter(|message| kept.content_of(message).is_some()).count();
        if turns > most_tokens {
            return Err(Error::TooLong { tokens: turns, most_tokens });
        }
        // Text may take slightly fewer tokens in the prompt than alone, where it joins its neighbours or is escaped.
        let with_slack = most_tokens + most_tokens / 8 + 64;
        match tokenizer.check_length(&kept.text_of(chat), with_slack) {
            Err(Error::TooLong { tokens, .. }) => Err(Error::TooLong { tokens, most_tokens }),
            other => other,
        }
    }
}
