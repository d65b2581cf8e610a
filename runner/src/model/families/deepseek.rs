//! DeepSeek-V3 and GLM-4.7-Flash: latent attention, routing by sigmoid, and a shared expert.

use super::Family;
use crate::Result;
use crate::model::blocks::{FFN_NORM, MIXER_NORM, Mixture};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family =
    Family { names: &["deepseek_v3", "glm4_moe_lite"], gguf_names: &["deepseek2"], centred_norms: false, layer };

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.latent_attention()?;
    scope.norm(FFN_NORM)?;
    scope.ffn(Mixture { shared: "mlp.shared_experts", normalise: false, ..Mixture::default() })
}
