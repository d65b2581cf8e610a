//! Reading GBNF, as llama.cpp's `grammars/README.md` describes it and its `src/llama-grammar.cpp` reads it.
//!
//! Beyond that, a name may have `_` in it, and a line that starts with `|` continues the rule before it.

mod terminals;

use std::collections::HashMap;

use super::{Atom, Item, Rule};
use crate::constraint::invalid;
use crate::{Error, Result};

/// The index of the rule `root`.
pub(super) const ROOT: usize = 0;

const MOST_BYTES: usize = 256 << 10;
/// Rules and groups in parentheses, together.
const MOST_RULES: usize = 10_000;
/// Texts, classes and references, in the whole grammar.
const MOST_ITEMS: usize = 10_000;
/// The most items of one sequence that may be left out. The work for them grows with the square of their number.
const MOST_OPTIONAL: usize = 500;
const DEEPEST: usize = 256;
const HIGHEST_REPEAT: u32 = 100_000;

pub(super) fn rules(source: &str) -> Result<Vec<Rule>> {
    if source.len() > MOST_BYTES {
        return Err(invalid(format!("the grammar is too large: it may have {MOST_BYTES} bytes at most")));
    }
    let unread = source.trim_start_matches('\u{feff}');
    let mut parser = Parser { source, unread, indices: HashMap::new(), rules: Vec::new(), items: 0, depth: 0 };
    parser.index_of("root")?;
    parser.skip_lines();
    while !parser.unread.is_empty() {
        parser.definition()?;
        parser.skip_lines();
    }
    let undefined = parser.indices.iter().filter(|(_, index)| parser.rules[**index].is_empty());
    match undefined.min_by_key(|(_, index)| **index) {
        Some((name, _)) => Err(invalid(format!("the rule `{name}` is not defined"))),
        None => Ok(parser.rules),
    }
}

struct Parser<'a> {
    source: &'a str,
    unread: &'a str,
    /// The index of each rule that has been named.
    indices: HashMap<&'a str, usize>,
    /// A rule that is not defined yet has no alternatives.
    rules: Vec<Rule>,
    /// How many items have been read.
    items: usize,
    /// How many parentheses are open. Within them a line break is just space.
    depth: usize,
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '-' || character == '_'
}

fn once(atom: Atom) -> Item {
    Item { atom, least: 1, most: Some(1) }
}

impl<'a> Parser<'a> {
    fn fault(&self, problem: &str) -> Error {
        let read = &self.source[..self.source.len() - self.unread.len()];
        let line = read.matches('\n').count() + 1;
        let column = read.chars().rev().take_while(|&character| character != '\n').count() + 1;
        invalid(format!("line {line}, column {column}: {problem}"))
    }

    fn skip(&mut self, mark: &str) -> bool {
        let Some(rest) = self.unread.strip_prefix(mark) else { return false };
        self.unread = rest;
        true
    }

    fn require(&mut self, mark: &str) -> Result<()> {
        if self.skip(mark) { Ok(()) } else { Err(self.fault(&format!("expected `{mark}`"))) }
    }

