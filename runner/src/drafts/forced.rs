//! Accepting guesses by chance in place of the sampler, to time drafts with weights that are random or not computed.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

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

    /// The token that is to count as sampled, where a draft has this guess after so many others, or has none.
    ///
    /// Each token of the text has its own draw, so runs with drafts of different lengths are lucky in the same places.
    pub(super) fn next_token(&mut self, guessed: usize, guess: Option<u32>) -> Option<u32> {
        self.tokens += 1;
        let chance = self.chances[guessed.min(self.chances.len() - 1)];
        let is_right = ChaCha8Rng::seed_from_u64(self.tokens).random_bool(chance);
        guess.map(|guess| if is_right { guess } else { (guess + 1) % self.vocabulary })
    }
}
