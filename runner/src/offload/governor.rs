//! Cutting the allowance while uploads cost more than hits save.

use std::time::Duration;

use hotseat_cache_policies::OnMiss;
use hotseat_cache_policies::timing::{Machine, Traffic};

/// Tokens between verdicts: enough for an upload to be repaid within them.
const WINDOW: u32 = 32;
/// Below this share of the ceiling, the allowance is zero.
const LEAST_SHARE: u64 = 16;
/// The most windows between two tries at uploading again.
const LONGEST_PAUSE: u32 = 64;

/// What has happened since the last verdict.
#[derive(Default)]
pub(super) struct Window {
    tokens: u32,
    pub(super) hit_bytes: u64,
    pub(super) host_bytes: u64,
    /// The time that the CPU took for them.
    pub(super) computing: Duration,
}

pub(super) struct Governor {
    machine: Machine,
    /// The CPU's rate and the ceiling, as they were planned.
    planned: (f64, u64),
    /// The share of its speed that the CPU loses during an upload.
    contention: f64,
    /// Whether an upload that outlasts the CPU's work holds the GPU up.
    shares_queue: bool,
    ceiling: u64,
    allowance: u64,
    pub(super) window: Window,
    uploading_before: Duration,
    /// The windows that are left of a pause, and the length of the next.
    pause: (u32, u32),
}

impl Governor {
    pub(super) fn new(machine: Machine, contention: f64, shares_queue: bool, ceiling: u64) -> Self {
        Self {
            machine,
            planned: (machine.cpu, ceiling),
            contention,
            shares_queue,
            ceiling,
            allowance: ceiling,
            window: Window::default(),
            uploading_before: Duration::ZERO,
            pause: (0, 1),
        }
    }

    /// The ceiling follows from the CPU's time, which a calibration on a busy machine overstates. It falls at once,
    /// but only a whole window raises it again.
    fn correct_calibration(&mut self) {
        const BEYOND_NOISE: f64 = 1.5;
        let (rate, (planned_rate, planned_ceiling)) =
            (self.window.host_bytes as f64 / self.window.computing.as_secs_f64(), self.planned);
        if rate.is_normal() && (rate > BEYOND_NOISE * self.machine.cpu || self.window.tokens == WINDOW) {
            self.machine.cpu = if rate > BEYOND_NOISE * planned_rate { rate } else { planned_rate };
            self.ceiling = (planned_ceiling as f64 * (planned_rate / self.machine.cpu)) as u64;
            self.allowance = self.allowance.min(self.ceiling);
        }
    }

    /// Takes the time spent on background uploads so far, and returns a new allowance if there is to be one.
    pub(super) fn end_token(&mut self, uploading: Duration) -> Option<u64> {
        let before = self.allowance;
        self.window.tokens += 1;
        self.correct_calibration();
        if self.window.tokens == WINDOW {
            self.judge(uploading);
        }
        (self.allowance != before).then_some(self.allowance)
    }

    fn judge(&mut self, uploading: Duration) {
        let Window { hit_bytes, host_bytes, computing, .. } = std::mem::take(&mut self.window);
        let uploading = uploading.saturating_sub(std::mem::replace(&mut self.uploading_before, uploading));
        let stalled = if self.shares_queue { uploading.saturating_sub(computing) } else { Duration::ZERO };
        let cost = stalled.as_secs_f64() + self.contention * uploading.min(computing).as_secs_f64();
        let bytes = (hit_bytes + host_bytes).max(1) as f64;
        let seconds = |hit_rate| self.machine.seconds(&Traffic::new(bytes, hit_rate), OnMiss::Cpu);
        let saved = seconds(0.0) - seconds(hit_bytes as f64 / bytes);

        let (least, before) = (self.ceiling.div_ceil(LEAST_SHARE), self.allowance);
        // Some of the hits would have come without these uploads, so breaking even is not enough.
        if before > 0 && cost > saved / 2.0 {
            self.allowance = if before / 2 >= least { before / 2 } else { 0 };
            if self.allowance == 0 {
                self.pause = (self.pause.1, (2 * self.pause.1).min(LONGEST_PAUSE));
            }
        } else if self.pause.0 > 0 {
            self.pause.0 -= 1;
        } else if before == 0 || cost < saved / 8.0 {
            self.allowance = before.saturating_mul(2).clamp(least, self.ceiling);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The allowance after each window, given its hit rate. A token has 1,000 bytes, which take the CPU a second.
    fn allowances(hit_rates: &[f64]) -> Vec<u64> {
        let (mut governor, mut uploading) =
            (Governor::new(Machine::new(100.0, 1e3, 1e5, 0.0), 0.2, true, 64), Duration::ZERO);
        let window = |&hit_rate: &f64| {
            for _ in 0..WINDOW {
                governor.window.hit_bytes += (1e3 * hit_rate) as u64;
                governor.window.host_bytes += (1e3 * (1.0 - hit_rate)) as u64;
                governor.window.computing += Duration::from_secs_f64(1.0 - hit_rate);
                uploading += Duration::from_secs_f64(governor.allowance as f64 / 100.0);
                governor.end_token(uploading);
            }
            governor.allowance
        };
        hit_rates.iter().map(window).collect()
    }

    #[test]
    fn uploads_that_bring_no_hits_stop_and_are_tried_ever_more_seldom() {
        assert_eq!(allowances(&[0.0; 13]), [32, 16, 8, 4, 0, 0, 4, 0, 0, 0, 4, 0, 0]);
    }

    #[test]
    fn a_cpu_that_is_faster_than_its_calibration_cuts_the_allowance_at_once_but_not_for_good() {
        let mut governor = Governor::new(Machine::new(100.0, 1e3, 1e5, 0.0), 0.2, true, 64);
        (governor.window.host_bytes, governor.window.computing) = (1000, Duration::from_millis(125));
        assert_eq!([(); 2].map(|()| governor.end_token(Duration::ZERO)), [Some(8), None]);
        for _ in 2..3 * WINDOW {
            (governor.window.hit_bytes, governor.window.host_bytes, governor.window.computing) =
                (1000, 1000, Duration::from_secs(1));
            governor.end_token(Duration::ZERO);
        }
        assert_eq!(governor.allowance, 64);
    }

    #[test]
    fn uploads_that_pay_come_back_until_they_outlast_the_cpu() {
        // At 80% hits the CPU works for 0.2 s, and 64 bytes stall the GPU for 0.44 s of the 0.8 s saved.
        assert_eq!(allowances(&[0.0, 0.0, 0.6, 0.6, 0.8, 0.8]), [32, 16, 32, 64, 32, 32]);
    }
}
