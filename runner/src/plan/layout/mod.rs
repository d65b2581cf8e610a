//! One way of placing a model, and the memory that it takes.

mod stream_buffer;

use hotseat_backend_api::{DeviceInfo, DeviceKind};
use hotseat_cache_policies::{CacheSize, Geometry, ModelShape, OnMiss, Pool};
use stream_buffer::Ring;
pub(crate) use stream_buffer::{LEAST_STREAMED_BATCH, StreamBuffer};

use super::Planner;
use super::holding::Holding;
use super::placement::{Cut, HOST, Placement};
use super::ram_cache::RamCacheLayout;

/// Left free on a GPU for its driver and the desktop. A driver that runs out spills to RAM without a word.
const MARGIN: u64 = 768 << 20;
/// What is used where the driver does not tell what is free.
const BLIND_BUDGET: u64 = 2 << 30;

/// The memory that a device may use.
#[derive(Clone, Copy, Debug)]
pub(super) struct Budget {
    pub(super) usable: u64,
    pub(super) margin: u64,
    pub(super) is_assumed: bool,
}

impl Budget {
    /// A device that is opened several times has that many `users`.
    pub(super) fn new(device: &DeviceInfo, named: Option<u64>, users: u64) -> Self {
        match (named, device.free_memory) {
            (_, free) if device.kind == DeviceKind::Cpu => {
                Self { usable: free.unwrap_or(u64::MAX), margin: 0, is_assumed: free.is_none() }
            }
            (Some(usable), _) => Self { usable: usable / users, margin: 0, is_assumed: false },
            (None, Some(free)) => {
                let margin = MARGIN.min(free / 4);
                Self { usable: (free - margin) / users, margin: margin / users, is_assumed: false }
            }
            (None, None) => Self {
                usable: device.memory.map_or(BLIND_BUDGET, |all| BLIND_BUDGET.min(all / 2)) / users,
                margin: 0,
                is_assumed: true,
            },
        }
    }

    /// Turns some of the usable memory into margin.
    pub(super) fn keep_free(&mut self, bytes: u64) {
        self.usable -= bytes;
        self.margin += bytes;
    }
}

/// What a device will hold, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Footprint {
    pub(super) weights: u64,
    pub(super) kv: u64,
    pub(super) scratch: u64,
    pub(super) cache: u64,
}

impl Footprint {
    pub(super) fn total(self) -> u64 {
        [self.kv, self.scratch, self.cache].into_iter().fold(self.weights, u64::saturating_add)
    }
}

/// One of the cache's pools, as it is allocated.
pub(crate) struct DevicePool<'a> {
    pub(crate) pool: &'a Pool,
    pub(crate) device: usize,
    pub(crate) cache_slots: usize,
    /// For awaited misses that are not admitted.
    pub(crate) scratch_slots: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(super) cut: Cut,
    pub(crate) placement: Placement,
    pub(crate) geometry: Geometry,
    pub(crate) on_miss: OnMiss,
    /// For each device.
    pub(crate) streams: Vec<Option<StreamBuffer>>,
    pub(super) footprints: Vec<Footprint>,
    /// The bytes of the host's RAM that integrated GPUs take for their footprints.
    pub(super) ram_for_gpus: u64,
    /// Present if the host's experts stay on disk. The host's footprint then has this cache in their place.
    pub(super) ram_cache: Option<RamCacheLayout>,
    /// The host's footprint includes what it widens.
    pub(crate) holding: Holding,
}

impl Layout {
    /// Every pool that needs a GPU's memory. One that is too small for the cache may still need scratch slots.
    pub(crate) fn device_pools(&self) -> impl Iterator<Item = DevicePool<'_>> {
        let kept = self.geometry.pools().iter().map(|pool| self.device_pool(pool, pool.slots));
        let dropped = self.geometry.dropped().iter().map(|pool| self.device_pool(pool, 0));
        kept.chain(dropped).filter(|pool| pool.device != HOST && pool.cache_slots + pool.scratch_slots > 0)
    }

    fn device_pool<'a>(&self, pool: &'a Pool, cache_slots: usize) -> DevicePool<'a> {
        let device = self.placement.layers[pool.layers[0]].device;
        DevicePool { pool, device, cache_slots, scratch_slots: self.scratch_slots() }
    }

    /// Enough for one token's awaited misses. A step of several tokens takes its own in waves, and so needs one slot
    /// even where a single token never waits.
    fn scratch_slots(&self) -> usize {
        let shape = self.geometry.shape();
        let ever_waits = self.on_miss.awaited(shape.experts) > 0;
        self.on_miss.awaited(shape.top_k).max(usize::from(ever_waits))
    }

    /// A device's layers whose experts may be cached.
    pub(crate) fn cached_layers(&self, device: usize) -> impl Iterator<Item = usize> {
        self.geometry.shape().cached_layers().filter(move |&layer| self.placement.layers[layer].device == device)
    }

    /// Whether any experts cross the link to a device, for the cache or in prefill.
    pub(crate) fn uploads_to(&self, device: usize) -> bool {
        self.streams[device].is_some() || self.device_pools().any(|pool| pool.device == device)
    }

    /// Whether a layer's experts may be among those.
    pub(super) fn may_upload(&self, layer: usize) -> bool {
        let device = self.placement.layers[layer].device;
        self.geometry.shape().pools[layer].is_some() && self.uploads_to(device)
    }

    pub(super) fn device_bytes(&self) -> u64 {
        self.footprints[1..].iter().map(|footprint| footprint.total()).fold(0, u64::saturating_add)
    }
}

