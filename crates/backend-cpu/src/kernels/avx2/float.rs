//! Float weights, against float activations.

use std::arch::x86_64::*;

use super::{Panel, half_pairs, prefetch_ahead, word};
use crate::kernels::TileSums;

pub(super) trait Float {
    /// The size of eight columns of eight rows.
    const BYTES: usize;

    /// Columns `2 × pair` and the next.
    ///
    /// # Safety
    /// The processor has AVX2 and F16C.
    unsafe fn columns(block: &[u8], pair: usize) -> [__m256; 2];
}

pub(super) struct F32;
pub(super) struct F16;
pub(super) struct Bf16;

impl Float for F32 {
    const BYTES: usize = 256;

    #[inline(always)]
    unsafe fn columns(block: &[u8], pair: usize) -> [__m256; 2] {
        bytemuck::cast([word(block, 2 * pair), word(block, 2 * pair + 1)])
    }
}

impl Float for F16 {
    const BYTES: usize = 128;

    #[inline]
    #[target_feature(enable = "avx2,f16c")]
    unsafe fn columns(block: &[u8], pair: usize) -> [__m256; 2] {
        half_pairs(word(block, pair))
    }
}

impl Float for Bf16 {
    const BYTES: usize = 128;

    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn columns(block: &[u8], pair: usize) -> [__m256; 2] {
        let both = word(block, pair);
        bytemuck::cast([_mm256_slli_epi32::<16>(both), _mm256_and_si256(both, _mm256_set1_epi32(!0xffff))])
    }
}

/// One tile against `T` tokens, each with `CHAINS` sums: eight in flight hide the latency of a multiply-add.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn multiply<W: Float, const T: usize, const CHAINS: usize>(
    tile: &[u8],
    tokens: &[&[[f32; 8]]],
    out: &mut [TileSums],
    stride: usize,
) -> usize {
    let blocks = tile.len() / W::BYTES;
    let tokens: [_; T] = std::array::from_fn(|token| &tokens[token][..blocks]);
    let mut sums = [[_mm256_setzero_ps(); CHAINS]; T];
    for index in 0..blocks {
        let block = &tile[index * W::BYTES..][..W::BYTES];
        prefetch_ahead(block);
        for pair in 0..4 {
            // SAFETY: the same features.
            let weights = unsafe { W::columns(block, pair) };
            for (token, sums) in tokens.iter().zip(&mut sums) {
                for (half, &weights) in weights.iter().enumerate() {
                    let (column, sum) = (2 * pair + half, &mut sums[(2 * pair + half) % CHAINS]);
                    *sum = _mm256_fmadd_ps(weights, _mm256_set1_ps(token[index][column]), *sum);
                }
            }
        }
    }
    for (token, sums) in sums.iter().enumerate() {
        out[token * stride] = bytemuck::cast(sums[1..].iter().fold(sums[0], |total, &sum| _mm256_add_ps(total, sum)));
    }
    T
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn matmul<W: Float>(tiles: &[u8], tokens: &[&[u32]], out: &mut [TileSums]) {
    let panel = Panel::<[f32; 8]>::new(tokens);
    let tile_count = out.len() / panel.len;
    let mut done = 0;
    while done < panel.len {
        let tokens = &panel.tokens[done..panel.len];
        let mut taken = tokens.len();
        for (at, tile) in tiles.chunks_exact(panel.blocks * W::BYTES).enumerate() {
            let out = &mut out[done * tile_count + at..];
            taken = match tokens.len() {
                8.. => multiply::<W, 8, 1>(tile, tokens, out, tile_count),
                4.. => multiply::<W, 4, 2>(tile, tokens, out, tile_count),
                2.. => multiply::<W, 2, 4>(tile, tokens, out, tile_count),
                _ => multiply::<W, 1, 8>(tile, tokens, out, tile_count),
            };
        }
        done += taken;
    }
}
