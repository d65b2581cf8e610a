//! One pass of some query rows over some blocks of the KV cache, with a running softmax.
//!
//! A row's result depends on no other row. A block that it does not see adds only zeros to it.

use std::ops::Range;

use hotseat_backend_api::op::{Attention, KvCache};

use super::Choice;
use crate::activations::at_least;
use crate::kernels::{BlockProduct, Dots, KV_BLOCK, Kernels, Softmax};
use crate::ops::kv::{HeadLayout, Readable};
use crate::pool::Grid;

/// One operation's inputs. Its keys and values are in the cache already.
pub(super) struct Pass<'a> {
    pub(super) kernels: &'a dyn Kernels,
    pub(super) shape: KvCache,
    pub(super) layout: HeadLayout,
    pub(super) memory: &'a [u8],
    pub(super) op: &'a Attention,
    pub(super) qkv: Grid<'a, f32>,
    pub(super) rotation: Grid<'a, f32>,
    pub(super) sinks: Option<&'a [f32]>,
    /// For sparse attention. Positions and blocks then count only what a token sees.
    pub(super) choice: Option<Choice<'a>>,
}

/// Some of one KV head's query rows, ready to meet its keys. Rows are numbered by token, and then by query head.
pub(super) struct Queries<'a> {
    kv_head: usize,
    rows: Range<usize>,
    /// Rotated and scaled.
    floats: &'a [f32],
    /// Room for each row's scores in one block.
    scores: &'a mut [f32],
    /// Room for a quantised block as floats.
    widened: &'a mut Vec<f32>,
    /// Room for a pair of blocks, where sparse attention gathers its positions.
    gathered: &'a mut Vec<u32>,
}

