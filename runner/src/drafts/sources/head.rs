//! Guesses from the model's own prediction head.

use crate::{DraftRequest, DraftSource, Error, Guess, Result};

pub(in crate::drafts) struct PredictionHead {
    /// Whether nobody has asked for it by name, so that its failure must not end a reply.
    is_optional: bool,
    /// What the head made with its last guess. It stands in for the model's hidden state in the next.
    hidden_state: Vec<f32>,
}

impl PredictionHead {
    pub(in crate::drafts) fn new(is_optional: bool) -> Self {
        Self { is_optional, hidden_state: Vec::new() }
    }

    /// Gives an optional head up for good. If the fault is the device's, the model's own step will say so.
    fn fail(&self, cause: Error, request: &mut DraftRequest) -> Result<()> {
        if !self.is_optional || matches!(cause, Error::Interrupted) {
            return Err(cause);
        }
        tracing::warn!("the prediction head has failed, and makes no more drafts: {cause}");
        request.runner.executor.head_has_failed = true;
        Ok(())
    }
}

impl DraftSource for PredictionHead {
    fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>> {
        if request.runner.executor.head_has_failed {
            return Ok(None);
        }
        let outcome = if request.guessed == 0 {
            request.runner.guess_first(request.sequence, request.text)
        } else {
            request.runner.guess_further(request.sequence, request.text, &self.hidden_state).map(Some)
        };
        let outputs = match outcome {
            Ok(Some(outputs)) => outputs,
            Ok(None) => return Ok(None),
            Err(cause) => return self.fail(cause, request).map(|()| None),
        };
        // A GPU would idle while the host goes through the logits.
        request.runner.start_folding(request.sequence)?;
        self.hidden_state = outputs.hidden_states;
        Ok(request.likeliest_of(outputs.logits))
    }

    fn read_prompt(&mut self, request: &mut DraftRequest) -> Result<()> {
        request.runner.keep_head_near(request.sequence).or_else(|cause| self.fail(cause, request))
    }
}
