//! gpt-oss: attention has sinks, and everything has biases. Its windows and activation are part of the configuration.

use super::Family;
use crate::Result;
use crate::model::blocks::{Attention, MIXER_NORM, Mixture, POST_ATTENTION_NORM};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family = Family { names: &["gpt_oss"], gguf_names: &["gpt-oss"], layer, ..Family::PLAIN };

fn layer(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.attention(Attention { sinks: true, ..Attention::default() })?;
    scope.norm(POST_ATTENTION_NORM)?;
    scope.ffn(Mixture { router: "mlp.router", interleaved: true, ..Mixture::default() })
}
