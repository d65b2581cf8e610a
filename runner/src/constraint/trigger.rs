//! Noticing that a free reply begins a call, from where on it has to keep to the grammar of calls.

use std::collections::HashMap;
use std::sync::Arc;

use llguidance::toktrie::TokTrie;

use super::Vocabulary;

/// The most bytes of earlier text that a start of a call, or a thought's marker, can reach back into.
const LOOK_BACK: usize = 256;

/// One way in which a call begins: a marker, a text, or a marker and then a text.
pub(super) struct CallStart {
    pub(super) marker: &'static str,
    pub(super) text: String,
}

/// A start of a call, as it is looked for and as the grammar takes it.
struct Cue {
    spelling: Vec<u8>,
    tokens: Vec<u32>,
}

/// The markers around a thought. A call within one is only rehearsed.
#[derive(Clone, Copy)]
pub(super) struct ThoughtMarkers {
    pub(super) start: &'static str,
    pub(super) end: &'static str,
}

#[derive(Clone)]
pub(super) struct Trigger {
    cues: Arc<[Cue]>,
    /// The markers that are special tokens, and so have no text in the trie.
    spellings: Arc<HashMap<u32, &'static str>>,
    thought: ThoughtMarkers,
    is_in_thought: bool,
    /// The latest text, since the last marker that was found.
    text: Vec<u8>,
}

/// Where a needle ends.
fn end_of(needle: &[u8], text: &[u8]) -> Option<usize> {
    text.windows(needle.len()).position(|window| window == needle).map(|start| start + needle.len())
}

impl Trigger {
    pub(super) fn new(
        starts: &[CallStart],
        thought: ThoughtMarkers,
        is_in_thought: bool,
        vocabulary: &Vocabulary,
    ) -> Self {
        let trie = vocabulary.trie();
        let cue = |start: &CallStart| {
            let mut tokens = match vocabulary.marker(start.marker) {
                Some(id) => vec![id],
                None => trie.greedy_tokenize(start.marker.as_bytes()),
            };
            tokens.extend(trie.greedy_tokenize(start.text.as_bytes()));
            Cue { spelling: [start.marker, &start.text].concat().into_bytes(), tokens }
        };
        let markers = starts.iter().map(|start| start.marker).chain([thought.start, thought.end]);
        let spellings = markers.filter_map(|marker| Some((vocabulary.special(marker)?, marker))).collect();
        Self {
            cues: starts.iter().map(cue).collect(),
            spellings: Arc::new(spellings),
            thought,
            is_in_thought,
            text: Vec::new(),
        }
    }

    /// Takes the reply's next token. If a call has now begun, returns that much of it as tokens for the grammar.
    pub(super) fn push(&mut self, token: u32, trie: &TokTrie) -> Option<Vec<u32>> {
        self.text.drain(..self.text.len().saturating_sub(LOOK_BACK));
        match self.spellings.get(&token) {
            Some(marker) => self.text.extend(marker.as_bytes()),
            // The embedding may have more rows than the tokenizer has tokens.
            None if (token as usize) < trie.vocab_size() => self.text.extend(trie.token(token)),
            None => {}
        }
        loop {
            let marker = if self.is_in_thought { self.thought.end } else { self.thought.start };
            let Some(end) = end_of(marker.as_bytes(), &self.text) else { break };
            self.text.drain(..end);
            self.is_in_thought = !self.is_in_thought;
        }
        if self.is_in_thought {
            return None;
        }
        let (cue, end) = self.cues.iter().find_map(|cue| Some((cue, end_of(&cue.spelling, &self.text)?)))?;
        let beyond = self.text.split_off(end);
        self.text.clear();
        Some([cue.tokens.clone(), trie.greedy_tokenize(&beyond)].concat())
    }
}
