//! Attention for a few tokens, which are too few to share among threads, so that the positions are shared instead.
//!
//! The positions are cut into *chunks* at fixed places. Each chunk has a softmax of its own, and they are joined in
//! [a fixed tree](super::partial). A task takes a *branch* of that tree, and the branches are joined afterwards. So the
//! number of tokens and of threads decides only who does a join, and never changes a bit of the result.

use std::ops::Range;

use hotseat_backend_api::Result;

use super::partial::{Partials, Weight};
use super::pass::Pass;
use crate::activations::at_least;
use crate::kernels::Softmax;
use crate::pool::{Bands, Grid, GridMut, Pool, Scratch};

/// The blocks in a chunk: the fewest that are worth a task, and enough that a join costs little beside them.
const CHUNK_BLOCKS: usize = 4;
/// The most query rows in a task: eight tokens of eight heads then read the cache once.
const MOST_ROWS: usize = 64;
/// The fewest query rows for which sparse attention gathers its positions once more.
const LEAST_SPARSE_ROWS: usize = 16;
/// With several tasks for each thread, a slow thread holds the others up only briefly.
const TASKS_PER_THREAD: usize = 4;
/// Partials of up to this many floats in all are joined by the calling thread, which spares a barrier.
const MOST_FLOATS_JOINED_ALONE: usize = 1 << 16;

/// How the work is cut. There is a task for each KV head, each band of its query rows and each branch, in that order.
struct Division {
    /// The query rows of one KV head.
    rows: usize,
    band_rows: usize,
    chunks: Range<usize>,
    /// The chunks in a whole branch: a power of two.
    branch_chunks: usize,
}

impl Division {
    fn new(kv_heads: usize, rows: usize, blocks: Range<usize>, threads: usize) -> Self {
        let bands = rows.div_ceil(MOST_ROWS);
        let chunks = blocks.start / CHUNK_BLOCKS..blocks.end.div_ceil(CHUNK_BLOCKS);
        let wanted_branches = (TASKS_PER_THREAD * threads).div_ceil(kv_heads * bands);
        let branch_chunks = 1 << (chunks.len() / wanted_branches).max(1).ilog2();
        Self { rows, band_rows: rows.div_ceil(bands), chunks, branch_chunks }
    }

    /// Cuts the rows finer, if there are fewer tasks than threads. Sparse attention has few chunks at any depth.
    fn spread(self, kv_heads: usize, threads: usize) -> Self {
        let wanted_bands = threads.div_ceil(kv_heads * self.branches().len());
        let band_rows = self.rows.div_ceil(wanted_bands).max(LEAST_SPARSE_ROWS).min(self.band_rows);
        Self { band_rows, ..self }
    }

    fn branches(&self) -> Range<usize> {
        self.chunks.start / self.branch_chunks..self.chunks.end.div_ceil(self.branch_chunks)
    }

    fn tasks_per_kv_head(&self) -> usize {
        self.rows.div_ceil(self.band_rows) * self.branches().len()
    }

    fn rows_of(&self, band: usize) -> Range<usize> {
        band * self.band_rows..self.rows.min((band + 1) * self.band_rows)
    }

    fn chunks_of(&self, branch: usize) -> Range<usize> {
        self.chunks.start.max(branch * self.branch_chunks)..self.chunks.end.min((branch + 1) * self.branch_chunks)
    }
}

/// `partials` is scratch memory for the tasks' results.
pub(super) fn attend(pool: &mut Pool, pass: &Pass, partials: &mut Vec<f32>, output: GridMut<f32>) -> Result<()> {
    let tokens = pass.qkv.rows;
    let rows = tokens * pass.group();
    let mut division = Division::new(pass.shape.kv_heads, rows, pass.blocks_seen(&(0..rows)), pool.threads());
    if pass.choice.is_some() {
        division = division.spread(pass.shape.kv_heads, pool.threads());
    }
    let tasks = pass.shape.kv_heads * division.tasks_per_kv_head();
    let width = partials_for(pass, division.band_rows).floats();
    let partials = at_least(partials, tasks * width);
    pool.for_each_cell(GridMut::dense(partials, tasks, width), Bands::Every(1), width, |mut cell, scratch| {
        let task = cell.band;
        run_branch(pass, &division, task, cell.row(task), scratch);
    })?;

    let value_dim = pass.shape.value_dim();
    let columns = if partials.len() <= MOST_FLOATS_JOINED_ALONE { output.width() } else { value_dim };
    let partials = Grid::dense(partials, tasks, width);
    pool.for_each_cell(output, Bands::Every(tokens), columns, |mut cell, scratch| {
        let first_head = cell.columns.start / value_dim;
        for token in 0..tokens {
            for (head, out) in (first_head..).zip(cell.row(token).chunks_exact_mut(value_dim)) {
                join_branches(pass, &division, partials, token, head, out, scratch);
            }
        }
    })
}

