//! The super-block types whose weights come from a codebook.
//!
//! An entry is 16 bits, so one look-up fetches two for every row. A weight's level and its sign then make a 4-bit index
//! into a table of quants.

use hotseat_backend_api::DType;
use hotseat_backend_api::codebook::Codebook;

use super::super_blocks::{Header, SuperBlock};
use super::{Block, Quants, Simd, Table, array};

/// Where a sign goes in an index.
const SIGN: usize = 3;

struct Book<const N: usize> {
    table: Table<N>,
    quants: [u8; 16],
    /// Bits for a weight in an entry.
    bits: usize,
}

impl<const N: usize> Book<N> {
    /// With an `offset`, a sign negates a level. Without one the levels are offset already, and it moves them by one.
    const fn new(dtype: DType, offset: Option<u8>) -> Self {
        let codebook = Codebook::of(dtype).expect("the type has a codebook");
        let (mut quants, mut at) = ([0; 16], 0);
        while at < codebook.levels.len() {
            let level = codebook.levels[at];
            [quants[at], quants[at | 1 << SIGN]] = match offset {
                Some(offset) => [offset + level, offset - level],
                None => [level + 1, level - 1],
            };
            at += 1;
        }
        let entries = *codebook.entries.first_chunk().expect("the codebook has N entries");
        Self { table: Table { entries }, quants, bits: 16 / codebook.width }
    }

    /// Four entries, given as the first and third and as the second and fourth, with a weight at the foot of each byte.
    #[inline(always)]
    fn entries<S: Simd>(&self, simd: S, indices: [S::Ints; 2]) -> [S::Ints; 4] {
        let pairs = [simd.entries(&self.table, indices[0]), simd.entries(&self.table, indices[1])];
        array!(4, at => {
            let (pair, first) = (pairs[at % 2], at / 2 * 16);
            simd.or(simd.bits(pair, first, 16, 0), simd.bits(pair, first + self.bits, 16, 16))
        })
    }

    #[inline(always)]
    fn eights<S: Simd>(&self, simd: S, indices: [S::Ints; 2], signs: [S::Ints; 8]) -> [S::Ints; 8] {
        let entries = self.entries(simd, indices);
        array!(8, at => simd.levels(self.quants, simd.or(simd.field(entries[at / 2], at % 2 * 4, 2, 0), signs[at])))
    }

    #[inline(always)]
    fn fours<S: Simd>(&self, simd: S, indices: [[S::Ints; 2]; 2], signs: [S::Ints; 8]) -> [S::Ints; 8] {
        let entries = [self.entries(simd, indices[0]), self.entries(simd, indices[1])];
        array!(8, at => simd.levels(self.quants, simd.or(simd.field(entries[at / 4][at % 4], 0, 3, 0), signs[at])))
    }
}

static IQ3_S: Book<512> = Book::new(DType::IQ3_S, Some(16));
static IQ3_XXS: Book<256> = Book::new(DType::IQ3_XXS, Some(64));
static IQ2_S: Book<1024> = Book::new(DType::IQ2_S, Some(64));
static IQ2_XS: Book<512> = Book::new(DType::IQ2_XS, Some(64));
static IQ2_XXS: Book<256> = Book::new(DType::IQ2_XXS, Some(64));
static IQ1: Book<2048> = Book::new(DType::IQ1_S, None);

/// Four indices. Each has a byte of `lows`, and `count` bits of `highs` that lie `step` apart from bit `from` on.
#[inline(always)]
fn indices<S: Simd>(simd: S, lows: S::Ints, highs: S::Ints, [from, count, step]: [usize; 3]) -> [S::Ints; 2] {
    array!(2, at => {
        let highs = simd.or(simd.bits(highs, from + at * step, count, 8), simd.bits(highs, from + (at + 2) * step, count, 24));
        simd.or(simd.and(simd.shift_right(lows, 8 * at), simd.splat(0x00ff_00ff)), highs)
    })
}

#[inline(always)]
fn byte_indices<S: Simd>(simd: S, bytes: S::Ints) -> [S::Ints; 2] {
    indices(simd, bytes, bytes, [0; 3])
}

#[inline(always)]
fn signs<S: Simd>(simd: S, bits: S::Ints) -> [S::Ints; 8] {
    array!(8, at => simd.spread(bits, 4 * at, SIGN))
}

/// From four runs of seven signs. The eighth of each makes the number of negatives even.
#[inline(always)]
fn even_signs<S: Simd>(simd: S, runs: [(S::Ints, usize); 4]) -> [S::Ints; 8] {
    const PARITY: [u8; 16] = [0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0];
    let sevens = simd.pack(runs, 7);
    let folded = simd.field(simd.xor(sevens, simd.shift_right(sevens, 4)), 0, 4, 0);
    signs(simd, simd.or(sevens, simd.levels(PARITY, folded)))
}

/// One sign for all four weights.
#[inline(always)]
fn same_sign<S: Simd>(simd: S, word: S::Ints, bit: usize) -> S::Ints {
    simd.and(simd.shift_right(simd.shift_left(word, 31 - bit), 31), simd.splat(0x0101_0101 << SIGN))
}

/// Each scale is an odd number, stored halved in `count` bits. Those beyond the type's last are not read.
#[inline(always)]
fn header<S: Simd>(simd: S, d: S::Floats, divisor: f32, scales: [(S::Ints, usize); 16], count: usize) -> Header<S> {
    let halved = array!(4, word => simd.pack(array!(4, at => scales[4 * word + at]), count));
    let scales = array!(4, word => simd.or(simd.shift_left(halved[word], 1), simd.splat(0x0101_0101)));
    Header::without_minimums(simd.mul(d, simd.splat_float(divisor.recip())), scales)
}

