//! x86-64 with AVX2, FMA and F16C, and with or without AVX-VNNI.
//!
//! With it, byte products are summed straight into 32 bits. Without it, they are summed in 16 bits for as long as that
//! cannot overflow.

use std::arch::x86_64::*;

use super::{SPREADER, avx2_look_up, byte_pair_shuffle, read, unsigned_byte_pair_shuffle, write};
use crate::kernels::simd::{Block, EightRows, IndexPair, Pairing, Simd, Table, array, four};

#[derive(Clone, Copy)]
pub(crate) struct Avx<const VNNI: bool>(());

pub(crate) type Avx2 = Avx<false>;
pub(crate) type AvxVnni = Avx<true>;

impl AvxVnni {
    pub(crate) fn detect() -> Option<&'static Self> {
        Avx2::detect().and(is_x86_feature_detected!("avxvnni").then_some(&Self(())))
    }
}

impl Avx2 {
    /// For a level that is only ever detected beside this one.
    pub(super) const ASSUMED: Self = Self(());

    pub(crate) fn detect() -> Option<&'static Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(&Self(()))
    }
}

/// A function of its own, because assembly may name a vector register only where the feature is declared.
#[inline]
#[target_feature(enable = "avx2")]
fn settled(mut sum: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(ymm_reg) sum, options(nostack, preserves_flags)) };
    sum
}

impl<const VNNI: bool> Simd for Avx<VNNI> {
    const TILES: usize = 1;
    const REGISTERS: usize = 16;
    const SIGNED_DOT: bool = !VNNI;

