//! Weights whose sizes are known, and that are read only when they are loaded.

use std::ops::Range;
use std::rc::Rc;

use hotseat_backend_api::{DType, ExpertShape, ExpertStore, HostBytes, HostMemory, Layout, Matrix, tiling};
use hotseat_checkpoint::Tensor;
use hotseat_checkpoint::location::{Location, Order};

use crate::disk::{DiskLayer, Files, StoredExperts};
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Weight {
    pub(crate) dtype: DType,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// Whether its rows are gathered into RAM of their own, which unlike a file's pages cannot be let go.
    pub(crate) is_gathered: bool,
    /// A factor on its product, which is not part of the matrix that is read.
    pub(crate) scale: f32,
    /// Where its rows are, if a file has them just as they are read.
    pub(crate) location: Option<Rc<Location>>,
    make: Rc<dyn Fn() -> Result<Matrix>>,
}

/// A layer's routed experts.
pub(crate) struct Experts {
    pub(crate) shape: ExpertShape,
    pub(super) make: Box<dyn Fn() -> Result<ExpertStore>>,
    /// Absent in an outline and in a synthetic model.
    pub(super) stored: Option<StoredExperts>,
}

impl Experts {
    pub(crate) fn read(&self) -> Result<ExpertStore> {
        (self.make)()
    }

    /// Whether they are in files on this machine, which [`on_disk`](Self::on_disk) needs.
    pub(crate) fn is_in_files(&self) -> bool {
        self.stored.is_some()
    }

    /// Opens their files, so that they can be read one by one. None is read yet.
    pub(crate) fn on_disk(&self, files: &mut Files) -> Result<DiskLayer> {
        let stored = self.stored.as_ref().ok_or_else(crate::disk::not_in_files)?;
        DiskLayer::open(self.shape, stored, files)
    }
}

impl Weight {
    /// A tensor of this shape, as rows of its last dimension.
    pub(super) fn new(tensor: Tensor, shape: &[usize]) -> Result<Self> {
        tensor.check(shape)?;
        let (dtype, shape, (&cols, outer)) = (tensor.dtype(), shape.to_vec(), shape.split_last().unwrap_or((&1, &[])));
        if !cols.is_multiple_of(dtype.block_weights()) {
            let (name, block) = (tensor.name(), dtype.block_weights());
            return Err(Error::Unsupported(format!(
                "the rows of {name} have {cols} weights, and {dtype} needs a multiple of {block}"
            )));
        }
        let rows = outer.iter().product();
        Ok(Self {
            dtype,
            rows,
            cols,
            is_gathered: false,
            scale: 1.0,
            location: tensor.location().filter(|location| matches!(location.order, Order::Rows)).map(Rc::new),
            make: Rc::new(move || Ok(tensor.matrix(&shape)?)),
        })
    }

    pub(crate) fn read(&self) -> Result<Matrix> {
        (self.make)()
    }

