//! The three ways in which blocks store signs.
//!
//! Each function gives a weight a byte that is empty but for its sign at [`SIGN_BIT`], ready to be joined to its level.

use super::EACH_BYTE;
use super::book::SIGN_BIT;
use crate::kernels::simd::{BitRun, Simd, array};

/// The signs that are stored for eight weights, in the types that leave the last one out.
pub(super) const STORED_SIGNS: usize = 7;

/// A group's signs, from a word that has one bit for each weight.
#[inline(always)]
pub(super) fn from_bits<S: Simd>(simd: S, bits: S::Ints) -> [S::Ints; 8] {
    array!(8, word => simd.spread(bits, 4 * word, SIGN_BIT))
}

/// A group's signs, from four runs of seven bits.
///
/// The quantiser makes an even number of each eight weights negative, so the eighth sign is the parity of the other
/// seven. Each run is given a byte, whose top bit is then free for it. The XOR of a byte's two nibbles has the parity
/// of the whole byte, and is short enough to be looked up by a byte shuffle.
#[inline(always)]
pub(super) fn from_sevens<S: Simd>(simd: S, runs: [BitRun<S::Ints>; 4]) -> [S::Ints; 8] {
    /// For each nibble, a byte's top bit if it has an odd number of ones.
    const PARITY: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let sevens = simd.pack(runs, STORED_SIGNS);
    let folded = simd.xor(sevens, simd.shift_right(sevens, 4));
    let eighths = simd.levels(PARITY, simd.field(folded, 0, 4, 0));
    from_bits(simd, simd.or(sevens, eighths))
}

/// The signs of four weights that all share one bit of a word.
///
/// The bit is moved to the top of the word, from where an arithmetic shift copies it into all the others.
#[inline(always)]
pub(super) fn shared<S: Simd>(simd: S, word: S::Ints, bit: usize) -> S::Ints {
    const TOP_BIT: usize = 31;
    let everywhere = simd.shift_right(simd.shift_left(word, TOP_BIT - bit), TOP_BIT);
    simd.and(everywhere, simd.splat(EACH_BYTE << SIGN_BIT))
}
