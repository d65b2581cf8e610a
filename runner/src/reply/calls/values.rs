//! From a value as the model wrote it to JSON of the type that the schema asks for.
//!
//! A number keeps its spelling, digit for digit. A value that fits no allowed type is passed on as it was written, so
//! that the tool can say what is wrong with it.

use serde_json::Value;

use super::json::JsonReader;
use super::schema::{Allowed, Kind, Place};

/// Where a text is allowed, a value of more bytes than this is not taken for a number, a boolean or null.
const LONGEST_SCALAR: usize = 32;

pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Without a schema, every kind is allowed.
fn allows(allowed: &Option<Allowed>, kind: Kind) -> bool {
    allowed.as_ref().is_none_or(|allowed| allowed.kinds.contains(&kind))
}

/// A number, a boolean or null.
struct Scalar {
    json: String,
    kind: Kind,
    /// Whether a program that parses it and prints it gets the same digits. It does not for `1.10`.
    is_exact: bool,
}

impl Scalar {
    fn parse(word: &str) -> Option<Self> {
        // Templates print earlier calls' values in Python's spelling, and models follow them.
        let json = match word {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            _ => word,
        };
        let value: Value = serde_json::from_str(json).ok()?;
        let kind = Kind::of(&value);
        let reprinted = value.to_string();
        let is_scalar = !matches!(kind, Kind::Text | Kind::List | Kind::Object);
        is_scalar.then(|| Self { json: json.to_owned(), kind, is_exact: reprinted == json })
    }

    /// Also takes `"3"`, `+3`, `03` and `TRUE`. That is safe only where the word cannot be a text.
    fn parse_loosely(word: &str) -> Option<Self> {
        let word = word.trim_matches(['"', '\'']);
        let integer = || Self::parse(&word.parse::<i128>().ok()?.to_string());
        Self::parse(word).or_else(|| Self::parse(&word.to_ascii_lowercase())).or_else(integer)
    }
}

/// The JSON for a word that has no quotes, in a notation where a text should have them.
pub(super) fn from_bare_word(word: &str, place: &Place) -> Option<String> {
    let allowed = place.allowed();
    let may_be_text = allows(&allowed, Kind::Text);
    let scalar = if may_be_text { Scalar::parse(word) } else { Scalar::parse_loosely(word) };
    if let Some(scalar) = scalar
        && (scalar.kind == Kind::Null || allows(&allowed, scalar.kind) || !may_be_text)
    {
        return Some(scalar.json);
    }
    // Dots in the place of a value are no value.
    let is_text = allowed.is_some() && may_be_text && word.contains(char::is_alphanumeric);
    is_text.then(|| quoted(word))
}

/// A value that comes in pieces of text. From the moment that it can only be a text, it is written as it comes.
pub(super) struct TextValue {
    place: Place,
    allowed: Option<Allowed>,
    /// All of it so far, for as long as it may be something other than a text.
    held: Option<String>,
}

impl TextValue {
    /// One that stands between tags, where only the schema tells the text `12` from the number.
    pub(super) fn between_tags(place: Place, json: &mut String) -> Self {
        let allowed = place.allowed();
        let is_text = allowed.as_ref().is_some_and(|allowed| allowed.kinds == [Kind::Text]);
        let mut value = Self { place, allowed, held: Some(String::new()) };
        if is_text {
            value.start_text(json);
        }
        value
    }

    /// One that stands in quotes. It is a text unless the schema allows none.
    pub(super) fn in_quotes(place: Place, json: &mut String) -> Self {
        let mut value = Self { allowed: place.allowed(), place, held: Some(String::new()) };
        if value.allows(Kind::Text) {
            value.start_text(json);
        }
        value
    }

    pub(super) fn push(&mut self, text: &str, json: &mut String) {
        let Some(held) = &mut self.held else {
            let in_quotes = quoted(text);
            json.push_str(&in_quotes[1..in_quotes.len() - 1]);
            return;
        };
        let was_short = held.len() <= LONGEST_SCALAR;
        held.push_str(text);
        if was_short && self.is_long_text() {
            self.start_text(json);
        }
    }

    pub(super) fn finish(&self, json: &mut String) {
        match &self.held {
            Some(text) => json.push_str(&self.as_other_kind(text).unwrap_or_else(|| quoted(text))),
            None => json.push('"'),
        }
    }

    fn allows(&self, kind: Kind) -> bool {
        allows(&self.allowed, kind)
    }

    fn start_text(&mut self, json: &mut String) {
        json.push('"');
        if let Some(held) = self.held.take() {
            self.push(&held, json);
        }
    }

    /// Whether what is held is too long for a scalar, and is no list or object either.
    fn is_long_text(&self) -> bool {
        let held = self.held.as_deref().unwrap_or_default();
        held.len() > LONGEST_SCALAR && self.allows(Kind::Text) && !held.trim().is_empty() && !self.may_be_nested(held)
    }

    fn may_be_nested(&self, text: &str) -> bool {
        let text = text.trim_start();
        (text.starts_with('{') && self.allows(Kind::Object)) || (text.starts_with('[') && self.allows(Kind::List))
    }

    /// The JSON for the whole value, unless it is a text.
    fn as_other_kind(&self, text: &str) -> Option<String> {
        if self.allowed.as_ref().is_some_and(|allowed| allowed.texts.iter().any(|listed| listed == text)) {
            return None;
        }
        let may_be_text = self.allows(Kind::Text);
        if self.may_be_nested(text) {
            // What is only nearly JSON may well be a text, such as a piece of a program.
            if may_be_text && serde_json::from_str::<Value>(text).is_err() {
                return None;
            }
            return JsonReader::read_whole(text, self.place.clone());
        }
        let scalar = if may_be_text {
            // As a text, `1.10` keeps its digits in any client. But not every schema for texts would take it.
            let takes_any_text = self.allowed.as_ref().is_none_or(|allowed| allowed.takes_any_text);
            Scalar::parse(text).filter(|scalar| (scalar.is_exact || !takes_any_text) && self.allows(scalar.kind))
        } else {
            Scalar::parse_loosely(text.trim()).filter(|scalar| scalar.kind == Kind::Null || self.allows(scalar.kind))
        };
        scalar.map(|scalar| scalar.json)
    }
}
