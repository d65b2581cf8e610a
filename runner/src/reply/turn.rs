//! The assistant's turn in a chat, and how far the prompt has begun it.

use serde_json::Value;

use super::channels::{self, Channel};
use super::gemma;

pub(super) const THOUGHT_START: &str = "<think>";
pub(super) const THOUGHT_END: &str = "</think>";

/// How a reply in a chat is parted into thoughts, content and calls.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Turn {
    /// Whether a thought stays in the content as it was written, with its markers. By default it does not.
    pub keeps_thought_in_content: bool,
    /// The tools that may be called, in the form of OpenAI's API. A call of any other stays text.
    pub tools: Vec<Value>,
    /// Whether the reply may make several calls, as it may by default. If not, the first counts.
    pub calls_in_parallel: bool,
    /// Whether special tokens that mark calls or channels are content in a turn that has no tools or channels. By
    /// default they are silent there, as all other special tokens are.
    pub shows_unused_markers: bool,
    pub(crate) opening: Opening,
    /// Whether it is Gemma 4's, which opens and closes its channel for thoughts after content too.
    pub(crate) is_gemma_s: bool,
}

/// Where in the assistant's turn a prompt ends.
#[derive(Clone, Debug)]
pub(crate) enum Opening {
    /// Outside any thought.
    Plain,
    /// At the start of a thought. This is the end of the prompt: the thought's marker and any space after it.
    ThoughtStart(String),
    /// After some of the text of a thought, which this marker will end.
    WithinThought(&'static str),
    /// In the header of gpt-oss's first message.
    Header,
    /// In the body of one of gpt-oss's messages.
    Body(Channel),
}

impl Turn {
    /// The turn that follows `prompt`, the text that a chat template has made. `begun` is the content of the assistant's
    /// last message if the reply continues that, and is otherwise empty.
    pub fn new(prompt: &str, begun: &str) -> Self {
        // A user may write markers too. So one counts only if no more than the assistant's own text follows it.
        let opening = open_thought(prompt, begun, THOUGHT_START, THOUGHT_END)
            .or_else(|| open_thought(prompt, begun, gemma::THOUGHT_START, gemma::CHANNEL_END))
            .or_else(|| open_message(prompt, begun));
        Self {
            keeps_thought_in_content: false,
            tools: Vec::new(),
            calls_in_parallel: true,
            shows_unused_markers: false,
            opening: opening.unwrap_or(Opening::Plain),
            is_gemma_s: gemma::has_made(prompt),
        }
    }

    /// Whether the reply reads well just as the model writes it: the prompt has begun no thought, and the model is
    /// neither gpt-oss nor Gemma 4, which write in channels.
    pub fn is_plain(&self) -> bool {
        matches!(self.opening, Opening::Plain) && !self.is_gemma_s
    }

    pub(super) fn has_channels(&self) -> bool {
        matches!(self.opening, Opening::Header | Opening::Body(_))
    }
}

/// A thought that the template or the begun message has opened with `start`, and that neither has closed with `end`.
fn open_thought(prompt: &str, begun: &str, start: &str, end: &'static str) -> Option<Opening> {
    let begun = begun.trim();
    let thought = begun.strip_prefix(start).unwrap_or(begun).trim_start();
    if thought.contains(end) {
        return None;
    }
    let before_thought = prompt.trim_end().strip_suffix(thought)?;
    let before_marker = before_thought.trim_end().strip_suffix(start)?;
    if thought.is_empty() {
        Some(Opening::ThoughtStart(prompt[before_marker.len()..].to_owned()))
    } else {
        Some(Opening::WithinThought(end))
    }
}

/// A message of gpt-oss's that the prompt has begun.
fn open_message(prompt: &str, begun: &str) -> Option<Opening> {
    let (_, message) = prompt.rsplit_once(channels::MESSAGE_START)?;
    if message.trim().is_empty() {
        return Some(Opening::Header);
    }
    let (header, body) = message.split_once(channels::BODY_START)?;
    let is_assistant_s_own = begun.trim_end().ends_with(body.trim());
    is_assistant_s_own.then(|| Opening::Body(Channel::of(header)))
}
