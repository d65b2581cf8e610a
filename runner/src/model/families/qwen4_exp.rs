//! Qwen3.8-Flash-Next: Qwen3.5's blocks between gated residual streams, with an indexer and n-gram embeddings.

use super::{Family, HeadRecipe};
use crate::Result;
use crate::model::blocks::{Attention, HeadNames, Mixture, QkNorm};
use crate::model::scope::Scope;

pub(super) const FAMILY: Family = Family {
    names: &["qwen4_exp", "qwen4_exp_text"],
    gguf_names: &["qwen4exp"],
    centred_norms: true,
    carries_streams: true,
    layer,
    output: |scope| scope.gate_streams_for_output(("output_hc", "hyper_connection_mixer")),
    prediction_head: Some(HeadRecipe {
        names: HeadNames::APART,
        carries_streams: true,
        block: layer,
        ending: |scope| scope.gate_streams_for_output(("nextn.hc_head", "hyper_connection_mixer")),
    }),
    ..Family::PLAIN
};

fn layer(scope: &mut Scope) -> Result<()> {
    scope.add_ngram_embeddings()?;

    let write_back = scope.gate_streams(("hc_attn", "attn_hyper_connection"))?;
    if scope.is_recurrent() {
        scope.delta_net()?;
    } else {
        scope.attention(Attention { qk_norm: QkNorm::EachHead, gated: true, indexed: true, ..Attention::default() })?;
    }
    scope.write_streams(write_back);

    let write_back = scope.gate_streams(("hc_ffn", "mlp_hyper_connection"))?;
    scope.ffn(Mixture::default())?;
    scope.write_streams_later(write_back);
    Ok(())
}
