//! The convolution and the delta rule of a gated delta net.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use hotseat_backend_api::op::{Convolve, DeltaRule};
use hotseat_backend_api::{DType, Result};

use super::Executor;
use super::rowwise::{sigmoid, sum_of_squares};
use crate::activations::at_least;
use crate::kernels::{BlockProduct, Kernels};
use crate::pool::{Bands, Grid, GridMut, Scratch};

/// Tokens that share one pass over a head's state. The work within a chunk grows with its square.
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
    let row = |at: usize| at.checked_sub(earlier).map_or_else(|| &state[at * width..][..width], |at| input.row(at));
    executor.for_each_row(output, |token, out| {
        kernels.convolve(&(token..=token + earlier).map(row).collect::<Vec<_>>(), weight, out)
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
    let (rule, heads) = (Rule { kernels: executor.kernels, op, qkv, gates, decay }, op.heads);
    let states: Vec<_> = state.chunks_exact_mut(heads.key_dim * heads.value_dim).map(Mutex::new).collect();
    executor.pool.for_each_cell(output, Bands::Every(qkv.rows), heads.value_dim, |mut cell, scratch| {
        let head = cell.columns.start / heads.value_dim;
        let mut state = states[head].lock().unwrap_or_else(PoisonError::into_inner);
        if op.fresh {
            state.fill(0.0);
        }
        for first in (0..qkv.rows).step_by(CHUNK) {
            let results = rule.chunk(head, first..qkv.rows.min(first + CHUNK), &mut state, scratch);
            (first..)
                .zip(results.chunks_exact(heads.value_dim))
                .for_each(|(token, row)| cell.row(token).copy_from_slice(row));
        }
    })
}

/// `eˣ`, but zero where slow subnormals would follow.
fn faded(x: f32) -> f32 {
    if x < -40.0 { 0.0 } else { x.exp() }
}

struct Rule<'a> {
    kernels: &'a dyn Kernels,
    op: &'a DeltaRule,
    qkv: Grid<'a, f32>,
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
        self.kernels.block_product(
            &BlockProduct { factors, factor_stride: stride, block, dtype: DType::F32, width, accumulate },
            sums,
        );
    }

    /// Takes one head through some tokens, and returns their results.
    ///
    /// The state after token `t` is the first state, faded, plus each earlier `key ⊗ update`, faded. So the state is
    /// read once for all the tokens, their effects on each other are found from the products of their keys, and the
    /// state is written once.
    fn chunk<'s>(&self, head: usize, tokens: Range<usize>, state: &mut [f32], scratch: &'s mut Scratch) -> &'s [f32] {
        let (heads, kernels, len) = (self.op.heads, self.kernels, tokens.len());
        let (dim, width, [units, transposed, sums, overlaps]) = (heads.key_dim, heads.value_dim, &mut scratch.floats);
        // The keys, and then the queries.
        let units = at_least(units, 2 * len * dim);
        for (row, unit) in units.chunks_exact_mut(dim).enumerate() {
            let (index, length) = if row < len { (heads.key_heads, 1.0) } else { (0, (dim as f32).sqrt().recip()) };
            unit.copy_from_slice(
                &self.qkv.row(tokens.start + row % len)[(index + heads.key_head(head)) * dim..][..dim],
            );
            kernels.scale_row(unit, length / (sum_of_squares(unit) + DeltaRule::EPSILON).sqrt());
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
            let (gates, count) = (self.gates.row(token), heads.value_heads);
            let opening = gates[count + head] + self.decay[count + head];
            let kept = faded(self.decay[head] * (opening.max(0.0) + (-opening.abs()).exp().ln_1p()));
            let fade = |share: f32| if share * kept < 1e-18 { 0.0 } else { share * kept };
            (left, shares, shares[at]) = (fade(left), shares.map(fade), 1.0);
            for overlaps in [&mut *by_keys, &mut *by_queries] {
                overlaps[at * CHUNK..][..CHUNK].iter_mut().zip(shares).for_each(|(overlap, share)| *overlap *= share);
            }
            let (earlier, rest) = updates.split_at_mut(at * width);
            let (update, strength) = (&mut rest[..width], sigmoid(gates[head]));
            kernels.scale_row(update, left);
            self.multiply((&by_keys[at * CHUNK..], CHUNK), (earlier, width), true, update);
            kernels.scale_row(update, -strength);
            kernels.add_scaled(update, strength, &self.qkv.row(token)[2 * heads.key_heads * dim + head * width..]);
            kernels.scale_row(&mut results[at * width..][..width], left);
        }
        self.multiply((by_queries, CHUNK), (updates, width), true, results);
        updates.chunks_exact_mut(width).zip(shares).for_each(|(update, share)| kernels.scale_row(update, share));
        kernels.scale_row(state, left);
        self.multiply((transposed, CHUNK), (updates, width), true, state);
        results
    }
}
