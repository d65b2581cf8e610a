//! Carrying an [`Assignment`] out: `start` sets the GPU and the mover going, and `finish` does all that blocks.

use std::time::Instant;

use hotseat_backend_api::Op;
use hotseat_backend_api::op::Add;

use super::assign::{Assignment, InSlot, Wave};
use super::{Job, Offload};
use crate::Result;
use crate::device::Device;
use crate::plan::HOST;
use crate::tier::{ExpertId, WaitFor};
use crate::timeline::Track;

impl Offload {
    /// Starts all that can go on without this thread, on the layer's `device` and in the mover.
    pub(crate) fn start(&mut self, job: &Job, assignment: &Assignment, device: &mut Device) -> Result<()> {
        if !job.is_offloaded() {
            return job.run_at_home(device);
        }
        match self.vram.pool(job.layer) {
            Some(pool) if !assignment.hits.is_empty() => job.run_from_slots(device, pool.id, &assignment.hits)?,
            _ => device.submit()?,
        }

        // The hits have been submitted, so their slots may be rewritten.
        if let Some(first_wave) = assignment.awaited.first() {
            self.reserve_scratch(job, first_wave);
        }
        if let Some(mover) = self.vram.mover_mut() {
            mover.send_reserved()?;
            // The GPU has little to do while the CPU computes, so this is when uploads cost it least.
            mover.release(self.release_per_layer.saturating_mul(job.decoded.len().max(1)))?;
        }
        Ok(())
    }

    /// Computes what [`start`](Self::start) did not. All of the experts are then queued to reach the residual stream.
    pub(crate) fn finish(&mut self, job: &Job, assignment: &Assignment, devices: &mut [Device]) -> Result<()> {
        if !job.is_offloaded() {
            return Ok(());
        }
        let [host, gpu] = devices.get_disjoint_mut([HOST, job.place.device]).expect("an offloaded layer is on a GPU");

        let start = Instant::now();
        self.compute_misses(job, assignment, host, gpu)?;
        // A prompt's tokens would swamp what the governor measures, which is the cost of decoding.
        if let Some(governor) = &mut self.governor
            && job.prompt_tokens() == 0
        {
            let bytes = |experts: usize| (experts * job.shape.bytes()) as u64;
            governor.add_layer(bytes(assignment.hits.len()), bytes(assignment.on_host.len()), start.elapsed());
        }

        if !assignment.on_host.is_empty() {
            let host_sum = gpu.host_sum(&job.rows);
            gpu.write(host_sum, &self.host_sum)?;
            gpu.run(Op::Add(Add::new(host_sum, gpu.residual(&job.rows))))?;
        }
        self.compute_awaited(job, &assignment.awaited, gpu)
    }

    /// The CPU computes its experts, and leaves their sum in `host_sum`. A second thread streams the others meanwhile.
    fn compute_misses(
        &mut self,
        job: &Job,
        assignment: &Assignment,
        host: &mut Device,
        gpu: &mut Device,
    ) -> Result<()> {
        let Assignment { on_host, streamed, .. } = assignment;
        let mut compute = || {
            if on_host.is_empty() {
                return Ok(());
            }
            job.run_on_host(host, on_host, &self.routing_and_input, &mut self.host_sum)
        };
        match &mut self.streamers[job.place.device] {
            Some(streamer) if !streamed.is_empty() => std::thread::scope(|scope| {
                let streaming = scope.spawn(|| streamer.run(job, gpu, streamed));
                let computed = compute();
                let joined = self.timeline.time(Track::Waits, "for streamed experts", || streaming.join());
                let streamed = joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                computed.and(streamed)
            }),
            _ => compute(),
        }
    }

    fn compute_awaited(&mut self, job: &Job, waves: &[Wave], gpu: &mut Device) -> Result<()> {
        let Some(pool) = self.vram.pool(job.layer).map(|pool| pool.id) else { return Ok(()) };
        for (nth, wave) in waves.iter().enumerate() {
            // `start` has sent the first wave. A later one takes the scratch slots of the one before, so it could not
            // go until that had been submitted.
            if nth > 0 {
                self.reserve_scratch(job, wave);
            }
            self.timeline.time(Track::Waits, "for an upload", || self.vram.wait(WaitFor::Awaited))?;
            job.run_from_slots(gpu, pool, &[&wave.admitted[..], &wave.in_scratch].concat())?;
        }
        Ok(())
    }

    fn reserve_scratch(&mut self, job: &Job, wave: &Wave) {
        for &InSlot { expert, slot } in &wave.in_scratch {
            self.vram.reserve_scratch(ExpertId { layer: job.layer, expert: expert.into() }, slot);
        }
    }
}
