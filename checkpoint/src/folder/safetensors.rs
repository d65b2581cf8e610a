//! A folder in the layout of Hugging Face transformers.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use hotseat_backend_api::{DType, HostBytes};
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use serde_json::Value;

use crate::location::Place;
use crate::reorder::NIBBLE_BYTES;
use crate::tensor::{Storage, WeightFile, map_weights, unsupported_type};
use crate::{Error, Result, Tensor, Weights, config, files};

pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const SINGLE_FILE: &str = "model.safetensors";

pub(crate) struct Folder(pub(crate) PathBuf);

impl Folder {
    pub(crate) fn text(&self, name: &str) -> Result<Option<String>> {
        match files::read_text(&self.0.join(name)) {
            Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(None),
            text => text.map(Some),
        }
    }

    /// An object of settings, with its keys in lower case.
    pub(crate) fn json(&self, name: &str) -> Result<Option<Value>> {
        let parse = |text: String| serde_json::from_str(&text).map(|json| config::fields(&json).into());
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
        let shards: BTreeSet<String> = shards.map(str::to_owned).collect();
        match shards.iter().find(|name| !crate::hub::is_within(name)) {
            Some(name) => {
                Err(Error::invalid(&self.0.join(INDEX), format!("it names {name}, which is outside the folder")))
            }
            None => Ok(shards),
        }
    }

    pub(crate) fn weights(&self) -> Result<Weights> {
        let open = |name: String| match self.0.join(&name) {
            path if path.exists() => Ok((map_weights(&path)?, path)),
            _ => Err(self.lacks(&name)),
        };
        self.weights_in(self.weight_files()?.into_iter().map(open))
    }

    pub(crate) fn weights_in(&self, files: impl IntoIterator<Item = Result<(WeightFile, PathBuf)>>) -> Result<Weights> {
        let (mut weights, mut raw) = (Weights::default(), RawTensors::new());
        for file in files {
            let (file, path) = file?;
            read_safetensors(&path, &file, &mut weights, &mut raw)?;
            weights.files.push(path);
        }
        normalise(weights, &raw).map_err(|problem| Error::invalid(&self.0, problem))
    }
}

/// Where the header ends, for a file that starts so.
pub(crate) fn header_end(start: &[u8]) -> Option<usize> {
    usize::try_from(u64::from_le_bytes(*start.first_chunk()?)).ok()?.checked_add(size_of::<u64>())
}

/// A tensor of plain bytes.
struct RawTensor {
    shape: Vec<usize>,
    bytes: HostBytes,
    place: Option<Place>,
}

type RawTensors = BTreeMap<String, RawTensor>;

/// The tensors of fused experts that have a row for each input. gpt-oss's are known by their biases. Qwen3-VL's are known
/// by their shapes, `[experts, hidden, 2 × width]` and `[experts, width, hidden]`, which fit no other reading.
fn transposed_experts(weights: &Weights) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for name in weights.names() {
        if let Some(stem) = name.strip_suffix("_proj_bias") {
            names.insert(format!("{stem}_proj"));
        }
        let Some(stem) = name.strip_suffix("gate_up_proj") else { continue };
        let down = format!("{stem}down_proj");
        let shapes = [name, &down].map(|name| weights.get(name).map(Tensor::shape));
        if let [Some(&[_, hidden, gates_and_ups]), Some(&[_, width, outputs])] = shapes
            && hidden == outputs
            && gates_and_ups == 2 * width
        {
            names.extend([name.to_owned(), down]);
        }
    }
    names
}

/// Presents all families' experts alike: packed ones under one name, and float ones with a row for each output.
fn normalise(mut weights: Weights, raw: &RawTensors) -> Result<Weights, String> {
    for name in transposed_experts(&weights) {
        if let Some(tensor) = weights.tensors.get_mut(&name).filter(|tensor| tensor.shape.len() == 3) {
            tensor.shape.swap(1, 2);
            tensor.storage = Storage::Transposed;
        }
    }
    for (name, RawTensor { shape, bytes: nibbles, place }) in raw {
        if name.strip_suffix("_scales").is_some_and(|stem| raw.contains_key(&format!("{stem}_blocks"))) {
            continue;
        }
        let paired = name.strip_suffix("_blocks").and_then(|stem| Some((stem, raw.get(&format!("{stem}_scales"))?)));
        let (stem, scales) = paired.ok_or_else(|| unsupported_type(name, "U8"))?;
        let blocks = &scales.shape;
        let Some((count, outer)) = blocks.split_last().filter(|_| *shape == [blocks, &[NIBBLE_BYTES][..]].concat())
        else {
            return Err(format!("tensor {name} of {shape:?} does not fit its scales of {blocks:?}"));
        };
        let shape = [outer, &[count.saturating_mul(DType::MXFP4.block_weights())]].concat();
        let tensor = Tensor::new(stem.into(), shape, DType::MXFP4, nibbles.clone());
        let storage = Storage::Nibbles { exponents: scales.bytes.clone(), exponents_place: scales.place.clone() };
        weights.insert(Tensor { storage, place: place.clone(), ..tensor });
    }
    Ok(weights)
}

fn read_safetensors(path: &Path, file: &WeightFile, weights: &mut Weights, raw: &mut RawTensors) -> Result<()> {
    const LONGEST_HEADER: usize = 100 << 20;
    let invalid =
        |problem: &dyn std::fmt::Display| Error::invalid(path, format!("not a valid safetensors file: {problem}"));
    let truncated = || Error::invalid(path, "the file is truncated, or longer than its header says; download it again");
    let data = header_end(&file.bytes).ok_or_else(truncated)?;
    if data > LONGEST_HEADER {
        return Err(invalid(&format!("it claims a header of {data} bytes")));
    }
    let header = file.bytes.get(size_of::<u64>()..data).ok_or_else(truncated)?;
    let header: Metadata = serde_json::from_slice(header).map_err(|error| invalid(&error))?;
    if header.data_len() != file.len - data {
        return Err(truncated());
    }
    for (name, info) in header.tensors() {
        let bytes = file.part(data + info.data_offsets.0..data + info.data_offsets.1).ok_or_else(truncated)?;
        let place = file.place(data + info.data_offsets.0);
        let dtype = match info.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::U8 => {
                raw.insert(name, RawTensor { shape: info.shape.clone(), bytes, place });
                continue;
            }
            Dtype::I64 if name.contains(".ple_embedding.") => {
                weights.integers.insert(name, bytes);
                continue;
            }
            other => return Err(Error::invalid(path, unsupported_type(&name, &other.to_string()))),
        };
        weights.insert(Tensor { place, ..Tensor::new(name, info.shape.clone(), dtype, bytes) });
    }
    Ok(())
}
