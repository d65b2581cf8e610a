//! The fixed tables of the IQ types and of MXFP4.

mod entries;

use crate::DType;

/// What the nibbles of `IQ4_NL` and `IQ4_XS` stand for.
pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice what the nibbles of `MXFP4` stand for.
pub const MXFP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Short runs of weights, which a block names by their index.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Codebook {
    /// Weights in an entry: 4 or 8.
    pub width: usize,
    /// The values that a weight can take.
    pub levels: &'static [u8],
    /// Each weight's level in `16 / width` bits: the even weights' in the low byte, and the odd ones' in the high.
    pub entries: &'static [u16],
}

impl Codebook {
    /// The codebook of a type that has one. The ternary levels of `IQ1` are given times 8, plus 16.
    pub const fn of(dtype: DType) -> Option<Self> {
        const TWO_BIT: &[u8] = &[8, 25, 43];
        let (width, levels, entries): (_, &[u8], &[u16]) = match dtype {
            DType::IQ3_S => (4, &[1, 3, 5, 7, 9, 11, 13, 15], &entries::IQ3_S),
            DType::IQ3_XXS => (4, &[4, 12, 20, 28, 36, 44, 52, 62], &entries::IQ3_XXS),
            DType::IQ2_S => (8, TWO_BIT, &entries::IQ2_S),
            DType::IQ2_XS => (8, TWO_BIT, &entries::IQ2_XS),
            DType::IQ2_XXS => (8, TWO_BIT, &entries::IQ2_XXS),
            DType::IQ1_M | DType::IQ1_S => (8, &[8, 16, 24], &entries::IQ1_S),
            _ => return None,
        };
        Some(Self { width, levels, entries })
    }

    /// One weight of an entry.
    pub(crate) fn weight(&self, entry: usize, weight: usize) -> u8 {
        let bits = 16 / self.width;
        self.levels[usize::from(self.entries[entry] >> (weight % 2 * 8 + weight / 2 * bits)) & ((1 << bits) - 1)]
    }

    /// All entries with a byte for each weight, as a GPU reads them.
    pub fn words(&self) -> Vec<u32> {
        let byte = |at: usize| self.weight(at / self.width, at % self.width);
        let word = |word: usize| u32::from_le_bytes(std::array::from_fn(|at| byte(4 * word + at)));
        (0..self.entries.len() * self.width / 4).map(word).collect()
    }
}

/// What an `NVFP4` scale multiplies [`MXFP4_LEVELS`] by: half of an 8-bit float with four bits of exponent and three
/// of fraction. As in ggml, the highest bit is no sign and is ignored, except that `0x7f` alone stands for zero.
pub const fn nvfp4_scale(code: u8) -> f32 {
    let exponent = code >> 3 & 15;
    let fraction = (code & 7) as u32;
    let in_1024ths = match (code, exponent) {
        (0x7f, _) => 0,
        (_, 0) => fraction,
        _ => (8 + fraction) << (exponent - 1),
    };
    in_1024ths as f32 / 1024.0
}
