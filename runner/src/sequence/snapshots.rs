//! Copies in RAM of what later tokens overwrite, at the lengths that a sequence may be cut back to.

use std::collections::VecDeque;
use std::sync::Arc;

use super::HiddenStates;
use super::rings::EarliestCut;

/// Enough for the two ends of the last prompt, and one before. Each takes tens or hundreds of MiB of RAM.
const MOST_RECENT: usize = 3;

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
    /// What the prediction head had still to read.
    pub(super) hidden_states: Arc<HiddenStates>,
}

impl Snapshot {
    pub(super) fn bytes(&self) -> usize {
        bytes_of(&self.states) + bytes_of(&self.windows) + self.hidden_states.bytes()
    }
}

pub(super) fn bytes_of<T>(copies: &[Vec<T>]) -> usize {
    copies.iter().map(|copy| size_of_val(copy.as_slice())).sum()
}

/// All are of prefixes of the sequence as it is now.
#[derive(Clone, Default)]
pub(super) struct Snapshots {
    /// The least recently used comes first.
    kept: VecDeque<Snapshot>,
    /// The length of the one where a conversation last parted from another.
    fork: Option<usize>,
}

impl Snapshots {
    /// The length of the longest.
    pub(super) fn longest(&self) -> Option<usize> {
        self.kept.iter().map(|snapshot| snapshot.len).max()
    }

    /// Keeps the longest for as long as no other is marked so.
    pub(super) fn mark_fork(&mut self) {
        self.fork = self.longest();
    }

    pub(super) fn at(&self, len: usize) -> Option<&Snapshot> {
        self.kept.iter().find(|snapshot| snapshot.len == len)
    }

    /// If there is no room, the least recently used makes way. The shortest and the fork's never do, since another
    /// conversation may share them.
    pub(super) fn add(&mut self, snapshot: Snapshot) {
        let shortest = self.kept.iter().map(|kept| kept.len).min();
        let shared = [shortest, self.fork];
        self.kept.push_back(snapshot);
        let others = self.kept.iter().map(|kept| kept.len).filter(|&len| !shared.contains(&Some(len)));
        let victims: Vec<usize> = others.rev().skip(MOST_RECENT).collect();
        self.kept.retain(|kept| !victims.contains(&kept.len));
    }

    pub(super) fn drop_beyond(&mut self, len: usize) {
        self.kept.retain(|snapshot| snapshot.len <= len);
        self.fork.take_if(|fork| *fork > len);
    }

    /// Drops those beyond `len`, and returns the length of the longest that is left, which counts as used, or else 0.
    pub(super) fn go_back_within(&mut self, len: usize) -> usize {
        self.drop_beyond(len);
        let Some(index) = (0..self.kept.len()).max_by_key(|&index| self.kept[index].len) else { return 0 };
        let longest = self.kept[index].clone();
        let len = longest.len;
        self.kept.remove(index);
        self.kept.push_back(longest);
        len
    }

    pub(super) fn bytes(&self) -> usize {
        self.kept.iter().map(Snapshot::bytes).sum()
    }
}
