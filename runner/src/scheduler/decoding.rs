//! A decode step: the last token of each reply, and any draft after it.

use std::cmp::Reverse;
use std::collections::VecDeque;

use candle_core::Tensor;
use hotseat_cache_policies::trace::Phase;

use super::request::Sampled;
use super::{Progress, Scheduler};
use crate::drafts::{Chooser, DraftLimits, Lane};
use crate::reply::Stop;
use crate::{Error, Logits, Result, Sampler, Sampling, Segment};

/// Samples one reply's tokens in a step.
struct StepSampler<'a> {
    sampler: &'a mut Sampler,
    sampled: &'a mut VecDeque<Sampled>,
}

impl Chooser for StepSampler<'_> {
    fn sampling(&self) -> Option<&Sampling> {
        Some(self.sampler.settings())
    }

    fn choose(&mut self, logits: Tensor, history: &[u32], forced: Option<u32>) -> Result<u32> {
        let token = self.sampler.sample_or_force(&logits, history, forced)?;
        self.sampled.push_back(Sampled { token, logits });
        Ok(token)
    }
}

/// What a step has been for one reply, beside the tokens that its sampler has chosen.
struct Outcome {
    drafted: usize,
    /// Why its sampler could not go on.
    error: Option<Error>,
}

impl Scheduler {
    pub(super) fn decode(&mut self, mut indices: Vec<usize>) {
        self.pass_marks(&mut indices);
        // If a step has too few rows for all, they take turns.
        indices.sort_by_key(|&index| Reverse(self.requests[index].steps_missed));
        for left_out in indices.split_off(indices.len().min(self.engine.plan().micro_batch())) {
            self.requests[left_out].steps_missed += 1;
        }
        indices.sort_unstable();
        if indices.is_empty() {
            return;
        }

        let lens: Vec<usize> = indices.iter().map(|&index| self.requests[index].text.len()).collect();
        let before = self.engine.stats();
        let outcomes = match self.run_decode_step(&indices) {
            Ok(outcomes) => outcomes,
            Err(error) => return self.fail_step(&indices, &lens, error),
        };
        let mut work = self.engine.stats().since(&before);
        for (index, outcome) in indices.into_iter().zip(outcomes) {
            let request = &mut self.requests[index];
            request.steps_missed = 0;
            work.decode.tokens = 1;
            work.drafted = outcome.drafted as u64;
            work.accepted = request.sampled.len().saturating_sub(1) as u64;
            work.verifying_steps = u64::from(outcome.drafted > 0);
            request.stats.add(&work);
            match (outcome.error, request.sampled.pop_front()) {
                (None, Some(first)) => self.hand_out(index, first),
                (Some(error), _) => self.fail(index, error),
                (None, None) => unreachable!("a step samples at least one token"),
            }
        }
    }

    /// `indices` are in ascending order.
    fn run_decode_step(&mut self, indices: &[usize]) -> Result<Vec<Outcome>> {
        let mut samplers = Vec::new();
        let mut replies = Vec::new();
        for (_, request) in self.requests.iter_mut().enumerate().filter(|(index, _)| indices.contains(index)) {
            let limits = DraftLimits { longest: request.room - 1, end_tokens: &request.end_tokens };
            replies.push((request.home.sequence_mut(), &request.text, limits));
            samplers.push(StepSampler { sampler: &mut request.sampler, sampled: &mut request.sampled });
        }
        let runner = &mut self.engine.runner;

        if let Some(drafter) = &mut self.engine.drafter {
            let mut lanes = Vec::new();
            for ((sequence, text, limits), chooser) in replies.into_iter().zip(&mut samplers) {
                lanes.push(Lane { sequence, token: text[text.len() - 1], limits, chooser });
            }
            let laps = drafter.step(runner, &mut lanes)?;
            return Ok(laps.into_iter().map(|lap| Outcome { drafted: lap.drafted, error: lap.error }).collect());
        }

        let segments = replies
            .iter_mut()
            .map(|(sequence, text, _)| Segment::new(sequence, &text[text.len() - 1..], Phase::Decode, Logits::Last));
        let all_logits = runner.step(segments)?;
        let mut outcomes = Vec::new();
        for ((rows, (_, text, _)), sampler) in all_logits.iter().zip(&replies).zip(&mut samplers) {
            let error = sampler.choose(rows.squeeze(0)?, text, None).err();
            outcomes.push(Outcome { drafted: 0, error });
        }
        Ok(outcomes)
    }

    /// Hands out the next token that a draft has foretold, if there is one. They go one at a time, so that the caller can
    /// finish the request at any, and its sequence and its totals are then as they would be without drafts.
    pub(super) fn hand_out_drafted_token(&mut self) -> bool {
        for (index, request) in self.requests.iter_mut().enumerate().filter(|(_, request)| !request.is_over) {
            let Some(next) = request.sampled.pop_front() else { continue };
            // If the step failed after it had chosen these, the sequence lacks them, and reads them later as a prompt.
            let appended = u64::from(request.home.sequence_mut().append_accepted());
            request.stats.decode.tokens += appended;
            self.engine.runner.stats_mut().decode.tokens += appended;
            self.hand_out(index, next);
            return true;
        }
        false
    }

    pub(super) fn hand_out(&mut self, index: usize, Sampled { token, logits }: Sampled) {
        let request = &mut self.requests[index];
        request.text.push(token);
        request.room -= 1;
        request.stats.sampled += 1;
        self.engine.runner.stats_mut().sampled += 1;
        self.progress.push((request.id, Progress::Token { token, logits }));
        self.stop_if_at_end(index);
    }

    pub(super) fn stop_if_at_end(&mut self, index: usize) {
        let request = &mut self.requests[index];
        let stop = if request.room == 0 {
            Stop::Limit
        } else if request.text.len() > self.engine.plan().context() {
            Stop::ContextFull
        } else {
            return;
        };
        request.is_over = true;
        self.progress.push((request.id, Progress::Stopped(stop)));
    }
}
