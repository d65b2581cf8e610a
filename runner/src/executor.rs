//! The open devices and the expert cache, and the accounts of the steps that run on them.
//!
//! A whole model's [`Runner`](crate::Runner) has one, and so has a stack of [`ExpertLayer`](crate::ExpertLayer)s.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotseat_backend_api::{Backend, Usage};
use hotseat_cache_policies::trace::Phase;
use hotseat_cache_policies::{Allowance, PolicyChoice};

use crate::device::Device;
use crate::offload::{Accounts, Job, NextLayer, Offload, RecordNext};
use crate::poison::contain;
use crate::routing::Routing;
use crate::tier::HostExperts;
use crate::timeline::Track;
use crate::{Options, Plan, Result, Stats, Timeline};

/// Gives each of a plan's back ends its buffers.
pub(crate) fn open_devices(backends: Vec<Box<dyn Backend>>, plan: &Plan, options: &Options) -> Result<Vec<Device>> {
    backends.into_iter().map(|backend| Device::new(backend, &plan.buffers, options.timeline.clone())).collect()
}

pub(crate) struct Executor {
    // Before the devices, so that the mover stops before they close.
    pub(crate) offload: Offload,
    /// The host comes first.
    pub(crate) devices: Vec<Device>,
    /// What the routers have chosen in the current step. It holds the layers that may be cached, and others on request.
    pub(crate) routing: Routing,
    /// Floats on their way to or from a device.
    pub(crate) staged: Vec<f32>,
    pub(crate) stats: Stats,
    /// See [`Accounts::uncached`]. It is of the latest step that decoded.
    pub(crate) uncached: Vec<u32>,
    /// Whether the prediction head has failed and been given up, so that it is no longer kept up to date.
    pub(crate) head_has_failed: bool,
    timeline: Timeline,
}

/// A step that has begun, and is being timed.
pub(crate) struct OpenStep {
    pub(crate) prompt_tokens: usize,
    pub(crate) decoded_tokens: usize,
    start: Instant,
    usage_before: Usage,
}

impl OpenStep {
    /// Leaves out time that the step spent in its caller's code.
    pub(crate) fn exclude(&mut self, time: Duration) {
        self.start += time;
    }
}

impl Executor {
    /// The weights must be on the devices already, since the cache takes the memory that they leave.
    pub(crate) fn new(
        plan: &Plan,
        mut devices: Vec<Device>,
        host_experts: HostExperts,
        policy: &PolicyChoice,
        options: &Options,
    ) -> Result<Self> {
        let offload = contain(|| Offload::new(plan, &mut devices, host_experts, policy, options))?;
        Ok(Self {
            offload,
            devices,
            routing: Routing::new(plan.micro_batch(), Arc::new(plan.cache().shape().clone()))
                .with_signals(plan.buffers.signals.clone()),
            staged: Vec::new(),
            stats: Stats::default(),
            uncached: Vec::new(),
            head_has_failed: false,
            timeline: options.timeline.clone(),
        })
    }

    /// Begins a step. `decoded_ids` has an entry for each token that it decodes, which is `None` if its id is unknown.
    pub(crate) fn begin_step(&mut self, prompt_tokens: usize, decoded_ids: &[Option<u32>]) -> OpenStep {
        self.begin_step_with_drafts(prompt_tokens, decoded_ids, &vec![false; decoded_ids.len()])
    }

    /// The same, with whether each of those tokens is a draft's. Such a token is counted only if it joins its sequence.
    pub(crate) fn begin_step_with_drafts(
        &mut self,
        prompt_tokens: usize,
        decoded_ids: &[Option<u32>],
        is_draft: &[bool],
    ) -> OpenStep {
        if !decoded_ids.is_empty() {
            for cache in self.offload.caches() {
                cache.begin_verifying_step(decoded_ids, is_draft);
            }
            self.uncached = vec![0; decoded_ids.len()];
        }
        let decoded_tokens = is_draft.iter().filter(|&&is_draft| !is_draft).count();
        OpenStep { prompt_tokens, decoded_tokens, start: Instant::now(), usage_before: self.usage() }
    }

    /// Counts a step's tokens, time, waits and the like; its accesses were counted layer by layer. Returns the
    /// allowance if the governor changes it.
    pub(crate) fn end_step(&mut self, step: OpenStep) -> Option<Allowance> {
        let OpenStep { prompt_tokens, decoded_tokens, start, usage_before } = step;
        let end = Instant::now();
        let stats = &mut self.stats;
        stats.prefill.tokens += prompt_tokens as u64;
        stats.decode.tokens += decoded_tokens as u64;

        // A step of both phases shares its time out by tokens, and counts what it asks of devices as decoding.
        let time = end - start;
        let decode_time = time * decoded_tokens as u32 / (prompt_tokens + decoded_tokens).max(1) as u32;
        stats.decode_time += decode_time;
        stats.prefill_time += time - decode_time;
        let is_decoding = decoded_tokens > 0;
        if let Some(ram) = &self.offload.ram {
            ram.disk().count(stats, is_decoding);
        }
        self.count_usage(if is_decoding { Phase::Decode } else { Phase::Prefill }, usage_before);
        self.timeline.add(Track::Steps, if is_decoding { "decode" } else { "prefill" }, start..end);

        if is_decoding && prompt_tokens == 0 { self.offload.govern() } else { None }
    }

    /// Counts work on drafts, begun as a step of no tokens, as part of a phase. So speeds include what drafts cost.
    pub(crate) fn end_drafting(&mut self, work: OpenStep, phase: Phase) {
        let end = Instant::now();
        let time = if phase == Phase::Decode { &mut self.stats.decode_time } else { &mut self.stats.prefill_time };
        *time += end - work.start;
        self.count_usage(phase, work.usage_before);
        self.timeline.add(Track::Steps, "draft", work.start..end);
    }

    fn count_usage(&mut self, phase: Phase, before: Usage) {
        let usage = self.usage();
        let counters = if phase == Phase::Decode { &mut self.stats.decode } else { &mut self.stats.prefill };
        counters.device_syncs += usage.syncs - before.syncs;
        counters.device_allocations += usage.allocations - before.allocations;
        counters.device_launches += usage.launches - before.launches;
        counters.device_submits += usage.submits - before.submits;
    }

    /// Adds a layer's routed experts to the residual stream. Its router and its fetch must have been queued.
    pub(crate) fn run_experts(&mut self, job: &Job, next: Option<RecordNext>) -> Result<NextLayer> {
        let mut accounts =
            Accounts { routing: &mut self.routing, stats: &mut self.stats, uncached: &mut self.uncached };
        self.offload.run(job, &mut self.devices, &mut accounts, next)
    }

    /// Runs layers on a device. If that fails, it leaves no read or recording there for the next step to trip over.
    pub(crate) fn on_device(&mut self, device: usize, layers: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        contain(|| layers(self)).inspect_err(|_| self.devices[device].abandon())
    }

    /// The sum over all devices.
    pub(crate) fn usage(&self) -> Usage {
        let mut sum = Usage::default();
        for device in &self.devices {
            let usage = device.backend.usage();
            sum.syncs += usage.syncs;
            sum.allocations += usage.allocations;
            sum.peak_bytes += usage.peak_bytes;
            sum.launches += usage.launches;
            sum.submits += usage.submits;
        }
        sum
    }
}
