//! Float weights, against float activations.

use bytemuck::Zeroable;

use super::{Block, Product, Simd};
use crate::kernels::TileSums;

pub(super) trait Float {
    /// The size of eight columns of a tile.
    const BYTES: usize;

    /// Columns `2 × pair` and the next.
    fn columns<S: Simd>(simd: S, block: Block, pair: usize) -> [S::Floats; 2];
}

pub(super) struct F32;
pub(super) struct F16;
pub(super) struct Bf16;

impl Float for F32 {
    const BYTES: usize = 256;

    #[inline(always)]
    fn columns<S: Simd>(simd: S, block: Block, pair: usize) -> [S::Floats; 2] {
        bytemuck::cast([simd.word(block, 2 * pair), simd.word(block, 2 * pair + 1)])
    }
}

impl Float for F16 {
    const BYTES: usize = 128;

    #[inline(always)]
    fn columns<S: Simd>(simd: S, block: Block, pair: usize) -> [S::Floats; 2] {
        simd.half_pairs(simd.word(block, pair))
    }
}

impl Float for Bf16 {
    const BYTES: usize = 128;

    #[inline(always)]
    fn columns<S: Simd>(simd: S, block: Block, pair: usize) -> [S::Floats; 2] {
        let both = simd.word(block, pair);
        bytemuck::cast([simd.shift_left(both, 16), simd.and(both, simd.splat(!0xffff))])
    }
}

/// `T` tokens from the `first`, each with `CHAINS` sums: eight in flight hide the latency of a multiply-add.
#[inline(always)]
fn multiply<S: Simd, W: Float, const T: usize, const CHAINS: usize>(
    simd: S,
    product: &Product<[f32; 8]>,
    first: usize,
    out: &mut [TileSums],
) -> usize {
    let mut tokens = [&[][..]; T];
    for (at, token) in tokens.iter_mut().enumerate() {
        *token = &product.tokens[first + at][..product.blocks];
    }
    for pass in 0..product.passes::<S>() {
        let mut sums = [[S::Floats::zeroed(); CHAINS]; T];
        for index in 0..product.blocks {
            let block = product.block::<S>(pass, index, W::BYTES);
            product.prefetch(simd, block, 0..W::BYTES);
            for pair in 0..4 {
                for (half, weights) in W::columns(simd, block, pair).into_iter().enumerate() {
                    for (token, sums) in tokens.iter().zip(&mut sums) {
                        let (column, sum) = (2 * pair + half, &mut sums[(2 * pair + half) % CHAINS]);
                        *sum = simd.mul_add(weights, simd.splat_float(token[index][column]), *sum);
                    }
                }
            }
        }
        for (at, sums) in sums.iter().enumerate() {
            let mut total = sums[0];
            for &sum in &sums[1..] {
                total = simd.mul_add(sum, simd.splat_float(1.0), total);
            }
            product.store::<S>(pass, first + at, total, out);
        }
    }
    T
}

pub(super) fn matmul<S: Simd, W: Float>(simd: S, tiles: &[u8], tokens: &[&[u32]], out: &mut [TileSums]) {
    let (product, mut done) = (&Product::new(tiles, tokens, out), 0);
    while done < product.len {
        done += match product.len - done {
            8.. => simd.run(
                #[inline(always)]
                || multiply::<S, W, 8, 1>(simd, product, done, out),
            ),
            4.. => simd.run(
                #[inline(always)]
                || multiply::<S, W, 4, 2>(simd, product, done, out),
            ),
            2.. => simd.run(
                #[inline(always)]
                || multiply::<S, W, 2, 4>(simd, product, done, out),
            ),
            _ => simd.run(
                #[inline(always)]
                || multiply::<S, W, 1, 8>(simd, product, done, out),
            ),
        };
    }
}
