//! A folder in the layout of Hugging Face transformers.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use hotseat_backend_api::DType;
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::Value;

use crate::tensor::{map_weights, unsupported_type};
use crate::{Error, Result, Tensor, Weights};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";

pub(crate) struct Folder(pub(crate) PathBuf);

impl Folder {
    pub(crate) fn text(&self, name: &str) -> Result<Option<String>> {
        let path = self.0.join(name);
        match std::fs::read_to_string(&path) {
            Ok(text) => Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(Error::io(&path)(error)),
        }
    }

    pub(crate) fn json(&self, name: &str) -> Result<Option<Value>> {
        let parse = |text: String| serde_json::from_str(&text);
        let damaged = |error| Error::invalid(&self.0.join(name), format!("not valid JSON: {error}"));
        self.text(name)?.map(parse).transpose().map_err(damaged)
    }

    pub(crate) fn required_json(&self, name: &str) -> Result<Value> {
        self.json(name)?.ok_or_else(|| self.lacks(name))
    }

    pub(crate) fn lacks(&self, name: &str) -> Error {
        Error::invalid(&self.0, format!("the folder has no {name}; name a whole safetensors model, or a GGUF file"))
    }

    /// The names of the files that hold the weights.
    pub(crate) fn weight_files(&self) -> Result<BTreeSet<String>> {
        let Some(index) = self.json(INDEX)? else { return Ok([SINGLE_FILE.to_owned()].into()) };
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values()).filter_map(Value::as_str);
        Ok(shards.map(str::to_owned).collect())
    }

    pub(crate) fn weights(&self) -> Result<Weights> {
        let mut weights = Weights::default();
        for name in self.weight_files()? {
            let path = self.0.join(&name);
            if !path.exists() {
                return Err(self.lacks(&name));
            }
            read_safetensors(&path, &mut weights)?;
            weights.files.push(path);
        }
        Ok(weights)
    }
}

fn read_safetensors(path: &Path, weights: &mut Weights) -> Result<()> {
    let file = map_weights(path)?;
    let (header_len, header) = SafeTensors::read_metadata(&file).map_err(|error| match error {
        SafeTensorError::MetadataIncompleteBuffer
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::HeaderTooSmall => {
            Error::invalid(path, "the file is truncated, or longer than its header says; download it again")
        }
        error => Error::invalid(path, format!("not a valid safetensors file: {error}")),
    })?;
    let data = size_of::<u64>() + header_len;
    for (name, info) in header.tensors() {
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            other => return Err(Error::invalid(path, unsupported_type(&name, &other.to_string()))),
        };
        let bytes = file.slice(data + info.data_offsets.0..data + info.data_offsets.1);
        let bytes = bytes.ok_or_else(|| Error::invalid(path, format!("the file is truncated within {name}")))?;
        weights.insert(Tensor { name, shape: info.shape.clone(), dtype, bytes });
    }
    Ok(())
}
