//! The order of a layer's work, in which the GPU, the CPU and the link each start as soon as they can.

use std::time::{Duration, Instant};

use super::ahead::{Ahead, NextLayer, RecordNext};
use super::assign::Assignment;
use super::cached::CachedShare;
use super::stream::{SideTimes, Stream, Streamer};
use super::{Accounts, Fetch, Job, Offload};
use crate::device::Device;
use crate::plan::HOST;
use crate::timeline::Track;
use crate::{Error, Result, Timeline};

/// The two devices that share a layer's experts.
struct Sides<'a> {
    host: &'a mut Device,
    gpu: &'a mut Device,
}

impl Offload {
    /// Queues all of a layer's routed experts to reach the residual stream. Its fetch must have begun.
    pub(crate) fn run(
        &mut self,
        job: &Job,
        devices: &mut [Device],
        accounts: &mut Accounts,
        next: Option<RecordNext>,
    ) -> Result<NextLayer> {
        if !job.is_offloaded() {
            let device = &mut devices[job.place.device];
            let mut feed = None;
            if self.fetch(job) != Fetch::Nothing {
                // A device's cache is only simulated here: it counts, and the CPU computes every expert all the same.
                let demands = self.consult_cache(job, device, accounts)?;
                feed = self.start_all_reads(job, &demands);
            }
            match feed {
                Some(feed) => job.run_fed(device, feed)?,
                None => job.run_at_home(device)?,
            }
            return Ok(NextLayer::NotQueued);
        }
        let [host, gpu] = devices.get_disjoint_mut([HOST, job.place.device]).expect("an offloaded layer is on a GPU");
        let outcome = if self.streams(job) {
            self.run_streaming(job, Sides { host, gpu }, accounts).map(|()| NextLayer::NotQueued)
        } else {
            self.run_shared(job, Sides { host, gpu }, accounts, next)
        };
        if let Err(Error::Disk(_)) = outcome
            && let Some(mover) = self.vram.mover_mut()
        {
            mover.write_off_awaited();
        }
        outcome
    }

    /// The same for experts that the cache knows nothing of, which are all computed where they live.
    pub(crate) fn run_uncached(
        &mut self,
        job: &Job,
        forced_routing: Option<&[f32]>,
        devices: &mut [Device],
    ) -> Result<()> {
        if !job.is_offloaded() {
            return job.run_at_home(&mut devices[job.place.device]);
        }
        let [host, gpu] = devices.get_disjoint_mut([HOST, job.place.device]).expect("an offloaded layer is on a GPU");
        self.hand_over.finish_fetch(job, gpu)?;
        if let Some(routing) = forced_routing {
            self.hand_over.overrule(routing);
        }
        let all: Vec<u16> = (0..job.experts as u16).collect();
        self.hand_over.compute(job, &all, host, None)?;
        self.hand_over.add_sum(job, gpu)
    }

    /// The GPU computes the hits while the CPU computes the misses.
    fn run_shared(
        &mut self,
        job: &Job,
        Sides { host, gpu }: Sides,
        accounts: &mut Accounts,
        next: Option<RecordNext>,
    ) -> Result<NextLayer> {
        // The next layer is recorded in the wait if there is one, and otherwise while the CPU's workers compute.
        let mut ahead = Ahead::new(job, gpu, next);
        gpu.while_reading(|gpu| ahead.record(gpu, accounts.routing, &self.timeline))?;
        let assignment = self.decide(job, gpu, accounts, &[])?;
        let feed = self.start_reads(job, &assignment);
        let on_host = &assignment.on_host;

        let mut cached = CachedShare {
            job,
            assignment: &assignment,
            chosen: &self.chosen,
            vram: &mut self.vram,
            ram: self.ram.as_mut(),
            release_per_token: self.release_per_layer,
            timeline: &self.timeline,
        };
        let has_more_to_queue = cached.exists() || matches!(ahead, Ahead::ToRecord(_));
        let mut queued = Ok(());
        let mut queue_gpu_work = || {
            queued = self.timeline.time(Track::Cpu, "queueing", || cached.start(gpu));
            if queued.is_ok() {
                queued = ahead.record(gpu, accounts.routing, &self.timeline);
            }
        };
        let start = Instant::now();
        if on_host.is_empty() {
            queue_gpu_work();
        } else if let Some(feed) = feed {
            // The reads are under way meanwhile.
            queue_gpu_work();
            self.hand_over.compute_fed(job, feed, host)?;
        } else if has_more_to_queue {
            self.hand_over.compute(job, on_host, host, Some(&mut queue_gpu_work))?;
        } else {
            self.hand_over.compute(job, on_host, host, None)?;
        }
        queued?;
        let host_time = if on_host.is_empty() { Duration::ZERO } else { start.elapsed() };
        cached.finish(gpu)?;

        let next_layer = if matches!(ahead, Ahead::Recorded) {
            self.hand_over.write_sum(job, on_host, gpu)?;
            gpu.queue_recording()?;
            NextLayer::Queued
        } else {
            if !on_host.is_empty() {
                self.hand_over.add_sum(job, gpu)?;
            }
            NextLayer::NotQueued
        };
        self.tell_governor(job, &assignment, host_time);
        Ok(next_layer)
    }

