//! A reply as OpenAI's Responses API gives it. The stream is what two clients read: `ResponseStreamState` in
//! `lib/streaming/responses/_responses.py` of OpenAI's Python SDK 3.77, and `codex-api/src/sse/responses.rs` of Codex.

mod item;

use hotseat_runner::reply::{Call, Stop};
use serde_json::{Value, json};

use self::item::{Item, Status, Text};
use super::common::{self, random_id};
use super::{Chunk, Writer, now};
use crate::apis::errors;
use crate::apis::responses::{Callee, Kind, Wishes};
use crate::event::{Calls, Ending, Part, Piece};
use crate::json::merged;
use crate::refusal::Refusal;

/// A whole response is built as a stream's is, and its events are not sent.
pub(super) struct Responses {
    wishes: Wishes,
    /// The fields that are the same each time that the response is sent.
    head: Value,
    /// The items that are done.
    output: Vec<Value>,
    /// The item after those.
    open_item: Option<Item>,
    /// The events that are still to be sent.
    events: Vec<Chunk>,
    next_sequence_number: usize,
}

/// The items.
impl Responses {
    fn add_part(&mut self, part: &Part) {
        match part {
            Part::Content(text) => self.add_content(text),
            Part::Thought(text) => {
                let place = if self.wishes.summarises { Text::Summary } else { Text::Reasoning };
                if !self.is_open(place) {
                    self.open_item(Item::thought(place, self.wishes.wraps_thoughts));
                }
                self.extend_item(text);
            }
            // Only a function takes its arguments as the model writes them. Other tools wait for the whole call.
            Part::CallStart(name) => {
                self.close_item(Status::Completed);
                let callee = self.callee(name);
                if callee.kind == Kind::Function {
                    self.open_item(Item::call(&callee));
                }
            }
            Part::Arguments(text) => self.extend_item(text),
            Part::Call(_) if self.is_open(Text::Arguments) => self.close_item(Status::Completed),
            Part::Call(call) => self.add_whole_call(call),
            Part::BrokenCall(_) if self.is_open(Text::Arguments) => self.close_item(Status::Incomplete),
            Part::BrokenCall(text) => self.add_content(text),
        }
    }

    fn add_content(&mut self, text: &str) {
        if !self.is_open(Text::Message) {
            self.open_item(Item::message());
        }
        self.extend_item(text);
    }

    fn add_whole_call(&mut self, call: &Call) {
        self.close_item(Status::Completed);
        let callee = self.callee(&call.name);
        let text = match callee.kind {
            Kind::Function => call.arguments_text.clone(),
            Kind::Custom => item::custom_input(call),
            Kind::Search => {
                let item = item::search_call(call);
                self.send_for_item(json!({"type": "response.output_item.added", "item": item}));
                return self.add_to_output(item);
            }
        };
        self.open_item(Item::call(&callee));
        self.extend_item(&text);
        self.close_item(Status::Completed);
    }

    fn callee(&self, name: &str) -> Callee {
        let unknown = || Callee { kind: Kind::Function, name: name.to_owned(), namespace: None };
        self.wishes.callees.get(name).cloned().unwrap_or_else(unknown)
    }

    fn is_open(&self, text: Text) -> bool {
        self.open_item.as_ref().is_some_and(|item| item.holds == text)
    }

    fn open_item(&mut self, item: Item) {
        self.close_item(Status::Completed);
        for event in item.opening_events() {
            self.send_for_item(event);
        }
        self.open_item = Some(item);
    }

    fn extend_item(&mut self, text: &str) {
        if let Some(item) = &mut self.open_item {
            let event = item.extend(text);
            self.send_for_item(event);
        }
    }

    fn close_item(&mut self, status: Status) {
        let Some(item) = self.open_item.take() else { return };
        for event in item.closing_events() {
            self.send_for_item(event);
        }
        self.add_to_output(item.json(status));
    }

    fn add_to_output(&mut self, item: Value) {
        self.send_for_item(json!({"type": "response.output_item.done", "item": item}));
        self.output.push(item);
    }

