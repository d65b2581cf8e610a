//! Encoding a text a window at a time.
//!
//! The `tokenizers` crate needs some 160 bytes for each byte that it is given. So a long text goes through it in
//! windows, and one that has too many tokens is refused before the rest is read.
//!
//! A cut changes only the tokens near it. Windows therefore overlap, and they are joined at a seam that is far from
//! either cut, after a check that both have the same tokens there:
//!
//! ```text
//! this window    ────────────┬── margin ──┬── margin ──┤
//! the next                   ├────────────┼──────────────────────────
//!                         restart        seam
//! ```
//!
//! If the check fails, as it may among tokens that are longer than the margin, windows and margins are doubled.

use std::ops::Range;

use tokenizers::{Model, OffsetType, PreTokenizer, Token};

use super::Tokenizer;
use super::stripping::without_stripped_space;
use crate::{Error, Result};

/// The bytes in a window at first.
const WINDOW: usize = 64 << 10;
/// A margin is this fraction of a window: at first 1 KiB, several of the longest tokens of most vocabularies.
const MARGINS_IN_WINDOW: usize = 64;
/// No token is as long as this margin. Where one has no token, the vocabulary drops its characters, or fuses them as
/// unknown, and the next window may start anywhere.
const WIDE_MARGIN: usize = 4 << 10;
/// How many places are tried for a window's start.
const RESTARTS: usize = 64;
/// A text that is too long is still counted to its end if no more bytes than these are left.
const COUNTED_EXCESS: usize = 128 << 10;

/// A token, and the offset in the text of the character in which it starts.
#[derive(Clone, Copy, PartialEq)]
struct Placed {
    id: u32,
    start: usize,
}

/// The tokens that some bytes of the text have when they stand alone.
struct Window {
    bytes: Range<usize>,
    tokens: Vec<Placed>,
}

impl Window {
    fn starting_in(&self, bytes: Range<usize>) -> &[Placed] {
        let first = self.tokens.partition_point(|token| token.start < bytes.start);
        let end = self.tokens.partition_point(|token| token.start < bytes.end);
        &self.tokens[first..end]
    }
}

/// A text on its way to ids.
pub(super) struct Encoder<'a> {
    pub(super) tokenizer: &'a Tokenizer,
    pub(super) text: &'a str,
    /// A character that is no part of the text. An added token with one inside is encoded as ordinary text.
    pub(super) breaker: Option<char>,
}

impl Encoder<'_> {
    /// The text's ids, unless there are more than `most_tokens`.
    pub(super) fn ids(&self, most_tokens: usize) -> Result<Vec<u32>> {
        let text = without_stripped_space(self.tokenizer, self.text);
        Encoder { text: &text, ..*self }.ids_by_windows(most_tokens)
    }

    fn ids_by_windows(&self, most_tokens: usize) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        let mut size = WINDOW;
        let mut window = self.window(self.bytes_from(0, size))?;
        let mut done = 0;
        while window.bytes.end < self.text.len() {
            let margin = size / MARGINS_IN_WINDOW;
            let seam = window.bytes.end - margin;
            let Some(restart) = self.restart(&window, seam, margin)? else {
                size *= 2;
                window = self.window(self.bytes_from(window.bytes.start, size))?;
                continue;
            };
            ids.extend(window.starting_in(done..seam).iter().map(|token| token.id));
            done = seam;
            if ids.len() > most_tokens && self.text.len() - done > COUNTED_EXCESS {
                let estimate = ids.len() as f64 * self.text.len() as f64 / done as f64;
                return Err(Error::TooLong { tokens: estimate as usize, most_tokens });
            }
            window = self.window_after(&window, self.bytes_from(restart, size))?;
        }
        ids.extend(window.starting_in(done..usize::MAX).iter().map(|token| token.id));
        if ids.len() > most_tokens {
            return Err(Error::TooLong { tokens: ids.len(), most_tokens });
        }
        Ok(ids)
    }

    fn bytes_from(&self, start: usize, length: usize) -> Range<usize> {
        start..self.text.floor_char_boundary(start + length)
    }

    fn window_after(&self, last: &Window, bytes: Range<usize>) -> Result<Window> {
        if self.text[bytes.clone()] != self.text[last.bytes.clone()] {
            return self.window(bytes);
        }
        // A run of one character is the slowest text for its number of tokens, and its windows are all alike.
        let moved = |token: &Placed| Placed { id: token.id, start: token.start - last.bytes.start + bytes.start };
        Ok(Window { tokens: last.tokens.iter().map(moved).collect(), bytes })
    }

    /// A place from which the tokens after the seam are those of the last window. The start of a token nearly always
    /// is one. In a run of one character it may not be, since SentencePiece's leading space shifts the whole run.
    fn restart(&self, last: &Window, seam: usize, margin: usize) -> Result<Option<usize>> {
        let compared = seam..seam + margin / 2;
        let wanted = last.starting_in(compared.clone());
        let latest = match last.starting_in(seam - 2 * margin..seam - margin).last() {
            Some(token) if !wanted.is_empty() => token.start,
            _ if margin >= WIDE_MARGIN => seam - margin,
            _ => return Ok(None),
        };
        let places = (0..=latest).rev().filter(|&place| self.text.is_char_boundary(place));
        for start in places.take(RESTARTS) {
            if self.window(start..last.bytes.end)?.starting_in(compared.clone()) == wanted {
                return Ok(Some(start));
            }
        }
        Ok(None)
    }

    fn window(&self, bytes: Range<usize>) -> Result<Window> {
        let encoding = self.encode(&self.text[bytes.clone()]).map_err(|error| Error::Tokenizer(error.to_string()))?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        let tokens = tokens.map(|(&id, offsets)| Placed { id, start: bytes.start + offsets.0 }).collect();
        Ok(Window { bytes, tokens })
    }

    /// The steps of `tokenizers::Tokenizer::encode`, with the breakers taken out once added tokens have been found.
    fn encode(&self, text: &str) -> tokenizers::Result<tokenizers::Encoding> {
        let inner = &self.tokenizer.inner;
        let mut pieces = inner.get_added_vocabulary().extract_and_normalize(inner.get_normalizer(), text);
        if let Some(breaker) = self.breaker {
            pieces.normalize(|piece| {
                piece.filter(|character| character != breaker);
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = inner.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.tokens_of_piece(piece.get()))?;
        pieces.into_encoding(None, 0, OffsetType::Byte)
    }

    /// Some vocabularies have merges that lead to a special token. Broken text must not reach one that way either.
    fn tokens_of_piece(&self, piece: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.tokenizer.inner.get_model();
        if self.tokenizer.takes_line_breaks_whole
            && piece.starts_with('\n')
            && let Some(id) = model.token_to_id(piece)
        {
            return Ok(vec![Token::new(id, piece.into(), (0, piece.len()))]);
        }
        let merged = model.tokenize(piece)?;
        if self.breaker.is_none() {
            return Ok(merged);
        }
        let mut tokens = Vec::with_capacity(merged.len());
        for token in merged {
            let is_special = self.tokenizer.added.get(&token.id) == Some(&true);
            if !is_special || !piece.contains(&token.value) {
                tokens.push(token);
                continue;
            }
            for character in token.value.chars() {
                let spelt = model.tokenize(&character.to_string())?;
                tokens.extend(spelt.into_iter().map(|part| Token { offsets: token.offsets, ..part }));
            }
        }
        Ok(tokens)
    }
}
