//! The routing of recent tokens, indexed by token id.
//!
//! The tokens of a joint step take consecutive positions. A policy is not told their sequences, so the token before one
//! is taken to be that which has its place a step earlier, and likewise the token after it. That is exact while the
//! same requests decode side by side.

use crate::{Geometry, Key};

const MOST_BYTES: usize = 16 << 20;
const MOST_TOKENS: usize = 1 << 15;
const BUCKETS: usize = 1 << 16;
/// Earlier occurrences of a token that are looked at.
const SEARCHED: usize = 48;
const UNUSED: u16 = u16::MAX;

#[derive(Clone, Copy, Default)]
struct Entry {
    token: Option<u32>,
    /// The last position before it with a token of the same bucket.
    earlier: u64,
    /// The tokens of its step: how far it is from the token before it, and from the one after.
    stride: u64,
}

/// A ring of bounded size. Positions count from 1.
pub(super) struct History {
    top_k: usize,
    row_len: usize,
    experts_per_layer: usize,
    entries: Vec<Entry>,
    experts: Vec<u16>,
    /// For each bucket of token ids, the last position with one of them.
    latest: Vec<u64>,
    /// The position of the current step's first token.
    step_start: u64,
    /// The position of its last.
    now: u64,
}

impl History {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let (top_k, experts_per_layer) = (geometry.shape().top_k, geometry.shape().experts);
        let row_len = geometry.shape().layers() * top_k;
        let capacity = 1 << (MOST_BYTES / size_of::<u16>() / row_len.max(1)).clamp(2, MOST_TOKENS).ilog2();
        let entries = vec![Entry::default(); capacity];
        Self {
            top_k,
            row_len,
            experts_per_layer,
            entries,
            experts: vec![0; capacity * row_len],
            latest: vec![0; BUCKETS],
            step_start: 0,
            now: 0,
        }
    }

    fn index(&self, position: u64) -> usize {
        position as usize & (self.entries.len() - 1)
    }

    fn entry(&self, position: u64) -> Option<&Entry> {
        (position > 0 && self.now - position < self.entries.len() as u64).then(|| &self.entries[self.index(position)])
    }

    /// The tokens that came before the one at a position and are still held, the latest first.
    pub(super) fn before(&self, position: u64) -> impl Iterator<Item = u64> {
        let previous = |&position: &u64| {
            let previous = position.checked_sub(self.entry(position)?.stride)?;
            self.entry(previous).map(|_| previous)
        };
        std::iter::successors(previous(&position), previous)
    }

    /// The token that came after the one at a position of an earlier step.
    pub(super) fn after(&self, position: u64) -> u64 {
        self.now.min(position + self.entries[self.index(position)].stride)
    }

    /// Adds a step's tokens, without their experts, and returns the position of the first.
    pub(super) fn begin_step(&mut self, ids: impl ExactSizeIterator<Item = Option<u32>>) -> u64 {
        let stride = ids.len() as u64;
        self.step_start = self.now + 1;
        for token in ids {
            self.now += 1;
            let earlier = match token {
                Some(id) => std::mem::replace(&mut self.latest[id as usize % BUCKETS], self.now),
                None => 0,
            };
            let index = self.index(self.now);
            self.entries[index] = Entry { token, earlier, stride };
            self.experts[index * self.row_len..][..self.row_len].fill(UNUSED);
        }
        self.step_start
    }

    /// Notes the experts of the token at a position, in one layer.
    pub(super) fn record(&mut self, position: u64, layer: usize, keys: &[Key]) {
        let start = self.index(position) * self.row_len + layer * self.top_k;
        let first_key = layer * self.experts_per_layer;
        for (expert, key) in self.experts[start..][..self.top_k].iter_mut().zip(keys) {
            *expert = (key.index() - first_key) as u16;
        }
    }

    /// The experts of one layer at a position that is still held. An id beyond the last is padding.
    pub(super) fn experts(&self, position: u64, layer: usize) -> &[u16] {
        &self.experts[self.index(position) * self.row_len + layer * self.top_k..][..self.top_k]
    }

    /// Where earlier steps had the same id as the token at a position of the current step, the latest first.
    pub(super) fn occurrences(&self, position: u64) -> impl Iterator<Item = u64> {
        let same_bucket = std::iter::successors(Some(position), |&later| Some(self.entry(later)?.earlier));
        let in_earlier_steps = same_bucket.skip_while(|&other| other >= self.step_start);
        in_earlier_steps.take(SEARCHED).filter(move |&other| self.have_same_id(position, other))
    }

    /// How many of the tokens before two positions are the same, up to `longest`.
    pub(super) fn common_context(&self, one: u64, other: u64, longest: usize) -> usize {
        let pairs = self.before(one).zip(self.before(other));
        pairs.take(longest).take_while(|&(one, other)| self.have_same_id(one, other)).count()
    }

    fn have_same_id(&self, one: u64, other: u64) -> bool {
        let id_at = |position| self.entry(position).and_then(|entry| entry.token);
        id_at(one).is_some() && id_at(one) == id_at(other)
    }
}
