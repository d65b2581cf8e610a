//! One KV head's memory: for each 64 positions a *pair* of blocks, one of keys and then one of values, so that attention
//! reads a single stream. A ring reuses its pairs in turn, and a cache with its values in its keys has no second block.
//!
//! Values are `[position][dimension]`. Keys are *by column*, `[dimension][position]`, so that both products broadcast a
//! factor against a contiguous row. But keys that are also read as values, or read a few at a time by sparse attention,
//! lie as values do. A quantised block ends with a scale for each 32 dimensions, laid out as its quants are.

use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;
use hotseat_backend_api::DType;
use hotseat_backend_api::op::KvCache;

use crate::activations::{Block32, Format, at_least};
use crate::kernels::{KV_BLOCK, Kernels};

const _: () = assert!(KvCache::RING_BLOCK == KV_BLOCK);

/// The dimensions that share a scale.
const SCALED_DIMS: usize = 32;

/// Where everything is in one KV head's memory.
#[derive(Clone, Copy)]
pub(super) struct HeadLayout {
    pub(super) keys: Part,
    /// Absent if values are the ends of the keys.
    pub(super) values: Option<Part>,
    pub(super) pair_bytes: usize,
    pairs: usize,
}

impl HeadLayout {
    pub(super) fn of(shape: &KvCache) -> Self {
        let [key_bytes, value_bytes] = shape.head_bytes().map(|bytes| KV_BLOCK * bytes);
        let is_by_column = !shape.sparse && !shape.values_in_keys;
        let keys = Part { dtype: shape.key_type, dim: shape.head_dim, is_by_column, start: 0 };
        let values = Part { dtype: shape.value_type, dim: shape.value_dim(), is_by_column: false, start: key_bytes };
        Self {
            keys,
            values: (!shape.values_in_keys).then_some(values),
            pair_bytes: key_bytes + value_bytes,
            pairs: shape.slots().div_ceil(KV_BLOCK),
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.pairs.saturating_mul(self.pair_bytes)
    }

    /// The bytes of the pair that holds a position.
    pub(super) fn pair_of(&self, position: usize) -> Range<usize> {
        let start = position / KV_BLOCK % self.pairs * self.pair_bytes;
        start..start + self.pair_bytes
    }

    fn parts(&self) -> impl Iterator<Item = Part> {
        std::iter::once(self.keys).chain(self.values)
    }

    /// Copies some positions of one block from a `head`'s memory into another pair, from its `place`th position on. The
    /// keys must not be by column.
    pub(super) fn gather(&self, head: &[u8], positions: Range<usize>, place: usize, pair: &mut [u8]) {
        let source = &head[self.pair_of(positions.start)];
        for part in self.parts() {
            let mut start = part.start;
            for section in part.sections() {
                let size = section.position_bytes();
                let len = positions.len() * size;
                let from = start + positions.start % KV_BLOCK * size;
                pair[start + place * size..][..len].copy_from_slice(&source[from..][..len]);
                start += KV_BLOCK * size;
            }
        }
    }
}

/// The ranges of bytes that hold what is saved of `tokens` positions, in a cache whose heads lie one after another.
pub(super) fn spans(shape: &KvCache, tokens: usize) -> Vec<Range<usize>> {
    let layout = HeadLayout::of(shape);
    let mut spans = Vec::new();
    for head in 0..shape.kv_heads {
        for first in shape.saved_positions(tokens).step_by(KV_BLOCK) {
            let pair_start = head * layout.bytes() + layout.pair_of(first).start;
            if first + KV_BLOCK <= tokens {
                spans.push(pair_start..pair_start + layout.pair_bytes);
                continue;
            }
            for part in layout.parts() {
                part.push_spans(pair_start, tokens - first, &mut spans);
            }
        }
    }
    spans
}

/// Elements of one size in a block: the dimensions themselves, their scales, or padding.
#[derive(Clone, Copy)]
struct Section {
    per_position: usize,
    element_bytes: usize,
}

impl Section {
    const NONE: Self = Self::of::<u8>(0);

    const fn of<T>(per_position: usize) -> Self {
        Self { per_position, element_bytes: size_of::<T>() }
    }

    fn position_bytes(self) -> usize {
        self.per_position * self.element_bytes
    }
}

/// A block as kernels read it.
#[derive(Clone, Copy)]
pub(super) struct Readable<'a> {
    pub(super) bytes: &'a [u8],
    /// `F16` or `F32`.
    pub(super) dtype: DType,
}

/// The keys or the values.
#[derive(Clone, Copy)]
pub(super) struct Part {
    dtype: DType,
    dim: usize,
    pub(super) is_by_column: bool,
    /// The byte of a pair at which its block starts.
    start: usize,
}

impl Part {
    /// What a block consists of, in order.
    fn sections(&self) -> impl Iterator<Item = Section> + use<> {
        let scales = self.dim / SCALED_DIMS;
        let sections = match self.dtype {
            DType::Q8_0 => [Section::of::<i8>(self.dim), Section::of::<f32>(scales), Section::NONE],
            // An odd number of scales is padded, as `KvCache::head_bytes` counts them.
            DType::Q4_0 => {
                [Section::of::<u8>(self.dim / 2), Section::of::<f16>(scales), Section::of::<f16>(scales % 2)]
            }
            DType::F16 => [Section::of::<f16>(self.dim), Section::NONE, Section::NONE],
            _ => [Section::of::<f32>(self.dim), Section::NONE, Section::NONE],
        };
        sections.into_iter().filter(|section| section.per_position > 0)
    }

