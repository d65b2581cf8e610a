//! AArch64 with the dot-product extension. Two registers span a tile.

use std::arch::aarch64::*;
use std::arch::asm;

use bytemuck::cast;

use super::{SPREADER, byte_pair_shuffle, read, unsigned_byte_pair_shuffle, write};
use crate::kernels::simd::{Block, EightRows, IndexPair, Simd, Table, array, four};

type Ints = [int32x4_t; 2];
type Floats = [float32x4_t; 2];

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

impl Neon {
    pub(crate) fn detect() -> Option<&'static Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(&Self(()))
    }
}

/// Its intrinsic is not yet stable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction touches only its registers.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    };
    sum
}

/// Eight halves as floats.
#[inline(always)]
fn widen(halves: uint16x8_t) -> Floats {
    let (low, high);
    // SAFETY: every AArch64 processor has these instructions, and they touch only their registers.
    unsafe {
        asm!("fcvtl {0:v}.4s, {2:v}.4h", "fcvtl2 {1:v}.4s, {2:v}.8h", out(vreg) low, out(vreg) high, in(vreg) halves, options(pure, nomem, nostack));
    }
    [low, high]
}

/// Applies an intrinsic to both registers of each argument.
macro_rules! both {
    ($intrinsic:ident($($argument:expr),*)) => { [$intrinsic($($argument[0]),*), $intrinsic($($argument[1]),*)] };
}

impl Simd for Neon {
    const TILES: usize = 1;
    const REGISTERS: usize = 16;
    const SIGNED_DOT: bool = true;

