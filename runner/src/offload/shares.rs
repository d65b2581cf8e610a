//! Sharing one layer's experts out between the GPU and the CPU, and counting them.

use hotseat_cache_policies::Access;
use hotseat_cache_policies::trace::Choices;

use super::uploader::{Need, Upload};
use super::{Job, Offload};
use crate::Result;
use crate::network::Phase;
use crate::routing::Routing;
use crate::timeline::Track;

/// The slot of each expert that one device is to compute.
pub(super) struct Table {
    slots: Vec<Option<u32>>,
    pub(super) len: usize,
}

impl Table {
    fn set(&mut self, expert: u16, slot: usize) {
        self.slots[usize::from(expert)] = Some(slot as u32);
        self.len += 1;
    }

    fn clear(&mut self) {
        if std::mem::take(&mut self.len) > 0 {
            self.slots.fill(None);
        }
    }

    /// The table, unless it is empty.
    pub(super) fn slots(&self) -> Option<&[Option<u32>]> {
        (self.len > 0).then_some(&self.slots)
    }
}

pub(super) struct Shares {
    pub(super) hits: Table,
    pub(super) host: Table,
    /// Misses that the GPU computes once they are uploaded.
    pub(super) awaited: Table,
    pub(super) uploads: Vec<Upload>,
    /// Misses that are streamed to the GPU, the busiest first.
    pub(super) streamed: Vec<u16>,
    tokens_of: Vec<usize>,
    used: Vec<u16>,
    misses: Vec<u16>,
}

impl Shares {
    pub(super) fn new(experts: usize) -> Self {
        let table = || Table { slots: vec![None; experts], len: 0 };
        Self {
            hits: table(),
            host: table(),
            awaited: table(),
            uploads: Vec::new(),
            streamed: Vec::new(),
            tokens_of: vec![0; experts],
            used: Vec::new(),
            misses: Vec::new(),
        }
    }
}

impl Offload {
    /// Fills the tables. Hits are looked up before the policy reacts, since it may give their slots away.
    pub(super) fn share_out(&mut self, job: &Job, routing: &Routing) -> Result<()> {
        let shares = &mut self.shares;
        [&mut shares.hits, &mut shares.host, &mut shares.awaited].into_iter().for_each(Table::clear);
        shares.uploads.clear();
        shares.streamed.clear();
        shares.used.clear();
        shares.used.extend(job.tokens.clone().flat_map(|token| routing.experts(token, job.layer)));
        shares.used.iter().for_each(|&expert| shares.tokens_of[usize::from(expert)] = 0);
        shares.used.iter().for_each(|&expert| shares.tokens_of[usize::from(expert)] += 1);
        shares.used.sort_unstable();
        shares.used.dedup();
        if !self.serves(job.layer) {
            let Shares { host, used, .. } = &mut self.shares;
            used.iter().for_each(|&expert| host.set(expert, expert.into()));
            return Ok(());
        }
        self.look_up(job.layer)?;
        let mut on_gpu = 0;
        match (job.phase, &self.streamers[job.place.device]) {
            (Phase::Decode, _) => on_gpu = self.admit(job.layer, routing),
            // Any slot will do to compile the kernels.
            (Phase::WarmUp, _) => self.shares.hits.set(self.shares.used[0], 0),
            (Phase::Prefill, Some(streamer)) if job.tokens.len() >= streamer.from_batch => {
                let Shares { misses, streamed, tokens_of, .. } = &mut self.shares;
                on_gpu = streamer.choose(job, misses, tokens_of);
                streamed.extend(&misses[..on_gpu]);
                self.counters.uploads += on_gpu as u64;
                self.counters.upload_bytes += (on_gpu * job.shape.bytes()) as u64;
            }
            (Phase::Prefill, _) => {}
        }
        let Shares { host, misses, .. } = &mut self.shares;
        misses[on_gpu..].iter().for_each(|&expert| host.set(expert, expert.into()));
        Ok(())
    }

    fn look_up(&mut self, layer: usize) -> Result<()> {
        let (Shares { hits, host, used, misses, .. }, contents) = (&mut self.shares, self.cache.slots());
        misses.clear();
        for &expert in used.iter() {
            let Some(slot) = contents.slot(contents.geometry().key(layer, expert.into())) else {
                misses.push(expert);
                continue;
            };
            if let Some(slots) = &mut self.slots
                && slots.layers[layer].is_some_and(|pool| !slots.uploader.is_ready(pool.index, slot))
            {
                if !self.deterministic {
                    self.counters.late += 1;
                    host.set(expert, expert.into());
                    continue;
                }
                self.timeline.time(Track::Waits, "for a late upload", || slots.uploader.finish(true))?;
            }
            self.counters.hits += 1;
            hits.set(expert, slot);
        }
        self.counters.accesses += used.len() as u64;
        self.counters.misses += misses.len() as u64;
        Ok(())
    }

    /// Shows the policy a decode step's event and lists the uploads. Returns how many misses the token waits for.
    fn admit(&mut self, layer: usize, routing: &Routing) -> usize {
        let Shares { awaited, uploads, misses, .. } = &mut self.shares;
        let counts =
            self.cache.access(&Access::new(layer, routing.experts(0, layer)).weighted(routing.weights(0, layer)));
        self.counters.uploads += counts.uploads;
        self.counters.upload_bytes += counts.upload_bytes;
        self.counters.useful_prefetches += counts.useful_prefetches;
        self.counters.wasted_prefetches += counts.wasted_prefetches;
        let (contents, geometry) = (self.cache.slots(), self.cache.slots().geometry());
        let pool_of = |layer: usize| self.slots.as_ref()?.layers[layer];
        let waited_for = &misses[..self.on_miss.awaited(misses.len())];
        for admission in contents.admissions() {
            let (home, expert) = (geometry.layer(admission.key), geometry.expert(admission.key));
            let need = match misses.iter().position(|&miss| (home, expert) == (layer, miss.into())) {
                Some(nth) if nth < waited_for.len() => Need::Now,
                Some(_) => Need::NextToken,
                None => Need::Soon,
            };
            uploads.extend(pool_of(home).map(|pool| Upload {
                pool: pool.index,
                slot: admission.slot,
                layer: home,
                expert,
                need,
            }));
        }
        for (nth, &expert) in waited_for.iter().enumerate() {
            let admitted = contents.slot(geometry.key(layer, expert.into()));
            let Some(pool) = pool_of(layer) else { continue };
            let slot = admitted.unwrap_or(pool.first_scratch + nth);
            awaited.set(expert, slot);
            uploads.extend(admitted.is_none().then_some(Upload {
                pool: pool.index,
                slot,
                layer,
                expert: expert.into(),
                need: Need::Now,
            }));
        }
        waited_for.len()
    }
}
