//! The convolution and the delta rule of a gated delta net.

use std::ops::Range;

use hotseat_backend_api::op::{Convolve, DeltaHeads, DeltaRule, GROUP_TOKENS};
use hotseat_backend_api::{DType, Result};

use super::Executor;
use super::rowwise::{dot, faded, sigmoid, sum_of_squares};
use crate::activations::at_least;
use crate::kernels::{BlockProduct, Kernels};
use crate::pool::{Bands, Cell, Cells, Grid, GridMut, Scratch};

/// A prompt's tokens that share one pass over a head's state. The work within a chunk grows with its square.
const CHUNK: usize = 16;

pub(crate) fn convolve(
    executor: &mut Executor,
    op: &Convolve,
    input: Grid<f32>,
    weight: &[f32],
    state: &mut [f32],
    output: GridMut<f32>,
) -> Result<()> {
    let (kernels, width, earlier) = (executor.kernels, input.width, op.taps() - 1);
    if op.fresh {
        state.fill(0.0);
    }
    let before = Grid::dense(&*state, earlier, width);
    executor.pool.for_each_cell(output, Bands::Every(1), width, |mut cell, _| {
        let token = cell.band;
        let input_of = |tap: usize| match (token + tap).checked_sub(earlier) {
            Some(row) => input.row(row),
            None => before.row(token + tap),
        };
        kernels.convolve(&input_of, weight, cell.row(token));
    })?;
    let kept = earlier.saturating_sub(input.rows);
    state.copy_within((earlier - kept) * width.., 0);
    for (at, row) in state.chunks_exact_mut(width).enumerate().skip(kept) {
        row.copy_from_slice(input.row(input.rows + at - earlier));
    }
    Ok(())
}

pub(crate) fn delta_rule(
    executor: &mut Executor,
    op: &DeltaRule,
    [qkv, gates]: [Grid<f32>; 2],
    decay: &[f32],
    state: &mut [f32],
    output: GridMut<f32>,
) -> Result<()> {
    let heads = op.heads;
    let rule = Rule { inputs: HeadInputs { kernels: executor.kernels, heads, qkv }, gates, decay };
    for_each_head(executor, heads, state, output, |head, state, mut cell, scratch| {
        if op.fresh {
            state.fill(0.0);
        }
        if qkv.rows <= GROUP_TOKENS {
            for token in 0..qkv.rows {
                rule.step(head, token, state, cell.row(token), scratch);
            }
            return;
        }
        for first in (0..qkv.rows).step_by(CHUNK) {
            let results = rule.chunk(head, first..qkv.rows.min(first + CHUNK), state, scratch);
            (first..)
                .zip(results.chunks_exact(heads.value_dim))
                .for_each(|(token, row)| cell.row(token).copy_from_slice(row));
        }
    })
}

/// Runs a task for each value head, which is given the head's number, its matrix and its columns of the output.
pub(super) fn for_each_head(
    executor: &mut Executor,
    heads: DeltaHeads,
    states: &mut [f32],
    output: GridMut<f32>,
    work: impl Fn(usize, &mut [f32], Cell<f32>, &mut Scratch) + Sync,
) -> Result<()> {
    let floats = heads.key_dim * heads.value_dim;
    let states =
        Cells { output: GridMut::dense(states, heads.value_heads, floats), bands: Bands::Every(1), columns: floats };
    let results = Cells { bands: Bands::Every(output.rows()), output, columns: heads.value_dim };
    executor.pool.for_each_cell_of_both(states, results, |mut state, results, scratch| {
        let head = state.band;
        work(head, state.row(head), results, scratch);
    })
}

/// The queries, keys and values of a delta rule's tokens.
#[derive(Clone, Copy)]
pub(super) struct HeadInputs<'a> {
    pub(super) kernels: &'a dyn Kernels,
    pub(super) heads: DeltaHeads,
    pub(super) qkv: Grid<'a, f32>,
}

impl HeadInputs<'_> {
    /// Writes a token's key at unit length, and its query at the length that scales the result.
    pub(super) fn normalise(&self, head: usize, token: usize, key: &mut [f32], query: &mut [f32]) {
        let heads = self.heads;
        let dim = heads.key_dim;
        let scale_to = |length: f32, index: usize, out: &mut [f32]| {
            out.copy_from_slice(&self.qkv.row(token)[index * dim..][..dim]);
            self.kernels.scale_row(out, length / (sum_of_squares(out) + DeltaRule::EPSILON).sqrt());
        };
        scale_to(1.0, heads.key_heads + heads.key_head(head), key);
        scale_to((dim as f32).sqrt().recip(), heads.key_head(head), query);
    }

    pub(super) fn value(&self, head: usize, token: usize) -> &[f32] {
        let heads = self.heads;
        &self.qkv.row(token)[2 * heads.key_heads * heads.key_dim + head * heads.value_dim..][..heads.value_dim]
    }
}

/// What one token does to one head's state.
struct Gates {
    /// The share of the state that is left after fading.
    kept: f32,
    /// How far the state is corrected towards the token's value.
    strength: f32,
}

struct Rule<'a> {
    inputs: HeadInputs<'a>,
    gates: Grid<'a, f32>,
    decay: &'a [f32],
}

