//! From a model's tokens to its reply: content, thoughts, tool calls and the reason why it stopped.
//!
//! A [`Reply`] knows no engine. Tokens are pushed into it, and [`Event`]s come out. [`Reply::run`] is the loop that
//! feeds it from a [`Generation`].
//!
//! ```no_run
//! use hotseat_runner::reply::{Event, Reply, Rules};
//! # use hotseat_runner::{Engine, Error, Sampler};
//!
//! # fn with(engine: &mut Engine, sampler: &mut Sampler, tokenizer: &hotseat_checkpoint::Tokenizer) -> Result<(), Error> {
//! let mut rules = Rules::default();
//! rules.most_tokens = Some(100);
//! let generation = engine.generate(&tokenizer.encode_prompt("Once upon a time")?, sampler)?;
//! Reply::new(tokenizer, rules).run(generation, |events, _| {
//!     for event in events {
//!         if let Event::Content(text) = event {
//!             print!("{text}");
//!         }
//!     }
//!     Ok(())
//! })
//! # }
//! ```

// A token's bytes pass through three stages, each of which holds back what it cannot judge yet: `TextStream` makes
// characters of them, `stops` looks for stop strings, and `split` parts thoughts, content and calls.

mod calls;
mod channels;
mod gemma;
mod header;
mod input;
mod markdown;
mod output;
mod search;
mod split;
mod stops;
#[cfg(test)]
mod tests;
mod turn;

use hotseat_checkpoint::{TextStream, Tokenizer};

pub use self::calls::Call;
use self::input::Ending;
use self::split::Splitter;
use self::stops::Stops;
pub use self::turn::Turn;
#[allow(unused_imports)]
pub(crate) use self::{channels::Channel, turn::Opening};
use crate::{Error, Generation};

/// Where a reply ends, and how it is read. By default it is plain text, up to an end token.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Rules {
    /// The most tokens that it may have, counting an end token.
    pub most_tokens: Option<usize>,
    /// Strings that end it, by default in a thought too. An empty one is found after the first token.
    pub stops: Vec<String>,
    /// Whether, in a [`turn`](Self::turn), a stop string counts only in the answer: not in a thought, in its markers or
    /// in the space around it.
    pub stops_skip_thoughts: bool,
    /// Whether its text runs to the end of the token that completes a stop string. Otherwise it ends before the string.
    pub keeps_stop: bool,
    /// Present if it is the assistant's turn in a chat. Otherwise all of its text is content.
    pub turn: Option<Turn>,
    /// Whether special tokens are written out as they are spelt, the end token too. Otherwise they add no text.
    pub shows_special: bool,
    /// Special tokens that are written out even without [`shows_special`](Self::shows_special).
    pub preserved: Vec<u32>,
}

/// Something that has become known about a reply. A text is never empty, and goes on from the last of its kind.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A token that is no end token. Its text follows as soon as that can be judged, which may be some tokens later.
    Token(u32),
    /// Text for the user.
    Content(String),
    /// Text of a thought, without its markers.
    Thought(String),
    /// A call of the tool of this name has begun. Its [`Arguments`](Self::Arguments) follow, and then either the
    /// [`Call`](Self::Call) or a [`BrokenCall`](Self::BrokenCall), with no content, thought or other call in between.
    CallStart(String),
    /// Some of the JSON text of that call's arguments. If the call is completed, these add up to one JSON object.
    Arguments(String),
    /// That call, now that it is complete.
    Call(Call),
    /// That call was cut short, or cannot be read. This is all of it as the model wrote it, for use as content.
    BrokenCall(String),
    /// The whole header of one of gpt-oss's messages, if it has stray marks that are in no other event. It is safe to
    /// ignore: an answer that is written into a header, or a message to a tool that is not on offer, is content.
    Header(String),
    /// The last event.
    Stop(Stop),
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Stop {
    /// The model ended it with this token.
    EndToken(u32),
    /// The model wrote this one of [`Rules::stops`].
    String(String),
    /// It has [`Rules::most_tokens`].
    Limit,
    /// The context has no room for another token.
    ContextFull,
    /// The engine failed, or was interrupted.
    Aborted,
}

/// One reply, as far as it has come.
pub struct Reply<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens that are left of [`Rules::most_tokens`].
    room: usize,
    has_stopped: bool,
    characters: TextStream,
    stops: Stops,
    stops_skip_thoughts: bool,
    shows_special: bool,
    preserved: Vec<u32>,
    /// Present in a chat.
    splitter: Option<Splitter>,
}