    fn send_for_item(&mut self, mut event: Value) {
        event["output_index"] = self.output.len().into();
        let chunk = self.numbered(event);
        self.events.push(chunk);
    }
}

/// The response around the items.
impl Responses {
    pub(super) fn new(wishes: Wishes, model_name: &str) -> Self {
        let head = json!({
            "id": format!("resp_{}", random_id()),
            "object": "response",
            "created_at": now(),
            "model": model_name,
            "store": false,
            "error": null,
            "incomplete_details": null,
            "usage": null,
        });
        Self { wishes, head, output: Vec::new(), open_item: None, events: Vec::new(), next_sequence_number: 0 }
    }

    /// The response as far as it has come.
    fn response(&self, status: &str) -> Value {
        let repeated = serde_json::from_str(&self.wishes.repeated).unwrap_or_default();
        let mut response = merged(self.head.clone(), repeated);
        let open_item = self.open_item.iter().map(|item| item.json(Status::InProgress));
        response["status"] = status.into();
        response["output"] = self.output.iter().cloned().chain(open_item).collect();
        response
    }

    fn progress_event(&mut self, kind: &str) -> Chunk {
        self.numbered(json!({"type": kind, "response": self.response(Status::InProgress.name())}))
    }

    fn numbered(&mut self, mut event: Value) -> Chunk {
        event["sequence_number"] = self.next_sequence_number.into();
        self.next_sequence_number += 1;
        Chunk::Typed(event)
    }
}

impl Writer for Responses {
    fn whole(&mut self, ending: &Ending) -> Value {
        for part in &ending.rest.parts {
            self.add_part(part);
        }
        let status = status_of(ending);
        self.close_item(status);

        let mut response = self.response(status.name());
        if status == Status::Incomplete {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["usage"] = usage(ending);
        common::add_stats(&mut response, &ending.stats);
        response
    }

    fn open(&mut self) -> Vec<Chunk> {
        vec![self.progress_event("response.created"), self.progress_event("response.in_progress")]
    }

    fn piece(&mut self, piece: &Piece) -> Vec<Chunk> {
        for part in &piece.parts {
            self.add_part(part);
        }
        std::mem::take(&mut self.events)
    }

    fn end(&mut self, ending: &Ending) -> Vec<Chunk> {
        let response = self.whole(ending);
        let kind = format!("response.{}", status_of(ending).name());
        let mut chunks = std::mem::take(&mut self.events);
        chunks.push(self.numbered(json!({"type": kind, "response": response})));
        chunks
    }

    /// The SDK raises an exception at an event that has an `error`, and Codex goes by `response.failed`.
    fn fail(&mut self, refusal: &Refusal) -> Vec<Chunk> {
        let error = errors::for_responses(refusal)["error"].take();
        // Codex tries again after `server_error`, and not after `invalid_prompt`.
        let general_code = if refusal.status.is_client_error() { "invalid_prompt" } else { "server_error" };
        let code = error["code"].as_str().unwrap_or(general_code);
        let cause = json!({"code": code, "message": refusal.message, "param": error["param"]});

        let mut response = self.response("failed");
        response["error"] = cause.clone();
        vec![
            self.numbered(merged(json!({"type": "error", "error": error}), cause)),
            self.numbered(json!({"type": "response.failed", "response": response})),
        ]
    }

    /// A comment would not do, since Codex gives up after five minutes without an event.
    fn keep_alive(&mut self) -> Chunk {
        self.progress_event("response.in_progress")
    }
}

fn status_of(ending: &Ending) -> Status {
    match (ending.calls, &ending.stop) {
        (Calls::Complete, _) | (Calls::None, Stop::EndToken(_) | Stop::String(_)) => Status::Completed,
        _ => Status::Incomplete,
    }
}

fn usage(ending: &Ending) -> Value {
    let timings = ending.stats.timings();
    json!({
        "input_tokens": ending.prompt_tokens,
        "input_tokens_details": {"cached_tokens": timings.cache_n, "cache_write_tokens": 0},
        "output_tokens": timings.predicted_n,
        "output_tokens_details": {"reasoning_tokens": ending.thought_tokens},
        "total_tokens": ending.prompt_tokens as u64 + timings.predicted_n,
    })
}
