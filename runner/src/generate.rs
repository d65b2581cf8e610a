//! A reply, token by token.
//!
//! A step with a draft samples several tokens at once. They are still handed out one at a time, and the sequence and the
//! sampler move on only as each is. So wherever the caller stops, both are as they would be without drafts.

use std::collections::VecDeque;

use candle_core::Tensor;

use crate::drafts::{DraftLimits, Sampled, StepSampler};
use crate::{Engine, Result, Sampler};

/// Sampled tokens, until the context is full. The caller stops at an end token or a length.
///
/// A token passes through the model only when the next is asked for, or as part of a [draft](crate::Drafts). So the
/// last of a reply costs nothing.
pub struct Generation<'a> {
    engine: &'a mut Engine,
    sampler: &'a mut Sampler,
    logits: Tensor,
    next: Option<Next>,
    /// The tokens that the last step sampled and that have not been asked for yet.
    ahead: VecDeque<Sampled>,
    /// The most tokens that will still be asked for.
    room: usize,
    end_tokens: Vec<u32>,
}

enum Next {
    Sample,
    Decode(u32),
}

impl Engine {
    /// Makes `prompt` the whole sequence and starts a reply. What it shares with the last sequence is not run again.
    pub fn generate<'a>(&'a mut self, prompt: &[u32], sampler: &'a mut Sampler) -> Result<Generation<'a>> {
        let logits = self.set_prompt(prompt)?;
        Ok(Generation {
            engine: self,
            sampler,
            logits,
            next: Some(Next::Sample),
            ahead: VecDeque::new(),
            room: usize::MAX,
            end_tokens: Vec::new(),
        })
    }
}

impl Generation<'_> {
    /// Those from which the latest token was chosen.
    pub fn logits(&self) -> &Tensor {
        &self.logits
    }

    /// The engine, for example to swap its cache policy between two tokens.
    pub fn engine(&mut self) -> &mut Engine {
        self.engine
    }

    /// Says where the caller will stop, so that no draft goes beyond it: after so many more tokens, or at any of these.
    pub(crate) fn expect_end(&mut self, room: usize, end_tokens: &[u32]) {
        self.room = room;
        self.end_tokens = end_tokens.to_vec();
    }

    /// Appends a token to the sequence, and returns the one after it.
    fn after(&mut self, token: u32) -> Result<u32> {
        // The caller may have used the engine for something else since the step.
        if !self.ahead.is_empty() && self.engine.sequence.next_accepted() == Some(token) {
            self.engine.append_accepted();
        } else {
            self.ahead.clear();
            let limits = DraftLimits { longest: self.room.saturating_sub(1), end_tokens: &self.end_tokens };
            let mut chooser = StepSampler { sampler: self.sampler, sampled: &mut self.ahead };
            self.engine.decode_with_draft(token, &limits, &mut chooser)?;
        }
        let Sampled { token, logits, sampler_after } =
            self.ahead.pop_front().expect("a step samples at least one token");
        self.logits = logits;
        self.sampler.set_state(sampler_after);
        token
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<u32>;

    fn next(&mut self) -> Option<Result<u32>> {
        let token = match self.next.take()? {
            Next::Sample => self.sampler.sample(&self.logits, self.engine.tokens()),
            Next::Decode(_) if self.engine.tokens().len() == self.engine.plan().context() => return None,
            Next::Decode(token) => self.after(token),
        };
        if let Ok(token) = token {
            self.next = Some(Next::Decode(token));
            self.room = self.room.saturating_sub(1);
            self.engine.runner.stats_mut().sampled += 1;
        }
        Some(token)
    }
}
