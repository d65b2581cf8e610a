//! One configuration, whichever file it came from. A setting that changes the maths is honoured or refused.

mod families;
mod indexer;
mod json;
mod limits;
mod ngrams;
mod parts;
mod rope;
mod rope_options;
mod settings;
mod streams;
mod windows;

use families::Family;
use hotseat_backend_api::op::Activation;
pub use indexer::Indexer;
pub(crate) use json::fields;
pub use ngrams::{NgramHash, Ngrams};
pub use parts::{DeltaNet, Latent, Router};
pub use rope::Rope;
pub use rope_options::{RopeOptions, RopeScaling};
use serde_json::Value as Json;
use settings::Settings;
pub use streams::Streams;

use crate::gguf::Metadata;

type Parsed<T> = Result<T, String>;

/// A model's sizes and constants. What the tensors' shapes already say is left to them.
///
/// Attention is described for each layer by [`layer_shapes`](Self::layer_shapes). Where the layers differ, `heads`,
/// `kv_heads`, `head_dim`, `rope` and `attention_scale` are those of the first.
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
    /// The shape of each layer's attention. A recurrent layer has an entry too, which it does not use.
    pub layer_shapes: Vec<LayerShape>,
    /// What joins gate and up in a dense FFN and in a shared expert.
    pub dense_activation: Activation,
    /// Where logits are squeezed by a hyperbolic tangent, the magnitude that none exceeds.
    pub logit_cap: Option<f32>,
    /// Where a delta net fades channel by channel, the logarithm of the least that a token keeps.
    pub least_log_decay: Option<f32>,
    /// Where there are several residual streams, how many.
    pub streams: Option<Streams>,
    /// Where a layer adds n-gram embeddings, their sizes.
    pub ngrams: Option<Ngrams>,
    /// Where a prediction head would have sparse attention, what chooses the tokens that it sees. In all else its
    /// attention has the last layer's shape.
    pub prediction_indexer: Option<Indexer>,
}

