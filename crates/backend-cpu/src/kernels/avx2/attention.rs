//! The product of some rows of floats with one block of the KV cache, whose elements are `SIZE` bytes.

use std::arch::x86_64::*;

use crate::kernels::{BlockProduct, KV_BLOCK};

/// `R` rows by `V` vectors of sums, held in registers while the whole block passes.
#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
fn patch<const SIZE: usize, const R: usize, const V: usize>(
    product: &BlockProduct,
    sums: &mut [f32],
    row: usize,
    column: usize,
) {
    let (width, stride) = (product.width, product.factor_stride);
    let depth = product.block.len() / (width * SIZE);
    let factors = product.factors[row * stride..][..(R - 1) * stride + depth].as_ptr();
    assert!(column + 8 * V <= width);
    let place = |r: usize, v: usize| (row + r) * width + column + 8 * v;
    let mut held = [[_mm256_setzero_ps(); V]; R];
    for (r, held) in held.iter_mut().enumerate() {
        for (v, held) in held.iter_mut().enumerate() {
            *held = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&sums[place(r, v)..][..8]));
        }
    }
    let next_block = KV_BLOCK * stride.max(width).max(KV_BLOCK) * SIZE;
    for k in 0..depth {
        // SAFETY: row `k` is in the block, the assertion keeps `V` vectors within that row, and `factors` was sliced
        // to hold `depth` floats for each of `R` rows.
        unsafe {
            let stored = product.block.as_ptr().add((k * width + column) * SIZE);
            _mm_prefetch::<_MM_HINT_T1>(stored.wrapping_add(next_block).cast());
            let mut values = [_mm256_setzero_ps(); V];
            for (v, value) in values.iter_mut().enumerate() {
                let at = stored.add(8 * v * SIZE);
                *value =
                    if SIZE == 2 { _mm256_cvtph_ps(_mm_loadu_si128(at.cast())) } else { _mm256_loadu_ps(at.cast()) };
            }
            for (r, held) in held.iter_mut().enumerate() {
                let factor = _mm256_set1_ps(*factors.add(r * stride + k));
                for (held, &value) in held.iter_mut().zip(&values) {
                    *held = _mm256_fmadd_ps(factor, value, *held);
                }
            }
        }
    }
    for (r, held) in held.iter().enumerate() {
        for (v, &held) in held.iter().enumerate() {
            sums[place(r, v)..][..8].copy_from_slice(&bytemuck::cast::<_, [f32; 8]>(held));
        }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn rows<const SIZE: usize, const R: usize, const V: usize>(
    product: &BlockProduct,
    sums: &mut [f32],
    row: usize,
) -> usize {
    let wide = product.width / (8 * V) * (8 * V);
    for column in (0..wide).step_by(8 * V) {
        patch::<SIZE, R, V>(product, sums, row, column);
    }
    for column in (wide..product.width).step_by(8) {
        patch::<SIZE, R, 1>(product, sums, row, column);
    }
    R
}

#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn block_product<const SIZE: usize>(product: &BlockProduct, sums: &mut [f32]) {
    let (mut row, count) = (0, sums.len() / product.width);
    while row < count {
        row += match count - row {
            4 | 5 | 8 => rows::<SIZE, 4, 2>(product, sums, row),
            6.. => rows::<SIZE, 6, 2>(product, sums, row),
            2.. => rows::<SIZE, 2, 4>(product, sums, row),
            _ => rows::<SIZE, 1, 8>(product, sums, row),
        };
    }
}
