//! The blocks that families share. Each reads the normalised residual stream, and adds to
//! [`Activations::Residual`](super::Activations::Residual).

mod attend;
mod attention;
mod channel_delta_net;
mod convolution;
mod delta_net;
mod experts;
mod ffn;
mod hyper_connections;
mod indexer;
mod latent;
mod ngram_embedding;
mod prediction;
mod sandwich;

pub(super) use attention::{Attention, QkNorm};
pub(super) use experts::{FusedNames, Mixture, SeparateNames};
pub(super) use prediction::HeadNames;

use super::scope::Names;

pub(super) const MIXER_NORM: Names = ("attn_norm", "input_layernorm");
pub(super) const FFN_NORM: Names = ("ffn_norm", "post_attention_layernorm");
/// What GGUF calls that same norm in newer families.
pub(super) const POST_ATTENTION_NORM: Names = ("post_attention_norm", FFN_NORM.1);
pub(super) const OUTPUT_NORM: Names = ("output_norm", "norm");
const ATTENTION_OUTPUT: Names = ("attn_output", "self_attn.o_proj");
