//! The model's hidden states, kept until its prediction head has read them.
//!
//! The head has a KV cache of its own, whose row `i` is made from hidden state `i` and token `i + 1`. It runs only when it
//! is asked for a guess or has fallen far behind, so the states after its last settled row wait here, in RAM.

use std::ops::Range;

/// Empty unless the model runs with its head.
#[derive(Clone, Default)]
pub(crate) struct HiddenStates {
    /// The head's rows before the first are settled.
    positions: Range<usize>,
    /// The floats of one state.
    width: usize,
    floats: Vec<f32>,
}

impl HiddenStates {
    pub(crate) fn positions(&self) -> Range<usize> {
        self.positions.clone()
    }

    /// The states at some of its positions, one after another.
    pub(crate) fn at(&self, positions: &Range<usize>) -> &[f32] {
        let first = positions.start - self.positions.start;
        &self.floats[first * self.width..][..positions.len() * self.width]
    }

    /// Adds the states of the tokens from `position` on, in place of any that it had for those.
    pub(crate) fn extend(&mut self, position: usize, floats: &[f32], width: usize) {
        self.truncate(position);
        debug_assert_eq!(self.positions.end, position, "every step leaves its hidden states");
        self.width = width;
        self.floats.extend_from_slice(floats);
        self.positions.end += floats.len() / width;
    }

    /// Drops the states before `position`, since the head's rows for them will not be made again.
    pub(crate) fn settle(&mut self, position: usize) {
        let settled = position.saturating_sub(self.positions.start);
        self.floats.drain(..settled * self.width);
        self.positions.start += settled;
    }

    /// A cut into the settled rows leaves the last of them as it was made, from a token that is gone. That makes later
    /// guesses a little worse at most, and spares running the model again.
    pub(super) fn truncate(&mut self, len: usize) {
        self.positions = self.positions.start.min(len)..self.positions.end.min(len);
        self.floats.truncate(self.positions.len() * self.width);
    }

    pub(super) fn bytes(&self) -> usize {
        size_of_val(self.floats.as_slice())
    }
}
