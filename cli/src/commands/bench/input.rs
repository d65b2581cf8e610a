//! What a test is fed. A cache policy, or a look-up for drafts, that had already met the timed tokens would be flattered.
//! So those are set aside first, and everything else comes from the rest:
//!
//! ```text
//! | repetition 1 | repetition 2 | ... | the rest: first the depth, then the warm-up, and round again if need be |
//! ```
//!
//! Every depth and every point of a sweep is then timed on the same tokens.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use hotseat_cache_policies::trace::{Phase, Trace};
use hotseat_checkpoint::{Checkpoint, Config};
use sha2::{Digest, Sha256};

use super::measure::Test;
use super::{Args, warm_up};
use crate::files;
use crate::traces::TraceFile;

const BUILT_IN_TEXT: &str = include_str!("text.txt");

/// The built-in text, or that of `-f`.
pub(super) struct Text {
    text: String,
    /// What tells a user's text from another, wherever its file is.
    pub(super) digest: Option<String>,
}

impl Text {
    pub(super) fn read(file: Option<&Path>) -> Result<Self> {
        let Some(file) = file else { return Ok(Self { text: BUILT_IN_TEXT.into(), digest: None }) };
        let text = files::read_text(file)?;
        ensure!(!text.is_empty(), "the text is empty; give -f another, or leave it out for the built-in one");
        let digest = Sha256::digest(&text)[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self { text, digest: Some(digest) })
    }

    /// For a model without a tokenizer: an id for each distinct word, so that ids recur as words do.
    fn ids_of_words(&self) -> Vec<u32> {
        let mut ids = HashMap::new();
        let id_of = |word| {
            let next = ids.len() as u32;
            *ids.entry(word).or_insert(next)
        };
        self.text.split_whitespace().map(id_of).collect()
    }
}

/// A routing that overrules the routers. The runner uses its rows in turn, each phase's apart, and so the timed ones
/// come last. They are kept unseen by a shorter warm-up.
struct Routing {
    trace: Arc<Trace>,
    caveat: &'static str,
    prefill_rows: usize,
    decode_rows: usize,
}

impl Routing {
    fn new(trace: Trace, caveat: &'static str) -> Self {
        let rows_of = |phase| trace.rows().filter(|row| row.phase == phase && row.verdict.is_kept()).count();
        let prefill_rows = rows_of(Phase::Prefill);
        let decode_rows = rows_of(Phase::Decode);
        Self { trace: Arc::new(trace), caveat, prefill_rows, decode_rows }
    }

    /// The decode rows that so many runs of a test leave unused, or `None` if a timed row is used twice.
    fn spare_steps(&self, test: Test, runs: usize) -> Option<usize> {
        let prefilled = test.depth + runs * test.prompt;
        let decoded = runs * test.steps;
        if self.prefill_rows == 0 {
            // Prompts then take the decode rows, from the far end.
            return self.decode_rows.checked_sub(prefilled + decoded);
        }
        if test.prompt > 0 && prefilled > self.prefill_rows {
            return None;
        }
        self.decode_rows.checked_sub(decoded)
    }
}

/// One point's token ids, and any routing.
pub(super) struct Input {
    ids: Vec<u32>,
    routing: Option<Routing>,
}

impl Input {
    pub(super) fn new(args: &Args, text: &Text, checkpoint: &Checkpoint) -> Result<Self> {
        let is_synthetic = args.synthetic.is_some();
        let ids = if is_synthetic { text.ids_of_words() } else { checkpoint.tokenizer()?.encode(&text.text)? };
        ensure!(!ids.is_empty(), "the text has no tokens; give -f another, or leave it out for the built-in one");
        let routing = match &args.routing {
            Some(path) => Some(Routing::new(TraceFile::open(path)?.trace, "recorded routing")),
            None if is_synthetic => {
                let Config { layers, experts, top_k, .. } = checkpoint.config()?;
                let tokens_of = |test: &Test| test.depth + (args.repetitions + 1) * test.tokens();
                let longest = args.tests().iter().map(tokens_of).max().unwrap_or(0);
                // Twice over, since rejected drafts use rows up too.
                let steps = 2 * longest + warm_up::MOST_STEPS;
                Some(Routing::new(Trace::synthetic(layers, experts, top_k, steps, 0)?, "synthetic routing"))
            }
            None => None,
        };
        Ok(Self { ids, routing })
    }

