//! Kernels for x86-64 with AVX2, FMA and F16C.
//!
//! In the tiled layout one vector holds the same four bytes of eight rows. Four activations are broadcast against it,
//! so each 32-bit lane accumulates one row, and nothing is summed across lanes.
#![expect(unsafe_code)]

mod attention;
mod float;
mod small_blocks;
mod super_blocks;

use std::arch::x86_64::*;

use bytemuck::Pod;
use hotseat_backend_api::DType;

use super::{BlockProduct, KV_BLOCK, Kernels, PANEL, Softmax, TileSums, lanes, portable::Portable};
use crate::activations::Format;

/// Proof that the processor has the features.
#[derive(Clone, Copy)]
pub(super) struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<&'static Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(&Self(()))
    }

    /// Runs `kernel`, inlined into a function that is compiled with the features.
    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` exists only where the features were detected.
        unsafe { with_features(kernel) }
    }
}

impl Kernels for Avx2 {
    fn encode(&self, format: Format, input: &[f32], out: &mut [u32]) {
        self.run(
            #[inline(always)]
            || lanes::encode(format, input, out),
        );
    }

    fn matmul(&self, dtype: DType, tiles: &[u8], tokens: &[&[u32]], out: &mut [TileSums]) {
        let kernel = match dtype {
            DType::F32 => float::matmul::<float::F32>,
            DType::F16 => float::matmul::<float::F16>,
            DType::BF16 => float::matmul::<float::Bf16>,
            DType::Q8_0 => small_blocks::matmul::<small_blocks::Q8_0>,
            DType::Q4_0 => small_blocks::matmul::<small_blocks::Q4_0>,
            DType::Q4_K => super_blocks::matmul::<super_blocks::Q4K>,
            DType::Q5_K => super_blocks::matmul::<super_blocks::Q5K>,
            DType::Q6_K => super_blocks::matmul::<super_blocks::Q6K>,
            _ => return Portable.matmul(dtype, tiles, tokens, out),
        };
        // SAFETY: `self` proves the features.
        unsafe { kernel(tiles, tokens, out) }
    }

    fn gate(&self, gate: &mut [f32], up: &[f32]) {
        self.run(
            #[inline(always)]
            || lanes::gate(gate, up),
        );
    }

    fn add_scaled(&self, sum: &mut [f32], scale: f32, term: &[f32]) {
        self.run(
            #[inline(always)]
            || lanes::add_scaled(sum, scale, term),
        );
    }

    fn block_product(&self, product: &BlockProduct, sums: &mut [f32]) {
        let kernel =
            if product.dtype == DType::F16 { attention::block_product::<2> } else { attention::block_product::<4> };
        // SAFETY: `self` proves the features.
        unsafe { kernel(product, sums) }
    }

    fn softmax_step(&self, scores: &mut [[f32; KV_BLOCK]], running: &mut [Softmax], sums: &mut [f32]) {
        self.run(
            #[inline(always)]
            || lanes::softmax_step(scores, running, sums),
        );
    }
}

/// The tokens' blocks, all checked to be `blocks` long.
struct Panel<'a, B> {
    tokens: [&'a [B]; PANEL],
    len: usize,
    blocks: usize,
}

impl<'a, B: Pod> Panel<'a, B> {
    #[inline(always)]
    fn new(encoded: &[&'a [u32]]) -> Self {
        let blocks = size_of_val(encoded[0]) / size_of::<B>();
        let mut tokens = [&[][..]; PANEL];
        for (at, token) in encoded.iter().enumerate() {
            tokens[at] = &bytemuck::cast_slice(token)[..blocks];
        }
        Self { tokens, len: encoded.len(), blocks }
    }
}

/// How far ahead of a kernel the weights are requested from memory.
const PREFETCH_DISTANCE: usize = 2048;

/// Requests the bytes that lie [`PREFETCH_DISTANCE`] beyond these. The address need not be valid.
#[inline]
#[target_feature(enable = "avx2")]
fn prefetch_ahead(bytes: &[u8]) {
    for line in 0..bytes.len().div_ceil(64) {
        _mm_prefetch::<_MM_HINT_T0>(bytes.as_ptr().wrapping_add(PREFETCH_DISTANCE + 64 * line).cast());
    }
}

/// The `word`th word of all eight rows.
#[inline(always)]
fn word(words: &[u8], word: usize) -> __m256i {
    bytemuck::pod_read_unaligned(&words[32 * word..][..32])
}

/// Eight halves.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn halves(bytes: &[u8]) -> __m256 {
    _mm256_cvtph_ps(bytemuck::pod_read_unaligned(&bytes[..16]))
}

/// The low and the high half of each row's word.
#[inline]
#[target_feature(enable = "avx2,f16c")]
fn half_pairs(word: __m256i) -> [__m256; 2] {
    let lows_first = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(word, lows_first));
    [_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(sorted))]
}

/// The `word`th four bytes of some activations, in every lane.
#[inline]
#[target_feature(enable = "avx2")]
fn broadcast<T: Pod>(activations: &[T], word: usize) -> __m256i {
    _mm256_set1_epi32(bytemuck::pod_read_unaligned(&bytemuck::cast_slice(activations)[4 * word..][..4]))
}

/// Bits `shift..` of every byte, under `mask`.
#[inline]
#[target_feature(enable = "avx2")]
fn bits(bytes: __m256i, shift: usize, mask: i8) -> __m256i {
    _mm256_and_si256(_mm256_srl_epi16(bytes, _mm_cvtsi32_si128(shift as i32)), _mm256_set1_epi8(mask))
}

/// Σ unsigned weights × activations over a run of words, in two 16-bit halves for each row. The caller keeps the run
/// short enough not to overflow.
#[inline]
#[target_feature(enable = "avx2")]
fn dot_run(weights: &[__m256i], activations: &[i8]) -> __m256i {
    let mut sum = _mm256_setzero_si256();
    for (at, &weights) in weights.iter().enumerate() {
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights, broadcast(activations, at)));
    }
    sum
}
