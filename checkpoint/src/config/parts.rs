//! The settings of blocks that only some families have.

use hotseat_backend_api::op::DeltaHeads;

use super::families::Family;
use super::settings::{Names, Settings};
use super::{Parsed, limits};

/// The sizes of latent attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Latent {
    /// The length of the vector that stands for all of a token's keys and values.
    pub rank: usize,
    /// The dimensions of a query that are rotated.
    pub rotated_dims: usize,
    /// The length of a head's result.
    pub value_dim: usize,
    /// Whether neighbours are rotated together, and not halves.
    pub interleaved: bool,
}

impl Latent {
    /// Also returns the length of a query.
    pub(super) fn read(settings: &Settings, family: &Family) -> Parsed<Option<(Self, usize)>> {
        let rank = settings.count(("attention.kv_lora_rank", &["kv_lora_rank"]))?;
        if rank == 0 {
            return Ok(None);
        }
        // Older GGUF files, and ik_llama.cpp's, have these sizes where newer ones have those of the cache.
        let either = |newer, older| match settings.count(newer)? {
            0 => settings.size(older, None),
            size => Ok(size),
        };
        const ROTATED: Names = ("rope.dimension_count", &["qk_rope_head_dim"]);
        let rotated_dims = if family.has_rope {
            settings.size(ROTATED, None)?
        } else {
            settings.choice(ROTATED, &["0"])?;
            0
        };
        let head_dim = either(("attention.key_length_mla", &[]), ("attention.key_length", &["qk_nope_head_dim"]))?;
        let value_dim = either(("attention.value_length_mla", &[]), ("attention.value_length", &["v_head_dim"]))?;
        limits::HEAD.check(value_dim)?;
        let interleaved = settings.flag(("", &["rope_interleave"]))?.unwrap_or(true);
        let head_dim = head_dim + if settings.is_gguf() { 0 } else { rotated_dims };
        Ok(Some((Self { rank, rotated_dims, value_dim, interleaved }, head_dim)))
    }
}

/// The sizes of a gated delta net.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeltaNet {
    /// Its heads.
    pub heads: DeltaHeads,
    /// The tokens that its convolution spans.
    pub taps: usize,
    /// Whether its result is gated by a sigmoid, and not by SiLU.
    pub sigmoid_gate: bool,
}

impl DeltaNet {
    pub(super) fn read(settings: &Settings, family: &Family) -> Parsed<Option<Self>> {
        let taps = settings.count(("ssm.conv_kernel", &["linear_conv_kernel_dim"]))?;
        if taps == 0 {
            return Ok(None);
        }
        let value_heads = settings.size(("ssm.time_step_rank", &["linear_num_value_heads"]), None)?;
        let values = settings.size(("ssm.inner_size", &["linear_value_head_dim"]), None)?;
        let mut heads = DeltaHeads::new(
            settings.size(("ssm.group_count", &["linear_num_key_heads"]), None)?,
            value_heads,
            settings.size(("ssm.state_size", &["linear_key_head_dim"]), None)?,
            if settings.is_gguf() { values / value_heads } else { values },
        );
        if settings.is_gguf() && !values.is_multiple_of(value_heads) {
            return Err(format!(
                "its linear attention has {values} values in {value_heads} heads, which do not divide"
            ));
        }
        // Ollama's converter may say whether it has reordered the value heads. llama.cpp's goes by the family.
        let is_usually_reordered = settings.is_gguf() && family.reorders_value_heads;
        heads.in_turns = settings.flag(("ssm.v_head_reordered", &[]))?.unwrap_or(is_usually_reordered);
        Self { heads, taps, sigmoid_gate: false }.checked().map(Some)
    }

    pub(super) fn checked(self) -> Parsed<Self> {
        let Self { heads, taps, .. } = self;
        limits::HEAD.check(heads.key_dim.max(heads.value_dim))?;
        if !heads.divide() || taps < 2 {
            return Err(format!("its linear attention has {taps} taps and {heads:?}, which is not supported"));
        }
        Ok(self)
    }
}

/// How a router weighs and chooses experts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Router {
    /// Whether weights are sigmoids, and not a softmax, where the file says.
    pub sigmoid: Option<bool>,
    /// Whether the chosen weights are scaled to sum to 1, where the file says.
    pub normalise: Option<bool>,
    /// A factor on them.
    pub scale: f32,
    /// Equal groups of consecutive experts.
    pub groups: usize,
    /// How many of them a token may use.
    pub kept_groups: usize,
}

impl Router {
    pub(super) fn read(settings: &Settings) -> Parsed<Self> {
        let functions = if settings.is_gguf() { ["1", "2"] } else { ["softmax", "sigmoid"] };
        settings.choice(("", &["topk_method"]), &["noaux_tc"])?;
        let groups = settings.count(("expert_group_count", &["n_group"]))?.max(1);
        let normalise = settings.flag(("expert_weights_norm", &["norm_topk_prob"]))?;
        let normalise_in_ollama = settings.flag(("norm_top_k_prob", &[]))?;
        Ok(Self {
            sigmoid: settings
                .choice(("expert_gating_func", &["scoring_func"]), &functions)?
                .map(|function| function == functions[1]),
            normalise: normalise.or(normalise_in_ollama),
            scale: settings.optional_factor(("expert_weights_scale", &["routed_scaling_factor"]))?.unwrap_or(1.0)
                as f32,
            groups,
            kept_groups: if groups > 1 {
                settings.size(("expert_group_used_count", &["topk_group"]), None)?
            } else {
                1
            },
        })
    }
}
