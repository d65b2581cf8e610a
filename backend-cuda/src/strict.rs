//! candle's operations, held on every device to what their CUDA versions need, so that a test on the CPU catches what
//! would fail or crawl on a GPU.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};
use hotseat_backend_api::View;

use crate::recording::must_wait;

/// A view with its buffer, which is a flat tensor of floats.
#[derive(Clone, Copy)]
pub(crate) struct Bound<'a> {
    pub(crate) buffer: &'a Tensor,
    pub(crate) view: View,
    /// Whether the operation is being recorded. candle's operations would run at once, so they are then refused.
    pub(crate) is_recorded: bool,
}

/// Finds the buffer of any of an operation's views.
pub(crate) type Bind<'a> = &'a dyn Fn(View) -> Bound<'a>;

impl Bound<'_> {
    pub(crate) fn with(self, view: View) -> Self {
        Self { view, ..self }
    }

    pub(crate) fn slice_rows(self, rows: Range<usize>) -> Self {
        self.with(self.view.slice_rows(rows))
    }

    /// Whole strides that hold the view, and its first column in them. A view may not wrap around a stride's end.
    fn strides(self) -> Result<(Tensor, usize)> {
        if self.is_recorded {
            return Err(must_wait());
        }
        let View { offset, rows, width, stride, .. } = self.view;
        let (column, stride) = if rows == 1 || width == stride { (0, width) } else { (offset % stride, stride) };
        Ok((self.buffer.narrow(0, offset - column, rows * stride)?.reshape((rows, stride))?, column))
    }

    /// Its contents as a contiguous `[rows, width]`.
    pub(crate) fn get(self) -> Result<Tensor> {
        let (strides, column) = self.strides()?;
        strides.narrow(1, column, self.view.width)?.contiguous()
    }

    pub(crate) fn set(self, values: &Tensor) -> Result<()> {
        let (strides, column) = self.strides()?;
        strides.slice_set(&values.reshape((self.view.rows, self.view.width))?, 1, column)
    }

    /// Values of one row serve for all.
    pub(crate) fn add_scaled(self, scale: f32, values: &Tensor) -> Result<()> {
        self.set(&self.get()?.broadcast_add(&values.affine(scale.into(), 0.0)?)?)
    }
}

fn require_contiguous(tensor: &Tensor, operation: &str) -> Result<()> {
    if !tensor.is_contiguous() {
        bail!("{operation} on CUDA needs a contiguous tensor, not {:?}", tensor.layout());
    }
    Ok(())
}

/// `a · b`, or `a · bᵀ`. cuBLAS takes one type, and no strides but those of a plain or a transposed matrix.
pub(crate) fn matmul(a: &Tensor, b: &Tensor, transposed: bool) -> Result<Tensor> {
    [a, b].into_iter().try_for_each(|factor| require_contiguous(factor, "matmul"))?;
    if [a.dtype(), b.dtype()] != [DType::F32; 2] {
        bail!("matmul would round to {:?} and {:?}", a.dtype(), b.dtype());
    }
    if transposed { a.matmul(&b.t()?) } else { a.matmul(b) }
}

/// Indexing on CUDA takes a contiguous source and contiguous `U32` indices.
pub(crate) fn select(source: &Tensor, indices: &[u32], dim: usize) -> Result<Tensor> {
    require_contiguous(source, "index_select")?;
    source.index_select(&Tensor::new(indices, source.device())?, dim)
}

/// Waits for the device. candle downloads a tensor's whole storage, so a part of one is first copied out.
pub(crate) fn download<T: candle_core::WithDType>(parts: &[Tensor]) -> Result<Vec<T>> {
    let parts = parts.iter().map(Tensor::flatten_all).collect::<Result<Vec<_>>>()?;
    if let [part] = &parts[..] { part.force_contiguous()? } else { Tensor::cat(&parts, 0)? }.to_vec1()
}
