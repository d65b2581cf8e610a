//! A reply as OpenAI's API gives it.

use hotseat_runner::reply::Stop;
use serde_json::{Value, json};

use super::common::{self, random_id};
use super::{Chunk, Form, Writer, now};
use crate::event::{Calls, Ending, Part, Piece};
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
    /// The index of the call that a stream is in, or else of the next.
    call_index: usize,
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
        Self { endpoint, form, head, call_index: 0 }
    }

    fn response(&self, choices: Vec<Value>) -> Value {
        let mut response = self.head.clone();
        response["choices"] = choices.into();
        response
    }

    /// The API can give several replies to a request, and calls each a choice. There is always one here. `text` is an
    /// object with the field that holds the reply's text. `scored` is the piece whose log-probabilities go with it.
    fn choice(&self, text: Value, scored: &Piece, finish_reason: Option<&str>) -> Value {
        let mut choice = text;
        let has_logprobs = self.form.shows_logprobs(scored);
        choice["index"] = 0.into();
        choice["logprobs"] = if has_logprobs { self.logprobs(&scored.logprobs) } else { Value::Null };
        choice["finish_reason"] = finish_reason.into();
        choice
    }

    /// The `text` of a choice in a stream, if the chunk adds none.
    fn no_text(&self) -> Value {
        match self.endpoint {
            Endpoint::Chat => json!({"delta": {}}),
            Endpoint::Text => json!({"text": ""}),
        }
    }

    /// The same for a part of the reply, unless that adds nothing.
    fn streamed_text(&mut self, part: &Part) -> Option<Value> {
        let delta = match part {
            Part::Content(text) if self.endpoint == Endpoint::Text => return Some(json!({"text": text})),
            Part::Content(text) => json!({"content": text}),
            Part::Thought(text) => json!({"reasoning_content": text}),
            Part::CallStart(name) => json!({"tool_calls": [tool_call(self.call_index, name, "")]}),
            Part::Arguments(text) => {
                json!({"tool_calls": [{"index": self.call_index, "function": {"arguments": text}}]})
            }
            Part::Call(_) | Part::BrokenCall(_) => {
                self.call_index += 1;
                return None;
            }
        };
        Some(json!({"delta": delta}))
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
    fn whole(&mut self, ending: &Ending) -> Value {
        let text = match self.endpoint {
            Endpoint::Chat => json!({"message": message(&ending.rest)}),
            Endpoint::Text => json!({"text": ending.rest.content()}),
        };
        let choice = self.choice(text, &ending.rest, Some(finish_reason(ending)));
        self.response_with_usage(vec![choice], ending)
    }

    fn open(&mut self) -> Vec<Chunk> {
        if self.endpoint == Endpoint::Text {
            return Vec::new();
        }
        let choice = json!({"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": null});
        vec![self.response(vec![choice]).into()]
    }

    /// Each part has a chunk of its own, which keeps their order. The first has the log-probabilities.
    fn piece(&mut self, piece: &Piece) -> Vec<Chunk> {
        let mut texts: Vec<Value> = piece.parts.iter().filter_map(|part| self.streamed_text(part)).collect();
        if texts.is_empty() && !piece.logprobs.is_empty() {
            texts.push(self.no_text());
        }
        let unscored = Piece::default();
        let mut chunks = Vec::new();
        for text in texts {
            let scored = if chunks.is_empty() { piece } else { &unscored };
            chunks.push(self.response(vec![self.choice(text, scored, None)]).into());
        }
        chunks
    }

    fn end(&mut self, ending: &Ending) -> Vec<Chunk> {
        let mut chunks = self.piece(&ending.rest);

        let last_choice = self.choice(self.no_text(), &Piece::default(), Some(finish_reason(ending)));
        let mut finish = self.response(vec![last_choice]);
        common::add_stats(&mut finish, &ending.stats);
        chunks.push(finish.into());

        if self.form.has_usage_chunk {
            chunks.push(self.response_with_usage(Vec::new(), ending).into());
        }
        chunks.push(Chunk::Data("[DONE]".to_owned()));
        chunks
    }
}

fn finish_reason(ending: &Ending) -> &'static str {
    match (ending.calls, &ending.stop) {
        (Calls::Complete, _) => "tool_calls",
        (Calls::None, Stop::EndToken(_) | Stop::String(_)) => "stop",
        _ => "length",
    }
}

/// A whole reply as the assistant's message. With no content, that field is null beside calls and otherwise empty.
fn message(reply: &Piece) -> Value {
    let mut thought = String::new();
    let mut calls = Vec::new();
    for part in &reply.parts {
        match part {
            Part::Thought(text) => thought.push_str(text),
            Part::Call(call) => calls.push(tool_call(calls.len(), &call.name, &call.arguments_text)),
            _ => {}
        }
    }
    let content = reply.content();
    let has_content = !content.is_empty() || calls.is_empty();
    let mut message = json!({"role": "assistant", "content": has_content.then_some(content)});
    if !thought.is_empty() {
        message["reasoning_content"] = thought.into();
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
    message
}

fn tool_call(index: usize, name: &str, arguments: &str) -> Value {
    json!({
        "index": index,
        "id": random_id()[..CALL_ID_LEN],
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    })
}

/// An object with the text of each of the likeliest tokens as a key.
fn top_logprobs_by_text(place: &Logprobs) -> Value {
    place.top.iter().map(|scored| (scored.text(), scored.logprob)).collect()
}
