//! Qwen3.8-Flash-Next: four residual streams, three delta nets to one layer of sparse attention, and n-gram embeddings.
//!
//! Matrices are `Q4_K`. Rows of 320 and 640 are no whole number of its blocks, and are `Q5_0`, as llama.cpp's quantiser
//! makes them. Only the n-gram table is not of its real size: each head has 65,521 rows in place of some 20 million, so
//! it takes 94 MB in place of 29 GB. It is in RAM, and says nothing of reading the real one from a disk.

use hotseat_backend_api::DType::{F32, IQ4_NL, Q4_K, Q5_0};

use super::{Builder, Settings, Shape, integers};
use crate::Result;
use crate::gguf::Value;

const HIDDEN: usize = 2560;
const STREAMS: usize = 4;
const ALL_STREAMS: usize = STREAMS * HIDDEN;
const STREAM_RANK: usize = 320;
/// The last layer of every so many has attention.
const ATTENTION_INTERVAL: usize = 4;
const HEADS: usize = 24;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 256;
const INDEX_HEADS: usize = 4;
const INDEX_DIM: usize = 128;
const POOL: usize = 4;
const DELTA_KEY_HEADS: usize = 16;
const DELTA_VALUE_HEADS: usize = 48;
const DELTA_HEAD_DIM: usize = 128;
/// Of the delta net's convolution, and of the n-grams'.
const TAPS: usize = 4;
const EXPERTS: usize = 512;
/// The shared expert's too.
const EXPERT_WIDTH: usize = 640;
const VOCABULARY: usize = 248_320;

const NGRAM_LAYER: usize = 1;
/// Half of them for pairs of tokens, and half for triples.
const NGRAM_HEADS: usize = 16;
const NGRAM_WIDTH: usize = 160;
/// A prime, as each head's number of rows is in the real table.
const ROWS_PER_HEAD: usize = 65_521;
/// Any odd numbers serve whose products with a token's id fit in 63 bits.
const NGRAM_MULTIPLIERS: [i64; 3] = [31_415_926_535_897, 27_182_818_284_591, 16_180_339_887_499];

pub(super) const SHAPE: Shape = Shape {
    name: "qwen3.8-flash-next",
    architecture: "qwen4exp",
    layers: 48,
    least_layers: ATTENTION_INTERVAL,
    sizes: &[
        ("context_length", 262_144),
        ("embedding_length", HIDDEN),
        ("hyper_connection.count", STREAMS),
        ("hyper_connection.low_rank", STREAM_RANK),
        ("full_attention_interval", ATTENTION_INTERVAL),
        ("attention.head_count", HEADS),
        ("attention.head_count_kv", KV_HEADS),
        ("attention.key_length", HEAD_DIM),
        ("attention.value_length", HEAD_DIM),
        ("attention.indexer.head_count", INDEX_HEADS),
        ("attention.indexer.key_length", INDEX_DIM),
        ("attention.indexer.top_k", 2048),
        ("rope.dimension_count", HEAD_DIM / 4),
        ("ssm.conv_kernel", TAPS),
        ("ssm.group_count", DELTA_KEY_HEADS),
        ("ssm.time_step_rank", DELTA_VALUE_HEADS),
        ("ssm.state_size", DELTA_HEAD_DIM),
        ("ssm.inner_size", DELTA_VALUE_HEADS * DELTA_HEAD_DIM),
        ("expert_count", EXPERTS),
        ("expert_used_count", 10),
        ("expert_feed_forward_length", EXPERT_WIDTH),
        ("expert_shared_feed_forward_length", EXPERT_WIDTH),
        ("embedding_length_per_layer_input", NGRAM_WIDTH),
        ("ple.ngram_size", NGRAM_MULTIPLIERS.len()),
        ("ple.heads_per_ngram", NGRAM_HEADS / 2),
        ("ple.conv_kernel", TAPS),
        ("ple.eos_token_id", 248_044),
    ],
    settings,
    add_tensors,
};

fn has_attention(layer: usize) -> bool {
    (layer + 1).is_multiple_of(ATTENTION_INTERVAL)
}

fn settings(layers: usize) -> Settings {
    let pools = (0..layers).map(|layer| if has_attention(layer) { POOL } else { 0 });
    vec![
        ("attention.layer_norm_rms_epsilon", Value::Float(1e-6)),
        ("attention.compress_ratios", integers(pools)),
        ("rope.freq_base", Value::Float(1e7)),
        ("rope.dimension_sections", integers([11, 11, 10, 0])),
        ("ple.layers", integers([NGRAM_LAYER])),
        ("ple.layer_multipliers", Value::Array(NGRAM_MULTIPLIERS.map(Value::Integer).into())),
        ("ple.head_offsets", integers((0..NGRAM_HEADS).map(|head| head * ROWS_PER_HEAD))),
        ("ple.head_vocab_sizes", integers([ROWS_PER_HEAD; NGRAM_HEADS])),
    ]
}

