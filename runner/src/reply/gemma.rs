//! Gemma 4's form of reply: a thought in a channel, content, and calls in a notation of its own.
//!
//! ```text
//! <|channel>thought
//! A thought.<channel|>Content.<|tool_call>call:rain{city:<|"|>Oslo<|"|>,when:{days:[1,2],hourly:true}}<tool_call|>
//! ```
//!
//! The notation is JSON's, except that keys have no quotes, and that a text stands between two `<|"|>` with no escapes.

use serde_json::{Map, Value};

use super::calls::{Call, bare_value};

pub(super) const CHANNEL_START: &str = "<|channel>";
/// The name of the only channel that there is.
pub(super) const CHANNEL_NAME: &str = "thought";
pub(super) const THOUGHT_START: &str = "<|channel>thought";
pub(super) const CHANNEL_END: &str = "<channel|>";
pub(super) const CALL_START: &str = "<|tool_call>";
pub(super) const CALL_END: &str = "<tool_call|>";
pub(super) const QUOTE: &str = "<|\"|>";

/// The deepest nesting of lists and objects that is read, so that a model in a loop cannot overflow the stack.
const DEEPEST: usize = 64;

/// Whether Gemma 4's template has made a prompt. Only its start tells, which no user has written.
pub(super) fn has_made(prompt: &str) -> bool {
    prompt.trim_start().trim_start_matches("<bos>").trim_start().starts_with("<|turn>")
}

/// Every call in a text, or `None` if any part of it is not one.
pub(super) fn parse_calls(text: &str) -> Option<Vec<Call>> {
    let mut reader = Reader { unread: text };
    let mut calls = Vec::new();
    while reader.skip(CALL_START) {
        reader.require("call:")?;
        let name = reader.up_to(&['{'])?.to_owned();
        reader.require("{")?;
        calls.push(Call { name, arguments: reader.rest_of_object(0)? });
        reader.require(CALL_END)?;
    }
    reader.unread.trim().is_empty().then_some(calls)
}

struct Reader<'a> {
    unread: &'a str,
}

impl<'a> Reader<'a> {
    /// Reads any space, and then `mark` if that comes next.
    fn skip(&mut self, mark: &str) -> bool {
        self.unread = self.unread.trim_start();
        let Some(rest) = self.unread.strip_prefix(mark) else { return false };
        self.unread = rest;
        true
    }

    fn require(&mut self, mark: &str) -> Option<()> {
        self.skip(mark).then_some(())
    }

    /// The text before the first of `ends`, without the space around it. That character stays unread.
    fn up_to(&mut self, ends: &[char]) -> Option<&'a str> {
        let len = self.unread.find(ends)?;
        let text = &self.unread[..len];
        self.unread = &self.unread[len..];
        Some(text.trim())
    }

    fn is_at_text(&self) -> bool {
        let next = self.unread.trim_start();
        next.starts_with(QUOTE) || next.starts_with(['"', '\''])
    }

    /// The model sometimes slips into JSON's or Python's quotation marks.
    fn text(&mut self) -> Option<String> {
        for mark in [QUOTE, "'"] {
            if self.skip(mark) {
                let (text, rest) = self.unread.split_once(mark)?;
                self.unread = rest;
                return Some(text.to_owned());
            }
        }
        let mut json = serde_json::Deserializer::from_str(self.unread).into_iter();
        let text = json.next()?.ok()?;
        self.unread = &self.unread[json.byte_offset()..];
        Some(text)
    }

    /// `depth` counts the lists and objects that are open.
    fn value(&mut self, depth: usize) -> Option<Value> {
        if depth > DEEPEST {
            None
        } else if self.is_at_text() {
            self.text().map(Value::String)
        } else if self.skip("{") {
            self.rest_of_object(depth)
        } else if self.skip("[") {
            self.rest_of_list(depth)
        } else {
            bare_value(self.up_to(&[',', '}', ']'])?)
        }
    }

    fn rest_of_object(&mut self, depth: usize) -> Option<Value> {
        let mut fields = Map::new();
        while !self.skip("}") {
            let key = if self.is_at_text() { self.text()? } else { self.up_to(&[':', '}'])?.to_owned() };
            self.require(":")?;
            fields.insert(key, self.value(depth + 1)?);
            if !self.skip(",") {
                self.require("}")?;
                break;
            }
        }
        Some(fields.into())
    }

    fn rest_of_list(&mut self, depth: usize) -> Option<Value> {
        let mut items = Vec::new();
        while !self.skip("]") {
            items.push(self.value(depth + 1)?);
            if !self.skip(",") {
                self.require("]")?;
                break;
            }
        }
        Some(items.into())
    }
}
