//! Attention. Positions are split among blocks when there are too few queries to fill a GPU, so the splits' partial
//! results never need more memory than a few hundred blocks' worth.

use candle_core::Result;
use hotseat_backend_api::op::{Attention, KvCache, RopePairs};

use super::Argument::{Float, Null, Size};
use super::{Kernel, Launcher, first, rows, start, start_or_null};
use crate::driver::Driver;
use crate::strict::Bound;
use crate::twins::attention::KvMemory;

const WANTED_BLOCKS: usize = 512;
/// The floats of queries that fit in 48 KiB of shared memory, beside a tile's scores.
const QUERY_FLOATS: usize = 16 * 576;

/// A shape without what the kernels are told at each launch, so that all of a model's layers share them.
pub(crate) fn heads_only(mut shape: KvCache) -> KvCache {
    (shape.context, shape.window) = (0, None);
    shape
}

/// The positions in a tile, and the threads of a block. Long values need more threads, for their sums to fit registers.
pub(crate) fn tile(shape: &KvCache) -> usize {
    if shape.value_dim() > 256 { 128 } else { 64 }
}

/// The queries that a block takes. There are two sizes: for one token, whose heads are shared out evenly, and for many.
pub(super) fn block_rows(shape: &KvCache, tokens: usize) -> usize {
    let (most, group) = ((QUERY_FLOATS / shape.head_dim).clamp(1, 16), shape.heads / shape.kv_heads);
    let few = group.div_ceil(group.div_ceil(most)).next_multiple_of(4).min(most);
    if tokens == 1 || tokens * group <= few { few } else { most }
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn attend(
        &self,
        op: &Attention,
        memory: &KvMemory,
        [qkv, rotation, output]: [Bound; 3],
        sinks: Option<Bound>,
    ) -> Result<()> {
        let (shape, tokens, context) = (heads_only(memory.shape), op.qkv.rows, memory.shape.context);
        let stored = [&memory.keys, &memory.values]
            .map(|stored| [start(&stored.elements), start_or_null(stored.scales.as_ref())]);
        let sizes = [op.rotation.width / 2, (op.pairs == RopePairs::Halves).into(), op.position, context].map(Size);
        let common = [&rows(qkv)[..], &rows(rotation), stored.as_flattened(), &sizes].concat();
        self.launch(Kernel::StoreKv(shape), [shape.kv_heads, tokens, 1], &[&common])?;

        let (block_rows, tile) = (block_rows(&shape, tokens), tile(&shape));
        let row_blocks = (tokens * shape.heads / shape.kv_heads).div_ceil(block_rows);
        let first_tile = memory.shape.first_seen(op.position) / tile;
        let tiles = (op.position + tokens).div_ceil(tile) - first_tile;
        let splits = (WANTED_BLOCKS / (row_blocks * shape.kv_heads)).clamp(1, tiles);
        let partials =
            (splits > 1).then(|| self.scratch(tokens * shape.heads * splits, shape.value_dim() + 2)).transpose()?;
        let results = [&rows(output)[..], &[start_or_null(partials.as_ref()), Size(splits)]].concat();
        let window = memory.shape.window.map_or(context, |window| window.min(context));
        let sizes = [tokens, window, first_tile, tiles.div_ceil(splits)].map(Size);
        self.launch(
            Kernel::Attend { shape, rows: block_rows },
            [row_blocks, shape.kv_heads, splits],
            &[&common, &results, &[sinks.map_or(Null, first)], &sizes, &[Float(op.scale)]],
        )?;
        if splits > 1 { self.launch(Kernel::MergeSplits(shape), [shape.heads, tokens, 1], &[&results]) } else { Ok(()) }
    }
}
