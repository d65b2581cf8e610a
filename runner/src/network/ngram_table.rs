//! Looking a token's n-grams up in their table, which stays on the host and may stay on disk.
//!
//! A token reads a few rows of about a hundred bytes, scattered over tens of gigabytes. A fault for each would have the
//! disk work on one at a time. But rows depend on token ids alone, so those of a whole step are asked for together.

use hotseat_backend_api::{HostMemory, Layout, Matrix};
use hotseat_checkpoint::{NgramHash, Ngrams};
use rayon::prelude::*;

use crate::model::NgramWeights;
use crate::{Error, Result};

/// The rows that one task fetches or decodes. A decode step has fewer, and wakes no thread.
const ROWS_PER_TASK: usize = 1024;
/// How much of the table is copied before the file's pages are let go.
const COPIED_AT_ONCE: usize = 64 << 20;

pub(super) struct NgramTable {
    sizes: Ngrams,
    hash: NgramHash,
    shards: Vec<Shard>,
    row_width: usize,
}

struct Shard {
    first_row: usize,
    rows: Matrix,
}

impl NgramTable {
    /// Leaves the table in its file, or with `in_ram` copies it.
    pub(super) fn load(weights: &NgramWeights, in_ram: bool) -> Result<Self> {
        let mut shards = Vec::new();
        let mut first_row = 0;
        for weight in &weights.shards {
            let mut rows = weight.read()?;
            if in_ram && rows.bytes().is_mapped_file() {
                rows = copied(&rows)?;
            }
            rows.bytes().expect_scattered_reads();
            shards.push(Shard { first_row, rows });
            first_row += weight.rows;
        }
        check_hash(&weights.sizes, &weights.hash, first_row)?;
        Ok(Self { sizes: weights.sizes.clone(), hash: weights.hash.clone(), shards, row_width: weights.shards[0].cols })
    }

    /// The layer that reads it.
    pub(super) fn layer(&self) -> usize {
        self.sizes.layer
    }

    pub(super) fn matrices(&self) -> impl Iterator<Item = &Matrix> {
        self.shards.iter().map(|shard| &shard.rows)
    }

    pub(super) fn is_on_disk(&self) -> bool {
        self.shards[0].rows.bytes().is_mapped_file()
    }

    /// Appends a row for each head of each of `tokens`, which follow `before` in their sequence.
    pub(super) fn push_rows(&self, before: &[u32], tokens: &[u32], rows: &mut Vec<usize>) {
        let Ngrams { longest, heads_per_length, boundary_token, .. } = self.sizes;
        let NgramHash { multipliers, first_rows, row_counts, .. } = &self.hash;
        for (at, &token) in tokens.iter().enumerate() {
            // Before the sequence's start, and from a boundary back, every token counts as the boundary.
            let mut earlier =
                before.iter().chain(&tokens[..at]).rev().take_while(|&&token| token != boundary_token).fuse();
            let mut hash = u64::from(token).wrapping_mul(multipliers[0]);
            // Each turn makes the n-gram one token longer.
            for (turn, &multiplier) in multipliers[1..longest].iter().enumerate() {
                hash ^= u64::from(*earlier.next().unwrap_or(&boundary_token)).wrapping_mul(multiplier);
                for head in turn * heads_per_length..(turn + 1) * heads_per_length {
                    rows.push((first_rows[head] + hash % row_counts[head]) as usize);
                }
            }
        }
    }

    /// Has the disk start on all of these rows, and does not wait for them.
    pub(super) fn prefetch(&self, rows: &[usize]) {
        if !self.is_on_disk() {
            return;
        }
        let mut in_order = rows.to_vec();
        in_order.sort_unstable();
        in_order.dedup();
        for together in in_order.chunk_by(|&a, &b| self.shard_of(a).first_row == self.shard_of(b).first_row) {
            let Shard { first_row, rows } = self.shard_of(together[0]);
            let row_bytes = rows.dtype().row_bytes(rows.cols());
            let starts = together.iter().map(|row| (row - first_row) * row_bytes);
            rows.bytes().prefetch(starts.map(|start| start..start + row_bytes));
        }
    }

    /// Replaces `out` with the rows' contents, one after another.
    pub(super) fn read(&self, rows: &[usize], out: &mut Vec<f32>) {
        self.prefetch(rows);
        out.resize(rows.len() * self.row_width, 0.0);
        let decode = |rows: &[usize], out: &mut [f32]| {
            for (&row, out) in rows.iter().zip(out.chunks_exact_mut(self.row_width)) {
                let shard = self.shard_of(row);
                shard.rows.dequantize_row(row - shard.first_row, out);
            }
        };
        if rows.len() <= ROWS_PER_TASK {
            return decode(rows, out);
        }
        let tasks = rows.par_chunks(ROWS_PER_TASK).zip(out.par_chunks_mut(ROWS_PER_TASK * self.row_width));
        tasks.for_each(|(rows, out)| decode(rows, out));
    }

    fn shard_of(&self, row: usize) -> &Shard {
        &self.shards[self.shards.partition_point(|shard| shard.first_row <= row) - 1]
    }
}

fn copied(matrix: &Matrix) -> Result<Matrix> {
    let source = matrix.bytes();
    let mut memory = HostMemory::for_weights(source.len())?;
    memory.par_chunks_mut(COPIED_AT_ONCE).enumerate().for_each(|(nth, out)| {
        let start = nth * COPIED_AT_ONCE;
        let part = source.slice(start..start + out.len()).expect("the copy is as long as its source");
        out.copy_from_slice(&part);
        part.release();
    });
    Ok(Matrix::new(matrix.dtype(), matrix.rows(), matrix.cols(), Layout::Rows, memory.freeze()?)?)
}

fn check_hash(sizes: &Ngrams, hash: &NgramHash, table_rows: usize) -> Result<()> {
    let NgramHash { multipliers, first_rows, row_counts, .. } = hash;
    let heads = sizes.heads();
    if multipliers.len() < sizes.longest || first_rows.len() < heads || row_counts.len() < heads {
        return Err(Error::Unsupported(format!(
            "the n-gram hash has {} multipliers, {} offsets and {} sizes, for n-grams of {} tokens in {heads} heads",
            multipliers.len(),
            first_rows.len(),
            row_counts.len(),
            sizes.longest,
        )));
    }
    for (head, (&first, &count)) in first_rows.iter().zip(row_counts).enumerate().take(heads) {
        if count == 0 || first.saturating_add(count) > table_rows as u64 {
            return Err(Error::Unsupported(format!(
                "n-gram head {head} has {count} rows from row {first} on, and the table has {table_rows}; the file may lack a part of the table"
            )));
        }
    }
    Ok(())
}
