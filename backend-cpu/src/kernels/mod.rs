//! The inner loops, once for each instruction set.

mod format;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod isa;
mod lanes;
mod portable;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod simd;
#[cfg(test)]
mod tests;

use std::fmt;

use hotseat_backend_api::op::{Gating, RopePairs};
use hotseat_backend_api::tiling::TILE_ROWS;
use hotseat_backend_api::{DType, Error, Result};

pub(crate) use format::{Block32, Format};

/// The most tokens that share one pass over a weight tile.
pub(crate) const PANEL: usize = 32;
/// Positions in a block of the KV cache.
pub(crate) const KV_BLOCK: usize = 64;

/// One token's products with the rows of one tile.
pub(crate) type TileSums = [f32; TILE_ROWS];

/// How the bytes of some weights are arranged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// In tiles of eight rows.
    Tiled,
    /// Row after row, as in the file.
    Rows,
    /// In tiles of a codebook type's [wide](hotseat_backend_api::wide) blocks.
    Wide,
}

/// Some rows of a matrix: a multiple of eight.
#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub(crate) dtype: DType,
    pub(crate) form: Form,
    pub(crate) bytes: &'a [u8],
}

/// The state of a softmax that is taken block by block.
#[derive(Clone, Copy, Debug, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub(crate) struct Softmax {
    /// What is taken from each score before its exponential: about the largest so far.
    pub(crate) reference: f32,
    /// The sum of the exponentials, still in lanes.
    totals: [f32; 16],
}

impl Softmax {
    pub(crate) const EMPTY: Self = Self { reference: -1e30, totals: [0.0; 16] };
    pub(crate) const FLOATS: usize = size_of::<Self>() / size_of::<f32>();

    /// A softmax that has met one score, and no value with it.
    pub(crate) fn with_sink(score: f32) -> Self {
        Self { reference: score, totals: std::array::from_fn(|lane| f32::from(lane == 0)) }
    }

    pub(crate) fn total(&self) -> f32 {
        self.totals.iter().sum()
    }
}

/// `sums[row][..width] += Σ factors[row][k] × block[k][..width]`: both products of attention.
pub(crate) struct BlockProduct<'a> {
    pub(crate) factors: &'a [f32],
    pub(crate) factor_stride: usize,
    /// Rows of `width` halves or floats; as many as there are factors to use.
    pub(crate) block: &'a [u8],
    /// The elements from the start of one of those rows to the next. The last row may end after `width`.
    pub(crate) block_stride: usize,
    pub(crate) dtype: DType,
    /// A multiple of 8.
    pub(crate) width: usize,
    /// If not, `sums` is overwritten.
    pub(crate) accumulate: bool,
}

/// `scores[query][key] = queries[query] · keys[key]`, for keys that each lie in one piece.
pub(crate) struct Dots<'a> {
    /// A row of `width` for each row of scores.
    pub(crate) queries: &'a [f32],
    /// Halves or floats.
    pub(crate) keys: &'a [u8],
    pub(crate) dtype: DType,
    /// The keys, from 1 to [`KV_BLOCK`]. The scores beyond them are left with any contents.
    pub(crate) count: usize,
    /// The elements from the start of one key to the next.
    pub(crate) key_stride: usize,
    /// A multiple of 8.
    pub(crate) width: usize,
}

/// A token keeps `exp(least_log × sigmoid(rate × (gate + bias)))` of each channel of one head's state.
pub(crate) struct ChannelDecay<'a> {
    pub(crate) gates: &'a [f32],
    pub(crate) biases: &'a [f32],
    pub(crate) rate: f32,
    pub(crate) least_log: f32,
}

pub(crate) trait Kernels: Sync {
    /// Puts activations in `format`.
    fn encode(&self, format: Format, input: &[f32], out: &mut [u32]);

    /// Multiplies weights by up to [`PANEL`] encoded tokens. `out` holds each token's tiles in turn.
    ///
    /// A token's results are the same, bit for bit, whatever the other tokens and the weights' form.
    fn matmul(&self, weights: Weights, tokens: &[&[u32]], out: &mut [TileSums]);

    /// Draws every cache line of `bytes` in as fast as it can. The result only keeps that from being optimised away.
    fn stream(&self, bytes: &[u8]) -> u8;

    /// `gate = activation(gate, up)`.
    fn gate(&self, gating: Gating, gate: &mut [f32], up: &[f32]);