impl Rule<'_> {
    /// `sums += factors · block`, or `=`. The block's rows are `width` long, and the factors' lie `stride` apart.
    fn multiply(
        &self,
        (factors, stride): (&[f32], usize),
        (block, width): (&[f32], usize),
        accumulate: bool,
        sums: &mut [f32],
    ) {
        let block = bytemuck::cast_slice(block);
        self.inputs.kernels.block_product(
            &BlockProduct {
                factors,
                factor_stride: stride,
                block,
                block_stride: width,
                dtype: DType::F32,
                width,
                accumulate,
            },
            sums,
        );
    }

    fn gates(&self, head: usize, token: usize) -> Gates {
        let gates = self.gates.row(token);
        let count = self.inputs.heads.value_heads;
        let opening = gates[count + head] + self.decay[count + head];
        let softplus = opening.max(0.0) + (-opening.abs()).exp().ln_1p();
        Gates { kept: faded(self.decay[head] * softplus), strength: sigmoid(gates[head]) }
    }

    /// Takes one head through one token, so that the result is the same however many tokens the operation has.
    ///
    /// The state is read once, for the key and the query together, and then updated. What the query would read from
    /// the new state is what it read from the old one, faded, plus `(query · key) × update`.
    fn step(&self, head: usize, token: usize, state: &mut [f32], out: &mut [f32], scratch: &mut Scratch) {
        let kernels = self.inputs.kernels;
        let dim = self.inputs.heads.key_dim;
        let width = self.inputs.heads.value_dim;
        let [units, sums, ..] = &mut scratch.floats;
        let units = at_least(units, 2 * dim);
        let (key, query) = units.split_at_mut(dim);
        self.inputs.normalise(head, token, key, query);
        let sums = at_least(sums, 2 * width);
        self.multiply((units, dim), (state, width), false, sums);

        let (key, query) = units.split_at(dim);
        let (update, read) = sums.split_at_mut(width);
        let Gates { kept, strength } = self.gates(head, token);
        kernels.scale_row(update, -strength * kept);
        kernels.add_scaled(update, strength, self.inputs.value(head, token));
        kernels.fade_and_add_outer(state, kept, key, update);

        out.copy_from_slice(read);
        kernels.scale_row(out, kept);
        kernels.add_scaled(out, dot(query, key), update);
    }

    /// Takes one head through some tokens, and returns their results.
    ///
    /// The state after token `t` is the first state, faded, plus each earlier `key ⊗ update`, faded. So the state is
    /// read once for all the tokens, their effects on each other are found from the products of their keys, and the
    /// state is written once.
    fn chunk<'s>(&self, head: usize, tokens: Range<usize>, state: &mut [f32], scratch: &'s mut Scratch) -> &'s [f32] {
        let (heads, kernels, len) = (self.inputs.heads, self.inputs.kernels, tokens.len());
        let (dim, width, [units, transposed, sums, overlaps]) = (heads.key_dim, heads.value_dim, &mut scratch.floats);
        // The keys, and then the queries.
        let units = at_least(units, 2 * len * dim);
        let (keys, queries) = units.split_at_mut(len * dim);
        for (token, (key, query)) in tokens.clone().zip(keys.chunks_exact_mut(dim).zip(queries.chunks_exact_mut(dim))) {
            self.inputs.normalise(head, token, key, query);
        }
        let transposed = at_least(transposed, dim * CHUNK);
        for (token, key) in units.chunks_exact(dim).take(len).enumerate() {
            transposed.chunks_exact_mut(CHUNK).zip(key).for_each(|(row, &value)| row[token] = value);
        }
        let (sums, overlaps) = (at_least(sums, 2 * len * width), at_least(overlaps, 2 * len * CHUNK));
        self.multiply((units, dim), (state, width), false, sums);
        self.multiply((units, dim), (transposed, CHUNK), false, overlaps);

        let ((updates, results), (by_keys, by_queries)) =
            (sums.split_at_mut(len * width), overlaps.split_at_mut(len * CHUNK));
        // How much is left of the first state, and of each token's update.
        let (mut left, mut shares) = (1.0, [0.0; CHUNK]);
        for (at, token) in tokens.enumerate() {
            let Gates { kept, strength } = self.gates(head, token);
            let fade = |share: f32| if share * kept < 1e-18 { 0.0 } else { share * kept };
            (left, shares, shares[at]) = (fade(left), shares.map(fade), 1.0);
            for overlaps in [&mut *by_keys, &mut *by_queries] {
                overlaps[at * CHUNK..][..CHUNK].iter_mut().zip(shares).for_each(|(overlap, share)| *overlap *= share);
            }
            let (earlier, rest) = updates.split_at_mut(at * width);
            let update = &mut rest[..width];
            kernels.scale_row(update, left);
            self.multiply((&by_keys[at * CHUNK..], CHUNK), (earlier, width), true, update);
            kernels.scale_row(update, -strength);
            kernels.add_scaled(update, strength, self.inputs.value(head, token));
            kernels.scale_row(&mut results[at * width..][..width], left);
        }
        self.multiply((by_queries, CHUNK), (updates, width), true, results);
        updates.chunks_exact_mut(width).zip(shares).for_each(|(update, share)| kernels.scale_row(update, share));
        kernels.scale_row(state, left);
        self.multiply((transposed, CHUNK), (updates, width), true, state);
        results
    }
}
