//! Guesses from the model's own prediction head.

use crate::{DraftRequest, DraftSource, Guess, Result};

#[derive(Default)]
pub(in crate::drafts) struct PredictionHead {
    /// What the head made with its last guess. It stands in for the model's hidden state in the next.
    hidden_state: Vec<f32>,
}

impl DraftSource for PredictionHead {
    fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>> {
        let outputs = if request.guessed == 0 {
            request.runner.guess_first(request.sequence, request.text)?
        } else {
            Some(request.runner.guess_further(request.sequence, request.text, &self.hidden_state)?)
        };
        let Some(outputs) = outputs else { return Ok(None) };
        self.hidden_state = outputs.hidden_states;
        Ok(request.likeliest_of(outputs.logits))
    }

    fn read_prompt(&mut self, request: &mut DraftRequest) -> Result<()> {
        request.runner.keep_head_near(request.sequence)
    }
}
