//! From hits to seconds, on a stated [`Machine`]. All of it is prediction: nothing here reads a real clock.
//!
//! A replay whose [`Settings`](crate::replay::Settings) name a machine runs *the clock*, and its outcome has a
//! [`Timing`]. The clock follows a decode step layer by layer, as the runner does:
//!
//! 1. The GPU does the layer's share of [`Machine::rest`], up to the router.
//! 2. The GPU computes the hits while the CPU computes the misses. A hit whose upload has not ended is *late*, and goes
//!    to the CPU too. The link carries the misses that the layer waits for, and then the policy's other uploads.
//! 3. When both sides are done and the awaited misses have arrived, the GPU computes those.
//!
//! With a [`RamCache`](crate::RamCache), the experts that RAM lacks are read from the disk from the router on. The CPU
//! computes those that it has, and then each as it arrives, and no upload starts before its read has ended.
//!
//! Without a trace, a [`Workload`] stands in for one, and its layers go by the same rule.
//!
//! ```
//! use hotseat_cache_policies::Registry;
//! use hotseat_cache_policies::replay::{Replayer, Settings, Size};
//! use hotseat_cache_policies::timing::Machine;
//! use hotseat_cache_policies::trace::Trace;
//!
//! // Three tokens use the same expert of 100 MB. The CPU needs 2 ms for it, the link 10 ms and the GPU 0.25 ms.
//! let trace = Trace::read("step,layer,expert\n0,0,0\n1,0,0\n2,0,0\n".as_bytes())?;
//! let mut settings = Settings::default();
//! settings.machine = Some(Machine::new(10e9, 50e9, 400e9, 5e-3));
//! settings.token_bytes = Some(100_000_000);
//! let one_slot = "1".parse::<Size>()?.lay_out(trace.header())?;
//! let outcome = Replayer::new(&trace, settings).run(&Registry::builtin().resolve("lru")?, one_slot, |_| ())?;
//!
//! // The second token comes 7 ms after the upload began, and so finds its hit late.
//! let timing = outcome.timing.expect("there is a machine, and a size");
//! assert_eq!((outcome.total.hits, timing.late), (2, 1));
//! assert!((timing.seconds() - (7e-3 + 7e-3 + 5.25e-3)).abs() < 1e-9);
//! # Ok::<(), hotseat_cache_policies::Error>(())
//! ```

mod clock;
mod disk;
mod layer;
mod link;
mod reads;
mod results;
mod workload;

pub(crate) use clock::{Clock, Lookups};
pub(crate) use reads::Tiers;
pub use results::{RequestTime, Spent, StepTimes, Timing};
pub use workload::Workload;

use crate::{Counts, OnMiss};

/// The rates and costs that decide how long a token takes. Rates are positive, and times are not negative.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Machine {
    /// Bytes a second from RAM to the GPU.
    pub link: f64,
    /// Bytes of experts that the CPU computes in a second.
    pub cpu: f64,
    /// Bytes of experts that the GPU computes in a second.
    pub gpu: f64,
    /// Seconds for all of a token but its routed experts.
    pub rest: f64,
    /// Bytes a second that the CPU and the link can read from RAM together. While both work and their rates add up to
    /// more, they are slowed by the same factor. Either alone keeps its own rate.
    pub ram: f64,
    /// The seconds of `rest` that the GPU does after a router, and so beside the CPU: those of the shared experts.
    pub overlapped: f64,
    /// The seconds of `rest` that come after the last layer: those of the logits. The layers share the others evenly.
    pub logits: f64,
    /// The seconds that each token after the first adds to the `rest` of a joint or verifying step.
    pub further_token: f64,
    /// The seconds that the CPU needs beyond their bytes for a layer's experts, if it has any.
    pub cpu_overhead: f64,
    /// The same for the GPU. It pays once for a layer's hits, and once for its awaited misses.
    pub gpu_overhead: f64,
    /// The seconds that the link needs beyond its bytes for each *piece* of an upload. An expert crosses in pieces of
    /// at most 2 MiB, and a more urgent upload overtakes only between two of them.
    pub upload_overhead: f64,
    /// Whether uploads go through the queue that the GPU computes from, as with wgpu. Background uploads then move only
    /// while the CPU computes, and a layer waits for the piece that is under way.
    pub shares_queue: bool,
    /// Bytes a second from the disk to RAM, while several reads are under way. It matters only where there is a
    /// [`RamCache`](crate::RamCache).
    pub disk: f64,
    /// The seconds from asking the disk for a piece of an expert, which is one of its three matrices, to its first byte.
    /// Four pieces are under way at once, so in a long queue only the first one's latency shows.
    pub disk_latency: f64,
    /// The seconds that the CPU spends on asking for such a piece.
    pub read_overhead: f64,
    /// Whether there is a GPU. Otherwise the CPU does `rest` too, and the figures of link and GPU mean nothing. A replay
    /// with a device cache is then refused.
    pub has_gpu: bool,
}

