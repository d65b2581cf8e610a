//! Conversations in RAM, and the limit on that RAM.

use std::collections::VecDeque;

use super::Scheduler;
use super::reuse::is_nearly_all;
use crate::prompt::shared_len;
use crate::{SavedSequence, Sequence};

/// Every new request is compared with all of them, however short they are.
const MOST_CONVERSATIONS: usize = 1024;

#[derive(Default)]
pub(super) struct Kept {
    /// The one that was used longest ago comes first.
    conversations: VecDeque<SavedSequence>,
    bytes: u64,
}

impl Kept {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &SavedSequence> {
        self.conversations.iter()
    }

    /// Adds a conversation, in place of those that it has nearly all of.
    pub(super) fn add(&mut self, new: SavedSequence) {
        for index in (0..self.conversations.len()).rev() {
            let old = self.conversations[index].tokens();
            if is_nearly_all(new.resumable(shared_len(new.tokens(), old)), old.len()) {
                self.take(index);
            }
        }
        self.put_back(new);
    }

    pub(super) fn take(&mut self, index: usize) -> SavedSequence {
        let taken = self.conversations.remove(index).expect("the index is that of a kept conversation");
        self.bytes -= taken.bytes() as u64;
        taken
    }

    /// Adds a conversation as the one that was used last.
    pub(super) fn put_back(&mut self, conversation: SavedSequence) {
        self.bytes += conversation.bytes() as u64;
        self.conversations.push_back(conversation);
    }

    /// Drops the oldest until the rest fit in so many bytes. One that is too large on its own goes first.
    fn shrink_to(&mut self, most_bytes: u64) {
        if self.conversations.back().is_some_and(|latest| latest.bytes() as u64 > most_bytes) {
            self.take(self.conversations.len() - 1);
        }
        while self.bytes > most_bytes || self.conversations.len() > MOST_CONVERSATIONS {
            self.take(0);
        }
    }
}

impl Scheduler {
    /// The RAM that the snapshots of sequences on the devices take.
    pub(super) fn live_snapshot_bytes(&self) -> u64 {
        let running = self.requests.iter().filter_map(|request| request.sequence());
        running.chain(&self.idle).map(|sequence| sequence.snapshot_bytes() as u64).sum()
    }

    pub(super) fn trim_kept(&mut self) {
        let budget = self.engine.plan().cache_ram_bytes();
        self.kept.shrink_to(budget.saturating_sub(self.live_snapshot_bytes()));
    }

    /// Copies an idle sequence to RAM, if there is RAM for it. One that cannot be copied is only computed again.
    pub(super) fn keep(&mut self, sequence: &mut Sequence) {
        let len = sequence.resumable(usize::MAX);
        let plan = self.engine.plan();
        if len == 0 || plan.saved_bytes(len) > plan.cache_ram_bytes() {
            return;
        }
        match self.engine.runner.save_start(sequence, len) {
            Ok(saved) => self.kept.add(saved),
            Err(cause) => tracing::warn!("a conversation of {len} tokens cannot be kept: {cause}"),
        }
    }
}
