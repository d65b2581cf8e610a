//! The experts that stay on disk, the memory that they are read into, and which of them are being read or kept.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use hotseat_backend_api::{ExpertStore, HostPool};
use hotseat_cache_policies::trace::Phase;
use hotseat_cache_policies::{Geometry, ModelShape};

use super::readers::Readers;
use super::reading::{Reading, Request};
use super::{Order, Wanted};
use crate::disk::DiskLayer;
use crate::tier::ExpertId;
use crate::timeline::Track;
use crate::{Result, Stats, Timeline};

/// The buffers through which a prompt's absent experts pass. With one being computed, the rest keep every reader busy.
pub(crate) const RUN_BUFFERS: usize = 4;

/// The size of each of those. Longer reads than this are no faster.
pub(crate) fn run_buffer_bytes(largest_expert: usize) -> usize {
    largest_expert.max(12 << 20)
}

/// The buffers that each pool has beyond its slots, for experts that are in use and that the policy does not hold.
pub(crate) fn spare_buffers(shape: &ModelShape) -> usize {
    2 * shape.top_k
}

/// Clones are the same experts. The model's thread has one, and so has each uploader.
#[derive(Clone)]
pub(crate) struct OnDisk(Arc<Shared>);

struct Shared {
    /// Absent for a layer that has no experts on disk.
    layers: Vec<Option<Layer>>,
    /// The buffers that each pool has beyond its slots.
    spare_buffers: usize,
    /// For runs of a prompt's experts, which no cache keeps.
    run_buffers: HostPool,
    readers: Readers,
    timeline: Timeline,
}

struct Layer {
    files: Arc<DiskLayer>,
    /// For single experts: one for each of the cache's slots, and some spare.
    buffers: HostPool,
    /// The most experts that fit a run's buffer.
    longest_run: usize,
    /// By expert, its reading for as long as anybody has it. So an expert is never read twice at once.
    readings: Mutex<Vec<Weak<Reading>>>,
}

impl OnDisk {
    /// `files` has an entry for each layer, and `cache` is the layout of the RAM cache.
    pub(crate) fn new(files: Vec<Option<DiskLayer>>, cache: &Geometry, timeline: Timeline) -> Result<Self> {
        let spare_buffers = spare_buffers(cache.shape());
        let pools = buffers_by_pool(&files, cache, spare_buffers)?;
        let largest_expert = pools.values().map(HostPool::buffer_bytes).max().unwrap_or(0);
        let alignment = files.iter().flatten().map(DiskLayer::alignment).max().unwrap_or(1);
        let run_bytes = run_buffer_bytes(largest_expert).next_multiple_of(alignment);

        let mut layers = Vec::new();
        for (files, pool) in files.into_iter().zip(&cache.shape().pools) {
            layers.push(files.map(|files| Layer {
                buffers: pools[pool].clone(),
                longest_run: (1..=files.experts()).take_while(|&len| files.buffer_bytes(len) <= run_bytes).count(),
                readings: Mutex::new((0..files.experts()).map(|_| Weak::new()).collect()),
                files: Arc::new(files),
            }));
        }
        let run_buffers = HostPool::new(RUN_BUFFERS, run_bytes)?;
        Ok(Self(Arc::new(Shared {
            layers,
            spare_buffers,
            run_buffers,
            readers: Readers::start(timeline.clone())?,
            timeline,
        })))
    }

    /// Whether a layer's experts are on disk.
    pub(crate) fn has(&self, layer: usize) -> bool {
        matches!(self.0.layers.get(layer), Some(Some(_)))
    }

    fn layer(&self, layer: usize) -> &Layer {
        self.0.layers[layer].as_ref().expect("only a layer whose experts are on disk asks for them")
    }

    pub(crate) fn files(&self, layer: usize) -> &DiskLayer {
        &self.layer(layer).files
    }

    pub(super) fn readers(&self) -> &Readers {
        &self.0.readers
    }

    /// The most readings that one feed may have asked for and not yet be done with.
    pub(super) fn window(&self, order: Order) -> usize {
        match order {
            Order::AsTheyArrive => self.0.spare_buffers,
            Order::Ascending { is_alone: true } => RUN_BUFFERS,
            Order::Ascending { is_alone: false } => RUN_BUFFERS / 2,
        }
    }

