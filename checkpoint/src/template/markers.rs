//! Telling the template's markers from text that only looks like them.
//!
//! A marker is a token that gives a prompt its structure, such as `<|im_end|>`. Jinja's strings do not remember where
//! they came from, so the conversation's text carries a sign of its own through the template: the breaker, a character
//! that occurs nowhere else. The tokenizer finds no marker with a breaker inside, and then drops the breakers.
//!
//! Whole markers are not enough to look for, since templates trim, split and join text, and put it between brackets of
//! their own. So a breaker goes after each character that could start a marker, before each that could end one, and
//! after a text that is a marker's name.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use regex::Regex;
use serde_json::Value;

use super::chat::Draft;
use crate::{Error, Result, Tokenizer};

/// Words by which templates find their way in messages and schemas. They stay whole, even if a marker has that name.
const KEYWORDS: &str = "role content name id type text function parameters arguments description tool_calls \
    tool_call_id reasoning_content reasoning thinking system developer user assistant tool properties required items \
    enum default object array string number integer boolean null";

/// Anything in a template's source of the form `<tag>` or `[TAG]`.
static TAG: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"<[^<>\[\]\s'"]{1,40}>|\[[^<>\[\]\s'"]{1,40}\]"#).expect("the pattern is valid"));

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Only the template may write it.
    Marker,
    /// The model writes it in a reply, which clients send back, and templates look for it there: `</think>`.
    ReplyMarker,
    /// It is no token, but the template may look for it, so it stays whole.
    Phrase,
}

/// Where a text stands in the conversation.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    /// The content of an assistant's turn.
    Reply,
    Elsewhere,
}

/// The markers of one model, and the breaker of one prompt.
pub(super) struct Markers {
    finder: AhoCorasick,
    /// For each of the finder's patterns.
    kinds: Vec<Kind>,
    first_characters: Vec<char>,
    last_characters: Vec<char>,
    /// Markers without their brackets: `im_end`.
    names: HashSet<String>,
    pub(super) breaker: char,
}

fn is_punctuation(character: char) -> bool {
    !character.is_alphanumeric() && !character.is_whitespace()
}

fn name_of(marker: &str) -> &str {
    marker.trim_matches(|character: char| !character.is_alphanumeric())
}

/// None for an added token that is ordinary vocabulary, as runs of spaces and HTML's tags are in some models.
fn kind_of(token: &str, is_special: bool, template: &str) -> Option<Kind> {
    match token {
        // The ends of Gemma 4's thought.
        "<|channel>" | "<channel|>" => return Some(Kind::ReplyMarker),
        // Its switch for thinking, and its quotation mark.
        "<|think|>" | "<|\"|>" => return Some(Kind::Marker),
        // GLM-4.5's switch is for users to type.
        "/nothink" => return None,
        _ => {}
    }
    let is_tag = token.starts_with(is_punctuation) && token.ends_with(is_punctuation) && !name_of(token).is_empty();
    let name = name_of(token).to_lowercase();
    if is_tag && (name == "think" || name.ends_with(":think")) {
        return Some(Kind::ReplyMarker);
    }
    // DeepSeek's `<｜User｜>` is not declared special, nor is Gemma 4's `<tool_call|>` in a GGUF file.
    if is_special || is_tag && (token.starts_with("<|") || token.starts_with("<｜") || token.ends_with("|>")) {
        return Some(Kind::Marker);
    }
    if !is_tag || !template.contains(token) {
        return None;
    }
    let is_in_call = name.ends_with("tool_call") || name.starts_with("arg_");
    Some(if is_in_call { Kind::ReplyMarker } else { Kind::Marker })
}

