//! Weight types.

use std::fmt;

/// How weights are stored. The block formats are GGUF's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(non_camel_case_types, reason = "these are the names that every GGUF tool uses")]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// 32 signed bytes with one scale.
    Q8_0,
    /// 32 nibbles, offset by 8, with one scale.
    Q4_0,
    /// 256 nibbles, with a 6-bit scale and minimum for each 32.
    Q4_K,
    /// As `Q4_K`, with a fifth bit.
    Q5_K,
    /// 256 six-bit values, offset by 32, with an 8-bit scale for each 16.
    Q6_K,
}

impl DType {
    /// Every type.
    pub const ALL: &[Self] =
        &[Self::F32, Self::F16, Self::BF16, Self::Q8_0, Self::Q4_0, Self::Q4_K, Self::Q5_K, Self::Q6_K];

    /// Weights in a block. Floats count in blocks of 8, the least that a kernel reads.
    pub const fn block_weights(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => 8,
            Self::Q8_0 | Self::Q4_0 => 32,
            Self::Q4_K | Self::Q5_K | Self::Q6_K => 256,
        }
    }

    /// Bytes in a block.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::BF16 => 16,
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q4_K => 144,
            Self::Q5_K => 176,
            Self::Q6_K => 210,
        }
    }

    /// Whether weights are stored one by one, without scales.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// The size of `weights` weights, or `None` if they are not whole blocks or it overflows.
    pub fn bytes_for(self, weights: usize) -> Option<usize> {
        if self.is_float() {
            return weights.checked_mul(self.block_bytes() / self.block_weights());
        }
        let blocks = weights.is_multiple_of(self.block_weights()).then_some(weights / self.block_weights())?;
        blocks.checked_mul(self.block_bytes())
    }

    /// The size of a row whose length is already known to be whole blocks.
    pub const fn row_bytes(self, cols: usize) -> usize {
        cols / self.block_weights() * self.block_bytes()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
