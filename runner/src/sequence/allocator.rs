//! Making and freeing sequences' memory, within the room that the plan leaves for it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam::channel::{self, Receiver, Sender};
use hotseat_backend_api::Error::{OutOfMemory, Unsupported};
use hotseat_backend_api::View;
use hotseat_backend_api::op::{KvCache, State};

use super::Sequence;
use super::memory::{KvState, LayerMemory, SequenceMemory};
use crate::device::Device;
use crate::model::{Indexer, Memory, with_context};
use crate::plan::mib;
use crate::{Error, Plan, Result};

/// Tells one runner's sequences from another's, in whose back ends their ids would mean something else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RunnerId(u64);

/// A sequence's hold on its memory. A sequence cannot reach the devices, so when it is dropped it sends its memory
/// back to the allocator.
pub(super) struct Lease {
    pub(super) runner: RunnerId,
    pub(super) memory: SequenceMemory,
    give_back: Sender<SequenceMemory>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        // If the runner has gone, its devices have freed everything.
        _ = self.give_back.send(std::mem::take(&mut self.memory));
    }
}

/// What one layer needs for each sequence, and on which device.
struct LayerNeed {
    device: usize,
    memory: Memory,
}

/// The sequences' memory on one device.
#[derive(Default)]
struct Account {
    /// The most bytes that it may take, if the device has a known limit.
    room: Option<u64>,
    /// The bytes that it takes, the spares included.
    held: u64,
    /// What the back end declined to free. A later sequence whose context is no longer uses it again.
    spare_kv_caches: Vec<KvState>,
    /// Recurrent states, and their kept inputs.
    spare_recurrent: Vec<View>,
    spare_index_keys: Vec<View>,
}

pub(crate) struct Allocator {
    runner: RunnerId,
    layers: Vec<LayerNeed>,
    longest_context: usize,
    /// One for each device.
    accounts: Vec<Account>,
    give_back: Sender<SequenceMemory>,
    given_back: Receiver<SequenceMemory>,
}

impl Allocator {
    pub(crate) fn new(plan: &Plan) -> Self {
        static RUNNERS: AtomicU64 = AtomicU64::new(0);
        let layers = plan.outline.placed_layers(&plan.layout.placement);
        let account = |device| Account { room: plan.room_for_sequences(device), ..Account::default() };
        let (give_back, given_back) = channel::unbounded();
        Self {
            runner: RunnerId(RUNNERS.fetch_add(1, Relaxed)),
            layers: layers
                .map(|(layer, place)| LayerNeed { device: place.device, memory: layer.memory.clone() })
                .collect(),
            longest_context: plan.context(),
            accounts: (0..plan.devices.len()).map(account).collect(),
            give_back,
            given_back,
        }
    }

    pub(super) fn check_owns(&self, runner: RunnerId) -> Result<()> {
        if runner == self.runner { Ok(()) } else { Err(Error::ForeignSequence) }
    }

    pub(crate) fn check_made(&self, sequence: &Sequence) -> Result<()> {
        self.check_owns(sequence.lease.runner)
    }

    pub(crate) fn new_sequence(&mut self, context: usize, devices: &mut [Device]) -> Result<Sequence> {
        if !(1..=self.longest_context).contains(&context) {
            return Err(Error::Options(format!(
                "a sequence's context is {context}; give 1 to {}, or load the model with a longer one",
                self.longest_context
            )));
        }
        self.free_dropped(devices)?;

        // The lease takes each part as it is made, so that an error on the way gives back all that came before.
        let memory = SequenceMemory { layers: Vec::new(), context };
        let mut lease = Lease { runner: self.runner, memory, give_back: self.give_back.clone() };
        for LayerNeed { device, memory } in &self.layers {
            let layer = LayerMemory {
                device: *device,
                kv_caches: Vec::new(),
                recurrent: Vec::new(),
                kept_inputs: Vec::new(),
                index_keys: None,
                pool: memory.indexer.map(|indexer| indexer.pool),
            };
            let layer = lease.memory.layers.push_mut(layer);
            let account = &mut self.accounts[*device];
            let device = &mut devices[*device];
            for &shape in &memory.kv_caches {
                layer.kv_caches.push(account.create_kv_cache(with_context(shape, context), device)?);
            }
            for state in &memory.recurrent {
                layer.recurrent.push(account.create_recurrent(1, state.floats, device)?);
                if memory.kept_rows > 0 {
                    layer.kept_inputs.push(account.create_recurrent(memory.kept_rows, state.input_floats, device)?);
                }
            }
            if let Some(indexer) = memory.indexer {
                layer.index_keys = Some(account.create_index_keys(indexer, context, device)?);
            }
        }
        Ok(Sequence::new(lease))
    }

    /// A sequence that takes no memory, and has room for no token.
    pub(crate) fn placeholder(&self) -> Sequence {
        let memory = SequenceMemory::default();
        Sequence::new(Lease { runner: self.runner, memory, give_back: self.give_back.clone() })
    }

