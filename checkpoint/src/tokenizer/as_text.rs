//! Encoding a text in which nothing may become a control token, such as the contents of a user's file.

use std::collections::HashSet;

use super::Tokenizer;
use super::windows::Encoder;
use crate::{Error, Result};

/// Unicode's two planes for private use, from which a breaker is taken.
const PRIVATE_USE: std::ops::RangeInclusive<char> = '\u{f0000}'..='\u{10fffd}';

impl Tokenizer {
    /// As [`encode_within`](Self::encode_within), but the spelling of a special token, an end token or an
    /// [infill token](Self::infill_tokens) is encoded as ordinary text.
    pub fn encode_as_text(&self, text: &str, most_tokens: usize) -> Result<Vec<u32>> {
        let ids = self.encode_within(text, most_tokens)?;
        if !ids.iter().any(|&id| self.is_control(id)) {
            return Ok(ids);
        }

        let characters: HashSet<char> = text.chars().collect();
        let Some(breaker) = PRIVATE_USE.into_iter().find(|character| !characters.contains(character)) else {
            return Err(Error::Tokenizer("the text has every character for private use; leave such a list out".into()));
        };
        let mut broken = text.to_owned();
        for (&id, token) in self.inner.get_added_vocabulary().get_added_tokens_decoder() {
            if self.is_control(id)
                && broken.contains(&token.content)
                && let Some(first) = token.content.chars().next()
            {
                let rest = &token.content[first.len_utf8()..];
                broken = broken.replace(&token.content, &format!("{first}{breaker}{rest}"));
            }
        }
        Encoder { tokenizer: self, text: &broken, breaker: Some(breaker) }.ids(most_tokens)
    }

    /// Qwen's `tokenizer.json` does not mark its infill tokens as special, so that mark alone does not tell.
    fn is_control(&self, id: u32) -> bool {
        let Some(&is_special) = self.added.get(&id) else { return false };
        let infill = self.infill_tokens();
        is_special
            || self.end_tokens().contains(&id)
            || [infill.prefix, infill.suffix, infill.middle].contains(&Some(id))
    }
}
