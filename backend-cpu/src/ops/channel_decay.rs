//! The delta rule whose memory fades channel by channel.
//!
//! Every token is a step of its own, in a prompt too, so no result depends on how a sequence is cut into operations.

use hotseat_backend_api::op::ChannelDeltaRule;
use hotseat_backend_api::{DType, Result};

use super::Executor;
use super::recurrent::{HeadInputs, for_each_head};
use super::rowwise::{dot, sigmoid};
use crate::activations::at_least;
use crate::buffers::Buffers;
use crate::kernels::{BlockProduct, ChannelDecay};
use crate::pool::{Grid, GridMut, Scratch};

pub(crate) fn delta_rule(executor: &mut Executor, buffers: &Buffers, op: &ChannelDeltaRule) -> Result<()> {
    let inputs = [op.qkv, op.write_gates, op.forget_gates, op.decay].map(|view| buffers.rows(view));
    let [qkv, write_gates, forget_gates, decay] = inputs.each_ref().map(|rows| rows.grid());
    let (rates, biases) = decay.row(0).split_at(op.heads.value_heads);
    let inputs = HeadInputs { kernels: executor.kernels, heads: op.heads, qkv };
    let rule = Rule { inputs, write_gates, forget_gates, rates, biases, least_log: op.least_log };

    let states = &mut buffers.write(op.state)[op.state.row(0)];
    let mut output = buffers.write(op.output);
    for_each_head(executor, op.heads, states, GridMut::of(&mut output, op.output), |head, state, mut cell, scratch| {
        if op.fresh {
            state.fill(0.0);
        }
        for token in 0..qkv.rows {
            rule.step(head, token, state, cell.row(token), scratch);
        }
    })
}

struct Rule<'a> {
    inputs: HeadInputs<'a>,
    write_gates: Grid<'a, f32>,
    forget_gates: Grid<'a, f32>,
    rates: &'a [f32],
    biases: &'a [f32],
    least_log: f32,
}

impl Rule<'_> {
    /// Takes one head through one token.
    ///
    /// Fading a channel of the state is the same as fading that channel of what reads it. So the old state is read once,
    /// by the faded key and the faded query together, and then faded and updated in one pass.
    fn step(&self, head: usize, token: usize, state: &mut [f32], out: &mut [f32], scratch: &mut Scratch) {
        let HeadInputs { kernels, heads, .. } = self.inputs;
        let dim = heads.key_dim;
        let width = heads.value_dim;
        let [units, kept, readers, sums] = &mut scratch.floats;
        let (key, query) = at_least(units, 2 * dim).split_at_mut(dim);
        self.inputs.normalise(head, token, key, query);

        let channels = head * dim..(head + 1) * dim;
        let decay = ChannelDecay {
            gates: &self.forget_gates.row(token)[channels.clone()],
            biases: &self.biases[channels],
            rate: self.rates[head],
            least_log: self.least_log,
        };
        let kept = at_least(kept, dim);
        kernels.channels_kept(&decay, kept);
        let readers = at_least(readers, 2 * dim);
        for (reader, unit) in readers.chunks_exact_mut(dim).zip([&*key, &*query]) {
            for ((reader, unit), kept) in reader.iter_mut().zip(unit).zip(&*kept) {
                *reader = unit * kept;
            }
        }

        let product = BlockProduct {
            factors: readers,
            factor_stride: dim,
            block: bytemuck::cast_slice(state),
            block_stride: width,
            dtype: DType::F32,
            width,
            accumulate: false,
        };
        let sums = at_least(sums, 2 * width);
        kernels.block_product(&product, sums);
        let (update, read) = sums.split_at_mut(width);
        let strength = sigmoid(self.write_gates.row(token)[head]);
        kernels.scale_row(update, -strength);
        kernels.add_scaled(update, strength, self.inputs.value(head, token));
        kernels.fade_rows_and_add_outer(state, kept, key, update);

        out.copy_from_slice(read);
        kernels.add_scaled(out, dot(query, key), update);
    }
}
