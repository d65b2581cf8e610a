//! The tier in which RAM holds experts from disk.
//!
//! Its cache decides in logical time, as the device's does, and [`RamTier`] keeps memory in step with it. What it keeps
//! for an expert is a [`Reading`], which is shared: a layer that computes the expert and an upload that copies it have
//! it too. So the policy may evict an expert at any moment, and its memory is used again only when all have let go.
//!
//! | File | Job |
//! |---|---|
//! | `reading.rs` | One read of an expert, or of a run of neighbours, from first request to filled memory |
//! | `readers.rs` | The threads that read, and the order in which they do |
//! | `meter.rs` | What the disk has delivered, and how fast while a step needed it |
//! | `on_disk.rs` | The model's experts on disk, and the memory that they are read into |
//! | `feed.rs` | Handing one layer's experts to whoever computes them, as they arrive |

mod feed;
mod meter;
mod on_disk;
mod readers;
mod reading;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub(crate) use feed::{Feed, Order, Wanted};
use hotseat_cache_policies::trace::Choices;
use hotseat_cache_policies::{Cache, Geometry, Key, PolicyChoice, RamCache};
pub(crate) use on_disk::{OnDisk, RUN_BUFFERS, run_buffer_bytes, spare_buffers};
use reading::Reading;

use super::ExpertId;
use crate::{Counters, Error, Interrupt, Result};

pub(crate) struct RamTier {
    cache: RamCache,
    policy: PolicyChoice,
    disk: OnDisk,
    /// By key, the experts that the policy holds. One may not have arrived yet, or may have failed to.
    held: Vec<Option<Arc<Reading>>>,
    /// Experts that an upload has still to copy, which must stay whatever the policy does.
    awaiting_upload: Vec<Arc<Reading>>,
}

impl RamTier {
    pub(crate) fn new(geometry: &Geometry, policy: PolicyChoice, disk: OnDisk) -> Result<Self> {
        Ok(Self {
            cache: RamCache::new(geometry.clone(), &policy)?,
            policy,
            disk,
            held: vec![None; geometry.keys()],
            awaiting_upload: Vec::new(),
        })
    }

    pub(crate) fn cache(&self) -> &Cache {
        self.cache.cache()
    }

    /// For what admits nothing: telling the policy of steps, requests and prompts.
    pub(crate) fn cache_mut(&mut self) -> &mut Cache {
        self.cache.cache_mut()
    }

    pub(crate) fn policy(&self) -> &PolicyChoice {
        &self.policy
    }

    pub(crate) fn disk(&self) -> &OnDisk {
        &self.disk
    }

    /// Empties the cache, and starts its policy afresh.
    pub(crate) fn reset(&mut self) -> Result<()> {
        self.cache.cache_mut().reset(&self.policy)?;
        self.held.fill(None);
        Ok(())
    }

    /// Whether the policy holds an expert, however far its read has got.
    pub(crate) fn holds(&self, id: ExpertId) -> bool {
        let slots = self.cache().slots();
        slots.contains(slots.geometry().key(id.layer, id.expert))
    }

    /// An expert that a step needs. Taken before the policy reacts, it outlasts its own eviction.
    pub(crate) fn want(&mut self, id: ExpertId) -> Wanted {
        let reading = self.disk.reading_of(id);
        if self.holds(id) {
            // It is a new one if the last has failed.
            let key = self.cache().slots().geometry().key(id.layer, id.expert);
            self.held[key.index()] = Some(Arc::clone(&reading));
        }
        Wanted::new(reading)
    }

    /// Shows the policy one layer of a decode step, counts it, and returns what it prefetches. `device` is the cache
    /// above, if that holds experts of this layer, and has just been shown the same.
    pub(crate) fn show_event(
        &mut self,
        layer: usize,
        choices: &impl Choices,
        device: Option<&Cache>,
        counters: &mut Counters,
    ) -> Prefetches {
        let counts = self.cache.access_step(layer, choices, device);
        counters.ram_hits += counts.hits;
        counters.ram_misses += counts.misses;
        counters.disk_reads += counts.disk_reads;

        let slots = self.cache.cache().slots();
        let mut prefetches = Vec::new();
        for admission in slots.admissions() {
            if let Some(victim) = admission.victim {
                self.held[victim.index()] = None;
            }
            let reading = self.disk.reading_of(id_of(slots.geometry(), admission.key));
            if !slots.is_awaited(admission.key) {
                prefetches.push(Arc::clone(&reading));
            }
            self.held[admission.key.index()] = Some(reading);
        }
        Prefetches(prefetches)
    }

    /// Lets prefetches go, in the disk's idle time. What the layer itself needs must have been asked for first.
    pub(crate) fn start_prefetches(&self, Prefetches(readings): Prefetches) {
        self.disk.readers().prefetch(&readings);
    }

    /// Keeps an expert in RAM, once it has been read, until [`release_uploaded`](Self::release_uploaded) lets it go.
    pub(crate) fn keep_for_upload(&mut self, id: ExpertId) {
        self.awaiting_upload.push(self.disk.reading_of(id));
    }

    /// Has experts that are kept for an upload read at once, since the step is about to wait for that.
    pub(crate) fn need_for_upload(&self, is_awaited: impl Fn(ExpertId) -> bool) {
        self.disk.readers().need(self.awaiting_upload.iter().filter(|reading| is_awaited(reading.first_expert())));
    }

    /// Lets go of the experts whose uploads have ended. Returns how many of the others take memory beyond the cache's.
    pub(crate) fn release_uploaded(&mut self, is_under_way: impl Fn(ExpertId) -> bool) -> usize {
        self.awaiting_upload.retain(|reading| is_under_way(reading.first_expert()));
        let is_extra = |reading: &&Arc<Reading>| reading.has_begun() && !self.holds(reading.first_expert());
        self.awaiting_upload.iter().filter(is_extra).count()
    }

    /// Reads all that the policy holds, and waits for it.
    pub(crate) fn fill(&mut self, interrupt: &Interrupt) -> Result<()> {
        let slots = self.cache().slots();
        let resident: Vec<ExpertId> = slots.resident().map(|key| id_of(slots.geometry(), key)).collect();
        for of_layer in resident.chunk_by(|a, b| a.layer == b.layer) {
            if interrupt.is_raised() {
                return Err(Error::Interrupted);
            }
            let wanted = of_layer.iter().map(|&id| self.want(id)).collect();
            let mut feed = Feed::new(&self.disk, of_layer[0].layer, wanted, Order::AsTheyArrive);
            while feed.wait_for_more()?.is_some() {}
        }
        Ok(())
    }
}

/// The experts that a policy has admitted ahead of their use, the most urgent first.
#[derive(Default)]
#[must_use]
pub(crate) struct Prefetches(Vec<Arc<Reading>>);

fn id_of(geometry: &Geometry, key: Key) -> ExpertId {
    ExpertId { layer: geometry.layer(key), expert: geometry.expert(key) }
}
