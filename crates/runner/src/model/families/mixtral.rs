//! Mixtral, which GGUF files as `llama` with experts.

use hotseat_backend_api::op::RopePairs;

use crate::Result;
use crate::model::Layer;
use crate::model::reader::{ExpertNames, QkNorm, Scope};

pub(super) fn layer(scope: &mut Scope) -> Result<Layer> {
    let attention = scope.attention(QkNorm::None, RopePairs::Adjacent)?;
    let experts = ExpertNames::Separate("block_sparse_moe.experts", ["w1", "w3", "w2"]);
    let ffn = scope.ffn("block_sparse_moe.gate", experts, true)?;
    scope.pre_norm_layer(attention, ffn)
}
