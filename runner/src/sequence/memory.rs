//! A sequence's memory on the devices, and copying it to and from RAM.

use hotseat_backend_api::op::KvCache;
use hotseat_backend_api::{StateId, View};

use crate::Result;
use crate::device::Device;

/// The indexer's keys are copied this many at a time, so that no device needs room to stage them all.
const KEYS_AT_ONCE: usize = 1024;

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
    /// For each recurrent state, a row for each token of a draft's step, with what that token gives the state. There
    /// are none unless the plan has drafts.
    pub(crate) kept_inputs: Vec<View>,
    /// The indexer's keys, a row for each pool, in a buffer of their own.
    pub(crate) index_keys: Option<View>,
    /// The tokens in one of the indexer's pools, if there is an indexer.
    pub(super) pool: Option<usize>,
}

/// One of the two sorts of KV cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caches {
    /// Those that keep every position.
    Whole,
    Rings,
}

/// Floats on one device.
pub(super) struct Floats {
    device: usize,
    view: View,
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

    /// The shape of every ring.
    pub(super) fn rings(&self) -> impl Iterator<Item = KvCache> {
        self.kv_caches(Caches::Rings).map(|(_, cache)| cache.shape)
    }

    /// Every KV cache of one sort, with its device.
    fn kv_caches(&self, sort: Caches) -> impl Iterator<Item = (usize, KvState)> {
        let all = self.layers.iter().flat_map(|layer| layer.kv_caches.iter().map(|&cache| (layer.device, cache)));
        all.filter(move |(_, cache)| cache.shape.ring.is_some() == (sort == Caches::Rings))
    }

    pub(super) fn recurrent_states(&self) -> Vec<Floats> {
        let mut states = Vec::new();
        for layer in &self.layers {
            states.extend(layer.recurrent.iter().map(|&view| Floats { device: layer.device, view }));
        }
        states
    }

    /// The indexers' keys of the pools that are complete among the first `tokens`.
    pub(super) fn index_keys(&self, tokens: usize) -> Vec<Floats> {
        let mut pieces = Vec::new();
        for layer in &self.layers {
            let Some((keys, pool)) = layer.index_keys.zip(layer.pool) else { continue };
            let complete = tokens / pool;
            for first in (0..complete).step_by(KEYS_AT_ONCE) {
                let view = keys.slice_rows(first..complete.min(first + KEYS_AT_ONCE));
                pieces.push(Floats { device: layer.device, view });
            }
        }
        pieces
    }

    /// Copies out what the KV caches of one sort save of the first `tokens` positions.
    pub(super) fn read_kv(&self, sort: Caches, devices: &mut [Device], tokens: usize) -> Result<Vec<Vec<u8>>> {
        self.kv_caches(sort).map(|(device, cache)| Ok(devices[device].backend.read_state(cache.id, tokens)?)).collect()
    }

    pub(super) fn write_kv(
        &self,
        sort: Caches,
        devices: &mut [Device],
        tokens: usize,
        contents: &[Vec<u8>],
    ) -> Result<()> {
        for ((device, cache), bytes) in self.kv_caches(sort).zip(contents) {
            devices[device].backend.write_state(cache.id, tokens, bytes)?;
        }
        Ok(())
    }
}

/// Copies the pieces out one at a time, so that no device needs room to stage them all.
pub(super) fn read_floats(pieces: &[Floats], devices: &mut [Device]) -> Result<Vec<Vec<f32>>> {
    let mut contents = Vec::new();
    for piece in pieces {
        let mut floats = Vec::new();
        devices[piece.device].read(&[piece.view], &mut floats)?;
        contents.push(floats);
    }
    Ok(contents)
}

pub(super) fn write_floats(pieces: &[Floats], devices: &mut [Device], contents: &[Vec<f32>]) -> Result<()> {
    for (piece, floats) in pieces.iter().zip(contents) {
        devices[piece.device].write(piece.view, floats)?;
    }
    Ok(())
}
