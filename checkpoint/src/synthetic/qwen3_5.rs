//! Qwen3.5-35B-A3B in `Q4_K_M`: three delta nets to one layer of gated attention, each with a shared expert.

use hotseat_backend_api::DType::{F32, Q4_K, Q6_K};

use super::{Builder, Shape, plain_settings};
use crate::Result;

const HIDDEN: usize = 2048;
/// The last layer of every so many has attention.
const ATTENTION_INTERVAL: usize = 4;
const HEADS: usize = 16;
const KV_HEADS: usize = 2;
const HEAD_DIM: usize = 256;
const DELTA_KEY_HEADS: usize = 16;
const DELTA_VALUE_HEADS: usize = 32;
const DELTA_HEAD_DIM: usize = 128;
const TAPS: usize = 4;
const EXPERTS: usize = 256;
/// The shared expert's too.
const EXPERT_WIDTH: usize = 512;
const VOCABULARY: usize = 248_320;

pub(super) const SHAPE: Shape = Shape {
    name: "qwen3.5-35b-a3b",
    architecture: "qwen35moe",
    layers: 40,
    least_layers: 1,
    sizes: &[
        ("context_length", 262_144),
        ("embedding_length", HIDDEN),
        ("attention.head_count", HEADS),
        ("attention.head_count_kv", KV_HEADS),
        ("attention.key_length", HEAD_DIM),
        ("rope.dimension_count", HEAD_DIM / 4),
        ("ssm.conv_kernel", TAPS),
        ("ssm.group_count", DELTA_KEY_HEADS),
        ("ssm.time_step_rank", DELTA_VALUE_HEADS),
        ("ssm.state_size", DELTA_HEAD_DIM),
        ("ssm.inner_size", DELTA_VALUE_HEADS * DELTA_HEAD_DIM),
        ("expert_count", EXPERTS),
        ("expert_used_count", 8),
    ],
    settings: |_| plain_settings(1e7),
    add_tensors,
};

fn add_tensors(model: &mut Builder) -> Result<()> {
    let has_attention = |layer: usize| (layer + 1).is_multiple_of(ATTENTION_INTERVAL);
    // The prediction head is one more block, with attention.
    let head = vec![model.layers];
    let all = [model.layers_where(|_| true), head.clone()].concat();
    let with_attention = [model.layers_where(has_attention), head.clone()].concat();
    let with_delta_net = model.layers_where(|layer| !has_attention(layer));

    model.ends(VOCABULARY, HIDDEN)?;
    model.norm(&all, "attn_norm", HIDDEN)?;
    add_attention(model, &with_attention)?;
    add_delta_net(model, &with_delta_net)?;
    model.norm(&all, "post_attention_norm", HIDDEN)?;
    add_experts(model, &all)?;

    for norm in ["nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"] {
        model.norm(&head, norm, HIDDEN)?;
    }
    model.matrix(&head, "nextn.eh_proj", Q4_K, &[HIDDEN, 2 * HIDDEN])
}

fn add_attention(model: &mut Builder, layers: &[usize]) -> Result<()> {
    // Each query is followed by its head's gate.
    model.matrix(layers, "attn_q", Q4_K, &[2 * HEADS * HEAD_DIM, HIDDEN])?;
    model.matrix(layers, "attn_k", Q4_K, &[KV_HEADS * HEAD_DIM, HIDDEN])?;
    add_sensitive(model, layers, "attn_v", &[KV_HEADS * HEAD_DIM, HIDDEN])?;
    model.norm(layers, "attn_q_norm", HEAD_DIM)?;
    model.norm(layers, "attn_k_norm", HEAD_DIM)?;
    model.matrix(layers, "attn_output", Q4_K, &[HIDDEN, HEADS * HEAD_DIM])
}

fn add_delta_net(model: &mut Builder, layers: &[usize]) -> Result<()> {
    let value_width = DELTA_VALUE_HEADS * DELTA_HEAD_DIM;
    let qkv_width = 2 * DELTA_KEY_HEADS * DELTA_HEAD_DIM + value_width;
    add_sensitive(model, layers, "attn_qkv", &[qkv_width, HIDDEN])?;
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
    add_sensitive(model, layers, "ffn_down_exps", &[EXPERTS, HIDDEN, EXPERT_WIDTH])?;

    model.matrix(layers, "ffn_gate_inp_shexp", F32, &[HIDDEN])?;
    model.matrix(layers, "ffn_gate_shexp", Q4_K, &[EXPERT_WIDTH, HIDDEN])?;
    model.matrix(layers, "ffn_up_shexp", Q4_K, &[EXPERT_WIDTH, HIDDEN])?;
    add_sensitive(model, layers, "ffn_down_shexp", &[HIDDEN, EXPERT_WIDTH])
}

/// Adds a matrix that makes values or ends an expert. `Q4_K_M` keeps those as `Q6_K` in half of the layers.
fn add_sensitive(model: &mut Builder, layers: &[usize], name: &str, shape: &[usize]) -> Result<()> {
    let (finer, coarser): (Vec<usize>, Vec<usize>) = layers.iter().partition(|&&layer| is_finer(layer, model.layers));
    model.matrix(&finer, name, Q6_K, shape)?;
    model.matrix(&coarser, name, Q4_K, shape)
}

/// The layers to which llama.cpp's quantiser gives more bits (`use_more_bits` in `llama-quant.cpp`): the first and the
/// last eighth, and every third in between.
fn is_finer(layer: usize, layers: usize) -> bool {
    let middle = layers / 8..7 * layers / 8;
    !middle.contains(&layer) || (layer - middle.start + 1).is_multiple_of(3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_of_the_layers_are_finer() {
        let finer: Vec<usize> = (0..SHAPE.layers).filter(|&layer| is_finer(layer, SHAPE.layers)).collect();
        assert_eq!(finer, [0, 1, 2, 3, 4, 7, 10, 13, 16, 19, 22, 25, 28, 31, 34, 35, 36, 37, 38, 39]);
    }
}
