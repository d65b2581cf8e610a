//! Weights in blocks of 32 with one scale, which the eight rows keep together ahead of their words.

use std::arch::x86_64::*;

use super::{Panel, bits, broadcast, dot_run, halves, prefetch_ahead, word};
use crate::activations::Block32;
use crate::kernels::{PANEL, TileSums};

pub(super) trait SmallBlock {
    /// The size of one block of eight rows.
    const BYTES: usize;

    /// The `at`th four quants.
    ///
    /// # Safety
    /// The processor has AVX2.
    unsafe fn quants(words: &[u8], at: usize) -> __m256i;

    /// Each row's integer dot product with a token.
    ///
    /// # Safety
    /// As for [`Self::quants`].
    unsafe fn dot(quants: &[__m256i; 8], token: &Block32) -> __m256i;
}

pub(super) struct Q8_0;
pub(super) struct Q4_0;

impl SmallBlock for Q8_0 {
    const BYTES: usize = 8 * 34;

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn quants(words: &[u8], at: usize) -> __m256i {
        word(words, at)
    }

    /// One factor must be unsigned, so the weights' signs move to the activations.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn dot(quants: &[__m256i; 8], token: &Block32) -> __m256i {
        let mut sum = _mm256_setzero_si256();
        for (at, &quants) in quants.iter().enumerate() {
            let pairs =
                _mm256_maddubs_epi16(_mm256_abs_epi8(quants), _mm256_sign_epi8(broadcast(&token.quants, at), quants));
            sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        }
        sum
    }
}

impl SmallBlock for Q4_0 {
    const BYTES: usize = 8 * 18;

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn quants(words: &[u8], at: usize) -> __m256i {
        bits(word(words, at % 4), at / 4 * 4, 15)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn dot(quants: &[__m256i; 8], token: &Block32) -> __m256i {
        let sum = _mm256_madd_epi16(dot_run(quants, &token.quants), _mm256_set1_epi16(1));
        _mm256_sub_epi32(sum, _mm256_slli_epi32::<3>(_mm256_set1_epi32(token.sum)))
    }
}

/// `N` bounds the number of tokens.
#[target_feature(enable = "avx2,fma,f16c")]
fn multiply<W: SmallBlock, const N: usize>(tiles: &[u8], panel: &Panel<Block32>, out: &mut [TileSums]) {
    let len = if N == 1 { 1 } else { panel.len.min(N) };
    let tile_count = out.len() / len;
    for (at, tile) in tiles.chunks_exact(panel.blocks * W::BYTES).enumerate() {
        let mut totals = [_mm256_setzero_ps(); N];
        for (index, block) in tile.chunks_exact(W::BYTES).enumerate() {
            prefetch_ahead(block);
            let scales = halves(block);
            let mut quants = [_mm256_setzero_si256(); 8];
            for (at, quants) in quants.iter_mut().enumerate() {
                // SAFETY: the same features.
                *quants = unsafe { W::quants(&block[16..], at) };
            }
            for (token, total) in panel.tokens[..len].iter().zip(&mut totals) {
                let token = &token[index];
                // SAFETY: the same features.
                let product = _mm256_cvtepi32_ps(unsafe { W::dot(&quants, token) });
                *total = _mm256_fmadd_ps(product, _mm256_mul_ps(scales, _mm256_set1_ps(token.scale)), *total);
            }
        }
        for (token, &total) in totals[..len].iter().enumerate() {
            out[token * tile_count + at] = bytemuck::cast(total);
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn matmul<W: SmallBlock>(tiles: &[u8], tokens: &[&[u32]], out: &mut [TileSums]) {
    match tokens.len() {
        1 => multiply::<W, 1>(tiles, &Panel::new(tokens), out),
        _ => multiply::<W, PANEL>(tiles, &Panel::new(tokens), out),
    }
}
