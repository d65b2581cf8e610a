//! Calls in a thought or in Markdown's code, where a model may only be rehearsing one or showing what one looks like.
//!
//! But Qwen3.5 also makes real calls without closing its thought (ggml-org/llama.cpp#21118). So such calls are held, and
//! count if the thought or the code is never closed and the reply ends with them.

use std::sync::Arc;

use super::markers::STARTS;
use super::reader::{CallReader, Outcome, Position};
use super::schema::Tool;
use crate::reply::Event;
use crate::reply::input::{Ending, Input, Known, NeedsText};

/// The most bytes that a model may write between such calls and the end of its turn. With more, it has gone on thinking.
const LONGEST_REMARK: usize = 200;

pub(in crate::reply) struct Trial {
    /// Where in the input the first call starts.
    start: usize,
    /// The marks that would close the thought or the code.
    closers: Vec<String>,
    /// The place in the input before which none of them starts.
    searched: usize,
    /// Present within a call.
    reader: Option<CallReader>,
    held: Vec<Event>,
}

impl Trial {
    /// `reader` has read a head that began at `start`.
    pub(in crate::reply) fn new(start: usize, reader: CallReader, closers: Vec<String>) -> Self {
        Self { start, closers, searched: start, reader: Some(reader), held: Vec::new() }
    }

    pub(in crate::reply) fn advance(
        &mut self,
        input: &mut Input,
        tools: &[Arc<Tool>],
        events: &mut Vec<Event>,
    ) -> Known<Outcome> {
        loop {
            if let Some(reader) = &mut self.reader {
                let outcome = reader.advance(input, tools, &mut self.held);
                if let Some(closer) = self.find_closer(input) {
                    input.at = closer;
                    return Ok(Outcome::TextFrom(self.start));
                }
                if let Outcome::TextFrom(_) = outcome? {
                    return Ok(Outcome::TextFrom(self.start));
                }
                self.reader = None;
            }
            input.skip_space();
            self.reader = CallReader::begin(input, tools, Position::LineStart)?;
            if self.reader.is_none() {
                break;
            }
        }
        if !self.is_last(input)? {
            return Ok(Outcome::TextFrom(self.start));
        }
        events.append(&mut self.held);
        Ok(Outcome::Calls)
    }

    /// The place of the first closer in what has been read.
    fn find_closer(&mut self, input: &Input) -> Option<usize> {
        let unsearched = input.text.get(self.searched..input.at)?;
        if let Some(offset) = self.closers.iter().filter_map(|closer| unsearched.find(closer)).min() {
            return Some(self.searched + offset);
        }
        // The start of one may have been read already.
        let longest = self.closers.iter().map(String::len).max().unwrap_or(0);
        self.searched += unsearched.floor_char_boundary(unsearched.len().saturating_sub(longest));
        None
    }

    /// Whether the reply ends with the calls that have been read, but for a short remark.
    fn is_last(&self, input: &Input) -> Known<bool> {
        let remark = input.unread();
        if remark.len() > LONGEST_REMARK
            || self.closers.iter().any(|closer| remark.contains(closer))
            || STARTS.iter().any(|start| remark.contains(start))
        {
            return Ok(false);
        }
        let ending = input.ending.ok_or(NeedsText)?;
        Ok(remark.is_empty() || ending == Ending::ByModel)
    }
}
