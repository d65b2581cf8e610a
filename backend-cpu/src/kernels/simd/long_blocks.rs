//! Weights in blocks of 64, which are unpacked a part at a time so that the quants stay in registers.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::DType;
use hotseat_backend_api::codebook::MXFP4_LEVELS;

use super::eight_rows::BlockSize;
use super::product::Staging;
use super::{Block, Product, Simd, run, unrolled};
use crate::kernels::format::{Block16, Block32};
use crate::kernels::{PANEL, TileSums, Weights};

pub(super) trait LongBlock {
    const DTYPE: DType;
    /// The 64 activations that meet a block.
    type Activations: Pod;

    /// Adds each row's product with the `index`th block of each token to that token's total.
    fn add<S: Simd>(simd: S, block: Block, tokens: &[&[Self::Activations]], index: usize, totals: &mut [S::Floats]);
}

/// A half, and then four words of 16 quants each. One shift and one mask take every fourth quant of a word, and the
/// activations come in that order.
pub(super) struct Q2_0;

impl LongBlock for Q2_0 {
    const DTYPE: DType = DType::Q2_0;
    type Activations = [Block32; 2];

    #[inline(always)]
    fn add<S: Simd>(simd: S, block: Block, tokens: &[&[Self::Activations]], index: usize, totals: &mut [S::Floats]) {
        const LARGEST_QUANT: u8 = 3;
        let scales = simd.halves_at(block, 0);
        unrolled!([0, 1], part => {
            let words = [simd.word_after_half(block, 2 * part), simd.word_after_half(block, 2 * part + 1)];
            let quants = unrolled!([0, 1, 2, 3, 4, 5, 6, 7], at => simd.field(words[at / 4], 2 * (at % 4), 2, 0));
            for (token, total) in tokens.iter().zip(&mut *totals) {
                let token = &token[index][part];
                // The correction is for an offset of 128, and these quants are offset by 1.
                let correction = simd.shift_right(simd.splat(token.correction as u32), 7);
                let products = simd.to_floats(simd.dot(correction, &quants, LARGEST_QUANT, &token.quants));
                *total = simd.mul_add(products, simd.mul(scales, simd.splat_float(token.scale)), *total);
            }
        });
    }
}

/// A word of four scales, and then two words for each scale's 16 weights, of which the low nibbles are the first eight.
pub(super) struct Nvfp4;

impl Nvfp4 {
    /// What [`nvfp4_scale`](hotseat_backend_api::codebook::nvfp4_scale) gives for each byte of a word.
    ///
    /// A code's seven bits, put below a half's highest bit of exponent, make a half that is 1/128 of the scale. That holds
    /// for subnormals too.
    #[inline(always)]
    fn scales<S: Simd>(simd: S, word: S::Ints) -> [S::Floats; 4] {
        // The code 0x7f stands for zero. Adding 1 carries into the top bit for it and for 0xff, which had that bit before.
        let magnitudes = simd.field(word, 0, 7, 0);
        let carried = simd.sub(magnitudes, simd.splat(0x0101_0101_u32.wrapping_neg()));
        let is_zero = simd.field(simd.and(carried, simd.xor(word, simd.splat(u32::MAX))), 7, 1, 0);
        let codes = simd.xor(magnitudes, simd.sub(simd.shift_left(is_zero, 7), is_zero));

        let within_halves = simd.splat(0x3f80_3f80);
        let evens = simd.half_pairs(simd.and(simd.shift_left(codes, 7), within_halves));
        let odds = simd.half_pairs(simd.and(simd.shift_right(codes, 1), within_halves));
        let halves = [evens[0], odds[0], evens[1], odds[1]];
        unrolled!([0, 1, 2, 3], at => simd.mul(halves[at], simd.splat_float(128.0)))
    }
}

impl LongBlock for Nvfp4 {
    const DTYPE: DType = DType::NVFP4;
    type Activations = [Block16; 4];

    #[inline(always)]
    fn add<S: Simd>(simd: S, block: Block, tokens: &[&[Self::Activations]], index: usize, totals: &mut [S::Floats]) {
        const LARGEST_QUANT: u8 = 2 * Block16::OFFSET as u8 - 1;
        let levels = MXFP4_LEVELS.map(|level| (level + Block16::OFFSET) as u8);
        let scales = Self::scales(simd, simd.word(block, 0));
        unrolled!([0, 1, 2, 3], part => {
            let words = [simd.word(block, 1 + 2 * part), simd.word(block, 2 + 2 * part)];
            let quants = unrolled!([0, 1, 2, 3], at => simd.levels(levels, simd.field(words[at % 2], at / 2 * 4, 4, 0)));
            for (token, total) in tokens.iter().zip(&mut *totals) {
                let token = &token[index][part];
                let correction = simd.splat(token.correction as u32);
                let products = simd.to_floats(simd.dot(correction, &quants, LARGEST_QUANT, &token.quants));
                *total = simd.mul_add(products, simd.mul(scales[part], simd.splat_float(token.scale)), *total);
            }
        });
    }
}

/// Multiplies by exactly `N` tokens, whose totals then stay in registers, or by up to a whole panel if `N` is [`PANEL`].
#[inline(always)]
fn multiply<S: Simd, W: LongBlock, const N: usize>(simd: S, product: &Product<W::Activations>, out: &mut [TileSums]) {
    let len = if N == PANEL { product.len.min(N) } else { N };
    let mut staging = Staging::EMPTY;
    for pass in 0..product.passes::<S>() {
        let mut totals = [S::Floats::zeroed(); N];
        for index in 0..product.blocks {
            let block = product.blocks(simd, const { BlockSize::of(W::DTYPE) }, pass, index..index + 1, &mut staging);
            product.ahead::<S>(pass, index, W::DTYPE.block_bytes()).prefetch(simd, 0..block[0].len());
            W::add(simd, block, &product.tokens[..len], index, &mut totals);
        }
        for (token, &total) in totals[..len].iter().enumerate() {
            product.store::<S>(pass, token, total, out);
        }
    }
}

pub(super) fn matmul<S: Simd, W: LongBlock>(simd: S, weights: Weights, tokens: &[&[u32]], out: &mut [TileSums]) {
    let product = &Product::new(weights, tokens, out);
    match product.len {
        1 => run!(simd, multiply::<S, W, 1>(simd, product, out)),
        2 => run!(simd, multiply::<S, W, 2>(simd, product, out)),
        3 => run!(simd, multiply::<S, W, 3>(simd, product, out)),
        4 => run!(simd, multiply::<S, W, 4>(simd, product, out)),
        _ => run!(simd, multiply::<S, W, PANEL>(simd, product, out)),
    }
}
