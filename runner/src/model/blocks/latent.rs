//! Latent attention. Keys and values are never expanded: queries are carried into the latent space and results out
//! of it, so that all heads attend over one compressed vector for each token.

use hotseat_backend_api::op::{KvCache, RopePairs};
use hotseat_checkpoint::{Latent, LayerShape};

use super::ATTENTION_OUTPUT;
use super::attend::Attend;
use crate::model::scope::{Names, Projection, Scope};
use crate::model::{Operand, Weight};
use crate::{Error, Result};

/// Each head's matrices between its own dimensions and the latent space.
struct Expansions {
    /// The key expansion, transposed, which carries a query into the latent space.
    into_latent: Weight,
    /// The value expansion, which carries a result out of it.
    out_of_latent: Weight,
}

impl Scope<'_> {
    /// `epsilon` is for the two norms on compressed vectors.
    pub(in crate::model) fn latent_attention(&mut self, epsilon: f32) -> Result<()> {
        let &LayerShape { heads, head_dim, .. } = self.shape();
        let Some(latent) = self.config().latent else {
            return Err(Error::Unsupported(
                "the model's family has latent attention, but it has no kv_lora_rank".into(),
            ));
        };
        let Latent { rank, rotated_dims, interleaved, .. } = latent;
        let mut cache = KvCache::new(heads, 1, rotated_dims + rank, 1);
        cache.latent = Some(rank);
        let qkv = self.scratch(cache.qkv_width());
        let [latent_queries, rotated_queries, key] = qkv.split([heads * rank, heads * rotated_dims, cache.head_dim]);
        self.compress_key(latent, key, epsilon)?;

        let (source, names) = self.query_source(epsilon)?;
        let query_weight = self.weight(names, &[heads * head_dim, source.width])?;
        let expansions = self.expansions(latent)?;
        let plain_queries = if rotated_dims == 0 {
            self.product(source, vec![query_weight])
        } else {
            let [to_plain, to_rotated] = query_weight.deinterleave([head_dim - rotated_dims, rotated_dims]);
            self.product_into(source, vec![to_rotated], rotated_queries);
            self.product(source, vec![to_plain])
        };
        self.product_into(plain_queries, vec![expansions.into_latent.in_heads(heads)], latent_queries);

        let choice = self.index_by_gates(source)?;
        let pairs = if interleaved { RopePairs::Adjacent } else { RopePairs::Halves };
        let attended = self.attend(cache, Attend { qkv, pairs, sinks: None, choice });
        let values = self.product(attended, vec![expansions.out_of_latent.in_heads(heads)]);
        self.add_to_residual(values, ATTENTION_OUTPUT)
    }

    /// Writes the one key that all heads share: its rotated dimensions, and then the latent vector, which is its value too.
    fn compress_key(&mut self, Latent { rank, rotated_dims, .. }: Latent, key: Operand, epsilon: f32) -> Result<()> {
        let hidden = self.config().hidden;
        let as_stored = self.weight(("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"), &[key.width, hidden])?;
        // The file has the rotated dimensions last.
        let rotated_first = if rotated_dims == 0 {
            as_stored
        } else {
            as_stored.gather(key.width, move |row| (row + rank) % key.width)
        };
        self.product_into(self.block_input(), vec![rotated_first], key);

        let [_, latent_vector] = key.split([rotated_dims, rank]);
        let norm = self.norm_weight(("attn_kv_a_norm", "self_attn.kv_a_layernorm"), rank)?;
        self.norm_in_place(latent_vector, norm, rank, epsilon);
        Ok(())
    }

    /// What queries are made from, which in most models is compressed too, and the weight that makes them.
    fn query_source(&mut self, epsilon: f32) -> Result<(Operand, Names<'static>)> {
        const COMPRESS: Names = ("attn_q_a", "self_attn.q_a_proj");
        if !self.has(COMPRESS) {
            return Ok((self.block_input(), ("attn_q", "self_attn.q_proj")));
        }
        let rank = self.dimension(COMPRESS, 0);
        let source = self.linear(self.block_input(), &[Projection { names: COMPRESS, rows: rank }])?;
        let norm = self.norm_weight(("attn_q_a_norm", "self_attn.q_a_layernorm"), rank)?;
        self.norm_in_place(source, norm, rank, epsilon);
        Ok((source, ("attn_q_b", "self_attn.q_b_proj")))
    }

    /// Safetensors and older GGUF files have them joined, newer ones have them apart, and ik_llama.cpp's have both forms.
    fn expansions(&mut self, Latent { rank, rotated_dims, value_dim, .. }: Latent) -> Result<Expansions> {
        const KEYS: Names = ("attn_k_b", "self_attn.k_b_proj");
        const VALUES: Names = ("attn_v_b", "self_attn.v_b_proj");
        const JOINED: Names = ("attn_kv_b", "self_attn.kv_b_proj");
        let heads = self.shape().heads;
        let plain_dims = self.shape().head_dim - rotated_dims;
        if self.has(KEYS) {
            self.discard(JOINED);
            return Ok(Expansions {
                into_latent: self.weight_of_heads(KEYS, rank, plain_dims)?,
                out_of_latent: self.weight_of_heads(VALUES, value_dim, rank)?,
            });
        }
        let joined = self.weight(JOINED, &[heads * (plain_dims + value_dim), rank])?;
        let [keys, values] = joined.deinterleave([plain_dims, value_dim]);
        Ok(Expansions { into_latent: keys.transpose_heads(heads), out_of_latent: values })
    }

    /// A matrix for each head. llama.cpp gives the heads a dimension of their own, and ik_llama.cpp writes the same
    /// bytes as one flat matrix.
    fn weight_of_heads(&mut self, names: Names, rows: usize, cols: usize) -> Result<Weight> {
        let heads = self.shape().heads;
        let is_flat = self.dimension(names, 0) == heads * rows;
        if is_flat { self.weight(names, &[heads * rows, cols]) } else { self.weight(names, &[heads, rows, cols]) }
    }
}
