//! Dividing a joint step's counts among its tokens, so that the requests' counts add up to the total.
//!
//! An expert that several tokens chose is one access, and an upload serves them all, so neither has one owner. Each
//! event therefore has a leader, which the tokens take turns to be. An access is charged to the first token that chose
//! it, counting round from the leader, and the event's uploads and prefetches to the leader itself.

use crate::trace::Choices;
use crate::{Counts, Geometry, RamCounts, Slots};

pub(super) struct Shares {
    pub(super) by_token: Vec<Counts>,
    /// The same for a RAM cache, whose whole event is charged to the leader.
    pub(super) ram_by_token: Vec<RamCounts>,
    /// By expert, whether the current event has charged it to a token.
    charged: Vec<bool>,
}

impl Shares {
    pub(super) fn new(tokens: usize, geometry: &Geometry) -> Self {
        Self {
            by_token: vec![Counts::default(); tokens],
            ram_by_token: vec![RamCounts::default(); tokens],
            charged: vec![false; geometry.shape().experts],
        }
    }

    /// Charges an event's hits and misses. `slots` is the cache as it is before the event.
    pub(super) fn charge_lookups(&mut self, leader: usize, layer: usize, choices: &impl Choices, slots: &Slots) {
        let geometry = slots.geometry();
        let bytes = geometry.shape().expert_bytes[layer];
        self.charged.fill(false);
        for token in (leader..self.by_token.len()).chain(0..leader) {
            let share = &mut self.by_token[token];
            for &expert in choices.experts(token, layer) {
                let expert = usize::from(expert);
                if self.charged[expert] {
                    continue;
                }
                self.charged[expert] = true;
                if slots.contains(geometry.key(layer, expert)) {
                    share.hits += 1;
                    share.hit_bytes += bytes;
                } else {
                    share.misses += 1;
                    share.miss_bytes += bytes;
                }
            }
        }
    }

    /// Charges all of an event's counts but its hits and misses.
    pub(super) fn charge_uploads(&mut self, leader: usize, event: Counts) {
        self.by_token[leader] += Counts { hits: 0, misses: 0, hit_bytes: 0, miss_bytes: 0, ..event };
    }
}
