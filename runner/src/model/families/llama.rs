//! Llama, and Mixtral, which is Llama with experts.

use super::Family;
use crate::Result;
use crate::model::blocks::{Attention, FFN_NORM, MIXER_NORM, Mixture, SeparateNames};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family =
    Family { names: &["llama", "mixtral"], gguf_names: &["llama"], layer, ..Family::PLAIN };

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.attention(Attention { reordered_in_gguf: true, ..Attention::default() })?;
    scope.norm(FFN_NORM)?;
    let separate = SeparateNames { prefix: "block_sparse_moe.experts", gate: "w1", up: "w3", down: "w2" };
    scope.ffn(Mixture { router: "block_sparse_moe.gate", separate, ..Mixture::default() })
}
