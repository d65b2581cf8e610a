//! The GPU's share of a layer that comes from the cache's slots: the hits at once, and any awaited misses last.

use super::Job;
use super::assign::{Assignment, InSlot, Wave};
use crate::device::Device;
use crate::tier::{ExpertId, RamTier, Tier, WaitFor};
use crate::timeline::Track;
use crate::{Result, Timeline};

pub(super) struct CachedShare<'a> {
    pub(super) job: &'a Job,
    pub(super) assignment: &'a Assignment,
    /// Each token's experts.
    pub(super) chosen: &'a [u16],
    pub(super) vram: &'a mut Tier,
    pub(super) ram: Option<&'a mut RamTier>,
    /// The bytes of background uploads to release for each decoded token.
    pub(super) release_per_token: usize,
    pub(super) timeline: &'a Timeline,
}

impl CachedShare<'_> {
    /// Whether there are slots at all.
    pub(super) fn exists(&self) -> bool {
        self.vram.mover().is_some()
    }

    /// Sets the GPU to work on the hits and the mover on the admissions, and waits for neither.
    pub(super) fn start(&mut self, gpu: &mut Device) -> Result<()> {
        let Assignment { hits, awaited, .. } = self.assignment;
        if let Some(pool) = self.vram.pool(self.job.layer)
            && !hits.is_empty()
        {
            self.job.run_from_slots(gpu, pool.id, hits, self.chosen)?;
        }

        // The hits have been submitted, so their slots may be rewritten.
        if let Some(first_wave) = awaited.first() {
            self.reserve_scratch(first_wave);
        }
        if let Some(mover) = self.vram.mover_mut() {
            mover.send_reserved()?;
            // The GPU has little to do while the CPU computes, so this is when uploads cost it least.
            mover.release(self.release_per_token.saturating_mul(self.job.decoded.len().max(1)))?;
        }
        Ok(())
    }

    /// Waits for the awaited misses to be uploaded, and queues them.
    pub(super) fn finish(&mut self, gpu: &mut Device) -> Result<()> {
        let Some(pool) = self.vram.pool(self.job.layer).map(|pool| pool.id) else { return Ok(()) };
        for (nth, wave) in self.assignment.awaited.iter().enumerate() {
            // `start` has sent the first wave. A later one takes the scratch slots of the one before, so it could not
            // go until that had been submitted.
            if nth > 0 {
                self.reserve_scratch(wave);
                if let Some(ram) = &mut self.ram {
                    let done = &self.assignment.awaited[nth - 1];
                    ram.release_uploaded(|id| !done.has(self.job, id));
                    ram.need_for_upload(|id| wave.has(self.job, id));
                }
            }
            self.timeline.time(Track::Waits, "for an upload", || self.vram.wait(WaitFor::Awaited))?;
            self.job.run_from_slots(gpu, pool, &[&wave.admitted[..], &wave.in_scratch].concat(), self.chosen)?;
        }
        Ok(())
    }

    fn reserve_scratch(&mut self, wave: &Wave) {
        for &InSlot { expert, slot } in &wave.in_scratch {
            self.vram.reserve_scratch(ExpertId { layer: self.job.layer, expert: expert.into() }, slot);
        }
    }
}
