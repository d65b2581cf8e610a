//! The same models in llama.cpp's layout: other names and keys, stacked experts, and some rows reordered.

use std::collections::BTreeMap;

use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{Device, Result, Tensor};
use tempfile::NamedTempFile;

use crate::TinyModel;

/// Applied in turn.
const RENAMED: &str = "model.embed_tokens=token_embd model.norm=output_norm lm_head=output model.layers=blk \
    input_layernorm=attn_norm post_attention_layernorm=ffn_norm \
    self_attn.o_proj=attn_output self_attn.sinks=attn_sinks.weight self_attn.=attn_ \
    _proj_with_mqa=_mqa a_layernorm=a_norm linear_attn.in_proj_qkv=attn_qkv linear_attn.in_proj_z=attn_gate \
    linear_attn.=ssm_ in_proj_a=alpha in_proj_b=beta A_log=a dt_bias=dt.bias _proj= indexer.q.=indexer.q_proj. indexer.k.=indexer.k_proj. \
    mlp.gate.e_score_correction_bias=exp_probs_b.bias shared_expert_gate=gate_inp_shexp mlp.=ffn_";

/// What the other families call Mixtral's tensors.
const MIXTRAL_NAMES: &str = "block_sparse_moe=mlp .w1.=.gate. .w3.=.up. .w2.=.down.";

/// Each key of GGUF's, and its place in `config.json`.
const KEYS: &str = "block_count=num_hidden_layers context_length=max_position_embeddings embedding_length=hidden_size \
    attention.head_count=num_attention_heads attention.head_count_kv=num_key_value_heads attention.key_length=head_dim \
    attention.layer_norm_rms_epsilon=rms_norm_eps rope.freq_base=rope_theta expert_count=num_experts \
    expert_count=num_local_experts expert_count=n_routed_experts expert_used_count=num_experts_per_tok \
    expert_group_count=n_group expert_group_used_count=topk_group expert_weights_scale=routed_scaling_factor \
    attention.kv_lora_rank=kv_lora_rank attention.value_length_mla=v_head_dim rope.dimension_count=qk_rope_head_dim \
    ssm.conv_kernel=linear_conv_kernel_dim ssm.state_size=linear_key_head_dim ssm.group_count=linear_num_key_heads \
    ssm.time_step_rank=linear_num_value_heads rope.scaling.type=rope_scaling/rope_type \
    rope.scaling.factor=rope_scaling/factor \
    rope.scaling.original_context_length=rope_scaling/original_max_position_embeddings";

fn pairs(table: &str) -> impl Iterator<Item = (&str, &str)> {
    table.split_whitespace().filter_map(|pair| pair.split_once('='))
}

/// Makes rows that were `[outer, inner, len]` into `[inner, outer, len]`, within each of `blocks`.
fn swap_rows(tensor: &Tensor, [blocks, outer, inner]: [usize; 3]) -> Result<Tensor> {
    tensor.reshape((blocks, outer, inner, ()))?.transpose(1, 2)?.reshape(tensor.shape())
}

/// The contents of a GGUF file, which a test may change before it writes them.
#[derive(Clone)]
pub struct GgufFile {
    /// Its tensors, in F32.
    pub tensors: BTreeMap<String, Tensor>,
    /// Its keys and values.
    pub metadata: BTreeMap<String, Value>,
}

impl GgufFile {
    /// Writes every tensor in F32.
    pub fn save(&self) -> NamedTempFile {
        self.save_as(|_| GgmlDType::F32)
    }

    /// Writes each tensor in the type that is given for its name.
    pub fn save_as(&self, dtype: impl Fn(&str) -> GgmlDType) -> NamedTempFile {
        let store = |(name, tensor): (&String, &Tensor)| {
            QTensor::quantize(&tensor.force_contiguous().unwrap(), dtype(name)).unwrap()
        };
        let stored: Vec<_> = self.tensors.iter().map(store).collect();
        let tensors: Vec<_> = self.tensors.keys().map(String::as_str).zip(&stored).collect();
        let metadata: Vec<_> = self.metadata.iter().map(|(key, value)| (&**key, value)).collect();
        let mut file = NamedTempFile::new().unwrap();
        gguf_file::write(&mut file, &metadata, &tensors).unwrap();
        file
    }
}

