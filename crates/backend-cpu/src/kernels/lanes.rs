//! Element-wise kernels, in plain Rust that the compiler vectorises. Each level inlines them with its own features.

use std::f32::consts::LOG2_E;

use super::{KV_BLOCK, Softmax};
use crate::activations::{Block32, Block256, Format};

/// Adding 1.5 × 2²³ rounds a small float to the nearest integer and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

/// Folds in eight independent lanes, since the compiler may not reorder float arithmetic itself.
#[inline(always)]
fn fold(values: &[f32; KV_BLOCK], combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (eights, _) = values.as_chunks::<8>();
    let mut lanes = eights[0];
    for eight in &eights[1..] {
        for lane in 0..8 {
            lanes[lane] = combine(lanes[lane], eight[lane]);
        }
    }
    let four: [f32; 4] = std::array::from_fn(|lane| combine(lanes[lane], lanes[lane + 4]));
    combine(combine(four[0], four[2]), combine(four[1], four[3]))
}

/// `eˣ` for `x ≤ 0`, as `2ⁿ × 2ᶠ`. Below 2⁻⁶⁴ it gives 0, which keeps slow subnormals out of what follows.
#[inline(always)]
fn exp_of_negative(x: f32) -> f32 {
    // Taylor's coefficients of 2ᶠ, (ln 2)ᵏ / k!: within 2 × 10⁻⁷ for |f| ≤ ½.
    const COEFFICIENTS: [f32; 6] =
        [1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0];
    let power = x * LOG2_E;
    let rounded = power + ROUNDER;
    let fraction = power - (rounded - ROUNDER);
    let mantissa = COEFFICIENTS.iter().fold(1.540_353e-4, |sum, coefficient| sum * fraction + coefficient);
    let result = f32::from_bits(mantissa.to_bits().wrapping_add(rounded.to_bits() << 23));
    if power < -64.0 { 0.0 } else { result }
}

/// Rounds to 8 bits, and returns the scale.
#[inline(always)]
fn round_block<const N: usize>(input: &[f32; N], quants: &mut [i8; N]) -> f32 {
    let largest = f32::from_bits(input.iter().map(|value| value.abs().to_bits()).fold(0, u32::max));
    let inverse = if largest > 1e-30 { 127.0 / largest } else { 0.0 };
    for (quant, value) in quants.iter_mut().zip(input) {
        *quant = (value * inverse + ROUNDER).to_bits() as i8;
    }
    largest / 127.0
}

#[inline(always)]
fn sum<const N: usize>(quants: &[i8; N]) -> i16 {
    // Summed as unsigned bytes, for which there is one instruction.
    (quants.iter().map(|&quant| u32::from(quant as u8 ^ 0x80)).sum::<u32>() as i16).wrapping_sub(128 * N as i16)
}

#[inline(always)]
pub(super) fn encode(format: Format, input: &[f32], out: &mut [u32]) {
    match format {
        Format::Float => out.copy_from_slice(bytemuck::cast_slice(input)),
        Format::Blocks32 => {
            for (input, block) in input.as_chunks().0.iter().zip(bytemuck::cast_slice_mut::<_, Block32>(out)) {
                block.scale = round_block(input, &mut block.quants);
                block.sum = sum(&block.quants).into();
            }
        }
        Format::Blocks256 => {
            for (input, block) in input.as_chunks().0.iter().zip(bytemuck::cast_slice_mut::<_, Block256>(out)) {
                block.scale = round_block(input, &mut block.quants);
                for (total, sixteen) in block.sums_of_16.iter_mut().zip(block.quants.as_chunks::<16>().0) {
                    *total = sum(sixteen);
                }
                block.sums_of_32 = std::array::from_fn(|at| block.sums_of_16[2 * at] + block.sums_of_16[2 * at + 1]);
            }
        }
    }
}

#[inline(always)]
pub(super) fn gate(gate: &mut [f32], up: &[f32]) {
    for (gate, up) in gate.iter_mut().zip(up) {
        let decayed = exp_of_negative(-gate.abs());
        *gate = *gate * up * if *gate < 0.0 { decayed } else { 1.0 } / (1.0 + decayed);
    }
}

#[inline(always)]
pub(super) fn add_scaled(sum: &mut [f32], scale: f32, term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += scale * term);
}

#[inline(always)]
pub(super) fn softmax_step(scores: &mut [[f32; KV_BLOCK]], running: &mut [Softmax], sums: &mut [f32]) {
    let width = sums.len() / running.len();
    for ((scores, running), sums) in scores.iter_mut().zip(running).zip(sums.chunks_exact_mut(width)) {
        let max = fold(scores, larger);
        if max > running.max {
            let correction = exp_of_negative(running.max - max);
            sums.iter_mut().for_each(|sum| *sum *= correction);
            *running = Softmax { max, sum: running.sum * correction };
        }
        for score in scores.iter_mut() {
            *score = exp_of_negative(*score - running.max);
        }
        running.sum += fold(scores, |a, b| a + b);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_as_good_as_its_argument() {
        for step in 0..44_000 {
            let x = step as f32 * -1e-3;
            let error = (f64::from(super::exp_of_negative(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 3e-7 + 1e-7 * f64::from(-x), "exp({x}) is off by {error:e}");
        }
        assert_eq!(super::exp_of_negative(f32::NEG_INFINITY), 0.0);
    }
}
