//! GLM-5.3-Flash: four residual streams, and three delta nets to one layer of sparse latent attention.
//!
//! Routed experts are `IQ1_S` with `IQ3_XXS` for their last matrix, which comes to 2.1 bits a weight, about that of the
//! smallest published files. Other matrices are `Q4_K`, or `Q5_0` where their rows are too short for that. The block for
//! multi-token prediction is left out.

use hotseat_backend_api::DType::{F32, IQ1_S, IQ3_XXS, Q4_K, Q5_0};

use super::{Builder, Settings, Shape, integers};
use crate::Result;
use crate::gguf::Value;

const HIDDEN: usize = 4096;
const STREAMS: usize = 4;
/// For each stream a weight with which a block reads it, one with which it is added to, and one for each stream's share.
const STREAM_WEIGHTS: usize = STREAMS * (2 + STREAMS);
/// The last layer of every so many has attention.
const ATTENTION_INTERVAL: usize = 4;
/// Of attention, and of a delta net.
const HEADS: usize = 64;
const HEAD_DIM: usize = 256;
const QUERY_RANK: usize = 1536;
const KV_RANK: usize = 512;
const INDEX_HEADS: usize = 32;
const INDEX_DIM: usize = 128;
const POOL: usize = 4;
const DELTA_HEAD_DIM: usize = 128;
const TAPS: usize = 4;
const DENSE_LAYERS: usize = 3;
const DENSE_WIDTH: usize = 12_288;
const EXPERTS: usize = 288;
/// The shared expert's too.
const EXPERT_WIDTH: usize = 2048;
const VOCABULARY: usize = 154_880;

pub(super) const SHAPE: Shape = Shape {
    name: "glm-5.3-flash",
    architecture: "glm5-next",
    layers: 45,
    least_layers: ATTENTION_INTERVAL,
    sizes: &[
        ("context_length", 1 << 20),
        ("embedding_length", HIDDEN),
        ("vocab_size", VOCABULARY),
        ("hyper_connection.count", STREAMS),
        ("hyper_connection.sinkhorn_iterations", 20),
        ("attention.head_count", HEADS),
        ("attention.q_lora_rank", QUERY_RANK),
        ("attention.kv_lora_rank", KV_RANK),
        ("attention.key_length", KV_RANK),
        ("attention.value_length", KV_RANK),
        ("attention.key_length_mla", HEAD_DIM),
        ("attention.value_length_mla", HEAD_DIM),
        ("attention.indexer.head_count", INDEX_HEADS),
        ("attention.indexer.key_length", INDEX_DIM),
        ("attention.indexer.top_k", 2048),
        ("attention.indexer.kpool", POOL),
        ("rope.dimension_count", 0),
        ("ssm.conv_kernel", TAPS),
        ("kda.head_dim", DELTA_HEAD_DIM),
        ("leading_dense_block_count", DENSE_LAYERS),
        ("feed_forward_length", DENSE_WIDTH),
        ("expert_count", EXPERTS),
        ("expert_used_count", 8),
        ("expert_shared_count", 1),
        ("expert_feed_forward_length", EXPERT_WIDTH),
        ("expert_group_count", 1),
        ("expert_group_used_count", 1),
        // The number of a sigmoid.
        ("expert_gating_func", 2),
    ],
    settings,
    add_tensors,
};

fn has_attention(layer: usize) -> bool {
    (layer + 1).is_multiple_of(ATTENTION_INTERVAL)
}

fn settings(layers: usize) -> Settings {
    let in_each_layer = |value| Value::Array(vec![value; layers]);
    vec![
        ("attention.layer_norm_rms_epsilon", Value::Float(1e-5)),
        ("attention.layer_norm_epsilon", Value::Float(1e-6)),
        ("attention.head_count_kv", integers((0..layers).map(|layer| has_attention(layer).into()))),
        ("attention.indexer.kpool_select_tail", Value::Bool(true)),
        ("attention.indexer.types", in_each_layer(Value::Bool(true))),
        ("kda.gate_lower_bound", Value::Float(-5.0)),
        ("hyper_connection.epsilon", Value::Float(1e-6)),
        ("expert_weights_scale", Value::Float(2.5)),
        ("expert_weights_norm", Value::Bool(true)),
        ("swiglu_clamp_exp", in_each_layer(Value::Float(10.0))),
        ("swiglu_clamp_shexp", in_each_layer(Value::Float(10.0))),
    ]
}

