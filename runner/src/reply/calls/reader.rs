//! Reads one call, or one list of calls, from its opening markers to its closing ones.

use std::mem;
use std::sync::Arc;

use super::Halt;
use super::arguments::OpenCall;
use super::envelope::{self, Arguments, Envelope, Opened};
use super::head::{self, Form};
use super::markers::{ENDS, FENCE, STARTS};
use super::schema::Tool;
use crate::reply::input::{Ahead, Input, Known, NeedsText};
use crate::reply::{Event, channels};

/// Where in a text a call may begin. The earlier it stands, the less it needs a marker.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::reply) enum Position {
    /// Before any other content.
    ReplyStart,
    LineStart,
    WithinLine,
}

/// How reading has ended.
pub(in crate::reply) enum Outcome {
    /// All that was read is in events.
    Calls,
    /// What was read from this place in the input on is no call.
    TextFrom(usize),
}

pub(in crate::reply) struct CallReader {
    /// Where in the input the present call starts.
    start: usize,
    stage: Stage,
    /// Whether the calls are JSON objects with a name in each, of which another may follow.
    has_envelopes: bool,
    /// Whether the head has opened a block of code that has not been closed.
    is_fenced: bool,
    has_closing_marker: bool,
    /// Present for JSON in the midst of text, which is a call only if a closing marker follows. Its events wait here.
    withheld: Option<Withheld>,
}

struct Withheld {
    start: usize,
    events: Vec<Event>,
}

enum Stage {
    /// The head has been read, and is in no event yet.
    Head {
        form: Form,
        is_marked: bool,
    },
    Envelope(Envelope),
    /// If the arguments came before the name, reading goes on at `resume` after them.
    Arguments {
        call: Box<OpenCall>,
        resume: Option<usize>,
    },
    /// The rest of a call that cannot be read.
    Broken,
    /// The brackets and markers after a call.
    Tail,
}

impl CallReader {
    fn new(start: usize, form: Form, is_marked: bool) -> Self {
        Self {
            start,
            has_envelopes: matches!(form, Form::Envelope),
            stage: Stage::Head { form, is_marked },
            is_fenced: false,
            has_closing_marker: false,
            withheld: None,
        }
    }

    /// Reads the head of a call, if one comes next.
    pub(in crate::reply) fn begin(input: &mut Input, tools: &[Arc<Tool>], position: Position) -> Known<Option<Self>> {
        let start = input.at;
        let mut ahead = input.ahead();
        let is_marked = ahead.sees_any(&STARTS)?;
        let form = if is_marked {
            head::marked(&mut ahead, tools)?
        } else if ahead.sees_any(&["{", "["])? {
            head::json(&mut ahead)?
        } else if position != Position::WithinLine {
            head::unmarked(&mut ahead, tools)?
        } else {
            None
        };
        let Some(form) = form else { return Ok(None) };
        input.at = ahead.at;

        let mut reader = Self::new(start, form, is_marked);
        reader.is_fenced = input.since(start).contains(FENCE);
        if reader.has_envelopes && !is_marked && position != Position::ReplyStart {
            reader.withheld = Some(Withheld { start, events: Vec::new() });
        }
        Ok(Some(reader))
    }

    /// For a message of gpt-oss's to `tool`, whose header began at `start` and whose body comes next.
    pub(in crate::reply) fn of_message(start: usize, tool: Arc<Tool>) -> Self {
        Self::new(start, Form::Object(tool), true)
    }

    pub(in crate::reply) fn advance(
        &mut self,
        input: &mut Input,
        tools: &[Arc<Tool>],
        events: &mut Vec<Event>,
    ) -> Known<Outcome> {
        let Some(mut withheld) = self.withheld.take() else { return self.read(input, tools, events) };
        match self.read(input, tools, &mut withheld.events) {
            Ok(Outcome::Calls) if self.has_closing_marker => {
                events.append(&mut withheld.events);
                Ok(Outcome::Calls)
            }
            Ok(_) => Ok(Outcome::TextFrom(withheld.start)),
            Err(NeedsText) => {
                self.withheld = Some(withheld);
                Err(NeedsText)
            }
        }
    }

