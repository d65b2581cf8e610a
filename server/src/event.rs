//! What the worker tells a client, and the pieces into which it gathers a reply's events.

use std::sync::Arc;

use hotseat_checkpoint::Tokenizer;
use hotseat_runner::Stats;
use hotseat_runner::candle_core::Tensor;
use hotseat_runner::reply::{self, Call, Stop};

use crate::logprobs::Logprobs;
use crate::refusal::{Refusal, Result};
use crate::status::Status;

/// What the worker tells a client.
pub(crate) enum Event {
    Loaded(Arc<Status>),
    Started(Start),
    Piece(Piece),
    Ended(Box<Ending>),
    Failed(Refusal),
}

/// The prompt is valid, and the model is about to read it.
#[derive(Clone, Copy)]
pub(crate) struct Start {
    /// The model's place in the catalogue.
    pub(crate) model: usize,
    pub(crate) prompt_tokens: usize,
    /// Those of them that need not be computed again.
    pub(crate) reused_tokens: usize,
}

/// Some of a reply.
#[derive(Default)]
pub(crate) struct Piece {
    pub(crate) content: String,
    pub(crate) thought: String,
    pub(crate) calls: Vec<Call>,
    pub(crate) tokens: Vec<u32>,
    /// If the request asks for them, those of each token but an end token.
    pub(crate) logprobs: Vec<Logprobs>,
}

impl Piece {
    pub(crate) fn has_text(&self) -> bool {
        !self.content.is_empty() || !self.thought.is_empty()
    }
}

pub(crate) struct Ending {
    /// All that has not been sent: the whole reply, unless it is streamed.
    pub(crate) rest: Piece,
    pub(crate) stop: Stop,
    pub(crate) prompt_tokens: usize,
    /// Of this request alone.
    pub(crate) stats: Stats,
}

/// What has come of a reply, and has not been sent.
pub(crate) struct Unsent {
    is_stream: bool,
    /// If the request asks for log-probabilities, of how many of the likeliest tokens.
    top_logprobs: Option<usize>,
    piece: Piece,
    stop: Option<Stop>,
}

impl Unsent {
    pub(crate) fn new(is_stream: bool, top_logprobs: Option<usize>) -> Self {
        Self { is_stream, top_logprobs, piece: Piece::default(), stop: None }
    }

    /// `logits` are those that the latest token was chosen from, if there has been one.
    pub(crate) fn add(&mut self, event: reply::Event, logits: Option<&Tensor>, tokenizer: &Tokenizer) -> Result<()> {
        match event {
            reply::Event::Token(token) => {
                self.piece.tokens.push(token);
                if let Some((count, logits)) = self.top_logprobs.zip(logits) {
                    let logits = logits.to_vec1().map_err(Refusal::failure)?;
                    self.piece.logprobs.push(Logprobs::new(&logits, token, count, tokenizer));
                }
            }
            reply::Event::Content(text) => self.piece.content.push_str(&text),
            reply::Event::Thought(text) => self.piece.thought.push_str(&text),
            reply::Event::Call(call) => self.piece.calls.push(call),
            reply::Event::Stop(stop) => {
                if let Stop::EndToken(token) = stop {
                    self.piece.tokens.push(token);
                }
                self.stop = Some(stop);
            }
            // No API has a field for the others.
            _ => {}
        }
        Ok(())
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.stop.is_some()
    }

    /// What a stream is to send now. What comes with the stop is left for the ending.
    pub(crate) fn take_piece(&mut self) -> Option<Piece> {
        let is_due = self.is_stream && !self.has_stopped() && self.piece.has_text();
        is_due.then(|| std::mem::take(&mut self.piece))
    }

    pub(crate) fn into_ending(self, prompt_tokens: usize, stats: Stats) -> Result<Ending> {
        let stop = self.stop.ok_or_else(|| Refusal::failure("the reply ended without a reason"))?;
        Ok(Ending { rest: self.piece, stop, prompt_tokens, stats })
    }
}
