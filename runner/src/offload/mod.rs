//! Routed experts: who computes each, and in what order.
//!
//! For a layer whose experts live on the host, the GPU is waited for once. Its hits are then submitted, and run while
//! the CPU computes the misses and the uploader fills slots. A streamed batch that the CPU shares waits a second time.

mod governor;
mod link;
#[cfg(test)]
mod model_check;
mod shares;
mod slots;
mod stream;
mod tickets;
mod uploader;

use std::ops::Range;
use std::sync::atomic;
use std::time::Instant;

use hotseat_backend_api::op::{Add, Experts};
use hotseat_backend_api::{ExpertShape, ExpertStore, Op, PoolId, View};
use hotseat_cache_policies::{Allowance, Cache, Input, OnMiss, PolicyChoice};
pub(crate) use link::Link;
use shares::Shares;
use slots::DeviceSlots;
use stream::Streamer;
use uploader::{Need, Upload};

use crate::device::Device;
use crate::network::Phase;
use crate::plan::{HOST, Place, Plan};
use crate::poison::contain;
use crate::routing::Routing;
use crate::timeline::Track;
use crate::{Counters, Options, Result, Timeline};

/// One layer's routed experts for some of a step's tokens, whose router has been queued.
pub(crate) struct Job<'a> {
    pub(crate) layer: usize,
    pub(crate) place: Place,
    pub(crate) phase: Phase,
    pub(crate) tokens: &'a Range<usize>,
    pub(crate) shape: ExpertShape,
    /// The whole layer's experts, on the device where they live.
    pub(crate) pool: PoolId,
    pub(crate) scale: f32,
}

impl Job<'_> {
    fn experts(&self, device: &Device, pool: PoolId, output: View) -> Experts<'static> {
        Experts::new(
            pool,
            self.shape,
            device.stages(self.tokens).normed,
            device.routing(self.layer, self.tokens),
            output,
            self.scale,
        )
    }

    /// Adds the experts that a table names to the residual stream.
    fn run_cached(&self, gpu: &mut Device, pool: PoolId, table: &[Option<u32>]) -> Result<()> {
        gpu.run(Op::Experts(self.experts(gpu, pool, gpu.stages(self.tokens).residual).in_slots(table)))?;
        Ok(gpu.backend.submit()?)
    }
}

pub(crate) struct Offload {
    pub(crate) cache: Cache,
    /// What has been counted since the engine last took it.
    pub(crate) counters: Counters,
    /// Absent if there is no cache, or it is only simulated.
    slots: Option<DeviceSlots>,
    /// For each device.
    streamers: Vec<Option<Streamer>>,
    timeline: Timeline,
    on_miss: OnMiss,
    deterministic: bool,
    shares: Shares,
    staged: Vec<f32>,
}

impl Offload {
    pub(crate) fn new(
        plan: &Plan,
        devices: &mut [Device],
        stores: Vec<Option<ExpertStore>>,
        policy: &PolicyChoice,
        options: &Options,
    ) -> Result<Self> {
        let mut cache = Cache::new(plan.cache().clone(), policy)?;
        let link = options.link_limit.map(Link::new);
        for (index, gpu) in devices.iter_mut().enumerate().skip(1) {
            if plan.layout.streams[index].is_some() || plan.layout.device_pools().any(|(_, home, _)| home == index) {
                gpu.backend.prepare_uploads(&Vec::from_iter(
                    plan.layout.cached_layers(index).filter_map(|layer| stores[layer].as_ref()),
                ));
            }
        }
        let streamers = devices
            .iter_mut()
            .enumerate()
            .map(|device| Streamer::new(plan, device, &stores, link.clone(), options))
            .collect::<Result<_>>()?;
        let (slots, allowance) = slots::create(plan, devices, stores, link, options)?;
        cache.set_allowance(allowance);
        cache.set_on_miss(plan.on_miss());
        Ok(Self {
            cache,
            counters: Counters::default(),
            slots,
            streamers,
            timeline: options.timeline.clone(),
            on_miss: plan.on_miss(),
            deterministic: options.deterministic,
            shares: Shares::new(plan.cache().shape().experts),
            staged: Vec::new(),
        })
    }

    pub(crate) fn set_policy(&mut self, policy: &PolicyChoice) -> Result<()> {
        policy.check_without(Input::Future)?;
        contain(|| Ok(self.cache.set_policy(policy)?))
    }

    /// The rate at which uploads have crossed the link, in bytes a second.
    pub(crate) fn link_speed(&self) -> Option<f64> {
        self.slots.as_ref()?.uploader.speed()
    }

    pub(crate) fn streams_from(&self) -> Option<usize> {
        self.streamers.iter().flatten().map(|streamer| streamer.from_batch).min()
    }

    /// Uploads all that the policy holds, and waits for it.
    pub(crate) fn fill_slots(&mut self) -> Result<()> {
        let (Some(slots), contents) = (&mut self.slots, self.cache.slots()) else { return Ok(()) };
        for key in contents.resident() {
            let (layer, expert) = (contents.geometry().layer(key), contents.geometry().expert(key));
            if let Some((pool, slot)) = slots.layers[layer].zip(contents.slot(key)) {
                slots.uploader.upload(Upload { pool: pool.index, slot, layer, expert, need: Need::Now })?;
            }
        }
        Ok(slots.uploader.finish(true)?)
    }

