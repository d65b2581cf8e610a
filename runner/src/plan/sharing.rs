//! The memory that a scheduler's requests share, and the RAM for the conversations that it keeps.
//!
//! A whole context for each request would take a GPU's room from the expert cache, and slow a lone client down. So the
//! plan has one whole context, and a short one for each further request where that costs next to nothing. Requests
//! divide this, and whatever else is free, by their lengths.

use std::fmt;

use hotseat_cache_policies::MIB;
use serde::Serialize;

use super::kv::longest_fitting;
use super::{Described, HOST, Outline, Plan, draft_sources, mib};
use crate::model::with_context;
use crate::{CacheRam, Options, Result};

/// The tokens that are planned for each request but the first.
const SHORT_CONTEXT: usize = 2048;
/// The share of its predicted speed that a lone request must keep.
const LEAST_SPEED: f64 = 0.99;
/// The snapshots that a sequence on the devices may keep even if there is no RAM for conversations.
pub(crate) const FEWEST_SNAPSHOTS: u64 = 5;
/// The most that [`CacheRam::Auto`] takes. It is llama.cpp's default.
const MOST_AUTO_RAM: u64 = 8 << 30;
/// The share of an automatic RAM cache that [`CacheRam::Auto`] takes. It saves reading a prompt again, from disk.
const SHARE_OF_RAM_CACHE: f64 = 1.0 / 16.0;

#[derive(Clone, Debug, Default)]
pub(super) struct SharedMemory {
    parallel: usize,
    /// For each device, the bytes that all sequences may take.
    room: Vec<u64>,
    cache_ram_bytes: u64,
}

/// How many requests a [`Scheduler`](crate::Scheduler) answers at once, and in what memory.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Sharing {
    /// The most requests that are answered at once.
    pub parallel: usize,
    /// The tokens that each has room for when that many are equally long. If they are longer, the latest wait.
    pub context_each: usize,
    /// The RAM for conversations that are not running.
    pub cache_ram_mib: f64,
}

/// What the options ask a device to set aside for sequences, given what one of each length takes there.
pub(super) fn planned_bytes(options: &Options, context: usize, of_one: impl Fn(usize) -> u64) -> u64 {
    let whole = of_one(context).saturating_mul(options.sequences as u64);
    let short = of_one(context.min(SHORT_CONTEXT)).saturating_mul(options.parallel as u64 - 1);
    whole.saturating_add(short)
}

pub(super) fn plan(outline: &Outline, devices: &[Described], options: &Options) -> Result<Plan> {
    let plan = plan_in_free_ram(outline, devices, options)?;
    let is_for_scheduler = options.parallel > 1 || options.cache_ram != CacheRam::Bytes(0);
    if !is_for_scheduler || !plan.layout.has_automatic_ram_cache() {
        return Ok(plan);
    }
    // That cache has left no RAM free, so it is planned again around what the scheduler needs.
    let kept_bytes = match options.cache_ram {
        CacheRam::Auto | CacheRam::Unlimited => {
            MOST_AUTO_RAM.min((SHARE_OF_RAM_CACHE * plan.layout.ram_cache_bytes() as f64) as u64)
        }
        CacheRam::Bytes(bytes) => bytes,
    };
    let short_sequence_bytes = plan.sequence_bytes(HOST, plan.context.min(SHORT_CONTEXT));
    let further_bytes = (options.parallel as u64 - 1) * short_sequence_bytes;
    let mut devices = devices.to_vec();
    let when_all_run = kept_bytes.max(plan.fewest_snapshots_bytes(options.parallel)).saturating_add(further_bytes);
    // Requests that may never come must not leave a lone one without a cache. Those that do not fit wait their turn.
    let most_bytes = kept_bytes.max(plan.layout.ram_cache_bytes() / 2);
    devices[HOST].ram_for_requests = when_all_run.min(most_bytes);
    plan_in_free_ram(outline, &devices, &Options { cache_ram: CacheRam::Bytes(kept_bytes), ..options.clone() })
}

/// Further requests and kept conversations get what the plan for a lone request leaves.
fn plan_in_free_ram(outline: &Outline, devices: &[Described], options: &Options) -> Result<Plan> {
    let mut planned_for = Options { parallel: 1, ..options.clone() };
    let mut plan = draft_sources::plan(outline, devices, &planned_for)?;
    let mut further = options.parallel - 1;
    // The host's KV caches take RAM only as they fill, so nothing need be set aside for them.
    while further > 0 && plan.devices.len() > 1 {
        let wider = Options { parallel: 1 + further, ..options.clone() };
        if let Ok(other) = draft_sources::plan(outline, devices, &wider)
            && other.is_as_good_alone_as(&plan)
        {
            plan = other;
            planned_for = wider;
            break;
        }
        further /= 2;
    }
    plan.share_out(&planned_for, options.parallel);
    Ok(plan)
}

impl Plan {
    fn is_as_good_alone_as(&self, lone: &Self) -> bool {
        self.loss_against(lone).is_none()
            && self.micro_batch() >= lone.micro_batch()
            && self.gpu_layers() >= lone.gpu_layers()
            && self.longest_draft() >= lone.longest_draft()
            && self.outline.drafts.head.is_some() == lone.outline.drafts.head.is_some()
            && self.predicted_speed() >= LEAST_SPEED * lone.predicted_speed()
    }

