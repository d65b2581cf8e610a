//! One configuration, whichever file it came from. A setting that changes the maths is honoured or refused.

use serde_json::Value as Json;

use crate::gguf::{Metadata, Value};

type Parsed<T> = Result<T, String>;

/// A model's sizes and constants. What the tensors' shapes already say is left to them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// Transformer layers.
    pub layers: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The length of a head.
    pub head_dim: usize,
    /// The leading dimensions of a head that are rotated.
    pub rotated_dims: usize,
    /// The base of the rotation's frequencies.
    pub rope_base: f64,
    /// The positions that the model was trained on.
    pub trained_context: usize,
    /// How far back a token sees, if that is limited.
    pub sliding_window: Option<usize>,
    /// The epsilon of every norm.
    pub norm_epsilon: f32,
    /// Routed experts in a layer; 0 in a dense model.
    pub experts: usize,
    /// Experts that a token uses in a layer.
    pub top_k: usize,
    /// Whether their weights are scaled to sum to 1, where the file says.
    pub normalise_top_k: Option<bool>,
    /// A factor on attention scores.
    pub attention_scale: f32,
    /// A factor on embeddings.
    pub embedding_scale: f32,
    /// A factor on what each block adds to the residual stream.
    pub residual_scale: f32,
    /// What logits are divided by.
    pub logit_divisor: f32,
}

