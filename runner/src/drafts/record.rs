//! A source with its record: how often it is right, what a guess takes, and so whether to ask it.

use std::collections::VecDeque;
use std::time::Instant;

use super::acceptance::Acceptance;
use super::length::Prospect;
use super::{DraftRequest, DraftSource, Guess};
use crate::Result;
use crate::poison::contain;

/// A guess's time is the median of so many.
const TIMED_GUESSES: usize = 7;
/// The share of the time that may go into *probes*: asking a source that does not pay, in case it has begun to.
const PROBING_SHARE: f64 = 0.005;
/// A probe asks in this many steps in a row. In the first the source has to catch up, so only the second tells its time.
const PROBE_STEPS: u32 = 2;

/// Where the time of a source's guesses is known from.
#[derive(Clone, Copy)]
pub(super) struct Timing {
    /// What the plan predicts that a guess takes.
    pub(super) planned_seconds: f64,
    /// If not, the plan's figure stands, so that a run repeats.
    pub(super) is_timed: bool,
}

/// What a source has been asked for one sequence in one step.
#[derive(Default)]
pub(super) struct Asked {
    pub(super) guesses: Vec<Guess>,
    /// That is one more than the guesses if it ended the draft.
    times: usize,
}

pub(super) struct RecordedSource {
    source: Box<dyn DraftSource>,
    /// Whether it can go from one text to another at no cost. If not, it is asked only while there is one.
    pub(super) serves_several: bool,
    timing: Timing,
    pub(super) acceptance: Acceptance,
    /// For the sequence whose draft is being chosen.
    pub(super) asked: Asked,
    /// The latest last.
    timed_seconds: VecDeque<f64>,
    /// What the steps have taken since the last one in which it was asked.
    idle_seconds: f64,
    /// What its last guess after a pause took in this reply. Where that grows with the pause, so do the pauses.
    catch_up_seconds: f64,
    /// The steps that are left of the current probe.
    probe_steps: u32,
}

impl RecordedSource {
    pub(super) fn new(source: impl DraftSource + 'static, timing: Timing) -> Self {
        Self {
            source: Box::new(source),
            serves_several: false,
            timing,
            acceptance: Acceptance::default(),
            asked: Asked::default(),
            timed_seconds: VecDeque::new(),
            idle_seconds: 0.0,
            catch_up_seconds: 0.0,
            probe_steps: PROBE_STEPS,
        }
    }

    pub(super) fn read_prompt(&mut self, request: &mut DraftRequest) -> Result<()> {
        self.catch_up_seconds = 0.0;
        contain(|| self.source.read_prompt(request))
    }

    pub(super) fn serving_several(self) -> Self {
        Self { serves_several: true, ..self }
    }

    /// A source may be a program's own, so a wild guess goes no further.
    pub(super) fn ask(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>> {
        let is_catching_up = self.asked.times == 0 && self.idle_seconds > 0.0;
        let start = Instant::now();
        let guess = contain(|| self.source.guess(request))?;
        self.asked.times += 1;
        if self.timing.is_timed {
            self.note_time(start.elapsed().as_secs_f64(), is_catching_up);
        }
        let Some(Guess { token, confidence }) = guess else { return Ok(None) };
        request.runner.check_tokens(&[token])?;
        let confidence = if confidence.is_nan() { 0.0 } else { confidence.clamp(0.0, 1.0) };
        Ok(Some(Guess { token, confidence }))
    }

    fn note_time(&mut self, seconds: f64, is_catching_up: bool) {
        if is_catching_up {
            self.catch_up_seconds = seconds;
            return;
        }
        self.timed_seconds.push_back(seconds);
        if self.timed_seconds.len() > TIMED_GUESSES {
            self.timed_seconds.pop_front();
        }
    }

    pub(super) fn guess_seconds(&self) -> f64 {
        let mut sorted = Vec::from(self.timed_seconds.clone());
        sorted.sort_by(f64::total_cmp);
        sorted.get(sorted.len().saturating_sub(1) / 2).copied().unwrap_or(self.timing.planned_seconds)
    }

    /// Whether it should be asked even if that is not expected to pay.
    pub(super) fn is_probed(&self) -> bool {
        self.probe_steps > 0 && self.asked.times == 0
    }

    /// What to expect of its further guesses, where a plain step takes so long.
    pub(super) fn prospect(&self, step_seconds: f64) -> Prospect {
        let seconds = self.guess_seconds();
        if seconds <= PROBING_SHARE * step_seconds {
            // Asking costs nothing, so the guess's own confidence may as well decide.
            return Prospect { next_chance: 1.0, later_chance: 1.0, seconds };
        }
        let next_chance = self.acceptance.of_next_guess(self.asked.guesses.len());
        Prospect { next_chance, later_chance: self.acceptance.of_next_guess(1), seconds }
    }

    /// Judges its guesses for a sequence by the tokens that a step has yielded, whose share of the time this is.
    pub(super) fn end_step(&mut self, asked: &Asked, tokens: &[u32], step_seconds: f64) {
        self.acceptance.end_step();
        for (guessed, &token) in tokens.iter().take(asked.times).enumerate() {
            let guess = asked.guesses.get(guessed);
            let is_right = guess.is_some_and(|guess| guess.token == token);
            self.acceptance.learn(guessed, guess.map(|guess| guess.confidence), is_right);
            if !is_right {
                break;
            }
        }

        if asked.times > 0 {
            self.idle_seconds = 0.0;
            self.probe_steps = self.probe_steps.saturating_sub(1);
            return;
        }
        self.idle_seconds += step_seconds;
        let probe_seconds = self.catch_up_seconds.max(self.guess_seconds()) + self.guess_seconds();
        if probe_seconds <= PROBING_SHARE * self.idle_seconds {
            self.probe_steps = PROBE_STEPS;
        }
    }
}