    fn read(&mut self, input: &mut Input, tools: &[Arc<Tool>], events: &mut Vec<Event>) -> Known<Outcome> {
        loop {
            self.stage = match &mut self.stage {
                Stage::Head { form, is_marked } => match mem::replace(form, Form::Envelope) {
                    Form::Envelope => Stage::Envelope(Envelope::new(*is_marked)),
                    Form::Object(tool) => Stage::of(OpenCall::with_value(tool, events)),
                    Form::Tagged(tool, tags) => Stage::of(OpenCall::with_tags(tool, tags, events)),
                },
                Stage::Envelope(envelope) => match envelope.advance(input, tools) {
                    Ok(opened) => Stage::of_opened(opened, input, events),
                    Err(Halt::Unreadable) => return Ok(Outcome::TextFrom(self.start)),
                    Err(Halt::NeedsText) => return Err(NeedsText),
                },
                Stage::Arguments { call, resume } => match call.advance(input, events) {
                    Ok(()) => {
                        input.at = resume.unwrap_or(input.at);
                        Stage::Tail
                    }
                    Err(Halt::Unreadable) => Stage::Broken,
                    Err(Halt::NeedsText) => return Err(NeedsText),
                },
                Stage::Broken => {
                    skip_rest_of_call(input)?;
                    events.push(Event::BrokenCall(input.since(self.start).to_owned()));
                    return Ok(Outcome::Calls);
                }
                Stage::Tail => {
                    while self.read_closing(input)? {}
                    if !self.has_envelopes || self.has_closing_marker || !self.begin_next_envelope(input)? {
                        return Ok(Outcome::Calls);
                    }
                    Stage::Envelope(Envelope::new(true))
                }
            };
        }
    }

    /// Reads one more of the things that close a call. A model may write too few of them, or too many.
    fn read_closing(&mut self, input: &mut Input) -> Known<bool> {
        let mut ahead = input.ahead();
        if ahead.skip_after_space(&ENDS)? || skip_cut_marker(&mut ahead)? {
            self.has_closing_marker = true;
        } else if self.has_closing_marker {
            return Ok(false);
        } else if self.is_fenced && ahead.skip_after_space(&[FENCE])? {
            self.is_fenced = false;
        } else if !ahead.skip_after_space(&["}", "]"])? && !envelope::skip_idle_member(&mut ahead)? {
            return Ok(false);
        }
        input.at = ahead.at;
        Ok(true)
    }

    /// A list has commas between its calls. Llama 3 puts semicolons, and others nothing.
    fn begin_next_envelope(&mut self, input: &mut Input) -> Known<bool> {
        let mut ahead = input.ahead();
        ahead.skip_after_space(&[",", ";"])?;
        ahead.space()?;
        let start = ahead.at;
        let has_next = head::json(&mut ahead)?.is_some();
        if has_next {
            self.start = start;
            input.at = ahead.at;
        }
        Ok(has_next)
    }
}

impl Stage {
    fn of(call: OpenCall) -> Self {
        Self::Arguments { call: Box::new(call), resume: None }
    }

    fn of_opened(opened: Opened, input: &mut Input, events: &mut Vec<Event>) -> Self {
        match opened.arguments {
            Arguments::Next => Self::of(OpenCall::with_value(opened.tool, events)),
            Arguments::Missing => Self::of(OpenCall::without_arguments(opened.tool, events)),
            Arguments::At(start) => {
                let resume = Some(mem::replace(&mut input.at, start));
                Self::Arguments { call: Box::new(OpenCall::with_value(opened.tool, events)), resume }
            }
        }
    }
}

/// Passes a closing marker in the middle of which the reply has ended.
fn skip_cut_marker(ahead: &mut Ahead) -> Known<bool> {
    let mut after = *ahead;
    after.space()?;
    let is_cut = !after.rest().is_empty() && ENDS.iter().any(|end| after.ends_within(end));
    if is_cut {
        ahead.at = after.at + after.rest().len();
    }
    Ok(is_cut)
}

/// Reads up to the end of a call's closing marker, or else up to the next call or message.
fn skip_rest_of_call(input: &mut Input) -> Known<()> {
    let marks = [&ENDS[..], &STARTS, &[channels::MESSAGE_END]].concat();
    input.read_until(&marks);
    let mut ahead = input.ahead();
    ahead.which(&marks)?;
    ahead.skip_any(&ENDS)?;
    input.at = ahead.at;
    Ok(())
}
