//! Causal attention, one block of the KV cache at a time, with a running softmax. Its scratch memory is a few rows
//! for each thread, whatever the batch and the context.

use std::ops::Range;

use hotseat_backend_api::op::{Attention, KvCache};
use hotseat_backend_api::{HostMemory, Result};

use super::Executor;
use super::kv::{self, Part};
use crate::activations::at_least;
use crate::kernels::{BlockProduct, KV_BLOCK, Kernels, Softmax};
use crate::pool::{Bands, Grid, GridMut, Scratch};

/// Query rows (tokens × heads of one KV head) that share a pass over the cache.
const QUERY_ROWS: usize = 48;
/// The fewest blocks that are worth a task of their own.
const BLOCKS_PER_SPLIT: usize = 4;

pub(crate) struct KvMemory {
    pub(crate) shape: KvCache,
    memory: HostMemory,
    /// Each split's sums and softmax, where a head's positions are shared among threads.
    partials: Vec<f32>,
}

impl KvMemory {
    pub(crate) fn new(shape: KvCache) -> Result<Self> {
        let memory = HostMemory::new(shape.kv_heads.saturating_mul(Part::head_bytes(&shape)))?;
        Ok(Self { shape, memory, partials: Vec::new() })
    }

    /// The first `tokens` positions, in the order of [`kv::spans`].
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

    pub(crate) fn attend(
        &mut self,
        executor: &mut Executor,
        op: &Attention,
        [qkv, rotation]: [Grid<f32>; 2],
        sinks: Option<&[f32]>,
        mut output: GridMut<f32>,
    ) -> Result<()> {
        self.store(executor, op, qkv, rotation)?;
        let (shape, tokens) = (self.shape, qkv.rows);
        let pass = Pass { kernels: executor.kernels, shape, memory: &self.memory, op, qkv, rotation, sinks };
        let (group, dim) = (shape.heads / shape.kv_heads, shape.value_dim());
        let first = shape.first_seen(op.position) / KV_BLOCK;
        let (blocks, band) = ((op.position + tokens).div_ceil(KV_BLOCK) - first, (QUERY_ROWS / group).max(1));
        let splits = (4 * executor.pool.threads()).div_ceil(shape.kv_heads).min(blocks / BLOCKS_PER_SPLIT);

        if tokens > band || splits <= 1 {
            return executor.pool.for_each_cell(output, Bands::Every(band), group * dim, |mut cell, scratch| {
                let (sums, running) = pass.run(
                    cell.columns.start / (group * dim),
                    cell.rows.clone(),
                    first..first + blocks,
                    true,
                    scratch,
                );
                for (row, (sums, running)) in sums.chunks_exact(dim).zip(running).enumerate() {
                    let (out, scale) =
                        (&mut cell.row(cell.rows.start + row / group)[row % group * dim..], running.total().recip());
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * scale);
                }
            });
        }

        let (rows, tasks) = (tokens * group, shape.kv_heads * splits);
        let width = rows * (dim + Softmax::FLOATS);
        let partials = GridMut::dense(at_least(&mut self.partials, tasks * width), tasks, width);
        executor.pool.for_each_cell(partials, Bands::Every(1), width, |mut cell, scratch| {
            let (kv_head, split) = (cell.band / splits, cell.band % splits);
            let (sums, running) = pass.run(
                kv_head,
                0..tokens,
                first + split * blocks / splits..first + (split + 1) * blocks / splits,
                split == 0,
                scratch,
            );
            let (sums_out, running_out) = cell.row(cell.band).split_at_mut(sums.len());
            sums_out.copy_from_slice(sums);
            running_out.copy_from_slice(bytemuck::cast_slice(running));
        })?;
        for (kv_head, partials) in self.partials[..tasks * width].chunks_exact(splits * width).enumerate() {
            for row in 0..rows {
                let parts = partials.chunks_exact(width).map(|partial| {
                    (&partial[row * dim..][..dim], bytemuck::cast_slice::<_, Softmax>(&partial[rows * dim..])[row])
                });
                merge(
                    pass.kernels,
                    parts,
                    &mut output.row(row / group)[(kv_head * group + row % group) * dim..][..dim],
                );
            }
        }
        Ok(())
    }

    fn store(&mut self, executor: &mut Executor, op: &Attention, qkv: Grid<f32>, rotation: Grid<f32>) -> Result<()> {
        let (shape, kernels, dim) = (self.shape, executor.kernels, self.shape.head_dim);
        let ([keys, values], head_bytes) = (Part::both(&shape), Part::head_bytes(&shape));
        let heads = GridMut::dense(&mut self.memory, shape.kv_heads, head_bytes);
        executor.pool.for_each_cell(heads, Bands::Every(1), head_bytes, |mut cell, scratch| {
            let (kv_head, [key, converted, ..]) = (cell.band, &mut scratch.floats);
            let (memory, key) = (cell.row(kv_head), at_least(key, dim));
            for (token, position) in (0..qkv.rows).zip(op.position..) {
                kernels.rotate(&qkv.row(token)[shape.key_columns(kv_head)], rotation.row(token), op.pairs, 1.0, key);
                keys.store(kernels, memory, position, key, converted);
                values.store(kernels, memory, position, &qkv.row(token)[shape.value_columns(kv_head)], converted);
            }
        })
    }
}

