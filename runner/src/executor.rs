//! The open devices and the expert cache, and the accounts of the steps that run on them.
//!
//! A whole model's [`Runner`](crate::Runner) has one, and so has a stack of [`ExpertLayer`](crate::ExpertLayer)s.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hotseat_backend_api::{Backend, Usage};
use hotseat_cache_policies::trace::Phase;
use hotseat_cache_policies::{Allowance, PolicyChoice};

use crate::device::Device;
use crate::offload::{Job, Offload};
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
    /// Whether there has been a decode step for the governor to weigh.
    has_decoded: bool,
    timeline: Timeline,
}

/// A step, or a part of one, that is being timed.
pub(crate) struct OpenStep {
    /// `Decode` if any of its tokens is decoded. Its waits and allocations are counted there.
    phase: Phase,
    pub(crate) prompt_tokens: usize,
    decoded_tokens: usize,
    start: Instant,
    usage_before: Usage,
    /// The allowance from this step on, if the governor has changed it.
    pub(crate) new_allowance: Option<Allowance>,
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
            routing: Routing::new(plan.micro_batch(), Arc::new(plan.cache().shape().clone())),
            staged: Vec::new(),
            stats: Stats::default(),
            has_decoded: false,
            timeline: options.timeline.clone(),
        })
    }

    /// Begins a step. `decoded_ids` has an entry for each token that it decodes, which is `None` if its id is unknown.
    pub(crate) fn begin_step(&mut self, prompt_tokens: usize, decoded_ids: &[Option<u32>]) -> OpenStep {
        let phase = if decoded_ids.is_empty() { Phase::Prefill } else { Phase::Decode };
        let mut step = OpenStep { prompt_tokens, decoded_tokens: decoded_ids.len(), ..self.resume_step(phase) };
        if phase == Phase::Decode {
            // A step that is run layer by layer is known to be over only when the next begins.
            if self.has_decoded {
                step.new_allowance = self.offload.govern();
            }
            self.has_decoded = true;
            self.offload.vram.cache.begin_step(decoded_ids);
        }
        step
    }

    /// Begins a further part of a step whose tokens have been counted.
    pub(crate) fn resume_step(&self, phase: Phase) -> OpenStep {
        let usage_before = self.usage();
        OpenStep {
            phase,
            prompt_tokens: 0,
            decoded_tokens: 0,
            start: Instant::now(),
            usage_before,
            new_allowance: None,
        }
    }

    /// Counts a step's tokens, time, waits and allocations. Its accesses were counted layer by layer.
    pub(crate) fn end_step(&mut self, step: OpenStep) {
        let end = Instant::now();
        let usage = self.usage();
        let stats = &mut self.stats;
        stats.prefill.tokens += step.prompt_tokens as u64;
        stats.decode.tokens += step.decoded_tokens as u64;

        let (name, counters) = match step.phase {
            Phase::Prefill => ("prefill", &mut stats.prefill),
            Phase::Decode => ("decode", &mut stats.decode),
        };
        counters.device_syncs += usage.syncs - step.usage_before.syncs;
        counters.device_allocations += usage.allocations - step.usage_before.allocations;
        self.timeline.add(Track::Steps, name, step.start..end);

        // A step of both phases shares its time out by tokens.
        let time = end - step.start;
        let prefill_time = match step.phase {
            Phase::Prefill => time,
            Phase::Decode => {
                time * step.prompt_tokens as u32 / (step.prompt_tokens + step.decoded_tokens).max(1) as u32
            }
        };
        stats.prefill_time += prefill_time;
        stats.decode_time += time - prefill_time;
    }

    /// Adds a layer's routed experts to the residual stream. What `beside` queues on the layer's device does not depend
    /// on them, and runs while the CPU computes its share.
    pub(crate) fn run_experts(&mut self, job: &Job, beside: impl FnOnce(&mut Device) -> Result<()>) -> Result<()> {
        let device = &mut self.devices[job.place.device];
        let assignment = self.offload.schedule(job, device, &mut self.routing, &mut self.stats)?;
        beside(device)?;
        self.offload.start(job, &assignment, device)?;
        self.offload.finish(job, &assignment, &mut self.devices)
    }

    /// The sum over all devices.
    pub(crate) fn usage(&self) -> Usage {
        let mut sum = Usage::default();
        for device in &self.devices {
            let usage = device.backend.usage();
            sum.syncs += usage.syncs;
            sum.allocations += usage.allocations;
            sum.peak_bytes += usage.peak_bytes;
        }
        sum
    }
}
