//! GLM-5.3-Flash: mixed residual streams, delta nets that fade channel by channel, sparse latent attention without rope,
//! and a clamp before every SiLU.

use hotseat_backend_api::op::{Activation, DeltaHeads};
use serde_json::{Value as Json, json};

use super::Family;
use crate::config::settings::{Names, Settings};
use crate::config::{Config, DeltaNet, Indexer, LayerShape, Parsed, Streams};
use crate::gguf::Value;

pub(super) const FAMILY: Family = Family {
    names: &["glm5_next", "glm5_next_text", "glm5-next", "glm5next"],
    defaults,
    own_settings: &["layer_types", "linear_conv_kernel_dim", "ssm.conv_kernel"],
    expert_activation: |settings| clamped(settings, ("swiglu_clamp_exp", &["swiglu_limit"]), Activation::Silu),
    has_rope: false,
    shape_layers,
    finish,
    ..Family::PLAIN
};

fn defaults() -> Json {
    json!({
        "rms_norm_eps": 1e-5,
        "scoring_func": "sigmoid",
        "norm_topk_prob": true,
        "routed_scaling_factor": 2.5,
        "swiglu_limit": 10,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "index_topk": 2048,
        "index_kpool": 16,
        "index_n_heads": 32,
        "index_head_dim": 128,
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5,
    })
}

/// GGUF repeats the limit for each layer, and writes 0 for none.
fn clamped(settings: &Settings, names: Names, if_absent: Activation) -> Parsed<Activation> {
    let limits = settings.list(names, |value| value.float().filter(|limit| limit.is_finite() && *limit >= 0.0))?;
    match limits.unwrap_or_default()[..] {
        [] => Ok(if_absent),
        [first, ref others @ ..] if others.iter().any(|&other| other != first) => {
            Err(format!("{} differs between layers, which is not supported", names.0))
        }
        [0.0, ..] => Ok(Activation::Silu),
        [limit, ..] => Ok(Activation::ClampedSilu { limit: limit as f32 }),
    }
}

fn shape_layers(settings: &Settings, shapes: &mut [LayerShape]) -> Parsed<()> {
    // A layer that borrows an earlier layer's choice, or leaves out its unfinished pool, would see other tokens.
    settings.choices(("attention.indexer.types", &["indexer_types"]), &["full", "true", "1"])?;
    if !settings.is_list(("attention.indexer.types", &["indexer_types"])) {
        settings.refuse(("", &["index_topk_pattern"]))?;
        settings.choice(("", &["index_topk_freq"]), &["1"])?;
    }
    settings.choice(("attention.indexer.kpool_select_tail", &["index_kpool_always_select_tail"]), &["true"])?;

    let pool = settings.size(("attention.indexer.kpool", &["index_kpool"]), None)?;
    let norm_epsilon = settings.factor(("attention.layer_norm_epsilon", &[]), Some(1e-6))?;
    let indexer = Indexer::read(settings, pool, norm_epsilon as f32)?;
    for shape in shapes {
        shape.indexer = Some(indexer);
    }
    Ok(())
}

fn finish(settings: &Settings, config: &mut Config) -> Parsed<()> {
    config.streams = Some(Streams::read_mixed(settings)?);
    config.dense_activation = clamped(settings, ("swiglu_clamp_shexp", &[]), config.expert_activation)?;
    config.delta_net = Some(delta_net(settings, config.heads)?);
    config.least_log_decay = Some(least_log_decay(settings)?);
    Ok(())
}

/// The published `config.json` has these in `linear_attn_config`. In GGUF there are as many heads as attention has.
fn delta_net(settings: &Settings, attention_heads: usize) -> Parsed<DeltaNet> {
    let heads = settings.size(("", &["linear_attn_config.num_heads", "linear_num_heads"]), Some(attention_heads))?;
    let dim = settings.size(("kda.head_dim", &["linear_attn_config.head_dim", "linear_head_dim"]), None)?;
    let taps = ("ssm.conv_kernel", &["linear_attn_config.short_conv_kernel_size", "linear_conv_kernel_dim"][..]);
    DeltaNet { heads: DeltaHeads::new(heads, heads, dim, dim), taps: settings.size(taps, None)?, sigmoid_gate: true }
        .checked()
}

/// Without this bound the decay is a softplus, which no published model uses.
fn least_log_decay(settings: &Settings) -> Parsed<f32> {
    const PUBLISHED: &str = "linear_attn_config.gate_lower_bound";
    let negative = |value: &Value| value.float().filter(|bound| bound.is_finite() && *bound < 0.0);
    if settings.optional(("", &[PUBLISHED]), negative)?.is_none() {
        settings.choice(("", &["linear_attn_config.safe_gate"]), &["true"])?;
    }
    Ok(settings.required(("kda.gate_lower_bound", &[PUBLISHED, "linear_lower_bound"]), None, negative)? as f32)
}
