//! Running the prediction head on a sequence: catching up with its text, and guessing beyond it.
//!
//! Row `i` of the head's KV cache is made from hidden state `i` and token `i + 1`. A row is *settled* once that token is
//! in the sequence. Later rows are made again each time, so a wrong guess needs no rollback. With an indexer that goes
//! for all the rows of an unfinished pool.

use std::ops::Range;

use super::Runner;
use crate::executor::Executor;
use crate::network::{HeadPass, Network, Outputs};
use crate::poison::contain;
use crate::sequence::{HeadView, HiddenStates, SequenceMemory};
use crate::{Error, Plan, Result, Sequence};

/// How many rows the head may fall behind while nobody asks it. Catching up reads its weights once for all of them.
const MOST_BEHIND: usize = 64;

/// The prediction head, with one sequence's KV cache.
pub(super) struct Head<'a> {
    pub(super) network: &'a Network,
    pub(super) plan: &'a Plan,
    pub(super) executor: &'a mut Executor,
    pub(super) memory: &'a SequenceMemory,
}

/// The rows whose logits are wanted, and who takes them.
struct Wanted<'a, E> {
    /// The position of the first. All after it are wanted too.
    from: usize,
    deliver: &'a mut dyn FnMut(Outputs) -> Result<(), E>,
    forced_routing: Option<&'a [f32]>,
}

impl Head<'_> {
    /// Makes all the rows that a sequence's text settles.
    pub(super) fn catch_up(&mut self, hidden_states: &mut HiddenStates, text: &[u32]) -> Result<()> {
        if !self.executor.head_has_failed {
            let nothing = Wanted::<Error> { from: usize::MAX, deliver: &mut |_| Ok(()), forced_routing: None };
            self.read(hidden_states, text, nothing)?;
        }
        self.settle(hidden_states, text.len());
        Ok(())
    }

    fn settle(&self, hidden_states: &mut HiddenStates, sequence_len: usize) {
        let pool = self.plan.head_pool();
        hidden_states.settle(sequence_len.saturating_sub(1) / pool * pool);
    }

    /// Makes each row that is not settled, as far as `text` has the token for it.
    fn read<E: From<Error>>(&mut self, hidden_states: &HiddenStates, text: &[u32], wanted: Wanted<E>) -> Result<(), E> {
        let end = text.len().saturating_sub(1);
        for position in (hidden_states.positions().start..end).step_by(self.plan.micro_batch()) {
            let positions = position..end.min(position + self.plan.micro_batch());
            let pass = HeadPass {
                hidden_states: hidden_states.at(&positions),
                next_tokens: &text[positions.start + 1..=positions.end],
                position,
                memory: self.memory,
                needed_rows: wanted.from.clamp(positions.start, positions.end) - position..positions.len(),
                forced_routing: wanted.forced_routing,
            };
            self.predict(&pass)?;
            let most_rows = self.plan.buffers.logit_rows;
            for first in pass.needed_rows.clone().step_by(most_rows) {
                (wanted.deliver)(self.logits(&pass, &(first..pass.needed_rows.end.min(first + most_rows)))?)?;
            }
        }
        Ok(())
    }

    fn predict(&mut self, pass: &HeadPass) -> Result<()> {
        contain(|| self.network.predict(pass, self.executor)).map_err(|error| self.explain(error, pass))
    }

    fn logits(&mut self, pass: &HeadPass, rows: &Range<usize>) -> Result<Outputs> {
        contain(|| self.network.predicted_logits(rows, self.executor)).map_err(|error| self.explain(error, pass))
    }

    /// Names a KV cache that has overflowed as the cause of a failed pass, if one has.
    fn explain(&mut self, error: Error, pass: &HeadPass) -> Error {
        self.memory.explain(error, pass.position + pass.next_tokens.len(), &mut self.executor.devices)
    }
}

impl Runner {
    fn head<'a>(&'a mut self, memory: &'a SequenceMemory) -> Head<'a> {
        Head { network: &self.network, plan: &self.plan, executor: &mut self.executor, memory }
    }

    pub(crate) fn check_has_head(&self) -> Result<()> {
        if self.network.has_prediction_head() { Ok(()) } else { Err(Error::NoPredictionHead) }
    }

    /// Lets the head catch up if it is far behind, so that its hidden states take little RAM.
    pub(crate) fn keep_head_near(&mut self, sequence: &mut Sequence) -> Result<()> {
        let HeadView { tokens, memory, hidden_states } = sequence.for_head();
        if hidden_states.positions().len() < MOST_BEHIND + self.plan.head_pool() {
            return Ok(());
        }
        self.head(memory).catch_up(hidden_states, tokens)
    }

    /// The head's guess at what follows `text`, which is the sequence and the token that was sampled after it. There is
    /// none until a step has left a hidden state.
    pub(crate) fn guess_first(&mut self, sequence: &mut Sequence, text: &[u32]) -> Result<Option<Outputs>> {
        let forced_routing = self.forced_guess_routing();
        // After a cut, the hidden states come back with the snapshot.
        self.resume(sequence)?;
        let HeadView { tokens, memory, hidden_states } = sequence.for_head();
        let mut guess = None;
        let deliver = &mut |outputs| {
            guess = Some(outputs);
            Ok(())
        };
        let from = tokens.len().saturating_sub(1);
        let mut head = self.head(memory);
        head.read(hidden_states, text, Wanted::<Error> { from, deliver, forced_routing: forced_routing.as_deref() })?;
        head.settle(hidden_states, tokens.len());
        Ok(guess)
    }

    /// Its next guess, where `text` ends with its last and `hidden_state` is what it made with that.
    pub(crate) fn guess_further(&mut self, sequence: &Sequence, text: &[u32], hidden_state: &[f32]) -> Result<Outputs> {
        let forced_routing = self.forced_guess_routing();
        let pass = HeadPass {
            hidden_states: hidden_state,
            next_tokens: &text[text.len() - 1..],
            position: text.len() - 2,
            memory: sequence.memory(),
            needed_rows: 0..1,
            forced_routing: forced_routing.as_deref(),
        };
        let mut head = self.head(sequence.memory());
        head.predict(&pass)?;
        head.logits(&pass, &pass.needed_rows)
    }

    /// Hands over the head's logits for the sequence's rows from the one at `from`, which must not be settled.
    pub(crate) fn score_with_head<E: From<Error>>(
        &mut self,
        sequence: &mut Sequence,
        from: usize,
        deliver: &mut dyn FnMut(Outputs) -> Result<(), E>,
    ) -> Result<(), E> {
        let HeadView { tokens, memory, hidden_states } = sequence.for_head();
        let mut head = self.head(memory);
        head.read(hidden_states, tokens, Wanted { from, deliver, forced_routing: None })?;
        head.settle(hidden_states, tokens.len());
        Ok(())
    }

    fn forced_guess_routing(&mut self) -> Option<Vec<f32>> {
        Some(self.forced.as_mut()?.for_guess(self.executor.routing.shape()))
    }
}
