//! What llama.cpp's converter does for single families, beyond the rules that `gguf.rs` has for all. The names and keys
//! are those that the loaders in its `src/models` read.

use candle_core::quantized::gguf_file::Value;
use candle_core::{Device, Result, Tensor};

use crate::TinyModel;

const GEMMA_NAMES: &str = "post_attention_layernorm=post_attention_norm pre_feedforward_layernorm_2=pre_ffw_norm_2 \
    pre_feedforward_layernorm=ffn_norm post_feedforward_layernorm=post_ffw_norm layer_scalar=layer_output_scale.weight \
    router.proj=ffn_gate_inp router.scale=ffn_gate_inp.scale router.per_expert_scale=ffn_down_exps.scale \
    experts.gate_up_proj=ffn_gate_up_exps.weight experts.down_proj=ffn_down_exps.weight";

const GLM5_NAMES: &str = "_fn=_fn.weight _base=_base.weight _scale=_scale.weight self_attn.A_log=ssm_a \
    self_attn.dt_bias=ssm_dt.bias self_attn.b_proj=ssm_beta self_attn.f_=ssm_f_ self_attn.g_=ssm_g_ \
    self_attn.o_norm=ssm_norm self_attn.q_conv1d=ssm_conv1d_q self_attn.k_conv1d=ssm_conv1d_k \
    self_attn.v_conv1d=ssm_conv1d_v self_attn.indexer=indexer .wk=.attn_k .wq_b=.attn_q_b .weights_proj=.proj \
    .index_kpool_compress_ape=_compressor_ape.weight .index_kpool_compress_gate=_compressor_gate.weight";

const QWEN4_NAMES: &str = ".hc_norm=.norm model.hyper_connection_mixer.=output_hc_ attn_hyper_connection.=hc_attn_ \
    mlp_hyper_connection.=hc_ffn_ input_mix_weight_= \
    block_inject_weight=inject ple.=ple_ self_attn.indexer=indexer _layernorm=_norm";

const QWEN3_VL_NAMES: &str =
    "mlp.experts.gate_up_proj=ffn_gate_up_exps.weight mlp.experts.down_proj=ffn_down_exps.weight";
const POST_ATTENTION_NAMES: &str = "post_attention_layernorm=post_attention_norm linear_attn.in_proj_ba=ssm_ba";

fn count(count: usize) -> Value {
    Value::U32(count as u32)
}

