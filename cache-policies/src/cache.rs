//! The cache: slots, a policy, and the counts.

use std::ops::AddAssign;

use serde::Serialize;

use crate::{Allowance, Error, Event, Geometry, Key, OnMiss, Policy, PolicyChoice, PrefillToken, Slots};

/// What the router chose in one layer of one decode step.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Access<'a> {
    /// The layer.
    pub layer: usize,
    /// Distinct experts, by descending router weight.
    pub experts: &'a [u16],
    /// Their weights, or nothing.
    pub weights: &'a [f32],
    pub(crate) next_uses: &'a [u32],
}

impl<'a> Access<'a> {
    /// An access without weights.
    pub fn new(layer: usize, experts: &'a [u16]) -> Self {
        Self { layer, experts, weights: &[], next_uses: &[] }
    }

    /// The same, with a weight for each expert.
    #[must_use]
    pub fn weighted(self, weights: &'a [f32]) -> Self {
        Self { weights, ..self }
    }
}

/// Totals over decode steps, in logical time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counts {
    /// Experts that were resident when used.
    pub hits: u64,
    /// Experts that were not.
    pub misses: u64,
    /// Admissions, prefetches among them, and awaited misses that were not admitted.
    pub uploads: u64,
    /// Their size.
    pub upload_bytes: u64,
    /// The size of the hits.
    pub hit_bytes: u64,
    /// The size of the misses.
    pub miss_bytes: u64,
    /// Admissions of experts that their event had not missed.
    pub prefetches: u64,
    /// Those that were used before they were evicted.
    pub useful_prefetches: u64,
    /// Those that were evicted unused.
    pub wasted_prefetches: u64,
}

impl Counts {
    /// Hits and misses together.
    pub fn accesses(&self) -> u64 {
        self.hits + self.misses
    }

    /// The share of accesses that missed; 0 if there were none.
    pub fn miss_rate(&self) -> f64 {
        self.misses as f64 / self.accesses().max(1) as f64
    }
}

impl AddAssign for Counts {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.hits += other.hits;
        self.misses += other.misses;
        self.uploads += other.uploads;
        self.upload_bytes += other.upload_bytes;
        self.hit_bytes += other.hit_bytes;
        self.miss_bytes += other.miss_bytes;
        self.prefetches += other.prefetches;
        self.useful_prefetches += other.useful_prefetches;
        self.wasted_prefetches += other.wasted_prefetches;
    }
}

/// An expert cache in logical time: it decides and counts, and its owner moves the bytes.
pub struct Cache {
    slots: Slots,
    policy: Box<dyn Policy>,
    on_miss: OnMiss,
    counts: Counts,
    tokens: u64,
    token: Option<u32>,
    keys: Vec<Key>,
    lookup: Lookup,
    prefetched: Prefetched,
}

impl Cache {
    /// An empty cache with no limit on uploads.
    pub fn new(geometry: Geometry, policy: &PolicyChoice) -> Result<Self, Error> {
        Ok(Self {
            policy: policy.build(&geometry)?,
            prefetched: Prefetched::new(geometry.keys()),
            slots: Slots::new(geometry),
            on_miss: OnMiss::Cpu,
            counts: Counts::default(),
            tokens: 0,
            token: None,
            keys: Vec::new(),
            lookup: Lookup::default(),
        })
    }

    /// Swaps the policy between two tokens, and keeps the contents. On an error the old policy stays.
    pub fn set_policy(&mut self, policy: &PolicyChoice) -> Result<(), Error> {
        let geometry = self.slots.geometry();
        let mut policy = policy.build(geometry)?;
        for key in self.slots.resident() {
            if let Some(pool) = geometry.pool_of(key) {
                policy.adopt(key, pool);
            }
        }
        self.policy = policy;
        Ok(())
    }

    /// Empties the cache and starts a policy afresh. The counts go on.
    pub fn reset(&mut self, policy: &PolicyChoice) -> Result<(), Error> {
        self.policy = policy.build(self.slots.geometry())?;
        self.prefetched = Prefetched::new(self.slots.geometry().keys());
        self.slots.clear();
        Ok(())
    }

    /// Rations uploads from the next token on.
    pub fn set_allowance(&mut self, allowance: Allowance) {
        if self.slots.allowance == Allowance::Unlimited {
            self.slots.credit = 0;
        }
        self.slots.allowance = allowance;
    }

    /// Says which misses a token waits for.
    pub fn set_on_miss(&mut self, on_miss: OnMiss) {
        self.on_miss = on_miss;
    }

    /// The ration in force.
    pub fn allowance(&self) -> Allowance {
        self.slots.allowance
    }

    /// The contents.
    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    /// The totals so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Starts the totals again from zero.
    pub fn clear_counts(&mut self) {
        self.counts = Counts::default();
    }