/// A setting's key in GGUF (after the architecture's prefix), and its spellings in `config.json`.
type Names = (&'static str, &'static [&'static str]);

/// Finds a setting, and tells under which name it was found or is missing.
type Lookup<'a> = dyn Fn(Names) -> (String, Option<Value>) + 'a;

pub(crate) fn gguf_architecture(metadata: &Metadata) -> Parsed<&str> {
    metadata.string("general.architecture").ok_or_else(|| "it has no general.architecture".into())
}

pub(crate) fn json_architecture(json: &Json) -> Parsed<String> {
    json["model_type"].as_str().map(str::to_owned).ok_or_else(|| "config.json has no model_type".into())
}

impl Config {
    pub(crate) fn from_gguf(metadata: &Metadata) -> Parsed<Self> {
        let prefix = gguf_architecture(metadata)?;
        Self::read(&Settings(&|(key, _)| {
            let key = format!("{prefix}.{key}");
            let value = metadata.0.get(&key).cloned();
            (key, value)
        }))
    }

    pub(crate) fn from_json(json: &Json) -> Parsed<Self> {
        let lookup = |(_, spellings): Names| {
            let at =
                |spelling: &str| spelling.split('.').try_fold(json, |json, key| json.get(key)).filter(|v| !v.is_null());
            let found = spellings.iter().find_map(|&spelling| Some((spelling, at(spelling)?)));
            let value = found.map(|(_, value)| match value {
                Json::Bool(value) => Value::Bool(*value),
                Json::String(value) => Value::String(value.clone()),
                _ => value
                    .as_i64()
                    .map(Value::Integer)
                    .or(value.as_f64().map(Value::Float))
                    .unwrap_or(Value::Array(vec![])),
            });
            let name = found.map(|(spelling, _)| spelling).or(spellings.first().copied()).unwrap_or_default();
            (format!("{name} in config.json"), value)
        };
        let mut config = Self::read(&Settings(&lookup))?;
        config.sliding_window = config.sliding_window.filter(|_| json["use_sliding_window"] != false);
        Ok(config)
    }

    fn read(settings: &Settings) -> Parsed<Self> {
        const ROPE_TYPE: &[&str] = &["rope_scaling.rope_type", "rope_scaling.type", "rope_parameters.rope_type"];
        settings.only(("rope.scaling.type", ROPE_TYPE), &["none", "default"])?;
        settings.only(("hidden_activation", &["hidden_act"]), &["silu", "swish"])?;
        settings.only(("attention.clamp_kqv", &["clip_qkv"]), &[])?;
        settings.only(("rope.scale_linear", &[]), &[])?;
        settings.only(("expert_weights_scale", &["routed_scaling_factor"]), &[])?;
        settings.only(("quantization", &["quantization_config.quant_method"]), &[])?;

        let hidden = settings.size(("embedding_length", &["hidden_size"]), None)?;
        let heads = settings.size(("attention.head_count", &["num_attention_heads"]), None)?;
        let head_dim = settings.size(("attention.key_length", &["head_dim"]), Some(hidden / heads))?;
        let rotated =
            settings.factor(("", &["partial_rotary_factor", "rope_parameters.partial_rotary_factor"]), Some(1.0))?;
        let experts = settings.optional(("expert_count", &["num_local_experts", "num_experts"]), Value::integer)?;
        let window = settings.optional(("attention.sliding_window", &["sliding_window"]), Value::integer)?;
        let scale = |names| settings.factor(names, Some(1.0)).map(|scale| scale as f32);
        let config = Self {
            layers: settings.size(("block_count", &["num_hidden_layers"]), None)?,
            hidden,
            heads,
            kv_heads: settings.size(("attention.head_count_kv", &["num_key_value_heads"]), Some(heads))?,
            head_dim,
            rotated_dims: settings.size(("rope.dimension_count", &[]), Some((head_dim as f64 * rotated) as usize))?,
            rope_base: settings.factor(("rope.freq_base", &["rope_theta", "rope_parameters.rope_theta"]), None)?,
            trained_context: settings.size(("context_length", &["max_position_embeddings"]), None)?,
            sliding_window: window.filter(|&window| window > 0).map(|window| window as usize),
            norm_epsilon: settings.factor(("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]), None)? as f32,
            experts: experts.unwrap_or(0) as usize,
            top_k: match experts {
                None | Some(0) => 0,
                _ => settings.size(("expert_used_count", &["num_experts_per_tok"]), None)?,
            },
            normalise_top_k: settings.optional(("expert_weights_norm", &["norm_topk_prob"]), Value::boolean)?,
            attention_scale: settings
                .factor(("attention.scale", &["attention_multiplier"]), Some((head_dim as f64).powf(-0.5)))?
                as f32,
            embedding_scale: scale(("embedding_scale", &["embedding_multiplier"]))?,
            residual_scale: scale(("residual_scale", &["residual_multiplier"]))?,
            logit_divisor: scale(("logit_scale", &["logits_scaling"]))?,
        };
        if config.top_k > config.experts || config.experts > u16::MAX.into() {
            return Err(format!("it routes each token to {} of {} experts", config.top_k, config.experts));
        }
        if config.rotated_dims > head_dim || config.rotated_dims % 2 == 1 {
            return Err(format!("it rotates {} dimensions of heads that have {head_dim}", config.rotated_dims));
        }
        Ok(config)
    }
}

struct Settings<'a>(&'a Lookup<'a>);

impl Settings<'_> {
    fn optional<T>(&self, names: Names, convert: impl Fn(&Value) -> Option<T>) -> Parsed<Option<T>> {
        let (name, value) = self.0(names);
        value.map(|value| convert(&value).ok_or_else(|| format!("{name} cannot be {value:?}"))).transpose()
    }

    fn required<T>(&self, names: Names, default: Option<T>, convert: impl Fn(&Value) -> Option<T>) -> Parsed<T> {
        self.optional(names, convert)?.or(default).ok_or_else(|| format!("it has no {}", self.0(names).0))
    }

    fn size(&self, names: Names, default: Option<usize>) -> Parsed<usize> {
        const LARGEST: u64 = 1 << 24;
        self.required(names, default, |value| value.integer().filter(|n| (1..=LARGEST).contains(n)).map(|n| n as usize))
    }

    fn factor(&self, names: Names, default: Option<f64>) -> Parsed<f64> {
        self.required(names, default, |value| value.float().filter(|factor| factor.is_finite() && *factor > 0.0))
    }

    /// Refuses a setting that is present with any other value.
    fn only(&self, names: Names, harmless: &[&str]) -> Parsed<()> {
        match self.0(names) {
            (_, None) => Ok(()),
            (_, Some(Value::String(value))) if harmless.contains(&value.as_str()) => Ok(()),
            (name, Some(Value::String(value))) => Err(format!("{name} is `{value}`, which is not supported")),
            (name, Some(_)) => Err(format!("{name} is set, which is not supported")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with(changes: Json) -> Parsed<Config> {
        let mut config = json!({
            "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "max_position_embeddings": 99,
            "rms_norm_eps": 1e-5, "rope_theta": 10000, "rope_scaling": null, "num_experts": 8, "num_experts_per_tok": 2,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Config::from_json(&config)
    }

    #[test]
    fn old_and_new_spellings_agree() {
        let new = json!({
            "rope_theta": null, "rope_parameters": {"rope_theta": 1e4, "rope_type": "default"},
            "num_experts": null, "num_local_experts": 8, "sliding_window": 8, "use_sliding_window": false,
        });
        let config = with(new).unwrap();
        assert_eq!(config, with(json!({})).unwrap());
        assert_eq!((config.head_dim, config.kv_heads, config.attention_scale), (16, 4, 0.25));
    }

    #[test]
    fn what_cannot_be_honoured_is_named() {
        for (changes, cause) in [
            (json!({"rope_scaling": {"type": "yarn"}}), "yarn"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"clip_qkv": 8.0}), "clip_qkv"),
            (json!({"num_attention_heads": 0}), "num_attention_heads"),
            (json!({"hidden_size": null}), "hidden_size"),
            (json!({"num_experts_per_tok": 9}), "9 of 8"),
        ] {
            let problem = with(changes).unwrap_err();
            assert!(problem.contains(cause), "{problem}");
        }
    }
}