fn add_tensors(model: &mut Builder) -> Result<()> {
    let all = model.layers_where(|_| true);
    let with_attention = model.layers_where(has_attention);
    let with_delta_net = model.layers_where(|layer| !has_attention(layer));

    model.ends_with_norm(VOCABULARY, HIDDEN, "output_hc_norm", ALL_STREAMS)?;
    model.shared_matrix("output_hc_down", Q4_K, &[STREAM_RANK, ALL_STREAMS])?;
    model.shared_matrix("output_hc_up", Q5_0, &[ALL_STREAMS, STREAM_RANK])?;
    for block in ["attn", "ffn"] {
        model.norm(&all, &format!("hc_{block}_norm"), ALL_STREAMS)?;
        model.matrix(&all, &format!("hc_{block}_down"), Q4_K, &[STREAM_RANK, ALL_STREAMS])?;
        model.matrix(&all, &format!("hc_{block}_up"), Q5_0, &[ALL_STREAMS, STREAM_RANK])?;
        model.matrix(&all, &format!("hc_{block}_inject"), Q4_K, &[STREAMS, ALL_STREAMS])?;
    }
    add_ngrams(model, &[NGRAM_LAYER])?;
    add_attention(model, &with_attention)?;
    add_delta_net(model, &with_delta_net)?;
    add_experts(model, &all)
}

fn add_ngrams(model: &mut Builder, layers: &[usize]) -> Result<()> {
    model.shared_matrix("per_layer_token_embd", IQ4_NL, &[NGRAM_HEADS * ROWS_PER_HEAD, NGRAM_WIDTH])?;
    model.matrix(layers, "ple_key", Q4_K, &[ALL_STREAMS, NGRAM_HEADS * NGRAM_WIDTH])?;
    model.matrix(layers, "ple_value", Q4_K, &[HIDDEN, NGRAM_HEADS * NGRAM_WIDTH])?;
    for norm in ["ple_norm_key", "ple_norm_query", "ple_norm_conv"] {
        model.norm(layers, norm, ALL_STREAMS)?;
    }
    model.constant(layers, "ple_conv1d.weight", &[ALL_STREAMS, TAPS], 0.5)
}

fn add_attention(model: &mut Builder, layers: &[usize]) -> Result<()> {
    // Each query is followed by its head's gate.
    model.matrix(layers, "attn_q", Q4_K, &[2 * HEADS * HEAD_DIM, HIDDEN])?;
    model.matrix(layers, "attn_k", Q4_K, &[KV_HEADS * HEAD_DIM, HIDDEN])?;
    model.matrix(layers, "attn_v", Q4_K, &[KV_HEADS * HEAD_DIM, HIDDEN])?;
    model.norm(layers, "attn_q_norm", HEAD_DIM)?;
    model.norm(layers, "attn_k_norm", HEAD_DIM)?;
    model.matrix(layers, "attn_output", Q4_K, &[HIDDEN, HEADS * HEAD_DIM])?;

    model.matrix(layers, "indexer.q_proj", Q4_K, &[INDEX_HEADS * INDEX_DIM, HIDDEN])?;
    model.matrix(layers, "indexer.k_proj", Q4_K, &[INDEX_DIM, HIDDEN])?;
    model.norm(layers, "indexer.q_norm", INDEX_DIM)?;
    model.norm(layers, "indexer.k_norm", INDEX_DIM)
}

fn add_delta_net(model: &mut Builder, layers: &[usize]) -> Result<()> {
    let value_width = DELTA_VALUE_HEADS * DELTA_HEAD_DIM;
    let qkv_width = 2 * DELTA_KEY_HEADS * DELTA_HEAD_DIM + value_width;
    model.matrix(layers, "attn_qkv", Q4_K, &[qkv_width, HIDDEN])?;
    model.matrix(layers, "attn_gate", Q4_K, &[value_width, HIDDEN])?;
    model.matrix(layers, "ssm_beta", Q4_K, &[DELTA_VALUE_HEADS, HIDDEN])?;
    model.matrix(layers, "ssm_alpha", Q4_K, &[DELTA_VALUE_HEADS, HIDDEN])?;
    model.constant(layers, "ssm_conv1d.weight", &[qkv_width, TAPS], 0.5)?;
    // The rate of decay, which must be negative for the state to stay finite.
    model.constant(layers, "ssm_a", &[DELTA_VALUE_HEADS], -0.2)?;
    model.constant(layers, "ssm_dt.bias", &[DELTA_VALUE_HEADS], 0.0)?;
    model.norm(layers, "ssm_norm", DELTA_HEAD_DIM)?;
    model.matrix(layers, "ssm_out", Q4_K, &[HIDDEN, value_width])
}

fn add_experts(model: &mut Builder, layers: &[usize]) -> Result<()> {
    model.matrix(layers, "ffn_gate_inp", F32, &[EXPERTS, HIDDEN])?;
    model.matrix(layers, "ffn_gate_exps", Q4_K, &[EXPERTS, EXPERT_WIDTH, HIDDEN])?;
    model.matrix(layers, "ffn_up_exps", Q4_K, &[EXPERTS, EXPERT_WIDTH, HIDDEN])?;
    model.matrix(layers, "ffn_down_exps", Q5_0, &[EXPERTS, HIDDEN, EXPERT_WIDTH])?;

    model.matrix(layers, "ffn_gate_inp_shexp", F32, &[HIDDEN])?;
    model.matrix(layers, "ffn_gate_shexp", Q4_K, &[EXPERT_WIDTH, HIDDEN])?;
    model.matrix(layers, "ffn_up_shexp", Q4_K, &[EXPERT_WIDTH, HIDDEN])?;
    model.matrix(layers, "ffn_down_shexp", Q5_0, &[HIDDEN, EXPERT_WIDTH])
}