    /// Starts a decode step.
    pub fn begin_token(&mut self, token: Option<u32>) {
        let largest = self.slots.geometry().pools().iter().map(|pool| pool.slot_bytes).max().unwrap_or(0);
        self.slots.credit = self.slots.allowance.refill(self.slots.credit, largest);
        self.tokens += 1;
        self.token = token;
    }

    /// Looks one layer's experts up and lets the policy react. Returns the event's own counts;
    /// [`Slots::admissions`] then lists what must be uploaded. The layer and its experts must be the model's.
    #[inline]
    pub fn access(&mut self, access: &Access) -> Counts {
        let Self { slots, keys, lookup, .. } = self;
        keys.clear();
        keys.extend(access.experts.iter().map(|&expert| slots.geometry().key(access.layer, expert.into())));
        let (hits, misses) = lookup.split(keys, slots);
        let bytes = slots.geometry().shape().expert_bytes[access.layer];
        let mut counts = Counts { hits: hits.len() as u64, misses: misses.len() as u64, ..Counts::default() };
        (counts.hit_bytes, counts.miss_bytes) = (counts.hits * bytes, counts.misses * bytes);
        counts.useful_prefetches = self.prefetched.take(hits.iter().copied());

        slots.begin_event(&misses[..self.on_miss.awaited(misses.len())]);
        if let Some(pool) = slots.geometry().pool_of_layer(access.layer) {
            let Access { layer, weights, next_uses, .. } = *access;
            let (step, token) = (self.tokens.saturating_sub(1), self.token);
            self.policy.decode(&Event { step, token, layer, pool, keys, hits, misses, weights, next_uses }, slots);
        }

        // Admissions usually follow the misses in order, which spares a search.
        let mut expected = misses.iter();
        for admission in slots.admissions() {
            counts.wasted_prefetches += self.prefetched.take(admission.victim);
            if expected.next() != Some(&admission.key) && !misses.contains(&admission.key) {
                counts.prefetches += 1;
                self.prefetched.mark(admission.key);
            }
            counts.upload_bytes += slots.bytes(admission.key);
        }
        let to_scratch = slots.prepaid.iter().filter(|&&key| !slots.contains(key)).count() as u64;
        counts.uploads = slots.admissions().len() as u64 + to_scratch;
        counts.upload_bytes += to_scratch * bytes;
        self.counts += counts;
        counts
    }

    /// Shows the policy a prompt token: its id, and its experts layer by layer.
    pub fn prefill<'a>(&mut self, token: Option<u32>, layers: impl IntoIterator<Item = &'a [u16]>) {
        let geometry = self.slots.geometry();
        self.keys.clear();
        for (layer, experts) in layers.into_iter().enumerate() {
            if geometry.pool_of_layer(layer).is_some() {
                self.keys.extend(experts.iter().map(|&expert| geometry.key(layer, expert.into())));
            }
        }
        self.policy.prefill(&PrefillToken { token, keys: &self.keys });
    }
}

/// Memory for telling an event's hits from its misses.
#[derive(Default)]
pub(crate) struct Lookup {
    hits: Vec<Key>,
    unsorted: Vec<Key>,
    misses: Vec<Key>,
}

impl Lookup {
    /// Hits in listed order and misses in ascending order. Residence and order are both coin tosses to a branch
    /// predictor, so each key is written to both lists, and a miss's place is the number of misses below it.
    #[inline]
    pub(crate) fn split(&mut self, keys: &[Key], slots: &Slots) -> (&[Key], &[Key]) {
        let room = keys.len();
        if self.hits.len() < room {
            [&mut self.hits, &mut self.unsorted, &mut self.misses]
                .into_iter()
                .for_each(|list| list.resize(room, Key(0)));
        }
        let [hits, unsorted, misses] =
            [&mut self.hits, &mut self.unsorted, &mut self.misses].map(|list| &mut list[..room]);
        let (mut found, is_resident) = (0, slots.residence());
        for (seen, &key) in keys.iter().enumerate() {
            (hits[found], unsorted[seen - found]) = (key, key);
            found += usize::from(is_resident(key));
        }
        let unsorted = &unsorted[..keys.len() - found];
        for &key in unsorted {
            misses[unsorted.iter().filter(|&&other| other < key).count()] = key;
        }
        (&hits[..found], &misses[..unsorted.len()])
    }
}

/// Prefetched experts that have been neither used nor evicted.
struct Prefetched {
    waiting: Vec<bool>,
    count: u64,
}

impl Prefetched {
    fn new(keys: usize) -> Self {
        Self { waiting: vec![false; keys], count: 0 }
    }

    fn mark(&mut self, key: Key) {
        self.waiting[key.index()] = true;
        self.count += 1;
    }

    /// Unmarks keys, and returns how many were marked.
    #[inline]
    fn take(&mut self, keys: impl IntoIterator<Item = Key>) -> u64 {
        if self.count == 0 {
            return 0;
        }
        let taken = keys.into_iter().map(|key| u64::from(std::mem::take(&mut self.waiting[key.index()]))).sum();
        self.count -= taken;
        taken
    }
}
