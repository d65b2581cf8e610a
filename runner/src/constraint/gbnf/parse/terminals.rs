//! Reading the parts of GBNF that stand for themselves: texts, classes of characters and tokens.

use std::ops::RangeInclusive;

use super::Parser;
use crate::Result;
use crate::constraint::gbnf::{Atom, Tokens};

impl Parser<'_> {
    pub(super) fn tokens(&mut self) -> Result<Tokens> {
        if !self.skip("<[") {
            self.require("<")?;
            let name = self.take_while(|character| character != '>' && character != '\n');
            self.require(">")?;
            return Ok(Tokens::Spelt(format!("<{name}>")));
        }
        let mut ranges = Vec::new();
        while ranges.is_empty() || self.skip(",") {
            let first = self.number()?;
            let last = if self.skip("-") { self.number()? } else { first };
            if last < first {
                return Err(self.fault("the range ends before it starts"));
            }
            ranges.push(first..=last);
        }
        self.require("]>")?;
        Ok(Tokens::Ids(ranges))
    }

    pub(super) fn rest_of_text(&mut self) -> Result<Atom> {
        let mut text = String::new();
        while !self.skip("\"") {
            let code = self.code_point()?;
            text.push(char::from_u32(code).ok_or_else(|| self.fault("the escape is no character"))?);
        }
        Ok(Atom::Text(text))
    }

    pub(super) fn rest_of_class(&mut self) -> Result<Atom> {
        let is_negated = self.skip("^");
        let mut ranges = Vec::new();
        while !self.skip("]") {
            let first = self.code_point()?;
            let is_range = !self.unread.starts_with("-]") && self.skip("-");
            let last = if is_range { self.code_point()? } else { first };
            // As in llama.cpp, a range that ends before it starts holds nothing.
            ranges.extend(characters_within(first, last));
        }
        if ranges.is_empty() && !is_negated {
            return Err(self.fault("no character fits the class"));
        }
        Ok(Atom::Class { ranges, is_negated })
    }

    /// A character, or an escape.
    fn code_point(&mut self) -> Result<u32> {
        let is_escape = self.skip("\\");
        let character = self.unread.chars().next().ok_or_else(|| self.fault("a text or a class is not closed"))?;
        self.unread = &self.unread[character.len_utf8()..];
        let digit_count = match character {
            _ if !is_escape => return Ok(character.into()),
            '\\' | '"' | '[' | ']' | '-' => return Ok(character.into()),
            't' => return Ok('\t'.into()),
            'r' => return Ok('\r'.into()),
            'n' => return Ok('\n'.into()),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return Err(self.fault(&format!("there is no escape `\\{character}`"))),
        };
        let digits = self.unread.get(..digit_count).filter(|digits| !digits.starts_with('+'));
        let code = digits.and_then(|digits| u32::from_str_radix(digits, 16).ok());
        let code = code.ok_or_else(|| self.fault(&format!("expected {digit_count} hexadecimal digits")))?;
        self.unread = &self.unread[digit_count..];
        Ok(code)
    }
}

/// The characters between two code points, either of which may be a surrogate or lie beyond Unicode.
fn characters_within(first: u32, last: u32) -> Option<RangeInclusive<char>> {
    let highest = u32::from(char::MAX);
    let first = (first..=highest).find_map(char::from_u32)?;
    let last = (0..=last.min(highest)).rev().find_map(char::from_u32)?;
    (first <= last).then_some(first..=last)
}
