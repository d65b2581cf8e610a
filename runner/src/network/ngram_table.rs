//! Looking a token's n-grams up in their table, which stays on the host and may stay on disk.
//!
//! A token reads a few rows of about a hundred bytes, scattered over tens of gigabytes. A fault for each would have the
//! disk work on one at a time. But rows depend on token ids alone, so those of a whole step are asked for together.

use hotseat_backend_api::{HostMemory, Layout, Matrix};
use hotseat_checkpoint::{NgramHash, Ngrams};
use rayon::prelude::*;

use crate::disk::TableFile;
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
    /// Present if rows are read from it, and never through the mapping.
    file: Option<TableFile>,
}

/// Where a table's rows are looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum TablePlace {
    /// In a copy.
    Ram,
    /// In the mapped file.
    Mapped,
    /// By reading the file, so that its faults are errors, as they are for experts on disk.
    File,
}

impl Shard {
    /// `bytes` is scratch.
    fn decode(&self, row: usize, bytes: &mut Vec<u8>, out: &mut [f32]) -> Result<()> {
        let row = row - self.first_row;
        let Some(file) = &self.file else {
            self.rows.dequantize_row(row, out);
            return Ok(());
        };
        bytes.resize(self.rows.dtype().row_bytes(out.len()), 0);
        file.read(row * bytes.len(), bytes)?;
        self.rows.dtype().dequantize(bytes, out);
        Ok(())
    }
}

impl NgramTable {
    pub(super) fn load(weights: &NgramWeights, place: TablePlace) -> Result<Self> {
        let mut shards = Vec::new();
        let mut first_row = 0;
        for weight in &weights.shards {
            let mut rows = weight.read()?;
            if place == TablePlace::Ram && rows.bytes().is_mapped_file() {
                rows = copied(&rows)?;
            }
            rows.bytes().expect_scattered_reads();
            let location = weight.location.as_deref().filter(|_| place == TablePlace::File);
            shards.push(Shard { first_row, rows, file: location.map(TableFile::open).transpose()? });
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
            let Shard { first_row, rows, .. } = self.shard_of(together[0]);
            let row_bytes = rows.dtype().row_bytes(rows.cols());
            let starts = together.iter().map(|row| (row - first_row) * row_bytes);
            rows.bytes().prefetch(starts.map(|start| start..start + row_bytes));
        }
    }

    /// Replaces `out` with the rows' contents, one after another.
    pub(super) fn read(&self, rows: &[usize], out: &mut Vec<f32>) -> Result<()> {
        self.prefetch(rows);
        out.resize(rows.len() * self.row_width, 0.0);
        let decode = |rows: &[usize], out: &mut [f32]| {
            let mut bytes = Vec::new();
            for (&row, out) in rows.iter().zip(out.chunks_exact_mut(self.row_width)) {
                self.shard_of(row).decode(row, &mut bytes, out)?;
            }
            Ok(())
        };
        let decoded = if rows.len() <= ROWS_PER_TASK {
            decode(rows, out)
        } else {
            let tasks = rows.par_chunks(ROWS_PER_TASK).zip(out.par_chunks_mut(ROWS_PER_TASK * self.row_width));
            tasks.try_for_each(|(rows, out)| decode(rows, out))
        };
        // First, since a change is the better explanation of a read that has failed.
        for file in self.shards.iter().filter_map(|shard| shard.file.as_ref()) {
            file.check_unchanged()?;
        }
        decoded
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

#[test]
fn a_table_that_is_read_from_its_file_gives_the_mapped_rows_and_names_a_file_that_is_cut_short() {
    let folder = hotseat_test_models::TinyModel::recorded("qwen4_exp_text").0.save();
    let checkpoint = hotseat_checkpoint::Checkpoint::open(folder.path()).unwrap();
    let weights = crate::model::Model::read(&checkpoint, [hotseat_backend_api::DType::F32; 2]).unwrap().ngrams.unwrap();
    let [mapped, from_file] =
        [TablePlace::Mapped, TablePlace::File].map(|place| NgramTable::load(&weights, place).unwrap());
    let read = |table: &NgramTable| {
        let mut floats = Vec::new();
        table.read(&[255, 0, 127, 128], &mut floats).map(|()| floats)
    };
    assert_eq!(read(&from_file).unwrap(), read(&mapped).unwrap());

    std::fs::File::options().write(true).open(folder.path().join("model.safetensors")).unwrap().set_len(0).unwrap();
    let message = read(&from_file).unwrap_err().to_string();
    assert!(message.contains("model.safetensors") && message.contains("ngram_embedding"), "{message}");
}
