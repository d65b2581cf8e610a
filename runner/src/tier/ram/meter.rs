//! What the disk has delivered, and how fast it did so while a step needed it.

use std::time::{Duration, Instant};

use hotseat_cache_policies::trace::Phase;

use crate::Stats;

#[derive(Default)]
pub(super) struct Meter {
    /// The readings that a step needs, and that have not ended.
    needed: usize,
    /// Since when there has been one.
    needed_since: Option<Instant>,
    /// For how long there was one before that.
    needed_before: Duration,
    /// The part of that time that has been counted.
    counted: Duration,
    decode_bytes: u64,
    prefill_bytes: u64,
    bytes_while_needed: f64,
}

/// When a piece began to be read.
#[derive(Clone, Copy)]
pub(super) struct Start {
    time: Instant,
    needed_time: Duration,
}

impl Meter {
    pub(super) fn is_needed(&self) -> bool {
        self.needed > 0
    }

    pub(super) fn begin_need(&mut self, now: Instant) {
        self.needed += 1;
        self.needed_since.get_or_insert(now);
    }

    pub(super) fn end_need(&mut self, now: Instant) {
        self.needed -= 1;
        if self.needed == 0 {
            self.needed_before = self.needed_time(now);
            self.needed_since = None;
        }
    }

    /// For how long, in all, some reading has been needed.
    fn needed_time(&self, now: Instant) -> Duration {
        self.needed_before + self.needed_since.map_or(Duration::ZERO, |since| now - since)
    }

    pub(super) fn begin_piece(&self, now: Instant) -> Start {
        Start { time: now, needed_time: self.needed_time(now) }
    }

    /// A prefetch may be half read by the time that it is needed, so a piece's bytes are shared out over its time.
    pub(super) fn end_piece(&mut self, start: Start, now: Instant, bytes: usize, phase: Phase) {
        let total = if phase == Phase::Decode { &mut self.decode_bytes } else { &mut self.prefill_bytes };
        *total += bytes as u64;
        if now > start.time {
            let share = (self.needed_time(now) - start.needed_time).div_duration_f64(now - start.time);
            self.bytes_while_needed += share * bytes as f64;
        }
    }

    /// Adds what has happened since the last call. The time goes to the phase of the step that has just ended.
    pub(super) fn count(&mut self, now: Instant, stats: &mut Stats, is_decoding: bool) {
        stats.decode.disk_bytes += std::mem::take(&mut self.decode_bytes);
        stats.prefill.disk_bytes += std::mem::take(&mut self.prefill_bytes);
        let counters = if is_decoding { &mut stats.decode } else { &mut stats.prefill };
        counters.disk_awaited_bytes += std::mem::take(&mut self.bytes_while_needed).round() as u64;
        let needed_time = self.needed_time(now);
        counters.disk_awaited_us += (needed_time - self.counted).as_micros() as u64;
        self.counted = needed_time;
    }
}

#[test]
fn only_the_part_of_a_prefetch_that_a_step_waited_for_counts_towards_the_rate() {
    let origin = Instant::now();
    let at = |milliseconds| origin + Duration::from_millis(milliseconds);
    let mut meter = Meter::default();
    // A prefetch of 4,000 bytes takes from 0 to 4, and is needed from 3. A miss of 1,000 takes from 3 to 5.
    let prefetch = meter.begin_piece(at(0));
    meter.begin_need(at(3));
    meter.begin_need(at(3));
    let miss = meter.begin_piece(at(3));
    meter.end_piece(prefetch, at(4), 4000, Phase::Decode);
    meter.end_need(at(4));
    meter.end_piece(miss, at(5), 1000, Phase::Decode);
    meter.end_need(at(5));

    let mut stats = Stats::default();
    meter.count(at(9), &mut stats, true);
    meter.count(at(10), &mut stats, true);
    assert_eq!(stats.decode.disk_bytes, 5000);
    assert_eq!(stats.decode.disk_awaited_bytes, 2000);
    assert_eq!(stats.decode.disk_awaited_us, 2000);
}
