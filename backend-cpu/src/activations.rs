//! Activations in the form that a weight type's kernel reads.

use bytemuck::{Pod, Zeroable};
use hotseat_backend_api::{DType, Result};

use crate::ops::Executor;
use crate::pool::{Grid, GridMut};

/// 32 activations in 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block32 {
    pub(crate) quants: [i8; 32],
    pub(crate) scale: f32,
    /// −128 × the sum of the quants: a weight type's offset is taken out once, by this, and not from every weight.
    pub(crate) correction: i32,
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
    Blocks32,
    Blocks256,
}

impl Format {
    pub(crate) fn for_weights(dtype: DType) -> Self {
        match dtype.block_weights() {
            32 => Self::Blocks32,
            256 => Self::Blocks256,
            _ => Self::Float,
        }
    }

    /// The 4-byte words that hold this many activations.
    pub(crate) fn words(self, activations: usize) -> usize {
        match self {
            Self::Float => activations,
            Self::Blocks32 => activations / 32 * size_of::<Block32>() / 4,
            Self::Blocks256 => activations / 256 * size_of::<Block256>() / 4,
        }
    }
}

/// One operation's input, in each format that its weights need. A token is rounded once, for all its experts.
#[derive(Default)]
pub(crate) struct Activations {
    /// Indexed by [`Format`]; floats are read where they are.
    encoded: [Vec<u32>; 3],
}

impl Activations {
    pub(crate) fn prepare(
        &mut self,
        executor: &mut Executor,
        input: Grid<f32>,
        weights: impl Iterator<Item = DType> + Clone,
    ) -> Result<()> {
        for format in [Format::Blocks32, Format::Blocks256] {
            if weights.clone().any(|dtype| Format::for_weights(dtype) == format) {
                let (kernels, words) = (executor.kernels, format.words(input.width));
                let output =
                    GridMut::dense(at_least(&mut self.encoded[format as usize], input.rows * words), input.rows, words);
                executor.for_each_row(output, |row, out| kernels.encode(format, input.row(row), out))?;
            }
        }
        Ok(())
    }

    /// A row of the `input` that was last prepared.
    pub(crate) fn row<'a>(&'a self, input: Grid<'a, f32>, weights: DType, row: usize) -> &'a [u32] {
        match Format::for_weights(weights) {
            Format::Float => bytemuck::cast_slice(input.row(row)),
            format => Grid::dense(&self.encoded[format as usize], input.rows, format.words(input.width)).row(row),
        }
    }
}

/// The first `len` elements of a scratch vector, which only ever grows.
pub(crate) fn at_least<T: Clone + Default>(scratch: &mut Vec<T>, len: usize) -> &mut [T] {
    if scratch.len() < len {
        scratch.resize(len, T::default());
    }
    &mut scratch[..len]
}
