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

use super::blocks::{HeadNames, OUTPUT_NORM};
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
    /// Present if its models may come with a prediction head.
    pub(super) prediction_head: Option<HeadRecipe>,
}

/// What a family's prediction head is made of.
pub(super) struct HeadRecipe {
    pub(super) names: HeadNames,
    /// Whether it takes the model's streams and carries them on. Otherwise it takes what the output matrix multiplies,
    /// and has one plain residual stream.
    pub(super) carries_streams: bool,
    pub(super) block: fn(&mut Scope) -> Result<()>,
    /// As [`Family::output`].
    pub(super) ending: fn(&mut Scope) -> Result<()>,
}

impl HeadRecipe {
    /// DeepSeek's form, which GLM has too.
    const fn as_a_layer(block: fn(&mut Scope) -> Result<()>) -> Self {
        let ending = |scope: &mut Scope| scope.prediction_norm("shared_head.norm");
        Self { names: HeadNames::AS_A_LAYER, carries_streams: false, block, ending }
    }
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
        prediction_head: None,
    };

    pub(super) fn name(&self) -> &'static str {
        self.names[0]
    }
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
