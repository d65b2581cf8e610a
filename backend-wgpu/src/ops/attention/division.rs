//! How one attention operation is divided among workgroups, dispatches and submissions. It needs no device.

use std::ops::Range;

use hotseat_backend_api::DType;
use hotseat_backend_api::op::KvCache;

use crate::features::Matrices;
use crate::kernels::{AttentionKernel, Heads};
use crate::kv_memory::BLOCK;
use crate::ops::{LEAST_SHARED_SCRATCH, MAX_GROUPS, cut};

/// A quad is four query rows, one in each lane of a `vec4`.
const ROWS_PER_QUAD: usize = 4;
const MOST_QUADS: usize = 4;
/// The `vec4`s that fit, with a little to spare, in the 16 KiB of workgroup memory that all GPUs have.
const WORKGROUP_VEC4S: usize = 1000;
/// The `vec4`s in which `attend.wgsl` finds the largest of one quad's scores.
const MAXIMA_PER_QUAD: usize = 8;
/// lavapipe abandons a shader's loops after 65,535 turns, and a desktop's watchdog resets a GPU that runs too long.
const MOST_BLOCKS_PER_SPLIT: usize = 32;
/// The same for a real GPU's matrix units, which take some milliseconds over so many.
const MOST_BLOCKS_PER_SPLIT_ON_MATRICES: usize = 512;
/// `ROWS` of `attend_matrices.wgsl`.
const ROWS_ON_MATRICES: usize = 64;
/// It takes a head's dimensions this many at a time, and has workgroup memory for a slab of up to this many.
const DIMS_PER_ROUND: usize = 32;
const WIDEST_SLAB: usize = 256;
const MOST_SLABS: usize = 2;
/// Enough workgroups to fill a GPU.
const WANTED_WORKGROUPS: usize = 256;
/// The scratch buffer grows for whole multiples of this many tokens, and so never for a step of a few.
const TOKENS_PER_GROWTH: usize = 64;

/// What the device allows.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// The multiply-adds that one submission may hold. One block for one token is never cut, even if it has more.
    pub(super) most_work: usize,
    pub(super) matrices: Option<Matrices>,
    pub(super) is_software: bool,
}

impl Limits {
    /// The matrices, if their kernel takes this cache. One of floats is owed more precision than halves have.
    fn matrices_for(self, shape: &KvCache) -> Option<Matrices> {
        let is_taken = shape.value_dim() == shape.head_dim
            && slabs(shape) <= MOST_SLABS
            && shape.head_dim.is_multiple_of(slabs(shape) * DIMS_PER_ROUND)
            && ![shape.key_type, shape.value_type].contains(&DType::F32);
        if is_taken { self.matrices } else { None }
    }
}

/// The parts that `attend_matrices.wgsl` cuts a head into. They share a workgroup's rows.
fn slabs(shape: &KvCache) -> usize {
    shape.head_dim.div_ceil(WIDEST_SLAB)
}

/// Which positions the tokens see.
#[derive(Clone, Copy, Debug)]
pub(super) enum Seen {
    /// All up to their own, or a window of them. The first token is at `position`.
    All { position: usize },
    /// Each has positions of its own, and at most so many.
    Chosen { most: usize },
}

impl Seen {
    fn is_sparse(self) -> bool {
        matches!(self, Self::Chosen { .. })
    }

    /// How many of so many tokens may have rows in one workgroup.
    fn sharing(self, tokens: usize) -> usize {
        if self.is_sparse() { 1 } else { tokens }
    }
}

/// The kernel that attends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body {
    /// `attend.wgsl`, with this many quads of query rows to a workgroup.
    Plain { quads: usize },
    /// `attend_matrices.wgsl`.
    OnMatrices(Matrices),
}

