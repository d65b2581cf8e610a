//! Choosing a draft's length: the one with the most expected tokens for its expected time, which may be none.
//!
//! ```text
//! tokens = 1 + p1 + p1 p2 + ...        p: the chance that a guess is right if those before it are
//! time   = the guesses + the step, with all the uncached experts of its tokens
//! ```

use super::clock::{Clock, Work};
use super::experts::UncachedExperts;

/// What a step with some draft is expected to bring, and to take. That includes the step's other sequences.
#[derive(Clone, Copy, Debug)]
pub(super) struct Outlook {
    tokens: f64,
    /// The chance that the whole draft is right.
    survival: f64,
    /// The tokens in the draft.
    length: usize,
    work: Work,
}

impl Outlook {
    pub(super) fn length(&self) -> usize {
        self.length
    }
}

/// A guess that has not been made yet.
#[derive(Clone, Copy)]
pub(super) struct Prospect {
    /// The chance that the next is right, and that each one after it is.
    pub(super) next_chance: f64,
    pub(super) later_chance: f64,
    pub(super) seconds: f64,
}

/// Weighs the drafts of one step against each other, for one of its sequences after another.
pub(super) struct Weigher<'a> {
    clock: &'a Clock,
    uncached: &'a UncachedExperts,
    /// Whether a draft leaves the next step tokens to fold.
    folds: bool,
    /// The step without a draft for the present sequence.
    pub(super) plain: Outlook,
    /// What the guesses so far have taken, whichever draft is chosen.
    pub(super) seconds_spent: f64,
}

impl<'a> Weigher<'a> {
    /// `foreseen` is of the sampled token, as in [`with_guess`](Self::with_guess).
    pub(super) fn new(clock: &'a Clock, uncached: &'a UncachedExperts, folds: bool, foreseen: Option<u32>) -> Self {
        let work = Work { drafts: 0, uncached: uncached.expected(0, foreseen), folds: false };
        let plain = Outlook { tokens: 1.0, survival: 1.0, length: 0, work };
        Self { clock, uncached, folds, plain, seconds_spent: 0.0 }
    }

    /// Adds another sequence's sampled token to the step. It costs what a guess does, and is sure to count.
    pub(super) fn add_sequence(&mut self, foreseen: Option<u32>) {
        let mut outlook = self.with_guess(self.plain, 1.0, foreseen);
        outlook.work.folds = self.plain.work.folds;
        self.settle(outlook);
    }

    /// Makes a draft part of the step, so that the next sequence's drafts are weighed on top of it.
    pub(super) fn settle(&mut self, draft: Outlook) {
        self.plain = Outlook { survival: 1.0, length: 0, ..draft };
    }

    /// A draft with one more token, which is right by this chance and is foreseen to add so many uncached experts.
    pub(super) fn with_guess(&self, draft: Outlook, chance: f64, foreseen: Option<u32>) -> Outlook {
        let survival = draft.survival * chance;
        let drafts = draft.work.drafts + 1;
        let uncached = draft.work.uncached + self.uncached.expected(drafts, foreseen);
        let work = Work { drafts, uncached, folds: self.folds };
        Outlook { tokens: draft.tokens + survival, survival, length: draft.length + 1, work }
    }

    /// In tokens a second, if it takes some more time to guess.
    fn speed(&self, draft: Outlook, more_seconds: f64) -> f64 {
        draft.tokens / (self.seconds_spent + more_seconds + self.clock.hopeful_seconds(draft.work, self.plain.work))
    }

    pub(super) fn is_better(&self, draft: Outlook, than: Outlook) -> bool {
        self.speed(draft, 0.0) > self.speed(than, 0.0)
    }

    /// Whether any number of further guesses, up to a draft of `longest`, is expected to make it better than `best`.
    pub(super) fn is_worth_extending(
        &self,
        mut draft: Outlook,
        prospect: Prospect,
        longest: usize,
        best: Outlook,
    ) -> bool {
        let to_beat = self.speed(best, 0.0);
        for more in 1..=longest.saturating_sub(draft.length()) {
            let chance = if more == 1 { prospect.next_chance } else { prospect.later_chance };
            draft = self.with_guess(draft, chance, None);
            if self.speed(draft, more as f64 * prospect.seconds) > to_beat {
                return true;
            }
        }
        false
    }

    pub(super) fn plain_seconds(&self) -> f64 {
        self.clock.seconds(self.plain.work)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Prices;

    /// A plain step takes 2: half for itself, and half for its 100 uncached experts. A token that has not occurred is
    /// expected to add 60 of those.
    const PRICES: Prices = Prices {
        step: 1.0,
        token: 0.1,
        further_group: 0.0,
        expert: 0.01,
        uncached: 100.0,
        head_guess: 0.0,
        model_guess: 0.0,
    };

    fn with_weigher<T>(work: impl FnOnce(&Weigher) -> T) -> T {
        work(&Weigher::new(&Clock::stopped(&PRICES), &UncachedExperts::new(PRICES.uncached), false, None))
    }

    fn best_length(chance: f64, foreseen: Option<u32>) -> usize {
        with_weigher(|weigher| {
            let mut draft = weigher.plain;
            let mut best = draft;
            for _ in 0..15 {
                draft = weigher.with_guess(draft, chance, foreseen);
                if weigher.is_better(draft, best) {
                    best = draft;
                }
            }
            best.length()
        })
    }

    #[test]
    fn the_length_follows_the_chance() {
        // n drafts take 2.08 + 0.7 n. At 0.7 they yield 1.7, 2.19, 2.53 and 2.77 tokens: 0.61, 0.63, 0.61 and 0.57 a second.
        assert_eq!([0.2, 0.5, 0.7, 1.0].map(|chance| best_length(chance, None)), [0, 1, 2, 15]);
    }

    #[test]
    fn tokens_whose_experts_are_cached_make_longer_drafts() {
        // With none foreseen to be missing a token takes 0.28, and with 100 it takes 0.98.
        assert_eq!(best_length(0.3, Some(0)), 1);
        assert_eq!(best_length(0.3, Some(100)), 0);
        assert_eq!(best_length(0.8, Some(0)), 5);
    }

    #[test]
    fn a_draft_beside_other_sequences_must_do_better_to_pay() {
        // Four sequences take 2.08 + 3 × 0.7, and so yield 0.96 tokens a second. A guess adds 0.7, and must bring 0.67.
        let pays = |chance| {
            let clock = Clock::stopped(&PRICES);
            let uncached = UncachedExperts::new(PRICES.uncached);
            let mut weigher = Weigher::new(&clock, &uncached, false, None);
            for _ in 0..3 {
                weigher.add_sequence(None);
            }
            weigher.is_better(weigher.with_guess(weigher.plain, chance, None), weigher.plain)
        };
        assert!(pays(0.75) && !pays(0.6));
    }

    #[test]
    fn a_source_is_asked_only_if_its_guess_is_expected_to_repay_its_time() {
        let is_asked = |seconds| {
            let prospect = Prospect { next_chance: 0.7, later_chance: 0.7, seconds };
            with_weigher(|weigher| weigher.is_worth_extending(weigher.plain, prospect, 7, weigher.plain))
        };
        // 1.7 tokens may take 3.4, of which the step has 2.78.
        assert!(is_asked(0.5) && !is_asked(0.8));
    }
}
