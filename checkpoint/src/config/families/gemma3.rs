//! Gemma 3: five layers in six slide, and scores have a scale of their own.

use serde_json::json;

use super::{Family, gemma};
use crate::config::settings::Settings;
use crate::config::{LayerShape, Parsed};

pub(super) const FAMILY: Family = Family {
    names: &["gemma3", "gemma3_text"],
    defaults: || {
        gemma::defaults(json!({"num_hidden_layers": 26, "sliding_window": 4096, "query_pre_attn_scalar": 256}))
    },
    own_settings: &[
        "attention.sliding_window_pattern",
        "final_logit_softcapping",
        "hidden_act",
        "hidden_activation",
        "rope_parameters",
        "rope_scaling",
    ],
    check: refuse_ollamas_conversion,
    expert_activation: gemma::activation,
    rope_base: gemma::GLOBAL_BASE,
    shape_layers,
    finish: gemma::finish,
    ..Family::PLAIN
};

/// Ollama's `convert/convert_gemma3.go` writes these keys. Its files lack the larger models' rope scaling, and some
/// state a cap on logits that their model was not trained with.
fn refuse_ollamas_conversion(settings: &Settings) -> Parsed<()> {
    for key in ["rope.local.freq_base", "vision.block_count"] {
        if settings.optional_factor((key, &[]))?.is_some() {
            return Err(format!(
                "it has gemma3.{key}, and so is Ollama's conversion, which leaves out settings that change the result; use a file that llama.cpp converted"
            ));
        }
    }
    Ok(())
}

fn shape_layers(settings: &Settings, shapes: &mut [LayerShape]) -> Parsed<()> {
    settings.choice(("", &["use_bidirectional_attention"]), &["false"])?;
    let window = gemma::window(settings)?;
    let scale = attention_scale(settings, shapes)?;
    let sliding_layers = gemma::sliding_layers(settings, shapes.len())?;
    for (shape, slides) in shapes.iter_mut().zip(sliding_layers) {
        shape.window = window.filter(|_| slides);
        shape.rope = gemma::rope(settings, &FAMILY, shape, shape.window.is_some())?;
        shape.attention_scale = scale;
    }
    Ok(())
}

/// GGUF has no setting for it. llama.cpp knows the one model that does not divide by the root of its head length, the
/// 27B, by its number of layers.
fn attention_scale(settings: &Settings, shapes: &[LayerShape]) -> Parsed<f32> {
    const LAYERS_OF_27B: usize = 62;
    let LayerShape { heads, head_dim, .. } = shapes[0];
    let usual = match shapes.len() {
        LAYERS_OF_27B if settings.is_gguf() => settings.size(("embedding_length", &[]), None)? / heads,
        _ => head_dim,
    };
    let square = settings.factor(("", &["query_pre_attn_scalar"]), Some(usual as f64))?;
    Ok(settings.factor(("attention.scale", &[]), Some(square.sqrt().recip()))? as f32)
}
