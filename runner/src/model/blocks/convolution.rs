//! The short causal convolution of delta nets and of n-gram embeddings.

use crate::model::memory::RecurrentState;
use crate::model::scope::Scope;
use crate::model::{Instruction, Operand};

impl Scope<'_> {
    /// `by_column` has each column's taps together, as files store them. The taps lie `dilation` tokens apart.
    pub(super) fn convolve(&mut self, input: Operand, by_column: &[f32], dilation: usize) -> Operand {
        let width = input.width;
        let taps = by_column.len() / width;
        // The operation has a tap for every token that the convolution spans, and those in between weigh nothing.
        let earlier_tokens = (taps - 1) * dilation;
        let mut by_token = vec![0.0; (earlier_tokens + 1) * width];
        for (column, own_taps) in by_column.chunks_exact(taps).enumerate() {
            for (tap, &weight) in own_taps.iter().enumerate() {
                by_token[tap * dilation * width + column] = weight;
            }
        }
        let weight = self.vector(by_token);
        // Beside the delta rule's, its arithmetic is too little to count.
        let state = self.recurrent_state(RecurrentState::new(earlier_tokens * width, 0));
        let output = self.scratch(width);
        self.push(Instruction::Convolve { input, weight, state, output });
        output
    }
}
