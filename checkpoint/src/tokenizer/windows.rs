//! Encoding a text a window at a time.
//!
//! The `tokenizers` crate needs some 160 bytes for each byte that it is given. So a long text goes through it in
//! windows, and one that has too many tokens is refused before the rest is read.
//!
//! A cut changes only the tokens near it. Windows therefore overlap, and they are joined at a seam that is far from
//! either cut, after a check that both have the same tokens there:
//!
//! ```text
//! this window    ────────────┬── MARGIN ──┬── MARGIN ──┤
//! the next                   ├────────────┼──────────────────────────
//!                         restart        seam
//! ```

use std::ops::Range;

use tokenizers::{Model, OffsetType, PreTokenizer, Token};

use super::Tokenizer;
use crate::{Error, Result};

/// The bytes in a window.
const WINDOW: usize = 64 << 10;
/// The bytes between a seam and a cut: several of the longest tokens of any real vocabulary.
const MARGIN: usize = 1 << 10;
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
        let mut ids = Vec::new();
        let mut window = self.window(self.bytes_from(0, WINDOW))?;
        let mut done = 0;
        while window.bytes.end < self.text.len() {
            let seam = window.bytes.end - MARGIN;
            ids.extend(window.starting_in(done..seam).iter().map(|token| token.id));
            done = seam;
            if ids.len() > most_tokens && self.text.len() - done > COUNTED_EXCESS {
                let estimate = ids.len() as f64 * self.text.len() as f64 / done as f64;
                return Err(Error::TooLong { tokens: estimate as usize, most_tokens });
            }
            window = self.window_after(&window, seam)?;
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

    fn window_after(&self, last: &Window, seam: usize) -> Result<Window> {
        let Some(start) = self.restart(last, seam)? else {
            return self.window(self.bytes_from(last.bytes.start, 2 * last.bytes.len()));
        };
        let bytes = self.bytes_from(start, WINDOW);
        if self.text[bytes.clone()] != self.text[last.bytes.clone()] {
            return self.window(bytes);
        }
        // A run of one character is the slowest text for its number of tokens, and its windows are all alike.
        let moved = |token: &Placed| Placed { id: token.id, start: token.start - last.bytes.start + start };
        Ok(Window { bytes, tokens: last.tokens.iter().map(moved).collect() })
    }

    /// A place from which the tokens after the seam are those of the last window. The start of a token nearly always
    /// is one. In a run of one character it may not be, since SentencePiece's leading space shifts the whole run.
    fn restart(&self, last: &Window, seam: usize) -> Result<Option<usize>> {
        let compared = seam..seam + MARGIN / 2;
        let wanted = last.starting_in(compared.clone());
        let Some(token) = last.starting_in(seam - 2 * MARGIN..seam - MARGIN).last() else { return Ok(None) };
        if wanted.is_empty() {
            return Ok(None);
        }
        let places = (0..=token.start).rev().filter(|&place| self.text.is_char_boundary(place));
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
