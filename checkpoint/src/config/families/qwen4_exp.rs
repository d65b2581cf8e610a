//! Qwen3.8-Flash-Next: gated residual streams, an indexer, and n-gram embeddings.

use serde_json::{Value as Json, json};

use super::Family;
use crate::config::settings::Settings;
use crate::config::{Config, Indexer, LayerShape, Ngrams, Parsed, Streams};
use crate::gguf::Value;

pub(super) const FAMILY: Family = Family {
    names: &["qwen4_exp", "qwen4_exp_text", "qwen4exp"],
    defaults,
    own_settings: &["layer_types", "output_gate_type"],
    shape_layers,
    finish,
    ..Family::PLAIN
};

fn defaults() -> Json {
    json!({
        "head_dim": 256,
        "rms_norm_eps": 1e-6,
        "norm_topk_prob": true,
        "hc_count": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ple_conv_kernel_size": 4,
    })
}

/// GGUF gives each layer's pool and then the prediction head's, with 0 for one that attends to everything.
fn pools(settings: &Settings) -> Parsed<Vec<usize>> {
    settings.required_list(("attention.compress_ratios", &["indexer_compress_ratio"]), Value::count)
}

fn shape_layers(settings: &Settings, shapes: &mut [LayerShape]) -> Parsed<()> {
    let pools = pools(settings)?;
    if pools.len() > 1 && pools.len() < shapes.len() {
        return Err(format!("it has {} layers, but {} attention.compress_ratios", shapes.len(), pools.len()));
    }
    let norm_epsilon = settings.factor(("attention.layer_norm_rms_epsilon", &["rms_norm_eps"]), None)? as f32;
    for (shape, &pool) in shapes.iter_mut().zip(pools.iter().cycle()) {
        if pool > 0 {
            shape.indexer = Some(Indexer::read(settings, pool, norm_epsilon)?);
        }
    }
    Ok(())
}

fn finish(settings: &Settings, config: &mut Config) -> Parsed<()> {
    config.streams = Some(Streams::read(settings)?);
    config.ngrams = Ngrams::read(settings, config.layers)?;
    if let Some(&pool) = pools(settings)?.get(config.layers).filter(|_| settings.is_gguf()) {
        config.prediction_indexer =
            (pool > 0).then(|| Indexer::read(settings, pool, config.norm_epsilon)).transpose()?;
    }
    // GGUF has no setting for the gate, and the model is published with a sigmoid.
    let gate = settings.choice(("", &["output_gate_type"]), &["sigmoid", "silu"])?;
    if let Some(delta_net) = &mut config.delta_net {
        delta_net.sigmoid_gate = settings.is_gguf() || gate == Some("sigmoid");
    }
    Ok(())
}
