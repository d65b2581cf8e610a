//! Gathering the chat route's messages from the blocks or items of another API.

use serde_json::{Value, json};

/// Both APIs give the assistant's thoughts, texts and calls one by one. Those in a row make one message here.
#[derive(Default)]
pub(super) struct Transcript {
    messages: Vec<Value>,
}

impl Transcript {
    pub(super) fn add_text(&mut self, role: &str, text: &str) {
        if role == "assistant" {
            add_line(&mut self.assistant_s_message()["content"], text);
        } else {
            self.messages.push(json!({"role": role, "content": text}));
        }
    }

    /// A system message within the conversation. After a tool's result it joins that. Many templates have no place for
    /// it there, and moving it to the front or into a user's turn would change the prompt from far before it.
    pub(super) fn add_reminder(&mut self, text: &str) {
        match self.messages.last_mut() {
            Some(result) if result["role"] == "tool" => add_line(&mut result["content"], text),
            _ => self.add_text("system", text),
        }
    }

    pub(super) fn add_thought(&mut self, thought: &str) {
        if !thought.is_empty() {
            add_line(&mut self.assistant_s_message()["reasoning_content"], thought);
        }
    }

    /// `arguments` is JSON text.
    pub(super) fn add_call(&mut self, id: &str, name: &str, arguments: &str) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.assistant_s_message()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    pub(super) fn add_result(&mut self, call_id: &str, text: &str) {
        self.messages.push(json!({"role": "tool", "tool_call_id": call_id, "content": text}));
    }

    pub(super) fn into_messages(self) -> Value {
        self.messages.into()
    }

    /// The last message if that is the assistant's, and otherwise a new one.
    fn assistant_s_message(&mut self) -> &mut Value {
        let own = self.messages.pop_if(|last| last["role"] == "assistant");
        let index = self.messages.len();
        self.messages.push(own.unwrap_or_else(|| json!({"role": "assistant", "content": ""})));
        &mut self.messages[index]
    }
}

fn add_line(text: &mut Value, line: &str) {
    match text {
        Value::String(text) if !text.is_empty() => {
            text.push('\n');
            text.push_str(line);
        }
        empty => *empty = line.into(),
    }
}
