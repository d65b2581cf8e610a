//! The grammar of the assistant's turn in a chat: a thought if the model has one, and then the answer or the calls.

use super::calls::{CallStyle, Calls};
use super::lark::{self, Lark, any_of};
use super::trigger::{ThoughtMarkers, Trigger};
use super::{Form, Vocabulary, invalid};
use crate::Result;
use crate::reply::{Channel, Opening, Turn};

const THOUGHT_START: &str = "<think>";
const THOUGHT_END: &str = "</think>";
const GEMMA_CHANNEL_START: &str = "<|channel>";
const GEMMA_CHANNEL_END: &str = "<channel|>";
/// Gemma 4's template asks for a thought with this.
const GEMMA_THINKING_SWITCH: &str = "<|think|>";
const MESSAGE_START: &str = "<|start|>";
pub(super) const CHANNEL: &str = "<|channel|>";
pub(super) const BODY_START: &str = "<|message|>";
const MESSAGE_END: &str = "<|end|>";

/// Gemma 4's and gpt-oss's. They are read as markers even within an answer, so their tokens are never text, whether or not
/// the vocabulary calls them special.
pub(super) const CHANNEL_MARKERS: [&str; 6] =
    [GEMMA_CHANNEL_START, GEMMA_CHANNEL_END, MESSAGE_START, CHANNEL, BODY_START, MESSAGE_END];

/// The space that models put around a thought or a call. It is no part of the content.
pub(super) const SPACE: &str = r"/[ \n]{1,2}/?";

/// A reply in a chat, and what it has to keep to.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ChatReply<'a> {
    /// How the reply will be read. It has the tools, and says whether several may be called.
    pub turn: &'a Turn,
    /// The source of the chat template. It tells how the model writes a call, and whether it thinks.
    pub template: &'a str,
    /// The text that the template has made.
    pub prompt: &'a str,
    /// The content of the assistant's last message, if the reply continues that. By default it is empty.
    pub begun: &'a str,
    /// The form of an answer. The turn's tools may still be called instead.
    pub form: Option<&'a Form>,
    /// Whether the reply is calls of the turn's tools, and no answer. By default it need not be.
    pub must_call: bool,
    /// Whether a model that thinks may open a thought, as it may by default.
    pub may_think: bool,
}

impl<'a> ChatReply<'a> {
    /// A reply that has nothing to keep to yet.
    pub fn new(turn: &'a Turn, template: &'a str, prompt: &'a str) -> Self {
        Self { turn, template, prompt, begun: "", form: None, must_call: false, may_think: true }
    }

    /// What the prompt already has of the answer.
    pub(super) fn begun_answer(&self) -> &str {
        let is_in_answer = matches!(self.turn.opening, Opening::Plain | Opening::Body(Channel::Content));
        if self.must_call || !is_in_answer {
            return "";
        }
        // Some templates trim a message.
        let begun = if self.prompt.ends_with(self.begun) { self.begun } else { self.begun.trim_end() };
        let after_thought = begun.split_once(THOUGHT_END).or_else(|| begun.split_once(GEMMA_CHANNEL_END));
        after_thought.map_or(begun, |(_, answer)| answer.trim_start())
    }

    pub(super) fn grammar(&self, vocabulary: &Vocabulary) -> Result<String> {
        let mut lark = Lark::new(Some(vocabulary));
        let style = CallStyle::of(self.turn, self.template);
        let answer = match self.form {
            Some(form) if !self.must_call => Some(form.write(&mut lark)?),
            _ => None,
        };
        let calls = Calls { style, turn: self.turn, is_forced: self.must_call }.write(&mut lark)?;
        if answer.is_none() && calls.is_none() {
            return Err(invalid("a call is required, but there is no tool to call"));
        }
        let ending = Ending { answer, calls };
        let start = match style {
            CallStyle::Channels => self.in_channels(ending, &mut lark)?,
            _ => self.after_any_thought(ending, style, &mut lark)?,
        };
        Ok(lark.finish(&start))
    }

