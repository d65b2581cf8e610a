//! IBM's Granite MoE. Its four multipliers are part of the configuration.

use super::Family;
use crate::Result;
use crate::model::blocks::{Attention, FFN_NORM, FusedNames, MIXER_NORM, Mixture};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family =
    Family { names: &["granitemoe"], gguf_names: &["granitemoe"], layer, ..Family::PLAIN };

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.attention(Attention { reordered_in_gguf: true, ..Attention::default() })?;
    scope.norm(FFN_NORM)?;
    let fused = FusedNames { gate_up: "block_sparse_moe.input_linear", down: "block_sparse_moe.output_linear" };
    scope.ffn(Mixture { router: "block_sparse_moe.router.layer", fused, ..Mixture::default() })
}
