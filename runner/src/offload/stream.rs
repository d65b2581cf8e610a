//! Prefill that uses the GPU for experts that it does not hold.
//!
//! In a large step the busiest absent experts cross the link once, through a ring of slots: one group arrives while the
//! GPU computes from another. The cache's own slots are not touched. `balance.rs` decides how many cross.
//!
//! The link would idle while the GPU is at a layer's dense part, since no routing is known until that ends. So it
//! carries *early* experts then: those that were busiest in that layer in the step before. In so large a step nearly
//! every expert has some tokens, so even a blind guess is seldom wasted.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::assign::{Assignment, InSlot};
use super::balance::Balance;
use super::demand::Demand;
use super::feedback::{Feedback, Took};
use super::hand_over;
use super::job::Job;
use super::ring::Ring;
use crate::device::Device;
use crate::plan::{LEAST_STREAMED_BATCH, Plan};
use crate::tier::{ExpertId, HostExperts, Link, RamTier, Residence, Tier};
use crate::{Options, Result};

/// The busiest experts get about this many times the average number of tokens.
const SKEW: f64 = 4.0;

/// Streams experts to one GPU.
pub(super) struct Streamer {
    /// The fewest prompt tokens in a step for which it is used.
    pub(super) least_tokens: usize,
    /// In seconds for each byte of an expert. What depends on the step is left out.
    costs: Balance,
    feedback: Feedback,
    ring: Ring,
    /// For each layer, how many tokens chose each expert when it was last streamed.
    last_tokens: Vec<Vec<usize>>,
    /// Whether who computes an expert must depend neither on timing nor on earlier prompts.
    is_deterministic: bool,
}

impl Streamer {
    /// Returns nothing if the plan has no streaming to this device.
    pub(super) fn new(
        plan: &Plan,
        device_index: usize,
        device: &mut Device,
        source: &HostExperts,
        link: Option<Link>,
        options: &Options,
    ) -> Result<Option<Self>> {
        let Some(buffer) = plan.layout.streams[device_index] else { return Ok(None) };
        let layers = || plan.layout.cached_layers(device_index);
        if layers().next().is_none() {
            return Ok(None);
        }
        let ring = Ring::new(device, buffer, source.clone(), link, options.timeline.clone())?;

        // Layers differ in their types, so these are for one expert of each.
        let bytes: f64 = layers().map(|layer| plan.outline.layers[layer].expert.bytes as f64).sum();
        let work: f64 = layers().map(|layer| plan.outline.layers[layer].expert.work).sum();
        let cpu_seconds: f64 = layers().map(|layer| plan.host_expert_costs[layer].per_token).sum();
        let speeds = &plan.speeds[device_index];
        let costs = Balance {
            link: speeds.contended_link.recip(),
            cpu: cpu_seconds / bytes,
            gpu: work / bytes / speeds.batch,
            hand_over: 0.0,
            tokens: 0,
        };

        // Streaming begins to pay where the busiest expert costs the CPU as much as it would cost the link.
        let shape = plan.cache().shape();
        let tokens_of_busiest = costs.link / costs.cpu;
        let break_even = tokens_of_busiest / SKEW * shape.experts as f64 / shape.top_k as f64;
        let least_tokens = options.stream_from.unwrap_or((break_even.ceil() as usize).max(LEAST_STREAMED_BATCH));
        Ok(Some(Self {
            least_tokens,
            costs,
            feedback: Feedback::new(),
            ring,
            last_tokens: vec![vec![0; shape.experts]; shape.layers()],
            is_deterministic: options.deterministic,
        }))
    }

    pub(super) fn balance(&self, job: &Job) -> Balance {
        let token_bytes = job.shape.hidden * size_of::<f32>();
        let hand_over = hand_over::SECONDS_PER_BYTE * token_bytes as f64 / job.shape.bytes() as f64;
        Balance {
            link: self.costs.link * self.feedback.link.get(),
            cpu: self.costs.cpu * self.feedback.cpu.get(),
            gpu: self.costs.gpu,
            hand_over,
            tokens: job.rows.len(),
        }
    }

    /// Notes which of a layer's experts are busy, for the next step's early ones.
    pub(super) fn remember(&mut self, layer: usize, demands: &[Demand]) {
        if self.is_deterministic {
            return;
        }
        let tokens = &mut self.last_tokens[layer];
        tokens.fill(0);
        for demand in demands {
            tokens[usize::from(demand.expert)] = demand.tokens;
        }
    }

    /// Hears how long a job has waited for its routing.
    pub(super) fn add_wait(&mut self, job: &Job, time: Duration) {
        if !self.is_deterministic {
            self.feedback.add_wait(time.as_secs_f64(), job.rows.len());
        }
    }

