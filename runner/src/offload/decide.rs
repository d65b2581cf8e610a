//! From a router's choices to an [`Assignment`]. This is where a layer waits for its GPU.

use super::assign::{Assignment, Capacity, InSlot, assign};
use super::demand::{self, Demand};
use super::{Accounts, Job, Offload};
use crate::device::Device;
use crate::routing::Routing;
use crate::tier::{ExpertId, Residence, WaitFor};
use crate::timeline::Track;
use crate::{Result, Stats};

impl Offload {
    /// Waits for an offloaded layer's routing, and shares its experts out. `early` are those that have been streamed
    /// before it was known.
    pub(super) fn decide(
        &mut self,
        job: &Job,
        gpu: &mut Device,
        accounts: &mut Accounts,
        early: &[InSlot],
    ) -> Result<Assignment> {
        let demands = self.consult_cache(job, gpu, accounts)?;
        self.chosen.clear();
        for row in job.rows.clone() {
            self.chosen.extend_from_slice(accounts.routing.experts(row, job.layer));
        }

        let mut streaming = None;
        if self.streams(job)
            && let Some(streamer) = &mut self.streamers[job.place.device]
        {
            streamer.remember(job.layer, &demands);
            streaming = Some(streamer.balance(job));
        }
        let pool = self.vram.pool(job.layer);
        let scratch = pool.map(|pool| pool.scratch.clone()).unwrap_or_default();
        let mut assignment = assign(&demands, &Capacity { scratch, streaming, early });
        if job.is_on_disk() {
            assignment.streamed.sort_unstable();
        }

        let streamed = early.len() + assignment.streamed.len();
        accounts.stats.prefill.uploads += streamed as u64;
        accounts.stats.prefill.upload_bytes += (streamed * job.shape.bytes()) as u64;
        if job.is_warm_up && pool.is_some() {
            // The cache is empty, but its kernels must be compiled. Any slot will do for that.
            assignment.hits.push(InSlot { expert: demands[0].expert, slot: 0 });
        }
        Ok(assignment)
    }

    /// Waits for the layer's routing, lets the caches react, and counts the accesses.
    pub(super) fn consult_cache(
        &mut self,
        job: &Job,
        device: &mut Device,
        Accounts { routing, stats, uncached }: &mut Accounts,
    ) -> Result<Vec<Demand>> {
        routing.set_from_device(job.layer, &job.rows, self.hand_over.finish_fetch(job, device)?)?;
        if !job.decoded.is_empty() {
            routing.set_signals_from_device(job.layer, self.hand_over.signals(job, device))?;
        }
        let mut demands = demand::demands(routing, job.layer, &job.rows, &job.decoded);
        self.release_uploaded(routing.shape().top_k)?;
        if self.vram.is_cacheable(job.layer) {
            self.consult_vram(job, routing, &mut demands, stats, uncached)?;
        }
        self.consult_ram(job, routing, &demands, stats);
        Ok(demands)
    }

    /// Gives each demand its residence.
    fn consult_vram(
        &mut self,
        job: &Job,
        routing: &Routing,
        demands: &mut [Demand],
        stats: &mut Stats,
        uncached: &mut [u32],
    ) -> Result<()> {
        for demand in &mut *demands {
            let id = ExpertId { layer: job.layer, expert: demand.expert.into() };
            demand.residence = self.vram.look_up(id);
            if demand.residence == Residence::Late {
                demand.residence = self.handle_late(id)?;
            }
        }
        demand::count_accesses(demands, stats);
        if !job.decoded.is_empty() {
            count_uncached(job, routing, demands, uncached);
            self.let_policy_react(job, routing, demands, stats);
        }
        Ok(())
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

/// Adds each expert that no GPU has to the count of the first decoded token that chose it. A simulated cache has none.
fn count_uncached(job: &Job, routing: &Routing, demands: &[Demand], counts: &mut [u32]) {
    let is_on_gpu = |demand: &&Demand| job.is_offloaded() && matches!(demand.residence, Residence::Hit { .. });
    for demand in demands.iter().filter(|demand| !is_on_gpu(demand)) {
        let has_chosen = |row: usize| routing.experts(row, job.layer).contains(&demand.expert);
        if let Some(first) = job.decoded.clone().position(has_chosen) {
            counts[first] += 1;
        }
    }
}
