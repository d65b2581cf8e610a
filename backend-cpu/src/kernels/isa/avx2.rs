//! x86-64 with AVX2, FMA and F16C. Byte products are summed in 16 bits, for as long as that cannot overflow.

use std::arch::x86_64::*;

use super::{SPREADER, byte_pair_shuffle, read};
use crate::kernels::simd::{Block, Simd, Table, four};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub(crate) fn detect() -> Option<&'static Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(&Self(()))
    }
}

impl Simd for Avx2 {
    const TILES: usize = 1;
    const REGISTERS: usize = 16;
    const SIGNED_DOT: bool = true;

    type Ints = __m256i;
    type Floats = __m256;

    run_with!("avx2,fma,f16c");

    /// One by one, since a gather can take several times as long. Left to itself, the compiler spills every index.
    #[inline(always)]
    fn entries<const N: usize>(self, table: &Table<N>, pairs: __m256i) -> __m256i {
        let indices = self.and(pairs, self.splat((N as u32 - 1) * 0x0001_0001));
        let (low, high): (__m128i, __m128i);
        // SAFETY: `self` proves the features. It reads the sixteen indices, which are below `N`, and their entries.
        unsafe {
            std::arch::asm!(
                "vpxor {low}, {low}, {low}",
                "vpxor {high}, {high}, {high}",
                ".irp lane, 0, 1, 2, 3, 4, 5, 6, 7",
                r"movzx {index:e}, word ptr [{indices} + 2 * \lane]",
                r"vpinsrw {low}, {low}, word ptr [{table} + 2 * {index}], \lane",
                r"movzx {index:e}, word ptr [{indices} + 2 * \lane + 16]",
                r"vpinsrw {high}, {high}, word ptr [{table} + 2 * {index}], \lane",
                ".endr",
                indices = in(reg) &indices,
                table = in(reg) table,
                index = out(reg) _,
                low = out(xmm_reg) low,
                high = out(xmm_reg) high,
                options(pure, readonly, nostack, preserves_flags),
            );
            _mm256_set_m128i(high, low)
        }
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

        fn splat(self, word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn and(self, a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(self, a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(self, a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn sub(self, a: __m256i, b: __m256i) -> __m256i { _mm256_sub_epi32(a, b) }
        fn shift_left(self, a: __m256i, bits: usize) -> __m256i { _mm256_sllv_epi32(a, self.splat(bits as u32)) }
        fn shift_right(self, a: __m256i, bits: usize) -> __m256i { _mm256_srav_epi32(a, self.splat(bits as u32)) }
        fn scale(self, word: __m256i, byte: usize) -> __m256i { self.byte_pair(word, byte, byte) }

        fn levels(self, table: [u8; 16], indices: __m256i) -> __m256i { _mm256_shuffle_epi8(bytemuck::cast([table; 2]), indices) }

        fn spread(self, word: __m256i, from: usize, to: usize) -> __m256i {
            self.and(_mm256_mullo_epi32(self.bits(word, from, 4, to), self.splat(SPREADER)), self.splat(0x0101_0101 << to))
        }

        fn byte_pair(self, word: __m256i, low: usize, high: usize) -> __m256i {
            let shuffle = _mm256_broadcastsi128_si256(byte_pair_shuffle(low, high));
            _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(word, shuffle))
        }

        fn dot(self, sum: __m256i, quants: &[__m256i], largest: u8, activations: &[i8]) -> __m256i {
            self.dot_scaled(sum, quants, largest, activations, _mm256_set1_epi16(1))
        }

        fn dot_scaled(
            self, sum: __m256i, quants: &[__m256i], largest: u8, activations: &[i8], scale: __m256i,
        ) -> __m256i {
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
            _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, self.splat(bytemuck::cast(factors))))
        }

        fn to_floats(self, ints: __m256i) -> __m256 { _mm256_cvtepi32_ps(ints) }
        fn mul(self, a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn mul_add(self, a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
    }
}
