//! Causal attention, one block of the KV cache at a time, with a running softmax. Its scratch memory is a few rows
//! for each thread, whatever the batch and the context.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use hotseat_backend_api::op::{Attention, KvCache, RopePairs};
use hotseat_backend_api::{DType, HostMemory, Result};

use super::Executor;
use crate::activations::at_least;
use crate::kernels::{BlockProduct, KV_BLOCK, Kernels, Softmax};
use crate::pool::{Bands, Grid, GridMut, Scratch};

/// Query rows (tokens × heads of one KV head) that share a pass over the cache.
const QUERY_ROWS: usize = 48;
/// The fewest blocks that are worth a task of their own.
const BLOCKS_PER_SPLIT: usize = 4;

/// For each KV head its key blocks, then its value blocks. A key block is `[dimension][position]` and a value block
/// `[position][dimension]`, so both products broadcast a factor against a contiguous row.
pub(crate) struct KvMemory {
    pub(crate) shape: KvCache,
    memory: HostMemory,
    /// Each split's sums and softmax, where a head's positions are shared among threads.
    partials: Vec<f32>,
}

#[derive(Clone, Copy)]
struct HeadLayout {
    key_block: usize,
    value_block: usize,
    values_start: usize,
    bytes: usize,
}

impl HeadLayout {
    fn of(shape: &KvCache) -> Self {
        let blocks = shape.context.div_ceil(KV_BLOCK);
        let [key_block, value_block] =
            [shape.key_type, shape.value_type].map(|t| KV_BLOCK * t.row_bytes(shape.head_dim));
        Self { key_block, value_block, values_start: blocks * key_block, bytes: blocks * (key_block + value_block) }
    }
}

/// Writes `scale ×` one head, rotated.
fn rotate(head: &[f32], rotation: &[f32], pairs: RopePairs, scale: f32, out: &mut [f32]) {
    out.iter_mut().zip(head).for_each(|(out, value)| *out = value * scale);
    let (cosines, sines) = rotation.split_at(rotation.len() / 2);
    let turn = |((a, b), (cos, sin)): ((&mut f32, &mut f32), (&f32, &f32))| {
        (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos)
    };
    let angles = cosines.iter().zip(sines);
    match pairs {
        RopePairs::Adjacent => out.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b)).zip(angles).for_each(turn),
        RopePairs::Halves => {
            let (firsts, seconds) = out.split_at_mut(sines.len());
            firsts.iter_mut().zip(seconds).zip(angles).for_each(turn);
        }
    }
}

/// Stores values as every `step`th element of a block, from element `first`.
fn scatter(values: &[f32], dtype: DType, block: &mut [u8], first: usize, step: usize, scratch: &mut Vec<u8>) {
    fn spread<T: bytemuck::Pod>(values: &[T], block: &mut [u8], first: usize, step: usize) {
        let block = &mut bytemuck::cast_slice_mut(block)[first..];
        values.iter().enumerate().for_each(|(at, &value)| block[at * step] = value);
    }
    if dtype == DType::F32 {
        return spread(values, block, first, step);
    }
    let (_, halves, _) = bytemuck::pod_align_to_mut::<u8, f16>(at_least(scratch, 2 * values.len() + 1));
    halves.convert_from_f32_slice(values);
    spread(halves, block, first, step);
}

impl KvMemory {
    pub(crate) fn new(shape: KvCache) -> Result<Self> {
        let memory = HostMemory::new(shape.kv_heads.saturating_mul(HeadLayout::of(&shape).bytes))?;
        Ok(Self { shape, memory, partials: Vec::new() })
    }

    pub(crate) fn attend(
        &mut self,
        executor: &mut Executor,
        op: &Attention,
        [qkv, rotation]: [Grid<f32>; 2],
        mut output: GridMut<f32>,
    ) -> Result<()> {
        self.store(executor, op, qkv, rotation)?;
        let (shape, tokens) = (self.shape, qkv.rows);
        let pass = Pass { kernels: executor.kernels, shape, memory: &self.memory, op, qkv, rotation };
        let (group, dim) = (shape.heads / shape.kv_heads, shape.head_dim);
        let (blocks, band) = ((op.position + tokens).div_ceil(KV_BLOCK), (QUERY_ROWS / group).max(1));
        let splits = (4 * executor.pool.threads()).div_ceil(shape.kv_heads).min(blocks / BLOCKS_PER_SPLIT);

        if tokens > band || splits <= 1 {
            return executor.pool.for_each_cell(output, Bands::Every(band), group * dim, |mut cell, scratch| {
                let (sums, running) =
                    pass.run(cell.columns.start / (group * dim), cell.rows.clone(), 0..blocks, scratch);
                for (row, (sums, running)) in sums.chunks_exact(dim).zip(running).enumerate() {
                    let (out, scale) =
                        (&mut cell.row(cell.rows.start + row / group)[row % group * dim..], running.sum.recip());
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * scale);
                }
            });
        }