    pub(super) fn routing(&self) -> Option<Arc<Trace>> {
        self.routing.as_ref().map(|routing| Arc::clone(&routing.trace))
    }

    /// What a row says of where its routing comes from.
    pub(super) fn routing_caveat(&self) -> Option<&'static str> {
        self.routing.as_ref().map(|routing| routing.caveat)
    }

    /// The most decode steps that a warm-up may take beside so many runs of a test, with the timed routing left unseen.
    pub(super) fn spare_steps(&self, test: Test, runs: usize) -> usize {
        // Where that cannot be helped, the row says so, and the cache may as well be warm.
        self.routing.as_ref().and_then(|routing| routing.spare_steps(test, runs)).unwrap_or(usize::MAX)
    }

    /// Whether so many runs of a test need more of a routing than there is. `None` if the routers choose.
    pub(super) fn does_routing_repeat(&self, test: Test, runs: usize) -> Option<bool> {
        self.routing.as_ref().map(|routing| routing.spare_steps(test, runs).is_none())
    }

    /// Sets so many tokens aside to be timed.
    pub(super) fn feed(&self, timed_tokens: usize, vocabulary: usize) -> Feed<'_> {
        let ids = &self.ids[..];
        let rest = if timed_tokens < ids.len() {
            Cycle { ids: &ids[timed_tokens..], start: 0, taken: 0 }
        } else {
            // There is no rest. From the middle, at least the first timed tokens are not the latest that were seen.
            Cycle { ids, start: ids.len() / 2, taken: 0 }
        };
        Feed { timed: Cycle { ids, start: 0, taken: 0 }, rest, timed_tokens, vocabulary }
    }
}

/// Token ids that start again when they run out.
struct Cycle<'a> {
    ids: &'a [u32],
    start: usize,
    taken: usize,
}

impl Cycle<'_> {
    fn take(&mut self, len: usize, vocabulary: usize) -> Vec<u32> {
        let places = self.start + self.taken..self.start + self.taken + len;
        self.taken += len;
        places.map(|place| self.ids[place % self.ids.len()] % vocabulary as u32).collect()
    }
}

/// The text, divided for one test.
pub(super) struct Feed<'a> {
    timed: Cycle<'a>,
    rest: Cycle<'a>,
    timed_tokens: usize,
    vocabulary: usize,
}

impl Feed<'_> {
    /// The next stretch of those that were set aside.
    pub(super) fn timed(&mut self, len: usize) -> Vec<u32> {
        self.timed.take(len, self.vocabulary)
    }

    /// The next tokens for the depth or the warm-up.
    pub(super) fn untimed(&mut self, len: usize) -> Vec<u32> {
        self.rest.take(len, self.vocabulary)
    }

    /// Whether the text was too short to keep the timed tokens from being fed twice.
    pub(super) fn has_repeated(&self) -> bool {
        let text_len = self.timed.ids.len();
        self.timed_tokens > text_len || (self.timed_tokens == text_len && self.rest.taken > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counting_to(len: u32) -> Input {
        Input { ids: (0..len).collect(), routing: None }
    }

    #[test]
    fn the_rest_goes_round_without_the_timed_tokens() {
        let input = counting_to(7);
        let mut feed = input.feed(4, 100);
        assert_eq!(feed.untimed(5), [4, 5, 6, 4, 5]);
        assert_eq!(feed.untimed(2), [6, 4]);
        assert_eq!([feed.timed(2), feed.timed(2)], [[0, 1], [2, 3]]);
        assert!(!feed.has_repeated());
    }

    #[test]
    fn a_text_that_is_all_timed_repeats_once_anything_else_is_fed() {
        let input = counting_to(4);
        let mut feed = input.feed(4, 100);
        assert!(!feed.has_repeated());
        feed.untimed(1);
        assert!(feed.has_repeated() && input.feed(5, 100).has_repeated());
    }

    #[test]
    fn prompts_use_up_a_routing_that_has_only_decode_rows() {
        let routing = Routing::new(Trace::synthetic(1, 4, 2, 100, 0).unwrap(), "");
        assert_eq!(routing.spare_steps(Test { prompt: 5, steps: 10, depth: 30 }, 3), Some(25));
        assert_eq!(routing.spare_steps(Test { prompt: 0, steps: 10, depth: 71 }, 3), None);
    }
}
