//! Causal attention, one block of the KV cache at a time, with a running softmax. Its scratch memory is a few rows
//! for each thread, whatever the batch and the context.

mod few;
mod partial;
mod pass;
mod sparse;

use hotseat_backend_api::op::{Attention, GROUP_TOKENS, KvCache};
use hotseat_backend_api::{HostMemory, Result};
use pass::Pass;
pub(crate) use sparse::Choice;

use super::Executor;
use super::kv::{self, HeadLayout};
use crate::activations::at_least;
use crate::buffers::Buffers;
use crate::kernels::Softmax;
use crate::pool::{Bands, Grid, GridMut, Pool};

/// A prompt's query rows (tokens × heads of one KV head) that share a pass over the cache.
const QUERY_ROWS: usize = 48;
/// Keys of up to this many floats in all, and their values, are stored by the calling thread, which spares a barrier.
const MOST_FLOATS_STORED_ALONE: usize = 4096;

pub(crate) struct KvMemory {
    pub(crate) shape: KvCache,
    memory: HostMemory,
}

impl KvMemory {
    pub(crate) fn new(shape: KvCache) -> Result<Self> {
        let memory = HostMemory::new(shape.kv_heads.saturating_mul(HeadLayout::of(&shape).bytes()))?;
        Ok(Self { shape, memory })
    }

    /// What is saved of the first `tokens` positions, in the order of [`kv::spans`].
    pub(crate) fn save(&self, tokens: usize) -> Result<Vec<u8>> {
        let mut saved = Vec::with_capacity(self.shape.saved_bytes(tokens)?);
        for span in kv::spans(&self.shape, tokens) {
            saved.extend_from_slice(&self.memory[span]);
        }
        Ok(saved)
    }

    /// Undoes [`save`](Self::save).
    pub(crate) fn restore(&mut self, tokens: usize, mut saved: &[u8]) -> Result<()> {
        self.shape.check_saved(tokens, saved)?;
        for span in kv::spans(&self.shape, tokens) {
            let (own, rest) = saved.split_at(span.len());
            self.memory[span].copy_from_slice(own);
            saved = rest;
        }
        Ok(())
    }

    /// With a `choice` the attention is sparse. `partials` is scratch memory, for each task's result where a head's
    /// positions are shared among threads.
    pub(crate) fn attend(
        &mut self,
        executor: &mut Executor,
        buffers: &Buffers,
        op: &Attention,
        choice: Option<Choice>,
        partials: &mut Vec<f32>,
        output: GridMut<f32>,
    ) -> Result<()> {
        let inputs = [op.qkv, op.rotation].map(|view| buffers.rows(view));
        let [qkv, rotation] = inputs.each_ref().map(|rows| rows.grid());
        let sinks = op.sinks.map(|sinks| buffers.read_row(sinks));
        self.store(executor, op, qkv, rotation)?;
        let pass = Pass {
            kernels: executor.kernels,
            shape: self.shape,
            layout: HeadLayout::of(&self.shape),
            memory: &self.memory,
            op,
            qkv,
            rotation,
            sinks: sinks.as_deref(),
            choice,
        };
        let band_tokens = (QUERY_ROWS / pass.group()).max(1);
        if qkv.rows <= band_tokens.max(GROUP_TOKENS) {
            few::attend(&mut executor.pool, &pass, partials, output)
        } else {
            attend_in_bands(&mut executor.pool, &pass, band_tokens, output)
        }
    }

    fn store(&mut self, executor: &mut Executor, op: &Attention, qkv: Grid<f32>, rotation: Grid<f32>) -> Result<()> {
        let shape = self.shape;
        let kernels = executor.kernels;
        let layout = HeadLayout::of(&shape);
        let head_bytes = layout.bytes();
        let is_small = qkv.rows * shape.kv_heads * shape.head_dim <= MOST_FLOATS_STORED_ALONE;
        let bands = Bands::Every(if is_small { shape.kv_heads } else { 1 });
        let heads = GridMut::dense(&mut self.memory, shape.kv_heads, head_bytes);
        executor.pool.for_each_cell(heads, bands, head_bytes, |mut cell, scratch| {
            let [key, converted, ..] = &mut scratch.floats;
            let key = at_least(key, shape.head_dim);
            for kv_head in cell.rows.clone() {
                let memory = cell.row(kv_head);
                for (token, position) in (0..qkv.rows).zip(op.position..) {
                    let row = qkv.row(token);
                    kernels.rotate(&row[shape.key_columns(kv_head)], rotation.row(token), op.pairs, 1.0, key);
                    let pair = &mut memory[layout.pair_of(position)];
                    layout.keys.store(kernels, pair, position, key, converted);
                    if let Some(values) = layout.values {
                        values.store(kernels, pair, position, &row[shape.value_columns(kv_head)], converted);
                    }
                }
            }
        })
    }
}

/// For a prompt: each task takes a band of tokens through all the positions of one KV head.
fn attend_in_bands(pool: &mut Pool, pass: &Pass, band_tokens: usize, output: GridMut<f32>) -> Result<()> {
    let group = pass.group();
    let dim = pass.shape.value_dim();
    pool.for_each_cell(output, Bands::Every(band_tokens), group * dim, |mut cell, scratch| {
        let kv_head = cell.columns.start / (group * dim);
        let rows = cell.rows.start * group..cell.rows.end * group;
        let [floats, scores, widened, results] = &mut scratch.floats;
        let mut queries = pass.queries(kv_head, rows.clone(), [floats, scores, widened], &mut scratch.words);
        let (sums, running) = at_least(results, rows.len() * (dim + Softmax::FLOATS)).split_at_mut(rows.len() * dim);
        let running: &mut [Softmax] = bytemuck::cast_slice_mut(running);
        for (row, running) in rows.clone().zip(&mut *running) {
            let head = kv_head * group + row % group;
            *running = pass.sinks.map_or(Softmax::EMPTY, |sinks| Softmax::with_sink(sinks[head]));
        }

        pass.run(&mut queries, pass.blocks_seen(&rows), running, sums);
        for (row, (sums, running)) in rows.zip(sums.chunks_exact(dim).zip(running)) {
            let scale = running.total().recip();
            for (out, sum) in cell.row(row / group)[row % group * dim..].iter_mut().zip(sums) {
                *out = sum * scale;
            }
        }
    })
}