/// What an average token asks for, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Traffic {
    /// Experts that hit.
    pub hits: f64,
    /// Experts that miss.
    pub misses: f64,
    /// Misses that the policy admits.
    pub admitted: f64,
    /// Experts that it fetches before they are needed.
    pub prefetched: f64,
}

impl Traffic {
    /// A token of `bytes` of experts, with no uploads of the policy's own.
    pub fn new(bytes: f64, hit_rate: f64) -> Self {
        Self { hits: bytes * hit_rate, misses: bytes * (1.0 - hit_rate), admitted: 0.0, prefetched: 0.0 }
    }

    /// The average of some counts, for a token of `bytes` of experts.
    pub fn of(counts: &Counts, bytes: f64) -> Self {
        let share = |part: u64| bytes * part as f64 / (counts.hit_bytes + counts.miss_bytes).max(1) as f64;
        let (uploads, early) = (share(counts.upload_bytes), counts.prefetches as f64 / counts.uploads.max(1) as f64);
        Self {
            hits: share(counts.hit_bytes),
            misses: share(counts.miss_bytes),
            admitted: uploads * (1.0 - early),
            prefetched: uploads * early,
        }
    }
}

impl Machine {
    /// Rates in bytes a second, and the rest of a token in seconds. It has no overheads, and neither RAM nor the disk is
    /// a limit.
    pub fn new(link: f64, cpu: f64, gpu: f64, rest: f64) -> Self {
        Self {
            link,
            cpu,
            gpu,
            rest,
            ram: f64::INFINITY,
            overlapped: 0.0,
            logits: 0.0,
            further_token: 0.0,
            cpu_overhead: 0.0,
            gpu_overhead: 0.0,
            upload_overhead: 0.0,
            shares_queue: false,
            disk: f64::INFINITY,
            disk_latency: 0.0,
            read_overhead: 0.0,
            has_gpu: true,
        }
    }

    /// The same with only a CPU, which computes experts at `cpu` bytes a second and the rest of a token in `rest`.
    pub fn without_gpu(cpu: f64, rest: f64) -> Self {
        // Experts that a trace had on its GPU are then timed at the CPU's rate.
        Self { has_gpu: false, ..Self::new(cpu, cpu, cpu, rest) }
    }

    /// The seconds for a token, by a formula over its averages that reads only the four figures of [`new`](Self::new).
    /// It is optimistic beside the clock, since it lets one layer's hits overlap another's misses.
    pub fn seconds(&self, traffic: &Traffic, on_miss: OnMiss) -> f64 {
        let awaited = traffic.misses * on_miss.share();
        let on_cpu = (traffic.misses - awaited) / self.cpu;
        let on_gpu = awaited / self.link + (traffic.hits + awaited) / self.gpu;
        let computing = self.rest + on_cpu.max(on_gpu);
        // No token waits for a background upload. Where the link cannot keep up, hits come late and the CPU takes them.
        let uploading = (traffic.admitted.max(awaited) + traffic.prefetched) / self.link;
        computing.max(uploading.min(self.rest + (traffic.hits + traffic.misses) / self.cpu))
    }

    /// The share of misses to upload, so that link and CPU finish together.
    pub fn best_split(&self) -> OnMiss {
        OnMiss::Split(self.link / (self.link + self.cpu))
    }

    /// The hit rate above which waiting for every miss's upload beats having no cache. Above 1, none does.
    pub fn break_even_hit_rate(&self) -> f64 {
        (1.0 - self.link * (self.cpu.recip() - self.gpu.recip())).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine() -> Machine {
        Machine::new(10e9, 40e9, 400e9, 0.010)
    }

    fn milliseconds(traffic: Traffic, on_miss: OnMiss) -> f64 {
        (1e6 * machine().seconds(&traffic, on_miss)).round() / 1e3
    }

    #[test]
    fn times_are_those_worked_out_by_hand() {
        let half = Traffic::new(2e9, 0.5);
        assert_eq!(milliseconds(half, OnMiss::Cpu), 10.0 + 25.0);
        assert_eq!(milliseconds(half, OnMiss::Upload), 10.0 + 100.0 + 5.0);
        assert_eq!(milliseconds(half, machine().best_split()), 10.0 + 20.0 + 3.0);
        assert_eq!(milliseconds(Traffic { admitted: 0.4e9, ..half }, OnMiss::Cpu), 40.0);
        assert_eq!(milliseconds(Traffic { admitted: 1e9, ..half }, OnMiss::Cpu), 10.0 + 50.0);
    }

    #[test]
    fn at_the_break_even_rate_waiting_costs_what_no_cache_does() {
        let waiting = milliseconds(Traffic::new(2e9, machine().break_even_hit_rate()), OnMiss::Upload);
        assert_eq!(waiting, milliseconds(Traffic::new(2e9, 0.0), OnMiss::Cpu));
    }
}
