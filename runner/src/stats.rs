//! What a run has done, and how long it took.

use std::ops::AddAssign;
use std::time::Duration;

use serde::Serialize;

/// Totals for one phase. Only layers whose experts may be cached have accesses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Tokens that passed through the model and stayed. A rejected draft has accesses, but is no token.
    pub tokens: u64,
    /// Distinct experts of one layer of one step: hits, late and misses together.
    pub accesses: u64,
    /// Experts that were in their slots.
    pub hits: u64,
    /// Experts that the policy held, but that the CPU computed because their upload had not finished.
    pub late: u64,
    /// Experts that the policy did not hold.
    pub misses: u64,
    /// Experts sent to the device.
    pub uploads: u64,
    /// Their size.
    pub upload_bytes: u64,
    /// Experts that were uploaded before they had missed, and then used.
    pub useful_prefetches: u64,
    /// Those that were evicted unused.
    pub wasted_prefetches: u64,
    /// Times that the model's thread waited for a device.
    pub device_syncs: u64,
    /// Buffers created on a device.
    pub device_allocations: u64,
    /// Kernels that a device was given.
    pub device_launches: u64,
    /// Times that queued work was handed to a device's driver, uploads included.
    pub device_submits: u64,
    /// Experts that no GPU had, and that the RAM cache held. It is 0 in a run without that cache.
    pub ram_hits: u64,
    /// Those that it did not hold.
    pub ram_misses: u64,
    /// Experts that the disk was asked for. A prefetch that was evicted before its turn stays counted.
    pub disk_reads: u64,
    /// The bytes of experts that really came from the disk.
    pub disk_bytes: u64,
    /// Those of them that came while a step needed a read that had not ended.
    pub disk_awaited_bytes: u64,
    /// How long that was so, in microseconds. The CPU computes other experts for part of that time.
    pub disk_awaited_us: u64,
}

impl Counters {
    /// The share of accesses that hit, if there were any.
    pub fn hit_rate(&self) -> Option<f64> {
        (self.accesses > 0).then(|| self.hits as f64 / self.accesses as f64)
    }

    /// The share of accesses whose expert the policy held, even if its upload was late. A shadow or a replay is never
    /// late, so this is the rate to compare theirs with.
    pub fn policy_hit_rate(&self) -> Option<f64> {
        (self.accesses > 0).then(|| (self.hits + self.late) as f64 / self.accesses as f64)
    }

    /// The share of the experts that no GPU had which the RAM cache held, if it was asked for any.
    pub fn ram_hit_rate(&self) -> Option<f64> {
        let accesses = self.ram_hits + self.ram_misses;
        (accesses > 0).then(|| self.ram_hits as f64 / accesses as f64)
    }

    /// What has been counted since an earlier reading.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(&self, other: &Self, each: fn(u64, u64) -> u64) -> Self {
        Self {
            tokens: each(self.tokens, other.tokens),
            accesses: each(self.accesses, other.accesses),
            hits: each(self.hits, other.hits),
            late: each(self.late, other.late),
            misses: each(self.misses, other.misses),
            uploads: each(self.uploads, other.uploads),
            upload_bytes: each(self.upload_bytes, other.upload_bytes),
            useful_prefetches: each(self.useful_prefetches, other.useful_prefetches),
            wasted_prefetches: each(self.wasted_prefetches, other.wasted_prefetches),
            device_syncs: each(self.device_syncs, other.device_syncs),
            device_allocations: each(self.device_allocations, other.device_allocations),
            device_launches: each(self.device_launches, other.device_launches),
            device_submits: each(self.device_submits, other.device_submits),
            ram_hits: each(self.ram_hits, other.ram_hits),
            ram_misses: each(self.ram_misses, other.ram_misses),
            disk_reads: each(self.disk_reads, other.disk_reads),
            disk_bytes: each(self.disk_bytes, other.disk_bytes),
            disk_awaited_bytes: each(self.disk_awaited_bytes, other.disk_awaited_bytes),
            disk_awaited_us: each(self.disk_awaited_us, other.disk_awaited_us),
        }
    }
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        *self = self.combine(&other, u64::saturating_add);
    }
}

