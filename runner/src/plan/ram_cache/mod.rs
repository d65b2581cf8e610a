//! Leaving the host's experts on disk, with a cache of them in RAM: when that is done, and how large the cache is.
//!
//! Every layout gets its own RAM cache, since experts that live on a GPU leave more of the RAM to the others. `speed`
//! predicts what the disk costs, `report` and `warnings` tell the user.

mod report;
mod speed;
mod warnings;

use hotseat_cache_policies::{CacheSize, Geometry, ModelShape};
pub use report::DiskTier;

use super::layout::Layout;
use super::{HOST, Plan, Planner, mib};
use crate::disk::READERS;
use crate::tier::{RUN_BUFFERS, run_buffer_bytes, spare_buffers};
use crate::{Error, LoadMode, RamCacheSize, Result};

/// A direct read starts and ends on the disk's blocks, so each of an expert's three matrices may take one block more.
const SLOT_PADDING_BYTES: u64 = 3 * 4096;
/// The most that a built-in policy's tables grow to.
const POLICY_BYTES: u64 = 42 << 20;
/// What a process takes that no footprint counts: its code, its threads' stacks and the tokenizer. Experts that leave
/// less RAM than this do not fit. On a small machine, whose models have small tokenizers, a tenth of the RAM will do.
const PROCESS_BYTES: u64 = 256 << 20;

/// The cache of a layout whose host experts stay on disk.
#[derive(Clone, Debug)]
pub(crate) struct RamCacheLayout {
    /// Its shape has a pool for exactly the layers whose experts stay on disk.
    pub(super) geometry: Geometry,
    /// Whether the planner chose it and its size, because the experts do not fit.
    pub(super) is_automatic: bool,
}

impl Layout {
    /// Whether a layer's experts stay on disk.
    pub(super) fn is_on_disk(&self, layer: usize) -> bool {
        self.ram_cache.as_ref().is_some_and(|cache| cache.geometry.shape().pools[layer].is_some())
    }

    /// Whether a RAM cache takes all the RAM that can be spared.
    pub(super) fn has_automatic_ram_cache(&self) -> bool {
        self.ram_cache.as_ref().is_some_and(|cache| cache.is_automatic)
    }

    /// The size of the experts that the RAM cache has slots for.
    pub(super) fn ram_cache_bytes(&self) -> u64 {
        self.ram_cache.as_ref().map_or(0, |cache| cache.geometry.bytes())
    }

    fn set_ram_cache(&mut self, shape: &ModelShape, bytes: u64, is_automatic: bool) {
        let geometry = Geometry::new(shape, CacheSize::Bytes(bytes));
        self.footprints[HOST].cache = geometry.bytes() + geometry.slots() as u64 * SLOT_PADDING_BYTES;
        self.ram_cache = Some(RamCacheLayout { geometry, is_automatic });
    }
}

