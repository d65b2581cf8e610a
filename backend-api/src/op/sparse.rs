//! Attention to only a few of the earlier tokens, which an *indexer* chooses.
//!
//! A sequence is cut into *pools* of a few consecutive tokens, from its start. [`PoolKeys`] gives each complete pool one
//! small key. [`ChoosePools`] scores those keys for each token and keeps a fixed number, the *budget*. Then
//! [`SparseAttention`] attends to the tokens of the chosen pools, and to those of the token's own pool if it is unfinished.
//!
//! A token that has no more complete pools than the budget sees everything, so it takes plain [`Attention`], on the same
//! cache. Rope always pairs [`Halves`](super::RopePairs::Halves) in the indexer.

use std::ops::Range;

use super::Attention;
use super::check::{Named, Views, all_apart, expect};
use crate::{BufferId, Result, View};

/// The most tokens in a pool.
pub const LARGEST_POOL: usize = 64;
/// The most dimensions in an indexer's query or key.
pub const LONGEST_INDEX_KEY: usize = 256;

/// A power of two, so that no pool straddles two of the blocks that back ends cut a KV cache into.
fn check_pool(what: &str, pool: usize) -> Result<()> {
    let expected = format_args!("a power of two, at most {LARGEST_POOL}");
    expect(pool.is_power_of_two() && pool <= LARGEST_POOL, what, expected, pool)
}

/// Requires keys of a length that kernels take, with a row for every pool among the first `tokens` of a sequence.
fn check_keys(keys: Named, view: View, pool: usize, tokens: usize) -> Result<()> {
    keys.is_aligned()?;
    keys.has_width_in_multiples_of(8, "what a kernel reads at once")?;
    if view.width > LONGEST_INDEX_KEY {
        return Err(keys.refuse(format_args!("a width of at most {LONGEST_INDEX_KEY}"), view.width));
    }
    if view.rows < tokens / pool {
        return Err(keys.refuse(format_args!("at least {} rows (the complete pools)", tokens / pool), view.rows));
    }
    Ok(())
}

fn check_rotation(rotation: Named, key_dim: usize) -> Result<()> {
    rotation.has_width_in_multiples_of(2, "a sine for each cosine")?;
    if rotation.width() > key_dim {
        return Err(rotation.refuse(format_args!("a width of at most {key_dim} (a key's)"), rotation.width()));
    }
    Ok(())
}

/// How the inputs of a pool's tokens become its key.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Pooling {
    /// An input is a raw key.
    ///
    /// ```text
    /// key = rope(rms_norm(mean of the raw keys) × norm)
    /// ```
    Mean {
        /// For each token the cosines and sines, as in [`Attention::rotation`], for the pool that it may complete.
        rotation: View,
    },
    /// An input is a raw key, and then a gate for each of its dimensions. Each dimension has a softmax of its own over
    /// the pool's tokens. The norm is a layer norm: it takes the mean away, and has biases after its factors.
    ///
    /// ```text
    /// key = Σ softmax(gates[token] + biases[token]) × layer_norm(raw key[token])
    /// ```
    Gated {
        /// One row, as `[token of a pool][dimension]`.
        biases: View,
    },
}

/// Writes the key of every pool that one of these consecutive tokens of a sequence completes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PoolKeys {
    /// For each token what [`Pooling`] asks for.
    pub input: View,
    /// How a key is made.
    pub pooling: Pooling,
    /// One row: the norm's factors, and for [`Pooling::Gated`] then its biases.
    pub norm: View,
    /// Added to the norm's mean square, to keep the divisor above zero.
    pub epsilon: f32,
    /// The first token's position in its sequence.
    pub position: usize,
    /// One row, with room for the inputs of one pool's tokens, which sets the size of a pool. It holds those of the
    /// unfinished pool, each in its place, and the operation updates it. What the other places hold does not matter.
    pub state: View,
    /// A row for each pool that the sequence has room for. Those of other pools are left as they are.
    pub keys: View,
}

impl PoolKeys {
    /// Describes the operation.
    pub fn new(
        input: View,
        pooling: Pooling,
        norm: View,
        epsilon: f32,
        position: usize,
        state: View,
        keys: View,
    ) -> Self {
        Self { input, pooling, norm, epsilon, position, state, keys }
    }

    /// The tokens in a pool.
    pub fn pool(&self) -> usize {
        self.state.width / self.input.width.max(1)
    }

