//! The scalar reference for every weight format, in the file's own layout.

mod coded;

use half::{bf16, f16};

use crate::DType;
use crate::codebook::{IQ4_LEVELS, MXFP4_LEVELS, nvfp4_scale};

impl DType {
    /// Decodes whole blocks (or single floats) into `out`, which must have room for exactly that many weights.
    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Self::F32 => each(bytes, out, |&bytes, [out]| *out = f32::from_le_bytes(bytes)),
            Self::F16 => each(bytes, out, |&bytes, [out]| *out = f16::from_le_bytes(bytes).to_f32_const()),
            Self::BF16 => each(bytes, out, |&bytes, [out]| *out = bf16::from_le_bytes(bytes).to_f32()),
            Self::Q8_0 => each(bytes, out, q8_0),
            Self::Q4_0 => each(bytes, out, |b: &[u8; 18], out| fill(out, |i| half_at(b, 0) * (small(b, 0, i) - 8.0))),
            Self::Q4_1 => {
                each(bytes, out, |b: &[u8; 20], out| fill(out, |i| half_at(b, 0) * small(b, 0, i) + half_at(b, 2)))
            }
            Self::Q5_0 => each(bytes, out, |b: &[u8; 22], out| fill(out, |i| half_at(b, 0) * (small(b, 1, i) - 16.0))),
            Self::Q5_1 => {
                each(bytes, out, |b: &[u8; 24], out| fill(out, |i| half_at(b, 0) * small(b, 1, i) + half_at(b, 2)))
            }
            Self::IQ4_NL => {
                each(bytes, out, |b: &[u8; 18], out| fill(out, |i| half_at(b, 0) * level(IQ4_LEVELS, &b[2..], i)))
            }
            Self::MXFP4 => each(bytes, out, mxfp4),
            Self::Q2_0 => each(bytes, out, q2_0),
            Self::NVFP4 => each(bytes, out, nvfp4),
            Self::Q2_K => each(bytes, out, q2_k),
            Self::Q3_K => each(bytes, out, q3_k),
            Self::IQ4_XS => each(bytes, out, iq4_xs),
            Self::IQ3_S => each(bytes, out, coded::iq3_s),
            Self::IQ3_XXS => each(bytes, out, coded::iq3_xxs),
            Self::IQ2_S => each(bytes, out, coded::iq2_s),
            Self::IQ2_XS => each(bytes, out, coded::iq2_xs),
            Self::IQ2_XXS => each(bytes, out, coded::iq2_xxs),
            Self::IQ1_M => each(bytes, out, coded::iq1_m),
            Self::IQ1_S => each(bytes, out, coded::iq1_s),
            Self::Q4_K => each(bytes, out, |block: &[u8; 144], out| with_minimums(block, &[0; 32], &block[16..], out)),
            Self::Q5_K => {
                each(bytes, out, |block: &[u8; 176], out| with_minimums(block, &block[16..48], &block[48..], out))
            }
            Self::Q6_K => each(bytes, out, q6_k),
        }
    }
}

fn each<const B: usize, const W: usize>(bytes: &[u8], out: &mut [f32], decode: impl Fn(&[u8; B], &mut [f32; W])) {
    debug_assert_eq!(bytes.len() * W, out.len() * B);
    bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0).for_each(|(block, out)| decode(block, out));
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

fn q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    for (out, &quant) in out.iter_mut().zip(&block[2..]) {
        *out = scale * f32::from(quant as i8);
    }
}

fn fill(out: &mut [f32; 32], weight: impl Fn(usize) -> f32) {
    *out = std::array::from_fn(weight);
}

/// `count` bits, up to 16, of a little-endian string of bits.
fn bits(bytes: &[u8], first: usize, count: usize) -> usize {
    let window = bytes[first / 8..].iter().take(3).rev().fold(0, |window, &byte| window << 8 | usize::from(byte));
    window >> (first % 8) & ((1 << count) - 1)
}

