//! Every decision that is made before loading. The engine allocates from the plan, and decides nothing itself.

mod placement;
mod summary;

use hotseat_backend_api::{DeviceInfo, DeviceKind};
use hotseat_cache_policies::{CacheSize, Geometry, MIB, ModelShape, OnMiss, Pool};
pub(crate) use placement::{HOST, Place, Placement};

use crate::device::BufferSizes;
use crate::model::{Layer, Memory, Model};
use crate::{CacheBudget, Error, LoadMode, Options, Result};

const DEFAULT_CONTEXT: usize = 4096;
/// Left free on a GPU for its driver and the desktop. A driver that runs out spills to RAM without a word.
const MARGIN: u64 = 768 << 20;
/// What an automatic cache may take where the driver does not tell what is free.
const BLIND_CACHE: u64 = 512 << 20;

pub(crate) const LEAST_STREAMED_BATCH: usize = 16;

/// The double buffer through which prefill streams experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamBuffer {
    /// Slots in each half.
    pub(crate) half: usize,
    pub(crate) slot_bytes: usize,
}

impl StreamBuffer {
    fn for_layers(shape: &ModelShape) -> Option<Self> {
        /// Enough for one launch to fill a GPU.
        const HALF_BYTES: usize = 24 << 20;
        let slot_bytes = shape.cached_layers().map(|layer| shape.expert_bytes[layer] as usize).max()?;
        Some(Self { half: (HALF_BYTES / slot_bytes).min(shape.experts / 4).max(1), slot_bytes })
    }
}

/// What a device will hold, in bytes.
#[derive(Clone, Copy, Debug, Default)]
struct Footprint {
    weights: u64,
    kv: u64,
    scratch: u64,
}

impl Footprint {
    fn total(self) -> u64 {
        self.weights + self.kv + self.scratch
    }
}

/// What goes where. It displays as a few lines for a user.
#[derive(Clone, Debug)]
pub struct Plan {
    model: String,
    /// The host comes first.
    pub(crate) devices: Vec<DeviceInfo>,
    pub(crate) placement: Placement,
    context: usize,
    pub(crate) memories: Vec<Memory>,
    pub(crate) buffers: BufferSizes,
    pub(crate) geometry: Geometry,
    pub(crate) on_miss: OnMiss,
    pub(crate) stream: Option<StreamBuffer>,
    /// Whether the host's weights are copied into the tiled layout.
    pub(crate) repack: bool,
    footprints: Vec<Footprint>,
    token_bytes: u64,
    pub(crate) warnings: Vec<String>,
}

fn mib(bytes: u64) -> String {
    let mib = bytes as f64 / MIB;
    format!("{mib:.*} MiB", if mib < 10.0 { 2 } else { 0 })
}

impl Plan {
    /// The GPU has `declined` the experts of some layers, which then stay on the host and are not cached.
    pub(crate) fn new(
        name: &str,
        model: &Model,
        devices: Vec<DeviceInfo>,
        declined: &[usize],
        options: &Options,
    ) -> Result<Self> {
        let config = &model.config;
        let mut placement = Placement::new(config.layers, (devices.len() > 1).then_some(1), options);
        declined.iter().for_each(|&layer| placement.layers[layer].experts = HOST);
        let context = match options.context {
            None => config.trained_context.min(DEFAULT_CONTEXT),
            Some(0) => config.trained_context,
            Some(context) => context,
        };
        let memories = model.layers.iter().map(|layer| sized(layer.memory, context, options)).collect::<Result<_>>()?;
        let mut shape = cache_shape(model, &placement, devices.len() == 1);
        declined.iter().for_each(|&layer| shape.pools[layer] = None);
        let micro_batch = options.micro_batch.clamp(1, context);
        let streams = devices.len() > 1 && micro_batch >= options.stream_from.unwrap_or(LEAST_STREAMED_BATCH);
        let mut plan = Self {
            model: name.into(),
            buffers: BufferSizes::new(model, micro_batch),
            stream: streams.then(|| StreamBuffer::for_layers(&shape)).flatten(),
            geometry: Geometry::new(&shape, CacheSize::Bytes(0)),
            on_miss: options.on_miss,
            repack: true,
            footprints: Vec::new(),
            token_bytes: token_bytes(model),
            warnings: Vec::new(),
            devices,
            placement,
            context,
            memories,
        };
        if !declined.is_empty() {
            let (gpu, layers) = (&plan.devices[1].id, declined.len());
            plan.warnings
                .push(format!("{gpu} has no kernel for the experts of {layers} layers, so they stay on the CPU"));
        }
        plan.footprints = (0..plan.devices.len()).map(|device| plan.footprint(model, device)).collect();
        let cache_bytes = plan.fit_cache(options)?;
        plan.geometry = Geometry::new(&shape, CacheSize::Bytes(cache_bytes));
        plan.choose_load_mode(options);
        plan.warn(model, options, cache_bytes);
        Ok(plan)
    }

