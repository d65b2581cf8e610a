//! A decode step: the last token of each reply, and any draft after it.

use std::cmp::Reverse;

use candle_core::Tensor;
use hotseat_cache_policies::trace::Phase;

use super::scores::score;
use super::{Progress, Scheduler};
use crate::drafts::{Chooser, DraftLimits, Lane, StepSampler};
use crate::reply::Stop;
use crate::{Logits, Result, Segment};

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
        let draft_lens = match self.run_decode_step(&indices) {
            Ok(draft_lens) => draft_lens,
            Err(error) => return self.fail_step(&indices, &lens, error),
        };
        let mut work = self.engine.stats().since(&before);
        for (index, drafted) in indices.into_iter().zip(draft_lens) {
            let request = &mut self.requests[index];
            request.steps_missed = 0;
            work.decode.tokens = 1;
            work.drafted = drafted as u64;
            work.accepted = request.sampled.len().saturating_sub(1) as u64;
            work.verifying_steps = u64::from(drafted > 0);
            request.stats.add(&work);
            let first = request.sampled.pop_front().expect("a step samples at least one token");
            self.hand_out(index, first.token, first.logits);
        }
    }

    /// Returns the length of each request's draft. `indices` are in ascending order.
    fn run_decode_step(&mut self, indices: &[usize]) -> Result<Vec<usize>> {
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
            return Ok(laps.iter().map(|lap| lap.drafted).collect());
        }

        let segments = replies
            .iter_mut()
            .map(|(sequence, text, _)| Segment::new(sequence, &text[text.len() - 1..], Phase::Decode, Logits::Last));
        let all_logits = runner.step(segments)?;
        for ((rows, (_, text, _)), sampler) in all_logits.iter().zip(&replies).zip(&mut samplers) {
            sampler.choose(rows.squeeze(0)?, text, None);
        }
        Ok(vec![0; indices.len()])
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
            self.hand_out(index, next.token, next.logits);
            return true;
        }
        false
    }

    /// Gives a request its next token, or else the sampler's failure.
    pub(super) fn hand_out(&mut self, index: usize, token: Result<u32>, logits: Tensor) {
        let token = match token {
            Ok(token) => token,
            Err(error) => return self.fail(index, error),
        };
        let request = &mut self.requests[index];
        if let Some(top_count) = request.top_logprobs {
            match logits.to_vec1() {
                Ok(logits) => self.progress.push((request.id, score(&logits, request.text.len(), token, top_count))),
                Err(error) => return self.fail(index, error.into()),
            }
        }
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