    /// The link carries experts to the GPU all the time, while the CPU computes those with the fewest tokens.
    fn run_streaming(&mut self, job: &Job, Sides { host, gpu }: Sides, accounts: &mut Accounts) -> Result<()> {
        let start = Instant::now();
        let early = streamer_of(&mut self.streamers, job).upload_early(job, &self.vram, self.ram.as_ref(), gpu)?;
        let assignment = self.decide(job, gpu, accounts, &early)?;
        let feed = self.start_reads(job, &assignment);
        let streamer = streamer_of(&mut self.streamers, job);
        streamer.add_wait(job, start.elapsed());

        let on_host = &assignment.on_host;
        if !on_host.is_empty() {
            self.hand_over.begin_input(job, &self.chosen, on_host, gpu)?;
        }
        let mut stream = streamer.begin(job, &assignment, &self.chosen, gpu)?;
        let mut cached = CachedShare {
            job,
            assignment: &assignment,
            chosen: &self.chosen,
            vram: &mut self.vram,
            ram: self.ram.as_mut(),
            release_per_token: self.release_per_layer,
            timeline: &self.timeline,
        };
        cached.start(gpu)?;

        let times = if on_host.is_empty() {
            let link = self.timeline.time(Track::Waits, "for streamed experts", || stream.send_rest(gpu))?;
            SideTimes { cpu: Duration::ZERO, link }
        } else {
            stream.send_until_read(gpu)?;
            self.hand_over.finish_input(gpu)?;
            let compute = || match feed {
                Some(feed) => self.hand_over.compute_fed(job, feed, host),
                None => self.hand_over.compute(job, on_host, host, None),
            };
            let times = compute_while_streaming(compute, stream, gpu, &self.timeline)?;
            self.hand_over.add_sum(job, gpu)?;
            times
        };
        streamer.add_times(job, &assignment, times);
        cached.finish(gpu)
    }

    fn tell_governor(&mut self, job: &Job, assignment: &Assignment, host_time: Duration) {
        // A prompt's tokens would swamp what the governor measures, which is the cost of decoding.
        if let Some(governor) = &mut self.governor
            && job.prompt_tokens() == 0
        {
            governor.add_layer(job.shape.bytes() as u64, assignment.hits.len(), assignment.on_host.len(), host_time);
        }
    }
}

fn streamer_of<'a>(streamers: &'a mut [Option<Streamer>], job: &Job) -> &'a mut Streamer {
    streamers[job.place.device].as_mut().expect("a job streams only to a device that has a streamer")
}

/// An upload may block its thread for as long as it takes, so the rest of a stream goes from another.
fn compute_while_streaming(
    compute: impl FnOnce() -> Result<()>,
    stream: Stream,
    gpu: &mut Device,
    timeline: &Timeline,
) -> Result<SideTimes> {
    std::thread::scope(|scope| {
        let streaming = scope.spawn(|| stream.send_rest(gpu));
        let start = Instant::now();
        let computed = compute();
        let cpu = start.elapsed();
        let joined = timeline.time(Track::Waits, "for streamed experts", || streaming.join());
        let link = joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        computed?;
        Ok(SideTimes { cpu, link: link? })
    })
}
