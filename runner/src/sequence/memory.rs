//! A sequence's memory on the devices, and copying it to and from RAM.

use hotseat_backend_api::op::KvCache;
use hotseat_backend_api::{StateId, View};

use crate::Result;
use crate::device::Device;

#[derive(Clone, Copy)]
pub(crate) struct KvState {
    pub(crate) id: StateId,
    pub(super) shape: KvCache,
}

/// What one layer remembers of one sequence, in the order of the layer's [`Memory`](crate::model::Memory).
pub(crate) struct LayerMemory {
    /// The layer's device, which holds all of it.
    pub(super) device: usize,
    pub(crate) kv_caches: Vec<KvState>,
    /// Each is one row, in a buffer of its own.
    pub(crate) recurrent: Vec<View>,
    /// The indexer's keys, a row for each pool, in a buffer of their own.
    pub(crate) index_keys: Option<View>,
}

#[derive(Default)]
pub(crate) struct SequenceMemory {
    pub(super) layers: Vec<LayerMemory>,
    /// The positions that its KV caches have room for.
    pub(super) context: usize,
}

impl SequenceMemory {
    pub(crate) fn layer(&self, index: usize) -> &LayerMemory {
        &self.layers[index]
    }

    pub(super) fn is_recurrent(&self) -> bool {
        self.layers.iter().any(|layer| !layer.recurrent.is_empty())
    }

    /// Every KV cache, with its device.
    fn kv_caches(&self) -> impl Iterator<Item = (usize, StateId)> {
        self.layers.iter().flat_map(|layer| layer.kv_caches.iter().map(|cache| (layer.device, cache.id)))
    }

    /// Every recurrent state, with its device.
    fn recurrent_states(&self) -> impl Iterator<Item = (usize, View)> {
        self.layers.iter().flat_map(|layer| layer.recurrent.iter().map(|&state| (layer.device, state)))
    }

    /// Copies out the first `tokens` positions of every KV cache.
    pub(super) fn read_kv(&self, devices: &mut [Device], tokens: usize) -> Result<Vec<Vec<u8>>> {
        self.kv_caches().map(|(device, cache)| Ok(devices[device].backend.read_state(cache, tokens)?)).collect()
    }

    pub(super) fn write_kv(&self, devices: &mut [Device], tokens: usize, contents: &[Vec<u8>]) -> Result<()> {
        for ((device, cache), bytes) in self.kv_caches().zip(contents) {
            devices[device].backend.write_state(cache, tokens, bytes)?;
        }
        Ok(())
    }

    /// Copies out every recurrent state. They go one at a time, so that no device needs room to stage them all.
    pub(super) fn read_recurrent(&self, devices: &mut [Device]) -> Result<Vec<Vec<f32>>> {
        let mut contents = Vec::new();
        for (device, state) in self.recurrent_states() {
            let mut floats = Vec::new();
            devices[device].read(&[state], &mut floats)?;
            contents.push(floats);
        }
        Ok(contents)
    }

    pub(super) fn write_recurrent(&self, devices: &mut [Device], contents: &[Vec<f32>]) -> Result<()> {
        for ((device, state), floats) in self.recurrent_states().zip(contents) {
            devices[device].write(state, floats)?;
        }
        Ok(())
    }
}
