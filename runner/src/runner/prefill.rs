//! A prompt of any length, as one step after another.

use candle_core::Tensor;
use hotseat_cache_policies::trace::Phase;

use super::Runner;
use super::head::Head;
use crate::executor::Executor;
use crate::network::{Batch, Span};
use crate::segment::token_ids;
use crate::{Error, Logits, Result, Segment, Sequence};

impl Runner {
    /// Appends a prompt of any length, given as a tensor of integers of shape `[tokens]`, and returns the logits of its
    /// last token, of shape `[vocabulary]`. If it is interrupted, the sequence keeps the micro-batches that had run.
    /// If it fails, a sequence that is recurrent or has rings may have to be [truncated](Sequence::truncate).
    pub fn prefill(&mut self, sequence: &mut Sequence, tokens: &Tensor) -> Result<Tensor> {
        self.prefill_ids(sequence, &token_ids(tokens)?)
    }

    pub(crate) fn prefill_ids(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<Tensor> {
        self.check_append(sequence, tokens)?;
        let micro_batch = self.plan.micro_batch();
        let (whole_batches, last_batch) = tokens.split_at((tokens.len() - 1) / micro_batch * micro_batch);
        if self.may_pipeline() && !whole_batches.is_empty() {
            self.pipeline(sequence, whole_batches)?;
        } else {
            for (own, next) in whole_batches.chunks(micro_batch).zip(tokens.chunks(micro_batch).skip(1)) {
                self.network.expect_tokens(own, next);
                self.step([Segment::new(sequence, own, Phase::Prefill, Logits::None)])?;
            }
        }
        self.last_logits(sequence, Phase::Prefill, last_batch)
    }

    /// A step of one segment. It returns the logits of the last token, of shape `[vocabulary]`.
    pub(crate) fn last_logits(&mut self, sequence: &mut Sequence, phase: Phase, tokens: &[u32]) -> Result<Tensor> {
        let logits = self.step([Segment::new(sequence, tokens, phase, Logits::Last)])?;
        Ok(logits[0].squeeze(0)?)
    }

    /// Says that a later step will append `tokens` after `before`, so that what they need of the disk can be fetched.
    pub(crate) fn expect_tokens(&self, before: &[u32], tokens: &[u32]) {
        self.network.expect_tokens(before, tokens);
    }

    /// The routing is held for one micro-batch at a time, so several can be under way only if nothing reads or sets it.
    pub(crate) fn may_pipeline(&self) -> bool {
        self.plan.devices.len() > 1 && !self.is_observed() && self.forced.is_none()
    }

    /// Runs whole micro-batches whose logits nobody wants, with the devices working on different ones at once.
    fn pipeline(&mut self, sequence: &mut Sequence, tokens: &[u32]) -> Result<()> {
        let micro_batch = self.plan.micro_batch();
        let mut open_step = self.executor.begin_step(tokens.len(), &[]);
        self.ready(sequence, tokens.len())?;

        let has_head = self.network.has_prediction_head();
        let text = if has_head { [sequence.tokens(), tokens].concat() } else { Vec::new() };
        // The batches borrow the sequence meanwhile.
        let mut hidden_states = sequence.hidden_states.clone();
        let when_through = |batch: &Batch, executor: &mut Executor| {
            if !has_head {
                return Ok(());
            }
            let Span { position, memory, .. } = batch.spans[0];
            let floats = self.network.hidden_states(&batch.rows(), executor)?;
            hidden_states.extend(position, &floats, self.network.hidden_width());
            let mut head = Head { network: &self.network, plan: &self.plan, executor, memory };
            head.catch_up(&mut hidden_states, &text[..position + batch.tokens.len()])
        };
        let batches = tokens
            .chunks(micro_batch)
            .zip((0..).step_by(micro_batch))
            .map(|(own, start)| {
                if let Some(next) = tokens[start..].chunks(micro_batch).nth(1) {
                    self.network.expect_tokens(own, next);
                }
                let needed_rows = if has_head { 0..own.len() } else { 0..0 };
                Batch { needed_rows, ..Batch::of_prompt(own, sequence.tokens(), &tokens[..start], sequence.memory()) }
            })
            .take_while(|_| !self.interrupt.is_raised());
        let batches_done = self.poison.guard(|| self.network.pipeline(batches, &mut self.executor, when_through))?;

        let done = &tokens[..batches_done * micro_batch];
        sequence.hidden_states = hidden_states;
        sequence.end_step(done);
        open_step.prompt_tokens = done.len();
        self.executor.end_step(open_step);
        if done.len() < tokens.len() { Err(Error::Interrupted) } else { Ok(()) }
    }
}
