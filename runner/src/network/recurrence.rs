//! The instructions that update a recurrent state: for good, on trial, and when a trial's tokens are folded in.
//!
//! ```text
//! a plain step   inputs ──> state
//! a trial        inputs ──> a copy of the state, and the kept inputs
//! folding        the first rows of the kept inputs ──> state
//! ```
//!
//! So a rejected draft leaves nothing behind, and an accepted one costs the recurrence again but no weight.

use std::ops::Range;

use hotseat_backend_api::op::GROUP_TOKENS;
use hotseat_backend_api::{Op, View, op};

use super::{Batch, Layer, Network, Span};
use crate::Result;
use crate::device::Device;
use crate::executor::Executor;
use crate::model::{Instruction, Operand, Pooling, Recurrence};
use crate::sequence::SequenceMemory;

/// Where an operation finds its state and those of its tokens' inputs that a trial keeps.
struct Sources<'a> {
    state: View,
    input: &'a dyn Fn(Operand) -> View,
}

impl Layer {
    /// Makes the copies that a batch's first trial runs on, if it has one. They take the place of the layer before's.
    pub(super) fn copy_states(&self, device: &mut Device, batch: &Batch) -> Result<()> {
        let Some(trial) = batch.spans.iter().find(|span| span.in_trial.is_some()) else { return Ok(()) };
        for (nth, &state) in trial.memory.layer(self.index).recurrent.iter().enumerate() {
            device.copy(state, device.copy_of_state(nth, state))?;
        }
        Ok(())
    }

    pub(super) fn recur(
        &self,
        instruction: &Instruction,
        recurrence: &Recurrence,
        device: &mut Device,
        span: &Span,
    ) -> Result<()> {
        let memory = span.memory.layer(self.index);
        let mut state = memory.recurrent[recurrence.state];
        if let Some(tokens_before) = span.in_trial {
            let copy = device.copy_of_state(recurrence.state, state);
            // There is room for one copy, which the trial before has only just finished with.
            if span.follows_trial && tokens_before == 0 {
                device.copy(state, copy)?;
            }
            state = copy;
            let kept = memory.kept_inputs[recurrence.state].slice_rows(tokens_before..tokens_before + span.rows.len());
            for (input, columns) in recurrence.kept_columns() {
                device.copy(self.view(input, device, &span.rows), kept.slice_columns(columns))?;
            }
        }
        let input = |operand| self.view(operand, device, &span.rows);
        device.run(self.recurrent_operation(instruction, device, span, Sources { state, input: &input }))
    }

    /// Takes the states through a span's rows of the kept inputs. It overwrites the layer's scratch.
    fn fold(&self, device: &mut Device, span: &Span) -> Result<()> {
        let memory = span.memory.layer(self.index);
        for instruction in &self.for_all_rows {
            let Some(recurrence) = instruction.recurrence() else { continue };
            let kept = memory.kept_inputs[recurrence.state].slice_rows(span.rows.clone());
            let input = |operand| {
                let place = recurrence.kept_columns().find(|(input, _)| *input == operand);
                let (_, columns) = place.expect("a recurrence lists what it keeps");
                kept.slice_columns(columns)
            };
            let sources = Sources { state: memory.recurrent[recurrence.state], input: &input };
            device.run(self.recurrent_operation(instruction, device, span, sources))?;
        }
        Ok(())
    }

    fn recurrent_operation(
        &self,
        instruction: &Instruction,
        device: &Device,
        span: &Span,
        Sources { state, input: input_of }: Sources,
    ) -> Op<'static> {
        let in_scratch = |operand| self.view(operand, device, &span.rows);
        let is_fresh = span.position == 0;
        match *instruction {
            Instruction::PoolKeys { input, pooling, norm, epsilon, .. } => {
                let pooling = match pooling {
                    Pooling::Mean { rope } => op::Pooling::Mean { rotation: device.rotation(rope, &span.rows) },
                    Pooling::Gated { biases } => op::Pooling::Gated { biases: self.vectors[biases] },
                };
                let norm = self.vectors[norm];
                let keys = self.index_keys(span);
                Op::PoolKeys(op::PoolKeys::new(input_of(input), pooling, norm, epsilon, span.position, state, keys))
            }
            Instruction::Convolve { input, weight, output, .. } => Op::Convolve(op::Convolve::new(
                input_of(input),
                self.vectors[weight],
                state,
                is_fresh,
                in_scratch(output),
            )),
            Instruction::DeltaRule { heads, qkv, gates, decay, output, .. } => {
                let inputs = [in_scratch(qkv), input_of(gates), self.vectors[decay]];
                Op::DeltaRule(op::DeltaRule::new(heads, inputs, state, is_fresh, in_scratch(output)))
            }
            Instruction::ChannelDeltaRule {
                heads, qkv, write_gates, forget_gates, decay, least_log, output, ..
            } => {
                let inputs = [in_scratch(qkv), input_of(write_gates), self.vectors[decay]];
                let rule = op::DeltaRule::new(heads, inputs, state, is_fresh, in_scratch(output));
                Op::ChannelDeltaRule(op::ChannelDeltaRule::new(rule, input_of(forget_gates), least_log))
            }
            _ => unreachable!("{instruction:?} has no recurrent state"),
        }
    }
}

impl Network {
    /// Queues the folding of a trial's first tokens, which have these positions, into every recurrent state.
    pub(crate) fn fold(&self, positions: Range<usize>, memory: &SequenceMemory, executor: &mut Executor) -> Result<()> {
        // In groups, since only so few tokens round as they do one by one.
        let group_from =
            |row: usize| Span::at(row..positions.len().min(row + GROUP_TOKENS), positions.start + row, memory);
        let spans: Vec<Span> = (0..positions.len()).step_by(GROUP_TOKENS).map(group_from).collect();
        for stage in &self.stages {
            self.write_rotations(&spans, stage.device, executor)?;
            let device = &mut executor.devices[stage.device];
            for layer in &self.layers[stage.layers.clone()] {
                for span in &spans {
                    layer.fold(device, span)?;
                }
            }
        }
        Ok(())
    }
}
