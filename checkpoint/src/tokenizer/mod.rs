//! Text to ids and back.

mod as_text;
mod ends;
mod from_folder;
mod from_gguf;
#[cfg(test)]
pub(crate) mod gemma_tests;
mod infill;
mod pre_tokenizer;
mod stream;
mod stripping;
#[cfg(test)]
pub(crate) mod tests;
mod windows;

use std::collections::HashMap;

pub use infill::InfillTokens;
pub use stream::TextStream;

use self::ends::SpeltEnds;
use self::windows::Encoder;
use crate::{Error, Result};

/// How a vocabulary spells bytes.
#[derive(Clone, Copy, PartialEq)]
enum Spelling {
    /// GPT-2's: one printable character for each byte.
    ByteLevel,
    /// SentencePiece's: `▁` for a space, and `<0x0A>` for a byte that has no piece.
    Pieces,
}

/// A model's tokenizer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    spelling: Spelling,
    /// Tokens that are matched whole, and whether each is special.
    added: HashMap<u32, bool>,
    /// What a sequence starts with.
    bos: Option<u32>,
    ends: Vec<u32>,
    infill: InfillTokens,
    /// Whether a run of line breaks that is a token is taken whole, whatever the merges would make of it.
    takes_line_breaks_whole: bool,
}

impl Tokenizer {
    /// `declared_ends` are the end tokens that the files name.
    fn new(
        inner: tokenizers::Tokenizer,
        spelling: Spelling,
        bos: Option<u32>,
        declared_ends: &[u32],
        infill: InfillTokens,
    ) -> Self {
        let added = inner.get_added_tokens_decoder().iter().map(|(&id, token)| (id, token.special)).collect();
        let ends = SpeltEnds::new(|text| inner.token_to_id(text), declared_ends).with(declared_ends, &infill);
        Self { inner, spelling, added, bos, ends, infill, takes_line_breaks_whole: false }
    }

    /// Whether the text of a special token, such as `<|im_end|>`, encodes as that token. It does at first.
    pub fn set_parse_special(&mut self, parse: bool) {
        self.inner.set_encode_special_tokens(!parse);
    }

    /// The ids of exactly this text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_within(text, usize::MAX)
    }

    /// The same, but a text of more than `most_tokens` is refused with [`Error::TooLong`], without reading all of it.
    pub fn encode_within(&self, text: &str, most_tokens: usize) -> Result<Vec<u32>> {
        Encoder { tokenizer: self, text, breaker: None }.ids(most_tokens)
    }

    /// The ids of a text that starts a sequence: with one BOS, if the model wants it.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_prompt_within(text, usize::MAX)
    }

    /// The same, with the limit of [`encode_within`](Self::encode_within).
    pub fn encode_prompt_within(&self, text: &str, most_tokens: usize) -> Result<Vec<u32>> {
        self.encode_broken_prompt(text, None, most_tokens)
    }

    /// The same for a text in which `breaker` stands inside each added token that is to be encoded as ordinary text.
    pub(crate) fn encode_broken_prompt(
        &self,
        text: &str,
        breaker: Option<char>,
        most_tokens: usize,
    ) -> Result<Vec<u32>> {
        let mut ids = Encoder { tokenizer: self, text, breaker }.ids(most_tokens)?;
        if let Some(bos) = self.bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        if ids.len() > most_tokens {
            return Err(Error::TooLong { tokens: ids.len(), most_tokens });
        }
        Ok(ids)
    }

    /// Refuses a text of more than `most_tokens` with [`Error::TooLong`], at a cost that does not grow with the excess.
    pub fn check_length(&self, text: &str, most_tokens: usize) -> Result<()> {
        self.encode_within(text, most_tokens).map(drop)
    }

    /// The tokens that are matched whole, before the rest of a text is cut into pieces.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = &tokenizers::AddedToken> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().values()
    }

    /// One more than the highest id. A model's embedding may have further rows, which stand for no text.
    pub fn id_count(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |highest| highest as usize + 1)
    }

    /// Whether a token is matched whole, as markers such as `<think>` are. Every special token is.
    pub fn is_added(&self, id: u32) -> bool {
        self.added.contains_key(&id)
    }

    /// The tokens that end a reply.
    pub fn end_tokens(&self) -> &[u32] {
        &self.ends
    }

    /// The BOS token that [`encode_prompt`](Self::encode_prompt) starts a prompt with, if the model wants one.
    pub fn first_token(&self) -> Option<u32> {
        self.bos
    }

    /// The tokens with which the model is asked to fill in the middle of a file.
    pub fn infill_tokens(&self) -> &InfillTokens {
        &self.infill
    }

    /// The bytes that a token stands for, which may be part of a character. A special token has none.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        if self.added.get(&id) == Some(&true) { Vec::new() } else { self.spelling(id) }
    }

    /// The same, but a special token is spelt out.
    pub fn spelling(&self, id: u32) -> Vec<u8> {
        let text = self.inner.id_to_token(id).unwrap_or_default();
        match (self.added.get(&id), self.spelling) {
            // Gemma 3's `tokenizer.json` has runs of `▁` among its added tokens.
            (Some(false), Spelling::Pieces) => text.replace('▁', " ").into_bytes(),
            (Some(_), _) => text.into_bytes(),
            (None, Spelling::ByteLevel) => {
                text.chars().map(byte_spelt_as).collect::<Option<_>>().unwrap_or_else(|| text.into_bytes())
            }
            (None, Spelling::Pieces) => {
                let byte =
                    text.strip_prefix("<0x").and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
                byte.map_or_else(|| text.replace('▁', " ").into_bytes(), |byte| vec![byte])
            }
        }
    }
}

/// Printable Latin-1 spells itself; the other bytes are spelt, in order, from U+0100.
fn byte_spelt_as(character: char) -> Option<u8> {
    let printable = |byte: &u8| matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
    match u8::try_from(character) {
        Ok(byte) => Some(byte).filter(printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !printable(byte)).nth(character as usize - 0x100),
    }
}
