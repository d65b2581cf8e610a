//! x86-64 with AVX-512 and VNNI. A vector spans two tiles, and byte products are summed straight into 32 bits.

use std::arch::x86_64::*;

use super::avx2::Avx2;
use super::{SPREADER, byte_pair_shuffle, read, unsigned_byte_pair_shuffle};
use crate::kernels::Kernels;
use crate::kernels::simd::{Block, EightRows, IndexPair, Simd, Table, array, four};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub(crate) fn detect() -> Option<&'static Self> {
        let present = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().and(present.then_some(&Self(Avx2::ASSUMED)))
    }
}

impl Simd for Avx512 {
    const TILES: usize = 2;
    const REGISTERS: usize = 32;
    const SIGNED_DOT: bool = false;

    type Ints = __m512i;
    type Floats = __m512;

    #[inline(always)]
    fn run<R>(self, kernel: impl FnOnce() -> R) -> R {
        run_with!("avx512f,avx512bw,avx512vl,avx512dq,avx512vnni", kernel)
    }

    fn narrower(self) -> &'static dyn Kernels {
        Avx2::detect().expect("AVX-512 is detected only beside AVX2")
    }

    fn dot_signed(self, _: __m512i, _: &[__m512i], _: &[i8], _: __m512i) -> __m512i {
        unreachable!("SIGNED_DOT is false")
    }

    /// Permutes among 64 entries at a time, which is faster than gathering.
    #[inline(always)]
    fn entries<const N: usize>(self, table: &Table<N>, pairs: &IndexPair<__m512i>) -> __m512i {
        let pairs = pairs.halves();
        // SAFETY: `self` proves the features, and nothing follows a pointer.
        unsafe {
            let [sixth, seventh] = [
                _mm512_test_epi16_mask(pairs, _mm512_set1_epi16(64)),
                _mm512_test_epi16_mask(pairs, _mm512_set1_epi16(128)),
            ];
            let (pages, mut found) = (_mm512_srli_epi16::<8>(pairs), pairs);
            for (page, t) in bytemuck::cast_slice::<_, [__m512i; 8]>(&table.entries[..N]).iter().enumerate() {
                let quarters = array!(4, at => _mm512_permutex2var_epi16(t[2 * at], pairs, t[2 * at + 1]));
                let halves = array!(2, at => _mm512_mask_blend_epi16(sixth, quarters[2 * at], quarters[2 * at + 1]));
                let wanted =
                    if page == 0 { !0 } else { _mm512_cmpeq_epi16_mask(pages, _mm512_set1_epi16(page as i16)) };
                found = _mm512_mask_blend_epi16(wanted, found, _mm512_mask_blend_epi16(seventh, halves[0], halves[1]));
            }
            found
        }
    }

    intrinsics! {
        fn word_at(self, block: Block, offset: usize) -> __m512i {
            _mm512_inserti64x4::<1>(_mm512_castsi256_si512(read(block[0], offset)), read(block[1], offset))
        }

        fn halves_at(self, block: Block, offset: usize) -> __m512 {
            _mm512_cvtph_ps(_mm256_set_m128i(read(block[1], offset), read(block[0], offset)))
        }

        fn bytes_at(self, block: Block, offset: usize) -> __m512i {
            _mm512_cvtepu8_epi32(_mm_set_epi64x(read(block[1], offset), read(block[0], offset)))
        }

        fn load_halves(self, bytes: &[u8]) -> __m512 { _mm512_cvtph_ps(read(bytes, 0)) }

        // The compiler gathers a block's `_mm_prefetch` calls into one burst, which slows decoding by a tenth. It leaves
        // assembly spread among the multiplies, though nothing promises that. Without `readonly`, the compiler loads the
        // weights again after a prefetch, which slows prefill.
        fn prefetch(self, address: *const u8) {
            std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }

        fn half_pairs(self, word: __m512i) -> [__m512; 2] {
            let highs = _mm512_srli_epi32::<16>(word);
            [_mm512_cvtph_ps(_mm512_cvtepi32_epi16(word)), _mm512_cvtph_ps(_mm512_cvtepi32_epi16(highs))]
        }

        fn splat(self, word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        fn and(self, a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(self, a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(self, a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn sub(self, a: __m512i, b: __m512i) -> __m512i { _mm512_sub_epi32(a, b) }
        fn shift_left(self, a: __m512i, bits: usize) -> __m512i { _mm512_sllv_epi32(a, self.splat(bits as u32)) }
        fn shift_right(self, a: __m512i, bits: usize) -> __m512i { _mm512_srav_epi32(a, self.splat(bits as u32)) }
        fn scale(self, word: __m512i, byte: usize) -> __m512i { self.shift_right(self.shift_left(word, 24 - 8 * byte), 24) }

        fn levels(self, table: [u8; 16], indices: __m512i) -> __m512i { _mm512_shuffle_epi8(bytemuck::cast([table; 4]), indices) }
        // The shuffle ignores bits 4 to 6 of an index.
        fn levels_of_low_nibbles(self, table: [u8; 16], bytes: __m512i) -> __m512i { self.levels(table, bytes) }
        fn mul_halves(self, pairs: __m512i, factor: u16) -> __m512i { _mm512_mullo_epi16(pairs, _mm512_set1_epi16(factor as i16)) }
        fn transpose(self, rows: EightRows, offset: usize, out: &mut [u8]) { self.0.transpose(rows, offset, out) }
        fn transpose_halves(self, rows: EightRows, offset: usize, out: &mut [u8]) { self.0.transpose_halves(rows, offset, out) }

        fn unsigned_byte_pair(self, word: __m512i, low: usize, high: usize) -> __m512i {
            _mm512_shuffle_epi8(word, _mm512_broadcast_i32x4(unsigned_byte_pair_shuffle(low, high)))
        }

        fn spread(self, word: __m512i, from: usize, to: usize) -> __m512i {
            let all: [u32; 16] = std::array::from_fn(|nibble| ((nibble as u32 * SPREADER) & 0x0101_0101) << to);
            _mm512_permutexvar_epi32(self.shift_right(word, from), bytemuck::cast(all))
        }

        fn byte_pair(self, word: __m512i, low: usize, high: usize) -> __m512i {
            _mm512_srai_epi16::<8>(_mm512_shuffle_epi8(word, _mm512_broadcast_i32x4(byte_pair_shuffle(low, high))))
        }

        fn dot(self, sum: __m512i, quants: &[__m512i], _largest: u8, activations: &[i8]) -> __m512i {
            let mut sum = sum;
            for (at, &word) in quants.iter().enumerate() {
                sum = _mm512_dpbusd_epi32(sum, word, self.splat(four(activations, at)));
            }
            sum
        }

        fn dot_scaled(
            self, sum: __m512i, quants: &[__m512i], largest: u8, activations: &[i8], scale: __m512i,
        ) -> __m512i {
            let products = self.dot(_mm512_setzero_si512(), quants, largest, activations);
            _mm512_add_epi32(sum, _mm512_mullo_epi32(products, scale))
        }

        fn dot_pair(self, sum: __m512i, pairs: __m512i, factors: [i16; 2]) -> __m512i {
            _mm512_dpwssd_epi32(sum, pairs, self.splat(bytemuck::cast(factors)))
        }

        fn to_floats(self, ints: __m512i) -> __m512 { _mm512_cvtepi32_ps(ints) }
        fn mul(self, a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }

        fn totals(self, vectors: [__m512; 4]) -> [f32; 4] {
            let halves: [[__m256; 2]; 4] = bytemuck::cast(vectors);
            self.0.totals(array!(4, at => _mm256_add_ps(halves[at][0], halves[at][1])))
        }
    }
}
