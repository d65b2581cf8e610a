//! What sparse attention sees. A token's chosen pools and then its unfinished one are taken as a short sequence of its
//! own, which is copied together a block at a time. From there on it is plain attention.

use hotseat_backend_api::op::SparseAttention;

use crate::kernels::KV_BLOCK;
use crate::ops::kv::HeadLayout;
use crate::pool::Grid;

/// The positions that each token of an operation sees.
#[derive(Clone, Copy)]
pub(crate) struct Choice<'a> {
    pub(crate) op: &'a SparseAttention,
    /// The contents of [`SparseAttention::chosen`].
    pub(crate) pools: Grid<'a, f32>,
}

impl Choice<'_> {
    /// Fills `pair` with one `block` of what a token sees, from one KV head's memory.
    pub(super) fn gather(&self, layout: &HeadLayout, head: &[u8], token: usize, block: usize, pair: &mut [u8]) {
        let pool = self.op.pool;
        let complete = (self.op.attention.position + token + 1) / pool;
        let chosen = self.pools.row(token);
        let seen = self.op.seen(token);
        for first in (block * KV_BLOCK..seen.min((block + 1) * KV_BLOCK)).step_by(pool) {
            let number = chosen.get(first / pool).map_or(complete, |&number| (number as usize).min(complete - 1));
            let positions = number * pool..number * pool + pool.min(seen - first);
            layout.gather(head, positions, first % KV_BLOCK, pair);
        }
    }
}
