//! Qwen3, and the text of Qwen3-VL: each head's queries and keys are normalised.

use super::Family;
use crate::Result;
use crate::model::blocks::{Attention, FFN_NORM, MIXER_NORM, Mixture, QkNorm};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family = Family {
    names: &["qwen3", "qwen3_moe", "qwen3_vl", "qwen3_vl_moe", "qwen3_vl_text", "qwen3_vl_moe_text"],
    gguf_names: &["qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe"],
    layer,
    ..Family::PLAIN
};

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.attention(Attention { qk_norm: QkNorm::EachHead, ..Attention::default() })?;
    scope.norm(FFN_NORM)?;
    // GGUF leaves the setting out, and every published model has it on.
    scope.ffn(Mixture { normalise: scope.is_gguf(), ..Mixture::default() })
}
