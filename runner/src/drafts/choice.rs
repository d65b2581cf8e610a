//! Asking the sources for one step's guesses, and keeping the best draft that they make.

use super::length::{Outlook, Weigher};
use super::record::RecordedSource;
use super::{DraftRequest, Guess};
use crate::{Result, Runner, Sampling, Sequence};

/// What any draft of a step must keep to.
#[derive(Clone, Copy)]
pub(super) struct Rules<'a> {
    pub(super) longest: usize,
    pub(super) least_confidence: f32,
    pub(super) has_fixed_length: bool,
    /// Nothing follows these, so they need not go through the model.
    pub(super) end_tokens: &'a [u32],
    pub(super) sampling: Option<&'a Sampling>,
}

/// What the routing memo foresees of a step's tokens.
#[derive(Clone, Default)]
pub(super) struct Foresight {
    /// Marks the experts of all of them.
    chosen: Vec<bool>,
}

impl Foresight {
    /// Adds a token, and returns the uncached experts that it brings, if its id has occurred.
    pub(super) fn add(&mut self, token: u32, runner: &Runner) -> Option<u32> {
        let cache = &runner.executor.offload.vram;
        runner.routing_memo.as_ref().and_then(|memo| memo.foresee(token, cache, &mut self.chosen))
    }
}

/// The draft that a step is to verify for one sequence. It may be empty.
pub(super) struct Draft {
    pub(super) tokens: Vec<u32>,
    /// Both are of the whole step, with this draft.
    pub(super) foresight: Foresight,
    pub(super) outlook: Outlook,
}

pub(super) struct Choice<'a, 'step> {
    rules: Rules<'a>,
    weigher: &'a mut Weigher<'step>,
    without_draft: Foresight,
    pub(super) best: Draft,
}

impl<'a, 'step> Choice<'a, 'step> {
    pub(super) fn new(rules: Rules<'a>, weigher: &'a mut Weigher<'step>, without_draft: Foresight) -> Self {
        let best = Draft { tokens: Vec::new(), foresight: without_draft.clone(), outlook: weigher.plain };
        Self { rules, weigher, without_draft, best }
    }

    /// Asks a source for as long as that is expected to pay. Its guesses are appended to `text`, which ends with the sampled
    /// token.
    pub(super) fn consult(
        &mut self,
        source: &mut RecordedSource,
        text: &mut Vec<u32>,
        runner: &mut Runner,
        sequence: &mut Sequence,
    ) -> Result<()> {
        if self.rules.has_fixed_length && !self.best.tokens.is_empty() {
            return Ok(());
        }
        let settled = text.len();
        let mut outlook = self.weigher.plain;
        let mut foresight = self.without_draft.clone();
        while self.should_ask(source, outlook) {
            let guessed = outlook.length();
            let guess =
                source.ask(&mut DraftRequest { text, guessed, sampling: self.rules.sampling, runner, sequence })?;
            self.weigher.seconds_spent += source.guess_seconds();
            let Some(guess) = guess.filter(|guess| self.is_usable(guess)) else { break };
            source.asked.guesses.push(guess);
            text.push(guess.token);

            let chance = source.acceptance.of_guess(guess.confidence);
            outlook = self.weigher.with_guess(outlook, chance, foresight.add(guess.token, runner));
            if self.rules.has_fixed_length || self.weigher.is_better(outlook, self.best.outlook) {
                self.best = Draft { tokens: text[settled..].to_vec(), foresight: foresight.clone(), outlook };
            }
        }
        Ok(())
    }

    /// Whether to ask a source whose guesses so far have this outlook.
    fn should_ask(&self, source: &RecordedSource, outlook: Outlook) -> bool {
        let Rules { longest, has_fixed_length, .. } = self.rules;
        if outlook.length() == longest {
            return false;
        }
        let prospect = source.prospect(self.weigher.plain_seconds());
        has_fixed_length
            || source.is_probed()
            || self.weigher.is_worth_extending(outlook, prospect, longest, self.best.outlook)
    }

    fn is_usable(&self, guess: &Guess) -> bool {
        guess.confidence >= self.rules.least_confidence && !self.rules.end_tokens.contains(&guess.token)
    }
}
