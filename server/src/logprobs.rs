//! Log-probabilities, with the names by which responses know their tokens.

use std::collections::HashSet;

use hotseat_checkpoint::Tokenizer;

/// How a key starts that names a token by its id, as vLLM's does.
const BY_ID: &str = "token_id:";

/// The log-probabilities at one place in a reply, or in a prompt that is echoed.
pub(crate) struct Logprobs {
    pub(crate) chosen: Scored,
    /// The likeliest first.
    pub(crate) top: Vec<Scored>,
    /// The characters of the prompt and the reply that come before it. Only `/v1/completions` counts the prompt's.
    pub(crate) text_offset: usize,
}

/// A token, with its log-probability.
pub(crate) struct Scored {
    pub(crate) token: u32,
    /// Its spelling, which may be part of a character.
    pub(crate) bytes: Vec<u8>,
    /// A prompt's first token has none, since nothing comes before it.
    pub(crate) logprob: Option<f32>,
}

impl Scored {
    pub(crate) fn new(token: u32, logprob: Option<f32>, tokenizer: &Tokenizer) -> Self {
        Self { token, bytes: tokenizer.spelling(token), logprob }
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }

    /// Its name in the lists of `/v1/completions`: its text or, if it is no whole text, OpenAI's `bytes:\xe2\x80`.
    pub(crate) fn key(&self) -> String {
        match std::str::from_utf8(&self.bytes) {
            Ok(text) if text.starts_with(BY_ID) => self.key_by_id(),
            Ok(text) => text.to_owned(),
            Err(_) => self.bytes.iter().fold("bytes:".to_owned(), |key, byte| key + &format!("\\x{byte:02x}")),
        }
    }

    fn key_by_id(&self) -> String {
        format!("{BY_ID}{}", self.token)
    }
}

impl Logprobs {
    /// A key for each of the likeliest, no two alike. Tokens may share a spelling, as SentencePiece's `A` and `<0x41>`
    /// do. The chosen one then keeps it, or else the likeliest, and the others are named by their ids.
    pub(crate) fn top_keys(&self) -> Vec<String> {
        let mut taken = HashSet::from([self.chosen.key()]);
        let mut keys = Vec::new();
        for scored in &self.top {
            let key = scored.key();
            let is_its_own = scored.token == self.chosen.token || taken.insert(key.clone());
            keys.push(if is_its_own { key } else { scored.key_by_id() });
        }
        keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_tokens_share_a_key() {
        let spellings: [&[u8]; 8] = [b"A", b"A", b"", b"", b"\xe2\x80", b"\xe2", br"bytes:\xe2", b"token_id:0"];
        let scored = |token: u32| Scored { token, bytes: spellings[token as usize].to_vec(), logprob: Some(0.0) };
        let place = Logprobs { chosen: scored(1), top: (0..8).map(scored).collect(), text_offset: 0 };
        let want = ["token_id:0", "A", "", "token_id:3", r"bytes:\xe2\x80", r"bytes:\xe2", "token_id:6", "token_id:7"];
        assert_eq!(place.top_keys(), want);
    }
}
