//! Random weights in the shape of a real model.

use hotseat_backend_api::{DType, HostBytes, Matrix};

use crate::gguf::{Metadata, Value};
use crate::{Error, Result, Tensor, Weights};

const NAME: &str = "qwen3-30b-a3b";
const LAYERS: usize = 48;
const MOST_LAYERS: usize = 256;
const HIDDEN: usize = 2048;
const HEADS: usize = 32;
const KV_HEADS: usize = 4;
const HEAD_DIM: usize = 128;
const EXPERTS: usize = 128;
const WIDTH: usize = 768;
const VOCABULARY: usize = 151_936;

fn parse_layers(specification: &str) -> Option<usize> {
    match specification.to_ascii_lowercase().strip_prefix(NAME)? {
        "" => Some(LAYERS),
        rest => rest.strip_prefix(":layers=")?.parse().ok().filter(|layers| (1..=MOST_LAYERS).contains(layers)),
    }
}

pub(crate) fn generate(specification: &str) -> Result<(Metadata, Weights)> {
    let layers = parse_layers(specification).ok_or_else(|| Error::Unavailable {
        name: specification.into(),
        problem: format!("the synthetic model is `{NAME}`, or `{NAME}:layers=N` with 1 to {MOST_LAYERS} layers"),
    })?;
    let size = |value: usize| Value::Integer(value as i64);
    let settings = [
        ("block_count", size(layers)),
        ("context_length", size(40_960)),
        ("embedding_length", size(HIDDEN)),
        ("attention.head_count", size(HEADS)),
        ("attention.head_count_kv", size(KV_HEADS)),
        ("attention.key_length", size(HEAD_DIM)),
        ("attention.layer_norm_rms_epsilon", Value::Float(1e-6)),
        ("rope.freq_base", Value::Float(1e6)),
        ("expert_count", size(EXPERTS)),
        ("expert_used_count", size(8)),
        // Large, so that routing follows the token, and not the average that random attention tends to.
        ("embedding_scale", Value::Float(500.0)),
    ];
    let mut metadata = Metadata(settings.into_iter().map(|(key, value)| (format!("qwen3moe.{key}"), value)).collect());
    metadata.0.insert("general.architecture".into(), Value::String("qwen3moe".into()));

    let mut weights = Weights::default();
    let mut seed = 0;
    // Each layer's tensor is a window onto one random matrix, a row further on, so making them takes no longer for
    // many layers than for one. Loading gives every layer memory of its own.
    let mut add = |name: &str, dtype, shape: &[usize]| -> Result<()> {
        let (rows, cols) = (shape[..shape.len() - 1].iter().product::<usize>(), shape[shape.len() - 1]);
        let copies = if name.contains("{}") { layers } else { 1 };
        seed += 1;
        let random = Matrix::random(dtype, rows + copies, cols, seed)?;
        for copy in 0..copies {
            let bytes = match shape {
                [len] => HostBytes::copy_of(&1f32.to_le_bytes().repeat(*len))?,
                _ => random.slice_rows(copy..copy + rows)?.bytes().clone(),
            };
            let name = format!("{}.weight", name.replace("{}", &copy.to_string()));
            weights.insert(Tensor::new(name, shape.into(), dtype, bytes));
        }
        Ok(())
    };
    add("token_embd", DType::Q4_K, &[VOCABULARY, HIDDEN])?;
    add("output_norm", DType::F32, &[HIDDEN])?;
    add("output", DType::Q6_K, &[VOCABULARY, HIDDEN])?;
    add("blk.{}.attn_norm", DType::F32, &[HIDDEN])?;
    add("blk.{}.attn_q", DType::Q4_K, &[HEADS * HEAD_DIM, HIDDEN])?;
    add("blk.{}.attn_k", DType::Q4_K, &[KV_HEADS * HEAD_DIM, HIDDEN])?;
    add("blk.{}.attn_v", DType::Q4_K, &[KV_HEADS * HEAD_DIM, HIDDEN])?;
    add("blk.{}.attn_q_norm", DType::F32, &[HEAD_DIM])?;
    add("blk.{}.attn_k_norm", DType::F32, &[HEAD_DIM])?;
    add("blk.{}.attn_output", DType::Q4_K, &[HIDDEN, HEADS * HEAD_DIM])?;
    add("blk.{}.ffn_norm", DType::F32, &[HIDDEN])?;
    add("blk.{}.ffn_gate_inp", DType::F32, &[EXPERTS, HIDDEN])?;
    add("blk.{}.ffn_gate_exps", DType::Q4_K, &[EXPERTS, WIDTH, HIDDEN])?;
    add("blk.{}.ffn_up_exps", DType::Q4_K, &[EXPERTS, WIDTH, HIDDEN])?;
    add("blk.{}.ffn_down_exps", DType::Q4_K, &[EXPERTS, HIDDEN, WIDTH])?;
    Ok((metadata, weights))
}
