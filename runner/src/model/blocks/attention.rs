//! Grouped-query attention.

use hotseat_backend_api::op::{Activation, KvCache, RopePairs};
use hotseat_checkpoint::LayerShape;

use super::ATTENTION_OUTPUT;
use super::attend::Attend;
use crate::Result;
use crate::model::Operand;
use crate::model::scope::{Names, Projection, Scope};

pub(super) const QUERY: Names = ("attn_q", "self_attn.q_proj");
pub(super) const KEY: Names = ("attn_k", "self_attn.k_proj");
pub(super) const VALUE: Names = ("attn_v", "self_attn.v_proj");
/// The rows of those three, one after another, as llama.cpp's converter writes them under `--fuse-qkv`. A delta net's
/// input has the same name, so it is for the family to tell which kind a layer is.
pub(super) const FUSED: Names = ("attn_qkv", "self_attn.qkv_proj");
const QUERY_NORM: Names = ("attn_q_norm", "self_attn.q_norm");
const KEY_NORM: Names = ("attn_k_norm", "self_attn.k_norm");

/// How queries and keys are normalised.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::model) enum QkNorm {
    #[default]
    None,
    EachHead,
    /// Each head of values is normalised too, without weights.
    EachHeadAndValues,
    AllHeads,
}

#[derive(Clone, Copy, Default)]
pub(in crate::model) struct Attention {
    pub(in crate::model) qk_norm: QkNorm,
    /// Whether GGUF reorders query and key rows, so that neighbours turn together where transformers turns halves.
    pub(in crate::model) reordered_in_gguf: bool,
    /// Whether each query is followed by a gate on its head's result.
    pub(in crate::model) gated: bool,
    /// Whether each head has a learnt score that takes part in its softmax, and so lets it attend to nothing.
    pub(in crate::model) sinks: bool,
    /// Whether a layer may have no matrix for values, which are then its keys before their norm and rope.
    pub(in crate::model) values_from_keys: bool,
    /// Whether an indexer chooses the tokens that it sees.
    pub(in crate::model) indexed: bool,
}

impl Scope<'_> {
    pub(in crate::model) fn attention(&mut self, how: Attention) -> Result<()> {
        let &LayerShape { heads, kv_heads, head_dim, window, .. } = self.shape();
        let query_width = heads * head_dim;
        let key_width = kv_heads * head_dim;

        let projected = if how.gated {
            self.project_with_gates(query_width, key_width)?
        } else {
            self.project(how, query_width, key_width)?
        };
        let qkv = projected.first(query_width + 2 * key_width);
        let [queries, keys] = qkv.split([query_width, key_width]);
        self.norm_queries_and_keys(how.qk_norm, queries, keys)?;
        let choice = if how.indexed { self.index_by_means()? } else { None };

        let mut cache = KvCache::new(heads, kv_heads, head_dim, 1);
        cache.window = window;
        let pairs = if how.reordered_in_gguf && self.is_gguf() { RopePairs::Adjacent } else { RopePairs::Halves };
        let mut sinks = None;
        if how.sinks {
            let scores = self.values(("attn_sinks", "self_attn.sinks"), &[heads])?;
            sinks = Some(self.vector(scores));
        }
        let mut result = self.attend(cache, Attend { qkv, pairs, sinks, choice });

        if how.gated {
            let [_, gates] = projected.split([qkv.width, query_width]);
            result = self.gate(gates, result, Activation::Sigmoid);
        }
        self.add_to_residual(result, ATTENTION_OUTPUT)
    }

    pub(in crate::model) fn has_qk_norm(&self) -> bool {
        self.has(QUERY_NORM)
    }

    fn has_fused_qkv(&self) -> bool {
        self.is_gguf() && self.has(FUSED)
    }

    /// Returns queries, keys and values side by side, with any biases. There are as many values as keys.
    fn project(&mut self, how: Attention, query_width: usize, key_width: usize) -> Result<Operand> {
        let apart = [
            Projection { names: QUERY, rows: query_width },
            Projection { names: KEY, rows: key_width },
            Projection { names: VALUE, rows: key_width },
        ];
        if how.values_from_keys && self.has(KEY) && !self.has(VALUE) {
            // Multiplying twice costs less than a launch that copies. The matrix is small.
            let mut weights = self.weights_of(&apart[..2])?;
            weights.push(weights[1].clone());
            return Ok(self.product(self.block_input(), weights));
        }
        if !self.has_fused_qkv() {
            return self.linear(self.block_input(), &apart);
        }
        let has_fused_bias = self.has_bias(FUSED);
        let fused = Projection { names: FUSED, rows: query_width + 2 * key_width };
        let qkv = self.linear(self.block_input(), &[fused])?;
        // Some files fuse the weights and leave the biases apart.
        if !has_fused_bias {
            self.add_biases(&apart, qkv)?;
        }
        Ok(qkv)
    }

    /// Returns queries, keys, values and gates side by side. In the file each head's gate follows its query.
    fn project_with_gates(&mut self, query_width: usize, key_width: usize) -> Result<Operand> {
        let hidden = self.config().hidden;
        let first_key = 2 * query_width;
        let first_value = first_key + key_width;
        let [query_and_gate, key, value] = if self.has_fused_qkv() {
            let fused = self.weight(FUSED, &[first_value + key_width, hidden])?;
            [0..first_key, first_key..first_value, first_value..fused.rows].map(|rows| fused.slice_rows(rows))
        } else {
            [
                self.weight(QUERY, &[first_key, hidden])?,
                self.weight(KEY, &[key_width, hidden])?,
                self.weight(VALUE, &[key_width, hidden])?,
            ]
        };
        let [query, gate] = query_and_gate.deinterleave([self.shape().head_dim; 2]);
        Ok(self.product(self.block_input(), vec![query, key, value, gate]))
    }

    fn norm_queries_and_keys(&mut self, how: QkNorm, queries: Operand, keys: Operand) -> Result<()> {
        let epsilon = self.config().norm_epsilon;
        let [query_span, key_span] = match how {
            QkNorm::None => return Ok(()),
            QkNorm::EachHead | QkNorm::EachHeadAndValues => [self.shape().head_dim; 2],
            QkNorm::AllHeads => [queries.width, keys.width],
        };
        let query_weight = self.norm_weight(QUERY_NORM, query_span)?.repeat(queries.width / query_span);
        let key_weight = self.norm_weight(KEY_NORM, key_span)?.repeat(keys.width / key_span);
        if query_span == key_span {
            // Keys follow queries, and values keys, so one instruction serves for all.
            let value_weight = vec![1.0; if how == QkNorm::EachHeadAndValues { keys.width } else { 0 }];
            let weight = [query_weight, key_weight, value_weight].concat();
            self.norm_in_place(Operand { width: weight.len(), ..queries }, weight, key_span, epsilon);
        } else {
            self.norm_in_place(queries, query_weight, query_span, epsilon);
            self.norm_in_place(keys, key_weight, key_span, epsilon);
        }
        Ok(())
    }
}
