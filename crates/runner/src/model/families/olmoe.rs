//! OLMoE: queries and keys are normalised across all heads.

use hotseat_backend_api::op::RopePairs;

use crate::Result;
use crate::model::Layer;
use crate::model::reader::{ExpertNames, QkNorm, Scope};

pub(super) fn layer(scope: &mut Scope) -> Result<Layer> {
    let attention = scope.attention(QkNorm::AllHeads, RopePairs::Halves)?;
    let experts = ExpertNames::Separate("mlp.experts", ["gate_proj", "up_proj", "down_proj"]);
    let ffn = scope.ffn("mlp.gate", experts, scope.config().normalise_top_k.unwrap_or(false))?;
    scope.pre_norm_layer(attention, ffn)
}
