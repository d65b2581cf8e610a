//! Filling the expert caches before a test is timed. Only decoding admits experts, so a prompt's test needs this too.

use anyhow::Result;
use hotseat_runner::{Counters, Engine};

use super::input::Feed;
use super::measure::Test;

/// The most decode steps that are spent on filling the caches.
pub(super) const MOST_STEPS: usize = 1024;
/// The fewest decode steps that a policy sees before it is timed. A small cache is full long before its policy has
/// learnt which experts recur.
const LEAST_STEPS: usize = 128;
/// A cache that has gained nothing in so many steps holds all that the text needs, or may admit no more.
const PATIENCE_STEPS: usize = 64;
/// A cache with less than this share of its slots in use is still filling.
const NEARLY_FULL: f64 = 0.95;
/// If a smaller share of accesses miss, empty slots have cost next to nothing.
const FEW_MISSES: f64 = 0.01;

/// How full one cache is.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Fill {
    pub(super) used: usize,
    pub(super) slots: usize,
}

impl Fill {
    /// Whether a cache that was this full when the timing began had misses that a long run has not.
    fn is_cold(self, misses: u64, accesses: u64) -> bool {
        (self.used as f64) < NEARLY_FULL * self.slots as f64 && misses as f64 > FEW_MISSES * accesses as f64
    }
}

/// How full both caches are. One that does not exist has no slots.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Fills {
    pub(super) vram: Fill,
    pub(super) ram: Fill,
}

impl Fills {
    /// `at_reset` are the decode counters from when the caches were emptied.
    pub(super) fn of(engine: &Engine, at_reset: &Counters) -> Self {
        let ram_slots = engine.plan().ram_cache().map_or(0, |cache| cache.slots());
        // While there are empty slots, each expert that decoding reads takes one.
        let reads = engine.stats().decode.since(at_reset).disk_reads as usize;
        Self {
            vram: Fill { used: engine.resident().count(), slots: engine.plan().cache().slots() },
            ram: Fill { used: reads.min(ram_slots), slots: ram_slots },
        }
    }

    fn are_full(self) -> bool {
        self.vram.used >= self.vram.slots && self.ram.used >= self.ram.slots
    }

    /// `timed` are the counters of the repetitions.
    pub(super) fn is_vram_cold(self, timed: &Counters) -> bool {
        self.vram.is_cold(timed.misses, timed.accesses)
    }

    pub(super) fn is_ram_cold(self, timed: &Counters) -> bool {
        self.ram.is_cold(timed.ram_misses, timed.ram_hits + timed.ram_misses)
    }
}

/// Decodes untimed text at the test's depth until the caches are full, and returns the number of steps.
pub(super) fn fill_caches(engine: &mut Engine, test: Test, feed: &mut Feed, spare_steps: usize) -> Result<usize> {
    let at_reset = engine.stats().decode;
    let mut fills = Fills::of(engine, &at_reset);
    if fills.vram.slots + fills.ram.slots == 0 {
        return Ok(0);
    }
    let mut steps = 0;
    let mut steps_without_gain = 0;
    while steps < MOST_STEPS.min(spare_steps) {
        // One untimed run of the test follows, and the policy sees its steps too.
        let has_learnt = steps + test.steps >= LEAST_STEPS;
        if has_learnt && (fills.are_full() || steps_without_gain >= PATIENCE_STEPS) {
            break;
        }
        // The context may have no room beyond the test's own tokens.
        if steps % test.tokens() == 0 {
            engine.truncate(test.depth);
        }
        engine.decode(feed.untimed(1)[0])?;
        steps += 1;
        let after = Fills::of(engine, &at_reset);
        steps_without_gain = if after == fills { steps_without_gain + 1 } else { 0 };
        fills = after;
    }
    Ok(steps)
}
