//! IBM's Granite MoE. Its four multipliers are part of the configuration.

use hotseat_backend_api::op::RopePairs;

use crate::Result;
use crate::model::Layer;
use crate::model::reader::{ExpertNames, QkNorm, Scope};

pub(super) fn layer(scope: &mut Scope) -> Result<Layer> {
    let attention = scope.attention(QkNorm::None, RopePairs::Adjacent)?;
    let experts = ExpertNames::Fused(["block_sparse_moe.input_linear", "block_sparse_moe.output_linear"]);
    let ffn = scope.ffn("block_sparse_moe.router.layer", experts, true)?;
    scope.pre_norm_layer(attention, ffn)
}
