//! Choosing the pools that score highest.
//!
//! Scoring is cut by keys as well as by tokens, so one token spreads over every thread. It gives each pool a *rank*: an
//! integer that orders as its score does. Then each token's best are found in one pass over its ranks.

use std::cmp::Reverse;
use std::ops::Range;

use hotseat_backend_api::op::{ChoosePools, RopePairs};
use hotseat_backend_api::{DType, Result};

use crate::activations::at_least;
use crate::buffers::Buffers;
use crate::kernels::{Dots, KV_BLOCK, Kernels};
use crate::ops::Executor;
use crate::pool::{Bands, Grid, GridMut, Pool, Ranked};

/// The most ranks that are held at once, unless one token has more. A prompt is taken in batches that fit.
const MOST_RANKS: usize = 1 << 22;
/// The keys in a task.
const STRIP_KEYS: usize = 4 * KV_BLOCK;
/// The queries (tokens × heads) in a task, which share one pass over its keys.
const BAND_QUERIES: usize = 128;

/// Memory that is kept from call to call.
#[derive(Default)]
pub(crate) struct ChoiceScratch {
    /// A batch's queries, rotated.
    queries: Vec<f32>,
    /// For each token of a batch, the rank of each pool.
    ranks: Vec<i32>,
}

impl ChoiceScratch {
    pub(crate) fn choose(&mut self, executor: &mut Executor, buffers: &Buffers, op: &ChoosePools) -> Result<()> {
        let tokens = op.output.rows;
        let batch = (MOST_RANKS / op.candidates(tokens - 1)).max(1);
        for first in (0..tokens).step_by(batch) {
            self.choose_batch(executor, buffers, &for_tokens(op, first..tokens.min(first + batch)))?;
        }
        Ok(())
    }

    fn choose_batch(&mut self, executor: &mut Executor, buffers: &Buffers, op: &ChoosePools) -> Result<()> {
        let tokens = op.output.rows;
        let queries = at_least(&mut self.queries, op.queries.floats());
        rotate(executor, buffers, op, GridMut::dense(queries, tokens, op.queries.width))?;

        let head_weights = op.head_weights.map(|weights| buffers.rows(weights));
        let keys = buffers.read(op.keys);
        let scoring = Scoring {
            kernels: executor.kernels,
            op,
            queries,
            head_weights: head_weights.as_ref().map(|weights| weights.grid()),
            keys: &keys,
        };
        let width = op.candidates(tokens - 1).next_multiple_of(KV_BLOCK);
        let ranks = at_least(&mut self.ranks, tokens * width);
        scoring.rank(&mut executor.pool, GridMut::dense(ranks, tokens, width))?;

        let ranks = Grid::dense(ranks, tokens, width);
        let mut output = buffers.write(op.output);
        let output = GridMut::of(&mut output, op.output);
        executor.pool.for_each_cell(output, Bands::Every(1), op.output.width, |mut cell, scratch| {
            let token = cell.band;
            select(&ranks.row(token)[..op.candidates(token)], &mut scratch.ranked, cell.row(token));
        })
    }
}

/// The same operation for only some of its tokens.
fn for_tokens(op: &ChoosePools, tokens: Range<usize>) -> ChoosePools {
    let mut part = *op;
    part.position += tokens.start;
    part.queries = op.queries.slice_rows(tokens.clone());
    part.rotation = op.rotation.map(|view| view.slice_rows(tokens.clone()));
    part.head_weights = op.head_weights.map(|view| view.slice_rows(tokens.clone()));
    part.output = op.output.slice_rows(tokens);
    part
}