impl TinyModel {
    /// Replacements in tensors' names, which come before the common ones.
    pub(crate) fn own_names(&self) -> &'static str {
        match &*self.architecture() {
            "gemma3" | "gemma4" => GEMMA_NAMES,
            "glm5-next" => GLM5_NAMES,
            "qwen4exp" => QWEN4_NAMES,
            "qwen3vlmoe" => QWEN3_VL_NAMES,
            "gpt-oss" | "glm4moe" | "qwen35" | "qwen35moe" | "qwen3next" => POST_ATTENTION_NAMES,
            _ => "",
        }
    }

    /// What becomes of a tensor that is cut, regrouped or dropped. Its parts' names have still to be changed.
    pub(crate) fn own_parts(&self, name: &str, tensor: &Tensor) -> Result<Option<Vec<(String, Tensor)>>> {
        if name.contains("ple_embedding") {
            // The hash's constants become keys, and the shards one tensor.
            return Ok(Some(Vec::new()));
        }
        if name.contains("index_qk_proj") {
            let queries = tensor.dim(0)? - self.size("indexer_head_dim");
            let keys = tensor.narrow(0, queries, self.size("indexer_head_dim"))?;
            let named = |part| name.replace("index_qk_proj", part);
            return Ok(Some(vec![(named("q_proj"), tensor.narrow(0, 0, queries)?), (named("k_proj"), keys)]));
        }
        if name.contains("in_proj_qkvz") {
            let key_heads = self.size("linear_num_key_heads");
            let key = self.size("linear_key_head_dim");
            let values = self.size("linear_num_value_heads") / key_heads * self.size("linear_value_head_dim");
            let grouped = tensor.reshape((key_heads, (), tensor.dim(1)?))?;
            let part = |start, len| grouped.narrow(1, start, len)?.flatten_to(1);
            let qkv = Tensor::cat(&[part(0, key)?, part(key, key)?, part(2 * key, values)?], 0)?;
            let gate = part(2 * key + values, values)?;
            return Ok(Some(vec![(name.replace("qkvz", "qkv"), qkv), (name.replace("qkvz", "z"), gate)]));
        }
        Ok(None)
    }

    /// Tensors that have no single one in safetensors behind them.
    pub(crate) fn own_tensors(&self) -> Result<Vec<(&'static str, Tensor)>> {
        match &*self.architecture() {
            "gemma4" => {
                let pairs = self.size("global_head_dim") / 2;
                let divisors = (0..pairs).map(|pair| if pair < pairs / 4 { 1.0 } else { 1e30_f32 });
                Ok(vec![("rope_freqs.weight", Tensor::from_iter(divisors, &Device::Cpu)?)])
            }
            "qwen4exp" => {
                let shards =
                    (0..self.size("split_ngram_parts")).map(|shard| self.ending(&format!("shard_{shard}.weight")));
                Ok(vec![("per_layer_token_embd.weight", Tensor::cat(&Vec::from_iter(shards), 0)?)])
            }
            _ => Ok(Vec::new()),
        }
    }

    fn ending(&self, ending: &str) -> &Tensor {
        self.tensors.iter().find(|(name, _)| name.ends_with(ending)).unwrap().1
    }

    /// A value for each layer, by whether it is of this type.
    fn by_layer(&self, layer_type: &str, if_so: Value, if_not: Value) -> Value {
        let types = self.text_config()["layer_types"].as_array().unwrap();
        Value::Array(types.iter().map(|own| if own == layer_type { if_so.clone() } else { if_not.clone() }).collect())
    }

    fn real(&self, pointer: &str) -> Value {
        Value::F32(self.text_config().pointer(pointer).unwrap().as_f64().unwrap() as f32)
    }

    /// Keys that are no copy of one setting. They overrule those that are.
    pub(crate) fn own_keys(&self) -> Vec<(&'static str, Value)> {
        let size = |key| count(self.size(key));
        let sigmoid_router = [("expert_gating_func", count(2)), ("expert_weights_norm", Value::Bool(true))];
        let delta_net = [
            ("rope.dimension_count", count(self.size("head_dim") / 4)),
            ("ssm.inner_size", count(self.size("linear_num_value_heads") * self.size("linear_value_head_dim"))),
        ];
        match &*self.architecture() {
            "gpt-oss" => vec![("attention.sliding_window", size("sliding_window"))],
            "qwen35" | "qwen35moe" | "qwen3next" => delta_net.into(),
            "qwen4exp" => [&delta_net[..], &self.qwen4_keys()].concat(),
            "deepseek2" => [&sigmoid_router[..], &self.deepseek_keys()].concat(),
            "glm4moe" => [&sigmoid_router[..], &[("rope.dimension_count", count(self.size("head_dim") / 2))]].concat(),
            "glm5-next" => [&sigmoid_router[..], &self.glm5_keys()].concat(),
            "gemma3" => vec![
                ("attention.sliding_window", size("sliding_window")),
                ("attention.sliding_window_pattern", size("sliding_window_pattern")),
                ("rope.freq_base_swa", self.real("/rope_local_base_freq")),
            ],
            "gemma4" => self.gemma4_keys(),
            _ => Vec::new(),
        }
    }

    fn deepseek_keys(&self) -> Vec<(&'static str, Value)> {
        let all_dims = self.config["rope_scaling"]["mscale_all_dim"].as_f64().unwrap_or(0.0);
        vec![
            ("attention.key_length_mla", count(self.size("qk_nope_head_dim") + self.size("qk_rope_head_dim"))),
            ("rope.scaling.yarn_log_multiplier", Value::F32(0.1 * all_dims as f32)),
        ]
    }

    fn gemma4_keys(&self) -> Vec<(&'static str, Value)> {
        let size = |key| count(self.size(key));
        let if_sliding = |if_so, if_not| self.by_layer("sliding_attention", if_so, if_not);
        vec![
            ("attention.head_count_kv", if_sliding(size("num_key_value_heads"), size("num_global_key_value_heads"))),
            ("attention.key_length", size("global_head_dim")),
            ("attention.key_length_swa", size("head_dim")),
            ("attention.sliding_window", size("sliding_window")),
            ("attention.sliding_window_pattern", if_sliding(Value::Bool(true), Value::Bool(false))),
            ("expert_used_count", size("top_k_experts")),
            ("final_logit_softcapping", self.real("/final_logit_softcapping")),
            ("rope.freq_base", self.real("/rope_parameters/full_attention/rope_theta")),
            ("rope.freq_base_swa", self.real("/rope_parameters/sliding_attention/rope_theta")),
        ]
    }

    fn glm5_keys(&self) -> Vec<(&'static str, Value)> {
        let size = |key| count(self.size(key));
        let linear = |key| count(self.text_config()["linear_attn_config"][key].as_u64().unwrap() as usize);
        let limits = Value::Array(vec![self.real("/swiglu_limit"); self.size("num_hidden_layers")]);
        vec![
            ("attention.head_count_kv", self.by_layer("linear_attention", count(0), count(1))),
            ("attention.key_length_mla", size("qk_nope_head_dim")),
            ("attention.indexer.head_count", size("index_n_heads")),
            ("attention.indexer.key_length", size("index_head_dim")),
            ("attention.indexer.top_k", size("index_topk")),
            ("attention.indexer.kpool", size("index_kpool")),
            ("hyper_connection.count", count(4)),
            ("hyper_connection.sinkhorn_iterations", count(20)),
            ("hyper_connection.epsilon", Value::F32(1e-6)),
            ("kda.head_dim", linear("head_dim")),
            ("kda.gate_lower_bound", self.real("/linear_attn_config/gate_lower_bound")),
            ("ssm.conv_kernel", linear("short_conv_kernel_size")),
            ("swiglu_clamp_exp", limits.clone()),
            ("swiglu_clamp_shexp", limits),
        ]
    }

    fn qwen4_keys(&self) -> Vec<(&'static str, Value)> {
        let size = |key| count(self.size(key));
        let first_of = |key: &str| self.config[key][0].as_u64().unwrap() as usize;
        let integers = |name| {
            let stored = self.ending(name).to_vec1::<i64>().unwrap();
            Value::Array(stored.into_iter().map(|integer| Value::U64(integer as u64)).collect())
        };
        vec![
            ("attention.compress_ratios", self.by_layer("linear_attention", count(0), size("indexer_compress_ratio"))),
            ("attention.indexer.head_count", size("indexer_n_heads")),
            ("attention.indexer.key_length", size("indexer_head_dim")),
            ("attention.indexer.top_k", size("indexer_budget")),
            ("hyper_connection.count", size("hc_count")),
            ("ple.layers", Value::Array(vec![count(first_of("ple_layer_ids") - 1)])),
            ("ple.ngram_size", count(3)),
            ("ple.heads_per_ngram", size("heads_per_ngram")),
            ("ple.conv_kernel", count(4)),
            ("ple.eos_token_id", count(first_of("eos_token_id"))),
            ("ple.layer_multipliers", integers("layer_multipliers")),
            ("ple.head_offsets", integers("ngram_heads_offsets")),
            ("ple.head_vocab_sizes", integers("ngram_heads_vocab_sizes")),
        ]
    }
}
