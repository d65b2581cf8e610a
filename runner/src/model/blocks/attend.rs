//! What all kinds of attention end in: queries, keys and values meeting the KV cache.

use hotseat_backend_api::DType;
use hotseat_backend_api::op::{Hadamard, KvCache, RopePairs};

use crate::model::instruction::{HeadRope, VectorIndex};
use crate::model::scope::Scope;
use crate::model::{Choice, Instruction, Operand};

/// What a block says of its attention, beside the cache's shape.
pub(super) struct Attend {
    pub(super) qkv: Operand,
    pub(super) pairs: RopePairs,
    pub(super) sinks: Option<VectorIndex>,
    pub(super) choice: Option<Choice>,
}

impl Scope<'_> {
    /// Returns each query head's result.
    pub(super) fn attend(&mut self, mut cache: KvCache, Attend { mut qkv, pairs, sinks, choice }: Attend) -> Operand {
        let mut rope = self.rope();
        let spreads_outliers = self.spreads_outliers(&cache);
        if spreads_outliers {
            // The transform rotates, so attention does not.
            let heads = rope.take().map(|rope| rotated_heads(&cache, rope, pairs));
            qkv = self.hadamard(qkv, heads);
        }
        cache.sparse = choice.is_some();
        let kv_cache = self.kv_cache(cache);
        let scale = self.shape().attention_scale;
        let output = self.scratch(cache.heads * cache.value_dim());
        self.push(Instruction::Attend { qkv, rope, pairs, scale, sinks, kv_cache, choice, output });
        if spreads_outliers { self.hadamard(output, None) } else { output }
    }

    /// Four bits are too few for a block with an outlier, unless a transform spreads it over the block first.
    fn spreads_outliers(&self, cache: &KvCache) -> bool {
        let [key_type, value_type] = self.kv_types();
        // A latent cache's values are part of its keys.
        let has_four_bits = key_type == DType::Q4_0 || (value_type == DType::Q4_0 && cache.latent.is_none());
        has_four_bits && cache.query_columns(0).iter().all(|part| part.len().is_multiple_of(Hadamard::SPAN))
    }

    fn hadamard(&mut self, input: Operand, rope: Option<HeadRope>) -> Operand {
        let output = self.scratch(input.width);
        self.push(Instruction::Hadamard { input, rope, output });
        output
    }
}

/// The queries and keys of a qkv row. In latent attention they are the queries' starts and that of the one key, which
/// follows them.
fn rotated_heads(cache: &KvCache, rope: usize, pairs: RopePairs) -> HeadRope {
    let [first_start, _] = cache.query_columns(0);
    HeadRope {
        rope,
        pairs,
        first_column: first_start.start,
        heads: cache.heads + cache.kv_heads,
        head_dim: first_start.len(),
    }
}
