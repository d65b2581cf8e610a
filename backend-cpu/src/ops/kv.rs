//! One KV head's memory: for each 64 positions a block of keys and then one of values, so that attention reads a single
//! stream. Keys are `[dimension][position]` and values `[position][dimension]`, so both products broadcast a factor
//! against a contiguous row. A quantised block ends with a scale for each 32 dimensions, laid out likewise.

use half::f16;
use half::slice::HalfFloatSliceExt;
use hotseat_backend_api::DType;
use hotseat_backend_api::op::KvCache;

use crate::activations::{Block32, Format, at_least};
use crate::kernels::{KV_BLOCK, Kernels};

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