    fn take_while(&mut self, belongs: impl Fn(char) -> bool) -> &'a str {
        let len = self.unread.find(|character| !belongs(character)).unwrap_or(self.unread.len());
        let (taken, rest) = self.unread.split_at(len);
        self.unread = rest;
        taken
    }

    /// Skips space and comments, but not beyond the end of a rule.
    fn skip_space(&mut self) {
        self.skip_blanks(if self.depth > 0 { " \t\r\n" } else { " \t" });
    }

    fn skip_lines(&mut self) {
        self.skip_blanks(" \t\r\n");
    }

    fn skip_blanks(&mut self, blanks: &str) {
        self.take_while(|character| blanks.contains(character));
        while self.skip("#") {
            self.take_while(|character| character != '\r' && character != '\n');
            self.take_while(|character| blanks.contains(character));
        }
    }

    fn add_rule(&mut self, rule: Rule) -> Result<usize> {
        if self.rules.len() == MOST_RULES {
            return Err(invalid(format!(
                "the grammar is too large: it may have {MOST_RULES} rules and groups at most"
            )));
        }
        self.rules.push(rule);
        Ok(self.rules.len() - 1)
    }

    fn index_of(&mut self, name: &'a str) -> Result<usize> {
        if let Some(&index) = self.indices.get(name) {
            return Ok(index);
        }
        let index = self.add_rule(Rule::new())?;
        self.indices.insert(name, index);
        Ok(index)
    }

    /// A later definition of a name replaces an earlier one.
    fn definition(&mut self) -> Result<()> {
        let name = self.take_while(is_in_name);
        if name.is_empty() {
            return Err(self.fault("expected the name of a rule"));
        }
        let index = self.index_of(name)?;
        self.skip_space();
        self.require("::=")?;
        self.rules[index] = self.alternatives()?;
        Ok(())
    }

    fn alternatives(&mut self) -> Result<Rule> {
        let mut alternatives = Vec::new();
        loop {
            self.skip_lines();
            alternatives.push(self.sequence()?);
            if self.depth == 0 && !self.unread.is_empty() && !self.unread.starts_with(['|', '\r', '\n']) {
                return Err(self.fault("expected an item, `|` or the end of the line"));
            }
            self.skip_lines();
            if !self.skip("|") {
                return Ok(alternatives);
            }
        }
    }

    fn sequence(&mut self) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        while let Some(atom) = self.atom()? {
            let mut item = once(atom);
            self.skip_space();
            while self.unread.starts_with(['*', '+', '?', '{']) {
                item = self.repeated(item)?;
                self.skip_space();
            }
            items.push(item);
        }
        self.items += items.len();
        if self.items > MOST_ITEMS {
            return Err(invalid(format!("the grammar is too large: it may have {MOST_ITEMS} items at most")));
        }
        if items.iter().filter(|item| item.least == 0).count() > MOST_OPTIONAL {
            let problem = format!("a sequence may have {MOST_OPTIONAL} optional items at most; use `{{0,n}}`");
            return Err(self.fault(&problem));
        }
        Ok(items)
    }

    fn atom(&mut self) -> Result<Option<Atom>> {
        Ok(Some(if self.skip("\"") {
            self.rest_of_text()?
        } else if self.skip("[") {
            self.rest_of_class()?
        } else if self.skip("(") {
            self.rest_of_group()?
        } else if self.skip(".") {
            Atom::Class { ranges: Vec::new(), is_negated: true }
        } else if self.unread.starts_with(['<', '!']) {
            let is_negated = self.skip("!");
            Atom::Token { tokens: self.tokens()?, is_negated }
        } else if self.unread.starts_with(is_in_name) {
            let name = self.take_while(is_in_name);
            Atom::Rule(self.index_of(name)?)
        } else {
            return Ok(None);
        }))
    }

    fn rest_of_group(&mut self) -> Result<Atom> {
        if self.depth == DEEPEST {
            return Err(self.fault(&format!("the grammar is too deep: parentheses may nest {DEEPEST} deep at most")));
        }
        self.depth += 1;
        let group = self.alternatives()?;
        self.depth -= 1;
        self.require(")")?;
        self.add_rule(group).map(Atom::Rule)
    }

    fn repeated(&mut self, item: Item) -> Result<Item> {
        let is_once = item.least == 1 && item.most == Some(1);
        let atom = if is_once { item.atom } else { Atom::Rule(self.add_rule(vec![vec![item]])?) };
        for (sign, least, most) in [("*", 0, None), ("+", 1, None), ("?", 0, Some(1))] {
            if self.skip(sign) {
                return Ok(Item { atom, least, most });
            }
        }
        self.require("{")?;
        let least = self.count()?;
        let mut most = Some(least);
        if self.skip(",") {
            self.skip_space();
            most = if self.unread.starts_with('}') { None } else { Some(self.count()?) };
        }
        if most.is_some_and(|most| most < least) {
            return Err(self.fault("the second count is less than the first"));
        }
        self.require("}")?;
        Ok(Item { atom, least, most })
    }

    fn count(&mut self) -> Result<u32> {
        self.skip_space();
        let count = self.number()?;
        if count > HIGHEST_REPEAT {
            return Err(self.fault(&format!("the count is too large: it may be {HIGHEST_REPEAT} at most")));
        }
        self.skip_space();
        Ok(count)
    }

    fn number(&mut self) -> Result<u32> {
        match self.take_while(|character| character.is_ascii_digit()) {
            "" => Err(self.fault("expected a number")),
            digits => digits.parse().map_err(|_| self.fault("the number is too large")),
        }
    }
}
