//! GGUF files, versions 2 and 3, little endian.

mod metadata;
mod read;
mod write;

use std::path::{Path, PathBuf};

use hotseat_backend_api::DType;
pub(crate) use metadata::{Metadata, Value};
pub(crate) use read::{is_cut_short, parse};
pub(crate) use write::{ALIGNMENT, header};

use crate::tensor::map_weights;
use crate::{Error, Result, Weights};

const MAGIC: &[u8; 4] = b"GGUF";

/// Weight types by their number in a file; the retired ones are blank.
const TYPE_NAMES: [&str; 43] = [
    "F32", "F16", "Q4_0", "Q4_1", "", "", "Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K",
    "Q8_K", "IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS", "I8", "I16", "I32", "I64",
    "F64", "IQ1_M", "BF16", "", "", "", "TQ1_0", "TQ2_0", "", "", "", "MXFP4", "NVFP4", "Q1_0", "Q2_0",
];

/// The type, or what to call it.
fn dtype_of(number: u32) -> Result<DType, String> {
    let name = TYPE_NAMES.get(number as usize).filter(|name| !name.is_empty()).ok_or(format!("number {number}"))?;
    DType::ALL.iter().copied().find(|dtype| dtype.to_string() == *name).ok_or_else(|| (*name).to_owned())
}

fn number_of(dtype: DType) -> u32 {
    TYPE_NAMES.iter().position(|name| *name == dtype.to_string()).expect("every weight type is one of GGUF's") as u32
}

/// Opens a file, or all the shards of which it is one. The first shard has the metadata.
pub(crate) fn open(path: &Path) -> Result<(Metadata, Weights)> {
    let mut weights = Weights::default();
    let mut read = |path: &Path| {
        weights.files.push(path.into());
        parse(&map_weights(path)?, &mut weights).map_err(|problem| Error::invalid(path, problem))
    };
    let mut metadata = read(path)?;
    let shards = metadata.integer("split.count").unwrap_or(1);
    let own = metadata.integer("split.no").unwrap_or(0);
    for shard in (0..shards).filter(|&shard| shards > 1 && shard != own) {
        let sibling = sibling_shard(path, own, shard, shards).ok_or_else(|| {
            Error::invalid(
                path,
                format!("it is one of {shards} shards; its name must end in {}", shard_suffix(own, shards)),
            )
        })?;
        if !sibling.exists() {
            return Err(Error::invalid(&sibling, "this shard is missing; download it beside the others"));
        }
        let theirs = read(&sibling)?;
        if shard == 0 {
            metadata = theirs;
        }
    }
    weights.files.sort();
    Ok((metadata, weights))
}

fn shard_suffix(shard: u64, shards: u64) -> String {
    format!("-{:05}-of-{shards:05}.gguf", shard.saturating_add(1))
}

fn sibling_shard(path: &Path, own: u64, shard: u64, shards: u64) -> Option<PathBuf> {
    let stem = path.file_name()?.to_str()?.strip_suffix(&shard_suffix(own, shards))?;
    Some(path.with_file_name(format!("{stem}{}", shard_suffix(shard, shards))))
}

#[cfg(test)]
mod tests {
    use hotseat_backend_api::HostBytes;

    use super::*;

    /// Written by candle, so that the reader is not only tested against our own writer.
    fn sample() -> Vec<u8> {
        use candle_core::quantized::{GgmlDType, QTensor, gguf_file as theirs};
        let values =
            candle_core::Tensor::arange(0f32, 64.0, &candle_core::Device::Cpu).unwrap().reshape((2, 32)).unwrap();
        let tensors = [GgmlDType::F16, GgmlDType::Q8_0].map(|dtype| QTensor::quantize(&values, dtype).unwrap());
        let list = theirs::Value::Array(vec![theirs::Value::String("a".into()), theirs::Value::String("é".into())]);
        let mut file = std::io::Cursor::new(Vec::new());
        let metadata = [("count", &theirs::Value::I16(7)), ("scale", &theirs::Value::F32(0.5)), ("list", &list)];
        theirs::write(&mut file, &metadata, &[("half", &tensors[0]), ("bytes", &tensors[1])]).unwrap();
        file.into_inner()
    }

