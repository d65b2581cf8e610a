//! From a router's choices to an [`Assignment`]. This is where a layer waits for its GPU.

use super::assign::{Assignment, Capacity, InSlot, assign};
use super::balance::Balance;
use super::demand::{self, Demand};
use super::{Job, Offload};
use crate::device::Device;
use crate::routing::Routing;
use crate::tier::{ExpertId, Residence, WaitFor};
use crate::timeline::Track;
use crate::{Result, Stats};

impl Offload {
    /// Reads the layer's routing from its `device` into `routing`, lets the cache react, and counts the accesses.
    pub(crate) fn decide(
        &mut self,
        job: &Job,
        device: &mut Device,
        routing: &mut Routing,
        stats: &mut Stats,
    ) -> Result<Assignment> {
        let is_cacheable = self.vram.is_cacheable(job.layer);
        if !job.is_offloaded() && !is_cacheable {
            // The experts are where their layer is, so there is nothing to decide and no need to wait.
            return Ok(Assignment::default());
        }

        // The CPU's input usually comes back in the same wait as the routing. But a step that streams may leave the CPU
        // nothing, and so large an input costs far more than a second wait.
        let streaming = self.streaming(job);
        let reads_input_now = job.is_offloaded() && streaming.is_none();
        let routing_view = job.routing(device);
        let views = [routing_view, job.input(device)];
        device.read(if reads_input_now { &views } else { &views[..1] }, &mut self.routing_and_input)?;
        routing.set_from_device(job.layer, &job.rows, &self.routing_and_input[..routing_view.floats()])?;

        let mut demands = demand::demands(routing, job.layer, &job.rows, &job.decoded);
        if is_cacheable {
            for demand in &mut demands {
                let id = ExpertId { layer: job.layer, expert: demand.expert.into() };
                demand.residence = self.vram.look_up(id);
                if demand.residence == Residence::Late {
                    demand.residence = self.handle_late(id)?;
                }
            }
            demand::count_accesses(&demands, stats);
            if !job.decoded.is_empty() {
                self.let_policy_react(job, routing, &mut demands, stats);
            }
        }
        if !job.is_offloaded() {
            // The cache is simulated: it has counted, and the CPU computes every expert all the same.
            return Ok(Assignment::default());
        }

        let pool = self.vram.pool(job.layer);
        let scratch = pool.map(|pool| pool.scratch.clone()).unwrap_or_default();
        let mut assignment = assign(&demands, &Capacity { scratch, streaming });
        stats.prefill.uploads += assignment.streamed.len() as u64;
        stats.prefill.upload_bytes += (assignment.streamed.len() * job.shape.bytes()) as u64;
        if job.is_warm_up && pool.is_some() {
            // The cache is empty, but its kernels must be compiled. Any slot will do for that.
            assignment.hits.push(InSlot { expert: demands[0].expert, slot: 0 });
        }
        if !reads_input_now && !assignment.on_host.is_empty() {
            device.read(&views, &mut self.routing_and_input)?;
        }
        Ok(assignment)
    }

    /// What streaming would cost, if this job may stream.
    fn streaming(&self, job: &Job) -> Option<Balance> {
        let streamer = self.streamers[job.place.device].as_ref()?;
        let is_large = job.prompt_tokens() >= streamer.least_tokens.max(1);
        (is_large && !job.is_warm_up && self.vram.is_cacheable(job.layer)).then(|| streamer.balance(job))
    }

    /// Returns where a late expert is afterwards: still late, unless late experts are waited for.
    fn handle_late(&mut self, id: ExpertId) -> Result<Residence> {
        self.vram.retry_if_failed(id);
        if !self.waits_for_late {
            return Ok(Residence::Late);
        }
        self.timeline.time(Track::Waits, "for a late upload", || self.vram.wait(WaitFor::All))?;
        Ok(self.vram.look_up(id))
    }

    /// Shows the policy the decoded tokens' experts as one event, and marks the misses that the step waits for.
    fn let_policy_react(&mut self, job: &Job, routing: &Routing, demands: &mut [Demand], stats: &mut Stats) {
        let is_miss = |demand: &Demand| demand.is_decoded && demand.residence == Residence::Miss;
        let misses: Vec<u16> = demands.iter().filter(|demand| is_miss(demand)).map(|demand| demand.expert).collect();
        let counts = self.vram.show_event(job.layer, &routing.of_rows(&job.decoded), &misses);
        stats.decode.uploads += counts.uploads;
        stats.decode.upload_bytes += counts.upload_bytes;
        stats.decode.useful_prefetches += counts.useful_prefetches;
        stats.decode.wasted_prefetches += counts.wasted_prefetches;

        for demand in demands.iter_mut().filter(|demand| is_miss(demand)) {
            demand.residence = self.vram.fate_of_miss(ExpertId { layer: job.layer, expert: demand.expert.into() });
        }
    }
}