    /// Frees the memory of the sequences that have been dropped. If some cannot be freed, the rest still is.
    pub(crate) fn free_dropped(&mut self, devices: &mut [Device]) -> Result<()> {
        let mut outcome = Ok(());
        for layer in self.given_back.try_iter().flat_map(|memory| memory.layers) {
            let account = &mut self.accounts[layer.device];
            let device = &mut devices[layer.device];
            for cache in layer.kv_caches {
                outcome = outcome.and(account.free_kv_cache(cache, device));
            }
            for state in layer.recurrent.into_iter().chain(layer.kept_inputs) {
                outcome = outcome.and(account.free_recurrent(state, device));
            }
            if let Some(keys) = layer.index_keys {
                outcome = outcome.and(account.free_index_keys(keys, device));
            }
        }
        outcome
    }
}

fn float_bytes(floats: usize) -> u64 {
    (floats * size_of::<f32>()) as u64
}

impl Account {
    /// A driver that runs out of memory may spill to RAM without a word, so it is not left to refuse.
    fn check_room(&self, bytes: u64, device: &Device) -> Result<()> {
        match self.room {
            Some(room) if self.held.saturating_add(bytes) > room => Err(Error::Backend(OutOfMemory {
                device: device.backend.device().id.clone(),
                detail: format!(
                    "the plan leaves {} for sequences, and another does not fit; free one, ask for a shorter context, or load the model with more `Options::sequences`",
                    mib(room)
                ),
            })),
            _ => Ok(()),
        }
    }

    fn create_kv_cache(&mut self, shape: KvCache, device: &mut Device) -> Result<KvState> {
        let spares = &self.spare_kv_caches;
        let serves = |spare: KvCache| spare.context >= shape.context && with_context(spare, shape.context) == shape;
        let fitting = (0..spares.len()).filter(|&spare| serves(spares[spare].shape));
        if let Some(spare) = fitting.min_by_key(|&spare| spares[spare].shape.context) {
            return Ok(self.spare_kv_caches.swap_remove(spare));
        }
        self.check_room(shape.bytes() as u64, device)?;
        let id = device.backend.create_state(&State::KvCache(shape))?;
        self.held += shape.bytes() as u64;
        Ok(KvState { id, shape })
    }

    fn create_recurrent(&mut self, rows: usize, width: usize, device: &mut Device) -> Result<View> {
        if let Some(spare) = self.spare_recurrent.iter().position(|spare| spare.rows == rows && spare.width == width) {
            return Ok(self.spare_recurrent.swap_remove(spare));
        }
        self.create_floats(rows, width, device)
    }

    fn create_index_keys(&mut self, indexer: Indexer, context: usize, device: &mut Device) -> Result<View> {
        let rows = indexer.key_rows(context);
        let spares = &self.spare_index_keys;
        let serves = |spare: View| spare.rows >= rows && spare.width == indexer.key_dim;
        let fitting = (0..spares.len()).filter(|&spare| serves(spares[spare]));
        if let Some(spare) = fitting.min_by_key(|&spare| spares[spare].rows) {
            return Ok(self.spare_index_keys.swap_remove(spare));
        }
        self.create_floats(rows, indexer.key_dim, device)
    }

    /// The whole of a new buffer.
    fn create_floats(&mut self, rows: usize, width: usize, device: &mut Device) -> Result<View> {
        self.check_room(float_bytes(rows * width), device)?;
        let buffer = device.backend.create_buffer(rows * width)?;
        self.held += float_bytes(rows * width);
        Ok(View::new(buffer, rows, width))
    }

    fn free_kv_cache(&mut self, cache: KvState, device: &mut Device) -> Result<()> {
        match device.backend.free_state(cache.id) {
            Ok(()) => self.held -= cache.shape.bytes() as u64,
            Err(Unsupported { .. }) => self.spare_kv_caches.push(cache),
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn free_recurrent(&mut self, state: View, device: &mut Device) -> Result<()> {
        let spare = self.free_floats(state, device)?;
        self.spare_recurrent.extend(spare);
        Ok(())
    }

    fn free_index_keys(&mut self, keys: View, device: &mut Device) -> Result<()> {
        let spare = self.free_floats(keys, device)?;
        self.spare_index_keys.extend(spare);
        Ok(())
    }

    /// Frees the buffer of which this is the whole, or returns it if the back end declines.
    fn free_floats(&mut self, whole: View, device: &mut Device) -> Result<Option<View>> {
        match device.backend.free_buffer(whole.buffer) {
            Ok(()) => {
                self.held -= float_bytes(whole.floats());
                Ok(None)
            }
            Err(Unsupported { .. }) => Ok(Some(whole)),
            Err(error) => Err(error.into()),
        }
    }
}
