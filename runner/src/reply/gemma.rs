//! Gemma 4's form of reply: a thought in a channel, content, and calls in a notation of its own.
//!
//! ```text
//! <|channel>thought
//! A thought.<channel|>Content.<|tool_call>call:rain{city:<|"|>Oslo<|"|>,when:{days:[1,2],hourly:true}}<tool_call|>
//! ```
//!
//! The notation is JSON's, except that keys have no quotes, and that a text stands between two `<|"|>` with no escapes.

pub(super) const CHANNEL_START: &str = "<|channel>";
/// The name of the only channel that there is.
pub(super) const CHANNEL_NAME: &str = "thought";
pub(super) const THOUGHT_START: &str = "<|channel>thought";
pub(super) const CHANNEL_END: &str = "<channel|>";
pub(super) const CALL_START: &str = "<|tool_call>";
pub(super) const BEFORE_NAME: &str = "call:";
pub(super) const CALL_END: &str = "<tool_call|>";
pub(super) const QUOTE: &str = "<|\"|>";

/// Whether Gemma 4's template has made a prompt. Only its start tells, which no user has written.
pub(super) fn has_made(prompt: &str) -> bool {
    prompt.trim_start().trim_start_matches("<bos>").trim_start().starts_with("<|turn>")
}
