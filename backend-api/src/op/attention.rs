//! Attention over a cache of keys and values.

use super::check::Views;
use crate::{BufferId, Result, StateId, View};

/// How rope (rotary position embedding) pairs up a head's `n` rotated dimensions. Each pair turns by its own angle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// Pair `i` is dimensions `2i` and `2i + 1`.
    Adjacent,
    /// Pair `i` is dimensions `i` and `i + n/2`.
    Halves,
}

/// Rotates queries and keys, stores keys and values from `position` on, and attends causally.
///
/// The rows are consecutive tokens of one sequence. Whatever the cache held from `position` on is forgotten, which is
/// all that a rollback needs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attention {
    /// For each token its queries, keys and values, as [`KvCache`](super::KvCache) draws them.
    pub qkv: View,
    /// For each token the cosine of each pair's angle, then the sines. Its width is the number of dimensions that are
    /// rotated, which are the first of each query and key. For a back end with
    /// [`compact_kv`](crate::Extensions::compact_kv) or [`sparse_attention`](crate::Extensions::sparse_attention)
    /// it may be no columns of `qkv`, and nothing is rotated.
    pub rotation: View,
    /// How the rotated dimensions pair up.
    pub pairs: RopePairs,
    /// The sequence's KV cache for this layer.
    pub state: StateId,
    /// The first token's position in its sequence, counted from 0.
    pub position: usize,
    /// A factor on the scores, before the softmax.
    pub scale: f32,
    /// One row, with a score for each query head that joins its softmax and adds nothing to its result.
    pub sinks: Option<View>,
    /// For each token its query heads' results, each as long as a value.
    pub output: View,
}

impl Attention {
    /// Describes the operation, without sinks.
    pub fn new(
        qkv: View,
        rotation: View,
        pairs: RopePairs,
        state: StateId,
        position: usize,
        scale: f32,
        output: View,
    ) -> Self {
        Self { qkv, rotation, pairs, state, position, scale, sinks: None, output }
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("Attention", "output", self.output, buffer_floats)?;
        views.per_token("qkv", self.qkv)?;
        let has_no_rope = self.rotation == self.qkv.slice_columns(0..0);
        if !has_no_rope {
            views.per_token("rotation", self.rotation)?.has_width_in_multiples_of(2, "a sine for each cosine")?;
        }
        if let Some(sinks) = self.sinks {
            views.one_row("sinks", sinks)?;
        }
        Ok(self.output)
    }
}
