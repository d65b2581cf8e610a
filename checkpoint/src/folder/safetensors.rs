//! The tensors in a folder's safetensors files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use hotseat_backend_api::{DType, HostBytes};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::Folder;
use crate::location::Place;
use crate::reorder::NIBBLE_BYTES;
use crate::tensor::{Storage, WeightFile, unsupported_type};
use crate::{Error, Result, Tensor, Weights, files};

impl Folder {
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
    let header_bytes = data - size_of::<u64>();
    if header_bytes > LONGEST_HEADER {
        let limit = LONGEST_HEADER >> 20;
        return Err(invalid(&format!(
            "it claims a header of {header_bytes} bytes, over the limit of {limit} MiB; download it again"
        )));
    }
    let header = file.bytes.get(size_of::<u64>()..data).ok_or_else(truncated)?;
    let header: Metadata = serde_json::from_slice(header).map_err(|error| invalid(&files::with_json_limit(&error)))?;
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
