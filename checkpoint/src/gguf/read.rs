//! The parser. No allocation is sized by a count that the file has not yet backed with bytes.

use super::{ALIGNMENT, MAGIC, Metadata, Value, dtype_of};
use crate::tensor::{WeightFile, unsupported_type};
use crate::{Tensor, Weights};

type Parsed<T> = Result<T, String>;

const MOST_ENTRIES: u64 = 1 << 20;
/// Several times the largest vocabulary with its scores, types and merges.
const MOST_VALUES: u64 = 1 << 24;
/// In all of a header's names and texts.
const MOST_TEXT_BYTES: u64 = 256 << 20;
const MOST_DIMENSIONS: u32 = 4;
const MOST_NESTING: u32 = 4;

fn truncated(within: &str) -> String {
    format!("the file is truncated within {within}; download it again")
}

/// No real file comes near a limit, so one that is past it is most likely damaged.
fn over_limit(claim: &str, limit: &str) -> String {
    format!("the header is damaged: it claims {claim}, over the limit of {limit}; download it again")
}

pub(crate) fn is_cut_short(problem: &str) -> bool {
    problem == truncated("its header")
}

struct Cursor<'a> {
    rest: &'a [u8],
    values_left: u64,
    text_bytes_left: u64,
}

impl Cursor<'_> {
    fn bytes<const N: usize>(&mut self) -> Parsed<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or_else(|| truncated("its header"))?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Parsed<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Parsed<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self, what: &str) -> Parsed<u64> {
        let count = self.u64()?;
        if count > MOST_ENTRIES {
            return Err(over_limit(&format!("{count} {what}"), &MOST_ENTRIES.to_string()));
        }
        Ok(count)
    }

    fn string(&mut self) -> Parsed<String> {
        let len = self.u64()?;
        let damaged =
            || over_limit(&format!("a text of {len} bytes"), &format!("{} MiB for all texts", MOST_TEXT_BYTES >> 20));
        self.text_bytes_left = self.text_bytes_left.checked_sub(len).ok_or_else(damaged)?;
        let bytes = self.rest.split_off(..len as usize).ok_or_else(|| truncated("its header"))?;
        Ok(String::from_utf8_lossy(bytes).into_owned())
    }

    fn value(&mut self, kind: u32, depth: u32) -> Parsed<Value> {
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.u32()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::String(self.string()?),
            9 if depth < MOST_NESTING => {
                let (kind, len) = (self.u32()?, self.u64()?);
                let damaged =
                    || over_limit(&format!("a list of {len} values"), &format!("{MOST_VALUES} for all lists"));
                self.values_left = self.values_left.checked_sub(len).ok_or_else(damaged)?;
                Value::Array((0..len).map(|_| self.value(kind, depth + 1)).collect::<Parsed<_>>()?)
            }
            9 => return Err(over_limit(&format!("lists {} deep", depth + 1), &MOST_NESTING.to_string())),
            10 | 11 => Value::Integer(i64::from_le_bytes(self.bytes()?)),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(format!("the header is damaged: it has a value of kind {kind}")),
        })
    }

    fn tensor_entry(&mut self) -> Parsed<Entry> {
        let (name, dimensions) = (self.string()?, self.u32()?);
        if dimensions == 0 {
            return Err(format!("the header is damaged: tensor {name} has 0 dimensions"));
        }
        if dimensions > MOST_DIMENSIONS {
            return Err(over_limit(
                &format!("{dimensions} dimensions for tensor {name}"),
                &MOST_DIMENSIONS.to_string(),
            ));
        }
        let shape = (0..dimensions).map(|_| Ok(usize::try_from(self.u64()?).unwrap_or(usize::MAX)));
        let mut shape = shape.collect::<Parsed<Vec<_>>>()?;
        shape.reverse();
        Ok(Entry { name, shape, type_number: self.u32()?, offset: self.u64()? })
    }
}

struct Entry {
    name: String,
    shape: Vec<usize>,
    type_number: u32,
    offset: u64,
}

impl Entry {
    fn resolve(self, file: &WeightFile, data: u64) -> Parsed<Tensor> {
        let Self { name, shape, type_number, offset } = self;
        let dtype = dtype_of(type_number).map_err(|stored_as| unsupported_type(&name, &stored_as))?;
        let count = shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len));
        let len = count.and_then(|count| dtype.bytes_for(count));
        let len = len.ok_or_else(|| format!("the header is damaged: tensor {name} cannot be {shape:?} of {dtype}"))?;
        let start = usize::try_from(data.saturating_add(offset)).unwrap_or(usize::MAX);
        let bytes = file.part(start..start.saturating_add(len)).ok_or_else(|| truncated(&name))?;
        Ok(Tensor { place: file.place(start), ..Tensor::new(name, shape, dtype, bytes) })
    }
}

/// Adds the file's tensors to `weights`, and returns its metadata.
pub(crate) fn parse(file: &WeightFile, weights: &mut Weights) -> Parsed<Metadata> {
    let rest = file.bytes.strip_prefix(MAGIC).ok_or("not a GGUF file; name one, or a folder of safetensors")?;
    let mut cursor = Cursor { rest, values_left: MOST_VALUES, text_bytes_left: MOST_TEXT_BYTES };
    match cursor.u32()? {
        2 | 3 => {}
        version if matches!(version.swap_bytes(), 2 | 3) => return Err("big-endian GGUF is not supported".into()),
        version => return Err(format!("GGUF version {version} is not supported, only 2 and 3")),
    }
    let (tensors, keys) = (cursor.count("tensors")?, cursor.count("metadata keys")?);
    let mut metadata = Metadata::default();
    for _ in 0..keys {
        let (key, kind) = (cursor.string()?, cursor.u32()?);
        metadata.0.insert(key, cursor.value(kind, 0)?);
    }
    let entries = (0..tensors).map(|_| cursor.tensor_entry()).collect::<Parsed<Vec<_>>>()?;

    let alignment = metadata.integer("general.alignment").unwrap_or(ALIGNMENT as u64);
    let data = ((file.bytes.len() - cursor.rest.len()) as u64).checked_next_multiple_of(alignment);
    let data = data.ok_or_else(|| format!("the header is damaged: its alignment is {alignment}"))?;
    for entry in entries {
        if weights.get(&entry.name).is_some() {
            return Err(format!("it is damaged: there are two tensors named {}", entry.name));
        }
        weights.insert(entry.resolve(file, data)?);
    }
    Ok(metadata)
}
