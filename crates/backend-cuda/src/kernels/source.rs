//! Which kernels there are, and how each is assembled from its files.

use hotseat_backend_api::DType;
use hotseat_backend_api::codebook::{Codebook, IQ4_LEVELS, MXFP4_LEVELS};
use hotseat_backend_api::op::{DeltaHeads, KvCache};

use super::recurrent::DELTA_COLUMNS;
use super::{MOST_EXPERTS, THREADS, attention};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    Store,
    Gate,
    RmsNorm,
    Route,
    RouteBySigmoid,
    Quantise,
    /// For one token at a time, or batched.
    Product {
        dtype: DType,
        batched: bool,
    },
    GroupByExpert,
    Combine,
    /// Each for a shape that [`heads_only`](attention::heads_only) has left.
    StoreKv(KvCache),
    Attend {
        shape: KvCache,
        rows: usize,
    },
    MergeSplits(KvCache),
    Convolve,
    DeltaRule(DeltaHeads),
}

macro_rules! files {
    ($($name:literal),+) => { concat!($(include_str!(concat!("cuda/", $name))),+) };
}

#[cfg_attr(not(any(test, feature = "cuda")), expect(dead_code))]
impl Kernel {
    pub(crate) fn threads(self) -> u32 {
        match self {
            Self::StoreKv(shape) | Self::Attend { shape, .. } | Self::MergeSplits(shape) => {
                attention::tile(&shape) as u32
            }
            _ => THREADS as u32,
        }
    }

    /// One translation unit, whose entry point is called `kernel`.
    pub(crate) fn source(self) -> String {
        let ranking = || constants([("MOST_EXPERTS", MOST_EXPERTS)]) + files!("ranking.cuh");
        let body = match self {
            Self::Store => files!("store.cu").into(),
            Self::Gate => files!("gate.cu").into(),
            Self::RmsNorm => files!("rms_norm.cu").into(),
            Self::Route => ranking() + files!("route.cu"),
            Self::RouteBySigmoid => ranking() + files!("route_by_sigmoid.cu"),
            Self::Quantise => files!("weights.cuh", "quantise.cu").into(),
            Self::Product { dtype, batched } => {
                let choices = format!("#define WEIGHT_TYPE {dtype}\n#define BATCHED {}\n", u8::from(batched));
                choices + files!("weights.cuh") + &unpacking(dtype) + files!("routing.cuh", "product.cu")
            }
            Self::GroupByExpert => files!("routing.cuh", "group_by_expert.cu").into(),
            Self::Combine => files!("routing.cuh", "combine.cu").into(),
            Self::StoreKv(shape) => heads(shape) + files!("store_kv.cu"),
            Self::Attend { shape, rows } => heads(shape) + &constants([("ROWS", rows)]) + files!("attend.cu"),
            Self::MergeSplits(shape) => heads(shape) + files!("merge_splits.cu"),
            Self::Convolve => files!("convolve.cu").into(),
            Self::DeltaRule(heads) => {
                constants([
                    ("KEY_HEADS", heads.key_heads),
                    ("VALUE_HEADS", heads.value_heads),
                    ("KEY_DIM", heads.key_dim),
                    ("VALUE_DIM", heads.value_dim),
                    ("IN_TURNS", heads.in_turns.into()),
                    ("COLUMNS", DELTA_COLUMNS),
                ]) + files!("delta_rule.cu")
            }
        };
        constants([("THREADS", self.threads() as usize)]) + files!("common.cuh") + &body
    }
}

impl Kernel {
    /// Every kernel, and those that depend on a shape at the largest and the most awkward that models have.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) fn samples() -> impl Iterator<Item = Self> {
        use DType::{F16, F32, Q8_0};
        use Kernel::*;
        let products = DType::ALL.iter().flat_map(|&dtype| [false, true].map(|batched| Product { dtype, batched }));
        let attention = [
            (F16, [32, 4, 128], None),
            (F16, [64, 8, 64], None),
            (F32, [3, 3, 40], None),
            (Q8_0, [16, 2, 256], None),
            (F16, [128, 1, 576], Some(512)),
            (Q8_0, [20, 1, 576], Some(512)),
        ];
        let attention = attention.into_iter().flat_map(|(dtype, [heads, kv_heads, dim], latent)| {
            let mut shape = KvCache::new(heads, kv_heads, dim, 0);
            (shape.key_type, shape.value_type, shape.latent) = (dtype, dtype, latent);
            let [single, batched] =
                [1, 512].map(|tokens| Attend { shape, rows: attention::block_rows(&shape, tokens) });
            [StoreKv(shape), single, batched, MergeSplits(shape)]
        });
        let delta_rules = [24, 128, 256].map(|dim| DeltaRule(DeltaHeads::new(16, 32, dim, dim)));
        let plain = [Store, Gate, RmsNorm, Route, RouteBySigmoid, Quantise, GroupByExpert, Combine, Convolve];
        products.chain(attention).chain(delta_rules).chain(plain)
    }
}

fn constants<const N: usize>(values: [(&str, usize); N]) -> String {
    format!("constexpr unsigned {};\n", values.map(|(name, value)| format!("{name} = {value}")).join(", "))
}

fn heads(shape: KvCache) -> String {
    let KvCache { heads, kv_heads, head_dim, latent, key_type, value_type, .. } = shape;
    let sizes = [("HEADS", heads), ("KV_HEADS", kv_heads), ("DIM", head_dim), ("LATENT", latent.unwrap_or(0))];
    format!("#define KEY_TYPE {key_type}\n#define VALUE_TYPE {value_type}\n") + &constants(sizes) + files!("heads.cuh")
}

/// The file with a type's unpacking routine, after the table that it reads.
fn unpacking(dtype: DType) -> String {
    use DType::*;
    let own = match (dtype, Codebook::of(dtype)) {
        _ if dtype.is_float() => return files!("weights/floats.cuh").into(),
        (_, Some(entries)) => codebook(entries) + files!("weights/coded.cuh"),
        (IQ4_NL | IQ4_XS, _) => levels(IQ4_LEVELS) + files!("weights/levels.cuh"),
        (MXFP4, _) => levels(MXFP4_LEVELS) + files!("weights/levels.cuh"),
        _ if dtype.block_weights() == 32 => files!("weights/small_blocks.cuh").into(),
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
