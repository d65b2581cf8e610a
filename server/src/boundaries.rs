//! Where a conversation's messages begin and end in its prompt.

use hotseat_checkpoint::{ChatPrompt, Tokenizer};
use serde_json::Value;

#[derive(Default)]
pub(crate) struct Boundaries {}

pub(crate) fn find(_: &[Value], _: &ChatPrompt, _: &Tokenizer) -> Boundaries {
    Boundaries {}
}