/// One of 32 nibbles, of which the low ones of all 16 bytes come first.
fn nibble(bytes: &[u8], i: usize) -> u8 {
    bytes[i % 16] >> (i / 16 * 4) & 15
}

fn level(levels: [i8; 16], nibbles: &[u8], i: usize) -> f32 {
    levels[usize::from(nibble(nibbles, i))].into()
}

/// A quant of a block that ends with its nibbles, before which it may have a fifth bit for each.
fn small(block: &[u8], extra_bits: usize, i: usize) -> f32 {
    let (head, nibbles) = block.split_at(block.len() - 16);
    let fifth = if extra_bits > 0 { bits(&head[head.len() - 4..], i, 1) } else { 0 };
    (usize::from(nibble(nibbles, i)) | fifth << 4) as f32
}

fn mxfp4(block: &[u8; 17], out: &mut [f32; 32]) {
    let scale = 2f64.powi(i32::from(block[0]) - 128) as f32;
    fill(out, |i| scale * level(MXFP4_LEVELS, &block[1..], i));
}

/// A half, then the quants in order, four to a byte, the first in the lowest bits.
fn q2_0(block: &[u8; 18], out: &mut [f32; 64]) {
    let scale = half_at(block, 0);
    *out = std::array::from_fn(|i| scale * (bits(&block[2..], 2 * i, 2) as f32 - 1.0));
}

/// Four scales, then eight bytes for each scale's 16 weights, of which the low nibbles are the first eight.
fn nvfp4(block: &[u8; 36], out: &mut [f32; 64]) {
    let (scales, nibbles) = block.split_at(4);
    *out = std::array::from_fn(|i| {
        let nibble = nibbles[i / 16 * 8 + i % 8] >> (i / 8 % 2 * 4) & 15;
        nvfp4_scale(scales[i / 16]) * f32::from(MXFP4_LEVELS[usize::from(nibble)])
    });
}

/// The low two bits of a quant of `Q2_K` or `Q3_K`.
fn crumb(bytes: &[u8], i: usize) -> u8 {
    bytes[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3
}

fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let (d, dmin) = (half_at(block, 80), half_at(block, 82));
    *out = std::array::from_fn(|i| {
        d * f32::from(block[i / 16] & 15) * f32::from(crumb(&block[16..], i)) - dmin * f32::from(block[i / 16] >> 4)
    });
}

fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let d = half_at(block, 108);
    *out = std::array::from_fn(|i| {
        let span = i / 16;
        let scale = block[96 + span % 8] >> (span / 8 * 4) & 15 | (block[104 + span % 4] >> (span / 4 * 2) & 3) << 4;
        let quant = crumb(&block[32..], i) | (block[i % 32] >> (i / 32) & 1) << 2;
        d * (f32::from(scale) - 32.0) * (f32::from(quant) - 4.0)
    });
}

fn iq4_xs(block: &[u8; 136], out: &mut [f32; 256]) {
    for (group, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
        let scale = bits(&block[4..], 4 * group, 4) | bits(&block[2..], 2 * group, 2) << 4;
        let scale = half_at(block, 0) * (scale as f32 - 32.0);
        fill(out, |i| scale * level(IQ4_LEVELS, &block[8 + 16 * group..], i));
    }
}

/// `Q4_K` and `Q5_K`: two halves, then twelve bytes that pack eight 6-bit scales and eight 6-bit minimums.
fn with_minimums(header: &[u8], fifth_bits: &[u8], nibbles: &[u8], out: &mut [f32; 256]) {
    let packed = &header[4..16];
    for (group, out) in out.chunks_exact_mut(32).enumerate() {
        let (scale, minimum) = if group < 4 {
            (packed[group] & 63, packed[group + 4] & 63)
        } else {
            let low = packed[group + 4];
            (low & 15 | packed[group - 4] >> 6 << 4, low >> 4 | packed[group] >> 6 << 4)
        };
        let (scale, minimum) = (half_at(header, 0) * f32::from(scale), half_at(header, 2) * f32::from(minimum));
        for ((out, &low), &high) in out.iter_mut().zip(&nibbles[group / 2 * 32..]).zip(fifth_bits) {
            *out = scale * f32::from((low >> (group % 2 * 4)) & 15 | ((high >> group) & 1) << 4) - minimum;
        }
    }
}

fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let super_scale = half_at(block, 208);
    for (sixteen, out) in out.chunks_exact_mut(16).enumerate() {
        let (half, group, lane) = (sixteen / 8, sixteen / 2 % 4, sixteen % 2 * 16);
        let scale = super_scale * f32::from(block[192 + sixteen] as i8);
        let (lows, highs) = (&block[half * 64 + group % 2 * 32 + lane..], &block[128 + half * 32 + lane..]);
        for ((out, &low), &high) in out.iter_mut().zip(lows).zip(highs) {
            *out = scale * (f32::from((low >> (group / 2 * 4)) & 15 | ((high >> (2 * group)) & 3) << 4) - 32.0);
        }
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use candle_core::quantized::{GgmlDType, ggml_file::qtensor_from_ggml};

    use crate::{DType, Matrix};

    #[test]
    fn formats_decode_as_candle_does() {
        use GgmlDType::*;
        for theirs in [F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2K, Q3K, Q4K, Q5K, Q6K] {
            let is_it = |dtype: &&DType| dtype.to_string().replace("_K", "K") == format!("{theirs:?}");
            let matrix = Matrix::random(*DType::ALL.iter().find(is_it).unwrap(), 4, 512, 1).unwrap();
            let tensor = qtensor_from_ggml(theirs, matrix.bytes(), vec![4, 512], &Device::Cpu).unwrap();
            let want: Vec<f32> = tensor.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap();
            assert_eq!(matrix.to_f32(), want, "{theirs:?}");
        }
    }

    /// `fixtures/make.py` in `test-models` prints the checksums, from the `gguf` package, and for `Q2_0` and `NVFP4`
    /// from ggml's own library. The blocks reach every entry of every codebook.
    #[test]
    fn the_other_formats_decode_as_ggml_does() {
        use DType::*;
        let step = |state: u32| state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        for (dtype, want) in [
            (IQ4_NL, 0x547a_ed4a),
            (IQ4_XS, 0xd769_6694),
            (IQ3_S, 0x5e5b_777e),
            (IQ3_XXS, 0x636b_1bc1),
            (IQ2_S, 0x0b80_aeb0),
            (IQ2_XS, 0x87df_01b4),
            (IQ2_XXS, 0x986f_5300),
            (IQ1_M, 0xd3e9_3261),
            (IQ1_S, 0x84d1_4905),
            (MXFP4, 0x402a_1068),
            (Q2_0, 0xfd78_a87c),
            (NVFP4, 0xd721_df92),
        ] {
            let states = std::iter::successors(Some(1), |&state| Some(step(state)));
            let bytes: Vec<u8> = states.map(|state| (state >> 24) as u8).take(2048 * dtype.block_bytes()).collect();
            let mut weights = vec![0.0; 2048 * dtype.block_weights()];
            dtype.dequantize(&bytes, &mut weights);
            let usable = weights.iter().filter(|weight| weight.is_finite() && **weight != 0.0);
            assert_eq!(usable.fold(0, |sum, weight| step(sum ^ weight.to_bits()).rotate_left(13)), want, "{dtype}");
        }
    }

    #[test]
    fn random_rows_are_of_about_unit_length() {
        for &dtype in DType::ALL {
            let weights = Matrix::random(dtype, 64, 512, 3).unwrap().to_f32();
            let length = (weights.iter().map(|weight| weight * weight).sum::<f32>() / 64.0).sqrt();
            assert!((0.7..1.4).contains(&length), "{dtype}: {length}");
        }
    }
}
