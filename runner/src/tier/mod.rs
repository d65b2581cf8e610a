//! A tier: fast memory that holds some of the experts of a slower level below it.
//!
//! It has three parts. The *cache* decides who stays, in logical time. The *slots* are the memory. The *mover* fills
//! them from the level below, and may fail to read it. A tier knows nothing of GPUs or plans: `offload/vram.rs` makes
//! the [`Tier`] in which VRAM holds experts from RAM. In the [`RamTier`], RAM holds them from disk, under the same kind
//! of cache. Its slots are the CPU's own memory, and its mover is several threads.

mod link;
#[cfg(test)]
mod model_check;
mod mover;
mod mover_thread;
mod ram;
mod source;
#[cfg(test)]
mod tests;
mod tickets;

use std::ops::Range;
use std::sync::atomic;

use hotseat_backend_api::PoolId;
use hotseat_cache_policies::trace::Choices;
use hotseat_cache_policies::{Cache, Counts, Input, Key, PolicyChoice};
pub(crate) use link::Link;
pub(crate) use mover::{Mover, MoverSettings, PoolWriter, WaitFor};
use mover::{SlotId, Urgency};
pub(crate) use ram::{Feed, OnDisk, Order, Prefetches, RUN_BUFFERS, RamTier, Wanted, run_buffer_bytes, spare_buffers};
pub(crate) use source::{ExpertId, ExpertSource, HostExperts, ReadAhead};

use crate::Result;
use crate::poison::contain;

/// Where an expert stands in a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Residence {
    /// It can be read from this slot.
    Hit { slot: usize },
    /// The policy holds it, but its slot is not filled yet.
    Late,
    /// The policy does not hold it.
    Miss,
    /// A miss that the step waits to have moved in. If the policy admitted it, it goes to that slot, and otherwise it
    /// needs a scratch slot.
    Awaited { slot: Option<usize> },
}

/// Equal slots on one device, which the layers with experts of that size share.
#[derive(Clone, Debug)]
pub(crate) struct SlotPool {
    /// Its index among the mover's pools.
    pub(crate) index: usize,
    /// What its device calls it.
    pub(crate) id: PoolId,
    /// The slots after the cache's own, which hold an awaited miss for one use.
    pub(crate) scratch: Range<usize>,
}

/// A tier's memory, and what fills it.
pub(crate) struct Storage {
    /// For each layer, the pool that holds its experts.
    pub(crate) pools: Vec<Option<SlotPool>>,
    pub(crate) mover: Mover,
}

impl Storage {
    fn slot_id(&self, layer: usize, slot: usize) -> Option<SlotId> {
        self.pools[layer].as_ref().map(|pool| SlotId { pool: pool.index, slot })
    }

    fn reserve(&mut self, expert: ExpertId, slot: usize, urgency: Urgency) {
        if let Some(slot) = self.slot_id(expert.layer, slot) {
            self.mover.reserve(expert, slot, urgency);
        }
    }
}

pub(crate) struct Tier {
    pub(crate) cache: Cache,
    /// Absent if the cache has no slots, or is only simulated. Whatever the policy holds then counts as a hit.
    storage: Option<Storage>,
}

impl Tier {
    pub(crate) fn new(cache: Cache, storage: Option<Storage>) -> Self {
        Self { cache, storage }
    }

    pub(crate) fn set_policy(&mut self, policy: &PolicyChoice) -> Result<()> {
        policy.check_without(Input::Future)?;
        contain(|| Ok(self.cache.set_policy(policy)?))
    }

    /// Whether a layer's experts may be cached. Their accesses are counted even where the cache has no slots.
    /// The prediction head, which comes after the last layer, is none of those.
    pub(crate) fn is_cacheable(&self, layer: usize) -> bool {
        matches!(self.cache.slots().geometry().shape().pools.get(layer), Some(Some(_)))
    }

    pub(crate) fn pool(&self, layer: usize) -> Option<&SlotPool> {
        self.storage.as_ref()?.pools[layer].as_ref()
    }

    pub(crate) fn mover(&self) -> Option<&Mover> {
        self.storage.as_ref().map(|storage| &storage.mover)
    }

    pub(crate) fn mover_mut(&mut self) -> Option<&mut Mover> {
        self.storage.as_mut().map(|storage| &mut storage.mover)
    }

