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
    /// If present, this says which are kept, and neither their use nor the fork does.
    pub(super) spread: Option<Spread>,
}

/// A rule that keeps snapshots at the places that matter most, and spreads the others over the sequence.
#[derive(Clone)]
pub(crate) struct Spread {
    /// How many are kept; at least 2.
    pub(crate) most: usize,
    /// Lengths that the sequence is likely to be cut back to, the likeliest first. Each holds on to the longest
    /// snapshot within it.
    pub(crate) pins: Vec<usize>,
}

impl Spread {
    /// Which of some ascending lengths to give up: the one whose neighbours are closest, relative to its length. It is
    /// never the longest, and a pinned one only if all others are pinned more strongly.
    fn victim(&self, lens: &[usize]) -> usize {
        let pinned: Vec<usize> = self.pins.iter().filter_map(|&pin| lens.iter().rposition(|&len| len <= pin)).collect();
        let candidates = 0..lens.len() - 1;
        let gap = |index: usize| {
            let before = if index == 0 { 0 } else { lens[index - 1] };
            (lens[index + 1] - before) as f64 / lens[index + 1] as f64
        };
        let unpinned = candidates.clone().filter(|index| !pinned.contains(index));
        let most_crowded = unpinned.min_by(|&a, &b| gap(a).total_cmp(&gap(b)));
        let least_pinned = || candidates.max_by_key(|index| pinned.iter().position(|pinned| pinned == index));
        lens[most_crowded.or_else(least_pinned).expect("there are several")]
    }
}

impl Snapshots {
    /// The length of the longest.
    pub(super) fn longest(&self) -> Option<usize> {
        self.kept.iter().map(|snapshot| snapshot.len).max()
    }

    /// The length of the longest that is no longer than `len`, or else 0.
    pub(super) fn longest_within(&self, len: usize) -> usize {
        self.kept.iter().map(|snapshot| snapshot.len).filter(|&own| own <= len).max().unwrap_or(0)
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
        if let Some(most) = self.spread.as_ref().map(|spread| spread.most) {
            self.kept.push_back(snapshot);
            self.thin_to(most);
            return;
        }
        let shortest = self.kept.iter().map(|kept| kept.len).min();
        let shared = [shortest, self.fork];
        self.kept.push_back(snapshot);
        let others = self.kept.iter().map(|kept| kept.len).filter(|&len| !shared.contains(&Some(len)));
        let victims: Vec<usize> = others.rev().skip(MOST_RECENT).collect();
        self.kept.retain(|kept| !victims.contains(&kept.len));
    }

    /// Gives up all but so many by the spread's rule, if there is one, and tells whether any has gone.
    pub(super) fn thin_to(&mut self, most: usize) -> bool {
        let Some(spread) = &self.spread else { return false };
        let count = self.kept.len();
        while self.kept.len() > most.max(1) {
            let mut lens: Vec<usize> = self.kept.iter().map(|kept| kept.len).collect();
            lens.sort_unstable();
            let victim = spread.victim(&lens);
            self.kept.retain(|kept| kept.len != victim);
        }
        self.kept.len() < count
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_crowded_snapshot_goes_unless_it_is_pinned() {
        let victim = |pins: &[usize]| Spread { most: 4, pins: pins.into() }.victim(&[100, 500, 900, 950, 1000]);
        // Without 950, the gap is 100 of 1000. Without 900 it is 450 of 950, and without 500 it is 800 of 900.
        assert_eq!(victim(&[]), 950);
        assert_eq!(victim(&[960]), 900);
        assert_eq!(victim(&[960, 900]), 500);
        assert_eq!(victim(&[960, 100, 900, 500, 950]), 500);
    }
}
