//! The types whose weights come from a codebook. Each function finds, for weight `i`, its entry, its sign and its scale.

use super::{bits, half_at};
use crate::DType;
use crate::codebook::Codebook;

fn level(dtype: DType, entry: usize, i: usize) -> f32 {
    Codebook::of(dtype).map_or(0.0, |codebook| codebook.weight(entry, i % codebook.width).into())
}

fn sign(bit: usize) -> f32 {
    if bit == 0 { 1.0 } else { -1.0 }
}

/// An even number of each eight weights are negative, so the last sign is not stored.
fn even_sign(seven: usize, i: usize) -> f32 {
    sign((seven | (seven.count_ones() as usize) << 7) >> (i % 8) & 1)
}

/// Scales are odd numbers.
fn odd(stored: usize) -> f32 {
    (2 * stored + 1) as f32
}

/// From a word with four times seven signs and then a scale.
fn signed_scale(word: &[u8], i: usize) -> f32 {
    odd(bits(word, 28, 4)) * even_sign(bits(word, i / 8 % 4 * 7, 7), i)
}

pub(super) fn iq3_s(block: &[u8; 110], out: &mut [f32; 256]) {
    *out = std::array::from_fn(|i| {
        let entry = usize::from(block[2 + i / 4]) | bits(&block[66..], i / 4, 1) << 8;
        let scale = half_at(block, 0) * odd(bits(&block[106..], i / 32 * 4, 4));
        scale * level(DType::IQ3_S, entry, i) * sign(bits(&block[74..], i, 1))
    });
}

pub(super) fn iq3_xxs(block: &[u8; 98], out: &mut [f32; 256]) {
    *out = std::array::from_fn(|i| {
        half_at(block, 0) / 4.0
            * signed_scale(&block[66 + i / 32 * 4..], i)
            * level(DType::IQ3_XXS, block[2 + i / 4].into(), i)
    });
}

pub(super) fn iq2_s(block: &[u8; 82], out: &mut [f32; 256]) {
    *out = std::array::from_fn(|i| {
        let entry = usize::from(block[2 + i / 8]) | bits(&block[66..], i / 8 * 2, 2) << 8;
        let scale = half_at(block, 0) / 8.0 * odd(bits(&block[74..], i / 16 * 4, 4));
        scale * level(DType::IQ2_S, entry, i) * sign(bits(&block[34..], i, 1))
    });
}

pub(super) fn iq2_xs(block: &[u8; 74], out: &mut [f32; 256]) {
    *out = std::array::from_fn(|i| {
        let eight = &block[2 + i / 8 * 2..];
        let scale = half_at(block, 0) / 8.0 * odd(bits(&block[66..], i / 16 * 4, 4));
        scale * level(DType::IQ2_XS, bits(eight, 0, 9), i) * even_sign(bits(eight, 9, 7), i)
    });
}

pub(super) fn iq2_xxs(block: &[u8; 66], out: &mut [f32; 256]) {
    *out = std::array::from_fn(|i| {
        let group = &block[2 + i / 32 * 8..];
        half_at(block, 0) / 8.0 * signed_scale(&group[4..], i) * level(DType::IQ2_XXS, group[i / 8 % 4].into(), i)
    });
}

fn shifted_ternary(entry: usize, down: usize, i: usize) -> f32 {
    (level(DType::IQ1_S, entry, i) - 16.0 + sign(down)) / 8.0
}

/// The block's own scale is spread over the top nibbles of its last four halves.
pub(super) fn iq1_m(block: &[u8; 56], out: &mut [f32; 256]) {
    let d = (0..4).map(|half| bits(&block[48..], 16 * half + 12, 4) << (4 * half)).sum::<usize>();
    let d = half::f16::from_bits(d as u16).to_f32();
    *out = std::array::from_fn(|i| {
        let high = bits(&block[32..], i / 8 * 4, 4);
        let scale = d * odd(bits(&block[48..], i / 64 * 16 + i / 16 % 4 * 3, 3));
        scale * shifted_ternary(usize::from(block[i / 8]) | (high & 7) << 8, high >> 3, i)
    });
}

pub(super) fn iq1_s(block: &[u8; 50], out: &mut [f32; 256]) {
    *out = std::array::from_fn(|i| {
        let high = &block[34 + i / 32 * 2..];
        let entry = usize::from(block[2 + i / 8]) | bits(high, i / 8 % 4 * 3, 3) << 8;
        half_at(block, 0) * odd(bits(high, 12, 3)) * shifted_ternary(entry, bits(high, 15, 1), i)
    });
}
