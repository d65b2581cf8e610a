//! Sampling the tokens of one step, to be handed out one at a time afterwards.

use std::collections::VecDeque;

use candle_core::Tensor;

use super::Chooser;
use crate::sampler::SamplerState;
use crate::{Result, Sampler, Sampling};

pub(crate) struct Sampled {
    /// A failure to sample waits for its turn too, so that the step is completed and the tokens before it are not lost.
    pub(crate) token: Result<u32>,
    /// Those that it was chosen from.
    pub(crate) logits: Tensor,
    pub(crate) sampler_after: SamplerState,
}

pub(crate) struct StepSampler<'a> {
    pub(crate) sampler: &'a mut Sampler,
    pub(crate) sampled: &'a mut VecDeque<Sampled>,
}

impl Chooser for StepSampler<'_> {
    fn sampling(&self) -> Option<&Sampling> {
        Some(self.sampler.settings())
    }

    fn choose(&mut self, logits: Tensor, history: &[u32], forced: Option<u32>) -> Option<u32> {
        let token = self.sampler.sample_or_force(&logits, history, forced);
        let chosen = token.as_ref().ok().copied();
        self.sampled.push_back(Sampled { token, logits, sampler_after: self.sampler.state() });
        chosen
    }
}