fn partials_for<'a>(pass: &Pass<'a>, rows: usize) -> Partials<'a> {
    Partials { kernels: pass.kernels, rows, value_dim: pass.shape.value_dim() }
}

/// Writes one task's partial.
fn run_branch(pass: &Pass, division: &Division, task: usize, out: &mut [f32], scratch: &mut Scratch) {
    let branches = division.branches();
    let kv_head = task / division.tasks_per_kv_head();
    let rows = division.rows_of(task % division.tasks_per_kv_head() / branches.len());
    let chunks = division.chunks_of(branches.start + task % branches.len());

    let partials = partials_for(pass, rows.len());
    let [floats, scores, widened, results] = &mut scratch.floats;
    let mut queries = pass.queries(kv_head, rows, [floats, scores, widened], &mut scratch.words);
    let spare_floats = partials.spare_floats(chunks.len());
    let (spare, running) = at_least(results, spare_floats + partials.rows * Softmax::FLOATS).split_at_mut(spare_floats);
    let running: &mut [Softmax] = bytemuck::cast_slice_mut(running);

    let mut run_chunk = |chunk: usize, partial: &mut [f32]| {
        let (sums, weights) = partials.split_mut(partial);
        running.fill(Softmax::EMPTY);
        pass.run(&mut queries, chunk * CHUNK_BLOCKS..(chunk + 1) * CHUNK_BLOCKS, running, sums);
        for (weight, softmax) in weights.iter_mut().zip(&*running) {
            *weight = Weight { reference: softmax.reference, total: softmax.total() };
        }
    };
    partials.join_all(chunks, &mut run_chunk, out, spare);
}

/// Writes the result of one query head of one token. `of_tasks` has a row for each task's partial.
fn join_branches(
    pass: &Pass,
    division: &Division,
    of_tasks: Grid<f32>,
    token: usize,
    head: usize,
    out: &mut [f32],
    scratch: &mut Scratch,
) {
    let branches = division.branches();
    let row = token * pass.group() + head % pass.group();
    let band = row / division.band_rows;
    let row_in_band = row % division.band_rows;
    let first_task = head / pass.group() * division.tasks_per_kv_head() + band * branches.len();

    let of_band = partials_for(pass, division.rows_of(band).len());
    let of_row = partials_for(pass, 1);
    let mut copy_row = |branch: usize, partial: &mut [f32]| {
        let (band_sums, band_weights) = of_band.split(of_tasks.row(first_task + branch - branches.start));
        let (sums, weights) = of_row.split_mut(partial);
        sums.copy_from_slice(&band_sums[row_in_band * of_row.value_dim..][..of_row.value_dim]);
        weights[0] = band_weights[row_in_band];
    };
    let room = at_least(&mut scratch.floats[0], of_row.floats() + of_row.spare_floats(branches.len()));
    let (joined, spare) = room.split_at_mut(of_row.floats());
    of_row.join_all(branches.clone(), &mut copy_row, joined, spare);

    let (sums, weights) = of_row.split(joined);
    // Adding to zero also drops the sign of a zero, which a hidden position could have flipped.
    out.fill(0.0);
    pass.kernels.add_scaled(out, weights[0].normaliser(pass.sinks.map(|sinks| sinks[head])), sums);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::KV_BLOCK;

    /// For one token with 2 KV heads, each of 8 query heads.
    fn tasks(depth: usize, threads: usize) -> usize {
        2 * Division::new(2, 8, 0..depth / KV_BLOCK, threads).tasks_per_kv_head()
    }

    #[test]
    fn tasks_feed_many_threads_and_do_not_grow_with_the_context() {
        assert_eq!([tasks(4096, 64), tasks(8192, 64), tasks(32_768, 64), tasks(262_144, 64)], [32, 64, 256, 256]);
        assert_eq!([tasks(256, 2), tasks(4096, 2), tasks(262_144, 2)], [2, 8, 8]);
    }
}