fn add_tensors(model: &mut Builder) -> Result<()> {
    let all = model.layers_where(|_| true);
    let with_attention = model.layers_where(has_attention);
    let with_delta_net = model.layers_where(|layer| !has_attention(layer));
    let (dense, routed) = all.split_at(DENSE_LAYERS);

    model.ends(VOCABULARY, HIDDEN)?;
    for block in ["attn", "ffn"] {
        model.matrix(&all, &format!("hc_{block}_fn"), Q4_K, &[STREAM_WEIGHTS, STREAMS * HIDDEN])?;
        model.constant(&all, &format!("hc_{block}_base.weight"), &[STREAM_WEIGHTS], 0.0)?;
        model.constant(&all, &format!("hc_{block}_scale.weight"), &[3], 1.0)?;
        model.norm(&all, &format!("{block}_norm"), HIDDEN)?;
    }
    add_attention(model, &with_attention)?;
    add_indexer(model, &with_attention)?;
    add_delta_net(model, &with_delta_net)?;
    add_ffn(model, dense, "", DENSE_WIDTH)?;
    add_ffn(model, routed, "_shexp", EXPERT_WIDTH)?;
    add_experts(model, routed)
}

fn add_attention(model: &mut Builder, layers: &[usize]) -> Result<()> {
    model.matrix(layers, "attn_q_a", Q4_K, &[QUERY_RANK, HIDDEN])?;
    model.norm(layers, "attn_q_a_norm", QUERY_RANK)?;
    model.matrix(layers, "attn_q_b", Q4_K, &[HEADS * HEAD_DIM, QUERY_RANK])?;
    model.matrix(layers, "attn_kv_a_mqa", Q4_K, &[KV_RANK, HIDDEN])?;
    model.norm(layers, "attn_kv_a_norm", KV_RANK)?;
    model.matrix(layers, "attn_k_b", Q4_K, &[HEADS, KV_RANK, HEAD_DIM])?;
    model.matrix(layers, "attn_v_b", Q4_K, &[HEADS, HEAD_DIM, KV_RANK])?;
    model.matrix(layers, "attn_output", Q4_K, &[HIDDEN, HEADS * HEAD_DIM])
}

fn add_indexer(model: &mut Builder, layers: &[usize]) -> Result<()> {
    model.matrix(layers, "indexer.attn_q_b", Q4_K, &[INDEX_HEADS * INDEX_DIM, QUERY_RANK])?;
    model.matrix(layers, "indexer.attn_k", Q4_K, &[INDEX_DIM, HIDDEN])?;
    model.norm(layers, "indexer.k_norm", INDEX_DIM)?;
    model.constant(layers, "indexer.k_norm.bias", &[INDEX_DIM], 0.0)?;
    model.matrix(layers, "indexer.proj", Q4_K, &[INDEX_HEADS, HIDDEN])?;
    model.matrix(layers, "indexer_compressor_gate", Q4_K, &[INDEX_DIM, HIDDEN])?;
    model.constant(layers, "indexer_compressor_ape.weight", &[POOL, INDEX_DIM], 0.0)
}

fn add_delta_net(model: &mut Builder, layers: &[usize]) -> Result<()> {
    let width = HEADS * DELTA_HEAD_DIM;
    for part in ["q", "k", "v"] {
        model.matrix(layers, &format!("attn_{part}"), Q4_K, &[width, HIDDEN])?;
        model.constant(layers, &format!("ssm_conv1d_{part}.weight"), &[width, 1, TAPS], 0.5)?;
    }
    // The decay and the output's gate each come from two matrices of a low rank.
    for part in ["f", "g"] {
        model.matrix(layers, &format!("ssm_{part}_a"), Q4_K, &[DELTA_HEAD_DIM, HIDDEN])?;
        model.matrix(layers, &format!("ssm_{part}_b"), Q5_0, &[width, DELTA_HEAD_DIM])?;
    }
    model.matrix(layers, "ssm_beta", Q4_K, &[HEADS, HIDDEN])?;
    model.constant(layers, "ssm_a", &[HEADS], -1.0)?;
    model.constant(layers, "ssm_dt.bias", &[width], -3.0)?;
    model.norm(layers, "ssm_norm", DELTA_HEAD_DIM)?;
    model.matrix(layers, "attn_output", Q4_K, &[HIDDEN, width])
}

/// A dense FFN, or by its suffix a shared expert.
fn add_ffn(model: &mut Builder, layers: &[usize], suffix: &str, width: usize) -> Result<()> {
    model.matrix(layers, &format!("ffn_gate{suffix}"), Q4_K, &[width, HIDDEN])?;
    model.matrix(layers, &format!("ffn_up{suffix}"), Q4_K, &[width, HIDDEN])?;
    model.matrix(layers, &format!("ffn_down{suffix}"), Q4_K, &[HIDDEN, width])
}

fn add_experts(model: &mut Builder, layers: &[usize]) -> Result<()> {
    model.matrix(layers, "ffn_gate_inp", F32, &[EXPERTS, HIDDEN])?;
    model.constant(layers, "exp_probs_b.bias", &[EXPERTS], 0.0)?;
    model.matrix(layers, "ffn_gate_exps", IQ1_S, &[EXPERTS, EXPERT_WIDTH, HIDDEN])?;
    model.matrix(layers, "ffn_up_exps", IQ1_S, &[EXPERTS, EXPERT_WIDTH, HIDDEN])?;
    model.matrix(layers, "ffn_down_exps", IQ3_XXS, &[EXPERTS, HIDDEN, EXPERT_WIDTH])
}