impl Body {
    fn choose(shape: &KvCache, tokens: usize, limits: Limits) -> Self {
        if let Some(matrices) = limits.matrices_for(shape)
            && query_rows(shape, tokens) >= ROWS_ON_MATRICES / 2
        {
            return Self::OnMatrices(matrices);
        }
        // For each quad, workgroup memory holds its queries, a block's scores and their maxima.
        let quads_that_fit = WORKGROUP_VEC4S / (shape.head_dim + BLOCK + MAXIMA_PER_QUAD);
        // A power of two, since each number of quads is compiled as a kernel of its own.
        let quads_needed = query_rows(shape, tokens).div_ceil(ROWS_PER_QUAD).next_power_of_two();
        Self::Plain { quads: quads_needed.min(quads_that_fit).min(MOST_QUADS) }
    }

    pub(super) fn kernel(self, shape: &KvCache, seen: Seen) -> AttentionKernel {
        let is_sparse = seen.is_sparse();
        let heads = Heads::from(shape);
        match self {
            Self::Plain { quads } => AttentionKernel::Attend { heads, quads, is_sparse },
            Self::OnMatrices(matrices) => AttentionKernel::AttendOnMatrices { heads, matrices, is_sparse },
        }
    }

    fn rows_per_workgroup(self, shape: &KvCache) -> usize {
        match self {
            Self::Plain { quads } => ROWS_PER_QUAD * quads,
            Self::OnMatrices(_) => ROWS_ON_MATRICES / slabs(shape),
        }
    }

    fn most_blocks_per_split(self, limits: Limits) -> usize {
        match self {
            Self::OnMatrices(_) if !limits.is_software => MOST_BLOCKS_PER_SPLIT_ON_MATRICES,
            _ => MOST_BLOCKS_PER_SPLIT,
        }
    }

    pub(super) fn workgroups_per_kv_head(self, shape: &KvCache, seen: Seen, tokens: usize) -> usize {
        let sharing = seen.sharing(tokens);
        tokens / sharing * query_rows(shape, sharing).div_ceil(self.rows_per_workgroup(shape))
    }
}

/// The query rows that share one KV head.
fn query_rows(shape: &KvCache, tokens: usize) -> usize {
    tokens * (shape.heads / shape.kv_heads)
}

/// The scratch buffer for a batch on matrices, whose workgroups have so many rows that few fit in the least size.
///
/// A memory plan leaves a back end room for one more copy of a batch's widest activations, which are no narrower than
/// its queries, keys and values. Partials may take half of that. The rest is for products' rounded inputs.
fn partial_floats_on_matrices(shape: &KvCache, tokens: usize) -> usize {
    let to_fill_gpu = WANTED_WORKGROUPS * ROWS_ON_MATRICES / slabs(shape) * (shape.value_dim() + 2);
    let counted_tokens = tokens - tokens % TOKENS_PER_GROWTH;
    let allowed = LEAST_SHARED_SCRATCH + counted_tokens * shape.qkv_width() / 2;
    to_fill_gpu.clamp(LEAST_SHARED_SCRATCH, allowed)
}

#[derive(Debug)]
pub(super) struct Division {
    pub(super) body: Body,
    pub(super) seen: Seen,
    /// How many positions a token sees at most: the window, or else the context.
    pub(super) window: usize,
    pub(super) splits: usize,
    pub(super) blocks_per_split: usize,
    /// The size of the scratch buffer. No batch needs less than a decode step at any later position, which therefore
    /// never has to grow it.
    pub(super) partial_floats: usize,
    tokens: usize,
    tokens_per_turn: usize,
    splits_per_launch: usize,
    /// The most blocks that one query row meets, in all its splits.
    blocks: usize,
    /// The multiply-adds of one token with one block.
    work_per_block: usize,
}

