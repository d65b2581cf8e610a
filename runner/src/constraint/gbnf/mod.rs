//! From GBNF, llama.cpp's notation for grammars, to Lark.
//!
//! GBNF is about characters and has no lexer, whereas llguidance's lexer is greedy: with `[a-z]*` and `"s"` as terminals
//! of their own, the first would swallow every `s`. There are two ways to leave it no choice. A grammar without recursion
//! is one regular expression, and so becomes one terminal. In any other, each terminal is one character.

mod parse;

use std::ops::RangeInclusive;

use super::lark::{Lark, NOTHING, literal, repeated};
use super::{Vocabulary, invalid};
use crate::Result;

/// The most characters in the shortest text that a grammar allows.
const LONGEST_MINIMUM: u64 = 1_000_000;
/// The most items in one terminal, with its rules written out.
const LARGEST_TERMINAL: usize = 200_000;
/// How often the rules are gone through to find their shortest texts. Only rules that refer to each other need a second time.
const MOST_PASSES: usize = 32;

#[derive(Debug)]
pub(super) struct Grammar {
    /// Each group in parentheses is a rule too.
    rules: Vec<Rule>,
    /// The rules that `root` leads to, each after those that it refers to, as far as recursion allows. `root` is the last.
    order: Vec<usize>,
    is_one_terminal: bool,
}

/// Alternatives, each of which is a sequence.
type Rule = Vec<Vec<Item>>;

#[derive(Debug)]
struct Item {
    atom: Atom,
    /// How often it stands.
    least: u32,
    most: Option<u32>,
}

#[derive(Debug)]
enum Atom {
    Text(String),
    /// One character.
    Class {
        ranges: Vec<RangeInclusive<char>>,
        is_negated: bool,
    },
    Token {
        tokens: Tokens,
        is_negated: bool,
    },
    /// An index into the rules.
    Rule(usize),
}

#[derive(Debug)]
enum Tokens {
    Ids(Vec<RangeInclusive<u32>>),
    Spelt(String),
}

impl Grammar {
    pub(super) fn read(source: &str) -> Result<Self> {
        let mut grammar = Self { rules: parse::rules(source)?, order: Vec::new(), is_one_terminal: false };
        grammar.visit(parse::ROOT, &mut vec![false; grammar.rules.len()]);
        grammar.check_shortest_text()?;
        grammar.is_one_terminal = grammar.size_as_terminal().is_some_and(|size| size <= LARGEST_TERMINAL);
        Ok(grammar)
    }

    pub(super) fn is_one_terminal(&self) -> bool {
        self.is_one_terminal
    }

    fn atoms(&self, rule: usize) -> impl Iterator<Item = &Atom> {
        self.rules[rule].iter().flatten().map(|item| &item.atom)
    }

    fn visit(&mut self, rule: usize, is_visited: &mut [bool]) {
        if std::mem::replace(&mut is_visited[rule], true) {
            return;
        }
        let as_rule = |atom: &Atom| if let Atom::Rule(other) = atom { Some(*other) } else { None };
        for other in self.atoms(rule).filter_map(as_rule).collect::<Vec<_>>() {
            self.visit(other, is_visited);
        }
        self.order.push(rule);
    }

    fn check_shortest_text(&self) -> Result<()> {
        // For each rule, the characters in the shortest text that has been found for it.
        let mut shortest: Vec<Option<u64>> = vec![None; self.rules.len()];
        for _ in 0..MOST_PASSES {
            for &rule in &self.order {
                shortest[rule] = self.rules[rule].iter().filter_map(|items| shortest_of(items, &shortest)).min();
            }
            if shortest[parse::ROOT].is_some_and(|length| length <= LONGEST_MINIMUM) {
                return Ok(());
            }
        }
        Err(invalid(match shortest[parse::ROOT] {
            Some(_) => format!("the grammar is too large: its shortest text has over {LONGEST_MINIMUM} characters"),
            None => "no text fits the grammar, since `root` never ends; give its recursion a way out".into(),
        }))
    }

