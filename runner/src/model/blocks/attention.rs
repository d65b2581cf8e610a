//! Grouped-query attention.

use hotseat_backend_api::op::{Activation, KvCache, RopePairs};
use hotseat_checkpoint::Config;

use super::ATTENTION_OUTPUT;
use crate::Result;
use crate::model::reader::{Names, Scope};
use crate::model::{Memory, Slot, Stage, Step, Weight};

const QUERY: Names = ("attn_q", "self_attn.q_proj");
const KEY: Names = ("attn_k", "self_attn.k_proj");
const VALUE: Names = ("attn_v", "self_attn.v_proj");
/// The rows of those three, one after another, as llama.cpp's converter writes them under `--fuse-qkv`. A delta net's
/// input has the same name, so it is for the family to tell which kind a layer is.
const FUSED: Names = ("attn_qkv", "self_attn.qkv_proj");

/// How queries and keys are normalised.
#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::model) enum QkNorm {
    #[default]
    None,
    EachHead,
    AllHeads,
}

#[derive(Clone, Copy, Default)]
pub(in crate::model) struct Attention {
    pub(in crate::model) qk_norm: QkNorm,
    /// Whether GGUF reorders query and key rows, so that neighbours turn together where transformers turns halves.
    pub(in crate::model) reordered_in_gguf: bool,
    /// Whether each query is followed by a gate on its head's result.
    pub(in crate::model) gated: bool,
    pub(in crate::model) sinks: bool,
}

impl Scope<'_> {
    pub(in crate::model) fn attention(&mut self, how: Attention) -> Result<()> {
        let &Config { heads, kv_heads, head_dim, attention_scale: scale, .. } = self.config();
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let [qkv, gate] = Stage::Projected.first(0).split([queries + 2 * keys, queries]);
        if how.gated {
            let [query_and_gate, key, value] = self.projections(2 * queries, keys)?;
            let [query, gates] = query_and_gate.deinterleave([head_dim; 2]);
            self.product(self.normed(), vec![query, key, value, gates], Stage::Projected.first(gate.columns().end));
        } else {
            self.project(queries, keys)?;
        }
        self.norm_queries_and_keys(how.qk_norm, qkv.split([queries, keys]))?;

        let mut cache = KvCache::new(heads, kv_heads, head_dim, 1);
        cache.window = self.config().windows[self.index];
        self.layer.memory = Memory::Kv(cache);
        let pairs = if how.reordered_in_gguf && self.is_gguf() { RopePairs::Adjacent } else { RopePairs::Halves };
        let sinks = how.sinks.then(|| self.values(("attn_sinks", "self_attn.sinks"), &[heads])).transpose()?;
        let (sinks, mut result) = (sinks.map(|sinks| self.vector(sinks)), Stage::Mixed.first(queries));
        self.push(Step::Attend { qkv, pairs, scale, sinks, output: result });
        if how.gated {
            let up = std::mem::replace(&mut result, Stage::Gated.first(queries));
            self.push(Step::Gate { gate, up, activation: Activation::Sigmoid, output: result });
        }
        self.add_to_residual(result, ATTENTION_OUTPUT)
    }

    fn has_fused_qkv(&self) -> bool {
        self.is_gguf() && self.has(FUSED)
    }

    /// The weights that make queries, keys and values. There are as many values as keys.
    fn projections(&mut self, queries: usize, keys: usize) -> Result<[Weight; 3]> {
        let hidden = self.config().hidden;
        if !self.has_fused_qkv() {
            return Ok([
                self.weight(QUERY, &[queries, hidden])?,
                self.weight(KEY, &[keys, hidden])?,
                self.weight(VALUE, &[keys, hidden])?,
            ]);
        }
        let fused = self.weight(FUSED, &[queries + 2 * keys, hidden])?;
        let first_value = queries + keys;
        Ok([0..queries, queries..first_value, first_value..fused.rows].map(|rows| fused.slice_rows(rows)))
    }

    /// Puts queries, keys and values side by side at the start of [`Stage::Projected`], with any biases.
    fn project(&mut self, queries: usize, keys: usize) -> Result<()> {
        let apart = [(QUERY, queries), (KEY, keys), (VALUE, keys)];
        if !self.has_fused_qkv() {
            return self.linear(self.normed(), &apart, Stage::Projected).map(drop);
        }
        let has_fused_bias = self.has_bias(FUSED);
        let output = self.linear(self.normed(), &[(FUSED, queries + 2 * keys)], Stage::Projected)?;
        // Some files fuse the weights and leave the biases apart.
        if !has_fused_bias {
            self.add_biases(&apart, output)?;
        }
        Ok(())
    }

    fn norm_queries_and_keys(&mut self, how: QkNorm, [queries, keys]: [Slot; 2]) -> Result<()> {
        let &Config { head_dim, norm_epsilon: epsilon, .. } = self.config();
        let [query_span, key_span] = match how {
            QkNorm::None => return Ok(()),
            QkNorm::EachHead => [head_dim; 2],
            QkNorm::AllHeads => [queries.width, keys.width],
        };
        let of_queries =
            self.norm_weight(("attn_q_norm", "self_attn.q_norm"), query_span)?.repeat(queries.width / query_span);
        let of_keys = self.norm_weight(("attn_k_norm", "self_attn.k_norm"), key_span)?.repeat(keys.width / key_span);
        if query_span == key_span {
            let both = Slot { width: queries.width + keys.width, ..queries };
            self.norm_in_place(both, [of_queries, of_keys].concat(), key_span, epsilon);
        } else {
            self.norm_in_place(queries, of_queries, query_span, epsilon);
            self.norm_in_place(keys, of_keys, key_span, epsilon);
        }
        Ok(())
    }
}
