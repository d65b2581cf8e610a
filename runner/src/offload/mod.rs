//! A layer's routed experts: who computes each, and when.
//!
//! The layer's router has been queued, and with it a [`Fetch`] of what the host needs to know. Then:
//!
//! 1. `decide.rs` waits for that, consults the cache and returns an [`Assignment`](assign::Assignment).
//! 2. The CPU's workers start on the misses at once (`hand_over.rs`).
//! 3. Meanwhile the GPU is given the hits, and the mover the admissions (`cached.rs`).
//! 4. The CPU's sum goes to the GPU, followed by the next layer, which has been recorded by then (`ahead.rs`).
//!
//! `run.rs` has that order, and the one for a large step of a prompt, which also streams experts (`stream.rs`). Where
//! one device holds both the layer and its experts there is nothing to share, and it computes them all.
//! Where the host's experts stay on disk, their reads begin between 1 and 2 (`from_disk.rs`).

mod ahead;
mod assign;
mod balance;
mod cached;
mod decide;
mod demand;
mod feedback;
mod from_disk;
mod governor;
mod hand_over;
mod job;
mod ring;
mod run;
mod stream;
mod vram;

pub(crate) use ahead::{NextLayer, RecordNext};
use from_disk::RamShare;
use governor::Governor;
use hand_over::HandOver;
pub(crate) use hand_over::{Fetch, SECONDS_PER_BYTE as HAND_OVER_SECONDS_PER_BYTE};
use hotseat_cache_policies::{Allowance, PolicyChoice};
pub(crate) use job::{Home, Job};
use stream::Streamer;
use vram::VramTier;

use crate::device::Device;
use crate::plan::Plan;
use crate::routing::Routing;
use crate::tier::{HostExperts, Link, RamTier, Tier};
use crate::{Options, Result, Stats, Timeline};

/// Where a layer notes what its router chose, and what became of that.
pub(crate) struct Accounts<'a> {
    pub(crate) routing: &'a mut Routing,
    pub(crate) stats: &'a mut Stats,
    /// For each decoded token, the experts that it was the first of the step to choose, and that no GPU had.
    pub(crate) uncached: &'a mut [u32],
}

pub(crate) struct Offload {
    /// VRAM over RAM: the expert cache.
    pub(crate) vram: Tier,
    /// RAM over disk, if the host's experts stay on disk.
    pub(crate) ram: Option<RamTier>,
    ram_share: RamShare,
    /// The bytes of background uploads that are released for each decoded token in each layer.
    release_per_layer: usize,
    /// Absent where the allowance is fixed.
    governor: Option<Governor>,
    /// For each device, if experts may be streamed to it.
    streamers: Vec<Option<Streamer>>,
    /// Whether to wait for a late expert and count it as a hit. `--deterministic` does, so that which device computes
    /// it does not depend on timing.
    waits_for_late: bool,
    /// The experts of each token in the current layer, token after token.
    chosen: Vec<u16>,
    hand_over: HandOver,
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
        let mut streamers = Vec::new();
        for (index, device) in devices.iter_mut().enumerate() {
            streamers.push(Streamer::new(plan, index, device, &host_experts, link.clone(), options)?);
        }
        let VramTier { tier, release_per_layer, governor } =
            VramTier::new(plan, devices, host_experts.clone(), link, policy, options)?;
        // Last, since on Windows pinned RAM comes out of the same allowance as the device's own memory needs.
        vram::prepare_uploads(plan, devices, &host_experts);
        let ram = match plan.ram_cache().zip(host_experts.on_disk()) {
            Some((geometry, disk)) => Some(RamTier::new(geometry, options.live_ram_policy()?, disk.clone())?),
            None => None,
        };
        Ok(Self {
            vram: tier,
            ram,
            ram_share: RamShare::default(),
            release_per_layer,
            governor,
            streamers,
            waits_for_late: options.deterministic,
            chosen: Vec::new(),
            hand_over: HandOver::default(),
            timeline: options.timeline.clone(),
        })
    }

    /// The fewest prompt tokens in a step for which experts are streamed, if they ever are.
    pub(crate) fn streams_from(&self) -> Option<usize> {
        self.streamers.iter().flatten().map(|streamer| streamer.least_tokens).min()
    }

    /// What the host must read of a job before it can run it.
    pub(crate) fn fetch(&self, job: &Job) -> Fetch {
        if !job.is_offloaded() {
            let is_looked_at = self.vram.is_cacheable(job.layer) || job.is_on_disk();
            return if is_looked_at { Fetch::Routing } else { Fetch::Nothing };
        }
        // A step that streams leaves the CPU few tokens or none, and its whole input costs far more than a second wait.
        if self.streams(job) { Fetch::Routing } else { Fetch::RoutingAndInput }
    }

    /// Whether a job has enough prompt tokens for streaming to pay.
    fn streams(&self, job: &Job) -> bool {
        let Some(streamer) = &self.streamers[job.place.device] else { return false };
        let is_large = job.prompt_tokens() >= streamer.least_tokens.max(1);
        is_large && !job.is_warm_up && self.vram.is_cacheable(job.layer)
    }

    /// Tells the governor that a decode step has ended, and returns the allowance if that changes.
    pub(crate) fn govern(&mut self) -> Option<Allowance> {
        let uploading = self.vram.mover()?.background_time();
        let allowance = Allowance::BytesPerToken(self.governor.as_mut()?.end_step(uploading)?);
        self.vram.cache.set_allowance(allowance);
        Some(allowance)
    }
}
