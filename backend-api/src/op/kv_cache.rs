//! The shape of attention's heads, and of the cache that holds their keys and values.

use std::ops::Range;

use super::check::{Named, expect};
use super::{Attention, SparseAttention};
use crate::error::require;
use crate::{DType, Result};

/// The dimensions of a quantised key or value that share one scale.
const SCALED_DIMS: usize = 32;

/// What one layer remembers of one sequence's earlier tokens, in a form that only its back end reads.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum State {
    /// Keys and values, for [`Attention`].
    KvCache(KvCache),
}

/// The shape of grouped-query attention and of its cache.
///
/// It also lays out a token's row of [`Attention::qkv`]. With 4 query heads and 2 KV heads, each cell being `head_dim`
/// floats, and with `q0` and `q1` attending to `k0` and `v0`:
///
/// ```text
/// | q0 | q1 | q2 | q3 | k0 | k1 | v0 | v1 |
/// ```
///
/// In latent attention a query or a key has two parts: a *start* of `head_dim − latent` floats, which rope may rotate,
/// and an *end* of `latent` floats. A key's end is also its value. The queries' ends and starts come from different
/// products, so all the ends are first. With 2 query heads and 1 KV head:
///
/// ```text
/// |   q0 end   |   q1 end   | q0 start | q1 start | k0 start | k0 end = v0 |
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct KvCache {
    /// The number of query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// The number of key heads, and of value heads.
    pub kv_heads: usize,
    /// The dimensions of a query or a key: a multiple of 8.
    pub head_dim: usize,
    /// For latent attention, the dimensions of a value, which is then the end of its key: a multiple of 8.
    pub latent: Option<usize>,
    /// For a sliding window, how many positions a token sees, its own among them.
    pub window: Option<usize>,
    /// How many positions the cache has room for.
    pub context: usize,
    /// How keys are stored: `F16`, `F32`, `Q8_0`, or as an [extension](crate::Extensions::compact_kv) `Q4_0`.
    ///
    /// `Q4_0` rounds as ggml does. Of each 32 dimensions, the first of the largest magnitude, divided by −8, is the
    /// scale. A quant is `min(⌊x / scale + 8.5⌋, 15)`, and stands for `(quant − 8) × scale`, the scale rounded to a half.
    pub key_type: DType,
    /// How values are stored, in one of the same types.
    pub value_type: DType,
    /// For a sliding window, how many of the latest positions are kept, if not all. Each position then overwrites the one
    /// that is `ring` before it. It is an [extension](crate::Extensions::compact_kv), and
    /// [`ring_for`](Self::ring_for) gives the least that serves.
    pub ring: Option<usize>,
    /// For latent attention, whether values are read from the ends of the keys, and not stored again. Both types must
    /// then be the same. It is an [extension](crate::Extensions::compact_kv).
    pub values_in_keys: bool,
    /// Whether [`SparseAttention`] may use it too, so that each position should be cheap to read by itself. It then has
    /// no window. It is an [extension](crate::Extensions::sparse_attention).
    pub sparse: bool,
}

impl KvCache {
    /// A ring is a whole number of blocks of this many positions.
    pub const RING_BLOCK: usize = 64;

