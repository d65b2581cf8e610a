//! Qwen3 MoE: each head's queries and keys are normalised, and some layers may be dense.

use hotseat_backend_api::op::RopePairs;

use crate::Result;
use crate::model::Layer;
use crate::model::reader::{ExpertNames, QkNorm, Scope};

pub(super) fn layer(scope: &mut Scope) -> Result<Layer> {
    let attention = scope.attention(QkNorm::EachHead, RopePairs::Halves)?;
    let experts = ExpertNames::Separate("mlp.experts", ["gate_proj", "up_proj", "down_proj"]);
    // GGUF leaves the setting out, and every published model has it on.
    let normalise = scope.config().normalise_top_k.unwrap_or(scope.is_gguf());
    let ffn = scope.ffn("mlp.gate", experts, normalise)?;
    scope.pre_norm_layer(attention, ffn)
}
