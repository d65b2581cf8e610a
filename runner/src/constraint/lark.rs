//! Writing a grammar in llguidance's dialect of Lark (`docs/syntax.md` of its repository).
//!
//! A terminal is a regular expression, and a rule combines terminals, tokens and rules. The lexer is greedy and never goes
//! back: a terminal ends only where none that began with it can go on. So a text and the marker that ends it have to be
//! one terminal.

use serde_json::Value;

use super::{Vocabulary, invalid};
use crate::Result;

const MOST_BYTES: usize = 8 << 20;

/// An expression that matches the empty text.
pub(super) const NOTHING: &str = r#""""#;
/// A terminal that matches any UTF-8.
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

/// A grammar in the making. Its methods take and return expressions.
pub(super) struct Lark<'a> {
    /// Absent if the grammar is only to be checked.
    pub(super) vocabulary: Option<&'a Vocabulary>,
    definitions: String,
    names_given: usize,
}

/// A terminal that matches exactly this text.
pub(super) fn literal(text: &str) -> String {
    // Lark's strings are JSON's, except that DEL needs an escape too.
    Value::from(text).to_string().replace('\x7f', r"\u007f")
}

/// Any one of some expressions, of which there is at least one.
pub(super) fn any_of(alternatives: &[String]) -> String {
    format!("({})", alternatives.join(" | "))
}

/// An expression from `least` to `most` times.
pub(super) fn repeated(expression: &str, least: u64, most: Option<u64>) -> String {
    match most {
        Some(0) => NOTHING.into(),
        Some(1) if least == 1 => expression.into(),
        Some(most) => format!("({expression}){{{least},{most}}}"),
        None => format!("({expression}){{{least},}}"),
    }
}

/// A terminal that matches any text which contains none of these.
pub(super) fn text_without(markers: &[&str]) -> String {
    let markers: Vec<String> = markers.iter().map(|marker| literal(marker)).collect();
    format!("{ANY_TEXT} & ~({ANY_TEXT} {} {ANY_TEXT})", any_of(&markers))
}

impl<'a> Lark<'a> {
    pub(super) fn new(vocabulary: Option<&'a Vocabulary>) -> Self {
        Self { vocabulary, definitions: String::new(), names_given: 0 }
    }

    /// The name of a rule that is yet to be defined, and so may refer to itself.
    pub(super) fn rule_name(&mut self) -> String {
        self.names_given += 1;
        format!("r{}", self.names_given)
    }

    pub(super) fn terminal_name(&mut self) -> String {
        self.rule_name().to_uppercase()
    }

    pub(super) fn define(&mut self, name: &str, body: &str) -> Result<()> {
        self.definitions.extend([name, ": ", body, "\n"]);
        if self.definitions.len() > MOST_BYTES {
            return Err(invalid(format!("it is too large: as a grammar it takes over {} MiB", MOST_BYTES >> 20)));
        }
        Ok(())
    }

    pub(super) fn rule(&mut self, body: &str) -> Result<String> {
        let name = self.rule_name();
        self.define(&name, body)?;
        Ok(name)
    }

    pub(super) fn terminal(&mut self, body: &str) -> Result<String> {
        let name = self.terminal_name();
        self.define(&name, body)?;
        Ok(name)
    }

    /// A marker such as `<tool_call>`: the model's own token for it, or else its text.
    pub(super) fn marker(&self, spelling: &str) -> String {
        match self.vocabulary.and_then(|vocabulary| vocabulary.marker(spelling)) {
            Some(id) => format!("<[{id}]>"),
            None => literal(spelling),
        }
    }

    /// A text that matches the terminal `text`, and then the marker `end`, which that text must not contain.
    pub(super) fn text_until(&mut self, text: &str, end: &str) -> Result<String> {
        match self.vocabulary.and_then(|vocabulary| vocabulary.special(end)) {
            Some(id) => Ok(format!("{} <[{id}]>", self.terminal(text)?)),
            None => self.terminal(&format!("({text}) {}", literal(end))),
        }
    }

    /// The grammar of the replies that match `start`.
    pub(super) fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.definitions)
    }
}
