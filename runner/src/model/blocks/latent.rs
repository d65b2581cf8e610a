//! Latent attention. Keys and values are never expanded: queries are carried into the latent space and results out
//! of it, so that all heads attend over one compressed vector for each token.

use hotseat_backend_api::op::{KvCache, RopePairs};
use hotseat_checkpoint::{Config, Latent};

use super::ATTENTION_OUTPUT;
use crate::model::reader::{Names, Scope};
use crate::model::{Memory, Slot, Stage, Step, Weight};
use crate::{Error, Result};

/// transformers does not give these two norms the model's own.
const EPSILON: f32 = 1e-6;

impl Scope<'_> {
    pub(in crate::model) fn latent_attention(&mut self) -> Result<()> {
        let &Config { hidden, heads, head_dim, attention_scale: scale, latent, .. } = self.config();
        let latent = latent.ok_or_else(|| {
            Error::Unsupported("the model's family has latent attention, but it has no kv_lora_rank".into())
        })?;
        let Latent { rank, rotated_dims: rotated, value_dim, interleaved, .. } = latent;
        let mut cache = KvCache::new(heads, 1, rotated + rank, 1);
        cache.latent = Some(rank);
        self.layer.memory = Memory::Kv(cache);
        let qkv = Stage::Projected.first(cache.qkv_width());
        let [query_ends, query_starts, key] = qkv.split([heads * rank, heads * rotated, rotated + rank]);

        // The file has the rotated dimensions last.
        let compress = self.weight(("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"), &[rank + rotated, hidden])?;
        self.product(self.normed(), vec![compress.gather(key.width, move |row| (row + rank) % key.width)], key);
        let norm = self.norm_weight(("attn_kv_a_norm", "self_attn.kv_a_layernorm"), rank)?;
        self.norm_in_place(key.split([rotated, rank])[1], norm, rank, EPSILON);

        let plain = Stage::Mixed.first(heads * (head_dim - rotated));
        let (source, names) = self.query_source()?;
        let queries = self.weight(names, &[heads * head_dim, source.width])?;
        let ([to_plain, to_rotated], [into_latent, out_of_latent]) =
            (queries.deinterleave([head_dim - rotated, rotated]), self.expansions(latent)?);
        self.product(source, vec![to_plain], plain);
        self.product(source, vec![to_rotated], query_starts);
        self.product(plain, vec![into_latent.in_heads(heads)], query_ends);

        let pairs = if interleaved { RopePairs::Adjacent } else { RopePairs::Halves };
        let (attended, values) = (Stage::Mixed.first(heads * rank), Stage::Gated.first(heads * value_dim));
        self.push(Step::Attend { qkv, pairs, scale, sinks: None, output: attended });
        self.product(attended, vec![out_of_latent.in_heads(heads)], values);
        self.add_to_residual(values, ATTENTION_OUTPUT)
    }

    /// What queries are made from, which in most models is compressed too, and the weight that makes them.
    fn query_source(&mut self) -> Result<(Slot, Names<'static>)> {
        const COMPRESS: Names = ("attn_q_a", "self_attn.q_a_proj");
        if !self.has(COMPRESS) {
            return Ok((self.normed(), ("attn_q", "self_attn.q_proj")));
        }
        let rank = self.dimension(COMPRESS, 0);
        let source = self.linear(self.normed(), &[(COMPRESS, rank)], Stage::Gated)?;
        let norm = self.norm_weight(("attn_q_a_norm", "self_attn.q_a_layernorm"), rank)?;
        self.norm_in_place(source, norm, rank, EPSILON);
        Ok((source, ("attn_q_b", "self_attn.q_b_proj")))
    }

    /// Each head's key expansion, transposed, and its value expansion. Safetensors and older GGUF files have them
    /// joined, newer ones have them apart, and ik_llama.cpp's have both forms.
    fn expansions(&mut self, Latent { rank, rotated_dims, value_dim, .. }: Latent) -> Result<[Weight; 2]> {
        const KEYS: Names = ("attn_k_b", "self_attn.k_b_proj");
        const VALUES: Names = ("attn_v_b", "self_attn.v_b_proj");
        const JOINED: Names = ("attn_kv_b", "self_attn.kv_b_proj");
        let heads = self.config().heads;
        let plain = self.config().head_dim - rotated_dims;
        if self.has(KEYS) {
            self.discard(JOINED);
            return Ok([self.weight_of_heads(KEYS, rank, plain)?, self.weight_of_heads(VALUES, value_dim, rank)?]);
        }
        let joined = self.weight(JOINED, &[heads * (plain + value_dim), rank])?;
        let [keys, values] = joined.deinterleave([plain, value_dim]);
        Ok([keys.transpose_heads(heads), values])
    }

    /// A matrix for each head. llama.cpp gives the heads a dimension of their own, and ik_llama.cpp writes the same
    /// bytes as one flat matrix.
    fn weight_of_heads(&mut self, names: Names, rows: usize, cols: usize) -> Result<Weight> {
        let heads = self.config().heads;
        let is_flat = self.dimension(names, 0) == heads * rows;
        if is_flat { self.weight(names, &[heads * rows, cols]) } else { self.weight(names, &[heads, rows, cols]) }
    }
}