    type Ints = Ints;
    type Floats = Floats;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        run_with!("neon,dotprod", kernel)
    }

    #[inline(always)]
    fn entries<const N: usize>(self, table: &Table<N>, pairs: &IndexPair<Ints>) -> Ints {
        cast(cast::<_, [u16; 16]>(pairs.halves()).map(|index| table.entries[usize::from(index) % N]))
    }

    intrinsics! {
        fn word_at(self, block: Block, offset: usize) -> Ints { read(block[0], offset) }
        fn halves_at(self, block: Block, offset: usize) -> Floats { widen(read(block[0], offset)) }
        fn bytes_at(self, block: Block, offset: usize) -> Ints { cast(read::<[u8; 8]>(block[0], offset).map(u32::from)) }
        fn load_halves(self, bytes: &[u8]) -> Floats { widen(read(bytes, 0)) }
        fn prefetch(self, address: *const u8) { asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack)) }

        fn half_pairs(self, word: Ints) -> [Floats; 2] {
            let [first, second] = cast(word);
            [widen(vuzp1q_u16(first, second)), widen(vuzp2q_u16(first, second))]
        }

        fn splat(self, word: u32) -> Ints { [vdupq_n_s32(word as i32); 2] }
        fn and(self, a: Ints, b: Ints) -> Ints { both!(vandq_s32(a, b)) }
        fn or(self, a: Ints, b: Ints) -> Ints { both!(vorrq_s32(a, b)) }
        fn xor(self, a: Ints, b: Ints) -> Ints { both!(veorq_s32(a, b)) }
        fn sub(self, a: Ints, b: Ints) -> Ints { both!(vsubq_s32(a, b)) }
        fn shift_left(self, a: Ints, bits: usize) -> Ints { both!(vshlq_s32(a, self.splat(bits as u32))) }
        fn shift_right(self, a: Ints, bits: usize) -> Ints { self.shift_left(a, bits.wrapping_neg()) }
        fn scale(self, word: Ints, byte: usize) -> Ints { self.shift_right(self.shift_left(word, 24 - 8 * byte), 24) }

        fn levels(self, table: [u8; 16], indices: Ints) -> Ints {
            let indices: [uint8x16_t; 2] = cast(indices);
            cast(both!(vqtbl1q_u8([cast(table); 2], indices)))
        }

        fn mul_halves(self, pairs: Ints, factor: u16) -> Ints {
            let halves: [uint16x8_t; 2] = cast(pairs);
            cast(both!(vmulq_n_u16(halves, [factor; 2])))
        }

        fn unsigned_byte_pair(self, word: Ints, low: usize, high: usize) -> Ints {
            let bytes: [uint8x16_t; 2] = cast(word);
            cast(both!(vqtbl1q_u8(bytes, [unsigned_byte_pair_shuffle(low, high); 2])))
        }

        fn transpose_halves(self, rows: EightRows, offset: usize, out: &mut [u8]) {
            let halves: [u16; 8] = array!(8, row => read(rows.row(row), offset));
            write::<uint16x8_t>(out, 0, cast(halves));
        }

        fn transpose(self, rows: EightRows, offset: usize, out: &mut [u8]) {
            let [a, b, c, d]: [Ints; 4] = array!(4, row => [read(rows.row(row), offset), read(rows.row(row + 4), offset)]);
            let first_words = [both!(vzip1q_s32(a, c)), both!(vzip1q_s32(b, d))];
            let last_words = [both!(vzip2q_s32(a, c)), both!(vzip2q_s32(b, d))];
            write(out, 0, both!(vzip1q_s32(first_words[0], first_words[1])));
            write(out, 32, both!(vzip2q_s32(first_words[0], first_words[1])));
            write(out, 64, both!(vzip1q_s32(last_words[0], last_words[1])));
            write(out, 96, both!(vzip2q_s32(last_words[0], last_words[1])));
        }

        fn spread(self, word: Ints, from: usize, to: usize) -> Ints {
            self.and(both!(vmulq_s32(self.bits(word, from, 4, to), self.splat(SPREADER))), self.splat(0x0101_0101 << to))
        }

        fn byte_pair(self, word: Ints, low: usize, high: usize) -> Ints {
            let bytes: [int8x16_t; 2] = cast(word);
            let [first, second] = cast(both!(vqtbl1q_s8(bytes, [byte_pair_shuffle(low, high); 2])));
            cast([vshrq_n_s16::<8>(first), vshrq_n_s16::<8>(second)])
        }

        // Unsigned quants are below 128, so they are signed ones too.
        fn dot(self, sum: Ints, quants: &[Ints], _largest: u8, activations: &[i8]) -> Ints {
            let mut sum = sum;
            for (at, word) in quants.iter().enumerate() {
                sum = both!(sdot(sum, word, self.splat(four(activations, at))));
            }
            sum
        }

        fn dot_scaled(self, sum: Ints, quants: &[Ints], _largest: u8, activations: &[i8], scale: Ints) -> Ints {
            let products = self.dot(self.splat(0), quants, 127, activations);
            both!(vmlaq_s32(sum, products, scale))
        }

        fn dot_signed(self, sum: Ints, quants: &[Ints], activations: &[i8], scale: Ints) -> Ints {
            self.dot_scaled(sum, quants, 127, activations, scale)
        }

        fn dot_pair(self, sum: Ints, pairs: Ints, factors: [i16; 2]) -> Ints {
            let [first, second] = cast(pairs);
            let (lows, highs) = (vuzp1q_s16(first, second), vuzp2q_s16(first, second));
            let sum = [vmlal_n_s16(sum[0], vget_low_s16(lows), factors[0]), vmlal_high_n_s16(sum[1], lows, factors[0])];
            [vmlal_n_s16(sum[0], vget_low_s16(highs), factors[1]), vmlal_high_n_s16(sum[1], highs, factors[1])]
        }

        fn to_floats(self, ints: Ints) -> Floats { both!(vcvtq_f32_s32(ints)) }
        fn mul(self, a: Floats, b: Floats) -> Floats { both!(vmulq_f32(a, b)) }
        fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats { both!(vfmaq_f32(c, a, b)) }

        fn totals(self, vectors: [Floats; 4]) -> [f32; 4] {
            let [a, b, c, d]: [float32x4_t; 4] = array!(4, at => vaddq_f32(vectors[at][0], vectors[at][1]));
            cast(vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d)))
        }
    }
}
