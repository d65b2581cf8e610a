//! One item of a response's `output`, and the events that build it up.

use hotseat_runner::reply::Call;
use serde_json::{Value, json};

use crate::answer::common::random_id;
use crate::apis::responses::{CUSTOM_INPUT, Callee, Kind};
use crate::apis::wrap_thought;
use crate::json::merged;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    InProgress,
    Completed,
    Incomplete,
}

impl Status {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::InProgress => "in_progress",
            Self::Completed => "completed",
            Self::Incomplete => "incomplete",
        }
    }
}

/// What an item's text is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Text {
    Message,
    Reasoning,
    Summary,
    Arguments,
    CustomInput,
}

impl Text {
    /// What the types of its `.delta` and `.done` events start with.
    fn event_stem(self) -> &'static str {
        match self {
            Self::Message => "response.output_text",
            Self::Reasoning => "response.reasoning_text",
            Self::Summary => "response.reasoning_summary_text",
            Self::Arguments => "response.function_call_arguments",
            Self::CustomInput => "response.custom_tool_call_input",
        }
    }

    /// The field that holds it in its `.done` event, and in a call's item.
    fn field(self) -> &'static str {
        match self {
            Self::Message | Self::Reasoning | Self::Summary => "text",
            Self::Arguments => "arguments",
            Self::CustomInput => "input",
        }
    }

    /// Where in its item it is, as its events say. An item has one part at most.
    fn place(self) -> Value {
        match self {
            Self::Message | Self::Reasoning => json!({"content_index": 0}),
            Self::Summary => json!({"summary_index": 0}),
            Self::Arguments | Self::CustomInput => json!({}),
        }
    }

    /// The part that holds it, unless it is a call's.
    fn part(self, text: &str) -> Option<Value> {
        match self {
            Self::Message => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
            Self::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
            Self::Summary => Some(json!({"type": "summary_text", "text": text})),
            Self::Arguments | Self::CustomInput => None,
        }
    }
}

/// An item whose text is being written. Its events lack the fields that depend on its place in the response.
pub(super) struct Item {
    pub(super) holds: Text,
    /// The item as it is before it has any text.
    empty: Value,
    text: String,
    /// Whether it gets its text in `encrypted_content` too.
    is_wrapped: bool,
}

impl Item {
    fn new(holds: Text, id_prefix: &str, fields: Value) -> Self {
        let head = json!({"id": format!("{id_prefix}_{}", random_id()), "status": Status::InProgress.name()});
        Self { holds, empty: merged(head, fields), text: String::new(), is_wrapped: false }
    }

    pub(super) fn message() -> Self {
        Self::new(Text::Message, "msg", json!({"type": "message", "role": "assistant", "content": []}))
    }

    /// `holds` is `Reasoning` or `Summary`.
    pub(super) fn thought(holds: Text, is_wrapped: bool) -> Self {
        Self { is_wrapped, ..Self::new(holds, "rs", json!({"type": "reasoning", "summary": [], "content": []})) }
    }

    pub(super) fn call(callee: &Callee) -> Self {
        let mut fields = json!({"call_id": call_id(), "name": callee.name});
        if let Some(namespace) = &callee.namespace {
            fields["namespace"] = namespace.as_str().into();
        }
        if callee.kind == Kind::Custom {
            Self::new(Text::CustomInput, "ctc", merged(json!({"type": "custom_tool_call", "input": ""}), fields))
        } else {
            Self::new(Text::Arguments, "fc", merged(json!({"type": "function_call", "arguments": ""}), fields))
        }
    }

    /// The item with all its text so far.
    pub(super) fn json(&self, status: Status) -> Value {
        let mut item = self.empty.clone();
        item["status"] = status.name().into();
        match self.holds.part(&self.text) {
            Some(part) if self.holds == Text::Summary => item["summary"] = json!([part]),
            Some(part) => item["content"] = json!([part]),
            None => item[self.holds.field()] = self.text.as_str().into(),
        }
        if self.is_wrapped {
            item["encrypted_content"] = wrap_thought(&self.text).into();
        }
        item
    }

    pub(super) fn opening_events(&self) -> Vec<Value> {
        let mut events = vec![json!({"type": "response.output_item.added", "item": self.empty})];
        events.extend(self.part_event("added"));
        events
    }

    /// Adds text, and returns the event that says so.
    pub(super) fn extend(&mut self, text: &str) -> Value {
        self.text.push_str(text);
        self.text_event("delta", json!({"delta": text}))
    }

    /// The events that come before `response.output_item.done`.
    pub(super) fn closing_events(&self) -> Vec<Value> {
        let mut events = vec![self.text_event("done", json!({self.holds.field(): self.text}))];
        events.extend(self.part_event("done"));
        events
    }

    fn text_event(&self, stage: &str, mut fields: Value) -> Value {
        if self.holds == Text::Message {
            fields["logprobs"] = json!([]);
        }
        self.event(self.holds.event_stem(), stage, fields)
    }

    fn part_event(&self, stage: &str) -> Option<Value> {
        let part = self.holds.part(&self.text)?;
        let stem =
            if self.holds == Text::Summary { "response.reasoning_summary_part" } else { "response.content_part" };
        Some(self.event(stem, stage, json!({"part": part})))
    }

    fn event(&self, stem: &str, stage: &str, fields: Value) -> Value {
        let head = json!({"type": format!("{stem}.{stage}"), "item_id": self.empty["id"]});
        merged(merged(head, self.holds.place()), fields)
    }
}

fn call_id() -> String {
    format!("call_{}", random_id())
}

/// The text for a custom tool. If the model has used other parameters than the one, the tool gets them all to judge.
pub(super) fn custom_input(call: &Call) -> String {
    call.arguments[CUSTOM_INPUT].as_str().map_or_else(|| call.arguments_text.clone(), String::from)
}

/// The whole item for a call of the client's search for tools, which has no events of its own.
pub(super) fn search_call(call: &Call) -> Value {
    json!({
        "id": format!("tsc_{}", random_id()),
        "status": Status::Completed.name(),
        "type": "tool_search_call",
        "call_id": call_id(),
        "execution": "client",
        "arguments": call.arguments,
    })
}