    /// There is none if the grammar recurses, or names a token.
    fn size_as_terminal(&self) -> Option<usize> {
        let mut sizes: Vec<Option<usize>> = vec![None; self.rules.len()];
        for &rule in &self.order {
            let mut size: usize = 1;
            for atom in self.atoms(rule) {
                size = size.saturating_add(match atom {
                    Atom::Rule(other) => sizes[*other]?,
                    Atom::Token { .. } => return None,
                    Atom::Text(_) | Atom::Class { .. } => 1,
                });
            }
            sizes[rule] = Some(size);
        }
        sizes[parse::ROOT]
    }

    /// Adds the rules to a grammar, and returns the name of `root`.
    pub(super) fn write(&self, lark: &mut Lark) -> Result<String> {
        let new_name = |_| if self.is_one_terminal { lark.terminal_name() } else { lark.rule_name() };
        let names: Vec<String> = self.rules.iter().map(new_name).collect();
        for &rule in &self.order {
            let mut alternatives = Vec::new();
            for items in &self.rules[rule] {
                let items = items.iter().map(|item| self.item(item, &names, lark.vocabulary));
                let items = items.collect::<Result<Vec<_>>>()?;
                alternatives.push(if items.is_empty() { NOTHING.into() } else { items.join(" ") });
            }
            lark.define(&names[rule], &alternatives.join(" | "))?;
        }
        Ok(names[parse::ROOT].clone())
    }

    fn item(&self, item: &Item, names: &[String], vocabulary: Option<&Vocabulary>) -> Result<String> {
        let atom = match &item.atom {
            Atom::Text(text) if self.is_one_terminal || text.is_empty() => literal(text),
            Atom::Text(text) => text.chars().map(|one| literal(&one.to_string())).collect::<Vec<_>>().join(" "),
            Atom::Class { ranges, is_negated } => class(ranges, *is_negated),
            Atom::Token { tokens, is_negated } => match vocabulary {
                Some(vocabulary) => token_set(tokens, *is_negated, vocabulary)?,
                None => "<[0]>".into(),
            },
            Atom::Rule(rule) => names[*rule].clone(),
        };
        Ok(repeated(&atom, item.least.into(), item.most.map(u64::from)))
    }
}

fn shortest_of(items: &[Item], shortest_by_rule: &[Option<u64>]) -> Option<u64> {
    let mut length: u64 = 0;
    for item in items.iter().filter(|item| item.least > 0) {
        let once = match &item.atom {
            Atom::Text(text) => text.chars().count() as u64,
            Atom::Class { .. } | Atom::Token { .. } => 1,
            Atom::Rule(rule) => shortest_by_rule[*rule]?,
        };
        length = length.saturating_add(once.saturating_mul(item.least.into()));
    }
    Some(length)
}

fn class(ranges: &[RangeInclusive<char>], is_negated: bool) -> String {
    let escaped = |character: &char| format!(r"\x{{{:x}}}", u32::from(*character));
    let ranges: String =
        ranges.iter().map(|range| format!("{}-{}", escaped(range.start()), escaped(range.end()))).collect();
    match (is_negated, ranges.is_empty()) {
        (true, true) => "/(?s:.)/".into(),
        (true, false) => format!("/[^{ranges}]/"),
        (false, _) => format!("/[{ranges}]/"),
    }
}

fn token_set(tokens: &Tokens, is_negated: bool, vocabulary: &Vocabulary) -> Result<String> {
    let trie = vocabulary.trie();
    let mut ranges = match tokens {
        Tokens::Ids(ranges) => ranges.clone(),
        Tokens::Spelt(spelling) => {
            let id = vocabulary.marker(spelling).or_else(|| trie.token_id(spelling.as_bytes()));
            let id =
                id.ok_or_else(|| invalid(format!("the model has no token {spelling}; put it in quotes as text")))?;
            vec![id..=id]
        }
    };
    if let Some(range) = ranges.iter().find(|range| *range.end() as usize >= trie.vocab_size()) {
        return Err(invalid(format!("the model has no token {}", range.end())));
    }
    // An end token would end the reply before the grammar does.
    if is_negated {
        ranges.extend(trie.eos_tokens().iter().map(|&id| id..=id));
    }
    let ranges: Vec<String> = ranges.iter().map(|range| format!("{}-{}", range.start(), range.end())).collect();
    Ok(format!("<[{}{}]>", if is_negated { "^" } else { "" }, ranges.join(",")))
}
