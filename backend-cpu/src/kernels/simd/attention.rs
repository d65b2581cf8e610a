//! The product of some rows of floats with one block of the KV cache, whose elements are `SIZE` bytes.

use bytemuck::Zeroable;

use super::Simd;
use crate::kernels::BlockProduct;

/// `R` rows by `V` vectors of sums, held in registers while the whole block passes.
#[inline(always)]
fn patch<S: Simd, const SIZE: usize, const R: usize, const V: usize>(
    simd: S,
    product: &BlockProduct,
    sums: &mut [f32],
    row: usize,
    column: usize,
) {
    let (lanes, width) = (8 * S::TILES, product.width);
    let depth = product.block.len().div_ceil(product.block_stride * SIZE);
    let (mut factors, mut held) = ([&[][..]; R], [[S::Floats::zeroed(); V]; R]);
    for (r, (factors, held)) in factors.iter_mut().zip(&mut held).enumerate() {
        *factors = &product.factors[(row + r) * product.factor_stride..][..depth];
        if product.accumulate {
            *held =
                bytemuck::pod_read_unaligned(bytemuck::cast_slice(&sums[(row + r) * width + column..][..V * lanes]));
        }
    }
    for k in 0..depth {
        let stored = &product.block[(k * product.block_stride + column) * SIZE..][..V * lanes * SIZE];
        if row == 0 {
            for line in 0..stored.len().div_ceil(64) {
                simd.prefetch(stored.as_ptr().wrapping_add(product.block.len() + 64 * line));
            }
        }
        let mut values = [S::Floats::zeroed(); V];
        for (value, bytes) in values.iter_mut().zip(stored.chunks_exact(lanes * SIZE)) {
            *value = if SIZE == 2 { simd.load_halves(bytes) } else { bytemuck::pod_read_unaligned(bytes) };
        }
        for (factors, held) in factors.iter().zip(&mut held) {
            let factor = simd.splat_float(factors[k]);
            for (held, &value) in held.iter_mut().zip(&values) {
                *held = simd.mul_add(factor, value, *held);
            }
        }
    }
    for (r, held) in held.iter().enumerate() {
        sums[(row + r) * width + column..][..V * lanes].copy_from_slice(bytemuck::cast_slice(held));
    }
}

fn rows<S: Simd, const SIZE: usize, const R: usize, const V: usize>(
    simd: S,
    product: &BlockProduct,
    sums: &mut [f32],
    row: usize,
) -> usize {
    let lanes = 8 * S::TILES;
    let wide = product.width / (V * lanes) * (V * lanes);
    for column in (0..wide).step_by(V * lanes) {
        simd.run(
            #[inline(always)]
            || patch::<S, SIZE, R, V>(simd, product, sums, row, column),
        );
    }
    for column in (wide..product.width).step_by(lanes) {
        simd.run(
            #[inline(always)]
            || patch::<S, SIZE, R, 1>(simd, product, sums, row, column),
        );
    }
    R
}

pub(super) fn block_product<S: Simd, const SIZE: usize>(simd: S, product: &BlockProduct, sums: &mut [f32]) {
    let (mut row, count, roomy) = (0, sums.len() / product.width, S::REGISTERS >= 32);
    while row < count {
        row += match count - row {
            4 | 5 | 8 if roomy => rows::<S, SIZE, 4, 4>(simd, product, sums, row),
            6.. if roomy => rows::<S, SIZE, 6, 4>(simd, product, sums, row),
            4 | 5 | 8 => rows::<S, SIZE, 4, 2>(simd, product, sums, row),
            6.. => rows::<S, SIZE, 6, 2>(simd, product, sums, row),
            2.. => rows::<S, SIZE, 2, 4>(simd, product, sums, row),
            _ => rows::<S, SIZE, 1, 4>(simd, product, sums, row),
        };
    }
}
