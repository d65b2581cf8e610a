//! Finding out which parts of a conversation a template leaves out.

use std::collections::HashSet;

use serde_json::Value;

use super::{calls_of, is_system, thoughts};

/// A witness is this word, a number and an `x`.
const WORD: &str = "HotseatWitness";

/// How many parts of each kind are missing from a prompt, the gravest first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Losses {
    pub(super) system: usize,
    pub(super) results: usize,
    pub(super) calls: usize,
    /// What the assistant said beside a thought.
    pub(super) content: usize,
    pub(super) thoughts: usize,
}

#[derive(Clone, Copy)]
enum Part {
    System,
    Result,
    Call,
    Content,
    Thought,
}

/// What each witness stands for, by its number.
pub(super) struct Witnesses(Vec<Part>);

impl Witnesses {
    pub(super) fn add_to(messages: &mut [Value]) -> Self {
        let mut witnesses = Self(Vec::new());
        for message in messages {
            if is_system(message) {
                witnesses.add(Part::System, message, &["/content"]);
            } else if message["role"] == "tool" {
                witnesses.add(Part::Result, message, &["/content"]);
            } else if thoughts::thought_of(message).is_some() {
                witnesses.add(Part::Content, message, &["/content"]);
                // Some clients send one thought under several names, and it is enough that one of them is printed.
                witnesses.add(Part::Thought, message, &["/reasoning_content", "/reasoning", "/thinking"]);
            }
            for index in 0..calls_of(message).len() {
                witnesses.add(Part::Call, message, &[&format!("/tool_calls/{index}/function/name")]);
            }
        }
        witnesses
    }

    /// Appends one witness to those of the fields that have text.
    fn add(&mut self, part: Part, message: &mut Value, fields: &[&str]) {
        let witness = format!("{WORD}{}x", self.0.len());
        let mut is_used = false;
        for field in fields {
            if let Some(Value::String(text)) = message.pointer_mut(field)
                && !text.trim().is_empty()
            {
                text.reserve_exact(witness.len());
                text.push_str(&witness);
                is_used = true;
            }
        }
        if is_used {
            self.0.push(part);
        }
    }

    pub(super) fn missing_from(&self, prompt: &str) -> Losses {
        let number = |after_word: &str| after_word.split_once('x')?.0.parse().ok();
        let present: HashSet<usize> = prompt.split(WORD).skip(1).filter_map(number).collect();
        let mut losses = Losses::default();
        for (number, part) in self.0.iter().enumerate() {
            if present.contains(&number) {
                continue;
            }
            match part {
                Part::System => losses.system += 1,
                Part::Result => losses.results += 1,
                Part::Call => losses.calls += 1,
                Part::Content => losses.content += 1,
                Part::Thought => losses.thoughts += 1,
            }
        }
        losses
    }
}
