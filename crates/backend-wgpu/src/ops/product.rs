//! Products with weights.

use hotseat_backend_api::op::Matmul;
use hotseat_backend_api::tiling::{TILE_ROWS, tile_bytes};
use hotseat_backend_api::{DType, Result, View};

use super::{Bound, Executor};
use crate::kernels::{Dispatch, Kernel, Product, float};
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

/// The fields of `Shape` in product.wgsl.
pub(super) fn shape_params(dtype: DType, input: View, output: View, scale: f32, accumulate: bool) -> [usize; 9] {
    let (tile_words, scale) = (tile_bytes(dtype, input.width) / 4, float(scale));
    [
        output.width,
        input.width,
        tile_words,
        input.offset,
        input.stride,
        output.offset,
        output.stride,
        scale,
        accumulate.into(),
    ]
}

/// A product's input, as its kernel reads it. The view's width stays the number of columns.
pub(super) struct Operand {
    pub(super) buffer: wgpu::Buffer,
    pub(super) view: View,
}

impl Executor {
    pub(super) fn operand(&mut self, dtype: DType, Bound { buffer, mut view }: Bound) -> Result<Operand> {
        /// Eight of quants, a scale, two sums and padding.
        const WORDS_PER_GROUP: usize = 12;
        if !self.recorder.gpu.features.packs(dtype) {
            return Ok(Operand { buffer: buffer.clone(), view });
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
        Ok(Operand { buffer: quantised, view })
    }

    pub(crate) fn matmul(&mut self, op: &Matmul, matrices: &[DeviceMatrix], [input, output]: [Bound; 2]) -> Result<()> {
        let (tokens, mut first) = (op.input.rows, 0);
        let product = Product::for_tokens(tokens);
        let mut operands = [None, None];
        for matrix in op.weights.iter().map(|id| &matrices[id.0]) {
            let input = match &mut operands[usize::from(matrix.dtype.is_float())] {
                Some(operand) => operand,
                none => none.insert(self.operand(matrix.dtype, input)?),
            };
            for (rows, piece) in &matrix.pieces {
                let columns = op.output.slice_columns(first + rows.start..first + rows.end);
                let mut params = [tokens; 10];
                params[..9].copy_from_slice(&shape_params(matrix.dtype, input.view, columns, op.scale, op.accumulate));
                let jobs = if product == Product::Vector { tokens } else { tokens.div_ceil(BATCH) };
                self.dispatch(&Dispatch {
                    kernel: Kernel::Dense(product, matrix.dtype),
                    reads: &[piece, &input.buffer],
                    writes: &[output.buffer],
                    params: &params,
                    groups: [product.row_groups(rows.len()), jobs, 1],
                })?;
            }
            first += matrix.rows;
        }
        Ok(())
    }
}
