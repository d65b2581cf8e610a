//! The hit rate that a RAM cache is assumed to have, and what the disk takes over its misses.

use hotseat_cache_policies::timing::{Machine, Workload};

use crate::plan::layout::Layout;
use crate::plan::{HOST, Planner};

impl Layout {
    /// The share of the experts that no GPU has which the RAM cache is taken to hit.
    ///
    /// RAM forgets what a device cache holds, so the two are taken to hit as one cache of their joint size would.
    pub(in crate::plan) fn ram_hit_rate(&self) -> Option<f64> {
        let ram = &self.ram_cache.as_ref()?.geometry;
        let on_gpus: u64 = self.device_pools().map(|pool| pool.cache_slots as u64 * pool.pool.slot_bytes).sum();
        if on_gpus == 0 {
            return Some(Workload::assumed_for(ram).hit_rate);
        }
        let hit_rate_of = |bytes: u64| (bytes as f64 / ram.shape().total_bytes() as f64).min(1.0).sqrt();
        let missed_by_gpus = 1.0 - hit_rate_of(on_gpus);
        let missed_by_both = 1.0 - hit_rate_of(on_gpus + ram.bytes());
        Some(if missed_by_gpus > 0.0 { 1.0 - missed_by_both / missed_by_gpus } else { 1.0 })
    }

    /// The same for one layer. It is 1 if the layer's experts do not stay on disk, and 0 if it has no slots.
    pub(in crate::plan) fn ram_hit_rate_of(&self, layer: usize) -> f64 {
        match &self.ram_cache {
            Some(cache) if cache.geometry.pool_of_layer(layer).is_some() => self.ram_hit_rate().unwrap_or(1.0),
            _ if self.is_on_disk(layer) => 0.0,
            _ => 1.0,
        }
    }
}

impl Planner<'_> {
    /// The same machine with the disk that holds the model.
    pub(in crate::plan) fn with_disk(&self, mut machine: Machine) -> Machine {
        let disk = &self.devices[HOST].disk.speed;
        machine.disk = disk.bytes_per_second_beside_cpu;
        machine.disk_latency = disk.latency_seconds;
        machine
    }

    /// The seconds that the disk takes over one of a layer's experts, once it is busy.
    fn read_seconds(&self, layer: usize) -> f64 {
        self.outline.layers[layer].expert.bytes as f64 / self.devices[HOST].disk.speed.bytes_per_second_beside_cpu
    }

    /// The seconds that the disk takes, on average, for each expert of a layer that no GPU has.
    pub(in crate::plan) fn disk_seconds_per_expert(&self, layout: &Layout, layer: usize) -> f64 {
        (1.0 - layout.ram_hit_rate_of(layer)) * self.read_seconds(layer)
    }

    /// The seconds in which a prompt's layer reads so many experts. Prefill admits nothing, so until something has been
    /// decoded the cache is empty, and that is assumed.
    pub(in crate::plan) fn prefill_reading(&self, layout: &Layout, layer: usize, experts: f64) -> f64 {
        if layout.is_on_disk(layer) {
            self.devices[HOST].disk.speed.latency_seconds + experts * self.read_seconds(layer)
        } else {
            0.0
        }
    }
}
