//! Gemma 3 and Gemma 4: every block has a norm after it too. Gemma 4 may have experts beside its dense FFN.

use super::Family;
use crate::Result;
use crate::model::blocks::{Attention, FusedNames, MIXER_NORM, Mixture, QkNorm};
use crate::model::scope::{Names, Scope};

pub(super) const GEMMA_3: Family = Family {
    names: &["gemma3", "gemma3_text"],
    centred_norms: true,
    carries_streams: true,
    has_sliding_rope: true,
    layer: gemma_3_layer,
    ..Family::PLAIN
};

pub(super) const GEMMA_4: Family = Family {
    names: &["gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"],
    centred_norms: false,
    layer: gemma_4_layer,
    ..GEMMA_3
};

fn gemma_3_layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.attention(Attention { qk_norm: QkNorm::EachHead, ..Attention::default() })?;
    scope.add_attention_through_norm()?;
    scope.ffn_between_norms(1.0)
}

fn gemma_4_layer(scope: &mut Scope) -> Result<()> {
    const LAYER_SCALE: Names = ("layer_output_scale", "layer_scalar");
    scope.norm(MIXER_NORM)?;
    scope.attention(Attention {
        qk_norm: QkNorm::EachHeadAndValues,
        values_from_keys: true,
        ..Attention::default()
    })?;
    scope.add_attention_through_norm()?;

    let scale = if scope.has(LAYER_SCALE) { scope.values(LAYER_SCALE, &[1])?[0] } else { 1.0 };
    if scope.config().experts == 0 {
        return scope.ffn_between_norms(scale);
    }
    let fused = FusedNames { gate_up: "experts.gate_up_proj", down: "experts.down_proj" };
    let mixture =
        Mixture { router: "router.proj", fused, result_scales: Some("router.per_expert_scale"), ..Mixture::default() };
    scope.ffn_and_experts_between_norms(&mixture, scale)
}
