//! What the host works out for a step and writes to a device: embeddings, rotations, and rows of the n-gram table.

use std::sync::Arc;

use hotseat_checkpoint::Rope;
use rayon::prelude::*;

use super::{Batch, Network, Span, Stage};
use crate::Result;
use crate::executor::Executor;
use crate::model::{Activations, Rotation};
use crate::plan::HOST;

/// Fewer embeddings are looked up in less time than it is worth waking threads for.
const LEAST_ROWS_FOR_THREADS: usize = 256;

impl Network {
    /// Starts every residual stream with the tokens' embeddings.
    pub(super) fn embed(&self, batch: &Batch, device: usize, executor: &mut Executor) -> Result<()> {
        let hidden = self.config.hidden;
        let is_on_host = device == HOST;
        let device = &mut executor.devices[device];
        let residual = device.residual(&batch.rows());
        let streams = if device.carries() { device.carried(Activations::STREAMS, &batch.rows()) } else { residual };
        executor.staged.resize(streams.floats(), 0.0);
        let look_up = |(&token, row): (&u32, &mut [f32])| {
            let (first, others) = row.split_at_mut(hidden);
            self.look_up(token, first);
            for other in others.chunks_exact_mut(hidden) {
                other.copy_from_slice(first);
            }
        };
        // A GPU and its link idle meanwhile, for as long as one of its layers would take.
        if !is_on_host && batch.tokens.len() >= LEAST_ROWS_FOR_THREADS {
            batch.tokens.par_iter().zip(executor.staged.par_chunks_exact_mut(streams.width)).for_each(look_up);
        } else {
            batch.tokens.iter().zip(executor.staged.chunks_exact_mut(streams.width)).for_each(look_up);
        }
        device.write(streams, &executor.staged)?;
        if device.carries() {
            // The first block adds its result to this.
            let zeros = &mut executor.staged[..residual.floats()];
            zeros.fill(0.0);
            device.write(residual, zeros)?;
        }
        Ok(())
    }

    pub(super) fn look_up(&self, token: u32, embedding: &mut [f32]) {
        self.embedding.dequantize_row(token as usize, embedding);
        for value in embedding {
            *value *= self.embedding_scale;
        }
    }

    /// Gives a device the cosines and sines of each row's position, for each rope. They are worked out here, in double
    /// precision, since a GPU's sine is poor far from zero.
    pub(super) fn write_rotations(&self, spans: &[Span], device: usize, executor: &mut Executor) -> Result<()> {
        let device = &mut executor.devices[device];
        let rows = 0..spans.last().map_or(0, |last| last.rows.end);
        for (index, Rotation { rope: Rope { frequencies, magnitude, .. }, lag }) in self.ropes.iter().enumerate() {
            let pairs = frequencies.len();
            executor.staged.resize(rows.len() * 2 * pairs, 0.0);
            let positions = spans.iter().flat_map(|span| span.position..span.position + span.rows.len());
            for (position, row) in positions.zip(executor.staged.chunks_exact_mut(2 * pairs)) {
                let (cosines, sines) = row.split_at_mut(pairs);
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let (sin, cos) = ((position as f64 - *lag as f64) * frequency).sin_cos();
                    cosines[pair] = (magnitude * cos) as f32;
                    sines[pair] = (magnitude * sin) as f32;
                }
            }
            device.write(device.rotation(index, &rows), &executor.staged)?;
        }
        Ok(())
    }

    /// Gives a stage the n-gram table's rows, if it has the layer that reads them.
    pub(super) fn write_ngram_rows(&self, batch: &Batch, stage: &Stage, executor: &mut Executor) -> Result<()> {
        let Some(table) = self.ngrams.as_ref().filter(|table| stage.layers.contains(&table.layer())) else {
            return Ok(());
        };
        let mut rows = Vec::new();
        for span in &batch.spans {
            table.push_rows(&span.before, &batch.tokens[span.rows.clone()], &mut rows);
        }
        table.read(&rows, &mut executor.staged)?;
        let device = &mut executor.devices[stage.device];
        device.write(device.ngram_rows(&batch.rows()), &executor.staged)
    }

    /// Starts fetching the n-gram rows of `tokens` from disk, so that they are in RAM when a later step needs them.
    /// `before` is what precedes them in their sequence.
    pub(crate) fn expect_tokens(&self, before: &[u32], tokens: &[u32]) {
        let Some(table) = self.ngrams.as_ref().filter(|table| table.is_on_disk()) else { return };
        let mut rows = Vec::new();
        table.push_rows(before, tokens, &mut rows);
        // Asking for more than the disk's queue holds makes the asker wait.
        let table = Arc::clone(table);
        rayon::spawn(move || table.prefetch(&rows));
    }
}
