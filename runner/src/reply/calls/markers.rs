//! The markers that model families put around and within a call.

use crate::reply::gemma;

pub(super) const CALL_START: &str = "<tool_call>";
pub(super) const CALL_END: &str = "</tool_call>";
pub(super) const FUNCTION_START: &str = "<function=";
pub(super) const FUNCTION_END: &str = "</function>";
pub(super) const DEEPSEEK_SEPARATOR: &str = "<｜tool▁sep｜>";
pub(super) const MISTRAL_ID: &str = "[CALL_ID]";
pub(super) const MISTRAL_ARGUMENTS: &str = "[ARGS]";
pub(super) const FENCE: &str = "```";

/// The markers that a call starts with. Some forms have two, of which the model may leave out the first.
pub(in crate::reply) const STARTS: [&str; 8] = [
    CALL_START,
    FUNCTION_START,
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    gemma::CALL_START,
];

/// The markers that a call ends with.
pub(super) const ENDS: [&str; 5] =
    [CALL_END, FUNCTION_END, "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>", gemma::CALL_END];

/// What the markers within a call start with.
const INNER: [&str; 8] =
    ["<arg_", "</arg_", "<parameter=", "</parameter>", DEEPSEEK_SEPARATOR, MISTRAL_ID, MISTRAL_ARGUMENTS, gemma::QUOTE];

/// Whether a token with this spelling has a part in a call.
pub(in crate::reply) fn is_marker(spelling: &[u8]) -> bool {
    STARTS.iter().chain(&ENDS).chain(&INNER).any(|marker| spelling.starts_with(marker.as_bytes()))
}
