//! The model families, one to a file. Each says which shared blocks make one of its layers.

mod deepseek;
mod gemma;
mod glm4_moe;
mod glm5_next;
mod gpt_oss;
mod granite_moe;
mod llama;
mod olmoe;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen4_exp;

use super::blocks::OUTPUT_NORM;
use super::scope::Scope;
use crate::{Error, Result};

pub(super) struct Family {
    /// Its `model_type`s in transformers.
    names: &'static [&'static str],
    /// Its architectures in GGUF, where they are spelt otherwise.
    gguf_names: &'static [&'static str],
    /// Whether safetensors hold each norm's weights less 1.
    pub(super) centred_norms: bool,
    /// Whether it does more to a block's result than add it, and so keeps its streams apart from that result.
    pub(super) carries_streams: bool,
    /// Whether its sliding layers have a rope of their own, which GGUF's divisors are not for.
    pub(super) has_sliding_rope: bool,
    pub(super) layer: fn(&mut Scope) -> Result<()>,
    /// Makes what the output matrix multiplies, as the input of a block.
    pub(super) output: fn(&mut Scope) -> Result<()>,
}

impl Family {
    /// Each family gives its names and its layer, and what else differs from this.
    const PLAIN: Self = Self {
        names: &[],
        gguf_names: &[],
        centred_norms: false,
        carries_streams: false,
        has_sliding_rope: false,
        layer: |_| Ok(()),
        output: |scope| scope.norm(OUTPUT_NORM),
    };
}

const FAMILIES: &[Family] = &[
    deepseek::FAMILY,
    gemma::GEMMA_3,
    gemma::GEMMA_4,
    glm4_moe::FAMILY,
    glm5_next::FAMILY,
    gpt_oss::FAMILY,
    granite_moe::FAMILY,
    llama::FAMILY,
    olmoe::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
    qwen4_exp::FAMILY,
];

pub(super) fn find(architecture: &str) -> Result<&'static Family> {
    let found = FAMILIES
        .iter()
        .find(|family| family.names.contains(&architecture) || family.gguf_names.contains(&architecture));
    found.ok_or_else(|| {
        let known: Vec<_> = FAMILIES.iter().map(|family| family.names.join(", ")).collect();
        Error::Unsupported(format!("the model family `{architecture}` is not supported, only {}", known.join(", ")))
    })
}
