//! From indices and signs to quants, by two look-ups.
//!
//! The first finds an index's entry. An entry takes only 16 bits, because it holds each level as its number among the
//! codebook's few levels. So one look-up fetches two entries for every row.
//!
//! The second finds a weight's quant. Its level's number and its sign make a 4-bit *key*, and a table of 16 bytes is
//! looked up for a whole vector by one byte shuffle. That applies the level, the sign and the offset at once.
//!
//! ```text
//! bit     3      2   1   0
//! key   | sign |   level   |
//! ```

use hotseat_backend_api::DType;
use hotseat_backend_api::codebook::Codebook;

use super::HALF_WORD;
use super::indices::Indices;
use crate::kernels::simd::{Simd, Table, array};

/// Where the sign is in a key.
pub(super) const SIGN_BIT: usize = 3;

/// What a sign does to a level.
#[derive(Clone, Copy)]
pub(super) enum SignRule {
    /// The quant is `offset + level`, or `offset − level` if the sign is set. The offset keeps it unsigned.
    Negates { offset: u8 },
    /// The quant is `level + 1`, or `level − 1` if the sign is set. The levels include their offset.
    Nudges,
}

/// A codebook of `N` entries, as the tables of the two look-ups.
pub(super) struct Book<const N: usize> {
    entries: Table<N>,
    quant_of_key: [u8; 16],
    /// The bits that an entry has for each weight: 2 if it has eight weights, and 4 if it has four.
    weight_bits: usize,
}

impl<const N: usize> Book<N> {
    pub(super) const fn new(dtype: DType, rule: SignRule) -> Self {
        let codebook = Codebook::of(dtype).expect("the type has a codebook");
        let mut quant_of_key = [0; 16];
        let mut number = 0;
        while number < codebook.levels.len() {
            let level = codebook.levels[number];
            let with_sign = number | 1 << SIGN_BIT;
            match rule {
                SignRule::Negates { offset } => {
                    quant_of_key[number] = offset + level;
                    quant_of_key[with_sign] = offset - level;
                }
                SignRule::Nudges => {
                    quant_of_key[number] = level + 1;
                    quant_of_key[with_sign] = level - 1;
                }
            }
            number += 1;
        }
        let entries = *codebook.entries.first_chunk().expect("the codebook has N entries");
        Self { entries: Table { entries }, quant_of_key, weight_bits: u16::BITS as usize / codebook.width }
    }

    /// A group's quants, from four entries of eight weights each. `signs` has each weight's sign as its key wants it.
    #[inline(always)]
    pub(super) fn quants_by_eights<S: Simd>(&self, simd: S, indices: Indices<S>, signs: [S::Ints; 8]) -> [S::Ints; 8] {
        /// These codebooks have three levels.
        const LEVEL_BITS: usize = 2;
        let entries = self.look_up(simd, indices);
        array!(8, word => {
            // An entry fills two words: the first from the low nibbles of its bytes, and the second from the high ones.
            let levels = simd.field(entries[word / 2], word % 2 * 4, LEVEL_BITS, 0);
            simd.levels(self.quant_of_key, simd.or(levels, signs[word]))
        })
    }

    /// A group's quants, from eight entries of four weights each: those of its first half, and those of its second.
    #[inline(always)]
    pub(super) fn quants_by_fours<S: Simd>(
        &self,
        simd: S,
        first_half: Indices<S>,
        second_half: Indices<S>,
        signs: [S::Ints; 8],
    ) -> [S::Ints; 8] {
        /// These codebooks have eight levels.
        const LEVEL_BITS: usize = 3;
        let halves = [self.look_up(simd, first_half), self.look_up(simd, second_half)];
        array!(8, word => {
            let levels = simd.field(halves[word / 4][word % 4], 0, LEVEL_BITS, 0);
            simd.levels(self.quant_of_key, simd.or(levels, signs[word]))
        })
    }

    /// The entries of four indices, in order, each widened to a word that has weight `i` at the foot of byte `i`.
    ///
    /// An entry has its even weights in its low byte and its odd ones in its high byte, so weights 0 and 1 are at the
    /// foot of a byte as they come. A copy that is shifted down by one weight does the same for 2 and 3, and becomes
    /// the word's high half. If there are eight weights, that also leaves 4 to 7 at the foot of the high nibbles. With
    /// the lowest bits on the right, and dots for bits that the caller masks off:
    ///
    /// ```text
    ///           eight weights                                  four weights
    /// entry                         | 7 5 3 1 | 6 4 2 0 |                  | 3 1 | 2 0 |
    /// word      | . 7 . 3 | . 6 . 2 | . 5 . 1 | . 4 . 0 |      | . 3 | . 2 | . 1 | . 0 |
    /// ```
    #[inline(always)]
    fn look_up<S: Simd>(&self, simd: S, indices: Indices<S>) -> [S::Ints; 4] {
        let pairs = [simd.entries(&self.entries, indices.even), simd.entries(&self.entries, indices.odd)];
        array!(4, entry => {
            let pair = pairs[entry % 2];
            let start = entry / 2 * HALF_WORD;
            let as_stored = simd.bits(pair, start, HALF_WORD, 0);
            let shifted = simd.bits(pair, start + self.weight_bits, HALF_WORD, HALF_WORD);
            simd.or(as_stored, shifted)
        })
    }
}
