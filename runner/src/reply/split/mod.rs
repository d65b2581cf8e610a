//! Parting a chat turn's text into thoughts, content and calls.
//!
//! Text is held for as long as it may be the start of a marker, so the result does not depend on where tokens cut it.

mod calling;
mod parts;

use std::mem;
use std::sync::Arc;

use self::calling::Calls;
use super::calls::{self, Tool};
use super::channels::{self, Channel};
use super::input::{Ending, Input, Known, NeedsText};
use super::markdown::Markdown;
use super::output::{Audience, Output};
use super::turn::{Opening, THOUGHT_END, THOUGHT_START, Turn};
use super::{Event, gemma};

/// The part of the reply that the unread text belongs to.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    /// Not known yet: nothing but space has come since the start, or since a thought.
    Undecided,
    /// The name of a channel that Gemma 4 has opened.
    ChannelName,
    /// A thought, which this marker will end.
    Thought(&'static str),
    Content,
    /// The header of one of gpt-oss's messages.
    Header,
}

pub(super) struct Splitter {
    turn: Turn,
    tools: Vec<Arc<Tool>>,
    input: Input,
    output: Output,
    part: Part,
    calls: Option<Calls>,
    /// Follows the text of the present part.
    markdown: Markdown,
    /// Whether a trial has shown that the calls in the present thought count.
    thought_has_calls: bool,
    /// Whether space is dropped until something else comes, as it is after a thought's markers.
    is_skipping_space: bool,
    /// Whether a thought has come to its end.
    has_thought: bool,
}

impl Splitter {
    pub(super) fn new(mut turn: Turn) -> Self {
        let mut input = Input::default();
        let part = match &turn.opening {
            Opening::Plain => Part::Undecided,
            Opening::ThoughtStart(marker) => {
                // It is read as if the reply had opened the thought, so one that is kept has both of its markers.
                input.text.push_str(marker);
                Part::Undecided
            }
            Opening::WithinThought(end) => Part::Thought(end),
            Opening::Body(Channel::Thought) => Part::Thought(channels::MESSAGE_END),
            Opening::Header => Part::Header,
            // The start of a call is in the prompt, so the rest of it cannot be read as one.
            Opening::Body(Channel::Content | Channel::Call(_)) => Part::Content,
        };
        Self {
            tools: Tool::list(mem::take(&mut turn.tools)),
            output: Output::new(turn.calls_in_parallel),
            turn,
            input,
            part,
            calls: None,
            markdown: Markdown::default(),
            thought_has_calls: false,
            is_skipping_space: false,
            has_thought: false,
        }
    }

    /// Whether a special token with this spelling is to be pushed as text.
    pub(super) fn reads_marker(&self, spelling: &[u8]) -> bool {
        let is_among = |markers: &[&str]| markers.iter().any(|marker| spelling.starts_with(marker.as_bytes()));
        if is_among(&channels::MARKERS) {
            self.turn.has_channels() || self.turn.shows_unused_markers
        } else if is_among(&[channels::START]) {
            self.turn.has_channels()
        } else if calls::is_marker(spelling) {
            !self.tools.is_empty() || self.turn.shows_unused_markers
        } else {
            is_among(&[THOUGHT_START, THOUGHT_END, gemma::CHANNEL_START, gemma::CHANNEL_END])
        }
    }

    pub(super) fn push(&mut self, text: &str, events: &mut Vec<Event>) {
        self.input.text.push_str(text);
        while self.advance().is_ok() {}
        events.append(&mut self.output.events);
    }

    /// Gives up all that is held.
    pub(super) fn finish(mut self, ending: Ending, events: &mut Vec<Event>) {
        self.input.ending = Some(ending);
        while self.advance().is_ok() {}
        // The space around a thought's calls is no part of it.
        if !self.thought_has_calls {
            self.output.release_space(self.audience());
        }
        events.append(&mut self.output.events);
    }

    /// Reads a little. It fails when nothing more can be read, also at the end of the reply.
    fn advance(&mut self) -> Known<()> {
        if self.calls.is_some() {
            return self.read_calls();
        }
        if self.is_skipping_space {
            self.input.skip_space();
            self.is_skipping_space = self.input.unread().is_empty();
        }
        if self.input.unread().is_empty() {
            return Err(NeedsText);
        }
        match self.part {
            Part::Undecided => self.decide(),
            Part::ChannelName => self.read_channel_name(),
            Part::Thought(_) | Part::Content => self.read_text(),
            Part::Header => self.read_header(),
        }
    }

    fn enter(&mut self, part: Part) {
        self.part = part;
        self.thought_has_calls = false;
        self.markdown = Markdown::default();
    }

    fn is_in_kept_thought(&self) -> bool {
        matches!(self.part, Part::Thought(_)) && self.turn.keeps_thought_in_content
    }

    fn audience(&self) -> Audience {
        match self.part {
            Part::Thought(_) if !self.turn.keeps_thought_in_content => Audience::Model,
            _ => Audience::User,
        }
    }

    /// Whether a call may stand in the midst of text. gpt-oss gives each one a message of its own.
    fn looks_for_calls(&self) -> bool {
        !self.tools.is_empty() && !self.turn.has_channels()
    }

    /// Emits text of the present part.
    fn write(&mut self, text: &str) {
        self.markdown.read(text);
        self.output.write(text, self.audience());
        let may_meet_marker = self.looks_for_calls() || !self.ending_markers().is_empty();
        if self.is_in_kept_thought() || !may_meet_marker {
            self.output.release_space(self.audience());
        }
    }

    /// Reads a marker, the head of a call, or the text up to where either may come.
    fn read_text(&mut self) -> Known<()> {
        let mut marks = self.ending_markers();
        if let Some(marker) = self.input.ahead().which(&marks)? {
            self.end_part(marker);
            return Ok(());
        }
        if self.looks_for_calls() {
            if self.begin_calls()? {
                return Ok(());
            }
            marks.extend(calls::STARTS);
            marks.extend(["{", "[", "\n"]);
        }

        // Nothing begins with this character, even if it is a mark. After space a call without a marker may begin.
        let start = self.input.at;
        self.input.at = self.input.text.ceil_char_boundary(start + 1);
        let is_space = self.input.since(start).trim().is_empty();
        if !is_space || !self.looks_for_calls() {
            self.input.read_until(&marks);
        }
        self.write_since(start);
        Ok(())
    }

    fn write_since(&mut self, start: usize) {
        let text = self.input.since(start).to_owned();
        self.write(&text);
    }
}