    fn parse(bytes: &[u8]) -> Result<(Metadata, Weights), String> {
        let mut weights = Weights::default();
        Ok((read::parse(&crate::tensor::WeightFile::whole(HostBytes::copy_of(bytes).unwrap()), &mut weights)?, weights))
    }

    #[test]
    fn reads_what_candle_writes() {
        let (metadata, mut weights) = parse(&sample()).unwrap();
        assert_eq!((metadata.integer("count"), metadata.0["scale"].float()), (Some(7), Some(0.5)));
        assert_eq!(metadata.strings("list").unwrap(), ["a", "é"]);
        let values = weights.take("half").unwrap().matrix(&[2, 32]).unwrap().to_f32();
        assert_eq!(values, (0..64).map(|value| value as f32).collect::<Vec<_>>());
        assert_eq!(weights.take("bytes").unwrap().matrix(&[2, 32]).unwrap().dtype(), DType::Q8_0);
    }

    #[test]
    fn every_cut_is_called_truncated() {
        let file = sample();
        let padding = 96 - 68;
        for len in MAGIC.len()..file.len() - padding {
            let problem = parse(&file[..len]).err().unwrap();
            assert!(problem.contains("truncated"), "cut at {len}: {problem}");
        }
    }

    #[test]
    fn a_changed_byte_gives_an_error_or_tensors_within_the_file() {
        let file = sample();
        for (at, value) in (0..file.len()).flat_map(|at| [0, 1, 9, 0x7f, 0xff].map(|value| (at, value))) {
            let mut damaged = file.clone();
            damaged[at] = value;
            for tensor in parse(&damaged).iter().flat_map(|(_, weights)| weights.tensors.values()) {
                assert_eq!(tensor.dtype.bytes_for(tensor.shape.iter().product()), Some(tensor.bytes.len()));
            }
        }
    }

    #[test]
    fn each_limit_is_named() {
        const TEXT: [u8; 4] = 8u32.to_le_bytes();
        const LIST: [u8; 4] = 9u32.to_le_bytes();
        let number = |value: u64| value.to_le_bytes();
        let start = |tensors, keys| [&MAGIC[..], &3u32.to_le_bytes(), &number(tensors), &number(keys)].concat();
        let one_key = |value: &[u8]| [&start(0, 1), &number(0)[..], value].concat();
        let list_of_one_list = [&LIST[..], &number(1)].concat();
        for (file, limit) in [
            (start(1 << 21, 0), "2097152 tensors, over the limit of 1048576"),
            (start(0, 1 << 21), "keys, over the limit of 1048576"),
            (one_key(&[&TEXT[..], &number(1 << 29)].concat()), "limit of 256 MiB"),
            (one_key(&[&LIST[..], &TEXT, &number(1 << 25)].concat()), "limit of 16777216"),
            (one_key(&[&LIST[..], &list_of_one_list.repeat(4)].concat()), "lists 5 deep, over the limit of 4"),
            (header(&[], &[("a", &[1; 5], DType::F32)]), "5 dimensions for tensor a, over the limit of 4"),
        ] {
            let problem = parse(&file).unwrap_err();
            assert!(problem.contains(limit), "{problem}");
        }
    }

    #[test]
    fn a_repeated_name_and_an_absurd_text_are_refused() {
        let mut file = header(&[], &[("a", &[8], DType::F32), ("a", &[8], DType::F32)]);
        file.extend([0; 64]);
        assert!(parse(&file).unwrap_err().contains("two tensors named a"));
        file[24..32].copy_from_slice(&(1u64 << 33).to_le_bytes());
        assert!(parse(&file).unwrap_err().contains("a text of 8589934592 bytes"));
    }
}