    /// `options` are those that it was planned for, which may have fewer requests than `parallel`.
    fn share_out(&mut self, options: &Options, parallel: usize) {
        let free_ram = self.budgets[HOST].usable.saturating_sub(self.layout.ram_when_full(&self.outline));
        let cache_ram_bytes = match options.cache_ram {
            CacheRam::Auto => MOST_AUTO_RAM.min(free_ram / 2),
            CacheRam::Unlimited => free_ram,
            CacheRam::Bytes(bytes) => bytes,
        };
        if cache_ram_bytes > free_ram {
            self.warnings.push(format!(
                "kept conversations may take {}, and the model leaves only {} of RAM free; lower --cache-ram",
                mib(cache_ram_bytes),
                mib(free_ram)
            ));
        }

        let parallel = self.limit_to_snapshots_in(free_ram, parallel);
        let fewest_snapshots_bytes = self.fewest_snapshots_bytes(parallel);
        let room_on = |device: usize| {
            let planned = planned_bytes(options, self.context, |context| self.sequence_bytes(device, context));
            let unplanned = match device {
                HOST => free_ram.saturating_sub(cache_ram_bytes.max(fewest_snapshots_bytes)),
                gpu => self.budgets[gpu].usable.saturating_sub(self.layout.footprints[gpu].total()),
            };
            planned.saturating_add(unplanned)
        };
        let room = (0..self.devices.len()).map(room_on).collect();
        self.shared = SharedMemory { parallel, room, cache_ram_bytes };
    }

    /// An automatic RAM cache takes all that was not set aside, so further snapshots would come out of the margin.
    fn limit_to_snapshots_in(&mut self, free_ram: u64, parallel: usize) -> usize {
        let bytes_each = self.fewest_snapshots_bytes(1);
        if !self.layout.has_automatic_ram_cache() || bytes_each == 0 {
            return parallel;
        }
        let fitting = (free_ram / bytes_each).clamp(1, parallel as u64) as usize;
        if fitting < parallel {
            self.warnings.push(format!(
                "the RAM cache leaves room for the snapshots of {fitting} requests at once, not {parallel}, so the \
                 others will wait; state a smaller cache with --ram-cache-mib"
            ));
        }
        fitting
    }

    fn fewest_snapshots_bytes(&self, parallel: usize) -> u64 {
        parallel as u64 * FEWEST_SNAPSHOTS * self.snapshot_bytes()
    }

    /// What a sequence with room for `context` tokens takes on a device.
    fn sequence_bytes(&self, device: usize, context: usize) -> u64 {
        let layers = self.outline.placed_layers(&self.layout.placement).filter(|(_, place)| place.device == device);
        layers.map(|(layer, _)| layer.memory.bytes(context)).fold(0, u64::saturating_add)
    }

    /// Whether a scheduler may hold sequences with these contexts at once.
    pub(crate) fn holds_sequences(&self, contexts: &[usize]) -> bool {
        let fits_on = |device: usize| {
            let bytes = contexts.iter().map(|&context| self.sequence_bytes(device, context));
            bytes.fold(0, u64::saturating_add) <= self.shared.room[device]
        };
        contexts.len() <= self.shared.parallel && (0..self.devices.len()).all(fits_on)
    }

    /// About what the copy in RAM of a sequence with so many tokens takes, apart from its snapshots.
    pub(crate) fn saved_bytes(&self, len: usize) -> u64 {
        (0..self.devices.len()).map(|device| self.sequence_bytes(device, len)).sum()
    }

    /// The most that one snapshot of recurrent states and windows takes.
    pub(crate) fn snapshot_bytes(&self) -> u64 {
        let states: u64 = self.outline.layers.iter().map(|layer| layer.memory.recurrent_bytes()).sum();
        let rings = self.outline.kv_caches().filter(|cache| cache.ring.is_some());
        let windows = rings.map(|&ring| with_context(ring, ring.window.unwrap_or_default()).bytes() as u64);
        states + windows.sum::<u64>()
    }

    pub(crate) fn cache_ram_bytes(&self) -> u64 {
        self.shared.cache_ram_bytes
    }

    /// The most requests that a [`Scheduler`](crate::Scheduler) answers at once.
    pub fn parallel(&self) -> usize {
        self.shared.parallel
    }

    /// Present if the options ask for several requests at once, or for kept conversations.
    pub fn sharing(&self) -> Option<Sharing> {
        let SharedMemory { parallel, cache_ram_bytes, .. } = self.shared;
        if parallel == 1 && cache_ram_bytes == 0 {
            return None;
        }
        let context_each = longest_fitting(self.context, |each| self.holds_sequences(&vec![each; parallel]));
        Some(Sharing { parallel, context_each, cache_ram_mib: cache_ram_bytes as f64 / MIB })
    }
}

impl fmt::Display for Sharing {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match (self.parallel, self.context_each) {
            (1, _) => write!(f, "one request at a time")?,
            (parallel, 0) => write!(f, "fewer than {parallel} requests at once, for lack of memory")?,
            (parallel, each) => write!(f, "{parallel} requests of {each} tokens at once")?,
        }
        write!(f, "; {:.0} MiB of RAM for kept conversations", self.cache_ram_mib)
    }
}
