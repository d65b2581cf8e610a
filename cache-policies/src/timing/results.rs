//! What the clock tells of a replay.

use std::ops::AddAssign;

use crate::OnMiss;
use crate::replay::ratio_interval;

/// The predicted time of a replay's counted decode steps.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Timing {
    /// Who computed the misses.
    pub on_miss: OnMiss,
    /// The tokens that the steps yielded. A rejected draft yields none, and the time to make drafts is left out.
    pub tokens: usize,
    /// Where the time went.
    pub spent: Spent,
    /// How long single steps took.
    pub step: StepTimes,
    /// The hits whose upload had not ended, so that the CPU computed them.
    pub late: u64,
    /// The background uploads whose expert was evicted before they ended.
    pub cancelled: u64,
    /// The reads from disk that were given up for the same reason, in whole or in part.
    pub cancelled_reads: u64,
    /// Parallel to [`Outcome::by_request`](crate::replay::Outcome::by_request). The tokens of a joint step share its
    /// time equally, so the seconds add up to the whole.
    pub by_request: Vec<RequestTime>,
}

/// Seconds, by what the steps were waiting for. Work that went on beside something slower is in none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Spent {
    /// All but the routed experts.
    pub rest: f64,
    /// The CPU's experts, at its own rate.
    pub cpu: f64,
    /// The GPU's experts.
    pub gpu: f64,
    /// Uploads, at the link's own rate.
    pub link: f64,
    /// What the CPU or the link lost because the other was reading RAM too.
    pub contention: f64,
    /// Waiting for reads from disk, and the CPU's time to ask for them.
    pub disk: f64,
}

/// Percentiles of a step's time, in seconds. Each is the time of an actual step, by the nearest rank.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct StepTimes {
    /// Half of the steps took no longer.
    pub p50: f64,
    /// Nine in ten took no longer.
    pub p90: f64,
    /// 99 in a hundred took no longer.
    pub p99: f64,
}

/// One request's part of a [`Timing`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RequestTime {
    /// The tokens that it gained.
    pub tokens: usize,
    /// The time of its steps.
    pub seconds: f64,
}

impl Timing {
    /// The time of all steps.
    pub fn seconds(&self) -> f64 {
        self.spent.total()
    }

    /// Tokens a second; 0 if no time passed.
    pub fn tokens_per_second(&self) -> f64 {
        if self.seconds() > 0.0 { self.tokens as f64 / self.seconds() } else { 0.0 }
    }

    /// The 95% confidence interval of the tokens a second, taking requests as independent samples. It needs two. It
    /// says how much the speed depends on the text, and nothing of how true the machine's figures are.
    pub fn interval(&self) -> Option<(f64, f64)> {
        let samples = self.by_request.iter().map(|request| (request.tokens as f64, request.seconds));
        let (low, high) = ratio_interval(samples)?;
        Some((low.max(0.0), high))
    }
}

impl Spent {
    /// The sum of the parts.
    pub fn total(&self) -> f64 {
        self.rest + self.cpu + self.gpu + self.link + self.contention + self.disk
    }
}

impl AddAssign for Spent {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.rest += other.rest;
        self.cpu += other.cpu;
        self.gpu += other.gpu;
        self.link += other.link;
        self.contention += other.contention;
        self.disk += other.disk;
    }
}

impl StepTimes {
    /// Reorders the times.
    pub(super) fn of(times: &mut [f64]) -> Self {
        if times.is_empty() {
            return Self::default();
        }
        let mut percentile = |percent: usize| {
            let rank = (times.len() * percent).div_ceil(100);
            *times.select_nth_unstable_by(rank - 1, f64::total_cmp).1
        };
        Self { p50: percentile(50), p90: percentile(90), p99: percentile(99) }
    }
}