fn rotate(executor: &mut Executor, buffers: &Buffers, op: &ChoosePools, rotated: GridMut<f32>) -> Result<()> {
    let kernels = executor.kernels;
    let no_rotation = op.queries.slice_columns(0..0);
    let inputs = [op.queries, op.rotation.unwrap_or(no_rotation)].map(|view| buffers.rows(view));
    let [queries, rotation] = inputs.each_ref().map(|rows| rows.grid());
    let dim = op.keys.width;
    executor.for_each_row(rotated, |token, out| {
        for (query, out) in queries.row(token).chunks_exact(dim).zip(out.chunks_exact_mut(dim)) {
            kernels.rotate(query, rotation.row(token), RopePairs::Halves, 1.0, out);
        }
    })
}

/// What scores are made from.
struct Scoring<'a> {
    kernels: &'a dyn Kernels,
    op: &'a ChoosePools,
    /// Rotated, and without gaps.
    queries: &'a [f32],
    head_weights: Option<Grid<'a, f32>>,
    /// The whole of the keys' buffer.
    keys: &'a [f32],
}

impl Scoring<'_> {
    /// Fills each token's row of `ranks`, at least as far as its complete pools go.
    fn rank(&self, pool: &mut Pool, ranks: GridMut<i32>) -> Result<()> {
        let Self { kernels, op, .. } = *self;
        let heads = op.heads();
        let band = Bands::Every((BAND_QUERIES / heads).max(1));
        pool.for_each_cell(ranks, band, STRIP_KEYS, |mut cell, scratch| {
            let tokens = cell.rows.clone();
            let keys = cell.columns.start..cell.columns.end.min(op.candidates(tokens.end - 1));
            let matches = at_least(&mut scratch.floats[0], tokens.len() * heads * KV_BLOCK).as_chunks_mut().0;
            for (block, first) in keys.clone().step_by(KV_BLOCK).enumerate() {
                let dots = Dots {
                    queries: &self.queries[tokens.start * op.queries.width..],
                    keys: bytemuck::cast_slice(&self.keys[op.keys.row(first).start..]),
                    dtype: DType::F32,
                    count: KV_BLOCK.min(keys.end - first),
                    key_stride: op.keys.stride,
                    width: op.keys.width,
                };
                kernels.dots(&dots, matches);
                for (token, matches) in tokens.clone().zip(matches.chunks_exact(heads)) {
                    let weights = self.head_weights.map(|weights| weights.row(token));
                    kernels.rank(matches, weights, &mut cell.row(token).as_chunks_mut().0[block]);
                }
            }
        })
    }
}

/// Writes the numbers of the pools with the highest ranks, in ascending order. On a tie the earlier pool wins.
///
/// `kept` collects up to twice as many as are wanted, and then drops the worse half. Only a pool that beats the worst
/// of the better half can still be chosen, and soon few do.
fn select(ranks: &[i32], kept: &mut Vec<Ranked>, out: &mut [f32]) {
    /// The ranks that one branch passes over, if none of them is good enough.
    const RUN: usize = 16;
    let budget = out.len();
    let keep_best = |kept: &mut Vec<Ranked>| {
        let (_, worst, _) = kept.select_nth_unstable_by_key(budget - 1, |ranked| (Reverse(ranked.rank), ranked.index));
        let least_rank = worst.rank;
        kept.truncate(budget);
        least_rank
    };

    kept.clear();
    kept.extend((0..).zip(&ranks[..budget]).map(|(index, &rank)| Ranked { rank, index }));
    let mut least_rank = keep_best(kept);
    for (first, run) in (budget as u32..).step_by(RUN).zip(ranks[budget..].chunks(RUN)) {
        if !run.iter().fold(false, |any, &rank| any | (rank > least_rank)) {
            continue;
        }
        let candidates = (first..).zip(run).map(|(index, &rank)| Ranked { rank, index });
        kept.extend(candidates.filter(|ranked| ranked.rank > least_rank));
        if kept.len() >= 2 * budget {
            least_rank = keep_best(kept);
        }
    }
    keep_best(kept);

    kept.sort_unstable_by_key(|ranked| ranked.index);
    for (out, ranked) in out.iter_mut().zip(&*kept) {
        *out = ranked.index as f32;
    }
}
