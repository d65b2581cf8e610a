//! Which kernels there are, and how each is assembled from its files.

#[cfg(any(test, feature = "cuda"))]
mod samples;

use hotseat_backend_api::DType;
use hotseat_backend_api::codebook::{Codebook, IQ4_LEVELS, MXFP4_LEVELS};
use hotseat_backend_api::op::{DeltaHeads, KvCache, LONGEST_INDEX_KEY};

use super::experts::{COMBINED_COLUMNS, PASS_USES, VISIT_BITS};
use super::indexer::{OWN_POOLS, SELECT_RUN, SELECT_THREADS, Scoring};
use super::product::{BlockShape, MATVEC_THREADS};
use super::recurrent::DELTA_COLUMNS;
use super::rowwise::NORM_THREADS;
use super::{Blocking, Cores, MOST_EXPERTS, THREADS};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Store,
    Gate,
    RmsNorm,
    AddNorm,
    GatedNorm,
    Gather,
    ScatterAdd,
    Route,
    RouteBySigmoid,
    Quantise,
    FloatMatvec,
    Matvec(DType),
    Matmul {
        dtype: DType,
        cores: Cores,
    },
    SortUses,
    Combine,
    CombineListed,
    /// Each for a shape that [`heads_only`](super::heads_only) has left.
    StoreKv(KvCache),
    Attend {
        shape: KvCache,
        blocking: Blocking,
    },
    MergeSplits(KvCache),
    Convolve,
    DeltaRule {
        heads: DeltaHeads,
        by_channel: bool,
    },
    SoftCap,
    Hadamard,
    NormAdd,
    /// Each for a number of streams.
    GateStreams(usize),
    WeighStreams(usize),
    WriteStreams(usize),
    GateByMatch,
    PoolKeys,
    ScorePools(Scoring),
    SelectPools,
}

macro_rules! files {
    ($($name:literal),+) => { concat!($(include_str!(concat!("cuda/", $name))),+) };
}

#[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code))]
impl Kernel {
    pub(crate) fn threads(self) -> u32 {
        let threads = match self {
            Self::RmsNorm | Self::AddNorm | Self::GatedNorm => NORM_THREADS,
            Self::NormAdd | Self::WeighStreams(_) | Self::WriteStreams(_) | Self::GateByMatch => NORM_THREADS,
            Self::PoolKeys => LONGEST_INDEX_KEY,
            Self::SelectPools => SELECT_THREADS,
            Self::Matvec(_) => MATVEC_THREADS,
            Self::Attend { blocking: Blocking { cores: Cores::Plain, tile, .. }, .. } => tile,
            _ => THREADS,
        };
        threads as u32
    }

    /// Its entry point, which is also what a profiler calls it.
    pub(crate) fn name(self) -> String {
        match self {
            Self::Store => "store".into(),
            Self::Gate => "gate".into(),
            Self::RmsNorm => "rms_norm".into(),
            Self::AddNorm => "add_norm".into(),
            Self::GatedNorm => "gated_norm".into(),
            Self::Gather => "gather".into(),
            Self::ScatterAdd => "scatter_add".into(),
            Self::Route => "route".into(),
            Self::RouteBySigmoid => "route_by_sigmoid".into(),
            Self::Quantise => "quantise".into(),
            Self::FloatMatvec => "float_matvec".into(),
            Self::Matvec(dtype) => format!("matvec_{dtype}"),
            Self::Matmul { dtype, cores: Cores::Plain } => format!("matmul_{dtype}"),
            Self::Matmul { dtype, cores: Cores::Tensor } => format!("matmul_tensor_cores_{dtype}"),
            Self::SortUses => "sort_uses".into(),
            Self::Combine => "combine".into(),
            Self::CombineListed => "combine_listed".into(),
            Self::StoreKv(_) => "store_kv".into(),
            Self::Attend { blocking, .. } => {
                let cores = if blocking.cores == Cores::Tensor { "_tensor_cores" } else { "" };
                format!("attend{cores}{}", if blocking.is_sparse { "_sparse" } else { "" })
            }
            Self::MergeSplits(_) => "merge_splits".into(),
            Self::Convolve => "convolve".into(),
            Self::DeltaRule { by_channel: false, .. } => "delta_rule".into(),
            Self::DeltaRule { by_channel: true, .. } => "channel_delta_rule".into(),
            Self::Hadamard => "hadamard".into(),
            Self::SoftCap => "soft_cap".into(),
            Self::NormAdd => "norm_add".into(),
            Self::GateStreams(_) => "gate_streams".into(),
            Self::WeighStreams(_) => "weigh_streams".into(),
            Self::WriteStreams(_) => "write_streams".into(),
            Self::GateByMatch => "gate_by_match".into(),
            Self::PoolKeys => "pool_keys".into(),
            Self::ScorePools(_) => "score_pools".into(),
            Self::SelectPools => "select_pools".into(),
        }
    }

