//! Products with weights.

use hotseat_backend_api::op::Matmul;
use hotseat_backend_api::tiling::{TILE_ROWS, tile_bytes};
use hotseat_backend_api::{DType, Result, View};

use super::{Bound, Executor};
use crate::dispatch::{Dispatch, float};
use crate::kernels::{Kernel, Product};
use crate::weights::DeviceMatrix;

/// Tokens that a tiled workgroup multiplies.
pub(super) const BATCH: usize = 32;
const TILED_ROWS: usize = 64;

impl Product {
    /// For a few tokens, reading the weights once for each costs less than a mostly empty batch.
    pub(super) fn for_tokens(tokens_per_matrix: usize) -> Self {
        if tokens_per_matrix <= 4 { Self::Vector } else { Self::Tiled }
    }

    pub(super) fn row_groups(self, rows: usize) -> usize {
        rows.div_ceil(if self == Self::Vector { TILE_ROWS } else { TILED_ROWS })
    }
}

/// The fields of `Shape` in product.wgsl. The input and the output are the first head's.
pub(super) fn shape_params(dtype: DType, input: &Operand, output: View, scale: f32, accumulate: bool) -> [usize; 10] {
    let (from, tile_words) = (input.view, tile_bytes(dtype, input.view.width) / 4);
    [
        output.width,
        from.width,
        tile_words,
        from.offset,
        from.stride,
        input.words(from.width),
        output.offset,
        output.stride,
        float(scale),
        accumulate.into(),
    ]
}

/// For 32 rounded activations: eight of quants, a scale, two sums and padding.
const WORDS_PER_GROUP: usize = 12;

/// A product's input, as its kernel reads it. The view's width stays the number of columns.
pub(super) struct Operand {
    pub(super) buffer: wgpu::Buffer,
    pub(super) view: View,
    is_rounded: bool,
}

impl Operand {
    fn words(&self, columns: usize) -> usize {
        if self.is_rounded { columns / 32 * WORDS_PER_GROUP } else { columns }
    }

    fn of_head(&self, head: usize, cols: usize) -> Self {
        let mut view = self.view;
        (view.offset, view.width) = (view.offset + head * self.words(cols), cols);
        Self { buffer: self.buffer.clone(), view, is_rounded: self.is_rounded }
    }
}

impl Executor {
    pub(super) fn operand(&mut self, dtype: DType, Bound { buffer, mut view }: Bound) -> Result<Operand> {
        if !self.recorder.gpu.features.packs(dtype) {
            return Ok(Operand { buffer: buffer.clone(), view, is_rounded: false });
        }
        let (groups, mut held) = (view.width / 32, self.quantised.take());
        let quantised = self.scratch(&mut held, view.rows * groups * WORDS_PER_GROUP)?.clone();
        self.quantised = held;
        self.dispatch(&Dispatch {
            kernel: Kernel::Quantise,
            reads: &[buffer],
            writes: &[&quantised],
            params: &[view.offset, view.stride, groups],
            groups: [groups.div_ceil(32), view.rows, 1],
        })?;
        (view.offset, view.stride) = (0, groups * WORDS_PER_GROUP);
        Ok(Operand { buffer: quantised, view, is_rounded: true })
    }

    pub(crate) fn matmul(&mut self, op: &Matmul, matrices: &[DeviceMatrix], [input, output]: [Bound; 2]) -> Result<()> {
        let (tokens, mut first) = (op.input.rows, 0);
        let product = Product::for_tokens(tokens);
        let (mut operands, codebooks) = ([None, None], self.codebooks.clone());
        for matrix in op.weights.iter().map(|id| &matrices[id.0]) {
            let input = match &mut operands[usize::from(matrix.dtype.is_float())] {
                Some(operand) => operand,
                none => none.insert(self.operand(matrix.dtype, input)?),
            };
            let head_rows = matrix.rows / matrix.heads;
            for (rows, piece) in &matrix.pieces {
                let (heads, start) = (rows.len().div_ceil(head_rows), first + rows.start);
                let input = input.of_head(rows.start / head_rows, matrix.cols);
                let columns = op.output.slice_columns(start..start + rows.len() / heads);
                let mut params = [tokens; 11];
                params[..10].copy_from_slice(&shape_params(matrix.dtype, &input, columns, op.scale, op.accumulate));
                let jobs = if product == Product::Vector { tokens } else { tokens.div_ceil(BATCH) };
                self.dispatch(&Dispatch {
                    kernel: Kernel::Dense(product, matrix.dtype),
                    reads: &[piece, &input.buffer, &codebooks],
                    writes: &[output.buffer],
                    params: &params,
                    groups: [product.row_groups(columns.width), jobs, heads],
                })?;
            }
            first += matrix.rows;
        }
        Ok(())
    }
}
