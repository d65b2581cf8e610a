//! Weights in super-blocks of 256: `weight = d × scale × quant − dmin × minimum`.
//!
//! A type says how to unpack itself. A group of 32 weights of eight rows is unpacked once, into eight registers, and
//! every token of the panel passes by it.

use std::arch::x86_64::*;

use super::{Panel, bits, broadcast, dot_run, half_pairs, halves, prefetch_ahead, word};
use crate::activations::Block256;
use crate::kernels::{PANEL, TileSums};

/// Scales and minimums have one byte each in a row's lane, four to a vector.
pub(super) struct Header {
    d: __m256,
    dmin: __m256,
    scales: [__m256i; 4],
    minimums: [__m256i; 4],
}

pub(super) trait SuperBlock {
    /// The size of one block of eight rows.
    const BYTES: usize;
    /// Weights that share a scale and a minimum: 16 or 32.
    const SPAN: usize;
    /// Words whose products fit in 16 bits: 32,767 / (2 × 127 × the largest quant).
    const RUN: usize;

    /// # Safety
    /// The processor has AVX2, FMA and F16C.
    unsafe fn header(block: &[u8]) -> Header;

    /// The `at`th four quants of a group, as unsigned bytes.
    ///
    /// # Safety
    /// As for [`Self::header`].
    unsafe fn quants(block: &[u8], group: usize, at: usize) -> __m256i;
}

pub(super) struct Q4K;
pub(super) struct Q5K;
pub(super) struct Q6K;

impl SuperBlock for Q4K {
    const BYTES: usize = 8 * 144;
    const SPAN: usize = 32;
    const RUN: usize = 8;

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn header(block: &[u8]) -> Header {
        let [d, dmin] = half_pairs(word(block, 0));
        let unpack = |first_four: __m256i, shift| {
            let last_four = _mm256_or_si256(bits(word(block, 3), shift, 15), bits(first_four, 2, 0x30));
            [bits(first_four, 0, 63), last_four, last_four, last_four]
        };
        Header { d, dmin, scales: unpack(word(block, 1), 0), minimums: unpack(word(block, 2), 4) }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn quants(block: &[u8], group: usize, at: usize) -> __m256i {
        bits(word(block, 4 + group / 2 * 8 + at), group % 2 * 4, 15)
    }
}

impl SuperBlock for Q5K {
    const BYTES: usize = 8 * 176;
    const SPAN: usize = 32;
    const RUN: usize = 4;

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn header(block: &[u8]) -> Header {
        // SAFETY: the same features.
        unsafe { Q4K::header(block) }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn quants(block: &[u8], group: usize, at: usize) -> __m256i {
        let low = bits(word(block, 12 + group / 2 * 8 + at), group % 2 * 4, 15);
        _mm256_or_si256(low, _mm256_slli_epi16::<4>(bits(word(block, 4 + at), group, 1)))
    }
}

impl SuperBlock for Q6K {
    const BYTES: usize = 8 * 210;
    const SPAN: usize = 16;
    const RUN: usize = 2;

    /// The offset of 32 is a minimum equal to the scale, with `dmin = 32 d`.
    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn header(block: &[u8]) -> Header {
        let d = halves(&block[8 * 208..]);
        let scales = [word(block, 48), word(block, 49), word(block, 50), word(block, 51)];
        Header { d, dmin: _mm256_mul_ps(d, _mm256_set1_ps(32.0)), scales, minimums: scales }
    }

