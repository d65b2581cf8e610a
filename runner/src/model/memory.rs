//! The shape of what a layer remembers of a sequence's earlier tokens. Each sequence has such a memory of its own.

use hotseat_backend_api::op::KvCache;

#[derive(Clone, Debug, Default)]
pub(crate) struct Memory {
    /// They grow with the sequence, and can be cut back anywhere. The plan chooses their types, and the sequence their
    /// length.
    pub(crate) kv_caches: Vec<KvCache>,
    /// They have a fixed size, and every token changes them for good.
    pub(crate) recurrent: Vec<RecurrentState>,
    /// In a layer whose attention is sparse, the indexer that chooses what it sees of its one KV cache.
    pub(crate) indexer: Option<Indexer>,
}

/// The sizes of an indexer. Its keys grow with the sequence, one for each complete pool of tokens. The unfinished pool
/// is one of the layer's recurrent states.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Indexer {
    /// Query heads, each of which meets every key.
    pub(crate) heads: usize,
    /// The floats in a key.
    pub(crate) key_dim: usize,
    /// The tokens in a pool.
    pub(crate) pool: usize,
    /// The pools that a token attends to.
    pub(crate) budget: usize,
}

impl Indexer {
    /// The rows of the buffer that holds the keys of a sequence with this context.
    pub(crate) fn key_rows(&self, context: usize) -> usize {
        (context / self.pool).max(1)
    }

    /// The first position that has more complete pools than the budget. Those before it see everything.
    pub(crate) fn first_sparse_position(&self) -> usize {
        (self.budget + 1) * self.pool - 1
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RecurrentState {
    pub(crate) floats: usize,
    /// What it costs one token to read it and bring it up to date.
    pub(crate) multiply_adds: usize,
}

/// A KV cache of the same shape, for this many positions.
pub(crate) fn with_context(mut cache: KvCache, context: usize) -> KvCache {
    cache.context = context;
    cache
}

/// The earlier positions that a token sees when `depth` have come before it.
fn seen(cache: &KvCache, depth: usize) -> usize {
    depth - cache.first_seen(depth)
}

impl Memory {
    /// Its size with room for `context` tokens.
    pub(crate) fn bytes(&self, context: usize) -> u64 {
        let kv_bytes = self.kv_caches.iter().map(|&cache| with_context(cache, context).bytes() as u64);
        kv_bytes.fold(self.recurrent_bytes(), u64::saturating_add)
    }

    pub(crate) fn recurrent_bytes(&self) -> u64 {
        self.recurrent.iter().map(|state| (state.floats * size_of::<f32>()) as u64).sum()
    }

    /// The bytes that a token reads after `depth` others.
    pub(crate) fn bytes_read(&self, depth: usize) -> u64 {
        let kv_bytes = self.kv_caches.iter().map(|cache| with_context(*cache, seen(cache, depth)).bytes() as u64);
        kv_bytes.fold(self.recurrent_bytes(), u64::saturating_add)
    }

    /// The arithmetic that a token does on it after `depth` others.
    pub(crate) fn multiply_adds(&self, depth: usize) -> usize {
        let of_attention = |cache: &KvCache| cache.heads * (cache.head_dim + cache.value_dim()) * seen(cache, depth);
        let attention: usize = self.kv_caches.iter().map(of_attention).sum();
        let recurrence: usize = self.recurrent.iter().map(|state| state.multiply_adds).sum();
        attention + recurrence
    }
}
