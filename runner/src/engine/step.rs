//! One step: run it, hand its logits over, show its routing to all who follow it, and count it.

use std::ops::Range;
use std::time::Instant;

use candle_core::Tensor;
use hotseat_backend_api::Usage;
use hotseat_cache_policies::trace::Control;

use super::Engine;
use crate::network::{Batch, Phase};
use crate::poison::contain;
use crate::timeline::Track;
use crate::{Error, Result};

/// Enough that a GPU takes its batched kernels.
const WARM_UP_TOKENS: usize = 8;

impl Engine {
    pub(super) fn warm_up(&mut self) -> Result<()> {
        for len in [WARM_UP_TOKENS.min(self.plan.buffers.micro_batch), 1] {
            let tokens: Vec<u32> = (0..len).map(|token| (token % self.vocabulary()) as u32).collect();
            self.last_logits(Phase::WarmUp, &tokens)?;
            self.truncate(0);
        }
        Ok(())
    }

    pub(super) fn last_logits(&mut self, phase: Phase, tokens: &[u32]) -> Result<Tensor> {
        let mut logits = Vec::new();
        self.step::<Error>(phase, tokens, tokens.len() - 1..tokens.len(), &mut |row| {
            logits = row;
            Ok(())
        })?;
        Ok(Tensor::from_vec(logits, self.vocabulary(), &candle_core::Device::Cpu)?)
    }

    /// Runs one micro-batch, and hands over the logits of the `wanted` tokens.
    pub(super) fn step<E: From<Error>>(
        &mut self,
        phase: Phase,
        tokens: &[u32],
        wanted: Range<usize>,
        deliver: &mut dyn FnMut(Vec<f32>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.interrupt.is_raised() {
            return Err(Error::Interrupted.into());
        }
        let (mut start, before) = (Instant::now(), self.usage());
        let forced = self.forced.as_mut().filter(|_| phase != Phase::WarmUp);
        let forced_ids = forced.map(|forced| forced.deal(phase, tokens.len(), &mut self.network.routing));
        // A forced routing goes with the trace's token ids, if with any.
        let ids = forced_ids.as_deref().unwrap_or(tokens);
        if phase == Phase::Decode {
            self.offload.cache.begin_token(ids.first().copied());
        }
        let observed = self.is_observed();
        let finished = if observed { 0..tokens.len() } else { wanted.clone() };
        let batch = Batch { phase, tokens, position: self.tokens().len(), finished, forced: forced_ids.is_some() };
        self.sequence.begin_batch(&mut self.network)?;
        self.poison.guard(|| self.network.forward(&batch, &mut self.offload))?;
        for first in wanted.clone().step_by(self.plan.buffers.logit_rows) {
            let logits =
                contain(|| self.network.logits(&(first..wanted.end.min(first + self.plan.buffers.logit_rows))))?;
            let delivering = Instant::now();
            deliver(logits)?;
            start += delivering.elapsed();
        }
        if observed {
            self.observe(&batch, ids)?;
        }
        self.sequence.end_batch(tokens);
        if let Some(allowance) = (phase == Phase::Decode).then(|| self.offload.govern()).flatten() {
            self.recorder.control(&Control::Allowance(allowance))?;
        }
        self.account(phase, tokens.len(), start, before);
        Ok(())
    }

    /// Whether anything looks at a prompt's routing, which is held for one micro-batch at a time.
    pub(super) fn is_observed(&self) -> bool {
        self.recorder.is_on() || self.history.is_some() || self.plan.cache().slots() > 0
    }

    /// Runs whole micro-batches whose logits nobody wants.
    pub(super) fn pipeline(&mut self, tokens: &[u32]) -> Result<()> {
        let (start, before, position, size) =
            (Instant::now(), self.usage(), self.tokens().len(), self.plan.micro_batch());
        let batches = (position..).step_by(size).zip(tokens.chunks(size)).take_while(|_| !self.interrupt.is_raised());
        let batches = batches.map(|(position, tokens)| Batch {
            phase: Phase::Prefill,
            tokens,
            position,
            finished: 0..0,
            forced: false,
        });
        self.sequence.begin_batch(&mut self.network)?;
        let done = size * self.poison.guard(|| self.network.pipeline(batches, &mut self.offload))?;
        self.sequence.end_batch(&tokens[..done]);
        self.account(Phase::Prefill, done, start, before);
        if done < tokens.len() { Err(Error::Interrupted) } else { Ok(()) }
    }

    fn account(&mut self, phase: Phase, tokens: usize, start: Instant, before: Usage) {
        let (mut counted, after) = (std::mem::take(&mut self.offload.counters), self.usage());
        counted.tokens = tokens as u64;
        (counted.device_syncs, counted.device_allocations) =
            (after.syncs - before.syncs, after.allocations - before.allocations);
        let (name, counters, time) = match phase {
            Phase::WarmUp => return,
            Phase::Prefill => ("prefill", &mut self.stats.prefill, &mut self.stats.prefill_time),
            Phase::Decode => ("decode", &mut self.stats.decode, &mut self.stats.decode_time),
        };
        self.timeline.add(Track::Steps, name, start..Instant::now());
        *counters += counted;
        *time += start.elapsed();
    }

    /// Shows a finished step's routing to all who follow it. The live cache has seen a decode step already.
    fn observe(&mut self, batch: &Batch, ids: &[u32]) -> Result<()> {
        if self.recorder.is_on() || self.history.is_some() {
            contain(|| self.network.complete_routing(&batch.finished))?;
        }
        if batch.phase == Phase::WarmUp {
            return Ok(());
        }
        let (routing, shadows) = (&self.network.routing, self.shadows.under(self.offload.cache.allowance()));
        self.poison.guard(|| {
            if batch.phase == Phase::Prefill {
                shadows
                    .chain([&mut self.offload.cache])
                    .for_each(|cache| routing.show_prefill(cache, batch.tokens.len(), ids));
            } else {
                shadows.for_each(|cache| routing.show_decode(cache, ids.first().copied()));
                self.history.iter_mut().for_each(|history| history.push(ids.first().copied(), routing));
            }
            Ok(())
        })?;
        self.recorder.step(batch.phase, batch.tokens.len(), ids, routing)
    }
}
