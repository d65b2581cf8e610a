//! One KV head's memory: for each 64 positions a block of keys and then one of values, so that attention reads a single
//! stream. Keys are `[dimension][position]` and values `[position][dimension]`, so both products broadcast a factor
//! against a contiguous row. A quantised block ends with a scale for each 32 dimensions, laid out likewise.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use hotseat_backend_api::DType;
use hotseat_backend_api::op::KvCache;

use crate::activations::{Block32, Format, at_least};
use crate::kernels::{KV_BLOCK, Kernels};

/// The ranges of bytes that hold the first `tokens` positions, in a cache whose heads lie one after another.
pub(super) fn spans(shape: &KvCache, tokens: usize) -> Vec<Range<usize>> {
    let [keys, values] = Part::both(shape);
    let in_last_block = tokens % KV_BLOCK;
    let mut spans = Vec::new();
    for head in 0..shape.kv_heads {
        let head_start = head * Part::head_bytes(shape);
        let last_pair = head_start + tokens / KV_BLOCK * keys.pair_bytes;
        spans.push(head_start..last_pair);
        if in_last_block > 0 {
            keys.push_spans(last_pair, in_last_block, &mut spans);
            values.push_spans(last_pair, in_last_block, &mut spans);
        }
    }
    spans
}

/// Elements of one size in a block: the dimensions themselves, or their scales.
struct Section {
    per_position: usize,
    element_bytes: usize,
}

/// The keys or the values.
#[derive(Clone, Copy)]
pub(super) struct Part {
    dtype: DType,
    dim: usize,
    is_keys: bool,
    /// Its place within a pair of blocks, its size, and the pair's.
    start: usize,
    bytes: usize,
    pair_bytes: usize,
}

impl Part {
    pub(super) fn both(shape: &KvCache) -> [Self; 2] {
        let [keys, values] = shape.head_bytes().map(|bytes| KV_BLOCK * bytes);
        let part = |dtype, dim, start, bytes| Self {
            dtype,
            dim,
            is_keys: start == 0,
            start,
            bytes,
            pair_bytes: keys + values,
        };
        [part(shape.key_type, shape.head_dim, 0, keys), part(shape.value_type, shape.value_dim(), keys, values)]
    }

    pub(super) fn head_bytes(shape: &KvCache) -> usize {
        shape.context.div_ceil(KV_BLOCK).saturating_mul(Self::both(shape)[0].pair_bytes)
    }

    /// Adds the ranges of bytes that hold a block's first `positions`, given the byte at which its pair starts.
    fn push_spans(&self, pair_start: usize, positions: usize, spans: &mut Vec<Range<usize>>) {
        let sections: &[Section] = match self.dtype {
            DType::Q8_0 => &[
                Section { per_position: self.dim, element_bytes: size_of::<i8>() },
                Section { per_position: self.dim / 32, element_bytes: size_of::<f32>() },
            ],
            DType::F16 => &[Section { per_position: self.dim, element_bytes: size_of::<f16>() }],
            _ => &[Section { per_position: self.dim, element_bytes: size_of::<f32>() }],
        };
        let mut start = pair_start + self.start;
        for &Section { per_position, element_bytes } in sections {
            if self.is_keys {
                for row in 0..per_position {
                    let row_start = start + row * KV_BLOCK * element_bytes;
                    spans.push(row_start..row_start + positions * element_bytes);
                }
            } else {
                spans.push(start..start + positions * per_position * element_bytes);
            }
            start += KV_BLOCK * per_position * element_bytes;
        }
    }

    fn put<T: bytemuck::Pod>(&self, block: &mut [u8], position: usize, values: impl ExactSizeIterator<Item = T>) {
        let block: &mut [T] = bytemuck::cast_slice_mut(block);
        if self.is_keys {
            block.as_chunks_mut::<KV_BLOCK>().0.iter_mut().zip(values).for_each(|(row, value)| row[position] = value);
        } else {
            block[position * values.len()..].iter_mut().zip(values).for_each(|(out, value)| *out = value);
        }
    }

    pub(super) fn store(
        &self,
        kernels: &dyn Kernels,
        head: &mut [u8],
        position: usize,
        values: &[f32],
        scratch: &mut Vec<f32>,
    ) {
        let block = &mut head[position / KV_BLOCK * self.pair_bytes + self.start..][..self.bytes];
        let (position, words) = (position % KV_BLOCK, bytemuck::cast_slice_mut::<_, u32>(at_least(scratch, self.dim)));
        match self.dtype {
            DType::F16 => {
                let halves: &mut [f16] = &mut bytemuck::cast_slice_mut(words)[..self.dim];
                halves.convert_from_f32_slice(values);
                self.put(block, position, halves.iter().copied());
            }
            DType::Q8_0 => {
                let words = &mut words[..Format::Blocks32.words(self.dim)];
                kernels.encode(Format::Blocks32, values, words);
                let (rounded, (quants, scales)): (&[Block32], _) =
                    (bytemuck::cast_slice(words), block.split_at_mut(KV_BLOCK * self.dim));
                self.put(quants, position, (0..self.dim).map(|at| rounded[at / 32].quants[at % 32]));
                self.put(scales, position, rounded.iter().map(|block| block.scale));
            }
            _ => self.put(block, position, values.iter().copied()),
        }
    }

    /// A block's first `rows` rows as halves or floats, and which.
    pub(super) fn block<'a>(
        &self,
        kernels: &dyn Kernels,
        head: &'a [u8],
        index: usize,
        rows: usize,
        scratch: &'a mut Vec<f32>,
    ) -> (&'a [u8], DType) {
        let block = &head[index * self.pair_bytes + self.start..][..self.bytes];
        let len = rows * if self.is_keys { KV_BLOCK } else { self.dim };
        if self.dtype != DType::Q8_0 {
            return (&block[..self.dtype.row_bytes(len)], self.dtype);
        }
        let ((quants, scales), floats) = (block.split_at(KV_BLOCK * self.dim), at_least(scratch, len));
        kernels.widen(bytemuck::cast_slice(quants), bytemuck::cast_slice(scales), self.is_keys, floats);
        (bytemuck::cast_slice(floats), DType::F32)
    }
}
