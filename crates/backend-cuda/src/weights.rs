//! Dense weights on the device.

use candle_core::quantized::{GgmlDType, QMatMul, ggml_file::qtensor_from_ggml};
use candle_core::{Device, Result, Tensor};
use hotseat_backend_api::{DType, Matrix};

use crate::kernels::Tiles;

pub(crate) struct DeviceMatrix {
    pub(crate) rows: usize,
    /// Of all its heads together.
    pub(crate) cols: usize,
    pub(crate) form: Form,
}

pub(crate) enum Form {
    /// For candle's tuned kernels, in the file's layout.
    Quantised(QMatMul),
    /// For our own.
    Tiled(Tiles),
    /// For cuBLAS, where there is no other way, as `[head, row, column]`.
    Floats(Tensor),
}

/// Whether a matrix needs our own kernels, if it is not to be widened or to have its heads' inputs rearranged.
pub(crate) fn wants_own_kernels(matrix: &Matrix) -> bool {
    matrix.heads() > 1 || (matrix.dtype() != DType::F32 && in_candle(matrix).is_none())
}

/// The quantised matrices that candle multiplies.
fn in_candle(matrix: &Matrix) -> Option<GgmlDType> {
    Some(match matrix.dtype() {
        _ if matrix.heads() > 1 => return None,
        // On the CPU, candle takes these types' blocks in pairs.
        DType::Q4_1 | DType::Q5_0 | DType::Q5_1 if !matrix.cols().is_multiple_of(64) => return None,
        DType::Q8_0 => GgmlDType::Q8_0,
        DType::Q4_0 => GgmlDType::Q4_0,
        DType::Q4_1 => GgmlDType::Q4_1,
        DType::Q5_0 => GgmlDType::Q5_0,
        DType::Q5_1 => GgmlDType::Q5_1,
        DType::Q2_K => GgmlDType::Q2K,
        DType::Q3_K => GgmlDType::Q3K,
        DType::Q4_K => GgmlDType::Q4K,
        DType::Q5_K => GgmlDType::Q5K,
        DType::Q6_K => GgmlDType::Q6K,
        _ => return None,
    })
}

impl DeviceMatrix {
    /// Also returns the bytes that it takes.
    pub(crate) fn upload(matrix: &Matrix, device: &Device, own_kernels: bool) -> Result<(Self, usize)> {
        let (rows, cols, heads) = (matrix.rows(), matrix.cols(), matrix.heads());
        let (form, bytes) = match in_candle(matrix) {
            _ if own_kernels => {
                let bytes = Tensor::new(matrix.tiled(0..matrix.tiles(), &mut Vec::new()), device)?;
                (Form::Tiled(Tiles { dtype: matrix.dtype(), heads, bytes }), matrix.tiled_bytes())
            }
            Some(theirs) => {
                let tensor = qtensor_from_ggml(theirs, &matrix.to_row_bytes(), vec![rows, cols], device)?;
                (Form::Quantised(QMatMul::QTensor(tensor.into())), matrix.tiled_bytes())
            }
            None => {
                let floats = Tensor::from_vec(matrix.to_f32(), (heads, rows / heads, cols), device)?;
                (Form::Floats(floats), rows * cols * size_of::<f32>())
            }
        };
        Ok((Self { rows, cols: heads * cols, form }, bytes))
    }
}