/// Joins the results for separate ranges of positions.
fn merge<'a>(kernels: &dyn Kernels, parts: impl Iterator<Item = (&'a [f32], Softmax)> + Clone, out: &mut [f32]) {
    let max = parts.clone().map(|(_, part)| part.reference).fold(f32::MIN, f32::max);
    let total: f32 = parts.clone().map(|(_, part)| part.total() * (part.reference - max).exp()).sum();
    out.fill(0.0);
    parts.for_each(|(sums, part)| kernels.add_scaled(out, (part.reference - max).exp() / total, sums));
}

struct Pass<'a> {
    kernels: &'a dyn Kernels,
    shape: KvCache,
    memory: &'a [u8],
    op: &'a Attention,
    qkv: Grid<'a, f32>,
    rotation: Grid<'a, f32>,
    sinks: Option<&'a [f32]>,
}

impl Pass<'_> {
    /// Attends with some tokens' queries to some blocks of one KV head. Returns each query row's sums, not yet
    /// divided, and its softmax.
    fn run<'s>(
        &self,
        kv_head: usize,
        tokens: Range<usize>,
        blocks: Range<usize>,
        with_sinks: bool,
        scratch: &'s mut Scratch,
    ) -> (&'s [f32], &'s [Softmax]) {
        let Self { kernels, shape, op, .. } = *self;
        let (group, dim, [keys, values]) = (shape.heads / shape.kv_heads, shape.head_dim, Part::both(&shape));
        let (rows, width) = (tokens.len() * group, shape.value_dim());
        let [queries, scores, results, widened] = &mut scratch.floats;
        let (queries, scores) = (at_least(queries, rows * dim), at_least(scores, rows * KV_BLOCK));
        let (sums, running) = at_least(results, rows * (width + Softmax::FLOATS)).split_at_mut(rows * width);
        let running = bytemuck::cast_slice_mut(running);
        sums.fill(0.0);
        for (row, (query, running)) in queries.chunks_exact_mut(dim).zip(&mut *running).enumerate() {
            let (token, head) = (tokens.start + row / group, kv_head * group + row % group);
            let [start, end] = shape.query_columns(head).map(|columns| &self.qkv.row(token)[columns]);
            let (query_start, query_end) = query.split_at_mut(start.len());
            kernels.rotate(start, self.rotation.row(token), op.pairs, op.scale, query_start);
            kernels.rotate(end, &[], op.pairs, op.scale, query_end);
            *running =
                self.sinks.filter(|_| with_sinks).map_or(Softmax::EMPTY, |sinks| Softmax::with_sink(sinks[head]));
        }

        let memory = &self.memory[kv_head * Part::head_bytes(&shape)..];
        let (start, end) = (op.position + tokens.start, op.position + tokens.end);
        for block in blocks.start.max(shape.first_seen(start) / KV_BLOCK)..blocks.end.min(end.div_ceil(KV_BLOCK)) {
            let first = block * KV_BLOCK;
            let (keys, dtype) = keys.block(kernels, memory, block, dim, widened);

            let product = BlockProduct {
                factors: queries,
                factor_stride: dim,
                block: keys,
                dtype,
                width: KV_BLOCK,
                accumulate: false,
            };
            kernels.block_product(&product, scores);
            if start + 1 < first + KV_BLOCK || shape.first_seen(end - 1) > first {
                for (row, scores) in scores.chunks_exact_mut(KV_BLOCK).enumerate() {
                    let own = start + row / group;
                    let [from, to] = [shape.first_seen(own), own + 1].map(|at| at.saturating_sub(first).min(KV_BLOCK));
                    scores[..from].fill(f32::NEG_INFINITY);
                    scores[to..].fill(f32::NEG_INFINITY);
                }
            }
            kernels.softmax_step(scores.as_chunks_mut().0, running, sums);
            let (values, dtype) = values.block(kernels, memory, block, (end - first).min(KV_BLOCK), widened);
            let product = BlockProduct {
                factors: scores,
                factor_stride: KV_BLOCK,
                block: values,
                dtype,
                width,
                accumulate: true,
            };
            kernels.block_product(&product, sums);
        }
        (sums, running)
    }
}