impl Division {
    pub(super) fn new(shape: &KvCache, seen: Seen, tokens: usize, limits: Limits) -> Self {
        let body = Body::choose(shape, seen.sharing(tokens), limits);

        // Each of a workgroup's tokens after the first sees one position more, and a window may open anywhere in a
        // block.
        let window = shape.window.unwrap_or(usize::MAX).min(shape.context);
        let reach = |tokens_per_workgroup: usize| window + (tokens_per_workgroup - 1) + (BLOCK - 1);
        let places = match seen {
            Seen::All { position } => (position + tokens).min(reach(tokens.min(body.rows_per_workgroup(shape)))),
            Seen::Chosen { most } => most,
        };
        let blocks = places.div_ceil(BLOCK);
        // A sparse cache is attended to in full only within the budget, so room for all its context would go unused.
        let most_places = if shape.sparse { places } else { shape.context.min(reach(ROWS_ON_MATRICES)) };

        let work_per_block = shape.heads * BLOCK * (shape.head_dim + shape.value_dim());
        let affordable_blocks = (limits.most_work / work_per_block).max(1);
        let tokens_in_one_grid = MAX_GROUPS / body.workgroups_per_kv_head(shape, seen, 1);
        let affordable_tokens = (affordable_blocks / blocks).min(tokens_in_one_grid).clamp(1, tokens);
        let longest_split = body.most_blocks_per_split(limits).min(affordable_blocks);

        // One token's partials for one split: each head's sums, its largest score and its total weight.
        let floats_per_split = shape.heads * (shape.value_dim() + 2);
        let splits_of_full_cache = most_places.div_ceil(BLOCK).div_ceil(MOST_BLOCKS_PER_SPLIT.min(affordable_blocks));
        let floats_for_batch = match body {
            Body::OnMatrices(_) => partial_floats_on_matrices(shape, tokens),
            Body::Plain { .. } => LEAST_SHARED_SCRATCH,
        };
        let partial_floats = floats_for_batch.max(floats_per_split * splits_of_full_cache);

        let workgroups_per_split = body.workgroups_per_kv_head(shape, seen, affordable_tokens) * shape.kv_heads;
        let splits_to_fill_gpu = WANTED_WORKGROUPS / workgroups_per_split;
        let splits_with_room = partial_floats / floats_per_split;
        let fewest_splits = blocks.div_ceil(longest_split);
        let most_splits = match body {
            // Splits that shorten the turn add no workgroups to a launch.
            Body::OnMatrices(_) => splits_with_room / affordable_tokens,
            Body::Plain { .. } => splits_with_room,
        };
        let splits = splits_to_fill_gpu.min(blocks).min(most_splits).max(fewest_splits);
        let blocks_per_split = blocks.div_ceil(splits);

        // A single split writes the output itself, and needs no room for partials.
        let tokens_with_room = if splits == 1 { tokens } else { splits_with_room / splits };
        let mut tokens_per_turn = affordable_tokens.min(tokens_with_room);
        // A turn that another follows should not end in a workgroup that is mostly empty.
        let tokens_of_full_workgroup = seen.sharing(body.rows_per_workgroup(shape) / query_rows(shape, 1)).max(1);
        if tokens_of_full_workgroup < tokens_per_turn && tokens_per_turn < tokens {
            tokens_per_turn -= tokens_per_turn % tokens_of_full_workgroup;
        }
        Self {
            body,
            seen,
            window,
            splits,
            blocks_per_split,
            partial_floats,
            tokens,
            tokens_per_turn,
            splits_per_launch: if blocks <= affordable_blocks { splits } else { affordable_blocks / blocks_per_split },
            blocks,
            work_per_block,
        }
    }

    /// The tokens of each turn.
    pub(super) fn turns(&self) -> impl Iterator<Item = Range<usize>> {
        cut(self.tokens, self.tokens_per_turn)
    }

    /// The splits of each of a turn's dispatches.
    pub(super) fn launches(&self) -> impl Iterator<Item = Range<usize>> {
        cut(self.splits, self.splits_per_launch)
    }

    /// The most multiply-adds that a dispatch of so many tokens and splits has.
    pub(super) fn work(&self, tokens: usize, splits: usize) -> usize {
        tokens * self.blocks.min(splits * self.blocks_per_split) * self.work_per_block
    }
}
