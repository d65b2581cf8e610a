//! Accepting guesses by chance in place of the sampler, to time drafts with weights that are random or not computed.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::record::Asked;

pub(super) struct ForcedAcceptance {
    /// See [`Drafts::forced_acceptance`](crate::Drafts::forced_acceptance). There is at least one.
    chances: Vec<f64>,
    vocabulary: u32,
    /// The tokens that have been forced so far.
    tokens: u64,
}

impl ForcedAcceptance {
    pub(super) fn new(chances: &[f64], vocabulary: usize) -> Option<Self> {
        (!chances.is_empty()).then(|| Self { chances: chances.to_vec(), vocabulary: vocabulary as u32, tokens: 0 })
    }

    /// The token that is to count as sampled after those that a step has `yielded`, if there is a guess at it. Beyond the
    /// draft that is a source's own, so that a source is right as often when it is not trusted.
    ///
    /// Each token of the text has its own draw, so runs with drafts of different lengths are lucky in the same places.
    pub(super) fn next_token(&mut self, yielded: &[u32], sources: &[Asked], draft: &[u32]) -> Option<u32> {
        let guessed = yielded.len();
        let undrafted = || sources.iter().rev().find_map(|source| source.guesses.get(guessed)).map(|guess| guess.token);
        let guess = draft.get(guessed).copied().or_else(undrafted);
        self.tokens += 1;
        let chance = self.chances[guessed.min(self.chances.len() - 1)];
        let is_right = ChaCha8Rng::seed_from_u64(self.tokens).random_bool(chance);
        guess.map(|guess| if is_right { guess } else { (guess + 1) % self.vocabulary })
    }
}