    /// One translation unit.
    pub(crate) fn source(self) -> String {
        let ranking = || constants([("MOST_EXPERTS", MOST_EXPERTS)]) + files!("ranking.cuh");
        let body = match self {
            Self::Store => files!("store.cu").into(),
            Self::Gate => files!("gating.cuh", "gate.cu").into(),
            Self::RmsNorm => files!("norm.cuh", "rms_norm.cu").into(),
            Self::AddNorm => files!("norm.cuh", "add_norm.cu").into(),
            Self::GatedNorm => files!("norm.cuh", "gating.cuh", "gated_norm.cu").into(),
            Self::Gather => files!("picking.cuh", "gather.cu").into(),
            Self::ScatterAdd => files!("picking.cuh", "scatter_add.cu").into(),
            Self::Route => ranking() + files!("route.cu"),
            Self::RouteBySigmoid => ranking() + files!("route_by_sigmoid.cu"),
            Self::Quantise => routing() + files!("weights.cuh", "gating.cuh", "activations.cuh", "quantise.cu"),
            Self::FloatMatvec => files!("float_matvec.cu").into(),
            Self::Matvec(dtype) => product(dtype) + &hits() + files!("gating.cuh", "activations.cuh", "matvec.cu"),
            Self::Matmul { dtype, cores } => {
                let BlockShape { rows, batch } = BlockShape::on(cores);
                let own = match cores {
                    Cores::Plain => files!("batches.cuh", "matmul.cu"),
                    Cores::Tensor => files!("batches.cuh", "tensor_cores.cuh", "matmul_tensor_cores.cu"),
                };
                product(dtype) + &constants([("ROWS", rows), ("BATCH", batch)]) + own
            }
            Self::SortUses => routing() + files!("sort_uses.cu"),
            Self::Combine => routing() + &hits() + files!("combine.cu"),
            Self::CombineListed => {
                routing() + &constants([("BLOCK_COLUMNS", COMBINED_COLUMNS)]) + files!("combine_listed.cu")
            }
            Self::StoreKv(shape) => heads(shape) + files!("store_kv.cu"),
            Self::Attend { shape, blocking: Blocking { cores, rows, tile, is_sparse } } => {
                let own = match cores {
                    Cores::Plain => files!("attend.cu"),
                    Cores::Tensor => files!("tensor_cores.cuh", "attend_tensor_cores.cu"),
                };
                let blocking = constants([("ROWS", rows), ("TILE", tile), ("SPARSE", is_sparse.into())]);
                heads(shape) + &blocking + files!("sight.cuh") + own
            }
            Self::MergeSplits(shape) => heads(shape) + files!("merge_splits.cu"),
            Self::Convolve => files!("convolve.cu").into(),
            Self::DeltaRule { heads, by_channel } => {
                constants([
                    ("KEY_HEADS", heads.key_heads),
                    ("VALUE_HEADS", heads.value_heads),
                    ("KEY_DIM", heads.key_dim),
                    ("VALUE_DIM", heads.value_dim),
                    ("IN_TURNS", heads.in_turns.into()),
                    ("BY_CHANNEL", by_channel.into()),
                    ("COLUMNS", DELTA_COLUMNS),
                ]) + files!("delta_rule.cu")
            }
            Self::Hadamard => files!("hadamard.cu").into(),
            Self::SoftCap => files!("soft_cap.cu").into(),
            Self::NormAdd => files!("norm.cuh", "handover.cuh", "norm_add.cu").into(),
            Self::GateStreams(count) => streams(count) + files!("gate_streams.cu"),
            Self::WeighStreams(count) => streams(count) + files!("norm.cuh", "weigh_streams.cu"),
            Self::WriteStreams(count) => streams(count) + files!("norm.cuh", "handover.cuh", "write_streams.cu"),
            Self::GateByMatch => files!("norm.cuh", "gate_by_match.cu").into(),
            Self::PoolKeys => files!("norm.cuh", "rope.cuh", "pool_keys.cu").into(),
            Self::ScorePools(scoring) => {
                constants([
                    ("HEADS", scoring.heads),
                    ("DIM", scoring.dim),
                    ("HEADS_AT_ONCE", scoring.heads_at_once),
                    ("TOKENS", scoring.tokens_at_once),
                    ("OWN_POOLS", OWN_POOLS),
                ]) + files!("rope.cuh", "score_pools.cu")
            }
            Self::SelectPools => constants([("RUN", SELECT_RUN)]) + files!("ranking.cuh", "select_pools.cu"),
        };
        let name = format!("#define NAME {}\n", self.name());
        name + &constants([("THREADS", self.threads() as usize)]) + files!("common.cuh") + &body
    }
}