    /// Its block's bytes within a pair.
    fn block(&self) -> Range<usize> {
        self.start..self.start + KV_BLOCK * self.sections().map(Section::position_bytes).sum::<usize>()
    }

    /// Adds the ranges of bytes that hold a block's first `positions`, given the byte at which its pair starts.
    fn push_spans(&self, pair_start: usize, positions: usize, spans: &mut Vec<Range<usize>>) {
        let mut start = pair_start + self.start;
        for section in self.sections() {
            if self.is_by_column {
                for row in 0..section.per_position {
                    let row_start = start + row * KV_BLOCK * section.element_bytes;
                    spans.push(row_start..row_start + positions * section.element_bytes);
                }
            } else {
                spans.push(start..start + positions * section.position_bytes());
            }
            start += KV_BLOCK * section.position_bytes();
        }
    }

    /// Writes one position's elements of a section.
    fn put<T: bytemuck::Pod>(&self, section: &mut [u8], place: usize, values: impl ExactSizeIterator<Item = T>) {
        let section: &mut [T] = bytemuck::cast_slice_mut(section);
        if self.is_by_column {
            section.as_chunks_mut::<KV_BLOCK>().0.iter_mut().zip(values).for_each(|(row, value)| row[place] = value);
        } else {
            section[place * values.len()..].iter_mut().zip(values).for_each(|(out, value)| *out = value);
        }
    }

    /// Stores a key or a value in the `pair` that holds its position.
    pub(super) fn store(
        &self,
        kernels: &dyn Kernels,
        pair: &mut [u8],
        position: usize,
        values: &[f32],
        scratch: &mut Vec<f32>,
    ) {
        let block = &mut pair[self.block()];
        let place = position % KV_BLOCK;
        let words: &mut [u32] = bytemuck::cast_slice_mut(at_least(scratch, self.dim));
        match self.dtype {
            DType::F16 => {
                let halves: &mut [f16] = &mut bytemuck::cast_slice_mut(words)[..self.dim];
                halves.convert_from_f32_slice(values);
                self.put(block, place, halves.iter().copied());
            }
            DType::Q8_0 => {
                let words = &mut words[..Format::Blocks32.words(self.dim)];
                kernels.encode(Format::Blocks32, values, words);
                let rounded: &[Block32] = bytemuck::cast_slice(words);
                let (quants, scales) = block.split_at_mut(KV_BLOCK * self.dim);
                self.put(quants, place, (0..self.dim).map(|at| rounded[at / 32].quants[at % 32]));
                self.put(scales, place, rounded.iter().map(|block| block.scale));
            }
            DType::Q4_0 => {
                let bytes = &mut bytemuck::cast_slice_mut::<_, u8>(words)[..DType::Q4_0.row_bytes(self.dim)];
                let rounded: &mut [Nibbles] = bytemuck::cast_slice_mut(bytes);
                for (rounded, dims) in rounded.iter_mut().zip(values.as_chunks().0) {
                    *rounded = Nibbles::of(dims);
                }
                let (quants, scales) = block.split_at_mut(KV_BLOCK * self.dim / 2);
                self.put(quants, place, (0..self.dim / 2).map(|at| rounded[at / 16].quants[at % 16]));
                self.put(scales, place, rounded.iter().map(|block| block.scale));
            }
            _ => self.put(block, place, values.iter().copied()),
        }
    }

    /// Its block of a `pair`, as far as the first `positions` unless it is by column. Quants are decoded into `scratch`.
    pub(super) fn read<'a>(
        &self,
        kernels: &dyn Kernels,
        pair: &'a [u8],
        positions: usize,
        scratch: &'a mut Vec<f32>,
    ) -> Readable<'a> {
        let block = &pair[self.block()];
        let len = self.dim * if self.is_by_column { KV_BLOCK } else { positions };
        let floats = match self.dtype {
            DType::Q8_0 => {
                let (quants, scales) = block.split_at(KV_BLOCK * self.dim);
                let floats = at_least(scratch, len);
                kernels.widen(bytemuck::cast_slice(quants), bytemuck::cast_slice(scales), self.is_by_column, floats);
                floats
            }
            DType::Q4_0 => {
                let (quants, halves) = block.split_at(KV_BLOCK * self.dim / 2);
                let (floats, scales) = at_least(scratch, len + len / SCALED_DIMS).split_at_mut(len);
                bytemuck::cast_slice::<_, f16>(halves)[..scales.len()].convert_to_f32_slice(scales);
                kernels.widen_nibbles(quants, scales, self.is_by_column, floats);
                floats
            }
            dtype => return Readable { bytes: &block[..dtype.row_bytes(len)], dtype },
        };
        Readable { bytes: bytemuck::cast_slice(floats), dtype: DType::F32 }
    }
}

/// 32 dimensions in `Q4_0`. The low nibbles are the first 16.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Nibbles {
    scale: f16,
    quants: [u8; SCALED_DIMS / 2],
}

impl Nibbles {
    /// Rounds as [`KvCache::key_type`] describes.
    fn of(dims: &[f32; SCALED_DIMS]) -> Self {
        // Compared as bits, a NaN is the largest, and so reaches the result and is reported.
        let magnitude = |value: f32| value.abs().to_bits();
        let extreme = dims.iter().fold(0.0, |most, &dim| if magnitude(dim) > magnitude(most) { dim } else { most });
        let scale = extreme / -8.0;
        let quants = dims.map(|dim| ((dim / scale + 8.5) as u8).min(15));
        Self { scale: f16::from_f32(scale), quants: std::array::from_fn(|at| quants[at] | quants[at + 16] << 4) }
    }
}
