//! One configuration, whichever file it came from. A setting that changes the maths is honoured or refused.

mod json;
mod parts;
mod rope;
mod settings;

use hotseat_backend_api::op::Activation;
pub(crate) use json::fields;
pub use parts::{DeltaNet, Latent, Router};
pub use rope::Rope;
use serde_json::Value as Json;
use settings::Settings;

use crate::gguf::Metadata;

type Parsed<T> = Result<T, String>;

const MOST_LAYERS: usize = 1024;
const LONGEST_HEAD: usize = 4096;

/// A model's sizes and constants. What the tensors' shapes already say is left to them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// Transformer layers, without those for multi-token prediction.
    pub layers: usize,
    /// Further layers that are declared for multi-token prediction.
    pub prediction_layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The length of a head.
    pub head_dim: usize,
    /// How positions are told.
    pub rope: Rope,
    /// Where attention is latent, its sizes.
    pub latent: Option<Latent>,
    /// Where some layers are recurrent, their sizes.
    pub delta_net: Option<DeltaNet>,
    /// The positions that the model was trained on.
    pub trained_context: usize,
    /// For each layer, the positions that a token sees, if not all.
    pub windows: Vec<Option<usize>>,
    /// The epsilon of every norm.
    pub norm_epsilon: f32,
    /// Routed experts in a layer; 0 in a dense model.
    pub experts: usize,
    /// Experts that a token uses in a layer.
    pub top_k: usize,
    /// How they are chosen.
    pub router: Router,
    /// What joins an expert's gate and up.
    pub expert_activation: Activation,
    /// Whether the embedding serves as the output too, where the file says.
    pub tied: Option<bool>,
    /// A factor on attention scores.
    pub attention_scale: f32,
    /// A factor on embeddings.
    pub embedding_scale: f32,
    /// A factor on what each block adds to the residual stream.
    pub residual_scale: f32,
    /// What logits are divided by.
    pub logit_divisor: f32,
}

pub(crate) fn gguf_architecture(metadata: &Metadata) -> Parsed<&str> {
    metadata.string("general.architecture").ok_or_else(|| "it has no general.architecture".into())
}

pub(crate) fn json_architecture(json: &Json) -> Parsed<String> {
    json.get("model_type")
        .and_then(Json::as_str)
        .map(str::to_lowercase)
        .ok_or_else(|| "config.json has no model_type".into())
}

impl Config {
    pub(crate) fn from_gguf(metadata: &Metadata) -> Parsed<Self> {
        Self::read(&Settings::Gguf { metadata, architecture: gguf_architecture(metadata)? })
    }

    pub(crate) fn from_json(json: &Json) -> Parsed<Self> {
        let architecture = &json_architecture(json)?;
        Self::read(&Settings::Json { json: &json::normalise(json, architecture)?, architecture })
    }