    /// For a reply that is free until it begins a call: the grammar of its calls, and what notices their start.
    pub(super) fn grammar_after_trigger(&self, vocabulary: &Vocabulary) -> Result<(String, Trigger)> {
        let mut lark = Lark::new(Some(vocabulary));
        let calls = Calls { style: CallStyle::of(self.turn, self.template), turn: self.turn, is_forced: false };
        let start = calls.write(&mut lark)?.ok_or_else(|| invalid("there is no tool to call"))?;
        let thought = if self.turn.is_gemma_s {
            ThoughtMarkers { start: GEMMA_CHANNEL_START, end: GEMMA_CHANNEL_END }
        } else {
            ThoughtMarkers { start: THOUGHT_START, end: THOUGHT_END }
        };
        let is_in_thought = matches!(self.turn.opening, Opening::ThoughtStart(_) | Opening::WithinThought(_));
        Ok((lark.finish(&start), Trigger::new(&calls.starts(), thought, is_in_thought, vocabulary)))
    }

    fn after_any_thought(&self, ending: Ending, style: CallStyle, lark: &mut Lark) -> Result<String> {
        let has_answer = ending.answer.is_some();
        let ending = ending.either();
        let end = match &self.turn.opening {
            Opening::WithinThought(end) => end,
            Opening::ThoughtStart(marker) if marker.starts_with(GEMMA_CHANNEL_START) => GEMMA_CHANNEL_END,
            Opening::Plain if self.turn.is_gemma_s => GEMMA_CHANNEL_END,
            _ => THOUGHT_END,
        };
        // A call within a thought would be read as one, and nothing would have kept it to its schema.
        let mut unwritable = vec![end];
        if !self.turn.tools.is_empty() {
            unwritable.extend(style.tags());
        }
        let thought = lark.text_until(&lark::text_without(&unwritable), end)?;
        // Space after Gemma 4's channel would be content.
        let space = if end == THOUGHT_END { SPACE } else { "" };
        let from_thought = format!("{thought} {space} {ending}");
        if !matches!(self.turn.opening, Opening::Plain) {
            return Ok(from_thought);
        }

        let without_thought = if has_answer { ending } else { format!("{SPACE} {ending}") };
        if !self.may_open_thought(end) {
            return Ok(without_thought);
        }
        let start = match end {
            THOUGHT_END => format!(r#""\n"? {}"#, lark.marker(THOUGHT_START)),
            _ => format!(r#"{} "thought""#, lark.marker(GEMMA_CHANNEL_START)),
        };
        Ok(format!("{start} {from_thought} | {without_thought}"))
    }

    /// Whether the model is one that thinks, and has not been told to skip that. Any other would use a thought to write
    /// what it likes.
    fn may_open_thought(&self, end: &str) -> bool {
        let thinks = if self.turn.is_gemma_s {
            !self.template.contains(GEMMA_THINKING_SWITCH) || self.prompt.contains(GEMMA_THINKING_SWITCH)
        } else {
            self.template.contains(THOUGHT_START) || self.template.contains(THOUGHT_END)
        };
        let has_thought = self.prompt.trim_end().ends_with(end);
        thinks && self.may_think && !has_thought && self.begun.is_empty()
    }

    /// gpt-oss writes a message for its thought, and then one for its answer or its call.
    fn in_channels(&self, mut ending: Ending, lark: &mut Lark) -> Result<String> {
        let channel = lark.marker(CHANNEL);
        let body = lark.marker(BODY_START);
        let next_message = format!(r#"{} "assistant""#, lark.marker(MESSAGE_START));
        if matches!(self.turn.opening, Opening::Body(Channel::Content | Channel::Call(_))) {
            ending.calls = ending.calls.map(|calls| format!("{} {next_message} {calls}", lark.marker(MESSAGE_END)));
            return Ok(ending.either());
        }
        ending.answer = ending.answer.map(|answer| format!(r#"{channel} "final" {body} {answer}"#));
        let ending = ending.either();
        let thought = lark.text_until(&lark::text_without(&[MESSAGE_END]), MESSAGE_END)?;
        Ok(match self.turn.opening {
            Opening::Header => format!(r#"({channel} "analysis" {body} {thought} {next_message})? {ending}"#),
            _ => format!("{thought} {next_message} {ending}"),
        })
    }
}

/// The expressions for what may follow a thought. At least one is present.
struct Ending {
    answer: Option<String>,
    calls: Option<String>,
}

impl Ending {
    fn either(self) -> String {
        any_of(&self.answer.into_iter().chain(self.calls).collect::<Vec<_>>())
    }
}