    /// Sleeps until `is_over`, as a step does that has nothing left to compute.
    pub(super) fn wait_in_step(&self, is_over: impl Fn() -> bool) {
        if !is_over() {
            self.0.timeline.time(Track::Waits, "for the disk", || self.readers().wait_until(is_over));
        }
    }

    /// The reading that somebody has of an expert, or else a new one that nobody has asked for yet. One that has failed
    /// is replaced, so each use tries again.
    pub(super) fn reading_of(&self, id: ExpertId) -> Arc<Reading> {
        let layer = self.layer(id.layer);
        let mut readings = layer.readings.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(reading) = readings[id.expert].upgrade().filter(|reading| !reading.has_failed()) {
            return reading;
        }
        let reading = layer.new_reading(id.layer, id.expert..id.expert + 1, &layer.buffers, Phase::Decode);
        readings[id.expert] = Arc::downgrade(&reading);
        reading
    }

    /// Some of a layer's experts. Those of which nobody has a reading are a prompt's: neighbours among them are read
    /// together, for this one use.
    pub(crate) fn want(&self, index: usize, experts: &[u16]) -> Vec<Wanted> {
        let layer = self.layer(index);
        let mut wanted = Vec::new();
        let mut absent = Vec::new();
        let readings = layer.readings.lock().unwrap_or_else(PoisonError::into_inner);
        for expert in experts.iter().map(|&expert| usize::from(expert)) {
            match readings[expert].upgrade().filter(|reading| !reading.has_failed()) {
                Some(reading) => wanted.push(Wanted::new(reading)),
                None => absent.push(expert),
            }
        }
        absent.sort_unstable();
        let neighbours = absent.chunk_by(|&first, &next| first + 1 == next);
        for run in neighbours.flat_map(|neighbours| neighbours.chunks(layer.longest_run)) {
            let run = run[0]..run[0] + run.len();
            wanted.push(Wanted::new(layer.new_reading(index, run, &self.0.run_buffers, Phase::Prefill)));
        }
        wanted
    }

    /// One expert, for an upload in the background. If it is not in RAM, it is read in the disk's idle time.
    pub(crate) fn wait_for_one(&self, id: ExpertId) -> Result<ExpertStore> {
        let reading = self.reading_of(id);
        if !reading.has_ended() {
            self.readers().prefetch(std::slice::from_ref(&reading));
            self.readers().wait_until(|| reading.has_ended());
        }
        self.files(id.layer).store(&[id.expert as u16], reading.matrices()?.to_vec())
    }

    /// Adds what the disk has done since the last call to the counters of a step.
    pub(crate) fn count(&self, stats: &mut Stats, is_decoding: bool) {
        self.readers().count(stats, is_decoding);
    }
}

impl Layer {
    fn new_reading(&self, layer: usize, experts: Range<usize>, buffers: &HostPool, phase: Phase) -> Arc<Reading> {
        let files = Arc::clone(&self.files);
        Arc::new(Reading::new(Request { layer, files, experts, buffers: buffers.clone(), phase }))
    }
}

/// The buffers for single experts, by the number that the cache's shape gives each pool. A pool that is too small to be
/// kept still has the spare ones.
fn buffers_by_pool(
    files: &[Option<DiskLayer>],
    cache: &Geometry,
    spare: usize,
) -> Result<BTreeMap<Option<usize>, HostPool>> {
    let shape = cache.shape();
    let mut pools = BTreeMap::new();
    for (layer, pool) in shape.pools.iter().enumerate() {
        if files[layer].is_none() || pools.contains_key(pool) {
            continue;
        }
        let members =
            || files.iter().zip(&shape.pools).filter(|(_, other)| *other == pool).flat_map(|(files, _)| files);
        let alignment = members().map(DiskLayer::alignment).max().unwrap_or(1);
        let buffer_bytes = members().map(|files| files.buffer_bytes(1)).max().unwrap_or(0).next_multiple_of(alignment);
        let slots = cache.pool_of_layer(layer).map_or(0, |pool| cache.pools()[pool].slots);
        pools.insert(*pool, HostPool::new(slots + spare, buffer_bytes)?);
    }
    Ok(pools)
}
