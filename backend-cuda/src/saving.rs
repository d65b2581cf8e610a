//! Saving a KV cache to the host, and restoring it.
//!
//! Each of a cache's tensors is `[head, slot, dimension]`, so a head's saved positions are contiguous, or in a ring two
//! runs. The saved form is those bytes in the positions' order: tensor after tensor, and within a tensor head after head.

use candle_core::Result;
use hotseat_backend_api::StateId;

use crate::backend::CandleBackend;
use crate::driver::{Driver, Rows, Stream};
use crate::kv_memory::KvMemory;

/// The most bytes that are moved at a time, so that a long context needs no large landing.
const PIECE_BYTES: usize = 2 << 20;

impl<D: Driver> CandleBackend<D> {
    /// Waits for the device, and gives what is saved of a state's first `tokens` positions.
    pub(crate) fn save(&mut self, state: StateId, tokens: usize) -> hotseat_backend_api::Result<Vec<u8>> {
        let memory = self.states.get(state.0)?;
        let mut saved = Vec::with_capacity(memory.shape.saved_bytes(tokens)?);
        for piece in self.explained(memory.pieces(tokens))? {
            let read = self.read_of(vec![piece])?;
            self.start_read(&read)?;
            self.await_read(|bytes| saved.extend_from_slice(bytes))?;
        }
        Ok(saved)
    }
}

impl KvMemory {
    /// Queues copies that undo [`CandleBackend::save`]. The length of `saved` must have been checked.
    pub(crate) fn restore(&self, driver: &impl Driver, tokens: usize, mut saved: &[u8]) -> Result<()> {
        for piece in self.pieces(tokens)? {
            let (own, rest) = saved.split_at(piece.bytes());
            driver.copy(Stream::Compute, &piece.tensor, piece.first_byte, own)?;
            saved = rest;
        }
        Ok(())
    }

    /// Where the saved positions of `tokens` are, in the order of the saved form.
    fn pieces(&self, tokens: usize) -> Result<Vec<Rows>> {
        let Self { keys, values, shape } = self;
        let both = [Some(keys), values.as_ref()].into_iter().flatten();
        let mut pieces = Vec::new();
        for tensor in both.flat_map(|stored| [Some(&stored.elements), stored.scales.as_ref()]).flatten() {
            let slot_bytes = tensor.dim(2)? * tensor.dtype().size_in_bytes();
            for head in 0..shape.kv_heads {
                for run in self.slot_runs(shape.saved_positions(tokens)) {
                    let [start, end] = [run.start, run.end].map(|slot| (head * shape.slots() + slot) * slot_bytes);
                    for piece in (start..end).step_by(PIECE_BYTES) {
                        pieces.push(Rows::without_gaps(tensor, piece, PIECE_BYTES.min(end - piece)));
                    }
                }
            }
        }
        Ok(pieces)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use candle_core::{Device, Tensor};
    use hotseat_backend_api::Plugin;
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
        let mut backend = CandleBackend::new(Arc::new(Host::default()), crate::CandleCpuPlugin.devices().remove(0));
        let state = StateId(backend.states.insert(original));
        let saved = backend.save(state, tokens).unwrap();

        shape.context = tokens;
        let restored = KvMemory::new(shape, &Device::Cpu)?;
        restored.restore(&Host::default(), tokens, &saved)?;
        let want = keys.narrow(1, 0, tokens)?.flatten_all()?.to_vec1::<f32>()?;
        assert!(restored.keys.elements.flatten_all()?.to_vec1::<f32>()? == want);
        Ok(())
    }
}
