//! Qwen3-30B-A3B, with every layer's matrices in `Q4_K`.

use hotseat_backend_api::DType::{F32, Q4_K};

use super::{Builder, Shape, plain_settings};
use crate::Result;

const HIDDEN: usize = 2048;
const HEADS: usize = 32;
const KV_HEADS: usize = 4;
const HEAD_DIM: usize = 128;
const EXPERTS: usize = 128;
const EXPERT_WIDTH: usize = 768;
const VOCABULARY: usize = 151_936;

pub(super) const SHAPE: Shape = Shape {
    name: "qwen3-30b-a3b",
    architecture: "qwen3moe",
    layers: 48,
    least_layers: 1,
    sizes: &[
        ("context_length", 40_960),
        ("embedding_length", HIDDEN),
        ("attention.head_count", HEADS),
        ("attention.head_count_kv", KV_HEADS),
        ("attention.key_length", HEAD_DIM),
        ("expert_count", EXPERTS),
        ("expert_used_count", 8),
    ],
    settings: |_| plain_settings(1e6),
    add_tensors,
};

fn add_tensors(model: &mut Builder) -> Result<()> {
    let all = &model.layers_where(|_| true);
    model.ends(VOCABULARY, HIDDEN)?;
    model.norm(all, "attn_norm", HIDDEN)?;
    model.matrix(all, "attn_q", Q4_K, &[HEADS * HEAD_DIM, HIDDEN])?;
    model.matrix(all, "attn_k", Q4_K, &[KV_HEADS * HEAD_DIM, HIDDEN])?;
    model.matrix(all, "attn_v", Q4_K, &[KV_HEADS * HEAD_DIM, HIDDEN])?;
    model.norm(all, "attn_q_norm", HEAD_DIM)?;
    model.norm(all, "attn_k_norm", HEAD_DIM)?;
    model.matrix(all, "attn_output", Q4_K, &[HIDDEN, HEADS * HEAD_DIM])?;
    model.norm(all, "ffn_norm", HIDDEN)?;
    model.matrix(all, "ffn_gate_inp", F32, &[EXPERTS, HIDDEN])?;
    model.matrix(all, "ffn_gate_exps", Q4_K, &[EXPERTS, EXPERT_WIDTH, HIDDEN])?;
    model.matrix(all, "ffn_up_exps", Q4_K, &[EXPERTS, EXPERT_WIDTH, HIDDEN])?;
    model.matrix(all, "ffn_down_exps", Q4_K, &[EXPERTS, HIDDEN, EXPERT_WIDTH])
}
