//! A source with its record: how often it is right, what a guess takes, and so whether to ask it.

use std::collections::VecDeque;

use super::acceptance::Acceptance;
use super::length::Prospect;
use super::{DraftSource, Guess};

/// A guess's time is the median of so many, since a first guess may have much to catch up with.
const TIMED_GUESSES: usize = 7;
/// The share of the time that may go into asking a source that does not pay, in case it has begun to.
const PROBING_SHARE: f64 = 0.005;

pub(super) struct RecordedSource {
    pub(super) source: Box<dyn DraftSource>,
    pub(super) acceptance: Acceptance,
    /// What it has guessed in the current step.
    pub(super) guesses: Vec<Guess>,
    /// The plan's figure, for as long as no guess has been timed.
    planned_seconds: f64,
    /// The latest last.
    timed_seconds: VecDeque<f64>,
    /// What the steps have taken since it was last asked.
    idle_seconds: f64,
}

impl RecordedSource {
    pub(super) fn new(source: impl DraftSource + 'static, planned_seconds: f64) -> Self {
        Self {
            source: Box::new(source),
            acceptance: Acceptance::default(),
            guesses: Vec::new(),
            planned_seconds,
            timed_seconds: VecDeque::new(),
            idle_seconds: f64::INFINITY,
        }
    }

    pub(super) fn guess_seconds(&self) -> f64 {
        let mut sorted = Vec::from(self.timed_seconds.clone());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(self.planned_seconds)
    }

    /// Notes that it has been asked, and what that took if it was timed.
    pub(super) fn note_guess(&mut self, seconds: Option<f64>) {
        self.idle_seconds = 0.0;
        self.timed_seconds.extend(seconds);
        if self.timed_seconds.len() > TIMED_GUESSES {
            self.timed_seconds.pop_front();
        }
    }

    /// Whether it should be asked even if that is not expected to pay.
    pub(super) fn is_due(&self) -> bool {
        self.guesses.is_empty() && self.guess_seconds() <= PROBING_SHARE * self.idle_seconds
    }

    /// What to expect of its further guesses, where a plain step takes so long.
    pub(super) fn prospect(&self, step_seconds: f64) -> Prospect {
        let seconds = self.guess_seconds();
        if seconds <= PROBING_SHARE * step_seconds {
            // Asking costs nothing, so the guess's own confidence may as well decide.
            return Prospect { next_chance: 1.0, later_chance: 1.0, seconds };
        }
        let next_chance = self.acceptance.of_next_guess(self.guesses.len());
        Prospect { next_chance, later_chance: self.acceptance.of_next_guess(1), seconds }
    }

    /// Judges its guesses by the tokens that a step of so many seconds has yielded.
    pub(super) fn end_step(&mut self, tokens: &[u32], step_seconds: f64) {
        self.acceptance.end_step();
        for (guessed, (guess, &token)) in self.guesses.iter().zip(tokens).enumerate() {
            self.acceptance.learn(guessed, guess.confidence, guess.token == token);
            if guess.token != token {
                break;
            }
        }
        self.idle_seconds += step_seconds;
    }
}