    /// A cache in half precision, with no window and not latent.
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
            ring: None,
            values_in_keys: false,
            sparse: false,
        }
    }

    /// The least ring that serves a window, for operations of up to `tokens` tokens.
    pub fn ring_for(window: usize, tokens: usize) -> usize {
        (window + tokens.max(Self::RING_BLOCK)).next_multiple_of(Self::RING_BLOCK)
    }

    /// How many positions it holds at once.
    pub fn slots(&self) -> usize {
        self.ring.map_or(self.context, |ring| ring.min(self.context))
    }

    /// Which of its [`slots`](Self::slots) a position is stored in.
    pub fn slot_of(&self, position: usize) -> usize {
        self.ring.map_or(position, |ring| position % ring)
    }

    /// The dimensions of a value, and so of a query head's result.
    pub fn value_dim(&self) -> usize {
        self.latent.unwrap_or(self.head_dim)
    }

    /// The floats in a token's qkv row.
    pub fn qkv_width(&self) -> usize {
        let separate_values = if self.latent.is_some() { 0 } else { self.kv_heads };
        (self.heads + self.kv_heads + separate_values) * self.head_dim
    }

    /// A query's columns in the qkv row: those of its start, then those of its end. Only a latent query has an end.
    pub fn query_columns(&self, head: usize) -> [Range<usize>; 2] {
        let end_dim = self.latent.unwrap_or(0);
        let start = self.heads * end_dim + head * self.start_dim();
        let end = head * end_dim;
        [start..start + self.start_dim(), end..end + end_dim]
    }

    /// The dimensions of a query's or a key's start, which is all of it unless attention is latent.
    fn start_dim(&self) -> usize {
        self.head_dim - self.latent.unwrap_or(0)
    }

    /// A key's columns in the qkv row.
    pub fn key_columns(&self, kv_head: usize) -> Range<usize> {
        let first = (self.heads + kv_head) * self.head_dim;
        first..first + self.head_dim
    }

    /// A value's columns in the qkv row.
    pub fn value_columns(&self, kv_head: usize) -> Range<usize> {
        let key = self.key_columns(kv_head);
        if let Some(latent) = self.latent {
            return key.end - latent..key.end;
        }
        let all_keys = self.kv_heads * self.head_dim;
        key.start + all_keys..key.end + all_keys
    }

    /// The earliest position that the token at `position` attends to.
    pub fn first_seen(&self, position: usize) -> usize {
        match self.window {
            Some(window) => (position + 1).saturating_sub(window),
            None => 0,
        }
    }

    /// The bytes of one stored key, then those of one stored value, which are none if it lies in its key.
    pub fn head_bytes(&self) -> [usize; 2] {
        let value_bytes = if self.values_in_keys { 0 } else { stored_bytes(self.value_type, self.value_dim()) };
        [stored_bytes(self.key_type, self.head_dim), value_bytes]
    }

    /// The bytes of the whole cache, with all of its context.
    pub fn bytes(&self) -> usize {
        self.bytes_of(self.slots())
    }

    fn bytes_of(&self, positions: usize) -> usize {
        let [key_bytes, value_bytes] = self.head_bytes();
        positions.saturating_mul(self.kv_heads * (key_bytes + value_bytes))
    }

    /// The positions that are saved of a sequence of `tokens`: all of them, but of a ring only those from the start of
    /// the [block](Self::RING_BLOCK) in which the next token's window opens.
    pub fn saved_positions(&self, tokens: usize) -> Range<usize> {
        let first = if self.ring.is_some() { self.first_seen(tokens) } else { 0 };
        first / Self::RING_BLOCK * Self::RING_BLOCK..tokens
    }

    /// The bytes of the [saved positions](Self::saved_positions) without gaps, or an error if the context is shorter than that.
    pub fn saved_bytes(&self, tokens: usize) -> Result<usize> {
        let expected = format_args!("at most {} tokens (the context)", self.context);
        expect(tokens <= self.context, "a saved KV cache", expected, tokens)?;
        Ok(self.bytes_of(self.saved_positions(tokens).len()))
    }

    /// Checks that `saved` has the length that [`saved_bytes`](Self::saved_bytes) gives.
    pub fn check_saved(&self, tokens: usize, saved: &[u8]) -> Result<()> {
        let bytes = self.saved_bytes(tokens)?;
        expect(saved.len() == bytes, "a saved KV cache", format_args!("{bytes} bytes for {tokens} tokens"), saved.len())
    }

    /// Checks that every field is as its documentation asks, and that none is zero.
    pub fn check(&self) -> Result<()> {
        let Self { heads, kv_heads, head_dim, context, .. } = *self;
        check_type(self.key_type, head_dim)?;
        check_type(self.value_type, self.value_dim())?;

        let is_grouped = heads > 0 && heads.is_multiple_of(kv_heads);
        expect(is_grouped, "KvCache.heads", format_args!("a positive multiple of the {kv_heads} KV heads"), heads)?;
        expect(head_dim > 0 && head_dim.is_multiple_of(8), "KvCache.head_dim", "a positive multiple of 8", head_dim)?;
        if let Some(latent) = self.latent {
            let ends_a_key = (1..=head_dim).contains(&latent) && latent.is_multiple_of(8);
            let expected = format_args!("a multiple of 8 from 8 to {head_dim} (head_dim)");
            expect(ends_a_key, "KvCache.latent", expected, latent)?;
        }
        if let Some(window) = self.window {
            expect(window > 0, "KvCache.window", "at least 1 position", window)?;
        }
        if let Some(ring) = self.ring {
            let holds_the_window = self.window.is_some_and(|window| ring >= Self::ring_for(window, 1));
            let expected = format_args!("whole blocks of {}, one more than a window takes", Self::RING_BLOCK);
            expect(holds_the_window && ring.is_multiple_of(Self::RING_BLOCK), "KvCache.ring", expected, ring)?;
        }
        if self.values_in_keys {
            let can_share = self.latent.is_some() && self.key_type == self.value_type;
            expect(can_share, "KvCache.values_in_keys", "latent attention of one type", format_args!("{self:?}"))?;
        }
        if let Some(window) = self.window {
            expect(!self.sparse, "KvCache.window", "none in a sparse cache", window)?;
        }
        expect(context > 0, "KvCache.context", "at least 1 position", context)
    }

    /// Checks that an operation's views have this shape's widths, and that its tokens end within the context.
    pub fn check_use(&self, op: &Attention) -> Result<()> {
        let named = |field, view| Named::new("Attention", field, view);
        named("qkv", op.qkv).has_width(self.qkv_width(), "the cache's queries, keys and values")?;
        named("output", op.output).has_width(self.heads * self.value_dim(), "a value for each query head")?;
        if let Some(sinks) = op.sinks {
            named("sinks", sinks).has_width(self.heads, "a score for each query head")?;
        }
        if op.rotation.width > self.start_dim() {
            let expected = format_args!("a width of at most {} (what a head can rotate)", self.start_dim());
            return Err(named("rotation", op.rotation).refuse(expected, op.rotation.width));
        }
        if let Some(ring) = self.ring {
            // The last token must not overwrite what the first one sees.
            let in_use = op.position.saturating_add(op.qkv.rows) - self.first_seen(op.position);
            let expected = format_args!("tokens that fit a ring of {ring} together with their window");
            expect(in_use <= ring, "Attention.qkv", expected, op.qkv.rows)?;
        }
        expect(
            op.position.saturating_add(op.qkv.rows) <= self.context,
            "Attention.position",
            format_args!("tokens that end within the context of {}", self.context),
            format_args!("{} from position {}", op.qkv.rows, op.position),
        )
    }

    /// As [`check_use`](Self::check_use), and checks that the cache is sparse.
    pub fn check_sparse_use(&self, op: &SparseAttention) -> Result<()> {
        expect(self.sparse, "SparseAttention.attention.state", "a sparse cache", "a plain one")?;
        self.check_use(&op.attention)
    }
}

/// The bytes of a key or a value. No two tokens share a 32-bit word: `Q8_0` keeps its scales as `f32` here, and `Q4_0`
/// fills its last word of halves up.
fn stored_bytes(dtype: DType, dims: usize) -> usize {
    match dtype {
        DType::Q8_0 => dims / SCALED_DIMS * (SCALED_DIMS + size_of::<f32>()),
        DType::Q4_0 => dtype.row_bytes(dims).next_multiple_of(size_of::<u32>()),
        _ => dtype.row_bytes(dims),
    }
}

/// A user chooses the type, so these errors give the remedy.
fn check_type(dtype: DType, dims: usize) -> Result<()> {
    require(matches!(dtype, DType::F16 | DType::F32 | DType::Q8_0 | DType::Q4_0), || {
        format!("a KV cache cannot be {dtype}; use f16, f32, q8_0 or q4_0")
    })?;
    require(dtype.is_float() || dims.is_multiple_of(SCALED_DIMS), || {
        let name = dtype.to_string().to_lowercase();
        format!("a {name} KV cache needs heads of a multiple of {SCALED_DIMS}, and these have {dims}; use f16")
    })
}
