//! gpt-oss: every other layer slides, starting with the first, and the experts' activation is clamped.

use hotseat_backend_api::op::Activation;
use serde_json::{Value as Json, json};

use super::Family;
use crate::config::settings::Settings;
use crate::config::{LayerShape, Parsed};

pub(super) const FAMILY: Family = Family {
    names: &["gpt_oss"],
    defaults,
    slides: |layer, sliding| sliding.as_listed(layer).unwrap_or(layer.is_multiple_of(2)),
    expert_activation,
    shape_layers,
    ..Family::PLAIN
};

/// GGUF has no setting for YaRN's `truncate`, and the model is published with it off.
pub(super) const IN_GGUF: Family =
    Family { names: &["gpt-oss"], defaults: Family::PLAIN.defaults, truncates_yarn: false, ..FAMILY };

fn defaults() -> Json {
    json!({
        "rope_theta": 15e4,
        "sliding_window": 128,
        "head_dim": 64,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "truncate": false,
            "original_max_position_embeddings": 4096,
        },
    })
}

/// All layers have the same rope, but llama.cpp's options change the base and the factor of only the global ones.
fn shape_layers(_: &Settings, shapes: &mut [LayerShape]) -> Parsed<()> {
    for shape in shapes {
        shape.rope.parameters.is_sliding = shape.window.is_some();
    }
    Ok(())
}

fn expert_activation(settings: &Settings) -> Parsed<Activation> {
    let slope = settings.factor(("", &["swiglu_alpha"]), Some(1.702))?;
    let limit = settings.factor(("", &["swiglu_limit"]), Some(7.0))?;
    Ok(Activation::Clamped { slope: slope as f32, limit: limit as f32 })
}