    fn read(settings: &Settings) -> Parsed<Self> {
        refuse_other_maths(settings)?;
        let prediction_layers =
            settings.count(("nextn_predict_layers", &["num_nextn_predict_layers", "num_mtp_layers"]))?;
        let blocks = settings.size(("block_count", &["num_hidden_layers"]), None)?;
        let layers = blocks.saturating_sub(if settings.is_gguf() { prediction_layers } else { 0 });
        if !(1..=MOST_LAYERS).contains(&layers) {
            return Err(format!("it has {layers} layers, and a model has 1 to {MOST_LAYERS}"));
        }
        let hidden = settings.size(("embedding_length", &["hidden_size"]), None)?;
        let heads = settings.size_in_every_layer(("attention.head_count", &["num_attention_heads"]), None)?;
        let (latent, head_dim) = Latent::read(settings)?.unzip();
        let head_dim = head_dim
            .map_or_else(|| settings.size(("attention.key_length", &["head_dim"]), Some(hidden / heads)), Ok)?;
        let share =
            settings.factor(("", &["rope_parameters.partial_rotary_factor", "partial_rotary_factor"]), Some(1.0))?;
        let rotated = latent.map_or((head_dim as f64 * share) as usize, |latent| latent.rotated_dims);
        let rotated = settings.size(("rope.dimension_count", &[]), Some(rotated))?;
        if !(2..=head_dim).contains(&rotated) || rotated % 2 == 1 || head_dim > LONGEST_HEAD {
            return Err(format!("it rotates {rotated} dimensions of heads that have {head_dim}"));
        }
        let experts = settings.count(("expert_count", &["num_local_experts", "num_experts", "n_routed_experts"]))?;
        let top_k = match experts {
            0 => 0,
            _ => settings.size(("expert_used_count", &["num_experts_per_tok", "experts_per_token"]), None)?,
        };
        let router = Router::read(settings)?;
        if top_k > experts / router.groups * router.kept_groups.min(router.groups) || experts > u16::MAX.into() {
            return Err(format!("it routes each token to {top_k} of {experts} experts in {} group(s)", router.groups));
        }

        let trained_context = settings.size(("context_length", &["max_position_embeddings"]), None)?;
        let rope = Rope::read(settings, rotated, trained_context)?;
        let factor = |names, default| settings.factor(names, Some(default)).map(|factor| factor as f32);
        let attention_scale = latent.map_or(1.0, |_| rope.latent_scale) / (head_dim as f64).sqrt();
        Ok(Self {
            kv_heads: settings
                .size_in_every_layer(("attention.head_count_kv", &["num_key_value_heads"]), Some(heads))?,
            delta_net: DeltaNet::read(settings)?,
            windows: parts::windows(settings, layers)?,
            norm_epsilon: settings.factor(("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]), None)? as f32,
            expert_activation: match settings.architecture() {
                "gpt_oss" | "gpt-oss" => Activation::Clamped {
                    slope: factor(("", &["swiglu_alpha"]), 1.702)?,
                    limit: factor(("", &["swiglu_limit"]), 7.0)?,
                },
                _ => settings.choice(("swiglu_clamp_exp", &["swiglu_limit"]), &[]).map(|_| Activation::Silu)?,
            },
            tied: settings.flag(("", &["tie_word_embeddings"]))?,
            attention_scale: factor(("attention.scale", &["attention_multiplier"]), attention_scale)?,
            embedding_scale: factor(("embedding_scale", &["embedding_multiplier"]), 1.0)?,
            residual_scale: factor(("residual_scale", &["residual_multiplier"]), 1.0)?,
            logit_divisor: factor(("logit_scale", &["logits_scaling"]), 1.0)?,
            layers,
            prediction_layers,
            hidden,
            heads,
            head_dim,
            rope,
            latent,
            trained_context,
            experts,
            top_k,
            router,
        })
    }
}

fn refuse_other_maths(settings: &Settings) -> Parsed<()> {
    const ONLY: [(settings::Names, &[&str]); 10] = [
        (("hidden_activation", &["hidden_act"]), &["silu", "swish"]),
        (("", &["quantization_config.quant_method"]), &["mxfp4"]),
        (("attention.clamp_kqv", &["clip_qkv"]), &[]),
        (("attn_logit_softcapping", &["attn_logit_softcapping"]), &[]),
        (("final_logit_softcapping", &["final_logit_softcapping"]), &[]),
        (("attention.causal", &["is_causal"]), &["true"]),
        (("attention.max_alibi_bias", &[]), &["0"]),
        (("attention.temperature_scale", &["rope_parameters.llama_4_scaling_beta"]), &["0"]),
        (("", &["attn_output_gate"]), &["true"]),
        (("", &["output_gate_type"]), &["silu", "swish"]),
    ];
    ONLY.iter().try_for_each(|&(names, supported)| settings.choice(names, supported).map(drop))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with(changes: Json) -> Parsed<Config> {
        let mut config = json!({
            "model_type": "mixtral", "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "max_position_embeddings": 99,
            "rms_norm_eps": 1e-5, "rope_theta": 10000, "rope_scaling": null, "num_experts": 8, "num_experts_per_tok": 2,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Config::from_json(&config)
    }

    #[test]
    fn old_and_new_spellings_agree() {
        let new = json!({
            "rope_theta": null, "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"},
            "num_experts": null, "num_local_experts": 8.0, "hidden_act": "SiLU", "sliding_window": 8, "use_sliding_window": false,
        });
        let config = with(new).unwrap();
        assert_eq!(config, with(json!({})).unwrap());
        assert_eq!((config.head_dim, config.kv_heads, config.attention_scale), (16, 4, 0.25));
    }

    #[test]
    fn each_family_slides_in_its_own_layers() {
        for (changes, want) in [
            (json!({}), [true, true, true]),
            (json!({"model_type": "gpt_oss"}), [true, false, true]),
            (json!({"model_type": "qwen2", "max_window_layers": 1}), [false; 3]),
            (json!({"model_type": "qwen2", "max_window_layers": 1, "use_sliding_window": true}), [false, true, true]),
            (
                json!({"model_type": "qwen2_moe", "max_window_layers": 2, "use_sliding_window": true}),
                [true, false, false],
            ),
            (json!({"model_type": "llama"}), [false; 3]),
        ] {
            let mut changes = changes;
            (changes["num_hidden_layers"], changes["sliding_window"]) = (3.into(), 5.into());
            assert_eq!(with(changes.clone()).unwrap().windows, want.map(|slides| slides.then_some(5)), "{changes}");
        }
    }

    #[test]
    fn heads_may_be_listed_by_layer_if_the_layers_agree() {
        use crate::gguf::Value;
        let kv_heads = |list: &[i64]| {
            let settings = [
                ("general.architecture", Value::String("llama".into())),
                ("llama.block_count", Value::Integer(3)),
                ("llama.embedding_length", Value::Integer(64)),
                ("llama.context_length", Value::Integer(99)),
                ("llama.attention.layer_norm_rms_epsilon", Value::Float(1e-5)),
                ("llama.attention.head_count", Value::Array(vec![Value::Integer(4); 3])),
                ("llama.attention.head_count_kv", Value::Array(list.iter().copied().map(Value::Integer).collect())),
            ];
            let metadata = Metadata(settings.into_iter().map(|(key, value)| (key.into(), value)).collect());
            Config::from_gguf(&metadata).map(|config| config.kv_heads)
        };
        assert_eq!(kv_heads(&[0, 0, 2]), Ok(2));
        assert!(kv_heads(&[1, 0, 2]).unwrap_err().contains("head_count_kv is 1 in one layer and 2 in another"));
        assert!(kv_heads(&[0, 0, 0]).unwrap_err().contains("0 in every layer"));
        assert!(kv_heads(&[2, -1, 2]).unwrap_err().contains("cannot be -1"));
    }

    #[test]
    fn what_cannot_be_honoured_is_named() {
        for (changes, cause) in [
            (json!({"rope_scaling": {"type": "longrope"}}), "`longrope`, which is not supported, only default"),
            (json!({"rope_scaling": {"type": "linear"}}), "no factor"),
            (json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}), "one set"),
            (json!({"layer_types": ["full_attention", "chunked_attention"]}), "chunked_attention"),
            (json!({"layer_types": ["full_attention"]}), "1 layer_types"),
            (json!({"quantization_config": {"quant_method": "fp8"}}), "fp8"),
            (json!({"final_logit_softcapping": 30}), "softcapping"),
            (json!({"swiglu_limit": 7}), "swiglu_limit"),
            (json!({"n_group": 8, "topk_group": 1}), "2 of 8"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"clip_qkv": 8.0}), "clip_qkv"),
            (json!({"num_attention_heads": 0}), "num_attention_heads"),
            (json!({"hidden_size": null}), "hidden_size"),
            (json!({"hidden_size": "64"}), "the text \"64\""),
            (json!({"num_experts_per_tok": 9}), "9 of 8"),
        ] {
            let problem = with(changes).unwrap_err();
            assert!(problem.contains(cause), "{problem}");
        }
    }
}
