//! Reading calls of tools as they are written. docs/tool-calls.md has the forms, and the slips that are allowed for.

// `head` tells a call from other text and finds its form. `envelope`, `json` and `tagged` read the forms, `values` and
// `schema` give each value its type, and `arguments` makes events of the result.

mod arguments;
mod envelope;
mod head;
mod json;
mod markers;
mod reader;
mod schema;
mod tagged;
mod tags;
mod trial;
mod values;

use serde_json::Value;

pub(super) use self::markers::{STARTS, is_marker};
pub(super) use self::reader::{CallReader, Outcome, Position};
pub(super) use self::schema::Tool;
pub(super) use self::trial::{Trial, Verdict, judge_span};
use super::input::NeedsText;

/// A call of a tool.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Call {
    /// The tool's name.
    pub name: String,
    /// A JSON object.
    pub arguments: Value,
    /// The text of that object, which is what its [`Arguments`](super::Event::Arguments) add up to. Pass this one on:
    /// here a number has all the digits that the model wrote, while a [`Value`] has 64 bits for it.
    pub arguments_text: String,
}

/// Why a part of a call has not been read to its end.
enum Halt {
    NeedsText,
    Unreadable,
}

impl From<NeedsText> for Halt {
    fn from(_: NeedsText) -> Self {
        Self::NeedsText
    }
}
