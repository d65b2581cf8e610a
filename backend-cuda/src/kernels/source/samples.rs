//! The kernels that are compiled to check them without a GPU.

use hotseat_backend_api::DType::{self, F16, F32, Q4_0, Q4_K, Q6_K, Q8_0};
use hotseat_backend_api::op::{DeltaHeads, KvCache, MOST_STREAMS};

use super::Kernel;
use crate::kernels::indexer::Scoring;
use crate::kernels::{Blocking, Cores};

/// The weight types of the most common files. They also take both ways through the product on the tensor cores: a group
/// has one scale in the first, and two in the second.
const COMMON_TYPES: [DType; 2] = [Q4_K, Q6_K];

impl Kernel {
    /// Every kernel, and those that depend on a shape at the largest and the most awkward that models have.
    pub(crate) fn samples() -> Vec<Self> {
        use Kernel::*;
        let mut all = vec![Store, Gate, RmsNorm, AddNorm, GatedNorm, Gather, ScatterAdd, Route, RouteBySigmoid];
        all.extend([Quantise, FloatMatvec, SortUses, Combine, CombineListed, Convolve]);
        for &dtype in DType::ALL {
            all.extend([Matvec(dtype), Matmul { dtype, cores: Cores::Plain }]);
            if !dtype.is_float() {
                all.push(Matmul { dtype, cores: Cores::Tensor });
            }
        }
        for shape in caches() {
            let plain = [1, 512].map(|tokens| Blocking::plain(&shape, tokens));
            let blockings = plain.into_iter().chain(Blocking::on_tensor_cores(&shape));
            all.extend(blockings.map(|blocking| Attend { shape, blocking }));
            all.extend([StoreKv(shape), MergeSplits(shape)]);
        }
        for shape in sparse_caches() {
            let blockings = Blocking::on_tensor_cores_and_sparse(&shape).into_iter();
            all.extend(
                blockings.chain([Blocking::plain_and_sparse(&shape)]).map(|blocking| Attend { shape, blocking }),
            );
        }
        all.extend([24, 128, 256].map(|dim| DeltaRule { heads: DeltaHeads::new(16, 32, dim, dim), by_channel: false }));
        all.push(DeltaRule { heads: DeltaHeads::new(64, 64, 128, 128), by_channel: true });
        all.extend([SoftCap, Hadamard, NormAdd, GateByMatch, PoolKeys, SelectPools]);
        for streams in [4, MOST_STREAMS] {
            all.extend([GateStreams(streams), WeighStreams(streams), WriteStreams(streams)]);
        }
        for heads in [4, 32] {
            all.extend([1, 512].map(|tokens| ScorePools(Scoring::new(heads, 128, tokens))));
        }
        // One token may take the same blocking as many.
        all.dedup();
        all
    }

    /// The [`samples`](Self::samples) for one of several architectures, since compiling all for each takes minutes.
    /// Each gets every kind of kernel. They take turns at the rarer weight types, at the most streams, and at the shapes
    /// of attention without tensor cores.
    pub(crate) fn samples_in_turns(turn: usize, turns: usize) -> Vec<Self> {
        let mut own = Vec::new();
        let mut dealt = 0;
        for kernel in Self::samples() {
            let is_dealt = match kernel {
                Self::Matvec(dtype) | Self::Matmul { dtype, .. } => !COMMON_TYPES.contains(&dtype),
                Self::Attend { blocking, .. } => blocking.cores == Cores::Plain,
                Self::WeighStreams(streams) | Self::WriteStreams(streams) => streams == MOST_STREAMS,
                _ => false,
            };
            if !is_dealt || dealt % turns == turn {
                own.push(kernel);
            }
            dealt += usize::from(is_dealt);
        }
        own
    }
}

#[cfg(feature = "cuda")]
impl crate::CudaPlugin {
    /// A description and the source of each kernel that the `turn`th of `turns` architectures is checked with. With
    /// one turn, that is every kernel.
    #[doc(hidden)]
    pub fn kernel_sources(turn: usize, turns: usize) -> Vec<(String, String)> {
        let kernels = Kernel::samples_in_turns(turn, turns);
        kernels.into_iter().map(|kernel| (format!("{kernel:?}"), kernel.source())).collect()
    }
}

fn caches() -> [KvCache; 12] {
    [
        cache(F16, [64, 8, 64], None),
        cache(F16, [32, 4, 128], None),
        cache(F16, [16, 2, 256], None),
        cache(Q8_0, [24, 4, 256], None),
        cache(F16, [128, 1, 576], Some(512)),
        cache(Q8_0, [20, 1, 576], Some(512)),
        cache(F32, [3, 3, 40], None),
        cache(F16, [16, 2, 512], None),
        cache(Q4_0, [16, 8, 256], None),
        stored_once(F16, [128, 1, 576]),
        stored_once(F16, [64, 1, 512]),
        stored_once(Q4_0, [20, 1, 576]),
    ]
}

fn sparse_caches() -> [KvCache; 4] {
    [
        cache(F16, [24, 2, 256], None),
        cache(Q4_0, [24, 2, 256], None),
        stored_once(F16, [64, 1, 512]),
        stored_once(Q8_0, [64, 1, 512]),
    ]
}

fn stored_once(dtype: DType, sizes: [usize; 3]) -> KvCache {
    let mut shape = cache(dtype, sizes, Some(512));
    shape.values_in_keys = true;
    shape
}

fn cache(dtype: DType, [heads, kv_heads, head_dim]: [usize; 3], latent: Option<usize>) -> KvCache {
    let mut shape = KvCache::new(heads, kv_heads, head_dim, 0);
    shape.key_type = dtype;
    shape.value_type = dtype;
    shape.latent = latent;
    shape
}

#[test]
fn architectures_that_take_turns_miss_no_sample_and_each_meet_every_kind_of_kernel() {
    let shares = [0, 1, 2, 3].map(|turn| Kernel::samples_in_turns(turn, 4));
    for kernel in Kernel::samples() {
        assert!(shares.iter().any(|share| share.contains(&kernel)), "{kernel:?}");
        let kind = match kernel {
            Kernel::Matvec(_) => Kernel::Matvec(Q4_K),
            Kernel::Matmul { cores, .. } => Kernel::Matmul { dtype: Q4_K, cores },
            other => other,
        };
        assert!(shares.iter().all(|share| share.iter().any(|own| own.name() == kind.name())), "{kind:?}");
    }
}
