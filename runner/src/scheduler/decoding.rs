//! A decode step: one token of each reply, or a draft of the only one.

use std::cmp::Reverse;
use std::collections::VecDeque;

use candle_core::Tensor;
use hotseat_cache_policies::trace::Phase;

use super::request::Sampled;
use super::{Progress, Scheduler};
use crate::drafts::{Chooser, DraftLimits};
use crate::reply::Stop;
use crate::{Logits, Result, Sampler, Sampling, Segment};

/// Samples the tokens of a step with a draft.
struct DraftSampler<'a> {
    sampler: &'a mut Sampler,
    sampled: &'a mut VecDeque<Sampled>,
}

impl Chooser for DraftSampler<'_> {
    fn sampling(&self) -> Option<&Sampling> {
        Some(self.sampler.settings())
    }

    fn choose(&mut self, logits: Tensor, history: &[u32], forced: Option<u32>) -> Result<u32> {
        let token = forced.unwrap_or(self.sampler.sample(&logits, history)?);
        self.sampled.push_back(Sampled { token, logits });
        Ok(token)
    }
}

impl Scheduler {
    pub(super) fn decode(&mut self, mut indices: Vec<usize>) {
        self.pass_marks(&mut indices);
        match indices[..] {
            [] => {}
            [index] if self.engine.drafter.is_some() => {
                if let Err(error) = self.decode_with_draft(index) {
                    self.fail(index, error);
                }
            }
            _ => self.decode_together(indices),
        }
    }

    fn decode_together(&mut self, mut indices: Vec<usize>) {
        // If a step has too few rows for all, they take turns.
        indices.sort_by_key(|&index| Reverse(self.requests[index].steps_missed));
        for left_out in indices.split_off(indices.len().min(self.engine.plan().micro_batch())) {
            self.requests[left_out].steps_missed += 1;
        }
        indices.sort_unstable();

        let before = self.engine.stats();
        let mut segments = Vec::new();
        for (_, request) in self.requests.iter_mut().enumerate().filter(|(index, _)| indices.contains(index)) {
            request.steps_missed = 0;
            let last_token = &request.text[request.text.len() - 1..];
            segments.push(Segment::new(request.home.sequence_mut(), last_token, Phase::Decode, Logits::Last));
        }
        let all_logits = match self.engine.runner.step(segments) {
            Ok(all_logits) => all_logits,
            Err(error) => {
                let lens: Vec<usize> = indices.iter().map(|&index| self.requests[index].text.len()).collect();
                return self.fail_step(&indices, &lens, error);
            }
        };

        let mut work = self.engine.stats().since(&before);
        work.decode.tokens = 1;
        for (index, rows) in indices.into_iter().zip(all_logits) {
            self.requests[index].stats.add(&work);
            if let Err(error) = self.sample(index, &rows) {
                self.fail(index, error);
            }
        }
    }

    /// `rows` has the shape `[1, vocabulary]`.
    fn sample(&mut self, index: usize, rows: &Tensor) -> Result<()> {
        let request = &mut self.requests[index];
        let logits = rows.squeeze(0)?;
        let token = request.sampler.sample(&logits, &request.text)?;
        self.hand_out(index, Sampled { token, logits });
        Ok(())
    }

    fn decode_with_draft(&mut self, index: usize) -> Result<()> {
        let before = self.engine.stats();
        let drafter = self.engine.drafter.as_mut().expect("the caller has seen it");
        let request = &mut self.requests[index];
        let token = request.text[request.text.len() - 1];
        let limits = DraftLimits { longest: request.room - 1, end_tokens: &request.end_tokens };
        let mut sampler = DraftSampler { sampler: &mut request.sampler, sampled: &mut request.drafted };
        drafter.step(&mut self.engine.runner, request.home.sequence_mut(), token, &limits, &mut sampler)?;
        request.stats.add(&self.engine.stats().since(&before));
        let first = request.drafted.pop_front().expect("a step samples at least one token");
        self.hand_out(index, first);
        Ok(())
    }

    /// Hands out the next token that a draft has foretold, if there is one. They go one at a time, so that the caller can
    /// finish the request at any, and its sequence and its totals are then as they would be without drafts.
    pub(super) fn hand_out_drafted_token(&mut self) -> bool {
        for (index, request) in self.requests.iter_mut().enumerate().filter(|(_, request)| !request.is_over) {
            let Some(next) = request.drafted.pop_front() else { continue };
            let has_appended = request.home.sequence_mut().append_accepted();
            debug_assert!(has_appended, "nothing touches a sequence while its draft is handed out");
            request.stats.decode.tokens += 1;
            self.engine.runner.stats_mut().decode.tokens += 1;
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
