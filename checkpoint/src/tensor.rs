//! Named weights, still in their files.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hotseat_backend_api::{DType, HostBytes, Layout, Matrix};

use crate::location::{Location, Order, Place, SourceFile};
use crate::{Error, Result, reorder};

/// One tensor of a checkpoint. Cloning copies no weights.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: DType,
    pub(crate) bytes: HostBytes,
    pub(crate) storage: Storage,
    /// Where `bytes` start, if they are in a file on this machine.
    pub(crate) place: Option<Place>,
}

/// How a file's bytes differ from rows of GGUF's blocks.
#[derive(Clone, Debug)]
pub(crate) enum Storage {
    Rows,
    /// Floats whose last two dimensions have changed places.
    Transposed,
    /// MXFP4 with neighbouring weights in one byte, and each block's exponent kept apart.
    Nibbles {
        exponents: HostBytes,
        exponents_place: Option<Place>,
    },
    /// Only its header has been read.
    Absent {
        is_reordered: bool,
    },
}

impl Storage {
    fn is_reordered(&self) -> bool {
        match *self {
            Self::Rows => false,
            Self::Transposed | Self::Nibbles { .. } => true,
            Self::Absent { is_reordered } => is_reordered,
        }
    }
}

impl Tensor {
    pub(crate) fn new(name: String, shape: Vec<usize>, dtype: DType, bytes: HostBytes) -> Self {
        Self { name, shape, dtype, bytes, storage: Storage::Rows, place: None }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its dimensions, the outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Its weight type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Checks its dimensions, and gives it as rows of the last one: a view, unless the file has them in another order.
    pub fn matrix(&self, shape: &[usize]) -> Result<Matrix> {
        self.check(shape)?;
        let (cols, outer) = shape.split_last().unwrap_or((&1, &[]));
        let matrix = Matrix::new(self.dtype, outer.iter().product(), *cols, Layout::Rows, self.rows()?);
        matrix.map_err(|error| self.error(error.to_string()))
    }

    /// Checks its dimensions, and decodes it. In an outline it is zeros.
    pub fn values(&self, shape: &[usize]) -> Result<Vec<f32>> {
        self.check(shape)?;
        let mut values = vec![0.0; shape.iter().product()];
        if !matches!(self.storage, Storage::Absent { .. }) {
            self.dtype.dequantize(&self.rows()?, &mut values);
        }
        Ok(values)
    }

    /// Where and how its file has it. A tensor of an outline or of a synthetic model is in no file.
    #[doc(hidden)]
    pub fn location(&self) -> Option<Location> {
        let mut name = self.name.clone();
        let order = match &self.storage {
            Storage::Rows => Order::Rows,
            Storage::Transposed => Order::Transposed,
            Storage::Nibbles { exponents_place, .. } => {
                name.push_str("_blocks");
                Order::Nibbles { exponents_name: format!("{}_scales", self.name), exponents: exponents_place.clone()? }
            }
            Storage::Absent { .. } => return None,
        };
        Some(Location { name, start: self.place.clone()?, order })
    }

    pub(crate) fn rows(&self) -> Result<HostBytes> {
        match (&self.storage, &self.shape[..]) {
            (Storage::Transposed, &[.., rows, cols]) => reorder::transpose(&self.bytes, self.dtype, [cols, rows]),
            (Storage::Nibbles { exponents, .. }, _) => reorder::join_mxfp4(&self.bytes, exponents),
            (Storage::Absent { .. }, _) => {
                Err(self.error("this is only an outline of the model, which cannot be run".into()))
            }
            _ => Ok(self.bytes.clone()),
        }
    }

    /// Checks its dimensions, and reads no weights. Those of length 1 do not count, since converters drop them.
    pub fn check(&self, shape: &[usize]) -> Result<()> {
        let long = |shape: &[usize]| shape.iter().copied().filter(|&len| len != 1).collect::<Vec<_>>();
        if long(&self.shape) != long(shape) || shape.contains(&0) {
            return Err(self.error(format!("its shape is {:?}, where the configuration implies {shape:?}", self.shape)));
        }
        Ok(())
    }

    pub(crate) fn error(&self, problem: String) -> Error {
        Error::Tensor { name: self.name.clone(), problem }
    }
}

/// A checkpoint's tensors by name.
#[derive(Clone, Debug, Default)]
pub struct Weights {
    pub(crate) tensors: BTreeMap<String, Tensor>,
    /// Lists of little-endian 64-bit integers, which are a hash's constants and no weights.
    pub(crate) integers: BTreeMap<String, HostBytes>,
    pub(crate) files: Vec<PathBuf>,
}

impl Weights {
    /// Looks at a tensor.
    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    /// Removes a tensor, so that [`names`](Self::names) ends up listing what nobody wanted.
    pub fn take(&mut self, name: &str) -> Result<Tensor> {
        self.tensors
            .remove(name)
            .ok_or_else(|| Error::Tensor { name: name.into(), problem: "the model lacks it".into() })
    }

