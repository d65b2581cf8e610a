//! The same models as other programs, or other options of llama.cpp's converter, lay them out in GGUF.

use candle_core::Tensor;
use candle_core::quantized::gguf_file::Value;

use crate::{GgufFile, TinyModel};

impl GgufFile {
    fn names_ending(&self, ending: &str) -> Vec<String> {
        self.tensors.keys().filter(|name| name.ends_with(ending)).cloned().collect()
    }

    /// Joins the `weight`s or the `bias`es of queries, keys and values, as llama.cpp's `--fuse-qkv` does with both
    /// (`conversion/base.py`). Its loader also takes the weights alone (`create_tensor_qkv` in `src/llama-model.cpp`).
    #[must_use]
    pub fn with_fused_qkv(mut self, kind: &str) -> Self {
        for query in self.names_ending(&format!("attn_q.{kind}")) {
            let parts = ["_q.", "_k.", "_v."].map(|part| self.tensors.remove(&query.replace("_q.", part)).unwrap());
            self.tensors.insert(query.replace("_q.", "_qkv."), Tensor::cat(&parts, 0).unwrap());
        }
        self
    }

    /// Gives each expert tensors of its own, such as `blk.0.ffn_gate.7.weight`, as Mixtral's first files have them
    /// (`LLM_TENSOR_FFN_GATE_EXP` in llama.cpp's `src/llama-arch.cpp`).
    #[must_use]
    pub fn with_experts_apart(mut self) -> Self {
        for name in self.names_ending("_exps.weight") {
            let stack = self.tensors.remove(&name).unwrap();
            for expert in 0..stack.dim(0).unwrap() {
                self.tensors.insert(name.replace("_exps", &format!(".{expert}")), stack.get(expert).unwrap());
            }
        }
        self
    }

    /// Joins Flash-Next's matrices that read the same input (`create_merged` in llama.cpp's `src/models/qwen4exp.cpp`).
    #[must_use]
    pub fn with_joined_rows(mut self) -> Self {
        for [first, second, joined] in [
            ["hc_attn_down", "hc_attn_inject", "hc_attn_down_inject"],
            ["hc_ffn_down", "hc_ffn_inject", "hc_ffn_down_inject"],
            ["attn_qkv", "attn_gate", "attn_qkv_gate"],
            ["ssm_beta", "ssm_alpha", "ssm_beta_alpha"],
        ] {
            for name in self.names_ending(&format!("{first}.weight")) {
                let parts = [first, second].map(|part| self.tensors.remove(&name.replace(first, part)).unwrap());
                self.tensors.insert(name.replace(first, joined), Tensor::cat(&parts, 0).unwrap());
            }
        }
        self
    }

    /// Divides every matrix and every expert by a factor of its own, which it keeps in a `.scale` tensor beside an
    /// `.input_scale`, as files converted from NVFP4 have them (`load_tensors` in llama.cpp's `src/llama-model.cpp`).
    #[must_use]
    pub fn with_scales(mut self) -> Self {
        for (nth, name) in self.names_ending(".weight").into_iter().enumerate() {
            let weight = &self.tensors[&name];
            if weight.rank() < 2 || ["token_embd", "ffn_gate_inp", "conv1d"].iter().any(|kept| name.contains(kept)) {
                continue;
            }
            let count = if weight.rank() == 3 { weight.dim(0).unwrap() } else { 1 };
            let factors = (0..count).map(|expert| 0.25 + ((nth + expert) % 7) as f32);
            let scales = Tensor::from_iter(factors, weight.device()).unwrap();
            let by_row = weight.reshape((count, ())).unwrap().broadcast_div(&scales.unsqueeze(1).unwrap()).unwrap();
            self.tensors.insert(name.clone(), by_row.reshape(weight.shape()).unwrap());
            self.tensors.insert(name.replace(".weight", ".input_scale"), scales.clone());
            self.tensors.insert(name.replace(".weight", ".scale"), scales);
        }
        self
    }
}

fn count(count: usize) -> Value {
    Value::U32(count as u32)
}

impl TinyModel {
    /// A Qwen3.5 as Ollama publishes it (`convert/convert_qwen3next.go` and `llama/compat/llama-ollama-compat.cpp`).
    pub fn to_ollama_gguf(&self) -> GgufFile {
        let mut file = self.to_gguf();
        for name in file.names_ending("ssm_dt.bias") {
            let bias = file.tensors.remove(&name).unwrap();
            file.tensors.insert(name.replace(".bias", ""), bias);
        }
        // The vision tower and the prediction head are in the same file.
        let spare = file.tensors["output_norm.weight"].clone();
        for name in ["v.blk.0.attn_q.weight", "v.merger.norm.weight", "mtp.fc.weight", "mtp.layers.0.attn_q.weight"] {
            file.tensors.insert(name.into(), spare.clone());
        }

        let kv_heads = |layer: usize| {
            let attends = file.tensors.contains_key(&format!("blk.{layer}.attn_k.weight"));
            count(if attends { self.size("num_key_value_heads") } else { 0 })
        };
        let keys = [
            ("attention.head_count_kv", Value::Array((0..self.size("num_hidden_layers")).map(kv_heads).collect())),
            ("feed_forward_length", count(self.size("intermediate_size"))),
            ("rope.dimension_sections", Value::Array([11, 11, 10].map(Value::I32).into())),
            ("rope.mrope_interleaved", Value::Bool(true)),
            ("ssm.v_head_reordered", Value::Bool(true)),
            ("vision.block_count", count(1)),
        ];
        self.set_keys(&mut file, keys);
        file
    }

    /// A DeepSeek as ik_llama.cpp converts it (`DeepseekV2Model` in `convert_hf_to_gguf.py`): the joined expansion,
    /// beside it the two parts without a dimension for heads, and the sizes of heads before their compression.
    pub fn to_ik_gguf(&self) -> GgufFile {
        let mut file = self.to_gguf();
        for layer in 0..self.size("num_hidden_layers") {
            let joined = &self.tensors[&format!("model.layers.{layer}.self_attn.kv_b_proj.weight")];
            file.tensors.insert(format!("blk.{layer}.attn_kv_b.weight"), joined.clone());
            for part in ["k", "v"] {
                let tensor = file.tensors.get_mut(&format!("blk.{layer}.attn_{part}_b.weight")).unwrap();
                *tensor = tensor.flatten_to(1).unwrap();
            }
        }
        file.metadata.retain(|key, _| !key.ends_with("_mla"));
        let keys = [
            ("attention.head_count_kv", count(self.size("num_attention_heads"))),
            ("attention.key_length", count(self.size("qk_nope_head_dim") + self.size("qk_rope_head_dim"))),
            ("attention.value_length", count(self.size("v_head_dim"))),
        ];
        self.set_keys(&mut file, keys);
        file
    }

    fn set_keys(&self, file: &mut GgufFile, keys: impl IntoIterator<Item = (&'static str, Value)>) {
        for (key, value) in keys {
            file.metadata.insert(format!("{}.{key}", self.architecture()), value);
        }
    }
}
