//! The clock without a trace: what it gives on average for a hit rate, and the allowance that it chooses.

use super::Machine;
use super::disk::{PIECES, Readers};
use super::layer::{Arrivals, ExpertCost, Shares, Work};
use crate::{Geometry, OnMiss};

/// The highest hit rate that an automatic allowance is chosen for. It matters most while a cache fills, or follows a
/// change of subject, and even a large one hits little then.
const HIT_RATE_WHILE_FILLING: f64 = 0.5;
/// The share of a token's time for which it may keep the link busy. Uploads come in bursts, and a link that was always
/// busy would deliver them late.
const BUSY_SHARE: f64 = 0.75;
/// The same on a shared queue, as a share of the time in which the CPU computes. At any other time an upload holds the
/// GPU up.
const BUSY_SHARE_ON_SHARED_QUEUE: f64 = 0.4;
/// The share of the time that hits save which its uploads may cost. Many of those hits would come without them.
const COST_SHARE: f64 = 0.25;
/// The halvings in the search for it, which find it to a millionth.
const HALVINGS: usize = 20;

/// Alike layers whose experts hit by chance, each independently of the others.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Workload {
    /// How many layers.
    pub layers: usize,
    /// The experts that a token uses in each.
    pub top_k: usize,
    /// The size of one expert.
    pub expert_bytes: f64,
    /// The chance that one hits, from 0 to 1.
    pub hit_rate: f64,
    /// The bytes that each token uploads in the background, evenly over the layers. None of them is late.
    pub upload_bytes: f64,
}

impl Workload {
    /// A workload with no background uploads.
    pub fn new(layers: usize, top_k: usize, expert_bytes: f64, hit_rate: f64) -> Self {
        Self { layers, top_k, expert_bytes, hit_rate, upload_bytes: 0.0 }
    }

    /// The layers that a cache may hold, at their mean size. It is assumed to hit the square root of the share of
    /// experts that it holds.
    pub fn assumed_for(cache: &Geometry) -> Self {
        let shape = cache.shape();
        let layers = shape.cached_layers().count();
        let expert_bytes = shape.token_bytes() as f64 / (layers * shape.top_k).max(1) as f64;
        let held = cache.bytes() as f64 / shape.total_bytes().max(1) as f64;
        Self::new(layers, shape.top_k, expert_bytes, held.min(1.0).sqrt())
    }
}

/// For 0 to `count` hits among so many experts, the chance of so many.
fn chances_of_hits(count: usize, hit_rate: f64) -> Vec<f64> {
    // In logarithms, since with many experts the ways to choose the hits overflow.
    let ln_power = |chance: f64, count: usize| if count == 0 { 0.0 } else { count as f64 * chance.ln() };
    let mut ln_ways = 0.0;
    let mut chances = Vec::new();
    for hits in 0..=count {
        let misses = count - hits;
        chances.push((ln_ways + ln_power(hit_rate, hits) + ln_power(1.0 - hit_rate, misses)).exp());
        ln_ways += (misses as f64 / (hits + 1) as f64).ln();
    }
    chances
}

impl Machine {
    /// The mean seconds for a token of a workload, by the clock's rule for a layer.
    pub fn mean_seconds(&self, workload: &Workload, on_miss: OnMiss) -> f64 {
        self.mean_seconds_from_disk(workload, on_miss, 1.0)
    }

    /// The same where the experts are on the [disk](Self::disk), and RAM holds each of the workload's misses with the
    /// chance `ram_hit_rate`. Nothing is prefetched. Without a device cache, give the workload a hit rate of 0.
    ///
    /// ```
    /// use hotseat_cache_policies::OnMiss;
    /// use hotseat_cache_policies::timing::{Machine, Workload};
    ///
    /// // A token has one expert of 30 MB, which takes the CPU 1 ms and the disk 10 ms. RAM holds it half of the time.
    /// let mut machine = Machine::without_gpu(30e9, 4e-3);
    /// machine.disk = 3e9;
    /// let seconds = machine.mean_seconds_from_disk(&Workload::new(1, 1, 30e6, 0.0), OnMiss::Cpu, 0.5);
    /// assert!((seconds - (4e-3 + 1e-3 + 0.5 * 10e-3)).abs() < 1e-9);
    /// ```
    pub fn mean_seconds_from_disk(&self, workload: &Workload, on_miss: OnMiss, ram_hit_rate: f64) -> f64 {
        if workload.layers == 0 || workload.expert_bytes <= 0.0 {
            return self.rest;
        }
        let layers = workload.layers as f64;
        let expert = self.expert_cost(workload.expert_bytes);
        let overlapped = self.overlapped_seconds();
        let uploads = workload.upload_bytes / workload.expert_bytes / layers * expert.link;
        let mut layer_seconds = 0.0;
        for (cached, chance) in chances_of_hits(workload.top_k, workload.hit_rate).into_iter().enumerate() {
            let misses = workload.top_k - cached;
            let awaited = on_miss.awaited(misses);
            let shares = Shares { cached, on_cpu: misses - awaited, awaited };
            let mut work = self.work(&expert, shares, overlapped / layers);
            work.background_uploads = uploads;
            if ram_hit_rate >= 1.0 {
                layer_seconds += chance * self.seconds_after_router(&work);
                continue;
            }
            for (in_ram, ram_chance) in chances_of_hits(misses, ram_hit_rate).into_iter().enumerate() {
                self.wait_for_disk(&mut work, &expert, &mut self.arrivals(&expert, shares, misses - in_ram));
                layer_seconds += chance * ram_chance * self.seconds_after_router(&work);
            }
        }
        self.rest - overlapped + layers * layer_seconds
    }

