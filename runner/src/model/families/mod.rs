//! The model families, one to a file. Each says which shared blocks make one of its layers.

mod deepseek;
mod gpt_oss;
mod granite_moe;
mod llama;
mod olmoe;
mod qwen2;
mod qwen3;
mod qwen3_5;

use super::scope::Scope;
use crate::{Error, Result};

pub(super) struct Family {
    /// Its `model_type`s in transformers.
    names: &'static [&'static str],
    gguf_names: &'static [&'static str],
    /// Whether safetensors hold each norm's weights less 1.
    pub(super) centred_norms: bool,
    pub(super) layer: fn(&mut Scope) -> Result<()>,
}

const FAMILIES: &[Family] = &[
    deepseek::FAMILY,
    gpt_oss::FAMILY,
    granite_moe::FAMILY,
    llama::FAMILY,
    olmoe::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_5::FAMILY,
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
