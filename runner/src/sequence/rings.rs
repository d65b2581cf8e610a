//! How far back a sequence's rings still reach.
//!
//! ```text
//! positions  0 ........ |<------------------ ring ------------------>| the furthest that was ever written
//!           overwritten |<- window ->|<---- can be cut back to ----->|
//!                                    ^ the earliest cut
//! ```
//!
//! A cut brings back nothing that was overwritten. So the earliest cut only grows, until the sequence starts again or
//! its rings are set from a snapshot.

use hotseat_backend_api::op::KvCache;

/// The shortest length, other than 0, whose next token's windows are all in the rings. Without rings it is 0.
#[derive(Clone, Copy, Default)]
pub(super) struct EarliestCut {
    /// After the steps that have ended.
    settled: usize,
    /// If the step that is under way writes all that it may. That stands if the step fails.
    at_worst: usize,
}

impl EarliestCut {
    pub(super) fn at(len: usize) -> Self {
        Self { settled: len, at_worst: len }
    }

    pub(super) fn get(self) -> usize {
        self.at_worst
    }

    /// Notes a step that may write the positions before `end`.
    pub(super) fn begin_step(&mut self, rings: impl Iterator<Item = KvCache>, end: usize) {
        self.settled = self.at_worst;
        self.at_worst = self.settled.max(after_writing(rings, end));
    }

    /// Notes that the step wrote only the positions before `end`.
    pub(super) fn end_step(&mut self, rings: impl Iterator<Item = KvCache>, end: usize) {
        *self = Self::at(self.settled.max(after_writing(rings, end)));
    }

    /// What it will be in rings that are set from a copy, made now, of the first `len` tokens' windows.
    pub(super) fn of_copy(self, rings: impl Iterator<Item = KvCache>, len: usize) -> Self {
        let of_ring = |ring: KvCache| holding_from(&ring, ring.saved_positions(len).start);
        Self::at(rings.map(of_ring).fold(self.get(), usize::max))
    }
}

fn after_writing(rings: impl Iterator<Item = KvCache>, end: usize) -> usize {
    rings.map(|ring| holding_from(&ring, end.saturating_sub(ring.slots()))).max().unwrap_or(0)
}

/// The earliest cut of a ring that has lost the positions before `first`.
fn holding_from(ring: &KvCache, first: usize) -> usize {
    match ring.window {
        Some(window) if first > 0 => first + window - 1,
        _ => 0,
    }
}
