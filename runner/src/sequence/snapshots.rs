//! Copies in RAM of a sequence's recurrent states, at the lengths that it may be cut back to.

use std::collections::VecDeque;
use std::sync::Arc;

/// Enough for a shared system prompt, and the two ends of the last prompt. Each takes tens of MiB of RAM.
const MOST_SNAPSHOTS: usize = 4;

/// Cloning copies no states.
#[derive(Clone)]
pub(super) struct Snapshot {
    /// The number of tokens that the states had seen.
    pub(super) len: usize,
    /// Every recurrent state, layer by layer.
    pub(super) states: Arc<[Vec<f32>]>,
}

impl Snapshot {
    pub(super) fn bytes(&self) -> usize {
        self.states.iter().map(|state| size_of_val(state.as_slice())).sum()
    }
}

/// All are of prefixes of the sequence as it is now. The least recently used comes first.
#[derive(Clone, Default)]
pub(super) struct Snapshots(VecDeque<Snapshot>);

impl Snapshots {
    pub(super) fn at(&self, len: usize) -> Option<&Snapshot> {
        self.0.iter().find(|snapshot| snapshot.len == len)
    }

    /// If there is no room, the least recently used makes way. The shortest never does, since it is the one that
    /// another conversation may share.
    pub(super) fn add(&mut self, snapshot: Snapshot) {
        if self.0.len() >= MOST_SNAPSHOTS {
            let shortest = self.0.iter().map(|kept| kept.len).min();
            if let Some(victim) = self.0.iter().position(|kept| Some(kept.len) != shortest) {
                self.0.remove(victim);
            }
        }
        self.0.push_back(snapshot);
    }

    /// Drops those beyond `len`, and returns the length of the longest that is left, which counts as used, or else 0.
    pub(super) fn go_back_within(&mut self, len: usize) -> usize {
        self.0.retain(|snapshot| snapshot.len <= len);
        let Some(index) = (0..self.0.len()).max_by_key(|&index| self.0[index].len) else { return 0 };
        let longest = self.0[index].clone();
        let len = longest.len;
        self.0.remove(index);
        self.0.push_back(longest);
        len
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(Snapshot::bytes).sum()
    }
}
