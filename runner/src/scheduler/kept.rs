//! Conversations in RAM, and the limit on that RAM.
//!
//! Who makes way is decided as in GreedyDual-Size (Cao and Irani, 1997). A conversation's *worth* is the tokens that it
//! spares for each byte that it takes. Its priority is that, on top of the priority of the last one to go before it was
//! last used. With KV caches alone all have the same worth, and the oldest goes. With snapshots of tens of MiB, short
//! side requests go long before a conversation that is dear to compute again.

use super::Scheduler;
use super::reuse::is_nearly_all;
use crate::prompt::shared_len;
use crate::{SavedSequence, Sequence};

/// Every new request is compared with all of them, however short they are.
const MOST_CONVERSATIONS: usize = 1024;
/// A conversation that has to make way first tries with so few snapshots: its longest, and the two that matter most.
const LAST_SNAPSHOTS: usize = 3;

struct Entry {
    saved: SavedSequence,
    priority: f64,
}

#[derive(Default)]
pub(super) struct Kept {
    /// The one that was used longest ago comes first.
    entries: Vec<Entry>,
    bytes: u64,
    /// The priority of the last one to go.
    floor: f64,
}

fn worth(tokens: usize, bytes: usize) -> f64 {
    tokens as f64 / bytes as f64
}

impl Kept {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &SavedSequence> {
        self.entries.iter().map(|entry| &entry.saved)
    }

    /// Adds a conversation, in place of those that it has nearly all of.
    pub(super) fn add(&mut self, new: SavedSequence) {
        for index in (0..self.entries.len()).rev() {
            let old = self.entries[index].saved.tokens();
            if is_nearly_all(new.resumable(shared_len(new.tokens(), old)), old.len()) {
                self.take(index);
            }
        }
        self.put_back(new);
    }

    pub(super) fn take(&mut self, index: usize) -> SavedSequence {
        let Entry { saved, .. } = self.entries.remove(index);
        self.bytes -= saved.bytes() as u64;
        saved
    }

    /// Adds a conversation as the one that was used last.
    pub(super) fn put_back(&mut self, saved: SavedSequence) {
        self.bytes += saved.bytes() as u64;
        let priority = self.floor + worth(saved.tokens().len(), saved.bytes());
        self.entries.push(Entry { saved, priority });
    }

    /// The next to make way. One that could never fit in the budget goes before it has pushed the others out.
    fn victim(&self, budget: u64) -> Option<usize> {
        let too_large = self.entries.iter().position(|entry| entry.saved.bytes() as u64 > budget);
        let by_priority = |a: &usize, b: &usize| self.entries[*a].priority.total_cmp(&self.entries[*b].priority);
        too_large.or_else(|| (0..self.entries.len()).min_by(by_priority))
    }

    fn thin_or_drop(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        let bytes_before = entry.saved.bytes();
        if entry.saved.thin_snapshots_to(LAST_SNAPSHOTS) {
            self.bytes -= (bytes_before - entry.saved.bytes()) as u64;
            return;
        }
        let lowest = self.entries.iter().map(|entry| entry.priority).fold(f64::MAX, f64::min);
        self.floor = self.floor.max(lowest);
        self.take(index);
    }
}

impl Scheduler {
    /// The RAM that the snapshots of sequences on the devices take.
    pub(super) fn live_snapshot_bytes(&self) -> u64 {
        let running = self.requests.iter().filter_map(|request| request.sequence());
        running.chain(&self.idle).map(|sequence| sequence.snapshot_bytes() as u64).sum()
    }

    /// Brings the RAM that conversations take within its budget, or else leaves none in RAM.
    pub(super) fn trim_kept(&mut self) {
        let budget = self.engine.plan().cache_ram_bytes();
        while (self.cache_ram_bytes() > budget || self.kept.entries.len() > MOST_CONVERSATIONS)
            && let Some(victim) = self.kept.victim(budget)
        {
            let saved = &self.kept.entries[victim].saved;
            let victim_s_worth = worth(saved.tokens().len(), saved.bytes());
            // An idle one has been used more lately, so it goes instead only if it is worth much less.
            let is_worth_less =
                |idle: &Sequence| worth(idle.tokens().len(), idle.snapshot_bytes()) < victim_s_worth / 2.0;
            match self.idle.iter().position(is_worth_less) {
                Some(index) => drop(self.idle.remove(index)),
                None => self.kept.thin_or_drop(victim),
            }
        }
    }

    /// Whether there is RAM to keep an idle sequence in.
    pub(super) fn can_keep(&self, sequence: &Sequence) -> bool {
        let plan = self.engine.plan();
        plan.saved_bytes(sequence.tokens().len()) <= plan.cache_ram_bytes()
    }

    /// Copies an idle sequence to RAM, if there is RAM for it. One that cannot be copied is only computed again.
    pub(super) fn keep(&mut self, sequence: &mut Sequence) {
        let len = sequence.resumable(usize::MAX);
        if len == 0 || !self.can_keep(sequence) {
            return;
        }
        match self.engine.runner.save_start(sequence, len) {
            Ok(saved) => self.kept.add(saved),
            Err(cause) => tracing::warn!("a conversation of {len} tokens cannot be kept: {cause}"),
        }
    }
}