impl TinyModel {
    /// Writes a GGUF file without a tokenizer.
    pub fn save_gguf(&self) -> NamedTempFile {
        self.to_gguf().save()
    }

    /// What llama.cpp's converter makes of it by default, without a tokenizer.
    pub fn to_gguf(&self) -> GgufFile {
        let mut tensors = BTreeMap::<String, Vec<Tensor>>::new();
        // In the order of their experts, of which there are fewer than ten.
        for (name, tensor) in self.tensors.iter().collect::<BTreeMap<_, _>>() {
            for (name, tensor) in self.convert(name, tensor.clone()).unwrap() {
                tensors.entry(self.rename(&name)).or_default().push(tensor);
            }
        }
        tensors.extend(self.rope_divisors().map(|divisors| ("rope_freqs.weight".into(), vec![divisors])));
        tensors.extend(self.own_tensors().unwrap().into_iter().map(|(name, tensor)| (name.into(), vec![tensor])));
        let stack =
            |parts: Vec<Tensor>| if parts.len() > 1 { Tensor::stack(&parts, 0).unwrap() } else { parts[0].clone() };
        GgufFile {
            tensors: tensors.into_iter().map(|(name, parts)| (name, stack(parts))).collect(),
            metadata: self.metadata().into_iter().collect(),
        }
    }

    pub(crate) fn text_config(&self) -> &serde_json::Value {
        self.config.get("text_config").unwrap_or(&self.config)
    }

    pub(crate) fn size(&self, key: &str) -> usize {
        self.text_config()[key].as_u64().unwrap_or(0) as usize
    }

    pub(crate) fn architecture(&self) -> String {
        match self.config["model_type"].as_str().unwrap() {
            "deepseek_v3" | "glm4_moe_lite" => "deepseek2".into(),
            "glm5_next" => "glm5-next".into(),
            "gpt_oss" => "gpt-oss".into(),
            "mixtral" => "llama".into(),
            other => other.replace("_text", "").replace('_', ""),
        }
    }

    fn rename(&self, name: &str) -> String {
        let name = name.replace("language_model.", "");
        let name =
            pairs(self.own_names()).chain(pairs(MIXTRAL_NAMES)).fold(name, |name, (from, to)| name.replace(from, to));
        let name = match name.split('.').collect::<Vec<_>>()[..] {
            [_, _, layer, "mlp", "experts", .., part, end] => format!("blk.{layer}.ffn_{part}_exps.{end}"),
            [_, _, layer, "mlp", "shared_expert" | "shared_experts", part, end] => {
                format!("blk.{layer}.ffn_{part}_shexp.{end}")
            }
            [_, _, layer, "mlp", "gate" | "router", end @ ("weight" | "bias")] => {
                format!("blk.{layer}.ffn_gate_inp.{end}")
            }
            _ => name,
        };
        pairs(RENAMED).fold(name, |name, (from, to)| name.replace(from, to))
    }

