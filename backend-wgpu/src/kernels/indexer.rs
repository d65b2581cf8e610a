//! The indexer's kernels, and how each is assembled from its shader files.

use super::sums;
use crate::features::Features;

/// `POOLS` of score_pools.wgsl: the pools that one workgroup scores.
pub(crate) const SCORED_POOLS: usize = 64;
/// `TEAMS` of score_pools.wgsl. Each takes [`HEADS_PER_TEAM`] of one token's heads.
const TEAMS: usize = 8;
const HEADS_PER_TEAM: usize = 4;
/// A whole subgroup on most GPUs.
const LEAST_THREADS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum IndexerKernel {
    PoolByMean { dim: usize },
    PoolByGates { dim: usize },
    ScorePools { heads: usize, dim: usize },
    SelectPools,
}

/// The tokens that one workgroup scores pools for: a power of two.
pub(crate) fn scored_tokens(heads: usize) -> usize {
    TEAMS / heads.div_ceil(HEADS_PER_TEAM).next_power_of_two().min(TEAMS)
}

impl IndexerKernel {
    pub(super) fn source(self, features: Features) -> String {
        let pool_keys = |dim: usize, pooling: &str| {
            let threads = dim.next_power_of_two().max(LEAST_THREADS);
            let body = shaders!("rows", "indexer/pool_keys");
            format!("const DIM = {dim}u; const THREADS = {threads}u;\n{body}{pooling}{}", sums(features))
        };
        match self {
            Self::PoolByMean { dim } => pool_keys(dim, shaders!("indexer/pool_by_mean")),
            Self::PoolByGates { dim } => pool_keys(dim, shaders!("indexer/pool_by_gates")),
            Self::ScorePools { heads, dim } => {
                let tokens = scored_tokens(heads);
                let body = shaders!("rows", "indexer/ranks", "indexer/score_pools");
                format!("const HEADS = {heads}u; const DIM = {dim}u; const TOKENS = {tokens}u;\n{body}")
            }
            Self::SelectPools => shaders!("rows", "indexer/ranks", "indexer/select_pools").into(),
        }
    }
}