    /// Whether both are clones of one weight.
    pub(crate) fn is_same(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.make, &other.make)
    }

    /// Its size when loaded.
    pub(crate) fn bytes(&self) -> u64 {
        tiling::tiled_bytes(self.dtype, self.rows, self.cols) as u64
    }

    fn then(&self, change: impl Fn(Matrix) -> hotseat_backend_api::Result<Matrix> + 'static) -> Self {
        let source = self.clone();
        Self { make: Rc::new(move || Ok(change(source.read()?)?)), location: None, ..*self }
    }

    pub(super) fn scaled(&self, factor: f32) -> Self {
        Self { scale: self.scale * factor, ..self.clone() }
    }

    /// A copy of its rows and then another's, if the two are stored alike.
    pub(super) fn above(&self, below: &Self) -> Option<Self> {
        if self.dtype != below.dtype || self.cols != below.cols || self.scale != below.scale {
            return None;
        }
        let rows = self.rows + below.rows;
        let parts = [self.clone(), below.clone()];
        let join = move || {
            let bytes = [parts[0].read()?.to_row_bytes(), parts[1].read()?.to_row_bytes()].concat();
            Ok(Matrix::new(parts[0].dtype, rows, parts[0].cols, Layout::Rows, HostBytes::copy_of(&bytes)?)?)
        };
        Some(Self { rows, is_gathered: true, make: Rc::new(join), location: None, ..*self })
    }

    /// A copy in which each of its rows goes on with the same row of another, if the two are stored alike.
    pub(super) fn beside(&self, right: &Self) -> Option<Self> {
        if self.dtype != right.dtype || self.rows != right.rows || self.scale != right.scale {
            return None;
        }
        let cols = self.cols + right.cols;
        let left = self.clone();
        let right = right.clone();
        let join = move || {
            let left_bytes = left.read()?.to_row_bytes();
            let right_bytes = right.read()?.to_row_bytes();
            let left_rows = left_bytes.chunks_exact(left.dtype.row_bytes(left.cols));
            let right_rows = right_bytes.chunks_exact(right.dtype.row_bytes(right.cols));
            let parts: Vec<&[u8]> = left_rows.zip(right_rows).flat_map(|(start, end)| [start, end]).collect();
            Ok(Matrix::new(left.dtype, left.rows, cols, Layout::Rows, HostBytes::copy_of(&parts.concat())?)?)
        };
        Some(Self { cols, is_gathered: true, make: Rc::new(join), location: None, ..*self })
    }

    /// Some of its rows, without a copy.
    pub(super) fn slice_rows(&self, rows: Range<usize>) -> Self {
        Self { rows: rows.len(), ..self.then(move |matrix| matrix.slice_rows(rows.clone())) }
    }

    /// A copy in which each of `rows` rows comes from its `source`. Rows are quantised apart, so it is exact.
    pub(super) fn gather(&self, rows: usize, source: impl Fn(usize) -> usize + 'static) -> Self {
        let size = self.dtype.row_bytes(self.cols);
        let gather = move |matrix: Matrix| {
            let mut memory = HostMemory::for_weights(rows * size)?;
            for (row, out) in memory.chunks_exact_mut(size).enumerate() {
                out.copy_from_slice(&matrix.bytes()[source(row) * size..][..size]);
            }
            matrix.bytes().release();
            Matrix::new(matrix.dtype(), rows, matrix.cols(), Layout::Rows, memory.freeze()?)
        };
        Self { rows, is_gathered: true, ..self.then(gather) }
    }

    /// For rows that come in repeating parts of these lengths, one weight for each part.
    pub(super) fn deinterleave<const N: usize>(&self, lengths: [usize; N]) -> [Self; N] {
        let period: usize = lengths.iter().sum();
        std::array::from_fn(|part| {
            let start: usize = lengths[..part].iter().sum();
            let len = lengths[part];
            self.gather(self.rows / period * len, move |row| row / len * period + start + row % len)
        })
    }

    /// Makes it block-diagonal.
    pub(super) fn in_heads(&self, heads: usize) -> Self {
        self.then(move |matrix| matrix.in_heads(heads))
    }

    /// Transposes each head's part. Blocks do not survive that, so quantised weights become half precision.
    pub(super) fn transpose_heads(&self, heads: usize) -> Self {
        let (dtype, rows, cols) =
            (if self.dtype.is_float() { self.dtype } else { DType::F16 }, self.rows / heads, self.cols);
        let transpose = move |matrix: Matrix| {
            let values = matrix.to_f32();
            let head =
                |values: &[f32]| (0..rows * cols).map(|at| values[at % rows * cols + at / rows]).collect::<Vec<_>>();
            Matrix::from_f32(dtype, rows, &values.chunks(rows * cols).flat_map(head).collect::<Vec<_>>())
        };
        Self { dtype, rows: heads * cols, cols: rows, ..self.then(transpose) }
    }
}
