//! Calls in a thought or in a block of code, where a model may only be rehearsing one or showing what one looks like.
//!
//! But Qwen3.5 also makes real calls without closing its thought (ggml-org/llama.cpp#21118). So such calls are first read
//! on trial, with no events. They count if the reply ends with them, and are then read again.

use std::sync::Arc;

use super::markers::{ENDS, STARTS};
use super::reader::{CallReader, Outcome, Position};
use super::schema::Tool;
use crate::reply::Event;
use crate::reply::input::{Ending, Input, Known};

/// The most bytes that a model may write after such a call, before the next or the end. With more, it has gone on thinking.
const LONGEST_REMARK: usize = 200;
/// The most bytes that are held after a thought's end within a call. With more, that was no part of a value.
const LONGEST_DOUBT: usize = 1000;

/// What a trial, or a look along a line, has found.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::reply) enum Verdict {
    /// The calls count.
    Calls,
    /// All that has been read is text.
    Text,
}

pub(in crate::reply) struct Trial {
    /// The marker that would end the thought, if the calls are in one.
    thought_end: Option<&'static str>,
    /// The fence that would close the block of code, if they are in one.
    fence: Option<String>,
    /// The place in the input before which neither of these starts.
    searched: usize,
    /// The place of the thought's end, if that has come within a call.
    doubt: Option<usize>,
    /// Present within a call.
    reader: Option<CallReader>,
    /// Whether that reader has completed a call, and whether an earlier one has.
    has_new_call: bool,
    has_whole_call: bool,
    /// Where the text after the last whole call starts, if there is any.
    remark_start: Option<usize>,
    /// Where the thought has ended after the calls. They then count only if nothing follows.
    thought_ended_at: Option<usize>,
}

impl Trial {
    /// `reader` has read a head that began at `start`.
    pub(in crate::reply) fn new(
        start: usize,
        reader: CallReader,
        thought_end: Option<&'static str>,
        fence: Option<String>,
    ) -> Self {
        Self {
            thought_end,
            fence,
            searched: start,
            doubt: None,
            reader: Some(reader),
            has_new_call: false,
            has_whole_call: false,
            remark_start: None,
            thought_ended_at: None,
        }
    }

    pub(in crate::reply) fn advance(&mut self, input: &mut Input, tools: &[Arc<Tool>]) -> Known<Verdict> {
        loop {
            let verdict =
                if self.reader.is_some() { self.read_call(input, tools) } else { self.read_remark(input, tools) };
            let has_waited_too_long = self.doubt.is_some_and(|doubt| input.at > doubt + LONGEST_DOUBT);
            match if has_waited_too_long { Some(Verdict::Text) } else { verdict? } {
                Some(Verdict::Calls) => return Ok(Verdict::Calls),
                Some(Verdict::Text) => {
                    input.at = self.doubt.or(self.thought_ended_at).unwrap_or(input.at);
                    return Ok(Verdict::Text);
                }
                None => {}
            }
        }
    }

    /// Reads the rest of a call. There is no verdict yet if the calls may still count.
    fn read_call(&mut self, input: &mut Input, tools: &[Arc<Tool>]) -> Known<Option<Verdict>> {
        let Some(reader) = &mut self.reader else { return Ok(None) };
        let mut events = Vec::new();
        let outcome = reader.advance(input, tools, &mut events);
        self.has_new_call |= events.iter().any(|event| matches!(event, Event::Call(_)));
        if let Some(fence) = self.search(input) {
            input.at = fence;
            self.doubt = self.doubt.filter(|&doubt| doubt < fence);
            return Ok(Some(Verdict::Text));
        }
        let outcome = outcome?;
        self.reader = None;

        // A value that lacks its closing tag has been read past its end.
        self.doubt = self.doubt.filter(|&doubt| doubt < input.at);
        self.searched = input.at;
        if self.doubt.is_some_and(|doubt| !is_rest_of_call(input.since(doubt))) {
            return Ok(Some(Verdict::Text));
        }
        let is_call = matches!(outcome, Outcome::Calls);
        if std::mem::take(&mut self.has_new_call) && is_call {
            self.has_whole_call = true;
            self.remark_start = None;
        }
        Ok((!is_call && !self.has_whole_call).then_some(Verdict::Text))
    }

    /// Notes any end of the thought in what has been read, and returns the place of any closing fence there.
    fn search(&mut self, input: &Input) -> Option<usize> {
        let start = self.searched;
        let unsearched = input.text.get(start..input.at)?;
        let find = |closer: Option<&str>| Some(start + unsearched.find(closer?)?);
        self.doubt = self.doubt.or(find(self.thought_end));

        // The start of a closer may have been read already.
        let longest = self.thought_end.map_or(0, str::len).max(self.fence.as_ref().map_or(0, String::len));
        self.searched += unsearched.floor_char_boundary(unsearched.len().saturating_sub(longest));
        find(self.fence.as_deref())
    }

    /// Reads one character of what follows a call, or the head of the next.
    fn read_remark(&mut self, input: &mut Input, tools: &[Arc<Tool>]) -> Known<Option<Verdict>> {
        input.skip_space();
        let ahead = input.ahead();
        if let Some(ending) = ahead.ending()? {
            // A block of code that is cut off might have been closed.
            let may_be_example = self.fence.is_some() && self.remark_start.is_some() && ending == Ending::CutOff;
            return Ok(Some(if may_be_example { Verdict::Text } else { Verdict::Calls }));
        }
        let is_too_long = self.remark_start.is_some_and(|start| input.at >= start + LONGEST_REMARK);
        if is_too_long || self.thought_ended_at.is_some() || ahead.sees_any(self.fence.as_deref().as_slice())? {
            return Ok(Some(Verdict::Text));
        }

        // A call that cannot be read becomes content only if it is the very end of the reply.
        if !self.has_whole_call {
            return Ok(Some(Verdict::Text));
        }

        let start = input.at;
        if let Some(end) = self.thought_end
            && input.skip(end)?
        {
            self.thought_ended_at = Some(start);
            return Ok(None);
        }
        let starts_line = self.remark_start.is_none() || input.since(0).ends_with('\n');
        self.reader =
            CallReader::begin(input, tools, if starts_line { Position::LineStart } else { Position::WithinLine })?;
        self.searched = start;
        self.remark_start.get_or_insert(start);
        if self.reader.is_none() {
            input.at = input.text.ceil_char_boundary(start + 1);
        }
        Ok(None)
    }
}

/// Whether a text closes the call that it stands in. If it starts another, the first was only begun in the thought.
fn is_rest_of_call(text: &str) -> bool {
    ENDS.iter().any(|end| text.ends_with(end)) && !STARTS.iter().any(|start| text.contains(start))
}

/// Reads on from the start of a call in a span of code. The call is text only if `closer` closes the span on this line,
/// and within any thought that it stands in.
pub(in crate::reply) fn judge_span(input: &mut Input, closer: &str, thought_end: Option<&str>) -> Known<Verdict> {
    let mut marks = vec![closer, "\n"];
    marks.extend(thought_end);
    input.read_until(&marks);
    Ok(if input.ahead().which(&marks)? == Some(closer) { Verdict::Text } else { Verdict::Calls })
}