        let (rows, tasks) = (tokens * group, shape.kv_heads * splits);
        let width = rows * (dim + 2);
        let partials = GridMut::dense(at_least(&mut self.partials, tasks * width), tasks, width);
        executor.pool.for_each_cell(partials, Bands::Every(1), width, |mut cell, scratch| {
            let (kv_head, split) = (cell.band / splits, cell.band % splits);
            let (sums, running) =
                pass.run(kv_head, 0..tokens, split * blocks / splits..(split + 1) * blocks / splits, scratch);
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
        let (shape, layout, dim) = (self.shape, HeadLayout::of(&self.shape), self.shape.head_dim);
        let heads = GridMut::dense(&mut self.memory, shape.kv_heads, layout.bytes);
        executor.pool.for_each_cell(heads, Bands::Every(1), layout.bytes, |mut cell, scratch| {
            let (kv_head, key) = (cell.band, at_least(&mut scratch.floats[0], dim));
            let (keys, values) = cell.row(kv_head).split_at_mut(layout.values_start);
            for token in 0..qkv.rows {
                let head = |head: usize| &qkv.row(token)[head * dim..][..dim];
                let (position, halves) = (op.position + token, &mut scratch.tiles[0]);
                rotate(head(shape.heads + kv_head), rotation.row(token), op.pairs, 1.0, key);
                let key_block = &mut keys[position / KV_BLOCK * layout.key_block..];
                scatter(key, shape.key_type, key_block, position % KV_BLOCK, KV_BLOCK, halves);
                scatter(
                    head(shape.heads + shape.kv_heads + kv_head),
                    shape.value_type,
                    values,
                    position * dim,
                    1,
                    halves,
                );
            }
        })
    }
}

/// Joins the results for separate ranges of positions.
fn merge<'a>(kernels: &dyn Kernels, parts: impl Iterator<Item = (&'a [f32], Softmax)> + Clone, out: &mut [f32]) {
    let max = parts.clone().map(|(_, part)| part.max).fold(f32::MIN, f32::max);
    let total: f32 = parts.clone().map(|(_, part)| part.sum * (part.max - max).exp()).sum();
    out.fill(0.0);
    parts.for_each(|(sums, part)| kernels.add_scaled(out, (part.max - max).exp() / total, sums));
}

struct Pass<'a> {
    kernels: &'a dyn Kernels,
    shape: KvCache,
    memory: &'a [u8],
    op: &'a Attention,
    qkv: Grid<'a, f32>,
    rotation: Grid<'a, f32>,
}

impl Pass<'_> {
    /// Attends with some tokens' queries to some blocks of one KV head. Returns each query row's sums, not yet
    /// divided, and its softmax.
    fn run<'s>(
        &self,
        kv_head: usize,
        tokens: Range<usize>,
        blocks: Range<usize>,
        scratch: &'s mut Scratch,
    ) -> (&'s [f32], &'s [Softmax]) {
        let Self { kernels, shape, op, .. } = *self;
        let (group, dim, layout) = (shape.heads / shape.kv_heads, shape.head_dim, HeadLayout::of(&shape));
        let rows = tokens.len() * group;
        let [queries, scores, results] = &mut scratch.floats;
        let (queries, scores) = (at_least(queries, rows * dim), at_least(scores, rows * KV_BLOCK));
        let (sums, running) = at_least(results, rows * (dim + 2)).split_at_mut(rows * dim);
        let running = bytemuck::cast_slice_mut(running);
        sums.fill(0.0);
        running.fill(Softmax::EMPTY);
        for (row, query) in queries.chunks_exact_mut(dim).enumerate() {
            let (token, head) = (tokens.start + row / group, kv_head * group + row % group);
            rotate(&self.qkv.row(token)[head * dim..][..dim], self.rotation.row(token), op.pairs, op.scale, query);
        }

        let (keys, values) = self.memory[kv_head * layout.bytes..].split_at(layout.values_start);
        let end = op.position + tokens.end;
        for block in blocks.start..blocks.end.min(end.div_ceil(KV_BLOCK)) {
            let first = block * KV_BLOCK;
            let keys = &keys[block * layout.key_block..][..layout.key_block];
            scores.fill(0.0);
            let product = BlockProduct {
                factors: queries,
                factor_stride: dim,
                block: keys,
                dtype: shape.key_type,
                width: KV_BLOCK,
            };
            kernels.block_product(&product, scores);
            if op.position + tokens.start + 1 < first + KV_BLOCK {
                for (row, scores) in scores.chunks_exact_mut(KV_BLOCK).enumerate() {
                    let visible = (op.position + tokens.start + row / group + 1).saturating_sub(first).min(KV_BLOCK);
                    scores[visible..].fill(f32::NEG_INFINITY);
                }
            }
            kernels.softmax_step(scores.as_chunks_mut().0, running, sums);
            let values =
                &values[block * layout.value_block..][..(end - first).min(KV_BLOCK) * shape.value_type.row_bytes(dim)];
            let product = BlockProduct {
                factors: scores,
                factor_stride: KV_BLOCK,
                block: values,
                dtype: shape.value_type,
                width: dim,
            };
            kernels.block_product(&product, sums);
        }
        (sums, running)
    }
}