    fn key(&self, id: ExpertId) -> Key {
        self.cache.slots().geometry().key(id.layer, id.expert)
    }

    fn expert_of(&self, key: Key) -> ExpertId {
        let geometry = self.cache.slots().geometry();
        ExpertId { layer: geometry.layer(key), expert: geometry.expert(key) }
    }

    /// The experts that the policy holds.
    pub(crate) fn resident(&self) -> impl Iterator<Item = ExpertId> {
        self.cache.slots().resident().map(|key| self.expert_of(key))
    }

    /// Whether the policy holds an expert, which unlike its upload's progress does not depend on timing.
    pub(crate) fn holds(&self, id: ExpertId) -> bool {
        self.cache.slots().contains(self.key(id))
    }

    /// Where an expert is now.
    pub(crate) fn look_up(&self, id: ExpertId) -> Residence {
        let Some(slot) = self.cache.slots().slot(self.key(id)) else { return Residence::Miss };
        if let Some(storage) = &self.storage
            && let Some(slot_id) = storage.slot_id(id.layer, slot)
            && !storage.mover.is_ready(slot_id)
        {
            return Residence::Late;
        }
        Residence::Hit { slot }
    }

    /// Reserves a late expert's transfer again, if it is late because it could not be read.
    pub(crate) fn retry_if_failed(&mut self, id: ExpertId) {
        if let Some(slot) = self.cache.slots().slot(self.key(id))
            && let Some(storage) = &mut self.storage
            && let Some(slot_id) = storage.slot_id(id.layer, slot)
            && storage.mover.is_unfilled(slot_id)
        {
            storage.mover.reserve(id, slot_id, Urgency::AfterMiss);
        }
    }

    /// Shows the policy one layer of a decode step, and reserves a transfer for each expert that it admits.
    ///
    /// The policy may give away the slots of this very layer's hits, so those must have been looked up first. `misses`
    /// are the experts of `choices` that missed.
    pub(crate) fn show_event(&mut self, layer: usize, choices: &impl Choices, misses: &[u16]) -> Counts {
        let counts = self.cache.access_step(layer, choices);
        let Some(storage) = &mut self.storage else { return counts };
        let slots = self.cache.slots();
        let geometry = slots.geometry();
        for admission in slots.admissions() {
            let id = ExpertId { layer: geometry.layer(admission.key), expert: geometry.expert(admission.key) };
            let urgency = if slots.is_awaited(admission.key) {
                Urgency::Awaited
            } else if id.layer == layer && misses.contains(&(id.expert as u16)) {
                Urgency::AfterMiss
            } else {
                Urgency::Prefetch
            };
            storage.reserve(id, admission.slot, urgency);
        }
        counts
    }

    /// The experts that [`show_event`](Self::show_event) has last admitted.
    pub(crate) fn latest_admissions(&self) -> impl Iterator<Item = ExpertId> {
        self.cache.slots().admissions().iter().map(|admission| self.expert_of(admission.key))
    }

    /// What has become of one of the misses that [`show_event`](Self::show_event) was last given.
    pub(crate) fn fate_of_miss(&self, id: ExpertId) -> Residence {
        let key = self.key(id);
        let slots = self.cache.slots();
        if slots.is_awaited(key) { Residence::Awaited { slot: slots.slot(key) } } else { Residence::Miss }
    }

    /// Reserves a transfer of an awaited miss to one of its pool's scratch slots.
    pub(crate) fn reserve_scratch(&mut self, id: ExpertId, slot: usize) {
        if let Some(storage) = &mut self.storage {
            storage.reserve(id, slot, Urgency::Awaited);
        }
    }

    /// Sends the reserved transfers, and waits for some.
    pub(crate) fn wait(&mut self, transfers: WaitFor) -> Result<()> {
        self.mover_mut().map_or(Ok(()), |mover| mover.wait(transfers))
    }

    /// Moves in all that the policy holds, and waits for it.
    pub(crate) fn fill_slots(&mut self) -> Result<()> {
        let resident: Vec<ExpertId> = self.resident().collect();
        for id in resident {
            let slot = self.cache.slots().slot(self.key(id));
            if let (Some(storage), Some(slot)) = (&mut self.storage, slot) {
                storage.reserve(id, slot, Urgency::Awaited);
            }
        }
        self.wait(WaitFor::All)
    }
}
