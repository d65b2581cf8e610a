//! Gemma 4: global layers have longer and fewer KV heads than sliding ones, and scores are not scaled.

use serde_json::{Value as Json, json};

use super::{Family, gemma};
use crate::config::settings::Settings;
use crate::config::{Config, LayerShape, Parsed, fields};

pub(super) const FAMILY: Family = Family {
    names: &["gemma4", "gemma4_text"],
    defaults,
    own_settings: &[
        "attention.head_count_kv",
        "attention.sliding_window_pattern",
        "final_logit_softcapping",
        "hidden_act",
        "hidden_activation",
        "rope_parameters",
        "rope_scaling",
    ],
    expert_activation: gemma::activation,
    rope_base: gemma::GLOBAL_BASE,
    shape_layers,
    finish,
    ..Family::PLAIN
};

/// The 12B model, which has no towers for pictures and sound. For text only its defaults differ.
pub(super) const UNIFIED: Family =
    Family { names: &["gemma4_unified", "gemma4_unified_text"], defaults: unified_defaults, ..FAMILY };

fn unified_defaults() -> Json {
    let mut defaults = defaults();
    defaults["sliding_window"] = 1024.into();
    defaults["max_position_embeddings"] = 262_144.into();
    defaults["hidden_size_per_layer_input"] = 0.into();
    defaults
}

fn defaults() -> Json {
    gemma::defaults(json!({
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": gemma::GLOBAL_BASE},
        },
    }))
}

fn shape_layers(settings: &Settings, shapes: &mut [LayerShape]) -> Parsed<()> {
    // These two are what the small E2B and E4B models add.
    settings.choice(("embedding_length_per_layer_input", &["hidden_size_per_layer_input"]), &["0"])?;
    settings.choice(("attention.shared_kv_layers", &["num_kv_shared_layers"]), &["0"])?;
    settings.choice(("", &["use_bidirectional_attention"]), &["vision"])?;

    let window = gemma::window(settings)?;
    let mut sliding_layers = gemma::sliding_layers(settings, shapes.len())?;
    if !settings.is_gguf() {
        // transformers makes the last layer global, whatever the file says.
        sliding_layers[shapes.len() - 1] = false;
    }
    for (layer, (shape, slides)) in shapes.iter_mut().zip(sliding_layers).enumerate() {
        match settings.json() {
            Some(json) => size_heads_in_json(json, layer, slides, shape)?,
            None => size_heads_in_gguf(settings, layer, slides, shape)?,
        }
        shape.window = window.filter(|_| slides);
        shape.rope = gemma::rope(settings, &FAMILY, shape, slides)?;
        shape.attention_scale = 1.0;
    }
    Ok(())
}

/// The plain keys describe the global layers.
fn size_heads_in_gguf(settings: &Settings, layer: usize, slides: bool, shape: &mut LayerShape) -> Parsed<()> {
    shape.kv_heads = gemma::size_by_layer(settings, "attention.head_count_kv", layer)?;
    if slides {
        shape.head_dim = settings.size(("attention.key_length_swa", &[]), None)?;
    }
    Ok(())
}

/// The plain keys describe the sliding layers. Published files have `global_*` keys for the others, where transformers
/// saves a `per_layer_config`.
fn size_heads_in_json(json: &Json, layer: usize, slides: bool, shape: &mut LayerShape) -> Parsed<()> {
    let settings = Settings::of_json(json);
    if let Some(by_layer) = json["per_layer_config"].as_object() {
        let own = by_layer.iter().find(|(key, _)| key.parse() == Ok(layer));
        return own.map_or(Ok(()), |(_, own)| override_heads(own, shape));
    }
    if !slides {
        shape.head_dim = settings.size(("", &["global_head_dim"]), None)?;
        if settings.flag(("", &["attention_k_eq_v"]))? == Some(true) {
            shape.kv_heads = settings.size(("", &["num_global_key_value_heads"]), Some(shape.kv_heads))?;
        }
    }
    Ok(())
}

fn override_heads(own: &Json, shape: &mut LayerShape) -> Parsed<()> {
    if let Some(key) = fields(own).keys().find(|&key| key != "head_dim" && key != "num_key_value_heads") {
        return Err(format!("per_layer_config in config.json sets {key}, which is not supported"));
    }
    let settings = Settings::of_json(own);
    shape.head_dim = settings.size(("", &["head_dim"]), Some(shape.head_dim))?;
    shape.kv_heads = settings.size(("", &["num_key_value_heads"]), Some(shape.kv_heads))?;
    Ok(())
}

fn finish(settings: &Settings, config: &mut Config) -> Parsed<()> {
    if !settings.is_gguf() && settings.flag(("", &["enable_moe_block"]))? != Some(true) {
        config.experts = 0;
        config.top_k = 0;
    }
    config.router.normalise = Some(true);
    gemma::finish(settings, config)
}
