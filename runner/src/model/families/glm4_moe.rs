//! GLM-4.5: routing by sigmoid, and a shared expert. The large model normalises queries and keys, and Air does not.

use super::{Family, HeadRecipe};
use crate::Result;
use crate::model::blocks::{Attention, MIXER_NORM, Mixture, POST_ATTENTION_NORM, QkNorm};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family = Family {
    names: &["glm4_moe"],
    gguf_names: &["glm4moe"],
    layer,
    prediction_head: Some(HeadRecipe::as_a_layer(layer)),
    ..Family::PLAIN
};

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    let qk_norm = if scope.has_qk_norm() { QkNorm::EachHead } else { QkNorm::None };
    scope.attention(Attention { qk_norm, ..Attention::default() })?;
    scope.norm(POST_ATTENTION_NORM)?;
    scope.ffn(Mixture { shared: "mlp.shared_experts", normalise: false, ..Mixture::default() })
}