    /// What the model is called.
    pub fn model(&self) -> &str {
        &self.model
    }

    /// The GPU, or the CPU if there is none.
    pub fn device(&self) -> &DeviceInfo {
        &self.devices[self.devices.len() - 1]
    }

    /// Positions in the KV cache.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The layout of the expert cache.
    pub fn cache(&self) -> &Geometry {
        &self.geometry
    }

    /// Whether the cache is only counted, there being no GPU to hold it.
    pub fn is_simulated(&self) -> bool {
        self.devices.len() == 1 && self.geometry.slots() > 0
    }

    /// The weights, keys and values that a token reads after `depth` others, in bytes.
    pub fn bytes_per_token(&self, depth: usize) -> u64 {
        self.token_bytes + self.memories.iter().map(|memory| memory.bytes_read(depth)).sum::<u64>()
    }

    /// What will work, but probably not as the user meant.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Every pool that needs device memory, with its slots for the cache and for awaited misses.
    pub(crate) fn device_pools(&self) -> impl Iterator<Item = (&Pool, [usize; 2])> {
        let scratch = self.on_miss.awaited(self.geometry.shape().top_k);
        let kept = self.geometry.pools().iter().map(move |pool| (pool, [pool.slots, scratch]));
        let dropped = self.geometry.dropped().iter().map(move |pool| (pool, [0, scratch]));
        kept.chain(dropped).filter(|(_, slots)| self.devices.len() > 1 && *slots != [0, 0])
    }

    fn footprint(&self, model: &Model, device: usize) -> Footprint {
        let mut footprint = Footprint { scratch: self.buffers.bytes() as u64, ..Footprint::default() };
        for ((layer, place), memory) in model.layers.iter().zip(&self.placement.layers).zip(&self.memories) {
            if place.device == device {
                footprint.weights += layer.dense_bytes();
                footprint.kv += memory.bytes(self.context);
            }
            if place.experts == device {
                footprint.weights += layer.expert_bytes() * model.config.experts as u64;
            }
        }
        if self.placement.output == device {
            footprint.weights += model.output().bytes();
        }
        if device != HOST {
            footprint.scratch += self.stream.map_or(0, |stream| 2 * stream.half * stream.slot_bytes) as u64;
            footprint.scratch +=
                self.device_pools().map(|(pool, [_, scratch])| pool.slot_bytes * scratch as u64).sum::<u64>();
        }
        footprint
    }

