//! A source with its record: how often it is right, what a guess takes, and so whether to ask it.

use std::collections::VecDeque;
use std::time::Instant;

use super::acceptance::Acceptance;
use super::length::Prospect;
use super::{DraftRequest, DraftSource, Guess};
use crate::poison::contain;
use crate::{Error, Result};

/// A guess's time is the median of so many.
const TIMED_GUESSES: usize = 7;
/// The share of the time that may go into *probes*: asking a source that does not pay, in case it has begun to.
const PROBING_SHARE: f64 = 0.005;
/// A probe asks in this many steps in a row. In the first the source has to catch up, so only the second tells its time.
const PROBE_STEPS: u32 = 2;

/// What a source is to its engine.
#[derive(Clone, Copy)]
pub(super) struct Standing {
    /// What the plan predicts that a guess takes.
    pub(super) planned_seconds: f64,
    /// If not, the plan's figure stands, so that a run repeats.
    pub(super) is_timed: bool,
    /// Whether nobody has asked for it by name, so that its failure must not end a reply.
    pub(super) is_optional: bool,
}

pub(super) struct RecordedSource {
    source: Box<dyn DraftSource>,
    standing: Standing,
    has_failed: bool,
    pub(super) acceptance: Acceptance,
    /// What it has guessed in the current step, and how often it has been asked. That is once more if it ended the draft.
    pub(super) guesses: Vec<Guess>,
    times_asked: usize,
    /// The latest last.
    timed_seconds: VecDeque<f64>,
    /// What the steps have taken since the last one in which it was asked.
    idle_seconds: f64,
    /// The steps that are left of the current probe.
    probe_steps: u32,
}

impl RecordedSource {
    pub(super) fn new(source: impl DraftSource + 'static, standing: Standing) -> Self {
        Self {
            source: Box::new(source),
            standing,
            has_failed: false,
            acceptance: Acceptance::default(),
            guesses: Vec::new(),
            times_asked: 0,
            timed_seconds: VecDeque::new(),
            idle_seconds: 0.0,
            probe_steps: PROBE_STEPS,
        }
    }

    pub(super) fn read_prompt(&mut self, request: &mut DraftRequest) -> Result<()> {
        self.call(|source| source.read_prompt(request)).map(drop)
    }

    pub(super) fn begin_step(&mut self) {
        self.guesses.clear();
        self.times_asked = 0;
    }

    /// A source may be a program's own, so a wild guess goes no further.
    pub(super) fn ask(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>> {
        let is_catching_up = self.times_asked == 0 && self.idle_seconds > 0.0;
        let start = Instant::now();
        let guess = self.call(|source| source.guess(request))?.flatten();
        self.times_asked += 1;
        if self.standing.is_timed && !is_catching_up {
            self.timed_seconds.push_back(start.elapsed().as_secs_f64());
            if self.timed_seconds.len() > TIMED_GUESSES {
                self.timed_seconds.pop_front();
            }
        }
        let Some(Guess { token, confidence }) = guess else { return Ok(None) };
        request.runner.check_tokens(&[token])?;
        let confidence = if confidence.is_nan() { 0.0 } else { confidence.clamp(0.0, 1.0) };
        Ok(Some(Guess { token, confidence }))
    }

    /// Returns nothing once an optional source has failed. If the fault is the device's, the model's own step will say so.
    fn call<T>(&mut self, work: impl FnOnce(&mut dyn DraftSource) -> Result<T>) -> Result<Option<T>> {
        if self.has_failed {
            return Ok(None);
        }
        match contain(|| work(&mut *self.source)) {
            Err(cause) if self.standing.is_optional && !matches!(cause, Error::Interrupted) => {
                tracing::warn!("the prediction head has failed, and makes no more drafts: {cause}");
                self.has_failed = true;
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    pub(super) fn guess_seconds(&self) -> f64 {
        let mut sorted = Vec::from(self.timed_seconds.clone());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(self.standing.planned_seconds)
    }

    /// Whether it should be asked even if that is not expected to pay.
    pub(super) fn is_probed(&self) -> bool {
        self.probe_steps > 0 && self.times_asked == 0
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
        for (guessed, &token) in tokens.iter().take(self.times_asked).enumerate() {
            let guess = self.guesses.get(guessed);
            let is_right = guess.is_some_and(|guess| guess.token == token);
            self.acceptance.learn(guessed, guess.map(|guess| guess.confidence), is_right);
            if !is_right {
                break;
            }
        }

        if self.times_asked > 0 {
            self.idle_seconds = 0.0;
            self.probe_steps = self.probe_steps.saturating_sub(1);
            return;
        }
        self.idle_seconds += step_seconds;
        if f64::from(PROBE_STEPS) * self.guess_seconds() <= PROBING_SHARE * self.idle_seconds {
            self.probe_steps = PROBE_STEPS;
        }
    }
}
