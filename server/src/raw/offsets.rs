//! Where each token starts in a text, for OpenAI's `text_offset`.
//!
//! An offset counts characters, as Python indexes a string. A token that starts inside a character has that character's.

use hotseat_checkpoint::{TextStream, Tokenizer};

/// Counts the characters of a text that comes a token at a time.
pub(crate) struct Counter {
    stream: TextStream,
    /// The offset of the next token.
    pub(crate) characters: usize,
}

impl Counter {
    pub(crate) fn starting_at(characters: usize) -> Self {
        Self { stream: TextStream::default(), characters }
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.characters += self.stream.push(bytes).chars().count();
    }
}

/// A prompt as text.
pub(crate) struct PromptText {
    pub(crate) text: String,
    /// One for each of its tokens.
    pub(crate) offsets: Vec<usize>,
}

impl PromptText {
    /// What the tokens spell, special ones too.
    pub(crate) fn spelt(ids: &[u32], tokenizer: &Tokenizer) -> Self {
        let mut counter = Counter::starting_at(0);
        let mut bytes = Vec::new();
        let mut offsets = Vec::new();
        for &id in ids {
            let spelling = tokenizer.spelling(id);
            offsets.push(counter.characters);
            counter.push(&spelling);
            bytes.extend(spelling);
        }
        Self { text: String::from_utf8_lossy(&bytes).into_owned(), offsets }
    }

    /// The text that a client gave, and that was encoded as `ids`.
    pub(crate) fn given(text: &str, ids: &[u32], tokenizer: &Tokenizer) -> Self {
        Self { text: text.to_owned(), offsets: aligned(text, ids.iter().map(|&id| tokenizer.spelling(id))) }
    }
}

/// The offsets of a text's tokens. These may spell more than the text: a BOS before it, and SentencePiece's space before
/// a first word. So they are laid against it from its end, where the continuation is that a harness scores. That also
/// keeps them exact after the last character that a tokenizer has normalised.
fn aligned(text: &str, spellings: impl DoubleEndedIterator<Item = Vec<u8>>) -> Vec<usize> {
    let mut offsets = Vec::new();
    // The bytes before the token in hand, and the characters that start among them.
    let mut before = text.as_bytes();
    let mut characters = text.chars().count();
    for spelling in spellings.rev() {
        let len = match spelling.strip_prefix(b" ") {
            Some(word) if !before.ends_with(&spelling) && before.ends_with(word) => word.len(),
            _ => spelling.len(),
        };
        let start = before.len().saturating_sub(len);
        characters -= (start..before.len()).filter(|&at| text.is_char_boundary(at)).count();
        before = &before[..start];
        offsets.push(if text.is_char_boundary(start) { characters } else { characters - 1 });
    }
    offsets.reverse();
    if let Some(first) = offsets.first_mut() {
        *first = 0;
    }
    offsets
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offsets(text: &str, spellings: &[&[u8]]) -> Vec<usize> {
        aligned(text, spellings.iter().map(|spelling| spelling.to_vec()))
    }

    #[test]
    fn what_a_tokenizer_adds_takes_no_room() {
        assert_eq!(offsets("Hi you</s>Bye", &[b"<s>", b" Hi", b" you", b"</s>", b" Bye"]), [0, 0, 2, 6, 10]);
    }

    #[test]
    fn parts_of_a_character_share_its_offset() {
        assert_eq!(offsets("aé歪z", &[b"a\xc3", b"\xa9\xe6", b"\xad", b"\xaa", b"z"]), [0, 1, 2, 2, 3]);
    }

    #[test]
    fn offsets_are_exact_after_a_normalised_character() {
        assert_eq!(offsets("cafe\u{301} au lait", &["café".as_bytes(), b" au", b" lait"]), [0, 5, 8]);
    }
}
