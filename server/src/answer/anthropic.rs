//! A reply as Anthropic's Messages API gives it. The stream is what `accumulate_event` reads, in
//! `lib/streaming/_messages.py` of Anthropic's Python SDK 2.25.

use hotseat_runner::reply::Stop;
use serde_json::{Value, json};

use super::common::{self, random_id};
use super::{Chunk, Writer};
use crate::apis::messages::Wishes;
use crate::apis::{errors, wrap_thought};
use crate::event::{Calls, Ending, Part, Piece, Start};
use crate::json::merged;
use crate::refusal::Refusal;

/// A block of a stream that has been started and not stopped.
enum OpenBlock {
    Text,
    /// With as much of the thought as has been omitted.
    Thinking(String),
    ToolUse,
}

pub(super) struct Anthropic {
    wishes: Wishes,
    model_name: String,
    open_block: Option<OpenBlock>,
    /// The index of the open block, or else of the next.
    index: usize,
    /// The events that are still to be sent.
    events: Vec<Chunk>,
}

impl Anthropic {
    pub(super) fn new(wishes: Wishes, model_name: &str) -> Self {
        Self { wishes, model_name: model_name.to_owned(), open_block: None, index: 0, events: Vec::new() }
    }

    /// A message that has not ended.
    fn message(&self, content: Vec<Value>, usage: Value) -> Value {
        json!({
            "id": format!("msg_{}", random_id()),
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": content,
            "stop_reason": null,
            "stop_sequence": null,
            "usage": usage,
        })
    }

    /// The block for a part of a whole reply.
    fn block(&self, part: &Part) -> Option<Value> {
        match part {
            Part::Content(text) => Some(text_block(text)),
            Part::Thought(text) if self.wishes.omits_thoughts => Some(thinking_block("", &wrap_thought(text))),
            Part::Thought(text) => Some(thinking_block(text, &wrap_thought(""))),
            Part::Call(call) => Some(tool_use_block(&call.name, &call.arguments)),
            Part::CallStart(_) | Part::Arguments(_) | Part::BrokenCall(_) => None,
        }
    }

    fn stream_part(&mut self, part: &Part) {
        match part {
            Part::Content(text) => {
                if !matches!(self.open_block, Some(OpenBlock::Text)) {
                    self.start_block(OpenBlock::Text, text_block(""));
                }
                self.send_delta(json!({"type": "text_delta", "text": text}));
            }
            Part::Thought(text) => self.stream_thought(text),
            Part::CallStart(name) => self.start_block(OpenBlock::ToolUse, tool_use_block(name, &json!({}))),
            Part::Arguments(text) => self.send_delta(json!({"type": "input_json_delta", "partial_json": text})),
            Part::Call(_) | Part::BrokenCall(_) => self.stop_block(),
        }
    }

    /// An omitted thought still has its deltas, empty, so that the client sees the model at work.
    fn stream_thought(&mut self, text: &str) {
        if !matches!(self.open_block, Some(OpenBlock::Thinking(_))) {
            self.start_block(OpenBlock::Thinking(String::new()), thinking_block("", ""));
        }
        let shown = match &mut self.open_block {
            Some(OpenBlock::Thinking(omitted)) if self.wishes.omits_thoughts => {
                omitted.push_str(text);
                ""
            }
            _ => text,
        };
        self.send_delta(json!({"type": "thinking_delta", "thinking": shown}));
    }

    fn start_block(&mut self, block: OpenBlock, empty: Value) {
        self.stop_block();
        self.open_block = Some(block);
        self.send(json!({"type": "content_block_start", "index": self.index, "content_block": empty}));
    }

    fn stop_block(&mut self) {
        let Some(block) = self.open_block.take() else { return };
        if let OpenBlock::Thinking(omitted) = block {
            self.send_delta(json!({"type": "signature_delta", "signature": wrap_thought(&omitted)}));
        }
        self.send(json!({"type": "content_block_stop", "index": self.index}));
        self.index += 1;
    }

    fn send_delta(&mut self, delta: Value) {
        self.send(json!({"type": "content_block_delta", "index": self.index, "delta": delta}));
    }

    fn send(&mut self, event: Value) {
        self.events.push(Chunk::Typed(event));
    }
}

impl Writer for Anthropic {
    fn whole(&mut self, ending: &Ending) -> Value {
        let blocks = ending.rest.parts.iter().filter_map(|part| self.block(part)).collect();
        let mut message = merged(self.message(blocks, final_usage(ending)), stop_fields(ending));
        common::add_stats(&mut message, &ending.stats);
        message
    }

    fn start(&mut self, start: Start) -> Vec<Chunk> {
        let message = self.message(Vec::new(), usage(start.prompt_tokens, start.reused_tokens as u64, 0));
        vec![Chunk::Typed(json!({"type": "message_start", "message": message}))]
    }

    fn piece(&mut self, piece: &Piece) -> Vec<Chunk> {
        for part in &piece.parts {
            self.stream_part(part);
        }
        std::mem::take(&mut self.events)
    }

    fn end(&mut self, ending: &Ending) -> Vec<Chunk> {
        let mut chunks = self.piece(&ending.rest);
        self.stop_block();
        let mut delta = json!({"type": "message_delta", "delta": stop_fields(ending), "usage": final_usage(ending)});
        common::add_stats(&mut delta, &ending.stats);
        self.send(delta);
        self.send(json!({"type": "message_stop"}));
        chunks.append(&mut self.events);
        chunks
    }

    fn fail(&mut self, refusal: &Refusal) -> Vec<Chunk> {
        vec![Chunk::Typed(errors::for_messages(refusal))]
    }

    /// Clients take this before `message_start` too.
    fn keep_alive(&mut self) -> Chunk {
        Chunk::Typed(json!({"type": "ping"}))
    }
}

fn text_block(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn thinking_block(thought: &str, signature: &str) -> Value {
    json!({"type": "thinking", "thinking": thought, "signature": signature})
}

fn tool_use_block(name: &str, input: &Value) -> Value {
    json!({"type": "tool_use", "id": format!("toolu_{}", random_id()), "name": name, "input": input})
}

fn stop_fields(ending: &Ending) -> Value {
    let reason = match (ending.calls, &ending.stop) {
        (Calls::Complete, _) => "tool_use",
        (_, Stop::ContextFull) => "model_context_window_exceeded",
        (Calls::None, Stop::EndToken(_)) => "end_turn",
        (Calls::None, Stop::String(text)) => return json!({"stop_reason": "stop_sequence", "stop_sequence": text}),
        _ => "max_tokens",
    };
    json!({"stop_reason": reason, "stop_sequence": null})
}

/// Clients add the three counts of input up, so `input_tokens` is only what was not reused.
fn usage(prompt_tokens: usize, reused_tokens: u64, output_tokens: u64) -> Value {
    json!({
        "input_tokens": (prompt_tokens as u64).saturating_sub(reused_tokens),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": reused_tokens,
        "output_tokens": output_tokens,
    })
}

fn final_usage(ending: &Ending) -> Value {
    let timings = ending.stats.timings();
    usage(ending.prompt_tokens, timings.cache_n, timings.predicted_n)
}
