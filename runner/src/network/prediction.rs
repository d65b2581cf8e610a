//! The forward pass of the prediction head, which runs on the output's device and between the model's steps.

use std::ops::Range;

use super::{Batch, Ending, Layer, Network, Outputs, Span};
use crate::executor::Executor;
use crate::model::Operand;
use crate::sequence::SequenceMemory;
use crate::{Error, Result};

/// A loaded [`model::PredictionHead`](crate::model::PredictionHead).
pub(super) struct PredictionHead {
    pub(super) input: Operand,
    pub(super) block: Layer,
    pub(super) ending: Ending,
}

/// Consecutive rows for the head, at most a micro-batch of them. A row is a hidden state and the token after it.
pub(crate) struct HeadPass<'a> {
    pub(crate) hidden_states: &'a [f32],
    pub(crate) next_tokens: &'a [u32],
    /// The first row's place in the head's KV cache, which is that of its hidden state in the text.
    pub(crate) position: usize,
    pub(crate) memory: &'a SequenceMemory,
    /// The rows whose logits will be asked for. The others only fill the KV cache.
    pub(crate) needed_rows: Range<usize>,
    /// What a router would write for one row, if that is to overrule the head's own on the CPU.
    pub(crate) forced_routing: Option<&'a [f32]>,
}

impl Network {
    pub(crate) fn has_prediction_head(&self) -> bool {
        self.prediction_head.is_some()
    }

    fn prediction_head(&self) -> Result<&PredictionHead> {
        self.prediction_head.as_ref().ok_or(Error::NoPredictionHead)
    }

    /// Queues the head's block. It overwrites the buffers of the model's last step.
    pub(crate) fn predict(&self, pass: &HeadPass, executor: &mut Executor) -> Result<()> {
        let head = self.prediction_head()?;
        let device = self.output.device;
        let rows = 0..pass.next_tokens.len();
        let batch = Batch {
            tokens: pass.next_tokens,
            spans: vec![Span::at(rows, pass.position, pass.memory)],
            decoded: 0..0,
            needed_rows: pass.needed_rows.clone(),
            is_forced: false,
            is_warm_up: false,
        };
        self.write_head_input(head, pass, executor)?;
        self.write_rotations(&batch.spans, device, executor)?;
        executor.on_device(device, |executor| {
            let front = self.front(&head.block, &batch, &executor.offload);
            front.queue(&mut executor.devices[device], &executor.routing)?;
            match &front.job {
                Some(job) => executor.offload.run_uncached(job, pass.forced_routing, &mut executor.devices),
                None => Ok(()),
            }
        })
    }

    /// Waits for the head's logits of some needed rows, as [`logits`](Self::logits) does for the model's. Their hidden
    /// states are the head's own, from which it can guess further.
    pub(crate) fn predicted_logits(&self, rows: &Range<usize>, executor: &mut Executor) -> Result<Outputs> {
        self.logits_after(&self.prediction_head()?.ending, rows, executor)
    }

    /// Pairs the token's embedding with each stream of the hidden state.
    fn write_head_input(&self, head: &PredictionHead, pass: &HeadPass, executor: &mut Executor) -> Result<()> {
        let hidden = self.config.hidden;
        let input = &mut executor.staged;
        input.clear();
        let mut embedding = vec![0.0; hidden];
        for (&token, state) in pass.next_tokens.iter().zip(pass.hidden_states.chunks_exact(self.hidden_width())) {
            self.look_up(token, &mut embedding);
            for stream in state.chunks_exact(hidden) {
                input.extend_from_slice(&embedding);
                input.extend_from_slice(stream);
            }
        }
        let device = &mut executor.devices[self.output.device];
        let rows = 0..pass.next_tokens.len();
        device.write(head.block.view(head.input, device, &rows), input)?;

        // The block's products add to this.
        let residual = device.residual(&rows);
        let zeros = &mut input[..residual.floats()];
        zeros.fill(0.0);
        device.write(residual, zeros)
    }
}
