//! A folder in the layout of Hugging Face transformers.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use hotseat_backend_api::{DType, HostBytes};
use safetensors::{Dtype, SafeTensorError, SafeTensors};
use serde_json::Value;

use crate::reorder::NIBBLE_BYTES;
use crate::tensor::{Storage, map_weights, unsupported_type};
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
        let (mut weights, mut raw) = (Weights::default(), RawTensors::new());
        for name in self.weight_files()? {
            let path = self.0.join(&name);
            if !path.exists() {
                return Err(self.lacks(&name));
            }
            read_safetensors(&path, &map_weights(&path)?, &mut weights, &mut raw)?;
            weights.files.push(path);
        }
        normalise(weights, &raw).map_err(|problem| Error::invalid(&self.0, problem))
    }
}

/// Tensors of plain bytes, with their shapes.
type RawTensors = BTreeMap<String, (Vec<usize>, HostBytes)>;

/// Presents gpt-oss's experts as any others: packed ones under one name, and float ones with a row for each output.
fn normalise(mut weights: Weights, raw: &RawTensors) -> Result<Weights, String> {
    let biased: Vec<String> =
        weights.names().filter_map(|name| Some(format!("{}_proj", name.strip_suffix("_proj_bias")?))).collect();
    for name in biased {
        if let Some(tensor) = weights.tensors.get_mut(&name).filter(|tensor| tensor.shape.len() == 3) {
            tensor.shape.swap(1, 2);
            tensor.storage = Storage::Transposed;
        }
    }
    for (name, (shape, nibbles)) in raw {
        if name.strip_suffix("_scales").is_some_and(|stem| raw.contains_key(&format!("{stem}_blocks"))) {
            continue;
        }
        let paired = name.strip_suffix("_blocks").and_then(|stem| Some((stem, raw.get(&format!("{stem}_scales"))?)));
        let (stem, (blocks, exponents)) = paired.ok_or_else(|| unsupported_type(name, "U8"))?;
        let Some((count, outer)) = blocks.split_last().filter(|_| *shape == [blocks, &[NIBBLE_BYTES][..]].concat())
        else {
            return Err(format!("tensor {name} of {shape:?} does not fit its scales of {blocks:?}"));
        };
        let shape = [outer, &[count.saturating_mul(DType::MXFP4.block_weights())]].concat();
        let tensor = Tensor::new(stem.into(), shape, DType::MXFP4, nibbles.clone());
        weights.insert(Tensor { storage: Storage::Nibbles { exponents: exponents.clone() }, ..tensor });
    }
    Ok(weights)
}

fn read_safetensors(path: &Path, file: &HostBytes, weights: &mut Weights, raw: &mut RawTensors) -> Result<()> {
    let (header_len, header) = SafeTensors::read_metadata(file).map_err(|error| match error {
        SafeTensorError::MetadataIncompleteBuffer
        | SafeTensorError::InvalidHeaderLength
        | SafeTensorError::HeaderTooSmall => {
            Error::invalid(path, "the file is truncated, or longer than its header says; download it again")
        }
        error => Error::invalid(path, format!("not a valid safetensors file: {error}")),
    })?;
    let data = size_of::<u64>() + header_len;
    for (name, info) in header.tensors() {
        let bytes = file.slice(data + info.data_offsets.0..data + info.data_offsets.1);
        let bytes = bytes.ok_or_else(|| Error::invalid(path, format!("the file is truncated within {name}")))?;
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::U8 => {
                raw.insert(name, (info.shape.clone(), bytes));
                continue;
            }
            other => return Err(Error::invalid(path, unsupported_type(&name, &other.to_string()))),
        };
        weights.insert(Tensor::new(name, info.shape.clone(), dtype, bytes));
    }
    Ok(())
}
