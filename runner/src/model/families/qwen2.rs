//! Qwen2: attention has biases, and a mixture has a shared expert with a gate.

use super::Family;
use crate::Result;
use crate::model::blocks::{Attention, FFN_NORM, MIXER_NORM, Mixture};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family =
    Family { names: &["qwen2", "qwen2_moe"], gguf_names: &["qwen2", "qwen2moe"], layer, ..Family::PLAIN };

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.attention(Attention::default())?;
    scope.norm(FFN_NORM)?;
    scope.ffn(Mixture { normalise: false, ..Mixture::default() })
}