impl Planner<'_> {
    /// Leaves the host's experts on disk, if the options state a RAM cache or leave it open and the experts do not fit.
    /// The layout's footprints have them in RAM so far.
    pub(super) fn add_ram_cache(&self, layout: &mut Layout) {
        if !self.may_leave_experts_on_disk() {
            return;
        }
        let shape = self.ram_cache_shape(layout);
        if shape.total_bytes() == 0 {
            return;
        }
        let freed_bytes = self.matrix_bytes(&shape);
        let buffer_bytes = self.buffer_bytes(&shape);
        if self.options.ram_cache == RamCacheSize::Auto {
            let with_experts = layout.ram_to_start(self.outline);
            let without_experts = with_experts - freed_bytes + buffer_bytes;
            let process_bytes = PROCESS_BYTES.min(self.available_ram() / 10);
            let do_experts_fit = with_experts.saturating_add(process_bytes) <= self.available_ram();
            // Dense weights must stay resident, so where even they do not fit, only mapping the file can work.
            let is_remedy = without_experts < with_experts && without_experts <= self.available_ram();
            if do_experts_fit || !is_remedy {
                return;
            }
        }

        layout.footprints[HOST].weights -= freed_bytes;
        layout.footprints[HOST].scratch += buffer_bytes;
        match self.options.ram_cache {
            RamCacheSize::Bytes(bytes) => layout.set_ram_cache(&shape, bytes, false),
            _ => layout.set_ram_cache(&shape, without_padding(&shape, self.room_for_ram_cache(layout)), true),
        }
    }

    fn may_leave_experts_on_disk(&self) -> bool {
        let is_wanted = match self.options.ram_cache {
            RamCacheSize::Off => false,
            RamCacheSize::Auto => self.options.load_mode == LoadMode::Auto,
            RamCacheSize::Bytes(_) => true,
        };
        is_wanted && self.outline.has_expert_files && self.options.expert_copies.is_none()
    }

    /// The model, with pools for the layers whose experts live on the host.
    fn ram_cache_shape(&self, layout: &Layout) -> ModelShape {
        let sizes = self.outline.layers.iter().map(|layer| layer.expert.bytes).collect();
        let mut shape = ModelShape::new(self.outline.experts, self.outline.top_k, sizes);
        for (pool, place) in shape.pools.iter_mut().zip(&layout.placement.layers) {
            if place.experts != HOST {
                *pool = None;
            }
        }
        shape
    }

    /// The size of what stays on disk. Experts' biases and scales do not.
    fn matrix_bytes(&self, shape: &ModelShape) -> u64 {
        let of_one_expert = |layer: usize| {
            let layer = &self.outline.layers[layer];
            layer.shape.map_or(layer.expert.bytes, |expert| expert.parts()[2].end as u64)
        };
        shape.cached_layers().map(of_one_expert).sum::<u64>() * shape.experts as u64
    }

    /// What reading from disk takes beside the cache's slots.
    fn buffer_bytes(&self, shape: &ModelShape) -> u64 {
        let whole = Geometry::new(shape, CacheSize::Bytes(u64::MAX));
        let buffer_sizes = || whole.pools().iter().map(|pool| pool.slot_bytes + SLOT_PADDING_BYTES);
        let largest = buffer_sizes().max().unwrap_or(0);
        // An expert that is read and not admitted, or evicted while it is in use, is in one of its pool's spare buffers.
        let spare = spare_buffers(shape) as u64 * buffer_sizes().sum::<u64>();
        let prefill = (RUN_BUFFERS * run_buffer_bytes(largest as usize)) as u64;
        // Each reading thread stages what the file has in another order than the kernels read.
        let staging = if self.outline.experts_are_reordered { READERS as u64 * largest } else { 0 };
        spare + prefill + staging + POLICY_BYTES
    }

    /// The RAM that is left with the context full and a server's other requests seen to, less the margin.
    fn room_for_ram_cache(&self, layout: &Layout) -> u64 {
        let beside_cache = layout.ram_when_full(self.outline) - layout.footprints[HOST].cache;
        let taken = [beside_cache, self.devices[HOST].ram_for_requests, self.ram_cache_margin()];
        taken.into_iter().fold(self.available_ram(), u64::saturating_sub)
    }

    /// What an automatic cache leaves to the rest of this process and to other programs. A cache that pages is many
    /// times slower, and one that is a tenth smaller only a little. A small machine keeps three quarters in any case.
    pub(super) fn ram_cache_margin(&self) -> u64 {
        self.ram_margin().min(self.available_ram() / 4)
    }

    /// Refuses a stated cache that could not work even if all other programs gave up their RAM.
    pub(super) fn check_ram_cache(&self, layout: &Layout, total_ram: u64) -> Result<()> {
        let needed = layout.ram_to_start(self.outline);
        if layout.ram_cache.is_none() || needed <= total_ram {
            return Ok(());
        }
        Err(Error::Options(format!(
            "a RAM cache of {} does not fit: the rest of the model takes {}, and there is {} of RAM; {}",
            mib(layout.ram_cache_bytes()),
            mib(needed - layout.footprints[HOST].cache),
            mib(total_ram),
            self.remedy_for_ram_cache(layout),
        )))
    }

    /// What to do about a stated cache that RAM has no room for.
    fn remedy_for_ram_cache(&self, layout: &Layout) -> String {
        let most_bytes = without_padding(&self.ram_cache_shape(layout), self.room_for_ram_cache(layout));
        match most_bytes >> 20 {
            0 => "lower -c, or use --load-mode mmap in place of --ram-cache-mib".into(),
            most_mib => format!("use --ram-cache-mib {most_mib} at most, or auto"),
        }
    }
}

/// The budget whose slots take so much RAM together with their padding.
fn without_padding(shape: &ModelShape, ram_bytes: u64) -> u64 {
    let all_experts = (shape.cached_layers().count() * shape.experts) as u64;
    let all_padded = shape.total_bytes() + all_experts * SLOT_PADDING_BYTES;
    (u128::from(ram_bytes) * u128::from(shape.total_bytes()) / u128::from(all_padded)) as u64
}

impl Plan {
    /// The layout of the RAM cache, if the host's experts stay on disk. Its shape has a pool for exactly those layers.
    pub fn ram_cache(&self) -> Option<&Geometry> {
        self.layout.ram_cache.as_ref().map(|cache| &cache.geometry)
    }
}
