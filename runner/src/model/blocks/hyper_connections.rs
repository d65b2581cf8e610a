//! Several residual streams (hyper-connections): making a block's input from them, and writing its result back.
//!
//! Reading returns a [`WriteBack`], since one product makes the logits for both.

use hotseat_backend_api::op::{Activation, Sinkhorn};

use crate::model::instruction::StreamLogits;
use crate::model::scope::{Names, Scope};
use crate::model::{Instruction, Operand, Weight};
use crate::{Error, Result};

/// How a block's result will be shared among the streams.
#[must_use]
pub(in crate::model) struct WriteBack {
    logits: Operand,
    /// A factor for each logit, and then a bias for each.
    affine: Vec<f32>,
    mixing: Option<Sinkhorn>,
}

/// The names of a gated connection's tensors, from what they start with in each format.
struct GatedNames<'a>(Names<'a>);

impl GatedNames<'_> {
    fn of(&self, in_gguf: &str, in_safetensors: &str) -> [String; 2] {
        let (gguf_start, safetensors_start) = self.0;
        [format!("{gguf_start}_{in_gguf}"), format!("{safetensors_start}.{in_safetensors}")]
    }
}

fn names([in_gguf, in_safetensors]: &[String; 2]) -> Names<'_> {
    (in_gguf, in_safetensors)
}

impl Scope<'_> {
    /// The block's input is the mean of the normalised streams, each element gated by a network of low rank.
    pub(in crate::model) fn gate_streams(&mut self, start: Names) -> Result<WriteBack> {
        let tensors = GatedNames(start);
        let count = self.stream_count();
        let width = self.streams().width;
        let rank = self.dimension(names(&tensors.of("up", "input_mix_weight_up")), 1);
        // Later converters join the two matrices.
        let joined = tensors.of("down_inject", "down_inject");
        let weights = if self.has(names(&joined)) {
            vec![self.weight(names(&joined), &[rank + count, width])?]
        } else {
            vec![
                self.weight(names(&tensors.of("down", "input_mix_weight_down")), &[rank, width])?,
                self.weight(names(&tensors.of("inject", "block_inject_weight")), &[count, width])?,
            ]
        };
        let [_, logits] = self.gate_streams_with(&tensors, weights, rank)?.split([rank, count]);
        Ok(WriteBack { logits, affine: [vec![1.0; count], vec![0.0; count]].concat(), mixing: None })
    }

    /// As [`gate_streams`](Self::gate_streams), for the output, which writes nothing back.
    pub(in crate::model) fn gate_streams_for_output(&mut self, start: Names) -> Result<()> {
        let tensors = GatedNames(start);
        let width = self.streams().width;
        let rank = self.dimension(names(&tensors.of("up", "input_mix_weight_up")), 1);
        let down = self.weight(names(&tensors.of("down", "input_mix_weight_down")), &[rank, width])?;
        self.gate_streams_with(&tensors, vec![down], rank).map(drop)
    }

    /// Returns the normalised streams' product with `weights`, whose first `rank` rows feed the gates.
    fn gate_streams_with(&mut self, tensors: &GatedNames, weights: Vec<Weight>, rank: usize) -> Result<Operand> {
        let hidden = self.config().hidden;
        let count = self.stream_count();
        let norm = self.norm_weight(names(&tensors.of("norm", "hc_norm")), count * hidden)?;
        let streams = self.norm_of_streams(norm, hidden);

        let product = self.carried_scratch(weights.iter().map(|weight| weight.rows).sum());
        // The model divides both the gates' input and the logits for writing back by the number of streams.
        let weights = weights.iter().map(|weight| weight.scaled((count as f32).recip())).collect();
        self.product_into(streams, weights, product);
        // A value that is gated by its own sigmoid is its SiLU.
        let low_rank = product.first(rank);
        let activated = self.gate(low_rank, low_rank, Activation::Sigmoid);
        let up = self.weight(names(&tensors.of("up", "input_mix_weight_up")), &[streams.width, rank])?;
        let gates = self.product(activated, vec![up]);

        let output = self.scratch(hidden);
        self.push(Instruction::GateStreams { streams, gates, output });
        self.set_block_input(output);
        Ok(product)
    }

    /// The block's input is a weighted sum of the streams, through `norm`. Afterwards the streams are mixed.
    pub(in crate::model) fn weigh_streams(&mut self, start: &str, norm: Names) -> Result<WriteBack> {
        let Some(mixing) = self.config().streams.and_then(|streams| streams.mixing) else {
            return Err(Error::Unsupported("the model's streams are mixed, but it has no settings for that".into()));
        };
        let count = self.stream_count();
        let width = self.streams().width;
        // The logits are for the weights in the sum, the shares of the result, and the mix.
        let parts = [count, count, count * count];
        let total = parts.iter().sum();
        let [matrix, biases, scales] = ["fn", "base", "scale"].map(|name| format!("{start}_{name}"));
        let matrix = self.weight((&matrix, &matrix), &[total, width])?;
        let biases = self.values((&biases, &biases), &[total])?;
        let scales = self.values((&scales, &scales), &[parts.len()])?;
        let factors: Vec<f32> = scales.iter().zip(parts).flat_map(|(&scale, len)| vec![scale; len]).collect();

        let normed = self.norm_of_streams(vec![1.0; width], width);
        let logits = self.carried_scratch(total);
        self.product_into(normed, vec![matrix], logits);
        let [to_read, to_write] = logits.split([count, total - count]);
        self.weigh_by(to_read, [&factors[..count], &biases[..count]].concat(), mixing.epsilon, norm)?;
        Ok(WriteBack { logits: to_write, affine: [&factors[count..], &biases[count..]].concat(), mixing: Some(mixing) })
    }

    /// The output reads the plain mean of the streams, through `norm`.
    pub(in crate::model) fn average_streams(&mut self, norm: Names) -> Result<()> {
        let count = self.stream_count();
        // With factors of zero the logits count for nothing, and the sigmoid of this bias is 1 / count.
        let bias = -((count - 1) as f32).ln();
        let ignored = self.carried_scratch(count);
        self.weigh_by(ignored, [vec![0.0; count], vec![bias; count]].concat(), 0.0, norm)
    }

    fn weigh_by(&mut self, raw: Operand, affine: Vec<f32>, floor: f32, norm: Names) -> Result<()> {
        let hidden = self.config().hidden;
        let logits = StreamLogits { raw, affine: self.vector(affine) };
        let weight = self.norm_weight(norm, hidden)?;
        let weight = self.vector(weight);
        let streams = self.streams();
        let epsilon = self.config().norm_epsilon;
        let output = self.scratch(hidden);
        self.push(Instruction::WeighStreams { streams, logits, floor, weight, epsilon, output });
        self.set_block_input(output);
        Ok(())
    }

    /// Adds the result of the block that has just ended to the streams.
    pub(in crate::model) fn write_streams(&mut self, WriteBack { logits, affine, mixing }: WriteBack) {
        let logits = StreamLogits { raw: logits, affine: self.vector(affine) };
        let streams = self.streams();
        self.push(Instruction::WriteStreams { addend: self.residual(), logits, mixing, streams, next: None });
    }

    /// The same after an FFN, whose experts are still at work.
    pub(in crate::model) fn write_streams_later(&mut self, write_back: WriteBack) {
        self.defer(|scope| scope.write_streams(write_back));
    }
}
