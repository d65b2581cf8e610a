//! The forms in which kernels read activations.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::DType;
use hotseat_backend_api::codebook::Codebook;

/// 32 activations in 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block32 {
    pub(crate) quants: [i8; 32],
    pub(crate) scale: f32,
    /// −128 × the sum of the quants: a weight type's offset is taken out once, by this, and not from every weight.
    pub(crate) correction: i32,
}

/// 16 activations in 8 bits, for weights that have a scale for each 16.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block16 {
    pub(crate) quants: [i8; 16],
    pub(crate) scale: f32,
    /// −[`OFFSET`](Self::OFFSET) × the sum of the quants.
    pub(crate) correction: i32,
}

impl Block16 {
    /// What a kernel adds to the weights' levels, to make them unsigned.
    pub(crate) const OFFSET: i8 = 16;
}

/// 256 activations in 8 bits. One scale for all lets a kernel stay in integers for a whole super-block.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block256 {
    pub(crate) quants: [i8; 256],
    pub(crate) sums_of_16: [i16; 16],
    pub(crate) sums_of_32: [i16; 8],
    pub(crate) scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Float,
    Blocks16,
    Blocks32,
    /// [`Block32`], in the order in which two-bit quants that lie in a row unpack.
    ForCrumbs,
    Blocks256,
    /// [`Block256`], in the order in which codebook entries of eight weights unpack.
    ForEights,
    /// [`Block256`], in the order in which codebook entries of four weights unpack.
    ForFours,
}

/// For each place among 16 neighbouring quants, the activation that is there.
///
/// A token is put in order once, and then meets thousands of rows. That spares every row the shuffles that would put its
/// weights in order.
pub(super) type Order = [usize; 16];

impl Format {
    pub(crate) const ROUNDED: [Self; 6] =
        [Self::Blocks16, Self::Blocks32, Self::ForCrumbs, Self::Blocks256, Self::ForEights, Self::ForFours];

    pub(super) const NATURAL: Order = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    /// A word has two weights of one entry, and the same two of the next.
    pub(super) const EIGHTS: Order = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15];
    /// A word has weights 3 and 1, or else 2 and 0, of one entry and of the next but one.
    pub(super) const FOURS: Order = [3, 1, 11, 9, 2, 0, 10, 8, 7, 5, 15, 13, 6, 4, 14, 12];
    /// A word has the same two bits of each of four bytes.
    pub(super) const CRUMBS: Order = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];

    pub(crate) fn for_weights(dtype: DType) -> Self {
        match (Codebook::of(dtype), dtype.block_weights()) {
            _ if dtype == DType::Q2_0 => Self::ForCrumbs,
            _ if dtype == DType::NVFP4 => Self::Blocks16,
            (Some(Codebook { width: 8, .. }), _) => Self::ForEights,
            (Some(_), _) => Self::ForFours,
            (None, 32) => Self::Blocks32,
            (None, 256) => Self::Blocks256,
            (None, _) => Self::Float,
        }
    }

    /// The 4-byte words that hold this many activations.
    pub(crate) fn words(self, activations: usize) -> usize {
        match self {
            Self::Float => activations,
            Self::Blocks16 => activations / 16 * size_of::<Block16>() / 4,
            Self::Blocks32 | Self::ForCrumbs => activations / 32 * size_of::<Block32>() / 4,
            Self::Blocks256 | Self::ForEights | Self::ForFours => activations / 256 * size_of::<Block256>() / 4,
        }
    }
}
