//! Calls in the midst of text. What they stand in decides whether they count at once, or have to be judged first.

use super::{Part, Splitter};
use crate::reply::calls::{CallReader, Outcome, Position, Trial, Verdict, judge_span};
use crate::reply::input::Known;
use crate::reply::markdown::Code;

/// Calls that are being read. The part that they stand in goes on after them.
pub(super) enum Calls {
    InContent(CallReader),
    /// In a span of code that these backticks would close. `start` is the place of the first call in the input.
    InSpan {
        start: usize,
        closer: String,
    },
    /// In a thought or in a block of code.
    OnTrial {
        start: usize,
        trial: Trial,
    },
}

impl Splitter {
    /// Reads the head of a call, if one comes next.
    pub(super) fn begin_calls(&mut self) -> Known<bool> {
        let start = self.input.at;
        let position = match self.markdown.position() {
            Position::ReplyStart if self.part != Part::Content => Position::LineStart,
            position => position,
        };
        let Some(reader) = CallReader::begin(&mut self.input, &self.tools, position)? else { return Ok(false) };
        let thought_end = match self.part {
            Part::Thought(end) if !self.thought_has_calls => Some(end),
            _ => None,
        };
        let fence = match self.markdown.open_code() {
            Some(Code::Span { closer }) => {
                // The head may have a line break in it.
                self.input.at = start;
                self.calls = Some(Calls::InSpan { start, closer });
                return Ok(true);
            }
            Some(Code::Block { fence }) => Some(fence),
            None => None,
        };
        self.calls = Some(if thought_end.is_none() && fence.is_none() {
            Calls::InContent(reader)
        } else {
            Calls::OnTrial { start, trial: Trial::new(start, reader, thought_end, fence) }
        });
        Ok(true)
    }

    pub(super) fn read_calls(&mut self) -> Known<()> {
        let thought_end = if let Part::Thought(end) = self.part { Some(end) } else { None };
        match &mut self.calls {
            Some(Calls::InContent(reader)) => {
                let mut events = Vec::new();
                let outcome = reader.advance(&mut self.input, &self.tools, &mut events);
                self.output.add_calls(events);
                if let Outcome::TextFrom(start) = outcome? {
                    self.write_since(start);
                }
            }
            Some(Calls::InSpan { start, closer }) => {
                let start = *start;
                let verdict = judge_span(&mut self.input, closer, thought_end)?;
                self.follow(verdict, start);
            }
            Some(Calls::OnTrial { start, trial }) => {
                let start = *start;
                let verdict = trial.advance(&mut self.input, &self.tools)?;
                self.thought_has_calls |= verdict == Verdict::Calls;
                self.follow(verdict, start);
            }
            None => {}
        }
        self.calls = None;
        Ok(())
    }

    /// Emits what has been read from `start` on as text, or goes back to read it as if no code were open.
    fn follow(&mut self, verdict: Verdict, start: usize) {
        match verdict {
            Verdict::Text => self.write_since(start),
            Verdict::Calls => {
                self.markdown.forget_code();
                self.input.at = start;
            }
        }
    }
}
