//! What waiting for the disk adds to a step.

use hotseat_cache_policies::timing::Workload;

use crate::plan::layout::Layout;
use crate::plan::{HOST, Part, Planner};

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

    /// The chance that an expert of a layer has to be read, once it is known that no GPU has it.
    fn chance_of_read(&self, layer: usize) -> f64 {
        let Some(cache) = self.ram_cache.as_ref().filter(|_| self.is_on_disk(layer)) else { return 0.0 };
        match cache.geometry.pool_of_layer(layer) {
            Some(_) => 1.0 - self.ram_hit_rate().unwrap_or(0.0),
            None => 1.0,
        }
    }
}

impl Planner<'_> {
    /// The seconds that the disk takes over one of a layer's experts, once it is busy.
    fn read_seconds(&self, layer: usize) -> f64 {
        self.outline.layers[layer].expert.bytes as f64 / self.devices[HOST].disk.bytes_per_second
    }

    /// The seconds that the disk adds, on average, for each expert of a layer that no GPU has.
    pub(in crate::plan) fn disk_seconds_per_expert(&self, layout: &Layout, layer: usize) -> f64 {
        layout.chance_of_read(layer) * self.read_seconds(layer)
    }

    /// The seconds by which a decoded token's layer takes longer than with all its experts in RAM.
    ///
    /// The CPU computes the resident experts while the others are read, and each of those as it lands. So the layer
    /// ends one expert after the last read, unless the CPU is the slower.
    pub(in crate::plan) fn decode_wait(&self, layout: &Layout, layer: usize, gpu_hit_rate: f64) -> f64 {
        let chance = (1.0 - gpu_hit_rate) * layout.chance_of_read(layer);
        if chance == 0.0 {
            return 0.0;
        }
        let top_k = self.outline.top_k as f64;
        let chance_of_any = 1.0 - (1.0 - chance).powf(top_k);
        let reads_if_any = top_k * chance / chance_of_any;
        let reading = self.devices[HOST].disk.latency_seconds + reads_if_any * self.read_seconds(layer);
        let one_expert = self.cost(layout, Part::Experts(layer), HOST).decode;
        let computing = (top_k * (1.0 - gpu_hit_rate)).max(1.0) * one_expert;
        chance_of_any * (reading + one_expert - computing).max(0.0)
    }

    /// The seconds in which a prompt's layer reads so many experts. Prefill admits nothing, so until something has been
    /// decoded the cache is empty, and that is assumed.
    pub(in crate::plan) fn prefill_reading(&self, layout: &Layout, layer: usize, experts: f64) -> f64 {
        if layout.is_on_disk(layer) {
            self.devices[HOST].disk.latency_seconds + experts * self.read_seconds(layer)
        } else {
            0.0
        }
    }
}
