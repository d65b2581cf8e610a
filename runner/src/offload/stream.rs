//! Prefill that uses the GPU for experts that it does not hold.
//!
//! In a large step the busiest absent experts cross the link once, through a double buffer: one half fills while the
//! GPU computes from the other. The cache's own slots are not touched. `balance.rs` decides how many cross.

use hotseat_backend_api::{PoolId, SlotWriter};

use super::assign::InSlot;
use super::balance::Balance;
use super::job::Job;
use crate::device::Device;
use crate::plan::{HOST, LEAST_STREAMED_BATCH, Plan, StreamBuffer};
use crate::tier::{ExpertId, ExpertSource, HostExperts, Link};
use crate::timeline::Track;
use crate::{Options, Result, Timeline};

/// The busiest experts get about this many times the average number of tokens.
const SKEW: f64 = 4.0;
/// Seconds for a byte of activations to reach the CPU's experts and come back as their sum. One thread copies it
/// several times on the way, so it costs far more than its two crossings of the link. This is an estimate, from seven
/// such copies at 10 to 20 GB/s.
const HAND_OVER: f64 = 0.5e-9;

/// Streams experts to one GPU.
pub(super) struct Streamer {
    /// The fewest prompt tokens in a step for which it is used.
    pub(super) least_tokens: usize,
    /// In seconds for each byte of an expert. The hand-over depends on the step, and is left out.
    costs: Balance,
    source: HostExperts,
    pool: PoolId,
    writer: Box<dyn SlotWriter>,
    slots_per_half: usize,
    /// The half of the double buffer that is filled next: 0 or 1.
    next_half: usize,
    link: Option<Link>,
    timeline: Timeline,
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
        let Some(StreamBuffer { half, slot_bytes }) = plan.layout.streams[device_index] else { return Ok(None) };
        let Some(first_layer) = plan.layout.cached_layers(device_index).next() else { return Ok(None) };
        let (pool, writer) = device.backend.create_slots(2 * half, slot_bytes)?;

        let expert = plan.outline.layers[first_layer].expert;
        let work_per_byte = expert.work / expert.bytes as f64;
        let speeds = &plan.speeds[device_index];
        let costs = Balance {
            link: speeds.contended_link.recip(),
            cpu: work_per_byte / plan.speeds[HOST].batch,
            gpu: work_per_byte / speeds.batch,
            hand_over: 0.0,
        };

        // Streaming begins to pay where the busiest expert costs the CPU as much as it would cost the link.
        let shape = plan.cache().shape();
        let tokens_of_busiest = costs.link / costs.cpu;
        let break_even = tokens_of_busiest / SKEW * shape.experts as f64 / shape.top_k as f64;
        let least_tokens = options.stream_from.unwrap_or((break_even.ceil() as usize).max(LEAST_STREAMED_BATCH));
        Ok(Some(Self {
            least_tokens,
            costs,
            source: source.clone(),
            pool,
            writer,
            slots_per_half: half,
            next_half: 0,
            link,
            timeline: options.timeline.clone(),
        }))
    }

    pub(super) fn balance(&self, job: &Job) -> Balance {
        let activation_bytes = job.rows.len() * job.shape.hidden * size_of::<f32>();
        let hand_over = HAND_OVER * activation_bytes as f64 / job.shape.bytes() as f64;
        Balance { hand_over, ..self.costs }
    }

    /// Adds these experts to the residual stream.
    pub(super) fn run(&mut self, job: &Job, gpu: &mut Device, experts: &[u16]) -> Result<()> {
        let timeline = self.timeline.clone();
        for group in experts.chunks(self.slots_per_half) {
            let uploaded = timeline.time(Track::Uploads, "streamed experts", || self.fill_half(job.layer, group))?;
            job.run_from_slots(gpu, self.pool, &uploaded)?;
            self.next_half = 1 - self.next_half;
        }
        Ok(())
    }

    fn fill_half(&mut self, layer: usize, experts: &[u16]) -> Result<Vec<InSlot>> {
        let first_slot = self.next_half * self.slots_per_half;
        let mut uploaded = Vec::new();
        for (slot, &expert) in (first_slot..).zip(experts) {
            let bytes = self.source.read(ExpertId { layer, expert: expert.into() })?;
            if let Some(link) = &self.link {
                link.charge(bytes.len());
            }
            self.writer.write(slot, 0, bytes)?;
            uploaded.push(InSlot { expert, slot });
        }
        if let Some(link) = &self.link {
            link.wait_until_idle();
        }
        Ok(uploaded)
    }
}
