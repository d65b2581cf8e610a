//! The IQ3 types. An entry has four weights, so a group has eight indices, and one scale.
//!
//! The drawings have ggml's names for the fields. Words are counted from the end of `d`, and bits from the lowest.

use hotseat_backend_api::DType;

use super::book::{Book, SignRule};
use super::indices::{HighBits, Indices};
use super::scales::ScaleFormat;
use super::signs::{self, STORED_SIGNS};
use crate::kernels::simd::super_blocks::{Header, SuperBlock};
use crate::kernels::simd::{BitRun, Block, Quants, Simd, array};

const SCALE_BITS: usize = 4;

static IQ3_S: Book<512> = Book::new(DType::IQ3_S, SignRule::Negates { offset: Iq3S::OFFSET });
static IQ3_XXS: Book<256> = Book::new(DType::IQ3_XXS, SignRule::Negates { offset: Iq3Xxs::OFFSET });

/// Indices of nine bits, and a sign bit for every weight.
///
/// ```text
/// byte   0   2                    66                74               106               110
///        | d | qs: index lows     | qh: index highs | signs          | scales          |
///        |   | 64 × 8 bits        | 64 × 1 bit      | 256 × 1 bit    | 8 × 4 bits      |
/// word       0                    16                18               26
/// ```
pub(in crate::kernels::simd) struct Iq3S;

impl Iq3S {
    // The first word of each field.
    const INDEX_LOWS: usize = 0;
    const INDEX_HIGHS: usize = 16;
    const SIGNS: usize = 18;
    const SCALES: usize = 26;

    /// The power of two above the largest level, 15.
    const OFFSET: u8 = 16;

    /// The four indices of one half of a group. `highs` is the word in which the group has its byte of high bits.
    #[inline(always)]
    fn indices<S: Simd>(simd: S, block: Block, highs: S::Ints, group: usize, half: usize) -> Indices<S> {
        let lows = simd.word_after_half(block, Self::INDEX_LOWS + 2 * group + half);
        let from = group % 4 * 8 + half * 4;
        Indices::joined(simd, lows, HighBits { word: highs, from, count: 1, step: 1 })
    }
}

impl SuperBlock for Iq3S {
    const DTYPE: DType = DType::IQ3_S;
    const SPAN: usize = 32;
    const QUANTS: Quants = Quants::Offset(Self::OFFSET);

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        let d = simd.halves_at(block, 0);
        let word = simd.word_after_half(block, Self::SCALES);
        let stored = array!(8, group => BitRun { word, from: group * SCALE_BITS });
        ScaleFormat { bits: SCALE_BITS, divisor: 1.0 }.header(simd, d, stored)
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8] {
        let highs = simd.word_after_half(block, Self::INDEX_HIGHS + group / 4);
        let first_half = Self::indices(simd, block, highs, group, 0);
        let second_half = Self::indices(simd, block, highs, group, 1);
        let signs = signs::from_bits(simd, simd.word_after_half(block, Self::SIGNS + group));
        IQ3_S.quants_by_fours(simd, first_half, second_half, signs)
    }
}

/// Indices of eight bits, and one word for each group's signs and scale.
///
/// ```text
/// byte   0   2                    66                          98
///        | d | qs: indices        | qs: signs and scales      |
///        |   | 64 × 8 bits        | 8 × 32 bits               |
/// word       0                    16
///
/// bit                  0         7         14        21        28      32
/// signs and a scale    | 7 signs | 7 signs | 7 signs | 7 signs | scale |
/// ```
pub(in crate::kernels::simd) struct Iq3Xxs;

impl Iq3Xxs {
    // The first word of each field.
    const INDICES: usize = 0;
    const SIGNS_AND_SCALES: usize = 16;

    /// The bit at which the scale follows the signs.
    const SCALE_FROM: usize = 4 * STORED_SIGNS;
    /// The power of two above the largest level, 62.
    const OFFSET: u8 = 64;
}

impl SuperBlock for Iq3Xxs {
    const DTYPE: DType = DType::IQ3_XXS;
    const SPAN: usize = 32;
    const QUANTS: Quants = Quants::Offset(Self::OFFSET);

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        let d = simd.halves_at(block, 0);
        let stored = array!(8, group => {
            let word = simd.word_after_half(block, Self::SIGNS_AND_SCALES + group);
            BitRun { word, from: Self::SCALE_FROM }
        });
        ScaleFormat { bits: SCALE_BITS, divisor: 4.0 }.header(simd, d, stored)
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8] {
        let first_word = Self::INDICES + 2 * group;
        let first_half = Indices::of_bytes(simd, simd.word_after_half(block, first_word));
        let second_half = Indices::of_bytes(simd, simd.word_after_half(block, first_word + 1));
        let word = simd.word_after_half(block, Self::SIGNS_AND_SCALES + group);
        let signs = signs::from_sevens(simd, array!(4, run => BitRun { word, from: run * STORED_SIGNS }));
        IQ3_XXS.quants_by_fours(simd, first_half, second_half, signs)
    }
}
