//! What the worker tells a client, and the pieces into which it gathers a reply's events.

use std::sync::Arc;

use hotseat_runner::Stats;
use hotseat_runner::reply::{self, Call, Stop};
use serde_json::Value;

use crate::logprobs::Logprobs;
use crate::refusal::{Refusal, Result};
use crate::status::Status;

/// What the worker tells a client.
pub(crate) enum Event {
    Loaded(Arc<Status>),
    Started(Start),
    Piece(Piece),
    /// One of several replies has ended, and others go on.
    ChoiceEnded(Box<Ending>),
    /// The last reply has ended.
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

/// Something that a reply has, as [`reply::Event`] describes it. A reply that is not streamed has only content,
/// thoughts and complete calls.
#[derive(Debug, PartialEq)]
pub(crate) enum Part {
    Content(String),
    Thought(String),
    CallStart(String),
    Arguments(String),
    Call(Call),
    /// The end of a call whose start has been sent. Its arguments do not add up to valid JSON, so no client runs it.
    BrokenCall(String),
}

/// Some of a reply.
#[derive(Default)]
pub(crate) struct Piece {
    /// Which of the request's replies it belongs to. Only the raw routes may have several.
    pub(crate) choice: usize,
    /// In the order in which the model wrote them.
    pub(crate) parts: Vec<Part>,
    pub(crate) tokens: Vec<u32>,
    /// If the request asks for them, those of each token but an end token that is not written out. With `echo` that has
    /// them too, as has the prompt.
    pub(crate) logprobs: Vec<Logprobs>,
}

impl Piece {
    /// A piece of the same reply, with nothing in it.
    pub(crate) fn emptied(&self) -> Self {
        Self { choice: self.choice, ..Self::default() }
    }

    pub(crate) fn content(&self) -> String {
        let texts = self.parts.iter().filter_map(|part| if let Part::Content(text) = part { Some(text) } else { None });
        texts.map(String::as_str).collect()
    }

    /// Text that goes on from the last part joins it.
    fn push(&mut self, part: Part) {
        match (self.parts.last_mut(), part) {
            (Some(Part::Content(text)), Part::Content(more))
            | (Some(Part::Thought(text)), Part::Thought(more))
            | (Some(Part::Arguments(text)), Part::Arguments(more)) => text.push_str(&more),
            (_, part) => self.parts.push(part),
        }
    }
}

/// What has become of a reply's calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Calls {
    None,
    Complete,
    /// A stream has begun one that cannot be completed, or a reply with a broken one has run out of tokens. Either ends
    /// as a reply that was cut short.
    Broken,
}

pub(crate) struct Ending {
    /// All that has not been sent: the whole reply, unless it is streamed.
    pub(crate) rest: Piece,
    pub(crate) stop: Stop,
    pub(crate) calls: Calls,
    pub(crate) prompt_tokens: usize,
    /// How many of the reply's tokens went on thoughts.
    pub(crate) thought_tokens: usize,
    /// Of this reply alone.
    pub(crate) stats: Stats,
    /// Present on llama-server's own routes.
    pub(crate) recap: Option<Recap>,
}

/// What llama-server's last response says besides the reply.
pub(crate) struct Recap {
    /// As its tokens spell it.
    pub(crate) prompt: String,
    pub(crate) is_prompt_truncated: bool,
    pub(crate) generation_settings: Value,
    pub(crate) has_new_line: bool,
}

/// What has come of a reply, and has not been sent.
pub(crate) struct Unsent {
    is_stream: bool,
    piece: Piece,
    /// The closing braces at the end of the arguments so far. They wait until the call is known to be good.
    held_braces: String,
    has_arguments: bool,
    calls: Calls,
    /// Whether a broken call has become content.
    has_call_as_content: bool,
    /// The tokens whose text has not come yet.
    unread_tokens: usize,
    thought_tokens: usize,
    stop: Option<Stop>,
}

impl Unsent {
    pub(crate) fn new(is_stream: bool, choice: usize) -> Self {
        Self {
            is_stream,
            piece: Piece { choice, ..Piece::default() },
            held_braces: String::new(),
            has_arguments: false,
            calls: Calls::None,
            has_call_as_content: false,
            unread_tokens: 0,
            thought_tokens: 0,
            stop: None,
        }
    }

