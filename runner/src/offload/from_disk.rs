//! A layer whose experts stay on disk: consulting the RAM cache, and starting the reads.
//!
//! The RAM cache comes after the device's, and sees only what that lacks. Reads begin before anything is computed or
//! queued, so that the disk works beside the CPU and the GPU.

use hotseat_cache_policies::Cache;
use hotseat_cache_policies::trace::Verdict;

use super::assign::Assignment;
use super::demand::Demand;
use super::{Job, Offload};
use crate::routing::{RoutedTokens, Routing};
use crate::tier::{ExpertId, Feed, Order, Prefetches, Residence, Tier, WaitFor, Wanted};
use crate::timeline::Track;
use crate::{Counters, Result, Stats};

/// Up to this many decoded tokens' experts are computed in any order, which takes a row of memory for each use.
const MOST_TOKENS_IN_ANY_ORDER: usize = 64;

/// What the RAM cache has made of the current layer, until its reads begin.
#[derive(Default)]
pub(super) struct RamShare {
    /// The experts that are in RAM or are to be read one by one, whatever the policy has done about them.
    kept: Vec<Wanted>,
    prefetches: Prefetches,
}

impl Offload {
    /// Frees the memory of experts that have been uploaded. If a slow link keeps too many that the RAM cache does not
    /// hold, this waits for it, so that RAM does not grow.
    pub(super) fn release_uploaded(&mut self, top_k: usize) -> Result<()> {
        let Some(ram) = &mut self.ram else { return Ok(()) };
        if ram.release_uploaded(|id| self.vram.look_up(id) == Residence::Late) > top_k {
            self.timeline.time(Track::Waits, "for a late upload", || self.vram.wait(WaitFor::All))?;
            ram.release_uploaded(|_| false);
        }
        Ok(())
    }

    /// Lets the RAM cache react to a layer that the device's has just reacted to, and counts its accesses.
    pub(super) fn consult_ram(&mut self, job: &Job, routing: &Routing, demands: &[Demand], stats: &mut Stats) {
        let Some(ram) = self.ram.as_mut().filter(|_| job.is_on_disk() && !job.is_warm_up) else { return };
        let device = device_cache(&self.vram, job.layer);
        let id_of = |demand: &Demand| ExpertId { layer: job.layer, expert: demand.expert.into() };

        let mut share = RamShare::default();
        for demand in demands {
            let id = id_of(demand);
            let residence = if device.is_some() { demand.residence } else { Residence::Miss };
            match residence {
                Residence::Hit { .. } => {}
                // Its upload has kept it in RAM, and was counted for reading it.
                Residence::Late => share.kept.push(ram.want(id)),
                _ if demand.is_decoded => share.kept.push(ram.want(id)),
                _ if ram.holds(id) => {
                    stats.prefill.ram_hits += 1;
                    share.kept.push(ram.want(id));
                }
                _ => {
                    stats.prefill.ram_misses += 1;
                    stats.prefill.disk_reads += 1;
                }
            }
        }
        if !job.decoded.is_empty() {
            share.prefetches = ram.show_event(job.layer, &routing.of_rows(&job.decoded), device, &mut stats.decode);
            if device.is_some() {
                let for_scratch = demands.iter().filter(|demand| demand.residence == Residence::Awaited { slot: None });
                for id in self.vram.latest_admissions().chain(for_scratch.map(id_of)) {
                    ram.keep_for_upload(id);
                }
            }
        }
        self.ram_share = share;
    }

    /// Starts the reads of a layer whose experts the CPU computes alone.
    pub(super) fn start_all_reads(&mut self, job: &Job, demands: &[Demand]) -> Option<Feed> {
        let on_host = demands.iter().map(|demand| demand.expert).collect();
        self.start_reads(job, &Assignment { on_host, ..Assignment::default() })
    }

    /// Starts a layer's reads, and behind them its prefetches. Returns the CPU's experts, if the layer's are on disk.
    pub(super) fn start_reads(&mut self, job: &Job, assignment: &Assignment) -> Option<Feed> {
        let ram = self.ram.as_ref().filter(|_| job.is_on_disk())?;
        let disk = ram.disk();
        let RamShare { kept, prefetches } = std::mem::take(&mut self.ram_share);

        // Those of later waves are asked for when their turn comes.
        if let Some(wave) = assignment.awaited.first() {
            ram.need_for_upload(|id| wave.has(job, id));
        }
        // The CPU has no kernels to compile, so a warm-up is not worth a read.
        let on_host = if job.is_warm_up { &[][..] } else { &assignment.on_host };
        let is_few = job.prompt_tokens() == 0 && job.rows.len() <= MOST_TOKENS_IN_ANY_ORDER;
        let order =
            if is_few { Order::AsTheyArrive } else { Order::Ascending { is_alone: assignment.streamed.is_empty() } };
        let feed = Feed::new(disk, job.layer, disk.want(job.layer, on_host), order);
        if let Some(streamer) = &mut self.streamers[job.place.device] {
            streamer.expect_from_disk(job.layer, assignment);
        }
        // The feeds have them now, and let each go when it has been used.
        drop(kept);
        ram.start_prefetches(prefetches);
        Some(feed)
    }

    /// The device's cache and any RAM cache, for telling their policies of steps, requests and prompts.
    pub(crate) fn caches(&mut self) -> impl Iterator<Item = &mut Cache> {
        std::iter::once(&mut self.vram.cache).chain(self.ram.as_mut().map(|ram| ram.cache_mut()))
    }

    /// Shows both caches a decode step of a saved state, and moves nothing. `requests`, `ids` and `verdicts` have an
    /// entry for each of its tokens.
    pub(crate) fn show_saved_step(
        &mut self,
        tokens: &RoutedTokens,
        requests: &[u32],
        ids: &[Option<u32>],
        verdicts: &[Verdict],
    ) {
        let is_draft: Vec<bool> = verdicts.iter().map(|verdict| verdict.is_draft()).collect();
        for cache in self.caches() {
            cache.set_requests(requests);
            cache.begin_verifying_step(ids, &is_draft);
        }
        for layer in 0..self.vram.cache.slots().geometry().shape().layers() {
            if self.vram.is_cacheable(layer) {
                self.vram.cache.access_step(layer, tokens);
            }
            if let Some(ram) = self.ram.as_mut().filter(|ram| ram.disk().has(layer)) {
                _ = ram.show_event(layer, tokens, device_cache(&self.vram, layer), &mut Counters::default());
            }
        }
        for cache in self.caches() {
            cache.end_verifying_step(verdicts);
        }
    }
}

/// The device's cache, if it really holds experts of this layer. One that is only simulated spares RAM nothing.
fn device_cache(vram: &Tier, layer: usize) -> Option<&Cache> {
    vram.pool(layer).map(|_| &vram.cache)
}