    #[inline]
    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn quants(block: &[u8], group: usize, at: usize) -> __m256i {
        let (half, quarter) = (group / 4, group % 4);
        let low = bits(word(block, half * 16 + quarter % 2 * 8 + at), quarter / 2 * 4, 15);
        _mm256_or_si256(low, _mm256_slli_epi16::<4>(bits(word(block, 32 + half * 8 + at), 2 * quarter, 3)))
    }
}

/// Bytes `low` and `high` of each row's sixteen, sign-extended into the halves of its lane. They share a vector.
#[inline]
#[target_feature(enable = "avx2")]
fn widen(bytes: &[__m256i; 4], low: usize, high: usize) -> __m256i {
    let first_lane = ((low % 4) << 8 | (high % 4) << 24) as i32 | 0x0080_0080;
    let lanes = _mm256_broadcastsi128_si256(_mm_setr_epi32(0, 0x0400_0400, 0x0800_0800, 0x0c00_0c00));
    _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(bytes[low / 4], _mm256_add_epi32(lanes, _mm256_set1_epi32(first_lane))))
}

/// Adds one group's products to each token's integer sums.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add_group<W: SuperBlock, const GROUP: usize>(
    block: &[u8],
    header: &Header,
    tokens: &[&Block256],
    sums: &mut [__m256i],
) {
    prefetch_ahead(
        &block[GROUP * W::BYTES / 512 * 64..((GROUP + 1) * W::BYTES / 512 * 64 + GROUP / 7 * 63).min(W::BYTES)],
    );
    let mut quants = [_mm256_setzero_si256(); 8];
    for (at, quants) in quants.iter_mut().enumerate() {
        // SAFETY: the same features.
        *quants = unsafe { W::quants(block, GROUP, at) };
    }
    let spans = [GROUP * 32 / W::SPAN, (GROUP * 32 + 16) / W::SPAN];
    let scales = [widen(&header.scales, spans[0], spans[0]), widen(&header.scales, spans[1], spans[1])];
    for (token, sum) in tokens.iter().zip(sums) {
        for run in 0..8 / W::RUN {
            let first = run * W::RUN;
            let products = dot_run(&quants[first..first + W::RUN], &token.quants[32 * GROUP + 4 * first..]);
            *sum = _mm256_add_epi32(*sum, _mm256_madd_epi16(products, scales[first / 4]));
        }
    }
}

/// Adds one block's products to each token's totals. `N` bounds the number of tokens.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn add_block<W: SuperBlock, const N: usize>(block: &[u8], tokens: &[&Block256], totals: &mut [__m256; N]) {
    let block = &block[..W::BYTES];
    // SAFETY: the same features.
    let header = unsafe { W::header(block) };
    let mut sums = [_mm256_setzero_si256(); N];
    add_group::<W, 0>(block, &header, tokens, &mut sums);
    add_group::<W, 1>(block, &header, tokens, &mut sums);
    add_group::<W, 2>(block, &header, tokens, &mut sums);
    add_group::<W, 3>(block, &header, tokens, &mut sums);
    add_group::<W, 4>(block, &header, tokens, &mut sums);
    add_group::<W, 5>(block, &header, tokens, &mut sums);
    add_group::<W, 6>(block, &header, tokens, &mut sums);
    add_group::<W, 7>(block, &header, tokens, &mut sums);

    let mut minimums = [_mm256_setzero_si256(); 8];
    for (pair, minimums) in minimums[..128 / W::SPAN].iter_mut().enumerate() {
        *minimums = widen(&header.minimums, 2 * pair, 2 * pair + 1);
    }
    for ((token, sum), total) in tokens.iter().zip(sums).zip(totals) {
        let span_sums = if W::SPAN == 16 { &token.sums_of_16[..] } else { &token.sums_of_32 };
        let mut offset = _mm256_setzero_si256();
        for (pair, &minimums) in minimums[..128 / W::SPAN].iter().enumerate() {
            offset = _mm256_add_epi32(offset, _mm256_madd_epi16(minimums, broadcast(span_sums, pair)));
        }
        let product = _mm256_mul_ps(header.d, _mm256_cvtepi32_ps(sum));
        let product = _mm256_fnmadd_ps(header.dmin, _mm256_cvtepi32_ps(offset), product);
        *total = _mm256_fmadd_ps(product, _mm256_set1_ps(token.scale), *total);
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn multiply<W: SuperBlock, const N: usize>(tiles: &[u8], panel: &Panel<Block256>, out: &mut [TileSums]) {
    let len = if N == 1 { 1 } else { panel.len.min(N) };
    let tile_count = out.len() / len;
    for (at, tile) in tiles.chunks_exact(panel.blocks * W::BYTES).enumerate() {
        let mut totals = [_mm256_setzero_ps(); N];
        for (index, block) in tile.chunks_exact(W::BYTES).enumerate() {
            let mut tokens = [&panel.tokens[0][index]; N];
            for (token, blocks) in tokens[1..len].iter_mut().zip(&panel.tokens[1..]) {
                *token = &blocks[index];
            }
            add_block::<W, N>(block, &tokens[..len], &mut totals);
        }
        for (token, &total) in totals[..len].iter().enumerate() {
            out[token * tile_count + at] = bytemuck::cast(total);
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn matmul<W: SuperBlock>(tiles: &[u8], tokens: &[&[u32]], out: &mut [TileSums]) {
    match tokens.len() {
        1 => multiply::<W, 1>(tiles, &Panel::new(tokens), out),
        _ => multiply::<W, PANEL>(tiles, &Panel::new(tokens), out),
    }
}
