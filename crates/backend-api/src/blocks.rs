//! The scalar reference for every weight format, in the file's own layout.

use half::{bf16, f16};

use crate::DType;

impl DType {
    /// Decodes whole blocks (or single floats) into `out`, which must have room for exactly that many weights.
    pub fn dequantize(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Self::F32 => each(bytes, out, |&bytes, [out]| *out = f32::from_le_bytes(bytes)),
            Self::F16 => each(bytes, out, |&bytes, [out]| *out = f16::from_le_bytes(bytes).to_f32_const()),
            Self::BF16 => each(bytes, out, |&bytes, [out]| *out = bf16::from_le_bytes(bytes).to_f32()),
            Self::Q8_0 => each(bytes, out, q8_0),
            Self::Q4_0 => each(bytes, out, q4_0),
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

fn q4_0(block: &[u8; 18], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    for (i, &byte) in block[2..].iter().enumerate() {
        out[i] = scale * (f32::from(byte & 15) - 8.0);
        out[i + 16] = scale * (f32::from(byte >> 4) - 8.0);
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
    fn every_format_decodes_as_candle_does() {
        use GgmlDType::*;
        for (&dtype, theirs) in DType::ALL.iter().zip([F32, F16, BF16, Q8_0, Q4_0, Q4K, Q5K, Q6K]) {
            let matrix = Matrix::random(dtype, 4, 512, 1).unwrap();
            let tensor = qtensor_from_ggml(theirs, matrix.bytes(), vec![4, 512], &Device::Cpu).unwrap();
            let want: Vec<f32> = tensor.dequantize(&Device::Cpu).unwrap().flatten_all().unwrap().to_vec1().unwrap();
            assert_eq!(matrix.to_f32(), want, "{dtype}");
        }
    }
}
