//! What a block builds its part of a layer with: tensors, scratch, memory and instructions.

mod streams;
mod tensors;

use hotseat_backend_api::DType;
use hotseat_backend_api::op::{Activation, KvCache};
use hotseat_checkpoint::{Config, LayerShape};
pub(super) use streams::Deferred;
pub(super) use tensors::Names;

use super::instruction::VectorIndex;
use super::memory::RecurrentState;
use super::reader::Reader;
use super::scratch::{self, Request};
use super::{Activations, Experts, Indexer, Instruction, Layer, NgramWeights, Operand, Rotation, Routed, Weight};
use crate::{Error, Result};

/// One of several matrices that multiply the same input, and whose products stand side by side.
#[derive(Clone, Copy)]
pub(super) struct Projection<'a> {
    pub(super) names: Names<'a>,
    pub(super) rows: usize,
}

/// Builds a layer from the tensors whose names start with a prefix.
pub(super) struct Scope<'a> {
    reader: &'a mut Reader,
    prefix: String,
    /// The layer's number.
    pub(super) index: usize,
    layer: Layer,
    requests: Vec<Request>,
    block_input: Operand,
}

impl<'a> Scope<'a> {
    pub(super) fn new(reader: &'a mut Reader, prefix: String, index: usize) -> Self {
        let block_input = Operand { of: Activations::Residual, start: 0, width: reader.config.hidden };
        Self { reader, prefix, index, layer: Layer::default(), requests: Vec::new(), block_input }
    }

    pub(super) fn finish(mut self) -> Layer {
        if let Some(routed) = &self.layer.routed {
            // The experts may still be at work when the last instruction runs.
            self.requests[routed.input].note_use(self.layer.instructions.len());
        }
        self.layer.scratch = scratch::share_buffers(&self.requests);
        self.layer
    }

    /// Takes later tensors from under another prefix.
    pub(super) fn set_prefix(&mut self, prefix: String) {
        self.prefix = prefix;
    }

    pub(super) fn config(&self) -> &Config {
        &self.reader.config
    }

    /// This layer's heads, window and rope.
    pub(super) fn shape(&self) -> &LayerShape {
        &self.config().layer_shapes[self.index]
    }

    pub(super) fn is_gguf(&self) -> bool {
        self.reader.is_gguf
    }

    pub(super) fn kv_types(&self) -> [DType; 2] {
        self.reader.kv_types
    }

    /// What the next block reads: the result of the latest [`norm`](Self::norm).
    pub(super) fn block_input(&self) -> Operand {
        self.block_input
    }

    pub(super) fn set_block_input(&mut self, input: Operand) {
        self.block_input = input;
    }

    /// What a block adds its result to.
    pub(super) fn residual(&self) -> Operand {
        Operand { of: Activations::Residual, start: 0, width: self.config().hidden }
    }

    /// Room for an intermediate result of `width` floats a token. It lasts from its first use to its last.
    pub(super) fn scratch(&mut self, width: usize) -> Operand {
        self.requests.push(Request::new(width));
        Operand { of: Activations::Scratch(self.requests.len() - 1), start: 0, width }
    }

    /// Gives each sequence a KV cache in this layer, and returns its index.
    pub(super) fn kv_cache(&mut self, shape: KvCache) -> usize {
        self.layer.memory.kv_caches.push(shape);
        self.layer.memory.kv_caches.len() - 1
    }

    /// Gives each sequence a recurrent state in this layer, and returns its index.
    pub(super) fn recurrent_state(&mut self, state: RecurrentState) -> usize {
        self.layer.memory.recurrent.push(state);
        self.layer.memory.recurrent.len() - 1
    }

    /// Gives each sequence room for an indexer's keys in this layer.
    pub(super) fn keep_index_keys(&mut self, indexer: Indexer) {
        self.layer.memory.indexer = Some(indexer);
    }

    /// Has the host look each token's n-grams up in a table, and returns their rows.
    pub(super) fn look_up(&mut self, table: NgramWeights) -> Operand {
        let rows = Operand { of: Activations::NgramRows, start: 0, width: table.width() };
        self.reader.ngrams = Some(table);
        rows
    }

    /// The index of this layer's rope, if it has one.
    pub(super) fn rope(&mut self) -> Option<usize> {
        self.rope_lagging_by(0)
    }

    /// The same for the position `lag` before each token's. Layers that rotate alike share one, so that a step works its
    /// angles out once.
    pub(super) fn rope_lagging_by(&mut self, lag: usize) -> Option<usize> {
        let rotation = Rotation { rope: self.shape().rope.clone(), lag };
        if rotation.rope.frequencies.is_empty() {
            return None;
        }
        let ropes = &mut self.reader.ropes;
        if !ropes.contains(&rotation) {
            ropes.push(rotation.clone());
        }
        ropes.iter().position(|known| *known == rotation)
    }

    pub(super) fn vector(&mut self, values: Vec<f32>) -> VectorIndex {
        self.layer.vectors.push(values);
        self.layer.vectors.len() - 1
    }

