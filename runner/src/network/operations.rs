//! The operations that a layer's instructions become.

use std::ops::Range;

use hotseat_backend_api::{Op, View, op};

use super::{Layer, Span};
use crate::Result;
use crate::device::Device;
use crate::model::{Activations, Choice, HeadRope, Instruction, NextNorm, Operand, StreamLogits};

impl Layer {
    pub(super) fn view(&self, operand: Operand, device: &Device, rows: &Range<usize>) -> View {
        let whole = match operand.of {
            Activations::Residual => device.residual(rows),
            Activations::Carried(index) => device.carried(index, rows),
            Activations::NgramRows => device.ngram_rows(rows),
            Activations::Scratch(piece) => device.scratch(self.scratch[piece], rows),
        };
        whole.slice_columns(operand.columns())
    }

    /// For an instruction that treats each row on its own. `is_forced` tells whether routers are overruled.
    pub(super) fn rowwise_operation(
        &self,
        instruction: &Instruction,
        device: &Device,
        rows: &Range<usize>,
        is_forced: bool,
    ) -> Op<'_> {
        let view = |operand| self.view(operand, device, rows);
        let stream_logits = |StreamLogits { raw, affine }| op::StreamLogits::new(view(raw), self.vectors[affine]);
        let next_norm = |NextNorm { weight, span, epsilon, output }| {
            op::NextNorm::new(self.vectors[weight], span, epsilon, view(output))
        };
        match *instruction {
            Instruction::Norm { input, weight, span, epsilon, output } => {
                Op::RmsNorm(op::RmsNorm::new(view(input), self.vectors[weight], view(output), span, epsilon))
            }
            Instruction::Product { input, weights, scale, output } => {
                let product = op::Matmul::new(view(input), &self.products[weights], view(output)).scaled(scale);
                Op::Matmul(if output.of == Activations::Residual { product.accumulating() } else { product })
            }
            Instruction::Bias { bias, output } => Op::Add(op::Add::new(self.vectors[bias], view(output))),
            Instruction::Gate { gate, up, activation, output } => {
                Op::Gate(op::Gate::new(view(gate), view(up), activation, view(output)))
            }
            Instruction::GatedNorm { input, weight, span, epsilon, gate, activation, output } => {
                let norm = op::RmsNorm::new(view(input), self.vectors[weight], view(input), span, epsilon);
                Op::GatedNorm(op::GatedNorm::new(norm, view(gate), activation, view(output)))
            }
            Instruction::ScaledGate { gate, up, activation, overall, output, .. } => {
                Op::ScaledGate(op::ScaledGate::new(view(gate), view(up), activation, view(overall), view(output)))
            }
            Instruction::Route { logits, normalise, sigmoid } => {
                // It runs even if it is overruled, so that a forced routing takes as long as a real one.
                let routing = if is_forced { device.spare_routing(rows) } else { device.routing(self.index, rows) };
                let mut route = op::Route::new(view(logits), routing, normalise);
                if let Some(router) = sigmoid {
                    route = route.by_sigmoid(self.vectors[router.bias], router.groups, router.kept_groups);
                }
                Op::Route(route)
            }
            Instruction::Add { input, output } => Op::Add(op::Add::new(view(input), view(output))),
            Instruction::NormAdd { addend, weight, epsilon, sum, scale, next } => {
                let mut norm_add = op::NormAdd::new(view(addend), self.vectors[weight], epsilon, view(sum));
                norm_add.scale = scale;
                norm_add.next = next.map(next_norm);
                Op::NormAdd(norm_add)
            }
            Instruction::Hadamard { input, rope, output } => {
                let rope = rope.map(|HeadRope { rope, pairs, first_column, heads, head_dim }| {
                    op::HeadRope::new(device.rotation(rope, rows), pairs, first_column, heads, head_dim)
                });
                Op::Hadamard(op::Hadamard::new(view(input), rope, view(output)))
            }
            Instruction::GateStreams { streams, gates, output } => {
                Op::GateStreams(op::GateStreams::new(view(streams), view(gates), view(output)))
            }
            Instruction::WeighStreams { streams, logits, floor, weight, epsilon, output } => {
                let logits = stream_logits(logits);
                let weight = self.vectors[weight];
                Op::WeighStreams(op::WeighStreams::new(view(streams), logits, floor, weight, epsilon, view(output)))
            }
            Instruction::WriteStreams { addend, logits, mixing, streams, next } => {
                let mut write = op::WriteStreams::new(view(addend), stream_logits(logits), mixing, view(streams));
                write.next = next.map(next_norm);
                Op::WriteStreams(write)
            }
            Instruction::GateByMatch { queries, keys, value, output } => {
                Op::GateByMatch(op::GateByMatch::new(view(queries), view(keys), view(value), view(output)))
            }
            Instruction::Attend { .. }
            | Instruction::PoolKeys { .. }
            | Instruction::Convolve { .. }
            | Instruction::DeltaRule { .. }
            | Instruction::ChannelDeltaRule { .. } => unreachable!("{instruction:?} mixes tokens"),
        }
    }

    /// Queues an instruction that reads and extends the memory of a span's sequence.
    pub(super) fn mix(&self, instruction: &Instruction, device: &mut Device, span: &Span) -> Result<()> {
        if let Some(recurrence) = instruction.recurrence() {
            return self.recur(instruction, &recurrence, device, span);
        }
        let Instruction::Attend { choice: Some(choice), .. } = instruction else {
            return device.run(Op::Attention(self.attention(instruction, device, span, &span.rows)));
        };
        // Which operation a token gets depends on its position alone, and so not on how a text is cut into steps.
        let within_budget = choice.indexer.first_sparse_position().saturating_sub(span.position).min(span.rows.len());
        let first_sparse_row = span.rows.start + within_budget;
        if within_budget > 0 {
            let attention = self.attention(instruction, device, span, &(span.rows.start..first_sparse_row));
            device.run(Op::Attention(attention))?;
        }
        if first_sparse_row < span.rows.end {
            let rows = first_sparse_row..span.rows.end;
            let attention = self.attention(instruction, device, span, &rows);
            let choose = self.choose_pools(choice, device, span, &rows);
            device.run(Op::ChoosePools(choose))?;
            device.run(Op::SparseAttention(op::SparseAttention::new(attention, choose.output, choose.pool)))?;
        }
        Ok(())
    }

    /// For some of a span's `rows`.
    fn attention(&self, instruction: &Instruction, device: &Device, span: &Span, rows: &Range<usize>) -> op::Attention {
        let &Instruction::Attend { qkv, rope, pairs, scale, sinks, kv_cache, output, .. } = instruction else {
            unreachable!("{instruction:?} is not attention")
        };
        let qkv = self.view(qkv, device, rows);
        let rotation = rope.map_or(qkv.slice_columns(0..0), |rope| device.rotation(rope, rows));
        let cache = span.memory.layer(self.index).kv_caches[kv_cache].id;
        let output = self.view(output, device, rows);
        let mut attention =
            op::Attention::new(qkv, rotation, pairs, cache, span.position_of(rows.start), scale, output);
        attention.sinks = sinks.map(|sinks| self.vectors[sinks]);
        attention
    }

    /// For some of a span's `rows`.
    fn choose_pools(&self, choice: &Choice, device: &Device, span: &Span, rows: &Range<usize>) -> op::ChoosePools {
        let view = |operand| self.view(operand, device, rows);
        let position = span.position_of(rows.start);
        let keys = self.index_keys(span);
        let mut choose =
            op::ChoosePools::new(view(choice.queries), keys, choice.indexer.pool, position, view(choice.chosen));
        choose.rotation = choice.rope.map(|rope| device.rotation(rope, rows));
        choose.head_weights = choice.head_weights.map(view);
        choose
    }

    pub(super) fn index_keys(&self, span: &Span) -> View {
        span.memory.layer(self.index).index_keys.expect("a layer with an indexer has asked for room for its keys")
    }
}
