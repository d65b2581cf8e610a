//! Parting a turn's text into thoughts, content and calls.
//!
//! Text is held for as long as it may be the start of a marker, so the result does not depend on where tokens cut it.
//! Calls are held until the reply ends, and stay text if they cannot be read.

use std::mem;

use super::Event;
use super::calls::{self, Call};
use super::channels::{self, Channel};
use super::gemma;
use super::search::{earliest, settled_len};
use super::turn::{Opening, THOUGHT_END, THOUGHT_START, Turn};

/// What the text that is held belongs to.
#[derive(PartialEq)]
enum State {
    /// Not known yet: nothing but space has come since the start, or since a thought.
    Undecided,
    /// The name of a channel that Gemma 4 has opened.
    ChannelName,
    /// A thought, which this marker will end.
    Thought(&'static str),
    Content,
    /// One call or more, with their markers.
    Calls,
    /// The header of one of gpt-oss's messages.
    Header,
    /// The body of a message of gpt-oss's to a tool.
    Arguments {
        tool: String,
        header: String,
    },
}

/// Whether a look at the text that is held has led to another state, in which the rest needs another look.
#[derive(PartialEq)]
enum Progress {
    NewState,
    NeedsText,
}

pub(super) struct Splitter {
    turn: Turn,
    state: State,
    /// The text that is in no event yet.
    held: String,
    /// Whether space is dropped until something else comes, as it is after a thought's markers.
    is_skipping_space: bool,
}

impl Splitter {
    pub(super) fn new(turn: Turn) -> Self {
        let mut held = String::new();
        let state = match &turn.opening {
            Opening::Plain => State::Undecided,
            Opening::ThoughtStart(marker) => {
                // It is read as if the reply had opened the thought, so one that is kept has both of its markers.
                held.push_str(marker);
                State::Undecided
            }
            Opening::WithinThought(end) => State::Thought(end),
            Opening::Body(Channel::Thought) => State::Thought(channels::MESSAGE_END),
            Opening::Header => State::Header,
            // The start of a call is in the prompt, so the rest of it cannot be read as one.
            Opening::Body(Channel::Content | Channel::Call(_)) => State::Content,
        };
        Self { turn, state, held, is_skipping_space: false }
    }

    /// Whether a special token with this spelling is to be pushed as text.
    pub(super) fn reads_marker(&self, spelling: &[u8]) -> bool {
        let is_among = |markers: &[&str]| markers.iter().any(|marker| spelling.starts_with(marker.as_bytes()));
        if is_among(&channels::MARKERS) {
            self.turn.has_channels() || self.turn.shows_unused_markers
        } else if is_among(&calls::STARTS) || is_among(&calls::INNER_MARKERS) {
            self.may_call() || self.turn.shows_unused_markers
        } else {
            is_among(&[THOUGHT_START, THOUGHT_END, gemma::CHANNEL_START, gemma::CHANNEL_END])
        }
    }

    pub(super) fn push(&mut self, text: &str, events: &mut Vec<Event>) {
        self.held.push_str(text);
        while self.advance(events) == Progress::NewState {}
    }

    /// Gives up all that is held.
    pub(super) fn finish(mut self, events: &mut Vec<Event>) {
        if let Some(calls) = self.held_calls() {
            for call in calls {
                events.push(Event::CallStart(call.name.clone()));
                events.push(Event::Arguments(call.arguments.to_string()));
                events.push(Event::Call(call));
            }
            return;
        }
        let held = mem::take(&mut self.held);
        match &self.state {
            State::ChannelName => {}
            State::Header if channels::is_routine(&held) => {}
            State::Header if held.contains(channels::CHANNEL) => events.push(Event::Header(held)),
            State::Arguments { header, .. } => {
                events.push(Event::Header(header.clone()));
                self.emit(held, events);
            }
            _ => self.emit(held, events),
        }
    }

    fn may_call(&self) -> bool {
        !self.turn.tools.is_empty()
    }

    fn advance(&mut self, events: &mut Vec<Event>) -> Progress {
        if self.is_skipping_space {
            self.held = self.held.trim_start().to_owned();
            self.is_skipping_space = self.held.is_empty();
        }
        match self.state {
            State::Undecided => self.decide(),
            State::ChannelName => self.read_channel_name(),
            State::Thought(_) | State::Content => self.read_text(events),
            State::Header => self.read_header(events),
            State::Calls | State::Arguments { .. } => Progress::NeedsText,
        }
    }

    /// Tells by its first characters whether the text is a thought, a call without a marker, or content.
    fn decide(&mut self) -> Progress {
        let text = self.held.trim_start();
        let call_starts: &[&str] = if self.may_call() { &calls::UNMARKED_STARTS } else { &[] };
        if let Some(thought) = text.strip_prefix(THOUGHT_START) {
            self.state = State::Thought(THOUGHT_END);
            if !self.turn.keeps_thought_in_content {
                self.held = thought.to_owned();
                self.is_skipping_space = true;
            }
        } else if let Some(channel) = text.strip_prefix(gemma::CHANNEL_START) {
            if self.turn.keeps_thought_in_content {
                self.state = State::Thought(gemma::CHANNEL_END);
            } else {
                self.held = channel.to_owned();
                self.state = State::ChannelName;
            }
        } else if call_starts.iter().any(|start| text.starts_with(start)) {
            self.state = State::Calls;
        } else if [THOUGHT_START, gemma::CHANNEL_START].iter().chain(call_starts).any(|start| start.starts_with(text)) {
            return Progress::NeedsText;
        } else {
            self.state = State::Content;
        }
        Progress::NewState
    }

