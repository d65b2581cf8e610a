//! The kernels, and how each is assembled from its shader files.

macro_rules! shaders {
    ($($name:literal),+) => { concat!($(include_str!(concat!("../shaders/", $name, ".wgsl"))),+) };
}

mod attention;
mod indexer;
mod light;
mod matrices;
mod product;
#[cfg(test)]
mod tests;

use hotseat_backend_api::DType;
use hotseat_backend_api::op::DeltaHeads;

pub(crate) use self::attention::{AttentionKernel, Heads, MERGED_DIMS};
pub(crate) use self::indexer::{IndexerKernel, SCORED_POOLS, scored_tokens};
pub(crate) use self::light::{LightKernel, LightOp, STRETCH};
use crate::features::Features;

/// The shape of a product's workgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Product {
    /// One weight tile for one token.
    Vector,
    /// 64 rows for 32 tokens.
    Tiled,
}

/// What in a delta net's memory has a pace of its own to fade at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fading {
    ByHead,
    ByChannel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Add,
    Gather,
    ScatterAdd,
    Hadamard,
    Light(LightKernel),
    Route {
        experts: usize,
    },
    RouteBySigmoid {
        experts: usize,
        groups: usize,
        top_k: usize,
    },
    Convolve {
        taps: usize,
    },
    DeltaRule(DeltaHeads, Fading),
    Dense(Product, DType),
    Routed(Product, DType),
    Listed(Product, DType),
    GroupByExpert,
    Combine,
    CombineListed,
    Attention(AttentionKernel),
    Indexer(IndexerKernel),
    #[cfg(test)]
    SubgroupProbe,
}

/// The routine that unpacks a weight type, if there is one.
pub(crate) fn unpacker(dtype: DType) -> Option<&'static str> {
    Some(match dtype {
        DType::F32 => shaders!("weights/f32"),
        DType::F16 => shaders!("weights/f16"),
        DType::BF16 => shaders!("weights/bf16"),
        DType::Q8_0 => shaders!("weights/q8_0"),
        DType::Q4_0 => shaders!("weights/q4_0"),
        DType::Q4_1 => shaders!("weights/q4_1"),
        DType::Q5_0 => shaders!("weights/q5_0"),
        DType::Q5_1 => shaders!("weights/q5_1"),
        DType::Q2_K => shaders!("weights/q2_k"),
        DType::Q3_K => shaders!("weights/q3_k"),
        DType::Q4_K => shaders!("weights/packed_scales", "weights/q4_k"),
        DType::Q5_K => shaders!("weights/packed_scales", "weights/q5_k"),
        DType::Q6_K => shaders!("weights/q6_k"),
        DType::IQ4_NL => shaders!("weights/levels", "weights/iq4_nl"),
        DType::IQ4_XS => shaders!("weights/levels", "weights/iq4_xs"),
        DType::MXFP4 => shaders!("weights/levels", "weights/mxfp4"),
        DType::NVFP4 => shaders!("weights/levels", "weights/nvfp4"),
        DType::Q2_0 => shaders!("weights/q2_0"),
        DType::IQ3_S => shaders!("weights/coded", "weights/iq3_s"),
        DType::IQ3_XXS => shaders!("weights/coded", "weights/iq3_xxs"),
        DType::IQ2_S => shaders!("weights/coded", "weights/iq2_s"),
        DType::IQ2_XS => shaders!("weights/coded", "weights/iq2_xs"),
        DType::IQ2_XXS => shaders!("weights/coded", "weights/iq2_xxs"),
        DType::IQ1_M => shaders!("weights/coded", "weights/iq1_m"),
        DType::IQ1_S => shaders!("weights/coded", "weights/iq1_s"),
        _ => return None,
    })
}

/// Declares `Narrow`, the type in which a shader reads and shares what may be stored as halves.
fn narrow_alias(is_half: bool) -> &'static str {
    if is_half { "enable f16;\nalias Narrow = f16;\n" } else { "alias Narrow = f32;\n" }
}

/// The entry point of a kernel that sums across its workgroup. The kernel declares `THREADS`.
fn sums(features: Features) -> &'static str {
    if features.subgroups { shaders!("sums", "main_subgroups") } else { shaders!("sums", "main_plain") }
}

impl Kernel {
    pub(crate) fn source(self, features: Features) -> String {
        match self {
            Self::Add => shaders!("rows", "add").into(),
            Self::Hadamard => shaders!("rows", "hadamard").into(),
            Self::Gather => concat!("const SCATTERS = false;\n", shaders!("rows", "pick")).into(),
            Self::ScatterAdd => concat!("const SCATTERS = true;\n", shaders!("rows", "pick")).into(),
            Self::Light(kernel) => kernel.source(features),
            Self::Route { experts } => format!("const EXPERTS = {experts}u;\n{}", shaders!("rows", "ranking", "route")),
            Self::RouteBySigmoid { experts, groups, top_k } => {
                let sizes = format!("const EXPERTS = {experts}u; const GROUPS = {groups}u; const TOP_K = {top_k}u;");
                format!("{sizes}\n{}", shaders!("rows", "sigmoid", "ranking", "route_by_sigmoid"))
            }
            Self::Convolve { taps } => format!("const TAPS = {taps}u;\n{}", shaders!("rows", "sigmoid", "convolve")),
            Self::DeltaRule(DeltaHeads { key_heads, value_heads, key_dim, value_dim, in_turns, .. }, fading) => {
                let heads = format!("const KEY_HEADS = {key_heads}u; const VALUE_HEADS = {value_heads}u;");
                let dims = format!("const KEY_DIM = {key_dim}u; const VALUE_DIM = {value_dim}u;");
                let body = shaders!("rows", "sigmoid", "delta_rule", "lanes");
                let fade = match fading {
                    Fading::ByHead => shaders!("fade_by_head"),
                    Fading::ByChannel => shaders!("fade_by_channel"),
                };
                let main = if features.subgroups { shaders!("lanes_subgroups") } else { shaders!("lanes_plain") };
                format!("{heads} {dims} const IN_TURNS = {in_turns};\n{body}{fade}{main}")
            }
            Self::Dense(shape, dtype) => product::source(shape, dtype, shaders!("jobs_dense"), features),
            Self::Routed(shape, dtype) => {
                product::source(shape, dtype, shaders!("slots", "routing", "jobs_routed"), features)
            }
            Self::Listed(shape, dtype) => product::source(shape, dtype, shaders!("slots", "jobs_listed"), features),
            Self::GroupByExpert => shaders!("routing", "group_by_expert").into(),
            Self::Combine => shaders!("rows", "routing", "combine").into(),
            Self::CombineListed => shaders!("rows", "combine_listed").into(),
            Self::Attention(kernel) => kernel.source(features),
            Self::Indexer(kernel) => kernel.source(features),
            #[cfg(test)]
            Self::SubgroupProbe => shaders!("rows", "subgroup_probe", "sums", "main_subgroups").into(),
        }
    }
}