/// How `tojson(ensure_ascii=true)` writes a character.
fn escaped(character: char) -> String {
    character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

/// A letter of N'Ko serves best: it has no case, it is no space, and Python's `repr` does not escape it. It also takes
/// only two bytes, and a text of brackets gets a breaker for each. A prompt in that script gets a rare Chinese character,
/// or else one for private use. It is drawn by chance, so that no text can be made to have it.
fn breaker_for(prompt: &str) -> Result<char> {
    const TRIES: u32 = 16;
    let chance = RandomState::new();
    for block in [0x7ca..0x7e8_u32, 0x2_0000..0x2_a6d0, 0xf_0000..0xf_fff0] {
        for attempt in 0..TRIES {
            let offset = chance.hash_one(attempt) as u32 % (block.end - block.start);
            if let Some(breaker) = char::from_u32(block.start + offset)
                && !prompt.contains(breaker)
                && !prompt.contains(&escaped(breaker))
            {
                return Ok(breaker);
            }
        }
    }
    Err(Error::Template("the messages use nearly every character of Unicode; leave such a list out".into()))
}

impl Markers {
    pub(super) fn new(template: &str, tokenizer: &Tokenizer, prompt: &str) -> Result<Self> {
        let mut patterns = Vec::new();
        let mut kinds = Vec::new();
        for token in tokenizer.added_tokens() {
            if let Some(kind) = kind_of(&token.content, token.special, template) {
                patterns.push(token.content.as_str());
                kinds.push(kind);
            }
        }
        let edges = |edge: fn(&str) -> Option<char>| {
            let characters: HashSet<char> = patterns.iter().filter_map(|marker| edge(marker)).collect();
            characters.into_iter().filter(|&character| is_punctuation(character)).collect()
        };
        let first_characters = edges(|marker| marker.chars().next());
        let last_characters = edges(|marker| marker.chars().next_back());
        let mut names: HashSet<String> = patterns.iter().map(|marker| name_of(marker).to_owned()).collect();
        names.remove("");
        for keyword in KEYWORDS.split(' ') {
            names.remove(keyword);
        }

        for tag in TAG.find_iter(template) {
            if !patterns.contains(&tag.as_str()) {
                patterns.push(tag.as_str());
                kinds.push(Kind::Phrase);
            }
        }
        let finder = AhoCorasick::new(patterns).map_err(|error| Error::Tokenizer(error.to_string()))?;
        Ok(Self { finder, kinds, first_characters, last_characters, names, breaker: breaker_for(prompt)? })
    }

    /// Puts breakers into all text of a conversation, and tells whether any was needed.
    pub(super) fn break_in(&self, draft: &mut Draft) -> bool {
        let mut has_changed = false;
        for message in &mut draft.messages {
            let is_assistant = message["role"] == "assistant";
            for (field, value) in message.as_object_mut().into_iter().flatten() {
                // Templates make markers of roles: `'<|' + role + '|>'`.
                if field == "role" && value.as_str().is_some_and(|role| role.chars().all(char::is_alphabetic)) {
                    continue;
                }
                let place = if is_assistant && field == "content" { Place::Reply } else { Place::Elsewhere };
                has_changed |= self.break_value(value, place);
            }
            has_changed |= self.break_keys(message);
        }
        for (name, value) in &mut draft.variables {
            // A word chooses among the template's ways, and these two variables are markers by their nature.
            let is_word = value.as_str().is_some_and(|text| text.chars().all(|c| c.is_alphanumeric() || c == '_'));
            if !is_word && name != "bos_token" && name != "eos_token" {
                has_changed |= self.break_value(value, Place::Elsewhere);
            }
        }
        has_changed
    }

    fn break_value(&self, value: &mut Value, place: Place) -> bool {
        let mut has_changed = self.break_keys(value);
        match value {
            Value::String(text) => has_changed |= self.break_text(text, place),
            Value::Array(items) => {
                for item in items {
                    has_changed |= self.break_value(item, place);
                }
            }
            Value::Object(fields) => {
                for field in fields.values_mut() {
                    has_changed |= self.break_value(field, place);
                }
            }
            _ => {}
        }
        has_changed
    }

    fn break_keys(&self, value: &mut Value) -> bool {
        let Value::Object(fields) = value else { return false };
        let mut has_changed = false;
        for (mut key, field) in std::mem::take(fields) {
            has_changed |= self.break_text(&mut key, Place::Elsewhere);
            fields.insert(key, field);
        }
        has_changed
    }

    fn break_text(&self, text: &mut String, place: Place) -> bool {
        let mut broken = String::with_capacity(text.len());
        let mut done = 0;
        for found in self.finder.find_iter(text.as_str()) {
            self.push_with_broken_edges(&text[done..found.start()], &mut broken);
            done = found.end();
            let pattern = &text[found.range()];
            let kind = self.kinds[found.pattern().as_usize()];
            if kind == Kind::Phrase || kind == Kind::ReplyMarker && place == Place::Reply {
                broken.push_str(pattern);
            } else {
                let mut characters = pattern.chars();
                broken.extend(characters.next());
                broken.push(self.breaker);
                self.push_with_broken_edges(characters.as_str(), &mut broken);
            }
        }
        self.push_with_broken_edges(&text[done..], &mut broken);
        // Qwen3-Coder's template writes any key of a schema as `<key>`.
        if done == 0 && self.names.contains(name_of(text)) {
            broken.insert(broken.trim_end().len(), self.breaker);
        }
        let has_changed = broken.len() != text.len();
        *text = broken;
        has_changed
    }

    fn push_with_broken_edges(&self, text: &str, broken: &mut String) {
        for character in text.chars() {
            if self.last_characters.contains(&character) && !broken.ends_with(self.breaker) {
                broken.push(self.breaker);
            }
            broken.push(character);
            if self.first_characters.contains(&character) {
                broken.push(self.breaker);
            }
        }
    }

    /// Restores the breakers that a template has written as JSON's escapes.
    pub(super) fn with_breakers_unescaped(&self, prompt: String) -> String {
        let escape = escaped(self.breaker);
        if prompt.contains(&escape) { prompt.replace(&escape, &self.breaker.to_string()) } else { prompt }
    }

    /// Whether two prompts have the same markers in the same order. If breakers take none away, all are the template's.
    pub(super) fn are_the_same_in(&self, plain: &str, broken: &str) -> bool {
        self.markers_in(plain).eq(self.markers_in(broken))
    }

    fn markers_in(&self, prompt: &str) -> impl Iterator<Item = usize> {
        let patterns = self.finder.find_overlapping_iter(prompt).map(|found| found.pattern().as_usize());
        patterns.filter(|&pattern| self.kinds[pattern] != Kind::Phrase)
    }
}