    type Ints = __m256i;
    type Floats = __m256;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        if VNNI { run_with!("avx2,fma,f16c,avxvnni", kernel) } else { run_with!("avx2,fma,f16c", kernel) }
    }

    #[inline(always)]
    fn entries<const N: usize>(self, table: &Table<N>, pairs: &IndexPair<__m256i>) -> __m256i {
        // SAFETY: `self` proves the features.
        unsafe { avx2_look_up::halves(table, pairs) }
    }

    #[inline(always)]
    fn entries_of_bytes(self, table: &Table<256>, block: Block, offset: usize, pairing: Pairing) -> [__m256i; 2] {
        let bytes = block[0][offset..].first_chunk().expect("the word lies within the block");
        // SAFETY: `self` proves the features.
        unsafe { avx2_look_up::bytes(table, bytes, pairing) }
    }

    intrinsics! {
        fn word_at(self, block: Block, offset: usize) -> __m256i { read(block[0], offset) }
        fn halves_at(self, block: Block, offset: usize) -> __m256 { _mm256_cvtph_ps(read(block[0], offset)) }
        fn bytes_at(self, block: Block, offset: usize) -> __m256i { _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read(block[0], offset))) }
        fn load_halves(self, bytes: &[u8]) -> __m256 { _mm256_cvtph_ps(read(bytes, 0)) }

        // The compiler gathers the intrinsic's prefetches into bursts, which costs decoding a tenth here.
        // `readonly`, which helps AVX-512, measured no faster here.
        fn prefetch(self, address: *const u8) {
            std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags))
        }

        fn half_pairs(self, word: __m256i) -> [__m256; 2] {
            let lows_first = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
            let sorted = _mm256_shuffle_epi8(word, _mm256_broadcastsi128_si256(lows_first));
            let [lows, highs] = bytemuck::cast(_mm256_permute4x64_epi64::<0b11_01_10_00>(sorted));
            [_mm256_cvtph_ps(lows), _mm256_cvtph_ps(highs)]
        }

        fn settled(self, sum: __m256i) -> __m256i { settled(sum) }
        fn splat(self, word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn and(self, a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(self, a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(self, a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn sub(self, a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn shift_left(self, a: __m256i, bits: usize) -> __m256i { _mm256_sllv_epi32(a, self.splat(bits as u32)) }
        fn shift_right(self, a: __m256i, bits: usize) -> __m256i { _mm256_srav_epi32(a, self.splat(bits as u32)) }
        fn mul_halves(self, pairs: __m256i, factor: u16) -> __m256i { _mm256_mullo_epi16(pairs, _mm256_set1_epi16(factor as i16)) }

        fn transpose_halves(self, rows: EightRows, offset: usize, out: &mut [u8]) {
            let h: [i16; 8] = array!(8, row => read(rows.row(row), offset));
            write(out, 0, _mm_setr_epi16(h[0], h[1], h[2], h[3], h[4], h[5], h[6], h[7]));
        }

        // A register has a row in each half, so no shuffle crosses halves.
        fn transpose(self, rows: EightRows, offset: usize, out: &mut [u8]) {
            let [a, b, c, d] = array!(4, row => _mm256_set_m128i(read(rows.row(row + 4), offset), read(rows.row(row), offset)));
            let first_words = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
            let last_words = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
            write(out, 0, _mm256_unpacklo_epi64(first_words[0], first_words[1]));
            write(out, 32, _mm256_unpackhi_epi64(first_words[0], first_words[1]));
            write(out, 64, _mm256_unpacklo_epi64(last_words[0], last_words[1]));
            write(out, 96, _mm256_unpackhi_epi64(last_words[0], last_words[1]));
        }

        fn scale(self, word: __m256i, byte: usize) -> __m256i {
            if VNNI { self.shift_right(self.shift_left(word, 24 - 8 * byte), 24) } else { self.byte_pair(word, byte, byte) }
        }

        fn unsigned_scale(self, word: __m256i, byte: usize) -> __m256i {
            if VNNI { self.bits(word, 8 * byte, 8, 0) } else { self.unsigned_byte_pair(word, byte, byte) }
        }

        // The shuffle ignores bits 4 to 6 of an index.
        fn levels_of_low_nibbles(self, table: [u8; 16], bytes: __m256i) -> __m256i { self.levels(table, bytes) }

        fn unsigned_byte_pair(self, word: __m256i, low: usize, high: usize) -> __m256i {
            _mm256_shuffle_epi8(word, _mm256_broadcastsi128_si256(unsigned_byte_pair_shuffle(low, high)))
        }

        fn levels(self, table: [u8; 16], indices: __m256i) -> __m256i { _mm256_shuffle_epi8(bytemuck::cast([table; 2]), indices) }

        fn spread(self, word: __m256i, from: usize, to: usize) -> __m256i {
            self.and(_mm256_mullo_epi32(self.bits(word, from, 4, to), self.splat(SPREADER)), self.splat(0x0101_0101 << to))
        }

        fn byte_pair(self, word: __m256i, low: usize, high: usize) -> __m256i {
            let shuffle = _mm256_broadcastsi128_si256(byte_pair_shuffle(low, high));
            _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(word, shuffle))
        }

        fn dot(self, sum: __m256i, quants: &[__m256i], largest: u8, activations: &[i8]) -> __m256i {
            if !VNNI {
                return self.dot_scaled(sum, quants, largest, activations, _mm256_set1_epi16(1));
            }
            let mut sum = sum;
            for (at, &word) in quants.iter().enumerate() {
                sum = _mm256_dpbusd_avx_epi32(sum, word, self.splat(four(activations, at)));
            }
            sum
        }

        fn dot_scaled(
            self, sum: __m256i, quants: &[__m256i], largest: u8, activations: &[i8], scale: __m256i,
        ) -> __m256i {
            if VNNI {
                let products = self.dot(_mm256_setzero_si256(), quants, largest, activations);
                return _mm256_add_epi32(sum, _mm256_mullo_epi32(products, scale));
            }
            let words_at_once = i16::MAX as usize / (2 * 127 * usize::from(largest));
            let (mut sum, mut run) = (sum, _mm256_setzero_si256());
            for (at, &word) in quants.iter().enumerate() {
                run = _mm256_add_epi16(run, _mm256_maddubs_epi16(word, self.splat(four(activations, at))));
                if (at + 1) % words_at_once == 0 || at + 1 == quants.len() {
                    (sum, run) = (_mm256_add_epi32(sum, _mm256_madd_epi16(run, scale)), _mm256_setzero_si256());
                }
            }
            sum
        }

        // One factor must be unsigned, so the weights' signs move to the activations.
        fn dot_signed(self, sum: __m256i, quants: &[__m256i], activations: &[i8], scale: __m256i) -> __m256i {
            let mut sum = sum;
            for (at, &word) in quants.iter().enumerate() {
                let signed = _mm256_sign_epi8(self.splat(four(activations, at)), word);
                sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_abs_epi8(word), signed), scale));
            }
            sum
        }

        fn dot_pair(self, sum: __m256i, pairs: __m256i, factors: [i16; 2]) -> __m256i {
            let factors = self.splat(bytemuck::cast(factors));
            if VNNI { _mm256_dpwssd_avx_epi32(sum, pairs, factors) } else { _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, factors)) }
        }

        fn to_floats(self, ints: __m256i) -> __m256 { _mm256_cvtepi32_ps(ints) }
        fn mul(self, a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }

        fn totals(self, vectors: [__m256; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            bytemuck::cast(_mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves)))
        }
    }
}