    /// The pools that its tokens complete. There may be none.
    pub fn completed(&self) -> Range<usize> {
        self.position / self.pool()..(self.position + self.input.rows) / self.pool()
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("PoolKeys", "keys", self.keys, buffer_floats)?;
        let input = views.input("input", self.input)?;
        let norm = views.one_row("norm", self.norm)?;
        let state = views.one_row("state", self.state)?;
        state.has_width_in_multiples_of(self.input.width, "the input's")?;
        check_pool("PoolKeys.state, in tokens", self.pool())?;
        check_keys(views.output, self.keys, self.pool(), self.position.saturating_add(self.input.rows))?;

        let key_dim = self.keys.width;
        let other = match self.pooling {
            Pooling::Mean { rotation } => {
                input.has_width(key_dim, "a key's")?;
                norm.has_width(key_dim, "a key's")?;
                let rotation = views.input("pooling.rotation", rotation)?;
                rotation.has_rows(self.input.rows, "one for each token")?;
                check_rotation(rotation, key_dim)?;
                rotation
            }
            Pooling::Gated { biases } => {
                input.has_width(2 * key_dim, "a key and its gates")?;
                norm.has_width(2 * key_dim, "a factor and a bias for each dimension")?;
                let biases = views.one_row("pooling.biases", biases)?;
                biases.has_width(self.pool() * key_dim, "a key's for each token of a pool")?;
                biases
            }
        };
        all_apart(&[Some(input), Some(norm), Some(other)], &state)?;
        Ok(self.keys)
    }
}

/// Chooses, for each of a sequence's consecutive tokens, the complete pools that score highest:
///
/// ```text
/// score[pool] = Σ head_weights[head] × max(rope(queries[head]) · keys[pool], 0)
/// ```
///
/// A pool that the token itself completes is among them. On a tie the earlier pool wins, and 0 ties with −0. Whatever
/// the scores are, every number that is written names a complete pool.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ChoosePools {
    /// For each token its heads' queries, each as long as a key.
    pub queries: View,
    /// For each token the cosines and sines, as in [`Attention::rotation`], if queries are rotated.
    pub rotation: Option<View>,
    /// For each token a weight for each head, which may be negative. Without them all are 1.
    pub head_weights: Option<View>,
    /// A row for each pool that the sequence has room for, as [`PoolKeys`] writes them.
    pub keys: View,
    /// The tokens in a pool.
    pub pool: usize,
    /// The first token's position in its sequence. It must have at least as many complete pools as the budget.
    pub position: usize,
    /// For each token the numbers of its pools, as floats, in ascending order. Its width is the budget.
    pub output: View,
}

impl ChoosePools {
    /// Describes the operation, without rope and without weights.
    pub fn new(queries: View, keys: View, pool: usize, position: usize, output: View) -> Self {
        Self { queries, rotation: None, head_weights: None, keys, pool, position, output }
    }

    /// The number of query heads.
    pub fn heads(&self) -> usize {
        self.queries.width / self.keys.width
    }

    /// The complete pools of the token in one row.
    pub fn candidates(&self, row: usize) -> usize {
        (self.position + row + 1) / self.pool
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("ChoosePools", "output", self.output, buffer_floats)?;
        check_pool("ChoosePools.pool", self.pool)?;
        let tokens = self.position.saturating_add(self.output.rows);
        check_keys(views.input("keys", self.keys)?, self.keys, self.pool, tokens)?;
        views.per_token("queries", self.queries)?.has_width_in_multiples_of(self.keys.width, "a key's")?;
        if let Some(rotation) = self.rotation {
            check_rotation(views.per_token("rotation", rotation)?, self.keys.width)?;
        }
        if let Some(weights) = self.head_weights {
            views.per_token("head_weights", weights)?.has_width(self.heads(), "a weight for each head")?;
        }
        check_budget("ChoosePools.position", self.position, self.pool, self.output.width)?;
        Ok(self.output)
    }
}

fn check_budget(what: &str, position: usize, pool: usize, budget: usize) -> Result<()> {
    let expected = format_args!("a token with at least {budget} complete pools of {pool} (the budget)");
    expect(position.saturating_add(1) / pool >= budget, what, expected, position)
}

/// [`Attention`] in which a token sees only its chosen pools, and its own pool up to itself if that is unfinished. Its
/// cost goes with the budget, and not with the position.
///
/// The cache must be [`sparse`](super::KvCache::sparse), and there are no sinks.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SparseAttention {
    /// What is stored, and what attends.
    pub attention: Attention,
    /// For each token its pools, as [`ChoosePools`] writes them. A number beyond the token's last complete pool counts
    /// as that pool, so that no contents can make a kernel read outside the cache.
    pub chosen: View,
    /// The tokens in a pool.
    pub pool: usize,
}

impl SparseAttention {
    /// Describes the operation.
    pub fn new(attention: Attention, chosen: View, pool: usize) -> Self {
        Self { attention, chosen, pool }
    }

    /// How many positions the token in one row sees.
    pub fn seen(&self, row: usize) -> usize {
        self.chosen.width * self.pool + (self.attention.position + row + 1) % self.pool
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let output = self.attention.check(&buffer_floats)?;
        Views::writing("SparseAttention", "output", output, buffer_floats)?.per_token("chosen", self.chosen)?;
        expect(self.attention.sinks.is_none(), "SparseAttention.attention.sinks", "none", "some")?;
        check_pool("SparseAttention.pool", self.pool)?;
        check_budget("SparseAttention.attention.position", self.attention.position, self.pool, self.chosen.width)?;
        Ok(output)
    }
}
