//! Copies in RAM of what later tokens overwrite, at the lengths that a sequence may be cut back to.

use std::collections::VecDeque;
use std::sync::Arc;

use super::rings::EarliestCut;

/// Enough for a shared system prompt, and the two ends of the last prompt. Each takes tens or hundreds of MiB of RAM.
const MOST_SNAPSHOTS: usize = 4;

/// Cloning copies no states and no windows.
#[derive(Clone)]
pub(super) struct Snapshot {
    /// The number of tokens that it comes after.
    pub(super) len: usize,
    /// Every recurrent state, layer by layer.
    pub(super) states: Arc<[Vec<f32>]>,
    /// Every ring's window, in its back end's own form.
    pub(super) windows: Arc<[Vec<u8>]>,
    /// That of rings which are set from these windows.
    pub(super) earliest_cut: EarliestCut,
}

impl Snapshot {
    pub(super) fn bytes(&self) -> usize {
        bytes_of(&self.states) + bytes_of(&self.windows)
    }
}

pub(super) fn bytes_of<T>(copies: &[Vec<T>]) -> usize {
    copies.iter().map(|copy| size_of_val(copy.as_slice())).sum()
}

/// All are of prefixes of the sequence as it is now. The least recently used comes first.
#[derive(Clone, Default)]
pub(super) struct Snapshots(VecDeque<Snapshot>);

impl Snapshots {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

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

    pub(super) fn drop_beyond(&mut self, len: usize) {
        self.0.retain(|snapshot| snapshot.len <= len);
    }

    /// Drops those beyond `len`, and returns the length of the longest that is left, which counts as used, or else 0.
    pub(super) fn go_back_within(&mut self, len: usize) -> usize {
        self.drop_beyond(len);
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
