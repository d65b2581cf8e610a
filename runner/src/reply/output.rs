//! The events of a chat turn, with the space between its parts put right.

use std::mem;

use super::Event;

/// Whom a text is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Audience {
    User,
    /// It is a thought.
    Model,
}

pub(super) struct Output {
    pub(super) events: Vec<Event>,
    calls_in_parallel: bool,
    has_call: bool,
    has_content: bool,
    /// Whether a call or a message has ended since the last content, so that the next is a new paragraph.
    is_after_break: bool,
    /// Space at the end of the text so far. Space before a marker is dropped with it, so it waits for what follows.
    space: String,
}

impl Output {
    pub(super) fn new(calls_in_parallel: bool) -> Self {
        Self {
            events: Vec::new(),
            calls_in_parallel,
            has_call: false,
            has_content: false,
            is_after_break: false,
            space: String::new(),
        }
    }

    /// Emits a text, but holds the space at its end.
    pub(super) fn write(&mut self, mut text: &str, audience: Audience) {
        if self.is_after_break && audience == Audience::User {
            text = text.trim_start();
            if text.is_empty() {
                return;
            }
            self.is_after_break = false;
            self.space = if self.has_content { "\n\n".to_owned() } else { String::new() };
        }
        let words = text.trim_end();
        if !words.is_empty() {
            let ready = mem::take(&mut self.space) + words;
            self.emit(ready, audience);
        }
        self.space.push_str(&text[words.len()..]);
    }

    pub(super) fn release_space(&mut self, audience: Audience) {
        if !self.space.is_empty() {
            let space = mem::take(&mut self.space);
            self.emit(space, audience);
        }
    }

    pub(super) fn drop_space(&mut self) {
        self.space.clear();
    }

    pub(super) fn break_content(&mut self) {
        self.drop_space();
        self.is_after_break = true;
    }

    /// Passes on the events of calls. If only one call is allowed, those after the first complete one are dropped.
    pub(super) fn add_calls(&mut self, events: Vec<Event>) {
        for event in events {
            if self.has_call && !self.calls_in_parallel {
                return;
            }
            match event {
                Event::BrokenCall(text) => {
                    let was_after_break = mem::take(&mut self.is_after_break);
                    let space = mem::take(&mut self.space);
                    let gap = if was_after_break && self.has_content { "\n\n" } else { &space };
                    self.events.push(Event::BrokenCall(format!("{gap}{text}")));
                    self.has_content = true;
                }
                Event::Call(_) => {
                    self.events.push(event);
                    self.has_call = true;
                    self.break_content();
                }
                _ => self.events.push(event),
            }
        }
    }

    fn emit(&mut self, text: String, audience: Audience) {
        self.has_content |= audience == Audience::User;
        self.events.push(match audience {
            Audience::User => Event::Content(text),
            Audience::Model => Event::Thought(text),
        });
    }
}
