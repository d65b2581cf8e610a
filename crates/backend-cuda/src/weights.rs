//! Dense weights on the device.

use candle_core::quantized::{GgmlDType, QMatMul, ggml_file::qtensor_from_ggml};
use candle_core::{Device, Result, Tensor};
use hotseat_backend_api::{DType, Matrix};

pub(crate) struct DeviceMatrix {
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    pub(crate) form: Form,
}

pub(crate) enum Form {
    /// For candle's tuned kernels, in the file's layout.
    Quantised(QMatMul),
    /// For our own.
    Tiled(DType, Tensor),
    /// For cuBLAS, where there is no other way.
    Floats(Tensor),
}

/// The quantised types that candle multiplies.
pub(crate) fn in_candle(dtype: DType) -> Option<GgmlDType> {
    Some(match dtype {
        DType::Q8_0 => GgmlDType::Q8_0,
        DType::Q4_0 => GgmlDType::Q4_0,
        DType::Q4_K => GgmlDType::Q4K,
        DType::Q5_K => GgmlDType::Q5K,
        DType::Q6_K => GgmlDType::Q6K,
        _ => return None,
    })
}

impl DeviceMatrix {
    /// Also returns the bytes that it takes.
    pub(crate) fn upload(matrix: &Matrix, device: &Device, own_kernels: bool) -> Result<(Self, usize)> {
        let (rows, cols, dtype) = (matrix.rows(), matrix.cols(), matrix.dtype());
        let (form, bytes) = match in_candle(dtype) {
            _ if own_kernels => (
                Form::Tiled(dtype, Tensor::new(matrix.tiled(0..matrix.tiles(), &mut Vec::new()), device)?),
                matrix.tiled_bytes(),
            ),
            Some(theirs) => {
                let tensor = qtensor_from_ggml(theirs, &matrix.to_row_bytes(), vec![rows, cols], device)?;
                (Form::Quantised(QMatMul::QTensor(tensor.into())), matrix.tiled_bytes())
            }
            None => {
                (Form::Floats(Tensor::from_vec(matrix.to_f32(), (rows, cols), device)?), rows * cols * size_of::<f32>())
            }
        };
        Ok((Self { rows, cols, form }, bytes))
    }
}
