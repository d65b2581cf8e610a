//! Qwen3.5 and Qwen3-Next: gated delta nets, with gated attention in every few layers.

use super::{Family, HeadRecipe};
use crate::Result;
use crate::model::blocks::{Attention, HeadNames, MIXER_NORM, Mixture, POST_ATTENTION_NORM, QkNorm};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family = Family {
    names: &["qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"],
    gguf_names: &["qwen35", "qwen35moe", "qwen3next"],
    centred_norms: true,
    layer,
    prediction_head: Some(HeadRecipe {
        names: HeadNames::APART,
        carries_streams: false,
        block: layer,
        ending: |scope| scope.prediction_norm("norm"),
    }),
    ..Family::PLAIN
};

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    if scope.is_recurrent() {
        scope.delta_net()?;
    } else {
        scope.attention(Attention { qk_norm: QkNorm::EachHead, gated: true, ..Attention::default() })?;
    }
    scope.norm(POST_ATTENTION_NORM)?;
    scope.ffn(Mixture::default())
}
