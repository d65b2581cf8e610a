//! The routing of recent tokens, indexed by token id.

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
}

/// A ring of bounded size. Positions count from 1.
pub(super) struct History {
    top_k: usize,
    row_len: usize,
    experts_per_layer: usize,
    entries: Vec<Entry>,
    experts: Vec<u16>,
    latest: Vec<u64>,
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
            now: 0,
        }
    }

    fn index(&self, position: u64) -> usize {
        position as usize & (self.entries.len() - 1)
    }

    fn entry(&self, position: u64) -> Option<&Entry> {
        (position > 0 && self.now - position < self.entries.len() as u64).then(|| &self.entries[self.index(position)])
    }

    /// The positions of the latest tokens, the latest first.
    pub(super) fn before_now(&self, count: u64) -> impl Iterator<Item = u64> {
        (self.now.saturating_sub(count)..self.now).rev().filter(|&position| self.entry(position).is_some())
    }

    pub(super) fn begin(&mut self, token: Option<u32>) {
        self.now += 1;
        let index = self.index(self.now);
        let earlier = token.map_or(0, |token| std::mem::replace(&mut self.latest[token as usize % BUCKETS], self.now));
        self.entries[index] = Entry { token, earlier };
        self.experts[index * self.row_len..][..self.row_len].fill(UNUSED);
    }

    /// Notes the current token's experts in one layer.
    pub(super) fn record(&mut self, layer: usize, keys: &[Key]) {
        let start = self.index(self.now) * self.row_len + layer * self.top_k;
        let first = layer * self.experts_per_layer;
        self.experts[start..][..self.top_k]
            .iter_mut()
            .zip(keys)
            .for_each(|(expert, key)| *expert = (key.index() - first) as u16);
    }

    /// The experts of one layer at a position that is still held. An id beyond the last is padding.
    pub(super) fn experts(&self, position: u64, layer: usize) -> &[u16] {
        &self.experts[self.index(position) * self.row_len + layer * self.top_k..][..self.top_k]
    }

    /// Earlier occurrences of the current token, the latest first, each with how many tokens before it match too.
    pub(super) fn occurrences(&self, longest: u64) -> impl Iterator<Item = (u64, usize)> {
        let token = |position| self.entry(position).and_then(|entry| entry.token);
        let chain = std::iter::successors(Some(self.now), |&position| Some(self.entry(position)?.earlier));
        let agree = move |position: u64, back: u64| {
            token(position.saturating_sub(back)).is_some_and(|id| Some(id) == token(self.now - back))
        };
        let found = chain.skip(1).take(SEARCHED).filter(move |&position| agree(position, 0));
        found.map(move |position| (position, (1..=longest).take_while(|&back| agree(position, back)).count()))
    }
}
