//! Named weights, still in their files.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use hotseat_backend_api::{DType, HostBytes, Layout, Matrix};

use crate::{Error, Result};

/// One tensor of a checkpoint. Cloning copies no weights.
#[derive(Clone, Debug)]
pub struct Tensor {
    pub(crate) name: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) dtype: DType,
    pub(crate) bytes: HostBytes,
}

impl Tensor {
    /// Its dimensions, the outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Checks its dimensions, and views it as rows of the last one.
    pub fn matrix(&self, shape: &[usize]) -> Result<Matrix> {
        let (cols, outer) = self.expect(shape)?.split_last().unwrap_or((&1, &[]));
        let matrix = Matrix::new(self.dtype, outer.iter().product(), *cols, Layout::Rows, self.bytes.clone());
        matrix.map_err(|error| self.error(error.to_string()))
    }

    /// Checks that it is a vector of this length, and decodes it.
    pub fn vector(&self, len: usize) -> Result<Vec<f32>> {
        self.expect(&[len])?;
        let mut values = vec![0.0; len];
        self.dtype.dequantize(&self.bytes, &mut values);
        Ok(values)
    }

    fn expect(&self, shape: &[usize]) -> Result<&[usize]> {
        if self.shape != shape {
            return Err(self.error(format!("its shape is {:?}, where the configuration implies {shape:?}", self.shape)));
        }
        Ok(&self.shape)
    }

    pub(crate) fn error(&self, problem: String) -> Error {
        Error::Tensor { name: self.name.clone(), problem }
    }
}

/// A checkpoint's tensors by name.
#[derive(Clone, Debug, Default)]
pub struct Weights {
    pub(crate) tensors: BTreeMap<String, Tensor>,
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

    /// The names of the tensors that have not been taken.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(crate) fn insert(&mut self, tensor: Tensor) {
        self.tensors.insert(tensor.name.clone(), tensor);
    }
}

pub(crate) fn unsupported_type(tensor: &str, stored_as: &str) -> String {
    let supported: Vec<_> = DType::ALL.iter().map(DType::to_string).collect();
    format!("tensor {tensor} has the unsupported weight type {stored_as}; supported are {}", supported.join(", "))
}

/// Maps a file of weights, and recognises what a failed download leaves in its place.
pub(crate) fn map_weights(path: &Path) -> Result<HostBytes> {
    let bytes = File::open(path).and_then(|file| HostBytes::map(&file)).map_err(Error::io(path))?;
    let start = bytes[..bytes.len().min(64)].trim_ascii_start().to_ascii_lowercase();
    let problem = if bytes.is_empty() {
        "the file is empty; download it again"
    } else if start.starts_with(b"<!doctype") || start.starts_with(b"<html") {
        "this is a web page (HTML), not a model; download the file itself, and sign in first if it is gated"
    } else if start.starts_with(b"version https://git-lfs") {
        "this is a Git LFS pointer, not a model; run `git lfs pull`"
    } else {
        return Ok(bytes);
    };
    Err(Error::invalid(path, problem))
}