    /// Removes a tensor of whole numbers, such as the constants of an n-gram hash. Of an outline it may be empty.
    pub fn take_integers(&mut self, name: &str) -> Result<Vec<u64>> {
        let lacking = || Error::Tensor { name: name.into(), problem: "the model lacks it, as 64-bit integers".into() };
        let bytes = self.integers.remove(name).ok_or_else(lacking)?;
        Ok(bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }

    /// The names of the tensors that have not been taken.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().chain(self.integers.keys()).map(String::as_str)
    }

    /// Whether the file has its experts in an order that no kernel reads. They are then copied, and cannot stay mapped.
    pub fn has_reordered_experts(&self) -> bool {
        self.tensors.values().any(|tensor| tensor.storage.is_reordered())
    }

    pub(crate) fn into_outline(mut self) -> Self {
        for tensor in self.tensors.values_mut() {
            tensor.storage = Storage::Absent { is_reordered: tensor.storage.is_reordered() };
        }
        self
    }

    pub(crate) fn insert(&mut self, tensor: Tensor) {
        self.tensors.insert(tensor.name.clone(), tensor);
    }
}

/// A file of weights, or just the start of one.
pub(crate) struct WeightFile {
    pub(crate) bytes: HostBytes,
    pub(crate) len: usize,
    /// Present if `bytes` map a file on this machine.
    pub(crate) source: Option<Arc<SourceFile>>,
}

impl WeightFile {
    pub(crate) fn whole(bytes: HostBytes) -> Self {
        Self { len: bytes.len(), bytes, source: None }
    }

    pub(crate) fn place(&self, offset: usize) -> Option<Place> {
        Some(Place { file: self.source.clone()?, offset: offset as u64 })
    }

    /// The bytes of a tensor, which are none where only the start was read, unless they lie beyond the file's end.
    pub(crate) fn part(&self, range: std::ops::Range<usize>) -> Option<HostBytes> {
        self.bytes.slice(if self.bytes.len() < self.len && range.end <= self.len { 0..0 } else { range })
    }
}

pub(crate) fn unsupported_type(tensor: &str, stored_as: &str) -> String {
    let supported: Vec<_> = DType::ALL.iter().map(DType::to_string).collect();
    format!("tensor {tensor} has the unsupported weight type {stored_as}; supported are {}", supported.join(", "))
}

/// Maps a file of weights, and recognises what a failed download leaves in its place.
pub(crate) fn map_weights(path: &Path) -> Result<WeightFile> {
    let file = File::open(path).map_err(Error::io(path))?;
    let source = SourceFile::new(path, &file.metadata().map_err(Error::io(path))?);
    let bytes = HostBytes::map(&file).map_err(Error::io(path))?;
    let start = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    let problem = if bytes.is_empty() {
        "the file is empty; download it again"
    } else if start.starts_with(b"<!doctype") || start.starts_with(b"<html") {
        "this is a web page (HTML), not a model; download the file itself, and sign in first if it is gated"
    } else if start.starts_with(b"version https://git-lfs") {
        "this is a Git LFS pointer, not a model; run `git lfs pull`"
    } else {
        return Ok(WeightFile { source: Some(Arc::new(source)), ..WeightFile::whole(bytes) });
    };
    Err(Error::invalid(path, problem))
}
