//! Weights in blocks of 32 with one scale, which the eight rows keep together ahead of their words.

use bytemuck::Zeroable;

use super::{Block, Product, Simd};
use crate::activations::Block32;
use crate::kernels::{PANEL, TileSums};

/// What a type's quants are.
pub(super) enum Quants {
    Signed,
    /// Unsigned, and this power of two too large.
    Offset(u8),
}

pub(super) trait SmallBlock {
    /// The size of one block of a tile.
    const BYTES: usize;
    const QUANTS: Quants;

    /// The `at`th four quants.
    fn quants<S: Simd>(simd: S, block: Block, at: usize) -> S::Ints;
}

pub(super) struct Q8_0;
pub(super) struct Q4_0;

impl SmallBlock for Q8_0 {
    const BYTES: usize = 8 * 34;
    const QUANTS: Quants = Quants::Signed;

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, at: usize) -> S::Ints {
        simd.word_at(block, 16 + 32 * at)
    }
}

impl SmallBlock for Q4_0 {
    const BYTES: usize = 8 * 18;
    const QUANTS: Quants = Quants::Offset(8);

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, at: usize) -> S::Ints {
        simd.field(simd.word_at(block, 16 + 32 * (at % 4)), at / 4 * 4, 4, 0)
    }
}

/// Each row's integer dot product with a token.
#[inline(always)]
fn dot<S: Simd, W: SmallBlock>(simd: S, quants: &[S::Ints; 8], token: &Block32) -> S::Ints {
    let offset = match W::QUANTS {
        Quants::Signed if S::SIGNED_DOT => return simd.dot_signed(quants, &token.quants),
        Quants::Signed => 128,
        Quants::Offset(offset) => offset,
    };
    let correction = simd.shift_right(simd.splat(token.correction as u32), 7 - offset.ilog2() as usize);
    simd.dot(correction, quants, offset - 1 + offset, &token.quants)
}

/// `N` bounds the number of tokens.
#[inline(always)]
fn multiply<S: Simd, W: SmallBlock, const N: usize>(simd: S, product: &Product<Block32>, out: &mut [TileSums]) {
    let len = if N == 1 { 1 } else { product.len.min(N) };
    for pass in 0..product.passes::<S>() {
        let mut totals = [S::Floats::zeroed(); N];
        for index in 0..product.blocks {
            let block = product.block::<S>(pass, index, W::BYTES);
            product.prefetch(simd, block, 0..W::BYTES);
            let (scales, mut quants) = (simd.halves_at(block, 0), [S::Ints::zeroed(); 8]);
            for (at, quants) in quants.iter_mut().enumerate() {
                let flip = if matches!(W::QUANTS, Quants::Signed) && !S::SIGNED_DOT { 0x8080_8080 } else { 0 };
                *quants = simd.xor(W::quants(simd, block, at), simd.splat(flip));
            }
            for (token, total) in product.tokens[..len].iter().zip(&mut totals) {
                let token = &token[index];
                let products = simd.to_floats(dot::<S, W>(simd, &quants, token));
                *total = simd.mul_add(products, simd.mul(scales, simd.splat_float(token.scale)), *total);
            }
        }
        for (token, &total) in totals[..len].iter().enumerate() {
            product.store::<S>(pass, token, total, out);
        }
    }
}

pub(super) fn matmul<S: Simd, W: SmallBlock>(simd: S, tiles: &[u8], tokens: &[&[u32]], out: &mut [TileSums]) {
    let product = &Product::new(tiles, tokens, out);
    match product.len {
        1 => simd.run(
            #[inline(always)]
            || multiply::<S, W, 1>(simd, product, out),
        ),
        _ => simd.run(
            #[inline(always)]
            || multiply::<S, W, PANEL>(simd, product, out),
        ),
    }
}
