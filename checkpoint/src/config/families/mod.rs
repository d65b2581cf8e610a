//! Each family's rules for its settings, one file a family. Nothing else in `config` names one.

mod deepseek_v3;
mod gemma;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod glm4_moe_lite;
mod glm5_next;
mod gpt_oss;
mod llama;
mod mixtral;
mod qwen2;
mod qwen2_moe;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;
mod qwen4_exp;
#[cfg(test)]
mod tests;

use hotseat_backend_api::op::Activation;
use serde_json::{Value as Json, json};

use super::settings::Settings;
use super::windows::Sliding;
use super::{Config, LayerShape, Parsed};

const FAMILIES: &[Family] = &[
    deepseek_v3::FAMILY,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED,
    glm4_moe::FAMILY,
    glm4_moe_lite::FAMILY,
    glm5_next::FAMILY,
    gpt_oss::FAMILY,
    gpt_oss::IN_GGUF,
    llama::FAMILY,
    mixtral::FAMILY,
    qwen2::FAMILY,
    qwen2_moe::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen3_moe::FAMILY,
    qwen3_next::FAMILY,
    qwen3_vl::DENSE,
    qwen3_vl::MOE,
    qwen4_exp::FAMILY,
];

/// How a family's settings are read. Each family states only where it differs from [`Family::PLAIN`].
pub(super) struct Family {
    /// What files call it: `model_type` in `config.json`, or GGUF's `general.architecture`.
    pub(super) names: &'static [&'static str],
    /// What transformers fills in where `config.json` is silent. Only settings that change the maths, and that no
    /// tensor's shape would contradict, are needed.
    pub(super) defaults: fn() -> Json,
    /// Settings that only this family's rules read, by their key in GGUF (after the architecture's prefix) or at the
    /// top of `config.json`. The shared rules take them as absent, and so do not refuse a value for each layer, say.
    pub(super) own_settings: &'static [&'static str],
    /// Refuses a file before its settings are read, where a missing one would hide the cause.
    pub(super) check: fn(&Settings) -> Parsed<()>,
    /// Whether a layer attends within the sliding window, in a model that has one.
    pub(super) slides: fn(layer: usize, &Sliding) -> bool,
    /// What joins an expert's gate and up.
    pub(super) expert_activation: fn(&Settings) -> Parsed<Activation>,
    /// Whether attention rotates queries and keys at all.
    pub(super) has_rope: bool,
    /// The rope's base, where the file does not say.
    pub(super) rope_base: f64,
    /// Whether GGUF has a delta net's value heads take the key heads in turns, where the file does not say.
    pub(super) reorders_value_heads: bool,
    /// Whether YaRN's ramp starts and ends at whole pairs of dimensions, where the file does not say.
    pub(super) truncates_yarn: bool,
    /// Changes the layers' heads, windows, scales and ropes from the model-wide values that they start with.
    pub(super) shape_layers: fn(&Settings, &mut [LayerShape]) -> Parsed<()>,
    /// Sets what the shared rules know nothing of, after they have read the rest.
    pub(super) finish: fn(&Settings, &mut Config) -> Parsed<()>,
}

impl Family {
    /// The rules of a family that has no file here.
    pub(super) const PLAIN: Self = Self {
        names: &[],
        defaults: || json!({}),
        own_settings: &[],
        check: |_| Ok(()),
        // GGUF gives a window only to a model that uses it, where `config.json` may have one that is ignored.
        slides: |layer, sliding| sliding.as_listed(layer).unwrap_or(sliding.is_gguf),
        expert_activation: unclamped_silu,
        has_rope: true,
        rope_base: 1e4,
        reorders_value_heads: true,
        truncates_yarn: true,
        shape_layers: |_, _| Ok(()),
        finish: |_, _| Ok(()),
    };

    pub(super) fn named(name: &str) -> &'static Self {
        FAMILIES.iter().find(|family| family.names.contains(&name)).unwrap_or(&Self::PLAIN)
    }
}

fn unclamped_silu(settings: &Settings) -> Parsed<Activation> {
    settings.refuse(("swiglu_clamp_exp", &["swiglu_limit"]))?;
    Ok(Activation::Silu)
}
