//! A reply as OpenAI's API gives it.

use std::collections::BTreeMap;

use hotseat_runner::Stats;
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
    /// Unless the request is streamed, the choices that have ended, by their index.
    ended: BTreeMap<usize, Value>,
    usage: Usage,
}

/// What the replies that have ended took.
#[derive(Default)]
struct Usage {
    /// A prompt counts once, however many replies it gets.
    prompt_tokens: u64,
    cached_tokens: u64,
    completion_tokens: u64,
    /// Those of the first reply, as llama-server gives. Replies share their steps, so their times do not add up.
    stats: Stats,
}

impl Usage {
    /// `copies` is how many replies each prompt gets.
    fn add(&mut self, ending: &Ending, copies: usize) {
        let timings = ending.stats.timings();
        self.completion_tokens += timings.predicted_n;
        if ending.rest.choice.is_multiple_of(copies) {
            self.prompt_tokens += ending.prompt_tokens as u64;
            self.cached_tokens += timings.cache_n;
        }
        if ending.rest.choice == 0 {
            self.stats = ending.stats;
        }
    }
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
        Self { endpoint, form, head, call_index: 0, ended: BTreeMap::new(), usage: Usage::default() }
    }

    fn response(&self, choices: Vec<Value>) -> Value {
        let mut response = self.head.clone();
        response["choices"] = choices.into();
        response
    }

    /// The API can give several replies to a request, and calls each a choice. `text` is an
    /// object with the field that holds the reply's text. `scored` is the piece whose log-probabilities go with it.
    fn choice(&self, text: Value, scored: &Piece, finish_reason: Option<&str>) -> Value {
        let mut choice = text;
        let has_logprobs = self.form.shows_logprobs(scored);
        choice["index"] = scored.choice.into();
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
        let mut report = json!({});
        // This is llama-server's form, which has no `echo`. For a whole prompt it would be many times the size of the rest.
        if !self.form.echoes {
            report["content"] = common::logprob_list(logprobs);
        }
        // OpenAI's own form for this endpoint is four lists, with an item for each token.
        if self.endpoint == Endpoint::Text {
            report["tokens"] = logprobs.iter().map(|place| place.chosen.key()).collect();
            report["token_logprobs"] = logprobs.iter().map(|place| place.chosen.logprob).collect();
            report["top_logprobs"] = logprobs.iter().map(top_logprobs_by_key).collect();
            report["text_offset"] = logprobs.iter().map(|place| place.text_offset).collect();
        }
        report
    }

    /// A response that also says what the replies took.
    fn response_with_usage(&self, choices: Vec<Value>) -> Value {
        let usage = &self.usage;
        let mut response = self.response(choices);
        response["usage"] = json!({
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        });
        common::add_stats(&mut response, &usage.stats);
        response
    }

    fn whole_choice(&self, ending: &Ending) -> Value {
        let text = match self.endpoint {
            Endpoint::Chat => json!({"message": message(&ending.rest)}),
            Endpoint::Text => json!({"text": ending.rest.content()}),
        };
        self.choice(text, &ending.rest, Some(finish_reason(ending)))
    }
}

impl Writer for OpenAi {
    fn end_choice(&mut self, ending: &Ending) -> Vec<Chunk> {
        self.usage.add(ending, self.form.copies);
        if !self.form.is_stream {
            self.ended.insert(ending.rest.choice, self.whole_choice(ending));
            return Vec::new();
        }
        let mut chunks = self.piece(&ending.rest);
        let last_choice = self.choice(self.no_text(), &ending.rest.emptied(), Some(finish_reason(ending)));
        let mut finish = self.response(vec![last_choice]);
        common::add_stats(&mut finish, &ending.stats);
        chunks.push(finish.into());
        chunks
    }

    fn whole(&mut self, ending: &Ending) -> Value {
        self.end_choice(ending);
        let choices = std::mem::take(&mut self.ended).into_values().collect();
        self.response_with_usage(choices)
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
        let unscored = piece.emptied();
        let mut chunks = Vec::new();
        for text in texts {
            let scored = if chunks.is_empty() { piece } else { &unscored };
            chunks.push(self.response(vec![self.choice(text, scored, None)]).into());
        }
        chunks
    }

    fn end(&mut self, ending: &Ending) -> Vec<Chunk> {
        let mut chunks = self.end_choice(ending);
        if self.form.has_usage_chunk {
            chunks.push(self.response_with_usage(Vec::new()).into());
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

/// An object with a key for each of the likeliest tokens. It is null for a prompt's first token, which nothing predicts.
fn top_logprobs_by_key(place: &Logprobs) -> Value {
    if place.chosen.logprob.is_none() {
        return Value::Null;
    }
    place.top_keys().into_iter().zip(&place.top).map(|(key, scored)| (key, scored.logprob)).collect()
}
