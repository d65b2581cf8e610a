//! gpt-oss's form of reply: a series of messages, each with a header that names its channel and any recipient.
//!
//! ```text
//! <|start|>assistant<|channel|>analysis<|message|>A thought.<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.rain <|constrain|>json<|message|>{"city": "Oslo"}
//! <|start|>assistant<|channel|>final<|message|>The answer.
//! ```
//!
//! The prompt has the first `<|start|>assistant`, and an end token closes the last message.

pub(super) const START: &str = "<|start|>";
pub(super) const MESSAGE_START: &str = "<|start|>assistant";
pub(super) const BODY_START: &str = "<|message|>";
pub(super) const MESSAGE_END: &str = "<|end|>";
/// What a thought starts with when it is kept in the content.
pub(super) const ANALYSIS_HEADER: &str = "<|channel|>analysis<|message|>";
pub(super) const CHANNEL: &str = "<|channel|>";
pub(super) const CONSTRAIN: &str = "<|constrain|>";

pub(super) const ANALYSIS: &str = "analysis";
pub(super) const COMMENTARY: &str = "commentary";
/// The usual channels.
pub(super) const NAMES: [&str; 3] = [ANALYSIS, COMMENTARY, "final"];

/// The special tokens of a message, but for [`START`], which says nothing to a client that reads the markers itself.
pub(super) const MARKERS: [&str; 4] = [CHANNEL, CONSTRAIN, BODY_START, MESSAGE_END];

/// What closes a message. The last two are end tokens, so they come as text only if the model spells them out.
pub(super) const ENDS: [&str; 3] = [MESSAGE_END, "<|call|>", "<|return|>"];
/// What may follow a thought that the model has not closed.
pub(super) const NEXT_HEADERS: [&str; 3] = [MESSAGE_START, "<|channel|>commentary", "<|channel|>final"];
/// What may follow any message that the model has not closed. These have more than a mention of a channel would.
pub(super) const SURE_HEADERS: [&str; 6] = [
    MESSAGE_START,
    "<|channel|>analysis to=",
    ANALYSIS_HEADER,
    "<|channel|>commentary to=",
    "<|channel|>commentary<|message|>",
    "<|channel|>final<|message|>",
];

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
        } else if header.contains(ANALYSIS) {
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
        Some(name) => NAMES.iter().any(|usual| usual.starts_with(name)),
        None => after_role.is_empty() || after_role == START,
    }
}
