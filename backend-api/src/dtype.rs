//! Weight types.

use std::fmt;

macro_rules! weight_types {
    ($($(#[$doc:meta])* $name:ident: $weights:literal in $bytes:literal,)*) => {
        /// How weights are stored. The block formats are GGUF's.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[expect(non_camel_case_types, reason = "these are the names that every GGUF tool uses")]
        pub enum DType {
            $($(#[$doc])* $name,)*
        }

        impl DType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// Weights in a block. Floats count in blocks of 8, the least that a kernel reads.
            pub const fn block_weights(self) -> usize {
                match self { $(Self::$name => $weights,)* }
            }

            /// Bytes in a block.
            pub const fn block_bytes(self) -> usize {
                match self { $(Self::$name => $bytes,)* }
            }
        }
    };
}

// So many weights in so many bytes.
weight_types! {
    /// IEEE single precision.
    F32: 8 in 32,
    /// IEEE half precision.
    F16: 8 in 16,
    /// The upper half of an `f32`.
    BF16: 8 in 16,
    /// Signed bytes with one scale.
    Q8_0: 32 in 34,
    /// Nibbles, offset by 8, with one scale.
    Q4_0: 32 in 18,
    /// Nibbles with a scale and a minimum.
    Q4_1: 32 in 20,
    /// As `Q4_0`, with a fifth bit.
    Q5_0: 32 in 22,
    /// As `Q4_1`, with a fifth bit.
    Q5_1: 32 in 24,
    /// Two bits, with a 4-bit scale and minimum for each 16.
    Q2_K: 256 in 84,
    /// Three bits, offset by 4, with a 6-bit scale for each 16.
    Q3_K: 256 in 110,
    /// Nibbles, with a 6-bit scale and minimum for each 32.
    Q4_K: 256 in 144,
    /// As `Q4_K`, with a fifth bit.
    Q5_K: 256 in 176,
    /// Six bits, offset by 32, with an 8-bit scale for each 16.
    Q6_K: 256 in 210,
    /// Nibbles that name unevenly spaced levels, with one scale.
    IQ4_NL: 32 in 18,
    /// The same levels, with a 6-bit scale for each 32.
    IQ4_XS: 256 in 136,
    /// Fours from a codebook of 512, with signs.
    IQ3_S: 256 in 110,
    /// Fours from a codebook of 256, with seven signs for each eight.
    IQ3_XXS: 256 in 98,
    /// Eights from a codebook of 1,024, with signs.
    IQ2_S: 256 in 82,
    /// Eights from a codebook of 512, with seven signs.
    IQ2_XS: 256 in 74,
    /// Eights from a codebook of 256, with seven signs.
    IQ2_XXS: 256 in 66,
    /// Ternary eights from a codebook of 2,048, each shifted up or down by ⅛.
    IQ1_M: 256 in 56,
    /// The same, with one shift for each 32.
    IQ1_S: 256 in 50,
    /// 4-bit floats that share a power of two.
    MXFP4: 32 in 17,
    /// Two bits, offset by 1, with one scale.
    Q2_0: 64 in 18,
    /// 4-bit floats, with an 8-bit float as the scale of each 16.
    NVFP4: 64 in 36,
}

impl DType {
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