fn routing() -> String {
    constants([("PASS_USES", PASS_USES)]) + files!("routing.cuh")
}

fn streams(count: usize) -> String {
    constants([("STREAMS", count)]) + files!("streams.cuh")
}

fn hits() -> String {
    constants([("USE_BITS", VISIT_BITS)]) + files!("hits.cuh")
}

/// What the products with a type of weight share.
fn product(dtype: DType) -> String {
    let choice = format!("#define WEIGHT_TYPE {dtype}\n");
    choice + files!("weights.cuh") + &unpacking(dtype) + &routing() + files!("product.cuh")
}

fn constants<const N: usize>(values: [(&str, usize); N]) -> String {
    format!("constexpr unsigned {};\n", values.map(|(name, value)| format!("{name} = {value}")).join(", "))
}

fn heads(shape: KvCache) -> String {
    let KvCache { heads, kv_heads, head_dim, latent, key_type, value_type, .. } = shape;
    let sizes = constants([
        ("HEADS", heads),
        ("KV_HEADS", kv_heads),
        ("DIM", head_dim),
        ("LATENT", latent.unwrap_or(0)),
        ("VALUES_IN_KEYS", shape.values_in_keys.into()),
    ]);
    let types = format!("#define KEY_TYPE {key_type}\n#define VALUE_TYPE {value_type}\n");
    types + &sizes + files!("rope.cuh", "stored.cuh", "heads.cuh")
}

/// The file with a type's unpacking routine, after the table that it reads.
fn unpacking(dtype: DType) -> String {
    use DType::*;
    let own = match (dtype, Codebook::of(dtype)) {
        _ if dtype.is_float() => return files!("weights/floats.cuh").into(),
        (_, Some(entries)) => codebook(entries) + files!("weights/coded.cuh"),
        (IQ4_NL | IQ4_XS, _) => levels(IQ4_LEVELS) + files!("weights/levels.cuh"),
        (MXFP4 | NVFP4, _) => levels(MXFP4_LEVELS) + files!("weights/levels.cuh"),
        _ if dtype.block_weights() <= 64 => files!("weights/small_blocks.cuh").into(),
        _ => files!("weights/k_quants.cuh").into(),
    };
    files!("weights/quantised.cuh").to_owned() + &own
}

fn levels(levels: [i8; 16]) -> String {
    let [a, b, c, d] = bytemuck::cast::<_, [u32; 4]>(levels).map(|word| word as usize);
    constants([("LEVELS_0", a), ("LEVELS_1", b), ("LEVELS_2", c), ("LEVELS_3", d)])
}

/// In global memory, since constant memory serves threads that want different entries one after another.
fn codebook(codebook: Codebook) -> String {
    let entry = |words: &[u32]| words.iter().rev().fold(0, |entry, &word| entry << 32 | u64::from(word)).to_string();
    let entries: Vec<_> = codebook.words().chunks(codebook.width / 4).map(entry).collect();
    format!("__device__ const u{} CODEBOOK[] = {{{}}};\n", 8 * codebook.width, entries.join(", "))
}
