//! Attention. Positions are split among blocks when there are too few queries to fill a GPU, so the splits' partial
//! results never need more memory than a few hundred blocks' worth.

use candle_core::Result;
use hotseat_backend_api::op::{Attention, RopePairs};

use super::Argument::{Float, Size};
use super::{Kernel, Launcher, rows, start, start_or_null};
use crate::driver::Driver;
use crate::strict::Bound;
use crate::twins::attention::KvMemory;

const TILE: usize = 64;
const WANTED_BLOCKS: usize = 512;

impl<D: Driver> Launcher<D> {
    pub(crate) fn attend(&self, op: &Attention, memory: &KvMemory, [qkv, rotation, output]: [Bound; 3]) -> Result<()> {
        let (mut shape, tokens) = (memory.shape, op.qkv.rows);
        let context = std::mem::take(&mut shape.context);
        let stored = [&memory.keys, &memory.values]
            .map(|stored| [start(&stored.elements), start_or_null(stored.scales.as_ref())]);
        let sizes = [op.rotation.width / 2, (op.pairs == RopePairs::Halves).into(), op.position, context].map(Size);
        let common = [&rows(qkv)[..], &rows(rotation), stored.as_flattened(), &sizes].concat();
        self.launch(Kernel::StoreKv(shape), [shape.kv_heads, tokens, 1], &[&common])?;

        let queries = tokens * shape.heads / shape.kv_heads;
        let block_rows = if queries <= 4 { 4 } else { 16.min(4096 / shape.head_dim).max(1) };
        let (row_blocks, tiles) = (queries.div_ceil(block_rows), (op.position + tokens).div_ceil(TILE));
        let splits = (WANTED_BLOCKS / (row_blocks * shape.kv_heads)).clamp(1, tiles);
        let partials =
            (splits > 1).then(|| self.scratch(tokens * shape.heads * splits, shape.head_dim + 2)).transpose()?;
        let results = [&rows(output)[..], &[start_or_null(partials.as_ref()), Size(splits)]].concat();
        let own = [Size(tokens), Size(tiles.div_ceil(splits)), Float(op.scale)];
        self.launch(
            Kernel::Attend { shape, rows: block_rows },
            [row_blocks, shape.kv_heads, splits],
            &[&common, &results, &own],
        )?;
        if splits > 1 { self.launch(Kernel::MergeSplits(shape), [shape.heads, tokens, 1], &[&results]) } else { Ok(()) }
    }
}
