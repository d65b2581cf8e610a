//! Attention over a cache of keys and values.

use std::ops::Range;

use crate::error::require;
use crate::{DType, Result, StateId, View};

/// What a layer remembers of earlier tokens.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum State {
    /// Keys and values, for [`Attention`].
    KvCache(KvCache),
}

/// The shape of grouped-query attention and of its cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct KvCache {
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The length of a head: a multiple of 8.
    pub head_dim: usize,
    /// For latent attention, the length of a value, which is then the end of its key and has no columns of its own.
    pub latent: Option<usize>,
    /// The positions that a token sees, its own among them, if not all.
    pub window: Option<usize>,
    /// The positions that it can hold.
    pub context: usize,
    /// How keys are stored.
    pub key_type: DType,
    /// How values are stored.
    pub value_type: DType,
}

impl KvCache {
    /// A cache in half precision.
    pub fn new(heads: usize, kv_heads: usize, head_dim: usize, context: usize) -> Self {
        Self {
            heads,
            kv_heads,
            head_dim,
            latent: None,
            window: None,
            context,
            key_type: DType::F16,
            value_type: DType::F16,
        }
    }

    /// The length of a value, and of a head's result.
    pub fn value_dim(&self) -> usize {
        self.latent.unwrap_or(self.head_dim)
    }

    /// The width of a token's queries, keys and values together.
    pub fn qkv_width(&self) -> usize {
        (self.heads + if self.latent.is_some() { 1 } else { 2 } * self.kv_heads) * self.head_dim
    }

    /// The columns of a query, as its start and its end. Latent queries have all their ends first, and then all their
    /// starts, since different products make them.
    pub fn query_columns(&self, head: usize) -> [Range<usize>; 2] {
        let end = self.latent.unwrap_or(0);
        let (start, first) = (self.head_dim - end, self.heads * end + head * (self.head_dim - end));
        [first..first + start, head * end..(head + 1) * end]
    }

    /// The columns of a key.
    pub fn key_columns(&self, kv_head: usize) -> Range<usize> {
        (self.heads + kv_head) * self.head_dim..(self.heads + kv_head + 1) * self.head_dim
    }

    /// The columns of a value.
    pub fn value_columns(&self, kv_head: usize) -> Range<usize> {
        let end = self.key_columns(kv_head + if self.latent.is_some() { 0 } else { self.kv_heads }).end;
        end - self.value_dim()..end
    }

    /// The first position that a token sees.
    pub fn first_seen(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The size of one key, and of one value. `Q8_0` keeps its scales as floats here, so that no two tokens share a word.
    pub fn head_bytes(&self) -> [usize; 2] {
        let bytes = |dtype: DType, dim| if dtype == DType::Q8_0 { dim / 32 * 36 } else { dtype.row_bytes(dim) };
        [bytes(self.key_type, self.head_dim), bytes(self.value_type, self.value_dim())]
    }

    /// Its size when full.
    pub fn bytes(&self) -> usize {
        self.context.saturating_mul(self.kv_heads * self.head_bytes().iter().sum::<usize>())
    }

    /// The size in bytes of its first `tokens` positions without gaps, or an error if it has fewer positions.
    pub fn saved_bytes(&self, tokens: usize) -> Result<usize> {
        require(tokens <= self.context, || {
            format!(
                "KV cache: expected at most its context of {} tokens to save or restore, got {tokens}",
                self.context
            )
        })?;
        Ok(Self { context: tokens, ..*self }.bytes())
    }

    /// Checks that `saved` has the length that [`saved_bytes`](Self::saved_bytes) gives.
    pub fn check_saved(&self, tokens: usize, saved: &[u8]) -> Result<()> {
        let expected = self.saved_bytes(tokens)?;
        require(saved.len() == expected, || {
            format!("KV cache: expected {expected} saved bytes for {tokens} tokens, got {}", saved.len())
        })
    }

    /// Checks that the heads divide as they must, and that the types are `F16`, `F32` or `Q8_0`.
    pub fn check(&self) -> Result<()> {
        for (dtype, dim) in [(self.key_type, self.head_dim), (self.value_type, self.value_dim())] {
            require(matches!(dtype, DType::F16 | DType::F32 | DType::Q8_0), || {
                format!("a KV cache cannot be {dtype}; use f16, f32 or q8_0")
            })?;
            require(dtype != DType::Q8_0 || dim.is_multiple_of(32), || {
                format!("a q8_0 KV cache needs heads of a multiple of 32, and these have {dim}; use f16")
            })?;
        }
        let divides = self.heads.is_multiple_of(self.kv_heads) && (self.head_dim | self.value_dim()).is_multiple_of(8);
        let sized = (1..=self.head_dim).contains(&self.value_dim()) && self.window != Some(0);
        require(divides && sized && self.heads.min(self.context) > 0, || {
            format!("query heads must be a multiple of KV heads, and their length a multiple of 8: {self:?}")
        })
    }

    /// Checks that an operation fits this cache.
    pub fn check_use(&self, op: &Attention) -> Result<()> {
        let widths = op.qkv.width == self.qkv_width() && op.output.width == self.heads * self.value_dim();
        let parts = op.rotation.width <= self.query_columns(0)[0].len()
            && op.sinks.is_none_or(|sinks| sinks.width == self.heads);
        require(widths && parts && op.position.saturating_add(op.qkv.rows) <= self.context, || {
            format!("{op:?} does not fit {self:?}")
        })
    }
}

/// Which two of a head's rotated dimensions turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopePairs {
    /// `2i` and `2i + 1`.
    Adjacent,
    /// `i` and `i + n/2`.
    Halves,
}

/// Rotates queries and keys, stores keys and values from `position` on, and attends causally.
///
/// Whatever the cache held from `position` on is forgotten, which is all that a rollback needs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Attention {
    /// For each token its queries, then its keys, then its values, as [`KvCache`] lays them out.
    pub qkv: View,
    /// For each token the cosine of each pair's angle, then the sines. Dimensions beyond its width are not rotated.
    pub rotation: View,
    /// How dimensions pair up.
    pub pairs: RopePairs,
    /// The cache.
    pub state: StateId,
    /// The first token's position.
    pub position: usize,
    /// A factor on the scores.
    pub scale: f32,
    /// One row, with a score for each head that joins its softmax and adds nothing to its result.
    pub sinks: Option<View>,
    /// For each token its heads' results.
    pub output: View,
}

impl Attention {
    /// Describes the operation.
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
}
