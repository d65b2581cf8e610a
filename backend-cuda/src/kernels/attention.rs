//! Attention. Positions are split among blocks when there are too few queries to fill a GPU, so the splits' partial
//! results never need more memory than a few hundred blocks' worth.

use candle_core::Result;
use hotseat_backend_api::DType;
use hotseat_backend_api::op::{Attention, KvCache, RopePairs};

use super::Argument::{Float, Null, Size};
use super::{Cores, Kernel, Launcher, THREADS, WARP, first, rows, rows_or_null, start, start_or_null};
use crate::driver::Driver;
use crate::kv_memory::KvMemory;
use crate::strict::{Bind, Bound};

/// The most blocks that a multiprocessor has room for at once. Long heads and older cards have room for fewer.
const RESIDENT_BLOCKS: usize = 3;
/// The floats of queries that fit in 48 KiB of shared memory, beside a tile's scores.
const QUERY_FLOATS: usize = 16 * 576;
/// The halves of keys and values that a block on the tensor cores keeps in shared memory: 32 KiB, or a little more.
const TILE_HALVES: usize = 16 * 2 * 576;
/// The most positions in a tile whose scores warps share, which also takes shared memory.
const MOST_SHARED_TILE: usize = 32;
/// The rows, and the halves in a row, of what the tensor cores multiply.
const FRAGMENT: usize = 16;
const WARPS: usize = THREADS / WARP;

/// A shape without what the kernels are told at each launch, so that all of a model's layers share them.
pub(crate) fn heads_only(mut shape: KvCache) -> KvCache {
    shape.context = 0;
    shape.window = None;
    shape.ring = None;
    shape.sparse = false;
    shape
}

/// The pools that the tokens of sparse attention see.
#[derive(Clone, Copy)]
pub(crate) struct Chosen<'a> {
    pub(crate) pools: Bound<'a>,
    /// The tokens in a pool.
    pub(crate) pool: usize,
}

/// What a block takes at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blocking {
    pub(crate) cores: Cores,
    /// Queries, which are tokens × the heads of one KV head.
    pub(crate) rows: usize,
    /// Positions.
    pub(crate) tile: usize,
    /// Whether each token sees positions of its own, so that a block takes only one.
    pub(crate) is_sparse: bool,
}

impl Blocking {
    /// A block has a thread for each position of a tile. Long values need more threads, for their sums to fit
    /// registers. There are two numbers of rows: for one token, whose heads are shared out evenly, and for many.
    pub(crate) fn plain(shape: &KvCache, tokens: usize) -> Self {
        let (most, group) = ((QUERY_FLOATS / shape.head_dim).clamp(1, 16), shape.heads / shape.kv_heads);
        let few = group.div_ceil(group.div_ceil(most)).next_multiple_of(4).min(most);
        let rows = if tokens == 1 || tokens * group <= few { few } else { most };
        Self { cores: Cores::Plain, rows, tile: if shape.value_dim() > 256 { 128 } else { 64 }, is_sparse: false }
    }

    pub(crate) fn plain_and_sparse(shape: &KvCache) -> Self {
        Self { is_sparse: true, ..Self::plain(shape, 1) }
    }

    /// `None` for a cache of floats, which halves would round, and for heads that do not divide into fragments.
    pub(crate) fn on_tensor_cores(shape: &KvCache) -> Option<Self> {
        // A long head's queries and sums do not fit one warp's registers, so all the warps then share the same rows.
        Self::with_sharers(shape, if shape.head_dim > 256 { WARPS } else { 1 })
    }

    pub(crate) fn on_tensor_cores_and_sparse(shape: &KvCache) -> Option<Self> {
        // If one token's rows fill only one warp, the others have work only if they share those.
        let has_few_rows = shape.heads / shape.kv_heads <= FRAGMENT;
        let shared = if has_few_rows { Self::with_sharers(shape, WARPS) } else { None };
        Some(Self { is_sparse: true, ..shared.or_else(|| Self::on_tensor_cores(shape))? })
    }

    /// On the tensor cores, with so many warps for the same rows.
    fn with_sharers(shape: &KvCache, sharers: usize) -> Option<Self> {
        let key_dim = shape.head_dim;
        let divides = key_dim.is_multiple_of(FRAGMENT) && shape.value_dim().is_multiple_of(sharers * FRAGMENT);
        let is_halves = ![shape.key_type, shape.value_type].contains(&DType::F32);
        // Where values lie in their keys, a second tile of keys takes the place of theirs.
        let position_halves = key_dim + if shape.values_in_keys { key_dim } else { shape.value_dim() };
        let fits = |&tile: &usize| tile * position_halves <= TILE_HALVES && (sharers == 1 || tile <= MOST_SHARED_TILE);
        let tile = [64, 32, 16].into_iter().find(fits)?;
        let rows = WARPS / sharers * FRAGMENT;
        (divides && is_halves).then_some(Self { cores: Cores::Tensor, rows, tile, is_sparse: false })
    }

