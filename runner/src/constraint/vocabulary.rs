//! A model's tokens, arranged so that those which a grammar allows are found quickly.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use hotseat_checkpoint::Tokenizer;
use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use super::turn::CHANNEL_MARKERS;
use super::{compile, invalid};
use crate::Result;

/// A model's tokens as a trie. Building one reads every token, so keep it for all of the model's replies.
pub struct Vocabulary {
    pub(super) factory: ParserFactory,
    /// The tokens that are matched whole, by their spelling.
    markers: HashMap<Vec<u8>, u32>,
}

impl Vocabulary {
    /// Fails if the model has no end token, since a reply could then not stop where its form does.
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let id_count = tokenizer.id_count() as u32;
        let end_tokens: Vec<u32> = tokenizer.end_tokens().iter().copied().filter(|&id| id < id_count).collect();
        let Some(&first_end) = end_tokens.first() else {
            return Err(invalid("the model has no end token, so a reply cannot be kept to a form"));
        };
        let mut markers = HashMap::new();
        let mut texts = Vec::new();
        for id in 0..id_count {
            if tokenizer.is_added(id) {
                markers.insert(tokenizer.spelling(id), id);
            }
            // A token without text is allowed only where a grammar names its id. llguidance keeps the byte 0xFF, which
            // is in no UTF-8, for its own use.
            let text = tokenizer.bytes(id);
            let is_channel = CHANNEL_MARKERS.iter().any(|marker| marker.as_bytes() == text);
            let is_text = !end_tokens.contains(&id) && !is_channel && !text.contains(&TokTrie::SPECIAL_TOKEN_MARKER);
            texts.push(if is_text { text } else { Vec::new() });
        }
        let mut factory = compile::in_own_thread(|| {
            let trie = TokTrie::from(&TokRxInfo::new(id_count, first_end), &texts).with_eos_tokens(&end_tokens);
            // With this environment the model chooses how to cut even a text that the grammar dictates.
            let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            ParserFactory::new_simple(&environment).map_err(compile::failure)
        })?;
        *factory.quiet().limits_mut() = compile::limits();
        Ok(Self { factory, markers })
    }

    pub(super) fn trie(&self) -> &TokTrie {
        self.factory.tok_env().tok_trie()
    }

    /// The token that stands for a marker such as `<think>`, if the model has one.
    pub(super) fn marker(&self, spelling: &str) -> Option<u32> {
        self.markers.get(spelling.as_bytes()).copied()
    }

    /// The same, if that token is special: it has no text, so no pattern matches it.
    pub(super) fn special(&self, spelling: &str) -> Option<u32> {
        self.marker(spelling).filter(|&id| self.trie().token(id).is_empty())
    }
}

impl fmt::Debug for Vocabulary {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Vocabulary").field("tokens", &self.trie().vocab_size()).finish_non_exhaustive()
    }
}
