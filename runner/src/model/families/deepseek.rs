//! DeepSeek-V3 and GLM-4.7-Flash: latent attention, routing by sigmoid, and a shared expert.

use super::{Family, HeadRecipe};
use crate::Result;
use crate::model::blocks::{FFN_NORM, MIXER_NORM, Mixture};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family = Family {
    names: &["deepseek_v3", "glm4_moe_lite"],
    gguf_names: &["deepseek2"],
    layer,
    prediction_head: Some(HeadRecipe::as_a_layer(layer)),
    ..Family::PLAIN
};

/// For the two norms on compressed vectors. transformers does not give them the model's own.
const LATENT_EPSILON: f32 = 1e-6;

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.latent_attention(LATENT_EPSILON)?;
    scope.norm(FFN_NORM)?;
    scope.ffn(Mixture { shared: "mlp.shared_experts", normalise: false, ..Mixture::default() })
}