    /// The cache's size. What cannot fit is refused here, before anything is allocated.
    fn fit_cache(&mut self, options: &Options) -> Result<u64> {
        let by_hand = options.gpu_layers.is_some() || options.cpu_expert_layers.is_some();
        let wanted = options.cache.unwrap_or(if by_hand { CacheBudget::Bytes(0) } else { CacheBudget::Auto });
        let all = self.geometry.shape().total_bytes();
        let asked = if let CacheBudget::Bytes(bytes) = wanted { Some(bytes) } else { None };
        let Some(gpu) = self.devices.get(1) else { return Ok(asked.unwrap_or(0)) };
        // An integrated GPU's memory is the RAM that already holds the experts.
        let asked = asked.or((gpu.kind == DeviceKind::Integrated && options.device_bytes.is_none()).then_some(0));
        let Some(budget) = options.device_bytes.or(gpu.free_memory.map(|free| free - MARGIN.min(free / 4))) else {
            if asked.is_none() {
                let warning = format!("{} does not tell how much memory is free; name it with --vram-mib", gpu.id);
                self.warnings.push(format!("{warning}, or the cache stays at {}", mib(BLIND_CACHE)));
            }
            return Ok(asked.unwrap_or(BLIND_CACHE));
        };
        let used = self.footprints[1];
        let Some(spare) = budget.checked_sub(used.total()) else {
            return Err(Error::Options(format!(
                "{} has {} to use, but needs {} for weights, {} for the KV cache and {} of scratch; use -cmoe, \
                 lower -ngl, -c or -ub, or raise --vram-mib",
                gpu.id,
                mib(budget),
                mib(used.weights),
                mib(used.kv),
                mib(used.scratch),
            )));
        };
        match asked {
            Some(bytes) if bytes.min(all) > spare => Err(Error::Options(format!(
                "a cache of {} does not fit: {} has {} to use, and the model takes {}; use --moe-cache-mib {} at \
                 most, or raise --vram-mib",
                mib(bytes),
                gpu.id,
                mib(budget),
                mib(used.total()),
                spare >> 20,
            ))),
            _ => Ok(asked.unwrap_or(spare)),
        }
    }

    fn choose_load_mode(&mut self, options: &Options) {
        let (needed, free) = (self.footprints[HOST].weights, self.devices[HOST].free_memory.unwrap_or(u64::MAX));
        self.repack = options.load_mode == LoadMode::Copied || (options.load_mode == LoadMode::Auto && needed < free);
        if !self.repack && needed >= free {
            let sizes = format!("the CPU's weights take {} and only {} of RAM is free", mib(needed), mib(free));
            self.warnings.push(format!("{sizes}, so they are read from disk as they are needed, which is slow"));
        }
    }

    fn warn(&mut self, model: &Model, options: &Options, cache_bytes: u64) {
        let (shape, trained) = (self.geometry.shape(), model.config.trained_context);
        if self.context() > trained {
            self.warnings.push(format!(
                "the context of {} is beyond the {trained} that the model was trained on",
                self.context()
            ));
        }
        if self.devices.len() == 1 && options.device.is_none() && options.gpu_layers.is_some_and(|layers| layers > 0) {
            self.warnings.push("-ngl has no effect, since there is no GPU; see `hotseat devices`".into());
        }
        if cache_bytes > 0 && shape.total_bytes() == 0 && options.cache.is_some() {
            self.warnings
                .push("there is no cache, since no layer on the GPU has its experts on the CPU; add -cmoe".into());
        }
        for pool in self.geometry.dropped().iter().filter(|_| cache_bytes > 0) {
            self.warnings.push(format!(
                "{} layers are not cached: their share is {} slots of {}, and a token uses {}; raise --moe-cache-mib",
                pool.layers.len(),
                pool.slots,
                mib(pool.slot_bytes),
                shape.top_k,
            ));
        }
    }
}

fn sized(mut memory: Memory, context: usize, options: &Options) -> Result<Memory> {
    if let Memory::Kv(cache) = &mut memory {
        (cache.context, cache.key_type, cache.value_type) = (context, options.key_type, options.value_type);
        cache.check()?;
    }
    Ok(memory)
}

fn token_bytes(model: &Model) -> u64 {
    let layer_bytes = |layer: &Layer| layer.dense_bytes() + model.config.top_k as u64 * layer.expert_bytes();
    model.layers.iter().map(layer_bytes).sum::<u64>() + model.output().bytes()
}

/// A layer may be cached if its experts are on the host and the rest is not, or if there is only the host.
fn cache_shape(model: &Model, placement: &Placement, host_only: bool) -> ModelShape {
    let mut shape = ModelShape::new(
        model.config.experts,
        model.config.top_k,
        model.layers.iter().map(Layer::expert_bytes).collect(),
    );
    for (pool, place) in shape.pools.iter_mut().zip(&placement.layers) {
        *pool = pool.filter(|_| host_only || place.device != place.experts);
    }
    shape
}
