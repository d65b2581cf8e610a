//! The shape of what a layer remembers of a sequence's earlier tokens. Each sequence has such a memory of its own.

use hotseat_backend_api::op::KvCache;

#[derive(Clone, Debug, Default)]
pub(crate) struct Memory {
    /// They grow with the sequence. The plan chooses their types and their form, and the sequence their length.
    pub(crate) kv_caches: Vec<KvCache>,
    /// They have a fixed size, and every token changes them for good.
    pub(crate) recurrent: Vec<RecurrentState>,
    /// In a layer whose attention is sparse, the indexer that chooses what it sees of its one KV cache.
    pub(crate) indexer: Option<Indexer>,
    /// The tokens whose inputs are kept beside each recurrent state, so that a draft can be tried without changing it.
    pub(crate) kept_rows: usize,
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

    /// The pools that a token scores after `depth` others: none while it sees everything.
    fn scored_pools(&self, depth: usize) -> usize {
        if depth < self.first_sparse_position() { 0 } else { (depth + 1) / self.pool }
    }

    /// The earlier positions that a token sees after `depth` others.
    fn seen(&self, depth: usize) -> usize {
        if depth < self.first_sparse_position() {
            return depth;
        }
        let unfinished = (depth + 1) % self.pool;
        // The token itself is among those that it attends to.
        self.budget * self.pool + unfinished - 1
    }

    fn key_bytes(&self, pools: usize) -> u64 {
        (pools * self.key_dim * size_of::<f32>()) as u64
    }

    /// What a back end takes to choose pools for a micro-batch. It holds a score for each token and pool, and takes
    /// fewer tokens at a time where those would be too many. The bound is the CUDA back end's, which is the highest.
    fn scratch_bytes(&self, context: usize, micro_batch: usize) -> u64 {
        const MOST_SCORE_BYTES: u64 = 32 << 20;
        let scores = self.scored_pools(context - 1) as u64 * micro_batch as u64;
        (scores * size_of::<f32>() as u64).min(MOST_SCORE_BYTES)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RecurrentState {
    pub(crate) floats: usize,
    /// What it costs one token to read it and bring it up to date.
    pub(crate) multiply_adds: usize,
    /// The floats that one token gives the instruction that updates it.
    pub(crate) input_floats: usize,
}

impl RecurrentState {
    /// Its inputs are counted when its instruction is pushed.
    pub(crate) fn new(floats: usize, multiply_adds: usize) -> Self {
        Self { floats, multiply_adds, input_floats: 0 }
    }
}

/// A KV cache of the same shape, for this many positions.
pub(crate) fn with_context(mut cache: KvCache, context: usize) -> KvCache {
    cache.context = context;
    cache
}

impl Memory {
    /// Its size with room for `context` tokens.
    pub(crate) fn bytes(&self, context: usize) -> u64 {
        let kv_bytes = self.kv_caches.iter().map(|&cache| with_context(cache, context).bytes() as u64);
        let key_bytes = self.indexer.map_or(0, |indexer| indexer.key_bytes(indexer.key_rows(context)));
        kv_bytes.fold(self.recurrent_bytes() + self.kept_bytes() + key_bytes, u64::saturating_add)
    }

    fn kept_bytes(&self) -> u64 {
        self.recurrent.iter().map(|state| (self.kept_rows * state.input_floats * size_of::<f32>()) as u64).sum()
    }

    pub(crate) fn recurrent_bytes(&self) -> u64 {
        self.recurrent.iter().map(|state| (state.floats * size_of::<f32>()) as u64).sum()
    }

    /// What a back end takes besides, once for all layers and sequences, for the indexer's scores.
    pub(crate) fn score_bytes(&self, context: usize, micro_batch: usize) -> u64 {
        self.indexer.map_or(0, |indexer| indexer.scratch_bytes(context, micro_batch))
    }

    /// The earlier positions of a cache that a token sees after `depth` others.
    fn seen(&self, cache: &KvCache, depth: usize) -> usize {
        match self.indexer {
            Some(indexer) => indexer.seen(depth),
            None => depth - cache.first_seen(depth),
        }
    }

    /// The bytes that a token reads after `depth` others.
    pub(crate) fn bytes_read(&self, depth: usize) -> u64 {
        let kv_bytes = self.kv_caches.iter().map(|cache| with_context(*cache, self.seen(cache, depth)).bytes() as u64);
        let key_bytes = self.indexer.map_or(0, |indexer| indexer.key_bytes(indexer.scored_pools(depth)));
        kv_bytes.fold(self.recurrent_bytes() + key_bytes, u64::saturating_add)
    }

    /// The arithmetic that a token does on it after `depth` others.
    pub(crate) fn multiply_adds(&self, depth: usize) -> usize {
        let of_attention =
            |cache: &KvCache| cache.heads * (cache.head_dim + cache.value_dim()) * self.seen(cache, depth);
        let attention: usize = self.kv_caches.iter().map(of_attention).sum();
        let scoring = self.indexer.map_or(0, |indexer| indexer.heads * indexer.key_dim * indexer.scored_pools(depth));
        let recurrence: usize = self.recurrent.iter().map(|state| state.multiply_adds).sum();
        attention + scoring + recurrence
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn beyond_its_budget_a_token_pays_for_the_budget_and_for_the_keys() {
        // A position is 2 heads of 2 × 256 halves, and 24 × 512 products. A pool's key is 512 bytes, and 512 products.
        let indexer = Indexer { heads: 4, key_dim: 128, pool: 4, budget: 512 };
        let memory =
            Memory { kv_caches: vec![KvCache::new(24, 2, 256, 1)], indexer: Some(indexer), ..Memory::default() };
        assert_eq!(memory.bytes(65_536), 65_536 * 2048 + 16_384 * 512);
        for (depth, positions, pools) in [(0, 0, 0), (2050, 2050, 0), (2051, 2047, 513), (65_537, 2049, 16_384)] {
            assert_eq!(memory.bytes_read(depth), (positions * 2048 + pools * 512) as u64, "{depth}");
            assert_eq!(memory.multiply_adds(depth), positions * 24 * 512 + pools * 512, "{depth}");
        }
    }
}
