//! A reply as OpenAI's API gives it.

use std::hash::{BuildHasher, RandomState};

use hotseat_runner::reply::{Call, Stop};
use serde_json::{Value, json};

use super::{Form, Writer, common, now};
use crate::event::{Ending, Piece};
use crate::logprobs::Logprobs;

/// Mistral's chat templates refuse a call whose id has another length.
const CALL_ID_LEN: usize = 9;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Endpoint {
    /// `/v1/chat/completions`
    Chat,
    /// `/v1/completions`
    Text,
}

pub(super) struct OpenAi {
    endpoint: Endpoint,
    form: Form,
    /// The fields that every chunk of one reply starts with.
    head: Value,
}

impl OpenAi {
    pub(super) fn new(endpoint: Endpoint, form: Form, model_name: &str) -> Self {
        let id = match endpoint {
            Endpoint::Chat => format!("chatcmpl-{}", random_id()),
            Endpoint::Text => format!("cmpl-{}", random_id()),
        };
        let object = match endpoint {
            Endpoint::Chat if form.is_stream => "chat.completion.chunk",
            Endpoint::Chat => "chat.completion",
            Endpoint::Text => "text_completion",
        };
        let head = json!({"id": id, "object": object, "created": now(), "model": model_name});
        Self { endpoint, form, head }
    }

    fn response(&self, choices: Vec<Value>) -> Value {
        let mut response = self.head.clone();
        response["choices"] = choices.into();
        response
    }

    /// The API can give several replies to a request, and calls each a choice. There is always one here.
    fn choice(&self, piece: &Piece, finish_reason: Option<&str>) -> Value {
        let mut choice = match self.endpoint {
            Endpoint::Chat if self.form.is_stream => json!({"delta": delta(piece)}),
            Endpoint::Chat => json!({"message": message(piece)}),
            Endpoint::Text => json!({"text": piece.content}),
        };
        choice["index"] = 0.into();
        choice["logprobs"] = if self.form.shows_logprobs(piece) { self.logprobs(&piece.logprobs) } else { Value::Null };
        choice["finish_reason"] = finish_reason.into();
        choice
    }

    fn logprobs(&self, logprobs: &[Logprobs]) -> Value {
        let mut report = json!({"content": common::logprob_list(logprobs)});
        // Clients of this endpoint may also read its older form: three lists, with an item for each token.
        if self.endpoint == Endpoint::Text {
            report["tokens"] = logprobs.iter().map(|place| place.chosen.text()).collect();
            report["token_logprobs"] = logprobs.iter().map(|place| place.chosen.logprob).collect();
            report["top_logprobs"] = logprobs.iter().map(top_logprobs_by_text).collect();
        }
        report
    }

    /// A response that also says what the reply took.
    fn response_with_usage(&self, choices: Vec<Value>, ending: &Ending) -> Value {
        let timings = ending.stats.timings();
        let mut response = self.response(choices);
        response["usage"] = json!({
            "prompt_tokens": ending.prompt_tokens,
            "completion_tokens": timings.predicted_n,
            "total_tokens": ending.prompt_tokens as u64 + timings.predicted_n,
            "prompt_tokens_details": {"cached_tokens": timings.cache_n},
        });
        common::add_stats(&mut response, &ending.stats);
        response
    }
}

impl Writer for OpenAi {
    fn whole(&self, ending: &Ending) -> Value {
        let choice = self.choice(&ending.rest, Some(finish_reason(ending)));
        self.response_with_usage(vec![choice], ending)
    }

    fn first_chunks(&self) -> Vec<String> {
        if self.endpoint == Endpoint::Text {
            return Vec::new();
        }
        let choice = json!({"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": null});
        vec![self.response(vec![choice]).to_string()]
    }

    fn chunk(&self, piece: &Piece) -> String {
        self.response(vec![self.choice(piece, None)]).to_string()
    }

    fn last_chunks(&self, ending: &Ending) -> Vec<String> {
        let mut chunks = Vec::new();
        let rest = &ending.rest;
        if rest.has_text() || !rest.calls.is_empty() || !rest.logprobs.is_empty() {
            chunks.push(self.chunk(rest));
        }

        let last_choice = self.choice(&Piece::default(), Some(finish_reason(ending)));
        let mut finish = self.response(vec![last_choice]);
        common::add_stats(&mut finish, &ending.stats);
        chunks.push(finish.to_string());

        if self.form.has_usage_chunk {
            chunks.push(self.response_with_usage(Vec::new(), ending).to_string());
        }
        chunks.push("[DONE]".to_owned());
        chunks
    }
}

/// Sixteen hexadecimal digits.
fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

fn finish_reason(ending: &Ending) -> &'static str {
    if !ending.rest.calls.is_empty() {
        return "tool_calls";
    }
    match ending.stop {
        Stop::EndToken(_) | Stop::String(_) => "stop",
        _ => "length",
    }
}

/// A whole reply as the assistant's message. With no content, that field is null beside calls and otherwise empty.
fn message(reply: &Piece) -> Value {
    let no_content = if reply.calls.is_empty() { json!("") } else { Value::Null };
    let mut message = json!({"role": "assistant", "content": no_content});
    add_piece(&mut message, reply);
    message
}

/// What a piece of a stream adds to the assistant's message.
fn delta(piece: &Piece) -> Value {
    let mut delta = json!({});
    add_piece(&mut delta, piece);
    delta
}

/// Sets those fields of a message for which the piece has something.
fn add_piece(message: &mut Value, piece: &Piece) {
    if !piece.content.is_empty() {
        message["content"] = piece.content.as_str().into();
    }
    if !piece.thought.is_empty() {
        message["reasoning_content"] = piece.thought.as_str().into();
    }
    if !piece.calls.is_empty() {
        message["tool_calls"] = piece.calls.iter().enumerate().map(|(index, call)| tool_call(index, call)).collect();
    }
}

fn tool_call(index: usize, call: &Call) -> Value {
    json!({
        "index": index,
        "id": random_id()[..CALL_ID_LEN],
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments.to_string()},
    })
}

/// An object with the text of each of the likeliest tokens as a key.
fn top_logprobs_by_text(place: &Logprobs) -> Value {
    place.top.iter().map(|scored| (scored.text(), scored.logprob)).collect()
}
