//! OLMoE: queries and keys are normalised across all heads.

use super::Family;
use crate::Result;
use crate::model::blocks::{Attention, FFN_NORM, MIXER_NORM, Mixture, QkNorm};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family = Family { names: &["olmoe"], gguf_names: &["olmoe"], layer, ..Family::PLAIN };

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.attention(Attention { qk_norm: QkNorm::AllHeads, ..Attention::default() })?;
    scope.norm(FFN_NORM)?;
    scope.ffn(Mixture { normalise: false, ..Mixture::default() })
}