    pub(crate) fn add_logprobs(&mut self, logprobs: Logprobs) {
        self.piece.logprobs.push(logprobs);
    }

    pub(crate) fn add(&mut self, event: reply::Event) {
        let unread_tokens = std::mem::take(&mut self.unread_tokens);
        match event {
            reply::Event::Token(token) => {
                self.piece.tokens.push(token);
                self.unread_tokens = unread_tokens + 1;
            }
            reply::Event::Stop(stop) => self.add_stop(stop),
            // Anthropic's SDK takes a further block as proof that the call before it was whole, and runs that with as
            // many of its arguments as it can read (`lib/tools/_beta_runner.py` in version 2.25).
            _ if self.calls == Calls::Broken => {}
            reply::Event::Content(text) => self.piece.push(Part::Content(text)),
            reply::Event::Thought(text) => {
                self.thought_tokens += unread_tokens;
                self.piece.push(Part::Thought(text));
            }
            reply::Event::CallStart(name) if self.is_stream => {
                self.has_arguments = false;
                self.piece.push(Part::CallStart(name));
            }
            reply::Event::Arguments(text) if self.is_stream => self.add_arguments(&text),
            reply::Event::Call(call) => self.complete_call(call),
            reply::Event::BrokenCall(text) => self.break_call(text),
            // No API has a field for the others.
            _ => {}
        }
    }

    fn add_stop(&mut self, stop: Stop) {
        match stop {
            Stop::EndToken(token) => self.piece.tokens.push(token),
            Stop::Limit | Stop::ContextFull if self.has_call_as_content => self.calls = Calls::Broken,
            _ => {}
        }
        self.stop = Some(stop);
    }

    fn add_arguments(&mut self, text: &str) {
        let open_end = text.trim_end_matches(|letter: char| letter == '}' || letter.is_whitespace());
        if !open_end.is_empty() {
            self.has_arguments = true;
            self.piece.push(Part::Arguments(std::mem::take(&mut self.held_braces) + open_end));
        }
        self.held_braces.push_str(&text[open_end.len()..]);
    }

    fn complete_call(&mut self, call: Call) {
        if !self.held_braces.is_empty() {
            self.piece.push(Part::Arguments(std::mem::take(&mut self.held_braces)));
        }
        self.piece.push(Part::Call(call));
        self.calls = Calls::Complete;
    }

    /// A call of which the client has seen nothing becomes content. Any other ends the reply.
    fn break_call(&mut self, text: String) {
        self.held_braces.clear();
        let parts = &mut self.piece.parts;
        let unsent_start = match parts[..] {
            [.., Part::CallStart(_)] => Some(parts.len() - 1),
            [.., Part::CallStart(_), Part::Arguments(_)] => Some(parts.len() - 2),
            _ => None,
        };
        if !self.is_stream || unsent_start.is_some() {
            parts.truncate(unsent_start.unwrap_or(parts.len()));
            self.piece.push(Part::Content(text));
            self.has_call_as_content = true;
            return;
        }
        // Clients read no arguments at all as an empty object.
        if !self.has_arguments {
            self.piece.push(Part::Arguments("{".into()));
        }
        self.piece.push(Part::BrokenCall(text));
        self.calls = Calls::Broken;
        // If the reply ends here anyway, its own reason follows and takes the place of this one.
        self.stop = Some(Stop::Aborted);
    }

    pub(crate) fn has_stopped(&self) -> bool {
        self.stop.is_some()
    }

    /// What a stream is to send now. What comes with the stop is left for the ending.
    pub(crate) fn take_piece(&mut self) -> Option<Piece> {
        let is_due = self.is_stream && !self.has_stopped() && !self.piece.parts.is_empty();
        let empty = self.piece.emptied();
        is_due.then(|| std::mem::replace(&mut self.piece, empty))
    }

    pub(crate) fn into_ending(self, prompt_tokens: usize, stats: Stats) -> Result<Ending> {
        let stop = self.stop.ok_or_else(|| Refusal::failure("the reply ended without a reason"))?;
        Ok(Ending {
            rest: self.piece,
            stop,
            calls: self.calls,
            prompt_tokens,
            thought_tokens: self.thought_tokens,
            stats,
            recap: None,
        })
    }
}