    /// The seconds for one layer's experts, where the GPU has `cached` of them and the CPU computes `on_cpu`.
    pub fn layer_seconds(&self, expert_bytes: f64, cached: usize, on_cpu: usize) -> f64 {
        let shares = Shares { cached, on_cpu, awaited: 0 };
        self.seconds_after_router(&self.work(&self.expert_cost(expert_bytes), shares, 0.0))
    }

    /// When a layer's misses are in RAM, if an idle disk reads so many of them. Link and CPU get their shares of those.
    fn arrivals(&self, expert: &ExpertCost, shares: Shares, reads: usize) -> Arrivals {
        let awaited_reads = reads * shares.awaited / (shares.awaited + shares.on_cpu).max(1);
        let mut readers = Readers::new(self);
        let mut arrive = |count: usize, reads: usize| -> Vec<f64> {
            let mut times = vec![0.0; count];
            for time in &mut times[..reads] {
                *time = readers.read(PIECES, expert.read_piece, 0.0);
            }
            times
        };
        let awaited = arrive(shares.awaited, awaited_reads);
        let on_cpu = arrive(shares.on_cpu, reads - awaited_reads);
        Arrivals { on_cpu, awaited, pieces: reads as u32 * PIECES }
    }

    fn seconds_after_router(&self, work: &Work) -> f64 {
        work.course(self.contention(), self.shares_queue).spent.total()
    }

    /// The bytes of background uploads to allow each token of a workload. At a hit rate of at most a half, it is the
    /// most that
    ///
    /// - is no more than the token misses,
    /// - keeps the link busy for at most three quarters of the token, or on a shared queue for two fifths of the
    ///   time that the CPU computes, and
    /// - costs at most a quarter of the time that the hits spare the CPU.
    pub fn allowance(&self, workload: &Workload) -> f64 {
        if workload.expert_bytes <= 0.0 {
            return 0.0;
        }
        // A cache must fill even on a GPU that is slower than the CPU. Whether to have one there is not asked here.
        let machine = Self { gpu: f64::INFINITY, gpu_overhead: 0.0, ..*self };
        let seconds = |hit_rate, upload_bytes| {
            machine.mean_seconds(&Workload { hit_rate, upload_bytes, ..*workload }, OnMiss::Cpu)
        };
        let hit_rate = workload.hit_rate.min(HIT_RATE_WHILE_FILLING);
        let without_uploads = seconds(hit_rate, 0.0);
        let saved = seconds(0.0, 0.0) - without_uploads;
        let pays = |upload_bytes| seconds(hit_rate, upload_bytes) <= without_uploads + COST_SHARE * saved;

        let experts_missed = (1.0 - hit_rate) * (workload.layers * workload.top_k) as f64;
        let expert = self.expert_cost(workload.expert_bytes);
        let link_seconds = if self.shares_queue {
            BUSY_SHARE_ON_SHARED_QUEUE * experts_missed * expert.cpu
        } else {
            BUSY_SHARE * without_uploads
        };
        let experts_carried = link_seconds / expert.link;
        let mut too_much = experts_missed.min(experts_carried) * workload.expert_bytes;
        if pays(too_much) {
            return too_much;
        }
        let mut enough = 0.0;
        for _ in 0..HALVINGS {
            let between = (enough + too_much) / 2.0;
            if pays(between) {
                enough = between;
            } else {
                too_much = between;
            }
        }
        enough
    }
}
