//! Saving a KV cache to the host, and restoring it.
//!
//! Each of a cache's tensors is `[head, position, dimension]`, so a head's first positions are contiguous. The saved
//! form is those bytes: tensor after tensor, and within a tensor head after head.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};
use half::f16;

use crate::driver::{Driver, Stream};
use crate::strict;
use crate::twins::attention::KvMemory;

/// The most bytes that are moved at a time. candle makes a copy on the device of whatever it downloads.
const PIECE_BYTES: usize = 4 << 20;

/// Consecutive elements of a tensor, counted as if it were flat.
struct Piece<'a> {
    tensor: &'a Tensor,
    elements: Range<usize>,
}

impl KvMemory {
    /// Waits for the device, and appends the first `tokens` positions to `saved`.
    pub(crate) fn save(&self, tokens: usize, saved: &mut Vec<u8>) -> Result<()> {
        for Piece { tensor, elements } in self.pieces(tokens)? {
            let piece = [tensor.flatten_all()?.narrow(0, elements.start, elements.len())?];
            match tensor.dtype() {
                DType::U8 => saved.extend_from_slice(&strict::download::<u8>(&piece)?),
                DType::F16 => saved.extend_from_slice(bytemuck::cast_slice(&strict::download::<f16>(&piece)?)),
                DType::F32 => saved.extend_from_slice(bytemuck::cast_slice(&strict::download::<f32>(&piece)?)),
                other => bail!("a KV cache is kept as u8, f16 or f32, not as {other:?}"),
            }
        }
        Ok(())
    }

    /// Queues copies that undo [`save`](Self::save). The length of `saved` must have been checked.
    pub(crate) fn restore(&self, driver: &impl Driver, tokens: usize, mut saved: &[u8]) -> Result<()> {
        for Piece { tensor, elements } in self.pieces(tokens)? {
            let element_bytes = tensor.dtype().size_in_bytes();
            let (own, rest) = saved.split_at(elements.len() * element_bytes);
            driver.copy(Stream::Compute, tensor, elements.start * element_bytes, own)?;
            saved = rest;
        }
        Ok(())
    }

    /// Where the first `tokens` positions are, in the order of the saved form.
    fn pieces(&self, tokens: usize) -> Result<Vec<Piece<'_>>> {
        let Self { keys, values, shape } = self;
        let tensors = [Some(&keys.elements), keys.scales.as_ref(), Some(&values.elements), values.scales.as_ref()];
        let mut pieces = Vec::new();
        for tensor in tensors.into_iter().flatten() {
            let per_position = tensor.dim(2)?;
            let per_piece = PIECE_BYTES / tensor.dtype().size_in_bytes();
            for head in 0..shape.kv_heads {
                let head_start = head * shape.context * per_position;
                let head_end = head_start + tokens * per_position;
                for start in (head_start..head_end).step_by(per_piece) {
                    pieces.push(Piece { tensor, elements: start..head_end.min(start + per_piece) });
                }
            }
        }
        Ok(pieces)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;
    use hotseat_backend_api::op::KvCache;

    use super::*;
    use crate::driver::host::Host;

    #[test]
    fn heads_longer_than_a_piece_come_back_whole() -> Result<()> {
        let mut shape = KvCache::new(2, 2, 256, 4200);
        shape.key_type = hotseat_backend_api::DType::F32;
        let tokens = 4100;
        assert!(tokens * shape.head_dim * size_of::<f32>() > PIECE_BYTES);

        let original = KvMemory::new(shape, &Device::Cpu)?;
        let keys = Tensor::arange(0f32, original.keys.elements.elem_count() as f32, &Device::Cpu)?;
        let keys = keys.reshape(original.keys.elements.shape())?;
        original.keys.elements.slice_set(&keys, 0, 0)?;
        let mut saved = Vec::new();
        original.save(tokens, &mut saved)?;

        shape.context = tokens;
        let restored = KvMemory::new(shape, &Device::Cpu)?;
        restored.restore(&Host::default(), tokens, &saved)?;
        let want = keys.narrow(1, 0, tokens)?.flatten_all()?.to_vec1::<f32>()?;
        assert!(restored.keys.elements.flatten_all()?.to_vec1::<f32>()? == want);
        Ok(())
    }
}
