//! Element-wise kernels, in plain Rust that the compiler vectorises. Each level inlines them with its own features.

use std::f32::consts::LOG2_E;

use hotseat_backend_api::op::{Gating, RopePairs};

use super::format::{Block16, Block32, Block256, Format, Order};
use super::{ChannelDecay, KV_BLOCK, Softmax};

/// Adding 1.5 × 2²³ rounds a small float to the nearest integer and leaves it in the low bits.
const ROUNDER: f32 = 12_582_912.0;

/// How far a score may pass its row's reference before that is raised. The weights then stay below e⁸, and most
/// blocks need no search for their maximum.
const SLACK: f32 = 8.0;

/// `a × b + c`, in one instruction where there is one.
#[inline(always)]
fn mul_add<const FUSED: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FUSED { a.mul_add(b, c) } else { a * b + c }
}

/// `eˣ` for `x` up to [`SLACK`], as `2ⁿ × 2ᶠ`. Below 2⁻⁶⁴ it gives 0, which keeps slow subnormals out of what follows.
#[inline(always)]
fn exp<const FUSED: bool>(x: f32) -> f32 {
    // Taylor's coefficients of 2ᶠ, (ln 2)ᵏ / k!: within 2 × 10⁻⁷ for |f| ≤ ½.
    const COEFFICIENTS: [f32; 6] =
        [1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0];
    let power = x * LOG2_E;
    let rounded = power + ROUNDER;
    let fraction = power - (rounded - ROUNDER);
    let mantissa =
        COEFFICIENTS.iter().fold(1.540_353e-4, |sum, &coefficient| mul_add::<FUSED>(sum, fraction, coefficient));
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
        Format::Blocks16 => {
            for (input, block) in input.as_chunks().0.iter().zip(bytemuck::cast_slice_mut::<_, Block16>(out)) {
                block.scale = round_block(input, &mut block.quants);
                block.correction = -i32::from(Block16::OFFSET) * i32::from(sum(&block.quants));
            }
        }
        Format::Blocks32 => encode_32(input, out),
        Format::ForCrumbs => {
            encode_32(input, out);
            for block in bytemuck::cast_slice_mut::<_, Block32>(out) {
                for sixteen in block.quants.as_chunks_mut().0 {
                    reorder(sixteen, Format::CRUMBS);
                }
            }
        }
        Format::Blocks256 => encode_256(input, Format::NATURAL, out),
        Format::ForEights => encode_256(input, Format::EIGHTS, out),
        Format::ForFours => encode_256(input, Format::FOURS, out),
    }
}

#[inline(always)]
fn encode_32(input: &[f32], out: &mut [u32]) {
    for (input, block) in input.as_chunks().0.iter().zip(bytemuck::cast_slice_mut::<_, Block32>(out)) {
        block.scale = round_block(input, &mut block.quants);
        block.correction = -128 * i32::from(sum(&block.quants));
    }
}

#[inline(always)]
fn reorder(sixteen: &mut [i8; 16], order: Order) {
    let natural = *sixteen;
    for (quant, from) in sixteen.iter_mut().zip(order) {
        *quant = natural[from];
    }
}

#[inline(always)]
fn encode_256(input: &[f32], order: Order, out: &mut [u32]) {
    for (input, block) in input.as_chunks().0.iter().zip(bytemuck::cast_slice_mut::<_, Block256>(out)) {
        block.scale = round_block(input, &mut block.quants);
        for (total, sixteen) in block.sums_of_16.iter_mut().zip(block.quants.as_chunks_mut::<16>().0) {
            *total = sum(sixteen);
            reorder(sixteen, order);
        }
        block.sums_of_32 = std::array::from_fn(|at| block.sums_of_16[2 * at] + block.sums_of_16[2 * at + 1]);
    }
}

#[inline(always)]
pub(super) fn stream(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0, |sum, byte| sum ^ byte)
}

#[inline(always)]
fn sigmoid<const FUSED: bool>(x: f32) -> f32 {
    let decayed = exp::<FUSED>(-x.abs());
    (if x < 0.0 { decayed } else { 1.0 }) / (1.0 + decayed)
}

#[inline(always)]
pub(super) fn gate<const FUSED: bool>(gating: Gating, gate: &mut [f32], up: &[f32]) {
    let Gating { slope, limit, shift, times_gate, cubic, .. } = gating;
    // Comparisons, unlike `min`, let a NaN through to where it is reported.
    let at_most = |value: f32| if value > limit { limit } else { value };
    for (gate, &up) in gate.iter_mut().zip(up) {
        let (held, up) = (at_most(*gate), -at_most(-at_most(up)) + shift);
        let steepening = if cubic == 0.0 { 1.0 } else { mul_add::<FUSED>(cubic * held, held, 1.0) };
        *gate = sigmoid::<FUSED>(slope * held * steepening) * up * if times_gate { held } else { 1.0 };
    }
}