impl<'a> Reply<'a> {
    /// A reply that has no tokens yet.
    pub fn new(tokenizer: &'a Tokenizer, rules: Rules) -> Self {
        Self {
            tokenizer,
            room: rules.most_tokens.unwrap_or(usize::MAX),
            has_stopped: false,
            characters: TextStream::default(),
            stops: Stops::new(rules.stops, rules.keeps_stop),
            stops_skip_thoughts: rules.stops_skip_thoughts,
            shows_special: rules.shows_special,
            preserved: rules.preserved,
            splitter: rules.turn.map(Splitter::new),
        }
    }

    /// Takes tokens from `generation` until the reply ends, and calls `listen` with the events of each.
    ///
    /// `listen` is lent the generation, whose logits are those of that token. If the engine fails, `listen` still gets
    /// the text that was held back, and [`Stop::Aborted`], before the error is returned.
    pub fn run<E: From<Error>>(
        mut self,
        mut generation: Generation<'_>,
        mut listen: impl FnMut(Vec<Event>, &mut Generation<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        generation.expect_end(self.room(), self.tokenizer.end_tokens());
        while !self.has_stopped {
            let events = if self.room() == 0 {
                self.finish(Stop::Limit)
            } else {
                match generation.next() {
                    Some(Ok(token)) => self.push(token),
                    None => self.finish(Stop::ContextFull),
                    Some(Err(error)) => {
                        // The engine's failure came first, so it is the one to report.
                        _ = listen(self.finish(Stop::Aborted), &mut generation);
                        return Err(error.into());
                    }
                }
            };
            listen(events, &mut generation)?;
        }
        Ok(())
    }

    /// How many more tokens it takes at most. At 0, call [`finish`](Self::finish) with [`Stop::Limit`].
    pub fn room(&self) -> usize {
        if self.has_stopped { 0 } else { self.room }
    }

    /// Adds the next token. An end token or a stop string finishes the reply.
    ///
    /// A token for which there is no [`room`](Self::room) is ignored, so all the tokens of a step may be pushed in a row.
    pub fn push(&mut self, token: u32) -> Vec<Event> {
        if self.room() == 0 {
            return Vec::new();
        }
        self.room -= 1;
        let mut events = Vec::new();
        if self.tokenizer.end_tokens().contains(&token) {
            if self.shows(token) {
                self.read(&self.tokenizer.spelling(token), &mut events);
            }
            events.extend(self.finish(Stop::EndToken(token)));
            return events;
        }

        events.push(Event::Token(token));
        if let Some(stop) = self.read(&self.bytes_of(token), &mut events) {
            events.extend(self.finish(Stop::String(stop)));
        }
        events
    }

    /// Ends the reply, and returns all that was held back, with `stop` last. If it has ended already, there is nothing.
    ///
    /// If only the end shows that a stop string was in the answer, that string is given as the reason.
    pub fn finish(&mut self, mut stop: Stop) -> Vec<Event> {
        let mut events = Vec::new();
        if self.has_stopped {
            return events;
        }
        self.has_stopped = true;
        if self.stops_skip_thoughts
            && let Some(splitter) = &mut self.splitter
        {
            let found = self.stops.finish_turn(splitter, &mut events);
            if let Some(string) = found
                && stop != Stop::Aborted
            {
                stop = Stop::String(string);
            }
        } else {
            let held = self.stops.take_held();
            self.split(held, &mut events);
        }
        if let Some(splitter) = self.splitter.take() {
            let ending = if matches!(stop, Stop::EndToken(_)) { Ending::ByModel } else { Ending::CutOff };
            splitter.finish(ending, &mut events);
        }
        events.push(Event::Stop(stop));
        events
    }

    /// Takes a token's bytes through the three stages, and returns the stop string that they complete.
    fn read(&mut self, bytes: &[u8], events: &mut Vec<Event>) -> Option<String> {
        let text = self.characters.push(bytes);
        if self.stops_skip_thoughts
            && let Some(splitter) = &mut self.splitter
        {
            return self.stops.push_in_turn(&text, splitter, events);
        }
        let checked = self.stops.push(&text);
        self.split(checked.text, events);
        checked.stop
    }

    /// Whether a token is written out even if it is special.
    fn shows(&self, token: u32) -> bool {
        self.shows_special || self.preserved.contains(&token)
    }

    /// A special token has no bytes, unless it is shown, or is a marker that the splitter has to see.
    fn bytes_of(&self, token: u32) -> Vec<u8> {
        if self.shows(token) {
            return self.tokenizer.spelling(token);
        }
        if let Some(splitter) = &self.splitter {
            let spelling = self.tokenizer.spelling(token);
            if splitter.reads_marker(&spelling) {
                return spelling;
            }
        }
        self.tokenizer.bytes(token)
    }

    fn split(&mut self, text: String, events: &mut Vec<Event>) {
        if let Some(splitter) = &mut self.splitter {
            splitter.push(&text, events);
        } else if !text.is_empty() {
            events.push(Event::Content(text));
        }
    }
}