impl Planner<'_> {
    pub(super) fn layout(&self, cut: Cut, cache_bytes: u64, on_miss: OnMiss) -> Layout {
        let mut placement = Placement::new(self.outline.layers.len(), cut, &self.shares);
        self.overrides.apply(&mut placement);
        for (layer, place) in placement.layers.iter_mut().enumerate() {
            if self.devices[place.device].declined.contains(&layer) {
                place.experts = HOST;
            }
        }
        placement.head = self.place_head(&placement);
        let geometry = Geometry::new(&self.cache_shape(&placement), CacheSize::Bytes(cache_bytes));
        let mut layout = Layout {
            cut,
            placement,
            geometry,
            on_miss,
            streams: Vec::new(),
            footprints: Vec::new(),
            ram_for_gpus: 0,
            ram_cache: None,
            holding: Holding::default(),
        };
        for ring in [Ring::Roomy, Ring::Least] {
            layout.streams = (0..self.devices.len()).map(|device| self.stream_buffer(&layout, device, ring)).collect();
            layout.footprints = (0..self.devices.len()).map(|device| self.footprint(&layout, device)).collect();
            if self.overflow(&layout).is_none() {
                break;
            }
        }
        layout.ram_for_gpus = self.ram_for_gpus(&layout);
        self.add_ram_cache(&mut layout);
        layout.holding = self.holding(&layout);
        layout.footprints[HOST].weights += layout.holding.extra_bytes();
        layout
    }

    /// The first GPU that it overflows.
    pub(super) fn overflow(&self, layout: &Layout) -> Option<usize> {
        (1..self.devices.len()).find(|&gpu| layout.footprints[gpu].total() > self.budgets[gpu].usable)
    }

    /// The largest cache that fits beside a layout without one. Every GPU's share is in proportion to its experts.
    pub(super) fn room_for_cache(&self, layout: &Layout) -> u64 {
        let shape = layout.geometry.shape();
        let room = |gpu: usize| {
            let own: u64 =
                layout.cached_layers(gpu).map(|layer| shape.expert_bytes[layer] * shape.experts as u64).sum();
            let spare = self.budgets[gpu].usable.saturating_sub(layout.footprints[gpu].total());
            (u128::from(spare.min(own)) * u128::from(shape.total_bytes())).checked_div(own.into())
        };
        (1..self.devices.len()).filter_map(room).min().unwrap_or(0) as u64
    }

    /// A layer may be cached if its experts are on the host and the rest is not, or if there is only the host.
    fn cache_shape(&self, placement: &Placement) -> ModelShape {
        let sizes = self.outline.layers.iter().map(|layer| layer.expert.bytes).collect();
        let (mut shape, layers) =
            (ModelShape::new(self.outline.experts, self.outline.top_k, sizes), placement.layers.len());
        for (layer, (pool, place)) in shape.pools.iter_mut().zip(&placement.layers).enumerate() {
            let is_offloaded = place.device != place.experts && !self.devices[place.device].declined.contains(&layer);
            *pool = pool
                .filter(|_| is_offloaded || self.devices.len() == 1)
                .map(|by_size| by_size + layers * place.device.saturating_sub(1));
        }
        shape
    }

    fn footprint(&self, layout: &Layout, device: usize) -> Footprint {
        let mut footprint = Footprint {
            scratch: self.outline.buffers_for(self.micro_batch).bytes() as u64,
            kv: self.kv_bytes(&layout.placement, device, self.context),
            ..Footprint::default()
        };
        // A back end has one buffer for each of these, which all layers use in turn.
        let mut staged_state = 0;
        let mut index_scores = 0;
        for (layer, place) in self.outline.placed_layers(&layout.placement) {
            if place.device == device {
                footprint.weights += layer.dense.bytes;
                staged_state = staged_state.max(layer.memory.recurrent_bytes());
                index_scores = index_scores.max(layer.memory.score_bytes(self.context, self.micro_batch));
            }
            if place.experts == device {
                footprint.weights += layer.expert.bytes * self.outline.experts as u64;
            }
        }
        if device == HOST {
            footprint.weights -= self.borrowed_bytes(&layout.placement);
        }
        if layout.placement.output == device {
            footprint.weights += self.outline.output.bytes;
        }
        if device == HOST && !(self.outline.is_tied && layout.placement.output == HOST) {
            footprint.weights += self.outline.embedding_bytes;
        }
        self.add_draft_model(&mut footprint, &layout.placement, device);
        footprint.scratch += staged_state + index_scores;
        footprint.scratch += layout.streams[device].map_or(0, |stream| stream.slots * stream.slot_bytes) as u64;
        for DevicePool { pool, cache_slots, scratch_slots, .. } in
            layout.device_pools().filter(|pool| pool.device == device)
        {
            footprint.cache += pool.slot_bytes * cache_slots as u64;
            footprint.scratch += pool.slot_bytes * scratch_slots as u64;
        }
        footprint
    }
}