impl Pass<'_> {
    /// The query heads that share a KV head.
    pub(super) fn group(&self) -> usize {
        self.shape.heads / self.shape.kv_heads
    }

    /// The blocks that any of some rows sees.
    pub(super) fn blocks_seen(&self, rows: &Range<usize>) -> Range<usize> {
        if let Some(choice) = self.choice {
            return 0..self.tokens_of(rows).map(|token| choice.op.seen(token)).fold(0, usize::max).div_ceil(KV_BLOCK);
        }
        let first = self.shape.first_seen(self.position_of(rows.start));
        first / KV_BLOCK..self.position_of(rows.end - 1) / KV_BLOCK + 1
    }

    fn tokens_of(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start / self.group()..rows.end.div_ceil(self.group())
    }

    /// The last position that a row sees.
    fn position_of(&self, row: usize) -> usize {
        let token = row / self.group();
        self.choice.map_or(self.op.position + token, |choice| choice.op.seen(token) - 1)
    }

    pub(super) fn queries<'s>(
        &self,
        kv_head: usize,
        rows: Range<usize>,
        [floats, scores, widened]: [&'s mut Vec<f32>; 3],
        gathered: &'s mut Vec<u32>,
    ) -> Queries<'s> {
        let Self { kernels, shape, op, .. } = *self;
        let floats = at_least(floats, rows.len() * shape.head_dim);
        for (row, query) in rows.clone().zip(floats.chunks_exact_mut(shape.head_dim)) {
            let token = row / self.group();
            let head = kv_head * self.group() + row % self.group();
            let [start, end] = shape.query_columns(head).map(|columns| &self.qkv.row(token)[columns]);
            let (query_start, query_end) = query.split_at_mut(start.len());
            kernels.rotate(start, self.rotation.row(token), op.pairs, op.scale, query_start);
            kernels.rotate(end, &[], op.pairs, op.scale, query_end);
        }
        let scores = at_least(scores, rows.len() * KV_BLOCK);
        Queries { kv_head, rows, floats, scores, widened, gathered }
    }

    /// Takes each row's `running` softmax through some blocks, and gives its `sums` of values, not yet divided.
    pub(super) fn run(&self, queries: &mut Queries, blocks: Range<usize>, running: &mut [Softmax], sums: &mut [f32]) {
        sums.fill(0.0);
        if self.choice.is_none() {
            return self.run_together(queries, blocks, running, sums);
        }
        // Each token sees positions of its own, which only its own heads share.
        let head_dim = self.shape.head_dim;
        let value_dim = self.shape.value_dim();
        for token in self.tokens_of(&queries.rows) {
            let rows = queries.rows.start.max(token * self.group())..queries.rows.end.min((token + 1) * self.group());
            let own = rows.start - queries.rows.start..rows.end - queries.rows.start;
            let mut of_token = Queries {
                kv_head: queries.kv_head,
                rows,
                floats: &queries.floats[own.start * head_dim..own.end * head_dim],
                scores: &mut queries.scores[..own.len() * KV_BLOCK],
                widened: queries.widened,
                gathered: queries.gathered,
            };
            let sums = &mut sums[own.start * value_dim..own.end * value_dim];
            self.run_together(&mut of_token, blocks.clone(), &mut running[own], sums);
        }
    }

    /// Adds to the `sums` of rows that read the same blocks.
    fn run_together(&self, queries: &mut Queries, blocks: Range<usize>, running: &mut [Softmax], sums: &mut [f32]) {
        let Self { kernels, shape, layout, .. } = *self;
        let head = &self.memory[queries.kv_head * layout.bytes()..];
        let seen = self.blocks_seen(&queries.rows);
        let end = self.position_of(queries.rows.end - 1) + 1;
        for block in blocks.start.max(seen.start)..blocks.end.min(seen.end) {
            let first = block * KV_BLOCK;
            let positions = (end - first).min(KV_BLOCK);
            let pair = if let Some(choice) = self.choice {
                let pair = bytemuck::cast_slice_mut(at_least(queries.gathered, layout.pair_bytes / size_of::<u32>()));
                choice.gather(&layout, head, queries.rows.start / self.group(), block, pair);
                &*pair
            } else {
                &head[layout.pair_of(first)]
            };

            let keys = layout.keys.read(kernels, pair, positions, queries.widened);
            self.score(queries.floats, keys, positions, queries.scores);
            self.mask(&queries.rows, first, queries.scores);
            kernels.softmax_step(queries.scores.as_chunks_mut().0, running, sums);

            let values = match layout.values {
                Some(values) => values.read(kernels, pair, positions, queries.widened),
                None => {
                    Readable { bytes: &keys.bytes[keys.dtype.row_bytes(shape.head_dim - shape.value_dim())..], ..keys }
                }
            };
            let product = BlockProduct {
                factors: queries.scores,
                factor_stride: KV_BLOCK,
                block: values.bytes,
                block_stride: if shape.values_in_keys { shape.head_dim } else { shape.value_dim() },
                dtype: values.dtype,
                width: shape.value_dim(),
                accumulate: true,
            };
            kernels.block_product(&product, sums);
        }
    }

    /// Writes each query's products with at least the first `positions` of a block's keys.
    fn score(&self, queries: &[f32], keys: Readable, positions: usize, scores: &mut [f32]) {
        let Readable { bytes, dtype } = keys;
        let dim = self.shape.head_dim;
        if self.layout.keys.is_by_column {
            let product = BlockProduct {
                factors: queries,
                factor_stride: dim,
                block: bytes,
                block_stride: KV_BLOCK,
                dtype,
                width: KV_BLOCK,
                accumulate: false,
            };
            self.kernels.block_product(&product, scores);
        } else {
            let dots = Dots { queries, keys: bytes, dtype, count: positions, key_stride: dim, width: dim };
            self.kernels.dots(&dots, scores.as_chunks_mut().0);
        }
    }

    /// Hides the positions that a row does not see, in the block that starts at position `first`.
    fn mask(&self, rows: &Range<usize>, first: usize, scores: &mut [f32]) {
        let all_see_its_end = self.position_of(rows.start) + 1 >= first + KV_BLOCK;
        let all_see_its_start = self.shape.first_seen(self.position_of(rows.end - 1)) <= first;
        if all_see_its_start && all_see_its_end {
            return;
        }
        let within_block = |position: usize| position.saturating_sub(first).min(KV_BLOCK);
        for (row, scores) in rows.clone().zip(scores.chunks_exact_mut(KV_BLOCK)) {
            let own = self.position_of(row);
            scores[..within_block(self.shape.first_seen(own))].fill(f32::NEG_INFINITY);
            scores[within_block(own + 1)..].fill(f32::NEG_INFINITY);
        }
    }
}