/// An engine's totals since it was loaded or they were last taken.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Prompt tokens.
    pub prefill: Counters,
    /// Tokens of replies, which the cache reacts to.
    pub decode: Counters,
    /// Drafted tokens that went through the model.
    pub drafted: u64,
    /// Those of them that the sampler chose too.
    pub accepted: u64,
    /// The steps that verified them.
    pub verifying_steps: u64,
    pub(crate) prefill_time: Duration,
    pub(crate) decode_time: Duration,
    pub(crate) reused: u64,
    pub(crate) sampled: u64,
}

/// Speeds, under llama-server's names.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Timings {
    /// Prompt tokens that were already in the KV cache.
    pub cache_n: u64,
    /// Prompt tokens that were computed.
    pub prompt_n: u64,
    /// The time that they took.
    pub prompt_ms: f64,
    /// The same for one.
    pub prompt_per_token_ms: f64,
    /// Their rate.
    pub prompt_per_second: f64,
    /// Tokens predicted. The first of a reply comes from its prompt, and counts in none of the times below.
    pub predicted_n: u64,
    /// The time that the decode steps took, with all the work on drafts.
    pub predicted_ms: f64,
    /// The same for one.
    pub predicted_per_token_ms: f64,
    /// Their rate.
    pub predicted_per_second: f64,
    /// [`Stats::drafted`], if there were drafts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_n: Option<u64>,
    /// [`Stats::accepted`], if there were drafts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_n_accepted: Option<u64>,
}

impl Stats {
    /// What has been done since an earlier reading.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            prefill: self.prefill.since(&earlier.prefill),
            decode: self.decode.since(&earlier.decode),
            drafted: self.drafted.saturating_sub(earlier.drafted),
            accepted: self.accepted.saturating_sub(earlier.accepted),
            verifying_steps: self.verifying_steps.saturating_sub(earlier.verifying_steps),
            prefill_time: self.prefill_time.saturating_sub(earlier.prefill_time),
            decode_time: self.decode_time.saturating_sub(earlier.decode_time),
            reused: self.reused.saturating_sub(earlier.reused),
            sampled: self.sampled.saturating_sub(earlier.sampled),
        }
    }

    /// Adds what some work has counted.
    pub(crate) fn add(&mut self, work: &Self) {
        self.prefill += work.prefill;
        self.decode += work.decode;
        self.drafted += work.drafted;
        self.accepted += work.accepted;
        self.verifying_steps += work.verifying_steps;
        self.prefill_time += work.prefill_time;
        self.decode_time += work.decode_time;
        self.reused += work.reused;
        self.sampled += work.sampled;
    }

    /// The speeds.
    pub fn timings(&self) -> Timings {
        let ratio = |over: f64, under: f64| if under > 0.0 { over / under } else { 0.0 };
        let [prompt_ms, predicted_ms] = [self.prefill_time, self.decode_time].map(|time| time.as_secs_f64() * 1e3);
        let [prompt, steps] = [self.prefill.tokens, self.decode.tokens].map(|tokens| tokens as f64);
        Timings {
            cache_n: self.reused,
            prompt_n: self.prefill.tokens,
            prompt_ms,
            prompt_per_token_ms: ratio(prompt_ms, prompt),
            prompt_per_second: ratio(prompt * 1e3, prompt_ms),
            predicted_n: self.sampled.max(self.decode.tokens),
            predicted_ms,
            predicted_per_token_ms: ratio(predicted_ms, steps),
            predicted_per_second: ratio(steps * 1e3, predicted_ms),
            draft_n: (self.drafted > 0).then_some(self.drafted),
            draft_n_accepted: (self.drafted > 0).then_some(self.accepted),
        }
    }
}