    /// Hears how long each side took for its share of a job, whose demands have been [remembered](Self::remember).
    pub(super) fn add_times(&mut self, job: &Job, assignment: &Assignment, times: SideTimes) {
        if self.is_deterministic {
            return;
        }
        let bytes = job.shape.bytes() as f64;
        let cpu_time = |&expert: &u16| self.costs.cpu_time(self.last_tokens[job.layer][usize::from(expert)]);
        let predicted = bytes * assignment.on_host.iter().map(cpu_time).sum::<f64>();
        self.feedback.cpu.update(Took { predicted, measured: times.cpu.as_secs_f64() });
        let predicted = bytes * self.costs.link * assignment.streamed.len() as f64;
        self.feedback.link.update(Took { predicted, measured: times.link.as_secs_f64() });
    }

    /// How many experts the link should have time for before a job's routing is known.
    fn early_experts(&self, job: &Job) -> usize {
        let planned = self.ring.buffer.early_experts(job.rows.len());
        let count = match self.feedback.expected_wait(job.rows.len()) {
            // Where the plan has none, they would not pay however long the wait.
            Some(seconds) if planned > 0 => (seconds / (self.balance(job).link * job.shape.bytes() as f64)) as usize,
            _ => planned,
        };
        count.min(self.ring.room_for_early())
    }

    /// Uploads as many absent experts as the link should carry before the job's routing is known.
    pub(super) fn upload_early(
        &mut self,
        job: &Job,
        vram: &Tier,
        ram: Option<&RamTier>,
        gpu: &mut Device,
    ) -> Result<Vec<InSlot>> {
        // A guess is not worth a read from disk.
        let is_in_ram = |id| !job.is_on_disk() || ram.is_some_and(|ram| ram.holds(id));
        let may_go = |id| vram.look_up(id) == Residence::Miss && is_in_ram(id);
        // An earlier step may have failed with experts unread.
        self.ring.expect_nothing();
        let mut experts: Vec<u16> = (0..job.experts)
            .filter(|&expert| may_go(ExpertId { layer: job.layer, expert }))
            .map(|id| id as u16)
            .collect();
        experts.sort_by_key(|&expert| Reverse(self.last_tokens[job.layer][usize::from(expert)]));
        experts.truncate(self.early_experts(job));

        // The ring comes round to the first slots first, so those get the experts that the GPU is soonest done with.
        experts.reverse();
        let mut early = self.ring.give_slots(&experts);
        early.reverse();

        let mut uploaded = 0;
        for group in early.chunks(self.ring.buffer.group) {
            // Where uploads block this thread, they must not keep it from a routing that has arrived.
            if !self.is_deterministic && gpu.is_read_ready()? {
                break;
            }
            self.ring.upload(job.layer, group)?;
            uploaded += group.len();
        }
        early.truncate(uploaded);
        Ok(early)
    }

    /// Starts to read the experts that are about to be streamed, if they are on disk.
    pub(super) fn expect_from_disk(&mut self, layer: usize, assignment: &Assignment) {
        self.ring.expect_from_disk(layer, assignment);
    }

    /// Starts the GPU on the early experts, in the order in which the others will need their slots.
    pub(super) fn begin<'a>(
        &'a mut self,
        job: &'a Job,
        assignment: &'a Assignment,
        chosen: &'a [u16],
        gpu: &mut Device,
    ) -> Result<Stream<'a>> {
        for group in assignment.early.rchunks(self.ring.buffer.group) {
            job.run_from_slots(gpu, self.ring.pool, group, chosen)?;
        }
        Ok(Stream { streamer: self, job, chosen, unsent: &assignment.streamed, start: Instant::now() })
    }
}

/// How long the two sides took for their shares of a layer.
pub(super) struct SideTimes {
    pub(super) cpu: Duration,
    pub(super) link: Duration,
}

/// The experts of one job that are still to cross.
pub(super) struct Stream<'a> {
    streamer: &'a mut Streamer,
    job: &'a Job,
    chosen: &'a [u16],
    unsent: &'a [u16],
    start: Instant,
}

impl Stream<'_> {
    /// Sends groups for as long as that does not keep this thread from a read that has arrived. A thread of their own
    /// would send them later, since it has to wait for a core when the CPU's experts take them all.
    pub(super) fn send_until_read(&mut self, gpu: &mut Device) -> Result<()> {
        while !self.is_over() && (self.streamer.ring.is_quick || !gpu.is_read_ready()?) {
            self.send_group(gpu)?;
        }
        Ok(())
    }

    fn is_over(&self) -> bool {
        self.unsent.is_empty()
    }

    /// Uploads the next group, and has the GPU add it to the residual stream.
    fn send_group(&mut self, gpu: &mut Device) -> Result<()> {
        let (group, rest) = self.unsent.split_at(self.unsent.len().min(self.streamer.ring.buffer.group));
        self.unsent = rest;
        let group = self.streamer.ring.give_slots(group);
        self.streamer.ring.upload(self.job.layer, &group)?;
        self.job.run_from_slots(gpu, self.streamer.ring.pool, &group, self.chosen)
    }

    /// Returns when all have crossed, and how long that has taken since the stream began.
    pub(super) fn send_rest(mut self, gpu: &mut Device) -> Result<Duration> {
        while !self.is_over() {
            self.send_group(gpu)?;
        }
        self.streamer.ring.finish()?;
        Ok(self.start.elapsed())
    }
}
