//! From hits to seconds: a model of a decode step, in which everything is bound by bandwidth.
//!
//! It takes a token's average hits and misses, so it is a little optimistic about their overlap, and it lets the CPU
//! and the link read RAM without slowing each other.

use crate::{Counts, OnMiss};

/// The rates that decide how long a token takes.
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
    /// Rates in bytes a second, and the rest of a token in seconds.
    pub fn new(link: f64, cpu: f64, gpu: f64, rest: f64) -> Self {
        Self { link, cpu, gpu, rest }
    }

    /// The predicted seconds for a token.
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

    const MACHINE: Machine = Machine { link: 10e9, cpu: 40e9, gpu: 400e9, rest: 0.010 };

    fn milliseconds(traffic: Traffic, on_miss: OnMiss) -> f64 {
        (1e6 * MACHINE.seconds(&traffic, on_miss)).round() / 1e3
    }

    #[test]
    fn times_are_those_worked_out_by_hand() {
        let half = Traffic::new(2e9, 0.5);
        assert_eq!(milliseconds(half, OnMiss::Cpu), 10.0 + 25.0);
        assert_eq!(milliseconds(half, OnMiss::Upload), 10.0 + 100.0 + 5.0);
        assert_eq!(milliseconds(half, MACHINE.best_split()), 10.0 + 20.0 + 3.0);
        assert_eq!(milliseconds(Traffic { admitted: 0.4e9, ..half }, OnMiss::Cpu), 40.0);
        assert_eq!(milliseconds(Traffic { admitted: 1e9, ..half }, OnMiss::Cpu), 10.0 + 50.0);
    }

    #[test]
    fn at_the_break_even_rate_waiting_costs_what_no_cache_does() {
        let waiting = milliseconds(Traffic::new(2e9, MACHINE.break_even_hit_rate()), OnMiss::Upload);
        assert_eq!(waiting, milliseconds(Traffic::new(2e9, 0.0), OnMiss::Cpu));
    }
}