#[inline(always)]
pub(super) fn add_gated<const FUSED: bool>(sum: &mut [f32], scale: f32, gates: &[f32], term: &[f32]) {
    for ((sum, &gate), &term) in sum.iter_mut().zip(gates).zip(term) {
        *sum = mul_add::<FUSED>(sigmoid::<FUSED>(gate), scale * term, *sum);
    }
}

/// `tanh(x)` is `(1 − e⁻²ˣ) / (1 + e⁻²ˣ)`, and odd.
#[inline(always)]
pub(super) fn soft_cap<const FUSED: bool>(values: &mut [f32], cap: f32) {
    let factor = -2.0 / cap;
    for value in values {
        let decayed = exp::<FUSED>(factor * value.abs());
        *value = (cap * ((1.0 - decayed) / (1.0 + decayed))).copysign(*value);
    }
}

#[inline(always)]
pub(super) fn channels_kept<const FUSED: bool>(decay: &ChannelDecay, kept: &mut [f32]) {
    let ChannelDecay { gates, biases, rate, least_log } = *decay;
    for ((kept, gate), bias) in kept.iter_mut().zip(gates).zip(biases) {
        *kept = exp::<FUSED>(least_log * sigmoid::<FUSED>(rate * (gate + bias)));
    }
}

#[inline(always)]
pub(super) fn rank<const FUSED: bool>(
    matches: &[[f32; KV_BLOCK]],
    weights: Option<&[f32]>,
    ranks: &mut [i32; KV_BLOCK],
) {
    let mut scores = [0.0; KV_BLOCK];
    for (head, matches) in matches.iter().enumerate() {
        let weight = weights.map_or(1.0, |weights| weights[head]);
        for (score, &matched) in scores.iter_mut().zip(matches) {
            *score = mul_add::<FUSED>(weight, if matched > 0.0 { matched } else { 0.0 }, *score);
        }
    }
    for (rank, score) in ranks.iter_mut().zip(&scores) {
        // Adding zero turns −0 into 0, so that the two tie.
        *rank = ordered(score + 0.0);
    }
}

#[inline(always)]
pub(super) fn convolve<'a, const FUSED: bool>(input_of: &dyn Fn(usize) -> &'a [f32], weight: &[f32], out: &mut [f32]) {
    out.fill(0.0);
    for (tap, weight) in weight.chunks_exact(out.len()).enumerate() {
        for ((sum, &input), &weight) in out.iter_mut().zip(input_of(tap)).zip(weight) {
            *sum = mul_add::<FUSED>(input, weight, *sum);
        }
    }
    for sum in out {
        *sum *= sigmoid::<FUSED>(*sum);
    }
}

#[inline(always)]
pub(super) fn scale(row: &mut [f32], factor: f32) {
    row.iter_mut().for_each(|value| *value *= factor);
}

#[inline(always)]
pub(super) fn add_scaled(sum: &mut [f32], scale: f32, term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += scale * term);
}

#[inline(always)]
pub(super) fn fade_and_add_outer<const FUSED: bool>(matrix: &mut [f32], kept: f32, column: &[f32], row: &[f32]) {
    for (values, &factor) in matrix.chunks_exact_mut(row.len()).zip(column) {
        for (value, &term) in values.iter_mut().zip(row) {
            *value = mul_add::<FUSED>(factor, term, kept * *value);
        }
    }
}

#[inline(always)]
pub(super) fn fade_rows_and_add_outer<const FUSED: bool>(
    matrix: &mut [f32],
    kept: &[f32],
    column: &[f32],
    row: &[f32],
) {
    for ((values, &kept), &factor) in matrix.chunks_exact_mut(row.len()).zip(kept).zip(column) {
        for (value, &term) in values.iter_mut().zip(row) {
            *value = mul_add::<FUSED>(factor, term, kept * *value);
        }
    }
}

#[inline(always)]
pub(super) fn softmax_step<const FUSED: bool>(
    scores: &mut [[f32; KV_BLOCK]],
    running: &mut [Softmax],
    sums: &mut [f32],
) {
    let width = sums.len() / running.len();
    for ((scores, running), sums) in scores.iter_mut().zip(running).zip(sums.chunks_exact_mut(width)) {
        let limit = running.reference + SLACK;
        if scores.iter().fold(false, |any, &score| any | (score > limit)) {
            let reference = from_ordered(scores.iter().map(|&score| ordered(score)).fold(i32::MIN, i32::max));
            let correction = exp::<FUSED>(running.reference - reference);
            sums.iter_mut().for_each(|sum| *sum *= correction);
            *running = Softmax { reference, totals: running.totals.map(|total| total * correction) };
        }
        let reference = running.reference;
        for score in scores.iter_mut() {
            *score = exp::<FUSED>(*score - reference);
        }
        let [a, b, c, d]: &[[f32; 16]; 4] = bytemuck::cast_ref(scores);
        running.totals = std::array::from_fn(|lane| running.totals[lane] + ((a[lane] + b[lane]) + (c[lane] + d[lane])));
    }
}