    fn convert(&self, name: &str, mut tensor: Tensor) -> Result<Vec<(String, Tensor)>> {
        let heads = self.size("num_attention_heads");
        let architecture = self.architecture();
        let has_centred_norms = ["gemma3", "qwen35", "qwen35moe", "qwen3next", "qwen4exp"].contains(&&*architecture);
        if let Some(parts) = self.own_parts(name, &tensor)? {
            return Ok(parts);
        } else if let Some((prefix, part)) = name.split_once("experts.").filter(|_| architecture == "gpt-oss") {
            let (end, tensor) = if part.ends_with("bias") { ("bias", tensor) } else { ("weight", tensor.t()?) };
            let named = |part: &str, tensor| (format!("{prefix}experts.{part}.{end}"), tensor);
            let rows = tensor.dim(1)? as u32;
            let alternate =
                |first| tensor.contiguous()?.index_select(&Tensor::arange_step(first, rows, 2, &Device::Cpu)?, 1);
            return Ok(match part.starts_with("down") {
                true => vec![named("down", tensor)],
                false => vec![named("gate", alternate(0)?), named("up", alternate(1)?)],
            });
        } else if name.contains("kv_b_proj") {
            let (plain, tensor) = (self.size("qk_nope_head_dim"), tensor.reshape((heads, (), tensor.dim(1)?))?);
            let (keys, values) = (tensor.narrow(1, 0, plain)?.t()?, tensor.narrow(1, plain, self.size("v_head_dim"))?);
            return Ok(vec![(name.replace("kv_b", "k_b"), keys), (name.replace("kv_b", "v_b"), values)]);
        } else if let Some((_, part)) = name.split_once("linear_attn.") {
            if architecture != "qwen3next" {
                tensor = self.value_heads_in_turns(part, tensor)?;
            }
        } else if has_centred_norms && name.contains("norm") {
            tensor = (tensor + 1.0)?;
        } else if architecture == "llama" && (name.contains("q_proj") || name.contains("k_proj")) {
            let head_dim = self.size("hidden_size") / heads;
            tensor = swap_rows(&tensor, [tensor.dim(0)? / head_dim, 2, head_dim / 2])?;
        }
        if name.ends_with("A_log") {
            tensor = tensor.exp()?.neg()?;
        }
        Ok(vec![(name.into(), tensor)])
    }

    fn value_heads_in_turns(&self, part: &str, tensor: Tensor) -> Result<Tensor> {
        let keys = self.size("linear_num_key_heads");
        let turn = |tensor: &Tensor| swap_rows(tensor, [1, keys, self.size("linear_num_value_heads") / keys]);
        match part.trim_end_matches(".weight") {
            "norm" => Ok(tensor),
            "out_proj" => turn(&tensor.t()?)?.t(),
            "conv1d" | "in_proj_qkv" => {
                let (tensor, before) = (tensor.flatten_from(1)?, 2 * keys * self.size("linear_key_head_dim"));
                Tensor::cat(
                    &[tensor.narrow(0, 0, before)?, turn(&tensor.narrow(0, before, tensor.dim(0)? - before)?)?],
                    0,
                )
            }
            _ => turn(&tensor),
        }
    }

    /// Llama 3's scaling, as the factor by which each pair is slowed.
    fn rope_divisors(&self) -> Option<Tensor> {
        let scaling = Some(&self.config["rope_scaling"]).filter(|scaling| scaling["rope_type"] == "llama3")?;
        let [factor, low, high, original] =
            ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
                .map(|key| scaling[key].as_f64().unwrap());
        let (base, pairs) =
            (self.config["rope_theta"].as_f64()?, self.size("hidden_size") / self.size("num_attention_heads") / 2);
        let divisor = |pair: usize| {
            let wavelength = std::f64::consts::TAU * base.powf(pair as f64 / pairs as f64);
            let smooth = ((original / wavelength - low) / (high - low)).clamp(0.0, 1.0);
            (1.0 / ((1.0 - smooth) / factor + smooth)) as f32
        };
        Tensor::from_iter((0..pairs).map(divisor), &Device::Cpu).ok()
    }

    fn metadata(&self) -> Vec<(String, Value)> {
        let (architecture, size) = (self.architecture(), |size: usize| Value::U32(size as u32));
        let copied = pairs(KEYS).filter(|(key, _)| !key.starts_with("rope.scaling") || self.rope_divisors().is_none());
        let mut keys = Vec::from_iter(copied.filter_map(|(key, place)| {
            let value = self.text_config().pointer(&format!("/{place}"))?;
            let number =
                value.as_u64().map(|whole| size(whole as usize)).or(value.as_f64().map(|real| Value::F32(real as f32)));
            Some((key, number.or(value.as_str().map(|text| Value::String(text.into())))?))
        }));
        keys.extend(self.own_keys());
        let keys = keys.into_iter().map(|(key, value)| (format!("{architecture}.{key}"), value));
        keys.chain([("general.architecture".into(), Value::String(architecture.clone()))]).collect()
    }
}
