//! gpt-oss's form of reply: a series of messages, each with a header that names its channel and any recipient.
//!
//! ```text
//! <|start|>assistant<|channel|>analysis<|message|>A thought.<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.rain <|constrain|>json<|message|>{"city": "Oslo"}
//! <|start|>assistant<|channel|>final<|message|>The answer.
//! ```
//!
//! The prompt has the first `<|start|>assistant`, and an end token closes the last message.

pub(super) const MESSAGE_START: &str = "<|start|>assistant";
pub(super) const BODY_START: &str = "<|message|>";
pub(super) const MESSAGE_END: &str = "<|end|>";
/// What a thought starts with when it is kept in the content.
pub(super) const ANALYSIS_HEADER: &str = "<|channel|>analysis<|message|>";
pub(super) const CHANNEL: &str = "<|channel|>";

/// The special tokens that have to be spelt out for a message to be read. `<|start|>` only ever follows `<|end|>`.
pub(super) const MARKERS: [&str; 4] = [CHANNEL, "<|constrain|>", BODY_START, MESSAGE_END];

/// What the body of a message is.
#[derive(Clone, Debug)]
pub(crate) enum Channel {
    Thought,
    Content,
    /// The arguments for the tool of this name.
    Call(String),
}

impl Channel {
    pub(super) fn of(header: &str) -> Self {
        if let Some((_, recipient)) = header.split_once("to=functions.") {
            let name_len = recipient.find([' ', '<']).unwrap_or(recipient.len());
            Self::Call(recipient[..name_len].to_owned())
        } else if header.contains("analysis") {
            Self::Thought
        } else {
            Self::Content
        }
    }
}

/// Whether a header, which may be cut short, has nothing but the role and one of the usual channels.
pub(super) fn is_routine(header: &str) -> bool {
    let header = header.trim();
    let after_role = header.strip_prefix(MESSAGE_START).or(header.strip_prefix("assistant")).unwrap_or(header);
    match after_role.strip_prefix(CHANNEL) {
        Some(name) => ["analysis", "commentary", "final"].iter().any(|usual| usual.starts_with(name)),
        None => after_role.is_empty(),
    }
}
