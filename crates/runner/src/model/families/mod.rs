//! The model families, one to a file. Each says which shared blocks make one of its layers.

mod granite_moe;
mod mixtral;
mod olmoe;
mod qwen3_moe;

use super::Layer;
use super::reader::Scope;
use crate::{Error, Result};

type Family = fn(&mut Scope) -> Result<Layer>;

/// Each family under the name that transformers gives it, and then any other that GGUF does.
const FAMILIES: &[(&[&str], Family)] = &[
    (&["granitemoe"], granite_moe::layer),
    (&["mixtral", "llama"], mixtral::layer),
    (&["olmoe"], olmoe::layer),
    (&["qwen3_moe", "qwen3moe"], qwen3_moe::layer),
];

pub(super) fn find(architecture: &str) -> Result<Family> {
    let found = FAMILIES.iter().find(|(names, _)| names.contains(&architecture));
    found.map(|&(_, family)| family).ok_or_else(|| {
        let known: Vec<_> = FAMILIES.iter().map(|(names, _)| names[0]).collect();
        Error::Unsupported(format!("the model family `{architecture}` is not supported, only {}", known.join(", ")))
    })
}
