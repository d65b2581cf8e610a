//! A loaded layer, and queueing its instructions.

use std::ops::Range;

use hotseat_backend_api::{ExpertShape, MatrixId, Op, View, op};

use super::Batch;
use crate::Result;
use crate::device::Device;
use crate::model::{Activations, Instruction, Scratch, SignalRouters};
use crate::offload::Home;
use crate::plan::Place;

pub(super) struct Layer {
    pub(super) index: usize,
    pub(super) place: Place,
    /// The instructions up to and including the last that mixes tokens: in most layers a norm, the product that makes
    /// queries, keys and values, and attention. Later tokens depend on these, so even the last layer runs them for all rows.
    pub(super) for_all_rows: Vec<Instruction>,
    /// Those that follow, up to the routed experts: attention's output product, a norm, and the router or a dense FFN.
    pub(super) for_needed_rows: Vec<Instruction>,
    pub(super) routed: Option<Routed>,
    pub(super) signals: SignalRouters,
    pub(super) products: Vec<Vec<MatrixId>>,
    pub(super) vectors: Vec<View>,
    pub(super) scratch: Vec<Scratch>,
}

pub(super) struct Routed {
    pub(super) input: Scratch,
    pub(super) shape: ExpertShape,
    pub(super) home: Home,
    pub(super) scale: f32,
    /// What the layer's device does while the experts are computed: a shared expert, if there is one.
    pub(super) beside: Vec<Instruction>,
}

impl Layer {
    /// Queues instructions for some `rows` of a batch. One that mixes tokens is queued for each of its spans instead.
    pub(super) fn run(
        &self,
        instructions: &[Instruction],
        device: &mut Device,
        rows: &Range<usize>,
        batch: &Batch,
    ) -> Result<()> {
        let groups = device.row_groups(rows, &batch.decoded);
        for instruction in instructions {
            if instruction.mixes_tokens() {
                for span in &batch.spans {
                    self.mix(instruction, device, span)?;
                }
                continue;
            }
            for rows in &groups {
                self.run_rowwise(instruction, device, rows, batch.is_forced)?;
            }
            if matches!(instruction, Instruction::Route { .. }) {
                self.queue_signals(device, batch)?;
            }
        }
        Ok(())
    }

    /// Queues an instruction that treats each row on its own, in parts if the device declines it whole.
    pub(super) fn run_rowwise(
        &self,
        instruction: &Instruction,
        device: &mut Device,
        rows: &Range<usize>,
        is_forced: bool,
    ) -> Result<()> {
        let operation = self.rowwise_operation(instruction, device, rows, is_forced);
        let Some(parts) = instruction.parts() else { return device.run(operation) };
        if !device.run_unless_declined(operation)? {
            for part in &parts {
                self.run_rowwise(part, device, rows, is_forced)?;
            }
        }
        Ok(())
    }

    /// Adds the sum of the CPU's experts in the layer before to the residual stream. If the device can do that together
    /// with this layer's first instruction, it does. Returns the instructions for all rows that are still to run.
    pub(super) fn add_host_sum(&self, device: &mut Device, rows: &Range<usize>) -> Result<&[Instruction]> {
        let host_sum = device.host_sum(rows);
        let residual = device.residual(rows);
        if let [Instruction::Norm { input, weight, span, epsilon, output }, rest @ ..] = &self.for_all_rows[..]
            && input.of == Activations::Residual
            && output.of != Activations::Residual
            && *span == residual.width
        {
            let output = self.view(*output, device, rows);
            let fused = op::AddNorm::new(host_sum, residual, self.vectors[*weight], *epsilon, output);
            if device.run_unless_declined(Op::AddNorm(fused))? {
                return Ok(rest);
            }
        }
        if let [first @ (Instruction::NormAdd { addend, .. } | Instruction::WriteStreams { addend, .. }), rest @ ..] =
            &self.for_all_rows[..]
            && addend.of == Activations::Residual
        {
            let mut operation = self.rowwise_operation(first, device, rows, false);
            if let Op::NormAdd(op::NormAdd { extra, .. }) | Op::WriteStreams(op::WriteStreams { extra, .. }) =
                &mut operation
            {
                *extra = Some(host_sum);
            }
            device.run(operation)?;
            return Ok(rest);
        }
        device.run(Op::Add(op::Add::new(host_sum, residual)))?;
        Ok(&self.for_all_rows)
    }
}