    pub(super) fn push(&mut self, instruction: Instruction) {
        for operand in instruction.operands() {
            if let Activations::Scratch(piece) = operand.of {
                self.requests[piece].note_use(self.layer.instructions.len());
            }
        }
        if let Some(recurrence) = instruction.recurrence() {
            self.layer.memory.recurrent[recurrence.state].input_floats = recurrence.kept_width();
        }
        self.layer.instructions.push(instruction);
    }

    /// Adds routed experts of the block's input to the residual stream. Their router must have been pushed.
    pub(super) fn push_experts(&mut self, experts: Experts, scale: f32) -> Result<()> {
        let Activations::Scratch(input) = self.block_input.of else {
            return Err(Error::Unsupported("routed experts need a norm before them, and this family has none".into()));
        };
        let instructions_before = self.layer.instructions.len();
        self.layer.routed = Some(Routed { experts, input, scale, instructions_before });
        Ok(())
    }

    /// Normalises the residual stream for the block that comes next.
    pub(super) fn norm(&mut self, names: Names) -> Result<()> {
        let hidden = self.config().hidden;
        let weight = self.norm_weight(names, hidden)?;
        self.block_input = self.norm_of_streams(weight, hidden);
        Ok(())
    }

    pub(super) fn norm_in_place(&mut self, operand: Operand, weight: Vec<f32>, span: usize, epsilon: f32) {
        let weight = self.vector(weight);
        self.push(Instruction::Norm { input: operand, weight, span, epsilon, output: operand });
    }

    /// Returns `activation(gate, up)`.
    pub(super) fn gate(&mut self, gate: Operand, up: Operand, activation: Activation) -> Operand {
        let output = self.scratch(up.width);
        self.push(Instruction::Gate { gate, up, activation, output });
        output
    }

    /// Returns the weights' products with the input, side by side.
    pub(super) fn product(&mut self, input: Operand, weights: Vec<Weight>) -> Operand {
        let output = self.scratch(weights.iter().map(|weight| weight.rows).sum());
        self.product_into(input, weights, output);
        output
    }

    /// An instruction has one scale, so it takes another wherever the weights' scales change.
    pub(super) fn product_into(&mut self, input: Operand, weights: Vec<Weight>, output: Operand) {
        let mut start = output.start;
        for alike in weights.chunk_by(|above, below| above.scale == below.scale) {
            let output = Operand { start, width: alike.iter().map(|weight| weight.rows).sum(), ..output };
            let scale = alike[0].scale * self.scale_into(output);
            self.push(Instruction::Product { input, weights: self.layer.products.len(), scale, output });
            self.layer.products.push(alike.to_vec());
            start += output.width;
        }
    }

    /// Multiplies each run of `input`'s columns by the same matrix, and puts the products side by side.
    pub(super) fn product_of_each_into(&mut self, input: Operand, weight: Weight, output: Operand) {
        let weights = self.layer.products.len();
        for run in 0..input.width / weight.cols {
            let input = Operand { start: input.start + run * weight.cols, width: weight.cols, ..input };
            let output = Operand { start: output.start + run * weight.rows, width: weight.rows, ..output };
            self.push(Instruction::Product { input, weights, scale: weight.scale, output });
        }
        self.layer.products.push(vec![weight]);
    }

    /// Some families scale all that a block adds to the residual stream.
    fn scale_into(&self, output: Operand) -> f32 {
        if output.of == Activations::Residual { self.config().residual_scale } else { 1.0 }
    }

    /// Returns the projections of the input, side by side, with any biases that the file has for them.
    pub(super) fn linear(&mut self, input: Operand, projections: &[Projection]) -> Result<Operand> {
        let output = self.scratch(projections.iter().map(|projection| projection.rows).sum());
        self.linear_into(input, projections, output)?;
        Ok(output)
    }

    /// Ends a block, by projecting its result onto the residual stream.
    pub(super) fn add_to_residual(&mut self, input: Operand, names: Names) -> Result<()> {
        let projection = Projection { names, rows: self.config().hidden };
        self.linear_into(input, &[projection], self.residual())
    }

    pub(super) fn linear_into(&mut self, input: Operand, projections: &[Projection], output: Operand) -> Result<()> {
        let mut weights = Vec::new();
        for projection in projections {
            weights.push(self.weight(projection.names, &[projection.rows, input.width])?);
        }
        self.product_into(input, weights, output);
        self.add_biases(projections, output)
    }

    /// Adds the biases of the projections that stand side by side in `output`, in one instruction.
    pub(super) fn add_biases(&mut self, projections: &[Projection], output: Operand) -> Result<()> {
        let scale = self.scale_into(output);
        let mut joined = Vec::new();
        let mut start = 0;
        for projection in projections {
            if let Some(bias) = self.bias(projection.names, &[projection.rows])? {
                // Zeros stand for the projections before it that have no bias.
                joined.resize(start, 0.0);
                joined.extend(bias.iter().map(|bias| bias * scale));
            }
            start += projection.rows;
        }
        if !joined.is_empty() {
            let output = output.first(joined.len());
            let bias = self.vector(joined);
            self.push(Instruction::Bias { bias, output });
        }
        Ok(())
    }
}