    /// Gemma 4 may repeat the marker, or leave the name out. All that is in a channel is a thought, as for its template.
    fn read_channel_name(&mut self) -> Progress {
        let text = self.held.trim_start();
        if let Some(rest) = text.strip_prefix(gemma::CHANNEL_START) {
            self.held = rest.to_owned();
        } else if gemma::CHANNEL_START.starts_with(text) || gemma::CHANNEL_NAME.starts_with(text) {
            return Progress::NeedsText;
        } else {
            self.held = text.strip_prefix(gemma::CHANNEL_NAME).unwrap_or(text).to_owned();
            self.state = State::Thought(gemma::CHANNEL_END);
            self.is_skipping_space = true;
        }
        Progress::NewState
    }

    fn is_in_thought(&self) -> bool {
        matches!(self.state, State::Thought(_))
    }

    /// The markers that would end the thought or the content that is being read.
    fn ending_markers(&self) -> Vec<&'static str> {
        if self.turn.has_channels() {
            return vec![channels::MESSAGE_END];
        }
        if let State::Thought(end) = self.state {
            return vec![end];
        }
        let mut markers = Vec::new();
        if self.may_call() {
            markers.extend(calls::STARTS);
        }
        if self.turn.is_gemma_s && !self.turn.keeps_thought_in_content {
            markers.extend([gemma::CHANNEL_START, gemma::CHANNEL_END]);
        }
        markers
    }

    /// Emits a thought or content, up to the marker that ends it.
    fn read_text(&mut self, events: &mut Vec<Event>) -> Progress {
        let markers = self.ending_markers();
        let is_kept_thought = self.is_in_thought() && self.turn.keeps_thought_in_content;
        let found = earliest(&self.held, &markers);
        let text_len = match &found {
            Some(found) => found.start,
            None => settled_len(&self.held, &markers),
        };
        // Space before a marker is dropped with it, so space has to wait for what follows it.
        // Content goes on after a channel of Gemma 4's, though, so that space may part two words.
        let is_before_channel = self.state == State::Content
            && found.as_ref().is_some_and(|found| matches!(found.needle, gemma::CHANNEL_START | gemma::CHANNEL_END));
        let holds_space = !markers.is_empty() && !is_kept_thought && !is_before_channel;
        let ready_len = if holds_space { self.held[..text_len].trim_end().len() } else { text_len };
        let ready: String = self.held.drain(..ready_len).collect();
        self.emit(ready, events);

        let Some(found) = found else { return Progress::NeedsText };
        let marker = found.needle;
        if is_kept_thought {
            self.emit(marker.to_owned(), events);
        }
        self.state = match marker {
            THOUGHT_END => State::Undecided,
            gemma::CHANNEL_START => State::ChannelName,
            gemma::CHANNEL_END => State::Content,
            channels::MESSAGE_END => State::Header,
            _ => State::Calls,
        };
        self.is_skipping_space = marker == THOUGHT_END && !is_kept_thought;
        // Calls keep their marker and the space before it, since they may turn out to be text.
        if self.state != State::Calls {
            let space_len = text_len - ready_len;
            self.held.drain(..space_len + marker.len());
        }
        Progress::NewState
    }

    fn read_header(&mut self, events: &mut Vec<Event>) -> Progress {
        let Some((header, body)) = self.held.split_once(channels::BODY_START) else { return Progress::NeedsText };
        let header = header.to_owned();
        self.held = body.to_owned();
        self.state = match Channel::of(&header) {
            Channel::Thought => State::Thought(channels::MESSAGE_END),
            Channel::Content => State::Content,
            Channel::Call(tool) => {
                self.state = State::Arguments { tool, header };
                return Progress::NewState;
            }
        };
        if !channels::is_routine(&header) {
            events.push(Event::Header(header));
        }
        if self.is_in_thought() && self.turn.keeps_thought_in_content {
            self.emit(channels::ANALYSIS_HEADER.to_owned(), events);
        }
        Progress::NewState
    }

    fn emit(&self, text: String, events: &mut Vec<Event>) {
        if text.is_empty() {
            return;
        }
        let is_thought = self.is_in_thought() && !self.turn.keeps_thought_in_content;
        events.push(if is_thought { Event::Thought(text) } else { Event::Content(text) });
    }

    /// The calls that are held, if all of them can be read and are of tools on offer.
    fn held_calls(&self) -> Option<Vec<Call>> {
        let tools = &self.turn.tools;
        let mut calls = match &self.state {
            State::Calls => calls::parse(&self.held, tools)?,
            State::Arguments { tool, .. } => vec![Call::with_json(tool, &self.held)?],
            _ => return None,
        };
        if calls.is_empty() || calls.iter().any(|call| calls::find_tool(tools, &call.name).is_none()) {
            return None;
        }
        if !self.turn.calls_in_parallel {
            calls.truncate(1);
        }
        Some(calls)
    }
}
