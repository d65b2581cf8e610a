//! A GGUF file with a real model's header, whose matrices are a hole in the file.
//!
//! The format is that of `docs/gguf.md` in ggml. candle's writer would need the weights in RAM.

use std::io::{Seek, SeekFrom, Write};

use hotseat_backend_api::DType;
use tempfile::NamedTempFile;

const ALIGNMENT: u64 = 32;

/// A value that a file's metadata can hold.
pub(super) trait Setting {
    /// Its type's number.
    const KIND: u32;
    fn bytes(&self) -> Vec<u8>;
}

impl Setting for usize {
    const KIND: u32 = 4;
    fn bytes(&self) -> Vec<u8> {
        u32::try_from(*self).unwrap().to_le_bytes().into()
    }
}

impl Setting for f32 {
    const KIND: u32 = 6;
    fn bytes(&self) -> Vec<u8> {
        self.to_le_bytes().into()
    }
}

impl Setting for bool {
    const KIND: u32 = 7;
    fn bytes(&self) -> Vec<u8> {
        vec![u8::from(*self)]
    }
}

impl Setting for &str {
    const KIND: u32 = 8;
    fn bytes(&self) -> Vec<u8> {
        [&(self.len() as u64).to_le_bytes(), self.as_bytes()].concat()
    }
}

impl<T: Setting> Setting for Vec<T> {
    const KIND: u32 = 9;
    fn bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::from(T::KIND.to_le_bytes());
        bytes.extend((self.len() as u64).to_le_bytes());
        bytes.extend(self.iter().flat_map(T::bytes));
        bytes
    }
}

impl Setting for u64 {
    const KIND: u32 = 10;
    fn bytes(&self) -> Vec<u8> {
        self.to_le_bytes().into()
    }
}

fn text(text: &str) -> Vec<u8> {
    Setting::bytes(&text)
}

pub(super) struct Entry {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    dtype: DType,
    /// Its contents, or none if it is left empty.
    floats: Vec<f32>,
}

impl Entry {
    pub(super) fn weights(&self) -> usize {
        self.shape.iter().product()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.dtype.bytes_for(self.weights()).unwrap() as u64
    }

    fn type_number(&self) -> u32 {
        match self.dtype {
            DType::F32 => 0,
            DType::Q5_0 => 6,
            DType::Q4_K => 12,
            DType::Q6_K => 14,
            DType::IQ4_NL => 20,
            other => panic!("no header has {other}"),
        }
    }
}

pub(super) struct Header {
    architecture: &'static str,
    settings: Vec<Vec<u8>>,
    pub(super) tensors: Vec<Entry>,
    /// The layer that tensors are being added to, if any.
    pub(super) layer: Option<usize>,
}

impl Header {
    pub(super) fn new(architecture: &'static str) -> Self {
        let mut header = Self { architecture, settings: Vec::new(), tensors: Vec::new(), layer: None };
        header.set_whole_key("general.architecture", architecture);
        header
    }

    fn set_whole_key<T: Setting>(&mut self, key: &str, value: T) {
        self.settings.push([text(key), T::KIND.to_le_bytes().into(), value.bytes()].concat());
    }

    pub(super) fn set(&mut self, key: &str, value: impl Setting) {
        self.set_whole_key(&format!("{}.{key}", self.architecture), value);
    }

    pub(super) fn sizes(&mut self, sizes: &[(&str, usize)]) {
        for &(key, size) in sizes {
            self.set(key, size);
        }
    }

    fn add(&mut self, name: &str, shape: &[usize], dtype: DType, floats: Vec<f32>) {
        let name = self.layer.map_or(name.into(), |layer| format!("blk.{layer}.{name}"));
        self.tensors.push(Entry { name, shape: shape.into(), dtype, floats });
    }

    /// An empty tensor. Its name gets `.weight`.
    pub(super) fn typed(&mut self, name: &str, shape: &[usize], dtype: DType) {
        self.add(&format!("{name}.weight"), shape, dtype, Vec::new());
    }

    /// An empty matrix as llama.cpp quantises it for `Q4_K`: in `Q5_0` if its rows are no multiple of 256.
    pub(super) fn matrix(&mut self, name: &str, shape: &[usize]) {
        let has_whole_blocks = shape[shape.len() - 1].is_multiple_of(256);
        self.typed(name, shape, if has_whole_blocks { DType::Q4_K } else { DType::Q5_0 });
    }

    /// Vectors of ones. Their names get `.weight`.
    pub(super) fn norms(&mut self, names: &[&str], len: usize) {
        for name in names {
            self.vector(&format!("{name}.weight"), vec![1.0; len]);
        }
    }

    /// The name is taken whole.
    pub(super) fn vector(&mut self, name: &str, floats: Vec<f32>) {
        self.add(name, &[floats.len()], DType::F32, floats);
    }

    pub(super) fn write(&self) -> NamedTempFile {
        const VERSION: u32 = 3;
        let mut head = [*b"GGUF", VERSION.to_le_bytes()].concat();
        head.extend((self.tensors.len() as u64).to_le_bytes());
        head.extend((self.settings.len() as u64).to_le_bytes());
        head.extend(self.settings.concat());
        let mut offsets = Vec::new();
        let mut data_bytes: u64 = 0;
        for tensor in &self.tensors {
            head.extend(text(&tensor.name));
            head.extend((tensor.shape.len() as u32).to_le_bytes());
            head.extend(tensor.shape.iter().rev().flat_map(|&len| (len as u64).to_le_bytes()));
            head.extend(tensor.type_number().to_le_bytes());
            head.extend(data_bytes.to_le_bytes());
            offsets.push(data_bytes);
            data_bytes += tensor.bytes().next_multiple_of(ALIGNMENT);
        }

        let data_start = (head.len() as u64).next_multiple_of(ALIGNMENT);
        let mut file = NamedTempFile::new().unwrap();
        file.write_all(&head).unwrap();
        file.as_file().set_len(data_start + data_bytes).unwrap();
        for (tensor, offset) in self.tensors.iter().zip(offsets) {
            let bytes: Vec<u8> = tensor.floats.iter().flat_map(|float| float.to_le_bytes()).collect();
            file.seek(SeekFrom::Start(data_start + offset)).unwrap();
            file.write_all(&bytes).unwrap();
        }
        file
    }
}
