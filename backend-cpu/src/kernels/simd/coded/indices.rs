//! Gathering codebook indices from a block.

use super::HALF_WORD;
use crate::kernels::simd::Simd;

/// Four consecutive indices, of 16 bits each.
///
/// Blocks keep the low bytes of four indices in one word. Masking it leaves every second byte at the foot of a
/// half-word, with no shuffle, which is why the indices pair up as they do. With the lowest bits on the right:
///
/// ```text
/// lows   | 3 | 2 | 1 | 0 |
/// even   |     2 |     0 |
/// odd    |     3 |     1 |
/// ```
pub(super) struct Indices<S: Simd> {
    /// Index 0 in the low half, and index 2 in the high half.
    pub(super) even: S::Ints,
    /// Index 1 in the low half, and index 3 in the high half.
    pub(super) odd: S::Ints,
}

/// Where four indices have the bits that do not fit in their low bytes.
pub(super) struct HighBits<S: Simd> {
    pub(super) word: S::Ints,
    /// The bit of `word` at which those of the first index start.
    pub(super) from: usize,
    /// How many each index has.
    pub(super) count: usize,
    /// The distance in bits from those of one index to those of the next.
    pub(super) step: usize,
}

impl<S: Simd> Indices<S> {
    /// Indices of eight bits, which are the four bytes of a word.
    #[inline(always)]
    pub(super) fn of_bytes(simd: S, bytes: S::Ints) -> Self {
        Self { even: low_bytes(simd, bytes, 0), odd: low_bytes(simd, bytes, 1) }
    }

    /// Longer indices, whose low eight bits are the four bytes of `lows`.
    #[inline(always)]
    pub(super) fn joined(simd: S, lows: S::Ints, highs: HighBits<S>) -> Self {
        Self { even: joined_pair(simd, lows, &highs, 0), odd: joined_pair(simd, lows, &highs, 1) }
    }
}

/// Bytes `first` and `first + 2` of a word, each alone in a half.
#[inline(always)]
fn low_bytes<S: Simd>(simd: S, word: S::Ints, first: usize) -> S::Ints {
    simd.and(simd.shift_right(word, 8 * first), simd.splat(0x00ff_00ff))
}

/// Indices `first` and `first + 2`, each with its high bits above its low byte.
#[inline(always)]
fn joined_pair<S: Simd>(simd: S, lows: S::Ints, highs: &HighBits<S>, first: usize) -> S::Ints {
    let second = first + 2;
    let of_first = simd.bits(highs.word, highs.from + first * highs.step, highs.count, 8);
    let of_second = simd.bits(highs.word, highs.from + second * highs.step, highs.count, HALF_WORD + 8);
    let high_bits = simd.or(of_first, of_second);
    simd.or(low_bytes(simd, lows, first), high_bits)
}
