//! A layer's routed experts: who computes each, and when.
//!
//! `Executor::run_experts` makes three calls for each such layer:
//!
//! 1. [`Offload::decide`] waits for the router, consults the cache and returns an [`Assignment`](assign::Assignment).
//! 2. [`Offload::start`] sets the GPU to work on the hits and the mover on the admissions, and waits for nothing.
//! 3. [`Offload::finish`] has the CPU compute the misses meanwhile, and adds their sum to the residual stream.
//!
//! Where one device holds both the layer and its experts there is nothing to share, and it computes them all.

mod assign;
mod balance;
mod decide;
mod demand;
mod governor;
mod job;
mod run;
mod stream;
mod vram;

use governor::Governor;
use hotseat_cache_policies::{Allowance, PolicyChoice};
pub(crate) use job::Job;
use stream::Streamer;
use vram::VramTier;

use crate::device::Device;
use crate::plan::Plan;
use crate::tier::{HostExperts, Link, Tier};
use crate::{Options, Result, Timeline};

pub(crate) struct Offload {
    /// VRAM over RAM: the expert cache.
    pub(crate) vram: Tier,
    /// The bytes of background uploads that are released for each decoded token in each layer.
    release_per_layer: usize,
    /// Absent where the allowance is fixed.
    governor: Option<Governor>,
    /// For each device, if experts may be streamed to it.
    streamers: Vec<Option<Streamer>>,
    /// Whether to wait for a late expert and count it as a hit. `--deterministic` does, so that which device computes
    /// it does not depend on timing.
    waits_for_late: bool,
    /// The current layer's routing and then its experts' input, which `decide` reads from the GPU and `finish` gives to
    /// the CPU.
    routing_and_input: Vec<f32>,
    /// The sum of the CPU's experts in the current layer, on its way to the GPU.
    host_sum: Vec<f32>,
    timeline: Timeline,
}

impl Offload {
    pub(crate) fn new(
        plan: &Plan,
        devices: &mut [Device],
        host_experts: HostExperts,
        policy: &PolicyChoice,
        options: &Options,
    ) -> Result<Self> {
        let link = options.link_limit.map(Link::new);
        vram::prepare_uploads(plan, devices, &host_experts);
        let mut streamers = Vec::new();
        for (index, device) in devices.iter_mut().enumerate() {
            streamers.push(Streamer::new(plan, index, device, &host_experts, link.clone(), options)?);
        }
        let VramTier { tier, release_per_layer, governor } =
            VramTier::new(plan, devices, host_experts, link, policy, options)?;
        Ok(Self {
            vram: tier,
            release_per_layer,
            governor,
            streamers,
            waits_for_late: options.deterministic,
            routing_and_input: Vec::new(),
            host_sum: Vec::new(),
            timeline: options.timeline.clone(),
        })
    }

    /// The fewest prompt tokens in a step for which experts are streamed, if they ever are.
    pub(crate) fn streams_from(&self) -> Option<usize> {
        self.streamers.iter().flatten().map(|streamer| streamer.least_tokens).min()
    }

    /// Tells the governor that a decode step has ended, and returns the allowance if that changes.
    pub(crate) fn govern(&mut self) -> Option<Allowance> {
        let uploading = self.vram.mover()?.background_time();
        let allowance = Allowance::BytesPerToken(self.governor.as_mut()?.end_step(uploading)?);
        self.vram.cache.set_allowance(allowance);
        Some(allowance)
    }
}
