//! The cache: slots, a policy, and the counts.

use crate::{Admission, Allowance, Error, Event, Geometry, Key, OnMiss, Policy, PolicyChoice, PrefillToken, Slots};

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
}

impl<'a> Access<'a> {
    /// An access without weights.
    pub fn new(layer: usize, experts: &'a [u16]) -> Self {
        Self { layer, experts, weights: &[] }
    }

    /// The same, with a weight for each expert.
    #[must_use]
    pub fn weighted(self, weights: &'a [f32]) -> Self {
        Self { weights, ..self }
    }
}

/// Totals over decode steps, in logical time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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
}

/// An expert cache in logical time: it decides and counts, and its owner moves the bytes.
pub struct Cache {
    slots: Slots,
    policy: Box<dyn Policy>,
    allowance: Allowance,
    on_miss: OnMiss,
    counts: Counts,
    tokens: u64,
    token: Option<u32>,
    keys: Vec<Key>,
    hits: Vec<Key>,
    misses: Vec<Key>,
}

impl Cache {
    /// An empty cache with no limit on uploads.
    pub fn new(geometry: Geometry, policy: &PolicyChoice) -> Result<Self, Error> {
        Ok(Self {
            policy: policy.build(&geometry)?,
            slots: Slots::new(geometry),
            allowance: Allowance::Unlimited,
            on_miss: OnMiss::Cpu,
            counts: Counts::default(),
            tokens: 0,
            token: None,
            keys: Vec::new(),
            hits: Vec::new(),
            misses: Vec::new(),
        })
    }

    /// Swaps the policy between two tokens, and keeps the contents. On an error the old policy stays.
    pub fn set_policy(&mut self, policy: &PolicyChoice) -> Result<(), Error> {
        let geometry = self.slots.geometry();
        self.policy = policy.build(geometry)?;
        for key in self.slots.resident() {
            if let Some(pool) = geometry.pool_of(key) {
                self.policy.adopt(key, pool);
            }
        }
        Ok(())
    }

    /// Empties the cache and starts a policy afresh. The counts go on.
    pub fn reset(&mut self, policy: &PolicyChoice) -> Result<(), Error> {
        self.policy = policy.build(self.slots.geometry())?;
        self.slots = Slots::new(self.slots.geometry().clone());
        Ok(())
    }

    /// Rations uploads from the next token on.
    pub fn set_allowance(&mut self, allowance: Allowance) {
        if self.allowance == Allowance::Unlimited {
            self.slots.credit = 0;
        }
        self.allowance = allowance;
    }

    /// Says which misses a token waits for.
    pub fn set_on_miss(&mut self, on_miss: OnMiss) {
        self.on_miss = on_miss;
    }

    /// The ration in force.
    pub fn allowance(&self) -> Allowance {
        self.allowance
    }

    /// The contents.
    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    /// The totals so far.
    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Starts a decode step.
    pub fn begin_token(&mut self, token: Option<u32>) {
        let largest = self.slots.geometry().pools().iter().map(|pool| pool.slot_bytes).max().unwrap_or(0);
        self.slots.credit = self.allowance.refill(self.slots.credit, largest);
        self.tokens += 1;
        self.token = token;
    }

    /// Looks one layer's experts up, lets the policy react, and returns what must now be uploaded, in order.
    pub fn access(&mut self, access: &Access) -> &[Admission] {
        let Self { slots, keys, hits, misses, counts, .. } = self;
        slots.admissions.clear();
        let Some(pool) = slots.geometry().pool_of_layer(access.layer) else {
            counts.misses += access.experts.len() as u64;
            let awaited = self.on_miss.awaited(access.experts.len()) as u64;
            counts.uploads += awaited;
            counts.upload_bytes += awaited * slots.geometry().shape().expert_bytes[access.layer];
            return &slots.admissions;
        };
        keys.clear();
        keys.extend(access.experts.iter().map(|&expert| slots.geometry().key(access.layer, expert.into())));
        let (hits, misses) = split_by_residence(keys, slots, hits, misses);
        counts.hits += hits.len() as u64;
        counts.misses += misses.len() as u64;

        slots.prepaid.clear();
        slots.prepaid.extend_from_slice(&misses[..self.on_miss.awaited(misses.len())]);
        let (step, token) = (self.tokens.saturating_sub(1), self.token);
        let event = Event { step, token, layer: access.layer, pool, keys, hits, misses, weights: access.weights };
        self.policy.decode(&event, slots);

        let to_scratch = slots.prepaid.iter().copied().filter(|&key| !slots.contains(key));
        for key in slots.admissions.iter().map(|admission| admission.key).chain(to_scratch) {
            counts.uploads += 1;
            counts.upload_bytes += slots.bytes(key);
        }
        &slots.admissions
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

/// Hits in listed order and misses in ascending order. Residence is a coin toss to a branch predictor, so each key
/// is written to both lists and only one length advances.
fn split_by_residence<'a>(
    keys: &[Key],
    slots: &Slots,
    hits: &'a mut Vec<Key>,
    misses: &'a mut Vec<Key>,
) -> (&'a [Key], &'a [Key]) {
    hits.resize(keys.len(), Key(0));
    misses.resize(keys.len(), Key(0));
    let mut found = 0;
    for (seen, &key) in keys.iter().enumerate() {
        (hits[found], misses[seen - found]) = (key, key);
        found += usize::from(slots.contains(key));
    }
    let misses = &mut misses[..keys.len() - found];
    misses.sort_unstable();
    (&hits[..found], misses)
}
