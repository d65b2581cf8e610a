//! GLM-5.3-Flash: mixed residual streams, and delta nets with sparse latent attention in every few layers.

use super::{Family, HeadRecipe};
use crate::Result;
use crate::model::blocks::{FFN_NORM, MIXER_NORM, Mixture, OUTPUT_NORM};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family = Family {
    names: &["glm5_next", "glm5_next_text"],
    gguf_names: &["glm5-next", "glm5next"],
    carries_streams: true,
    layer,
    output: |scope| scope.average_streams(OUTPUT_NORM),
    prediction_head: Some(HeadRecipe::as_a_layer(prediction_block)),
    ..Family::PLAIN
};

fn layer(scope: &mut Scope) -> Result<()> {
    let write_back = scope.weigh_streams("hc_attn", MIXER_NORM)?;
    if scope.has_channel_decay() {
        scope.channel_delta_net()?;
    } else {
        scope.latent_attention(scope.config().norm_epsilon)?;
    }
    scope.write_streams(write_back);

    let write_back = scope.weigh_streams("hc_ffn", FFN_NORM)?;
    scope.ffn(mixture())?;
    scope.write_streams_later(write_back);
    Ok(())
}

/// The same blocks on one plain residual stream.
fn prediction_block(scope: &mut Scope) -> Result<()> {
    scope.norm(MIXER_NORM)?;
    scope.latent_attention(scope.config().norm_epsilon)?;
    scope.norm(FFN_NORM)?;
    scope.ffn(mixture())
}

fn mixture() -> Mixture {
    Mixture { shared: "mlp.shared_experts", normalise: false, ..Mixture::default() }
}