/// The sizes and constants of one layer's attention.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerShape {
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The length of a head.
    pub head_dim: usize,
    /// The positions that a token sees, if not all.
    pub window: Option<usize>,
    /// A factor on attention scores.
    pub attention_scale: f32,
    /// How positions are told.
    pub rope: Rope,
    /// Where attention is sparse, what chooses the tokens that it sees.
    pub indexer: Option<Indexer>,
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
        let architecture = gguf_architecture(metadata)?;
        Self::read(&Settings::of_gguf(metadata, architecture), Family::named(architecture))
    }

    pub(crate) fn from_json(json: &Json) -> Parsed<Self> {
        let family = Family::named(&json_architecture(json)?);
        Self::read(&Settings::of_json(&json::normalise(json, family)?), family)
    }

    /// The family's rules are given `all_settings`, and the shared ones all but those that the family has as its own.
    fn read(all_settings: &Settings, family: &Family) -> Parsed<Self> {
        let settings = &all_settings.without(family.own_settings);
        let factor = |names, default| settings.factor(names, Some(default)).map(|factor| factor as f32);
        (family.check)(all_settings)?;
        refuse_other_maths(settings)?;

        let prediction_layers =
            settings.count(("nextn_predict_layers", &["num_nextn_predict_layers", "num_mtp_layers"]))?;
        let layers = read_layers(settings, prediction_layers)?;
        let hidden = settings.size(("embedding_length", &["hidden_size"]), None)?;

        let heads = settings.size_in_every_layer(("attention.head_count", &["num_attention_heads"]), None)?;
        let (latent, latent_head_dim) = Latent::read(settings, family)?.unzip();
        let head_dim = match latent_head_dim {
            Some(head_dim) => head_dim,
            None => settings.size(("attention.key_length", &["head_dim"]), Some(hidden / heads))?,
        };
        limits::HEAD.check(head_dim)?;
        let rotated_dims = if family.has_rope { read_rotated_dims(settings, head_dim, latent)? } else { 0 };

        let experts = settings.count(("expert_count", &["num_local_experts", "num_experts", "n_routed_experts"]))?;
        limits::EXPERTS.check(experts)?;
        let top_k = match experts {
            0 => 0,
            _ => settings
                .size(("expert_used_count", &["num_experts_per_tok", "experts_per_token", "top_k_experts"]), None)?,
        };
        let router = Router::read(settings)?;
        let eligible_experts = experts / router.groups * router.kept_groups.min(router.groups);
        if top_k > eligible_experts {
            return Err(format!("it routes each token to {top_k} of {experts} experts in {} group(s)", router.groups));
        }

        let trained_context = settings.size(("context_length", &["max_position_embeddings"]), None)?;
        let rope = Rope::read(settings, family, rotated_dims, trained_context)?;
        let kv_heads =
            settings.size_in_every_layer(("attention.head_count_kv", &["num_key_value_heads"]), Some(heads))?;
        let delta_net = DeltaNet::read(settings, family)?;
        let windows = windows::read(settings, family, layers)?;
        let norm_epsilon = settings.factor(("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]), None)? as f32;
        let expert_activation = (family.expert_activation)(all_settings)?;
        let tied = settings.flag(("", &["tie_word_embeddings"]))?;
        let usual_scale = if latent.is_some() { rope.latent_scale } else { 1.0 } / (head_dim as f64).sqrt();
        let attention_scale = factor(("attention.scale", &["attention_multiplier"]), usual_scale)?;

        let shape_with = |window| LayerShape {
            heads,
            kv_heads,
            head_dim,
            window,
            attention_scale,
            rope: rope.clone(),
            indexer: None,
        };
        let mut layer_shapes: Vec<LayerShape> = windows.into_iter().map(shape_with).collect();
        (family.shape_layers)(all_settings, &mut layer_shapes)?;
        if family.has_rope {
            for shape in &layer_shapes {
                check_rotation(2 * shape.rope.frequencies.len(), shape.head_dim)?;
            }
        }

        let first_layer = layer_shapes[0].clone();
        let prediction_indexer = layer_shapes[layers - 1].indexer;
        let mut config = Self {
            layers,
            prediction_layers,
            hidden,
            heads: first_layer.heads,
            kv_heads: first_layer.kv_heads,
            head_dim: first_layer.head_dim,
            rope: first_layer.rope,
            latent,
            delta_net,
            trained_context,
            windows: layer_shapes.iter().map(|shape| shape.window).collect(),
            norm_epsilon,
            experts,
            top_k,
            router,
            expert_activation,
            tied,
            attention_scale: first_layer.attention_scale,
            embedding_scale: factor(("embedding_scale", &["embedding_multiplier"]), 1.0)?,
            residual_scale: factor(("residual_scale", &["residual_multiplier"]), 1.0)?,
            logit_divisor: factor(("logit_scale", &["logits_scaling"]), 1.0)?,
            layer_shapes,
            dense_activation: Activation::Silu,
            logit_cap: None,
            least_log_decay: None,
            streams: None,
            ngrams: None,
            prediction_indexer,
        };
        (family.finish)(all_settings, &mut config)?;
        Ok(config)
    }
}

/// The layers without those for multi-token prediction, which only GGUF counts among its blocks.
fn read_layers(settings: &Settings, prediction_layers: usize) -> Parsed<usize> {
    let blocks = settings.size(("block_count", &["num_hidden_layers"]), None)?;
    let layers = if settings.is_gguf() { blocks.saturating_sub(prediction_layers) } else { blocks };
    if layers == 0 {
        return Err(format!("it has 0 layers beside its {prediction_layers} for multi-token prediction"));
    }
    limits::LAYERS.check(layers)
}

/// How many of a head's dimensions the rope turns.
fn read_rotated_dims(settings: &Settings, head_dim: usize, latent: Option<Latent>) -> Parsed<usize> {
    let share =
        settings.factor(("", &["rope_parameters.partial_rotary_factor", "partial_rotary_factor"]), Some(1.0))?;
    let implied = match latent {
        Some(latent) => latent.rotated_dims,
        None => (head_dim as f64 * share) as usize,
    };
    let rotated_dims = settings.size(("rope.dimension_count", &[]), Some(implied))?;
    check_rotation(rotated_dims, head_dim)?;
    Ok(rotated_dims)
}

fn check_rotation(rotated_dims: usize, head_dim: usize) -> Parsed<()> {
    limits::HEAD.check(head_dim)?;
    if !(2..=head_dim).contains(&rotated_dims) || rotated_dims % 2 == 1 {
        return Err(format!(
            "it rotates {rotated_dims} dimensions of heads that have {head_dim}, and a rope turns at least one whole pair, \
             within the head"
        ));
    }
    Ok(())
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
    for (names, supported) in ONLY {
        settings.choice(names, supported)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests;
