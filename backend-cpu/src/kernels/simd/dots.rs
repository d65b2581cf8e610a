//! The products of queries with keys that lie one after another, whose elements are `SIZE` bytes.
//!
//! A vector runs along a key, so each product ends in a sum across lanes. Four keys share that step. Every product is
//! summed in the same order, whichever queries and keys are beside it.

use std::ops::Range;

use bytemuck::Zeroable;

use super::{Simd, array, run, unrolled};
use crate::kernels::{Dots, KV_BLOCK};

/// The keys that meet some queries together.
const KEYS: usize = 4;
/// The keys that all queries pass by before the next are begun, in bytes: half of a small L1 cache.
const STRETCH_BYTES: usize = 16 << 10;
const LINE_BYTES: usize = 64;

/// `R` queries against the four keys from the `first` on. The last key stands in for any beyond it.
#[inline(always)]
fn patch<S: Simd, const SIZE: usize, const R: usize>(
    simd: S,
    dots: &Dots,
    queries: &[&[[f32; 8]]; R],
    first: usize,
) -> [[S::Floats; KEYS]; R] {
    let eights = dots.width / 8;
    let keys: [&[[[u8; SIZE]; 8]]; KEYS] = unrolled!([0, 1, 2, 3], at => {
        let start = (first + at).min(dots.count - 1) * dots.key_stride * SIZE;
        &dots.keys[start..].as_chunks().0.as_chunks().0[..eights]
    });
    let mut sums = [[S::Floats::zeroed(); KEYS]; R];
    for step in 0..eights / S::TILES {
        let start = step * S::TILES;
        let factors: [S::Floats; R] = array!(R, row => bytemuck::pod_read_unaligned(bytemuck::cast_slice(&queries[row][start..start + S::TILES])));
        unrolled!([0, 1, 2, 3], at => {
            let bytes = bytemuck::cast_slice(&keys[at][start..start + S::TILES]);
            let values = if SIZE == 2 { simd.load_halves(bytes) } else { bytemuck::pod_read_unaligned(bytes) };
            for (row, sums) in sums.iter_mut().enumerate() {
                sums[at] = simd.mul_add(factors[row], values, sums[at]);
            }
            // Of 16 registers only one is left for a key, so the next must not be loaded early.
            for sums in &mut sums {
                sums[at] = bytemuck::cast(simd.settled(bytemuck::cast(sums[at])));
            }
        });
    }
    sums
}

/// `R` queries from `row` on, against some keys. It returns `R`.
#[inline(always)]
fn rows<S: Simd, const SIZE: usize, const R: usize>(
    simd: S,
    dots: &Dots,
    row: usize,
    keys: Range<usize>,
    scores: &mut [[f32; KV_BLOCK]],
) -> usize {
    // Each query requests its share of what follows the keys, so that memory is busy all the while.
    let key_bytes = dots.key_stride * SIZE;
    let lines = (KEYS * key_bytes).div_ceil(LINE_BYTES);
    let own_lines = row * lines / scores.len()..(row + R) * lines / scores.len();
    let mut queries = [&[][..]; R];
    for (at, query) in queries.iter_mut().enumerate() {
        *query = &dots.queries[(row + at) * dots.width..].as_chunks().0[..dots.width / 8];
    }
    let scores = &mut scores[row..][..R];
    for four in keys.start / KEYS..keys.end.div_ceil(KEYS) {
        let first = four * KEYS;
        let ahead = dots.keys.as_ptr().wrapping_add((dots.count + first) * key_bytes);
        for line in own_lines.clone() {
            simd.prefetch(ahead.wrapping_add(line * LINE_BYTES));
        }
        let sums = patch::<S, SIZE, R>(simd, dots, &queries, first);
        for (at, &sums) in sums.iter().enumerate() {
            scores[at].as_chunks_mut().0[four] = simd.totals(sums);
        }
    }
    R
}

pub(super) fn dots<S: Simd, const SIZE: usize>(simd: S, dots: &Dots, scores: &mut [[f32; KV_BLOCK]]) {
    let is_roomy = S::REGISTERS >= 32;
    let stretch = (STRETCH_BYTES / (dots.width * SIZE)).max(1).next_multiple_of(KEYS);
    for first in (0..dots.count).step_by(stretch) {
        let mut row = 0;
        while row < scores.len() {
            let keys = first..dots.count.min(first + stretch);
            row += match scores.len() - row {
                4 | 8 if is_roomy => run!(simd, rows::<S, SIZE, 4>(simd, dots, row, keys, scores)),
                6.. if is_roomy => run!(simd, rows::<S, SIZE, 6>(simd, dots, row, keys, scores)),
                1 => run!(simd, rows::<S, SIZE, 1>(simd, dots, row, keys, scores)),
                2 | 4 => run!(simd, rows::<S, SIZE, 2>(simd, dots, row, keys, scores)),
                _ => run!(simd, rows::<S, SIZE, 3>(simd, dots, row, keys, scores)),
            };
        }
    }
}
