//! Attention's kernels, and how each is assembled from its shader files.

#[cfg(test)]
pub(super) mod lane_stores;

use hotseat_backend_api::DType;
use hotseat_backend_api::op::KvCache;

use super::matrices::prelude;
use super::narrow_alias;
use crate::features::{Features, Matrices};
use crate::kv_memory::has_whole_keys;

/// The dimensions of a value for which one workgroup merges the splits.
pub(crate) const MERGED_DIMS: usize = 16;

/// What is compiled into the attention kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Heads {
    dim: usize,
    /// The length of a latent value, or 0.
    latent: usize,
    kv_heads: usize,
    group: usize,
    key_type: DType,
    value_type: DType,
    has_whole_keys: bool,
    values_in_keys: bool,
}

impl From<&KvCache> for Heads {
    fn from(shape: &KvCache) -> Self {
        Self {
            dim: shape.head_dim,
            latent: shape.latent.unwrap_or(0),
            kv_heads: shape.kv_heads,
            group: shape.heads / shape.kv_heads,
            key_type: shape.key_type,
            value_type: shape.value_type,
            has_whole_keys: has_whole_keys(shape),
            values_in_keys: shape.values_in_keys,
        }
    }
}

impl Heads {
    /// heads.wgsl, and the constants that it needs.
    fn source(self) -> String {
        let Self { dim, latent, kv_heads, group, key_type, value_type, has_whole_keys, values_in_keys } = self;
        let sizes = format!("const DIM = {dim}u; const KV_HEADS = {kv_heads}u; const GROUP = {group}u;");
        let types = format!("const KEY_TYPE = {key_type}; const VALUE_TYPE = {value_type};");
        let layout = format!("const WHOLE_KEYS = {has_whole_keys}; const VALUES_IN_KEYS = {values_in_keys};");
        format!("{sizes} const LATENT = {latent}u; {types} {layout}\n{}", shaders!("heads"))
    }

    /// What both kernels that attend start with.
    fn attending(self, is_sparse: bool) -> String {
        format!("const IS_SPARSE = {is_sparse};\n{}{}", self.source(), shaders!("rope", "attending"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum AttentionKernel {
    StoreKv(Heads),
    Attend { heads: Heads, quads: usize, is_sparse: bool },
    AttendOnMatrices { heads: Heads, matrices: Matrices, is_sparse: bool },
    MergeSplits(Heads),
}

impl AttentionKernel {
    /// Kernels that between them take every path through attention's shaders, except the one on cooperative matrices.
    /// That cannot be written for Direct3D 12, and has a test of its own.
    #[cfg(test)]
    pub(crate) fn samples() -> Vec<Self> {
        let typed = |dtype, mut shape: KvCache| {
            shape.key_type = dtype;
            shape.value_type = dtype;
            shape
        };
        let mut latent = KvCache::new(16, 1, 576, 1);
        latent.latent = Some(512);
        let mut compact = latent;
        compact.values_in_keys = true;
        let mut sparse = KvCache::new(24, 2, 256, 1);
        sparse.sparse = true;
        let shapes = [
            typed(DType::F16, KvCache::new(16, 2, 256, 1)),
            typed(DType::Q8_0, KvCache::new(4, 2, 96, 1)),
            typed(DType::Q4_0, KvCache::new(16, 2, 512, 1)),
            typed(DType::F32, KvCache::new(3, 3, 40, 1)),
            typed(DType::F16, latent),
            typed(DType::Q4_0, compact),
            typed(DType::F16, sparse),
        ];
        let mut samples = Vec::new();
        for shape in &shapes {
            let heads = Heads::from(shape);
            let quads = if shape.head_dim > 256 { 1 } else { 3 };
            let attend = Self::Attend { heads, quads, is_sparse: shape.sparse };
            samples.extend([Self::StoreKv(heads), attend, Self::MergeSplits(heads)]);
        }
        samples
    }

    pub(super) fn source(self, features: Features) -> String {
        match self {
            Self::StoreKv(heads) => heads.source() + shaders!("rope", "store_kv"),
            Self::Attend { heads, quads, is_sparse } => {
                let reads_halves = heads.value_type == DType::F16 && features.f16;
                let narrow = narrow_alias(reads_halves);
                let values = if reads_halves { shaders!("values_as_halves") } else { shaders!("values_as_words") };
                let scores = if heads.has_whole_keys {
                    shaders!("score_whole_keys")
                } else {
                    shaders!("score_interleaved_keys")
                };
                let body = heads.attending(is_sparse) + shaders!("attend");
                format!("{narrow}const QUADS = {quads}u;\n{body}{scores}{values}")
            }
            Self::AttendOnMatrices { heads, matrices, is_sparse } => {
                prelude(matrices, Matrices::ATTENTION_WORKERS)
                    + &heads.attending(is_sparse)
                    + shaders!("attend_matrices")
            }
            Self::MergeSplits(heads) => {
                format!("const DIMS = {MERGED_DIMS}u;\n{}{}", heads.source(), shaders!("merge_splits"))
            }
        }
    }
}