pub(super) struct Iq3S;

impl SuperBlock for Iq3S {
    const DTYPE: DType = DType::IQ3_S;
    const SPAN: usize = 32;
    const QUANTS: Quants = Quants::Offset(16);

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        header(simd, simd.halves_at(block, 0), 1.0, array!(16, at => (simd.word_after_half(block, 26), at % 8 * 4)), 4)
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8] {
        let highs = simd.word_after_half(block, 16 + group / 4);
        let indices = array!(2, half => indices(simd, simd.word_after_half(block, 2 * group + half), highs, [group % 4 * 8 + 4 * half, 1, 1]));
        IQ3_S.fours(simd, indices, signs(simd, simd.word_after_half(block, 18 + group)))
    }
}

pub(super) struct Iq3Xxs;

impl SuperBlock for Iq3Xxs {
    const DTYPE: DType = DType::IQ3_XXS;
    const SPAN: usize = 32;
    const QUANTS: Quants = Quants::Offset(64);

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        header(simd, simd.halves_at(block, 0), 4.0, array!(16, at => (simd.word_after_half(block, 16 + at % 8), 28)), 4)
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8] {
        let indices = array!(2, half => byte_indices(simd, simd.word_after_half(block, 2 * group + half)));
        IQ3_XXS.fours(
            simd,
            indices,
            even_signs(simd, array!(4, at => (simd.word_after_half(block, 16 + group), 7 * at))),
        )
    }
}

pub(super) struct Iq2S;

impl SuperBlock for Iq2S {
    const DTYPE: DType = DType::IQ2_S;
    const SPAN: usize = 16;
    const QUANTS: Quants = Quants::Offset(64);

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        header(
            simd,
            simd.halves_at(block, 0),
            8.0,
            array!(16, at => (simd.word_after_half(block, 18 + at / 8), at % 8 * 4)),
            4,
        )
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8] {
        let indices = indices(
            simd,
            simd.word_after_half(block, group),
            simd.word_after_half(block, 16 + group / 4),
            [group % 4 * 8, 2, 2],
        );
        IQ2_S.eights(simd, indices, signs(simd, simd.word_after_half(block, 8 + group)))
    }
}

pub(super) struct Iq2Xs;

impl SuperBlock for Iq2Xs {
    const DTYPE: DType = DType::IQ2_XS;
    const SPAN: usize = 16;
    const QUANTS: Quants = Quants::Offset(64);

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        header(
            simd,
            simd.halves_at(block, 0),
            8.0,
            array!(16, at => (simd.word_after_half(block, 16 + at / 8), at % 8 * 4)),
            4,
        )
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8] {
        let words = array!(2, half => simd.word_after_half(block, 2 * group + half));
        let indices = array!(2, at => simd.or(simd.bits(words[0], 16 * at, 9, 0), simd.bits(words[1], 16 * at, 9, 16)));
        IQ2_XS.eights(simd, indices, even_signs(simd, array!(4, at => (words[at / 2], 9 + at % 2 * 16))))
    }
}

pub(super) struct Iq2Xxs;

impl SuperBlock for Iq2Xxs {
    const DTYPE: DType = DType::IQ2_XXS;
    const SPAN: usize = 32;
    const QUANTS: Quants = Quants::Offset(64);

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        header(
            simd,
            simd.halves_at(block, 0),
            8.0,
            array!(16, at => (simd.word_after_half(block, at % 8 * 2 + 1), 28)),
            4,
        )
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8] {
        let signs = even_signs(simd, array!(4, at => (simd.word_after_half(block, 2 * group + 1), 7 * at)));
        IQ2_XXS.eights(simd, byte_indices(simd, simd.word_after_half(block, 2 * group)), signs)
    }
}

pub(super) struct Iq1M;

impl SuperBlock for Iq1M {
    const DTYPE: DType = DType::IQ1_M;
    const SPAN: usize = 16;
    const QUANTS: Quants = Quants::Offset(16);

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        let words = [simd.word(block, 12), simd.word(block, 13)];
        let nibbles = array!(4, at => simd.bits(words[at / 2], 12 + at % 2 * 16, 4, 4 * at));
        let [d, _] = simd.half_pairs(simd.or(simd.or(nibbles[0], nibbles[1]), simd.or(nibbles[2], nibbles[3])));
        header(simd, d, 8.0, array!(16, at => (words[at / 8], at / 4 % 2 * 16 + at % 4 * 3)), 3)
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8] {
        let (highs, from) = (simd.word(block, 8 + group / 2), group % 2 * 16);
        let signs = array!(8, at => same_sign(simd, highs, from + at / 2 * 4 + 3));
        IQ1.eights(simd, indices(simd, simd.word(block, group), highs, [from, 3, 4]), signs)
    }
}

pub(super) struct Iq1S;

impl SuperBlock for Iq1S {
    const DTYPE: DType = DType::IQ1_S;
    const SPAN: usize = 32;
    const QUANTS: Quants = Quants::Offset(16);

    #[inline(always)]
    fn header<S: Simd>(simd: S, block: Block) -> Header<S> {
        header(
            simd,
            simd.halves_at(block, 0),
            8.0,
            array!(16, at => (simd.word_after_half(block, 8 + at % 8 / 2), at % 2 * 16 + 12)),
            3,
        )
    }

    #[inline(always)]
    fn quants<S: Simd>(simd: S, block: Block, group: usize) -> [S::Ints; 8] {
        let (highs, from) = (simd.word_after_half(block, 8 + group / 2), group % 2 * 16);
        IQ1.eights(
            simd,
            indices(simd, simd.word_after_half(block, group), highs, [from, 3, 3]),
            [same_sign(simd, highs, from + 15); 8],
        )
    }
}