    /// Ends a decode step, and returns the allowance if it changes.
    pub(crate) fn govern(&mut self) -> Option<Allowance> {
        let DeviceSlots { governor, uploader, .. } = self.slots.as_mut()?;
        let allowance = Allowance::BytesPerToken(governor.as_mut()?.end_token(uploader.background_time())?);
        self.cache.set_allowance(allowance);
        Some(allowance)
    }

    /// Whether a layer's experts are counted, and may be cached.
    fn serves(&self, layer: usize) -> bool {
        self.cache.slots().geometry().shape().pools[layer].is_some()
    }

    fn may_stream(&self, job: &Job) -> bool {
        let streamer = self.streamers[job.place.device].as_ref();
        let is_large = streamer.is_some_and(|streamer| job.tokens.len() >= streamer.from_batch);
        is_large && job.phase == Phase::Prefill && self.serves(job.layer)
    }

    /// Adds a layer's experts to the residual stream. What `beside` queues runs while the CPU computes.
    pub(crate) fn run(
        &mut self,
        job: &Job,
        devices: &mut [Device],
        routing: &mut Routing,
        beside: impl FnOnce(&mut Device) -> Result<()>,
    ) -> Result<()> {
        if let Ok([host, gpu]) = devices.get_disjoint_mut([HOST, job.place.device])
            && job.place.experts == HOST
        {
            return self.run_split(job, [host, gpu], routing, beside);
        }
        let device = &mut devices[job.place.device];
        if self.serves(job.layer) {
            device.read(&[device.routing(job.layer, job.tokens)], &mut self.staged)?;
            routing.set(job.layer, job.tokens, &self.staged)?;
            self.share_out(job, routing)?;
        }
        beside(device)?;
        device.run(Op::Experts(job.experts(device, job.pool, device.stages(job.tokens).residual)))
    }

    fn run_split(
        &mut self,
        job: &Job,
        [host, gpu]: [&mut Device; 2],
        routing: &mut Routing,
        beside: impl FnOnce(&mut Device) -> Result<()>,
    ) -> Result<()> {
        let (on_gpu, on_host) = (gpu.stages(job.tokens), host.stages(job.tokens));
        let chosen = gpu.routing(job.layer, job.tokens);
        // A batch that is streamed may leave the CPU nothing, and its activations cost far more than a second wait.
        let may_stream = self.may_stream(job);
        let both = [chosen, on_gpu.normed];
        gpu.read(if may_stream { &both[..1] } else { &both }, &mut self.staged)?;
        routing.set(job.layer, job.tokens, &self.staged[..chosen.floats()])?;
        self.share_out(job, routing)?;
        let fetched = if may_stream && self.shares.host.len > 0 { gpu.read(&both, &mut self.staged) } else { Ok(()) };

        let pool = self.slots.as_ref().and_then(|slots| slots.layers[job.layer]);
        let submitted = fetched.and_then(|()| beside(gpu)).and_then(|()| match pool.zip(self.shares.hits.slots()) {
            Some((pool, hits)) => job.run_cached(gpu, pool.id, hits),
            None => Ok(gpu.backend.submit()?),
        });
        // The policy has given these slots away, so they must be filled even if this step fails.
        if let Some(DeviceSlots { uploader, grant, .. }) = &mut self.slots {
            self.shares.uploads.drain(..).try_for_each(|upload| uploader.upload(upload))?;
            uploader.grant(*grant)?;
        }
        submitted?;

        let mut compute_misses = || -> Result<()> {
            let Some(experts) = self.shares.host.slots() else { return Ok(()) };
            let (chosen, activations) = self.staged.split_at_mut(chosen.floats());
            host.write(host.routing(job.layer, job.tokens), chosen)?;
            host.write(on_host.normed, activations)?;
            activations.fill(0.0);
            host.write(on_host.host_sum, activations)?;
            host.run(Op::Experts(job.experts(host, job.pool, on_host.host_sum).in_slots(experts)))?;
            host.read(&[on_host.host_sum], &mut self.staged)
        };
        let start = Instant::now();
        match self.streamers[job.place.device].as_mut().filter(|_| !self.shares.streamed.is_empty()) {
            None => compute_misses()?,
            Some(streamer) => std::thread::scope(|scope| {
                let streaming = scope.spawn(|| streamer.run(job, gpu, &self.shares.streamed));
                let computed = compute_misses();
                let streamed = self.timeline.time(Track::Waits, "for streamed experts", || streaming.join());
                computed.and(streamed.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            })?,
        }
        if let (Phase::Decode, Some(DeviceSlots { governor: Some(governor), .. })) = (job.phase, &mut self.slots) {
            governor.window.computing += start.elapsed();
            governor.window.hit_bytes += (self.shares.hits.len * job.shape.bytes()) as u64;
            governor.window.host_bytes += (self.shares.host.len * job.shape.bytes()) as u64;
        }
        if self.shares.host.slots().is_some() {
            gpu.write(on_gpu.host_sum, &self.staged)?;
            gpu.run(Op::Add(Add::new(on_gpu.host_sum, on_gpu.residual)))?;
        }

        if let (Some(slots), Some(pool), Some(awaited)) = (&mut self.slots, pool, self.shares.awaited.slots()) {
            self.timeline.time(Track::Waits, "for an upload", || slots.uploader.finish(false))?;
            job.run_cached(gpu, pool.id, awaited)?;
        }
        Ok(())
    }
}