    /// `sum += scale × sigmoid(gates) × term`.
    fn add_gated(&self, sum: &mut [f32], scale: f32, gates: &[f32], term: &[f32]);

    /// `values = cap × tanh(values / cap)`.
    fn soft_cap(&self, values: &mut [f32], cap: f32);

    /// `out = silu(Σ input_of(tap) × that row of weight)`.
    fn convolve<'a>(&self, input_of: &dyn Fn(usize) -> &'a [f32], weight: &[f32], out: &mut [f32]);

    /// `row ×= factor`.
    fn scale_row(&self, row: &mut [f32], factor: f32);

    /// `sum += scale × term`.
    fn add_scaled(&self, sum: &mut [f32], scale: f32, term: &[f32]);

    /// `matrix = kept × matrix + column ⊗ row`.
    fn fade_and_add_outer(&self, matrix: &mut [f32], kept: f32, column: &[f32], row: &[f32]);

    /// The same with a share that is `kept` for each of the matrix's rows.
    fn fade_rows_and_add_outer(&self, matrix: &mut [f32], kept: &[f32], column: &[f32], row: &[f32]);

    /// Writes the share of each channel that is kept.
    fn channels_kept(&self, decay: &ChannelDecay, kept: &mut [f32]);

    /// Writes `scale ×` one head, rotated.
    fn rotate(&self, head: &[f32], rotation: &[f32], pairs: RopePairs, scale: f32, out: &mut [f32]);

    /// Decodes a quantised block of the KV cache.
    fn widen(&self, quants: &[i8], scales: &[f32], by_column: bool, out: &mut [f32]);

    /// The same for a block of `Q4_0`.
    fn widen_nibbles(&self, quants: &[u8], scales: &[f32], by_column: bool, out: &mut [f32]);

    fn block_product(&self, product: &BlockProduct, sums: &mut [f32]);

    /// A score is the same, bit for bit, whatever the other queries and keys.
    fn dots(&self, dots: &Dots, scores: &mut [[f32; KV_BLOCK]]);

    /// Writes integers that order as `Σ weights[head] × max(matches[head], 0)` does. Without weights all are 1.
    fn rank(&self, matches: &[[f32; KV_BLOCK]], weights: Option<&[f32]>, ranks: &mut [i32; KV_BLOCK]);

    /// Turns each row's scores into unnormalised weights, and rescales its `sums` if its reference is raised.
    fn softmax_step(&self, scores: &mut [[f32; KV_BLOCK]], running: &mut [Softmax], sums: &mut [f32]);
}

/// A set of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelLevel {
    /// Plain Rust, for any processor.
    Portable,
    /// x86-64 with AVX2, FMA and F16C.
    Avx2,
    /// x86-64 with AVX-512 and VNNI.
    Avx512,
    /// AArch64 with the dot-product extension.
    Neon,
    /// x86-64 with AVX2 and AVX-VNNI, as on Intel's desktops since the 12th generation.
    AvxVnni,
}

impl KernelLevel {
    const ALL: &[Self] = &[Self::Portable, Self::Avx2, Self::AvxVnni, Self::Avx512, Self::Neon];
    const VARIABLE: &str = "HOTSEAT_CPU_KERNELS";

    /// The levels that this processor can run, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.iter().copied().filter(|level| level.kernels().is_some())
    }

    /// The level that `HOTSEAT_CPU_KERNELS` names, or else the fastest.
    pub fn from_environment() -> Result<Self> {
        let Some(name) = std::env::var_os(Self::VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(Self::available().last().unwrap_or(Self::Portable));
        };
        Self::available().find(|level| name.eq_ignore_ascii_case(level.to_string())).ok_or_else(|| {
            let known: Vec<_> = Self::available().map(|level| level.to_string()).collect();
            Error::Invalid(format!("{} is {name:?}, but this processor has {}", Self::VARIABLE, known.join(", ")))
        })
    }

    pub(crate) fn kernels(self) -> Option<&'static dyn Kernels> {
        match self {
            Self::Portable => Some(&portable::Portable),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Some(isa::avx2::Avx2::detect()?),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => Some(isa::avx2::AvxVnni::detect()?),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Some(isa::avx512::Avx512::detect()?),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Some(isa::neon::Neon::detect()?),
            _ => None,
        }
    }
}

impl fmt::Display for KernelLevel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avx-vnni",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        })
    }
}
