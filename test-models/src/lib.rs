//! Tiny random models for tests, written by candle in the published layouts, so that no Hotseat code has a hand in them.

mod codebook;
mod conversions;
mod gguf;
mod head;
mod recorded;
mod writers;

use std::collections::HashMap;
use std::path::Path;

use candle_core::{Device, Tensor};
pub use codebook::CodebookModel;
pub use gguf::GgufFile;
pub use head::{RECORDED_HEADS, RecordedHead};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
pub use recorded::RECORDED;
use serde_json::{Value, json};
use tempfile::TempDir;

/// One token for each byte, and an end token.
pub const VOCABULARY: usize = 257;
/// Layers.
pub const LAYERS: usize = 3;
/// Routed experts in a layer.
pub const EXPERTS: usize = 8;
/// Experts that a token uses in a layer.
pub const TOP_K: usize = 3;
/// The size of one expert.
pub const EXPERT_BYTES: usize = 3 * HIDDEN * WIDTH * size_of::<f32>();
/// The length of an attention head.
pub const HEAD_DIM: usize = 16;

const HIDDEN: usize = 64;
const WIDTH: usize = 32;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;

/// A model's `config.json` and tensors, under transformers' names.
#[derive(Clone)]
pub struct TinyModel {
    /// Its `config.json`.
    pub config: Value,
    /// Its tensors, in F32, except for an n-gram hash's integers.
    pub tensors: HashMap<String, Tensor>,
    rng: ChaCha8Rng,
}

impl TinyModel {
    /// A Mixtral.
    pub fn mixtral() -> Self {
        let mut model = Self::without_ffn(
            json!({"model_type": "mixtral", "num_local_experts": EXPERTS, "intermediate_size": WIDTH}),
        );
        for layer in 0..LAYERS {
            model.add_experts(&format!("model.layers.{layer}.block_sparse_moe"), ["w1", "w3", "w2"]);
        }
        model
    }

    /// A Qwen3 MoE in which only every `sparse_step`th layer has experts.
    pub fn qwen3_moe(sparse_step: usize, norm_topk_prob: bool) -> Self {
        const NAMES: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
        let mut model = Self::without_ffn(json!({
            "model_type": "qwen3_moe", "num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "intermediate_size": 48,
            "decoder_sparse_step": sparse_step, "norm_topk_prob": norm_topk_prob, "attention_bias": false,
            "max_window_layers": LAYERS, "use_sliding_window": false,
        }));
        for layer in 0..LAYERS {
            let prefix = format!("model.layers.{layer}");
            ["q", "k"].iter().for_each(|name| model.add(format!("{prefix}.self_attn.{name}_norm"), &[HEAD_DIM]));
            match (layer + 1) % sparse_step {
                0 => model.add_experts(&format!("{prefix}.mlp"), NAMES),
                _ => model.add_ffn(&format!("{prefix}.mlp"), NAMES, 48),
            }
        }
        model
    }

    fn without_ffn(own: Value) -> Self {
        let mut config = json!({
            "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS, "head_dim": HEAD_DIM, "hidden_act": "silu", "max_position_embeddings": 512,
            "rms_norm_eps": 1e-5, "rope_theta": 1e4, "sliding_window": 512, "num_experts_per_tok": TOP_K,
            "tie_word_embeddings": false, "use_flash_attn": false, "eos_token_id": VOCABULARY - 1,
        });
        own.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
        let mut model = Self { config, tensors: HashMap::new(), rng: ChaCha8Rng::seed_from_u64(5) };
        model.add("model.embed_tokens".into(), &[VOCABULARY, HIDDEN]);
        model.add("model.norm".into(), &[HIDDEN]);
        model.add("lm_head".into(), &[VOCABULARY, HIDDEN]);
        for layer in 0..LAYERS {
            for (name, shape) in [
                ("input_layernorm", &[HIDDEN][..]),
                ("post_attention_layernorm", &[HIDDEN]),
                ("self_attn.q_proj", &[HEADS * HEAD_DIM, HIDDEN]),
                ("self_attn.k_proj", &[KV_HEADS * HEAD_DIM, HIDDEN]),
                ("self_attn.v_proj", &[KV_HEADS * HEAD_DIM, HIDDEN]),
                ("self_attn.o_proj", &[HIDDEN, HEADS * HEAD_DIM]),
            ] {
                model.add(format!("model.layers.{layer}.{name}"), shape);
            }
        }
        model
    }

    fn add_experts(&mut self, prefix: &str, names: [&str; 3]) {
        self.add(format!("{prefix}.gate"), &[EXPERTS, HIDDEN]);
        (0..EXPERTS).for_each(|expert| self.add_ffn(&format!("{prefix}.experts.{expert}"), names, WIDTH));
    }

    fn add_ffn(&mut self, prefix: &str, [gate, up, down]: [&str; 3], width: usize) {
        self.add(format!("{prefix}.{gate}"), &[width, HIDDEN]);
        self.add(format!("{prefix}.{up}"), &[width, HIDDEN]);
        self.add(format!("{prefix}.{down}"), &[HIDDEN, width]);
    }

    /// A norm's weights lie about 1, and a matrix's rows have about unit length.
    fn add(&mut self, name: String, shape: &[usize]) {
        let (mean, spread) = if let [_, cols] = shape { (0.0, (3.0 / *cols as f32).sqrt()) } else { (1.0, 0.5) };
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_| mean + spread * self.rng.random_range(-1.0..1.0)).collect();
        self.tensors.insert(name + ".weight", Tensor::from_vec(values, shape, &Device::Cpu).unwrap());
    }

    /// Writes a folder with the weights, a tokenizer of single bytes and a chat template.
    pub fn save(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        candle_core::safetensors::save(&self.tensors, folder.path().join("model.safetensors")).unwrap();
        let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}assistant: ";
        write_json(&folder.path().join("config.json"), &self.config);
        write_json(&folder.path().join("tokenizer.json"), &byte_tokenizer());
        write_json(&folder.path().join("tokenizer_config.json"), &json!({"chat_template": template}));
        folder
    }
}

fn write_json(path: &Path, value: &Value) {
    std::fs::write(path, value.to_string()).unwrap();
}

fn byte_tokenizer() -> Value {
    let vocab: serde_json::Map<_, _> = (0..256).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
    json!({
        "version": "1.0",
        "added_tokens": [{
            "id": VOCABULARY - 1, "content": "<end>", "special": true, "single_word": false, "lstrip": false,
            "rstrip": false, "normalized": false,
        }],
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
    })
}
