//! The indexer, which chooses the earlier tokens that a layer's attention sees.

use crate::model::instruction::{Choice, Pooling};
use crate::model::memory::RecurrentState;
use crate::model::scope::{Names, Projection, Scope};
use crate::model::{Indexer, Instruction, Operand};
use crate::{Error, Result};

const QUERY: Names = ("indexer.q_proj", "self_attn.indexer.q_proj");
const KEY: Names = ("indexer.k_proj", "self_attn.indexer.k_proj");
const QUERY_AND_KEY: Names = ("indexer.qk_proj", "self_attn.indexer.index_qk_proj");
const QUERY_NORM: Names = ("indexer.q_norm", "self_attn.indexer.q_layernorm");
const KEY_NORM: Names = ("indexer.k_norm", "self_attn.indexer.k_layernorm");

impl Scope<'_> {
    /// Qwen's: a pool's key is the mean of its tokens', and queries and keys are rotated as attention's are.
    pub(super) fn index_by_means(&mut self) -> Result<Option<Choice>> {
        let Some(sizes) = self.shape().indexer else {
            // A file may keep the indexer of a layer that attends to everything.
            for unused in [QUERY, KEY, QUERY_NORM, KEY_NORM] {
                self.discard(unused);
            }
            return Ok(None);
        };
        let key_dim = sizes.key_dim;
        let query_width = sizes.heads * key_dim;
        let projections = if self.has(QUERY_AND_KEY) {
            vec![Projection { names: QUERY_AND_KEY, rows: query_width + key_dim }]
        } else {
            vec![Projection { names: QUERY, rows: query_width }, Projection { names: KEY, rows: key_dim }]
        };
        let [queries, key] = self.linear(self.block_input(), &projections)?.split([query_width, key_dim]);
        let query_norm = self.norm_weight(QUERY_NORM, key_dim)?.repeat(sizes.heads);
        self.norm_in_place(queries, query_norm, key_dim, sizes.norm_epsilon);

        // A pool's key is made at its last token, and has the position of its first.
        let Some(rope) = self.rope_lagging_by(sizes.pool - 1) else {
            return Err(Error::Unsupported("the model's indexer needs a rope, and it has none".into()));
        };
        let key_norm = self.norm_weight(KEY_NORM, key_dim)?;
        let mut choice = self.pool_keys(sizes, key, Pooling::Mean { rope }, key_norm, queries);
        choice.rope = self.rope();
        Ok(Some(choice))
    }

    /// GLM's: a pool's key is a learnt mix of its tokens', and each token weighs its heads. Queries are made from
    /// `query_source`, as attention's are.
    pub(super) fn index_by_gates(&mut self, query_source: Operand) -> Result<Option<Choice>> {
        const LAYER_NORM: Names = ("indexer.k_norm", "self_attn.indexer.k_norm");
        let Some(sizes) = self.shape().indexer else { return Ok(None) };
        let key_dim = sizes.key_dim;
        let projections = [
            Projection { names: ("indexer.attn_k", "self_attn.indexer.wk"), rows: key_dim },
            Projection {
                names: ("indexer_compressor_gate", "self_attn.indexer.index_kpool_compress_gate"),
                rows: key_dim,
            },
            Projection { names: ("indexer.proj", "self_attn.indexer.weights_proj"), rows: sizes.heads },
        ];
        let [key_and_gates, head_weights] =
            self.linear(self.block_input(), &projections)?.split([2 * key_dim, sizes.heads]);
        let query = Projection { names: ("indexer.attn_q_b", "self_attn.indexer.wq_b"), rows: sizes.heads * key_dim };
        let queries = self.linear(query_source, &[query])?;

        let biases = ("indexer_compressor_ape", "self_attn.indexer.index_kpool_compress_ape");
        let biases = self.values(biases, &[sizes.pool, key_dim])?;
        let pooling = Pooling::Gated { biases: self.vector(biases) };
        let mut norm = self.values(LAYER_NORM, &[key_dim])?;
        norm.extend(self.values(("indexer.k_norm.bias", "self_attn.indexer.k_norm.bias"), &[key_dim])?);
        let mut choice = self.pool_keys(sizes, key_and_gates, pooling, norm, queries);
        choice.head_weights = Some(head_weights);
        Ok(Some(choice))
    }

    /// Returns the choice among the keys that it makes, so far without rope and without weights.
    fn pool_keys(
        &mut self,
        sizes: hotseat_checkpoint::Indexer,
        input: Operand,
        pooling: Pooling,
        norm: Vec<f32>,
        queries: Operand,
    ) -> Choice {
        let indexer = Indexer { heads: sizes.heads, key_dim: sizes.key_dim, pool: sizes.pool, budget: sizes.budget };
        self.keep_index_keys(indexer);
        let state = self.recurrent_state(RecurrentState::new(sizes.pool * input.width, 0));
        let norm = self.vector(norm);
        self.push(Instruction::PoolKeys { input, pooling, norm, epsilon: sizes.norm_epsilon, state });
        Choice { indexer, queries, rope: None, head_weights: None, chosen: self.scratch(sizes.budget) }
    }
}