    fn choose(shape: &KvCache, cores: Cores, tokens: usize, chosen: Option<Chosen>) -> Self {
        let on_tensor_cores = match (cores, chosen) {
            (Cores::Plain, _) => None,
            (Cores::Tensor, Some(_)) => Self::on_tensor_cores_and_sparse(shape),
            (Cores::Tensor, None) => Self::on_tensor_cores(shape),
        };
        on_tensor_cores.unwrap_or_else(|| match chosen {
            Some(_) => Self::plain_and_sparse(shape),
            None => Self::plain(shape, tokens),
        })
    }
}

impl<D: Driver> Launcher<D> {
    pub(crate) fn attend(
        &self,
        op: &Attention,
        memory: &KvMemory,
        cores: Cores,
        chosen: Option<Chosen>,
        bind: Bind,
    ) -> Result<()> {
        let tokens_at_once = (self.most_converted_floats / query_floats(&memory.shape)).max(1);
        for first in (0..op.qkv.rows).step_by(tokens_at_once) {
            let turn = first..op.qkv.rows.min(first + tokens_at_once);
            let mut op = *op;
            op.position += first;
            for view in [&mut op.qkv, &mut op.rotation, &mut op.output] {
                *view = view.slice_rows(turn.clone());
            }
            let chosen = chosen.map(|chosen| Chosen { pools: chosen.pools.slice_rows(turn), ..chosen });
            self.attend_at_once(&op, memory, cores, chosen, bind)?;
        }
        Ok(())
    }

    fn attend_at_once(
        &self,
        op: &Attention,
        memory: &KvMemory,
        cores: Cores,
        chosen: Option<Chosen>,
        bind: Bind,
    ) -> Result<()> {
        let shape = heads_only(memory.shape);
        let tokens = op.qkv.rows;
        let blocking = Blocking::choose(&shape, cores, tokens, chosen);
        let is_on_tensor_cores = blocking.cores == Cores::Tensor;

        let group = shape.heads / shape.kv_heads;
        let row_blocks = match chosen {
            Some(_) => tokens * group.div_ceil(blocking.rows),
            None => (tokens * group).div_ceil(blocking.rows),
        };
        // As `sight.cuh` counts them. An unfinished pool is taken at its longest, so that every token is split alike.
        let places = match chosen {
            Some(Chosen { pools, pool }) => 0..(pools.view.width + 1) * pool - 1,
            None => memory.shape.first_seen(op.position)..op.position + tokens,
        };
        let first_tile = places.start / blocking.tile;
        let tiles = places.end.div_ceil(blocking.tile) - first_tile;
        let wanted_blocks = RESIDENT_BLOCKS * self.driver.multiprocessors();
        let most_splits = (wanted_blocks / (row_blocks * shape.kv_heads)).max(1);
        let tiles_per_split = tiles.div_ceil(most_splits);
        let splits = tiles.div_ceil(tiles_per_split);

        // Room for the most splits, so that the scratch memory does not grow with the context.
        let partial_rows = if most_splits > 1 { tokens * shape.heads * most_splits } else { 0 };
        let [queries, partials] =
            self.scratch.areas([tokens * query_floats(&shape), partial_rows * (shape.value_dim() + 2)])?;
        let queries = [if is_on_tensor_cores { start(&queries) } else { Null }];
        let partials = if splits > 1 { start(&partials) } else { Null };

        let stored = [&memory.keys, memory.value_rows()]
            .map(|stored| [start(&stored.elements), start_or_null(stored.scales.as_ref())]);
        let is_in_halves = op.pairs == RopePairs::Halves;
        let sizes = [op.rotation.width / 2, is_in_halves.into(), op.position, memory.shape.slots()].map(Size);
        let heads = [&rows(bind(op.qkv))[..], &rows(bind(op.rotation)), stored.as_flattened(), &sizes].concat();
        let tasks = 2 * shape.kv_heads + if is_on_tensor_cores { shape.heads } else { 0 };
        self.launch(Kernel::StoreKv(shape), [tasks.div_ceil(WARPS), tokens, 1], &[&heads, &queries])?;

        let results = [&rows(bind(op.output))[..], &[partials, Size(splits)]].concat();
        let sinks = [op.sinks.map(bind).map_or(Null, first)];
        let context = memory.shape.context;
        let window = memory.shape.window.map_or(context, |window| window.min(context));
        let sizes = [tokens, window, first_tile, tiles_per_split].map(Size);
        let pools = rows_or_null(chosen.map(|chosen| chosen.pools));
        let pool_sizes = chosen.map_or([0; 2], |chosen| [chosen.pools.view.width, chosen.pool.ilog2() as usize]);
        self.launch(
            Kernel::Attend { shape, blocking },
            [row_blocks, shape.kv_heads, splits],
            &[&heads, &results, &sinks, &sizes, &[Float(op.scale)], &queries, &pools, &pool_sizes.map(Size)],
        )?;
        if splits > 1 {
            let blocks = [shape.heads, tokens, shape.value_dim().div_ceil(WARP)];
            self.launch(Kernel::MergeSplits(shape), blocks, &[&results])?;
        }
        Ok(())
    }
}

/// The floats that a token's queries take as halves.
fn query_floats(shape: &KvCache) -> usize {
    shape.heads * shape.head_dim / 2
}
