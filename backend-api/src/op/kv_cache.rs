//! The shape of attention's heads, and of the cache that holds their keys and values.

use std::ops::Range;

use super::Attention;
use super::check::{Named, expect};
use crate::error::require;
use crate::{DType, Result};

/// The dimensions of a `Q8_0` key or value that share one scale.
const Q8_0_BLOCK: usize = 32;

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
    /// How keys are stored: `F16`, `F32` or `Q8_0`.
    pub key_type: DType,
    /// How values are stored: `F16`, `F32` or `Q8_0`.
    pub value_type: DType,
}

impl KvCache {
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
        }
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

    /// The bytes of one stored key, then those of one stored value.
    pub fn head_bytes(&self) -> [usize; 2] {
        [stored_bytes(self.key_type, self.head_dim), stored_bytes(self.value_type, self.value_dim())]
    }

    /// The bytes of the whole cache, with all of its context.
    pub fn bytes(&self) -> usize {
        let [key_bytes, value_bytes] = self.head_bytes();
        self.context.saturating_mul(self.kv_heads * (key_bytes + value_bytes))
    }

    /// The bytes of the first `tokens` positions without gaps, or an error if the context is shorter than that.
    pub fn saved_bytes(&self, tokens: usize) -> Result<usize> {
        let expected = format_args!("at most {} tokens (the context)", self.context);
        expect(tokens <= self.context, "a saved KV cache", expected, tokens)?;
        Ok(Self { context: tokens, ..*self }.bytes())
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
        expect(
            op.position.saturating_add(op.qkv.rows) <= self.context,
            "Attention.position",
            format_args!("tokens that end within the context of {}", self.context),
            format_args!("{} from position {}", op.qkv.rows, op.position),
        )
    }
}

/// The bytes of a key or a value. `Q8_0` keeps its scales as `f32` here, so that no two tokens share a 32-bit word.
fn stored_bytes(dtype: DType, dims: usize) -> usize {
    match dtype {
        DType::Q8_0 => dims / Q8_0_BLOCK * (Q8_0_BLOCK + size_of::<f32>()),
        _ => dtype.row_bytes(dims),
    }
}

/// A user chooses the type, so these errors give the remedy.
fn check_type(dtype: DType, dims: usize) -> Result<()> {
    require(matches!(dtype, DType::F16 | DType::F32 | DType::Q8_0), || {
        format!("a KV cache cannot be {dtype}; use f16, f32 or q8_0")
    })?;
    require(dtype != DType::Q8_0 || dims.is_multiple_of(Q8_0_BLOCK), || {
        format!("a q8_0 KV cache needs heads of a multiple of {Q8_0_BLOCK}, and these have {dims}; use f16")
    })
}