/// An integer that orders as the float does, so that a maximum may be taken in any order.
#[inline(always)]
fn ordered(value: f32) -> i32 {
    let bits = value.to_bits() as i32;
    bits ^ (bits >> 31 & i32::MAX)
}

#[inline(always)]
fn from_ordered(key: i32) -> f32 {
    f32::from_bits(ordered(f32::from_bits(key as u32)) as u32)
}

#[inline(always)]
pub(super) fn rotate(head: &[f32], rotation: &[f32], pairs: RopePairs, scale: f32, out: &mut [f32]) {
    let ((cosines, sines), (turned, rest)) = (rotation.split_at(rotation.len() / 2), out.split_at_mut(rotation.len()));
    let turn = |a: f32, b: f32, (cos, sin): (&f32, &f32)| [scale * (a * cos - b * sin), scale * (a * sin + b * cos)];
    let angles = cosines.iter().zip(sines);
    if pairs == RopePairs::Adjacent {
        for ((out, &[a, b]), angle) in turned.as_chunks_mut().0.iter_mut().zip(head.as_chunks().0).zip(angles) {
            *out = turn(a, b, angle);
        }
    } else {
        let (firsts, seconds) = turned.split_at_mut(sines.len());
        for (((first, second), (&a, &b)), angle) in
            firsts.iter_mut().zip(seconds).zip(head.iter().zip(&head[sines.len()..])).zip(angles)
        {
            [*first, *second] = turn(a, b, angle);
        }
    }
    rest.iter_mut().zip(&head[rotation.len()..]).for_each(|(out, value)| *out = scale * value);
}

/// `out = scale × quants`, for a block of the KV cache: 32 neighbours share a scale, down a column or along a row.
#[inline(always)]
pub(super) fn widen(quants: &[i8], scales: &[f32], by_column: bool, out: &mut [f32]) {
    if by_column {
        let groups = quants
            .chunks_exact(32 * KV_BLOCK)
            .zip(out.chunks_exact_mut(32 * KV_BLOCK))
            .zip(scales.as_chunks::<KV_BLOCK>().0);
        for ((quants, out), scales) in groups {
            for (quants, out) in quants.as_chunks::<KV_BLOCK>().0.iter().zip(out.as_chunks_mut::<KV_BLOCK>().0) {
                *out = std::array::from_fn(|at| scales[at] * f32::from(quants[at]));
            }
        }
    } else {
        for ((quants, out), scale) in quants.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<32>().0).zip(scales) {
            *out = std::array::from_fn(|at| scale * f32::from(quants[at]));
        }
    }
}

/// The same for quants of four bits, offset by 8. Of 32 neighbours, the first 16 are low nibbles and the rest high ones.
#[inline(always)]
pub(super) fn widen_nibbles(quants: &[u8], scales: &[f32], by_column: bool, out: &mut [f32]) {
    let level = |nibble: u8| (i32::from(nibble) - 8) as f32;
    if by_column {
        let groups = quants.as_chunks::<KV_BLOCK>().0.as_chunks::<16>().0;
        let outs = out.as_chunks_mut::<KV_BLOCK>().0.as_chunks_mut::<16>().0.as_chunks_mut::<2>().0;
        for ((rows, [lows, highs]), scales) in groups.iter().zip(outs).zip(scales.as_chunks::<KV_BLOCK>().0) {
            for ((bytes, lows), highs) in rows.iter().zip(lows).zip(highs) {
                for at in 0..KV_BLOCK {
                    lows[at] = scales[at] * level(bytes[at] & 15);
                    highs[at] = scales[at] * level(bytes[at] >> 4);
                }
            }
        }
    } else {
        let outs = out.as_chunks_mut::<16>().0.as_chunks_mut::<2>().0;
        for ((&bytes, [lows, highs]), &scale) in quants.as_chunks::<16>().0.iter().zip(outs).zip(scales) {
            for at in 0..16 {
                lows[at] = scale * level(bytes[at] & 15);
                highs[at] = scale * level(bytes[at] >> 4);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn exp_is_as_good_as_its_argument() {
        for step in -8000..44_000 {
            let x = step as f32 * -1e-3;
            let error = (f64::from(super::exp::<false>(x)) / f64::from(x).exp() - 1.0).abs();
            assert!(error < 3e-7 + 1e-7 * f64::from(x.abs()), "exp({x}) is off by {error:e}");
        }
        assert_eq!(super::exp::<false>(f32::NEG_INFINITY), 0.0);
    }
}
