//! The cache: slots, a policy, and how an event passes through them.

use crate::drafts::Drafts;
use crate::joint::Joint;
use crate::lookup::{Lookup, Split};
use crate::pacing::Pacer;
use crate::requests::{Membership, Requests};
use crate::signals::Signals;
use crate::trace::{Choices, Verdict};
use crate::{
    Allowance, Counts, Error, Event, Geometry, Key, OnMiss, Pacing, Policy, PolicyChoice, PrefillToken, Slots,
};

/// What the router chose for one token in one layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Access<'a> {
    /// The layer.
    pub layer: usize,
    /// Distinct experts, by descending router weight.
    pub experts: &'a [u16],
    /// Their weights, or nothing.
    pub weights: &'a [f32],
    /// The router's score for every expert of the layer, or nothing.
    pub scores: &'a [f32],
    /// The experts that the look-ahead foretells for the next layer with experts, or nothing.
    pub look_ahead: &'a [u16],
    pub(crate) next_uses: &'a [u32],
}

impl<'a> Access<'a> {
    /// An access without weights.
    pub fn new(layer: usize, experts: &'a [u16]) -> Self {
        Self { layer, experts, weights: &[], scores: &[], look_ahead: &[], next_uses: &[] }
    }

    /// The same, with a weight for each expert.
    #[must_use]
    pub fn weighted(self, weights: &'a [f32]) -> Self {
        Self { weights, ..self }
    }

    /// The same, with what [`Input::Scores`](crate::Input::Scores) and [`Input::LookAhead`](crate::Input::LookAhead)
    /// ask for. Either may be empty.
    #[must_use]
    pub fn with_signals(self, scores: &'a [f32], look_ahead: &'a [u16]) -> Self {
        Self { scores, look_ahead, ..self }
    }
}

/// An expert cache in logical time: it decides and counts, and its owner moves the bytes.
pub struct Cache {
    slots: Slots,
    policy: Box<dyn Policy>,
    on_miss: OnMiss,
    pacing: Pacing,
    pacer: Pacer,
    counts: Counts,
    /// The tokens of all steps so far, the current one included.
    decoded: u64,
    /// The ids of the current step's tokens.
    ids: Vec<Option<u32>>,
    drafts: Drafts,
    requests: Requests,
    signals: Signals,
    /// Memory for an event's keys.
    keys: Vec<Key>,
    joint: Joint,
    lookup: Lookup,
    prefetched: Prefetched,
}

impl Cache {
    /// An empty cache with no limit on uploads.
    pub fn new(geometry: Geometry, policy: &PolicyChoice) -> Result<Self, Error> {
        Ok(Self {
            policy: policy.build(&geometry)?,
            prefetched: Prefetched::new(geometry.keys()),
            pacing: Pacing::Unpaced,
            pacer: Pacer::new(&geometry),
            slots: Slots::new(geometry),
            on_miss: OnMiss::Cpu,
            counts: Counts::default(),
            decoded: 0,
            ids: vec![None],
            drafts: Drafts::default(),
            requests: Requests::default(),
            signals: Signals::for_policy(policy),
            keys: Vec::new(),
            joint: Joint::default(),
            lookup: Lookup::default(),
        })
    }

    /// Swaps the policy between two steps, and keeps the contents. On an error the old policy stays.
    pub fn set_policy(&mut self, policy: &PolicyChoice) -> Result<(), Error> {
        let geometry = self.slots.geometry();
        let signals = Signals::for_policy(policy);
        let mut policy = policy.build(geometry)?;
        for key in self.slots.resident() {
            if let Some(pool) = geometry.pool_of(key) {
                policy.adopt(key, pool);
            }
        }
        self.policy = policy;
        self.signals = signals;
        Ok(())
    }

    /// Empties the cache and starts a policy afresh. The counts go on.
    pub fn reset(&mut self, policy: &PolicyChoice) -> Result<(), Error> {
        self.policy = policy.build(self.slots.geometry())?;
        self.signals = Signals::for_policy(policy);
        self.prefetched = Prefetched::new(self.slots.geometry().keys());
        self.pacer = Pacer::new(self.slots.geometry());
        self.slots.clear();
        Ok(())
    }

    /// Limits uploads from the next step on.
    pub fn set_allowance(&mut self, allowance: Allowance) {
        if self.slots.allowance == Allowance::Unlimited {
            self.slots.allowance_left = 0;
        }
        self.slots.allowance = allowance;
    }

    /// Says when in a step its allowance may be spent, from the next step on. A new cache is unpaced.
    pub fn set_pacing(&mut self, pacing: Pacing) {
        self.pacing = pacing;
    }

    /// The pacing in force.
    pub fn pacing(&self) -> Pacing {
        self.pacing
    }

    /// Says which misses a token waits for.
    pub fn set_on_miss(&mut self, on_miss: OnMiss) {
        self.on_miss = on_miss;
    }

    /// The allowance in force.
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

    /// Says which request each token of the next decode step belongs to, or with one number, whose prompt comes next.
    /// It holds until it is said again, and the last number also serves for any further tokens. Until it is first said,
    /// all tokens are of request 0.
    ///
    /// Number requests in the order in which they begin: a number above all before it begins one.
    #[inline]
    pub fn set_requests(&mut self, requests: &[u32]) {
        self.requests.set(requests);
    }

    /// Starts a decode step of one token.
    pub fn begin_token(&mut self, token: Option<u32>) {
        self.begin_step(&[token]);
    }

    /// Starts a decode step of `ids.len()` tokens, and adds the allowance of each. Its layers then go to
    /// [`access_step`](Self::access_step).
    pub fn begin_step(&mut self, ids: &[Option<u32>]) {
        let tokens = ids.len() as u64;
        let carried = self.slots.allowance_left;
        let allowed = self.slots.allowance.refill(carried, tokens, self.slots.geometry().largest_slot());
        self.slots.allowance_left = allowed;
        if self.pacing == Pacing::OverLayers && self.slots.allowance != Allowance::Unlimited {
            self.pacer.begin_step(carried, allowed);
        } else {
            self.pacer.begin_unpaced_step();
        }
        self.decoded += tokens;
        self.ids.clear();
        self.ids.extend_from_slice(ids);
        self.drafts.clear();
        self.requests.begin_step(ids.len());
    }

    /// [`begin_step`](Self::begin_step) for a step in which some tokens are drafts, each of which continues the token
    /// before it. Drafts add their allowance too, since their verdicts are not known yet.
    ///
    /// `is_draft` is parallel to `ids`. A token beyond its end is no draft, and nor is the first token.
    pub fn begin_verifying_step(&mut self, ids: &[Option<u32>], is_draft: &[bool]) {
        self.begin_step(ids);
        self.drafts.mark(ids.len(), is_draft);
    }

    /// Tells the policy what became of the step's tokens. It does nothing if the step had no drafts. A replay calls it
    /// straight after the step's last layer, so a live run must call it before any [`prefill`](Self::prefill).
    ///
    /// `verdicts` is parallel to the step's ids. A draft counts as rejected unless it is [`Verdict::Accepted`] and
    /// the token before it was kept.
    pub fn end_verifying_step(&mut self, verdicts: &[Verdict]) {
        if let Some(verdicts) = self.drafts.settle(verdicts) {
            self.policy.end_verifying_step(verdicts);
        }
    }

    /// Looks one layer's experts up and lets the policy react. Returns the event's own counts;
    /// [`Slots::admissions`] then lists what must be uploaded. The layer and its experts must be the model's.
    #[inline]
    pub fn access(&mut self, access: &Access) -> Counts {
        if self.signals.are_shown() {
            self.signals.clear();
            self.signals.push(self.slots.geometry(), access.layer, access.scores, access.look_ahead);
        }
        self.run_event(access, None)
    }

    /// [`access`](Self::access) for a step of any number of tokens, which are the first of `choices`. It is one event
    /// over the union of their experts, so an expert that several of them chose is one hit or one miss.
    #[inline]
    pub fn access_step(&mut self, layer: usize, choices: &impl Choices) -> Counts {
        match self.ids.len() {
            0 => {
                self.slots.begin_event(&[]);
                Counts::default()
            }
            1 => self.access(
                &Access::new(layer, choices.experts(0, layer))
                    .weighted(choices.weights(0, layer))
                    .with_signals(choices.scores(0, layer), choices.look_ahead(0, layer)),
            ),
            _ => self.access_joint(layer, choices, &[]),
        }
    }

    /// One layer of a joint step. `next_uses` is indexed by expert, or is empty.
    pub(crate) fn access_joint(&mut self, layer: usize, choices: &impl Choices, next_uses: &[u32]) -> Counts {
        if self.signals.are_shown() {
            self.signals.clear();
            for token in 0..self.ids.len() {
                let geometry = self.slots.geometry();
                self.signals.push(geometry, layer, choices.scores(token, layer), choices.look_ahead(token, layer));
            }
        }
        // It is taken out, so that the event can borrow it while the cache changes.
        let mut joint = std::mem::take(&mut self.joint);
        joint.merge(self.slots.geometry(), layer, &self.ids, &self.drafts, choices, next_uses);
        let counts = self.run_event(&joint.union(), Some(&joint));
        self.joint = joint;
        counts
    }

    #[inline]
    fn run_event(&mut self, access: &Access, joint: Option<&Joint>) -> Counts {
        let Access { layer, experts, weights, next_uses, .. } = *access;
        let Self { slots, keys, lookup, signals, requests, .. } = self;
        keys.clear();
        keys.extend(experts.iter().map(|&expert| slots.geometry().key(layer, expert.into())));
        let Split { hits, misses } = lookup.split(keys, slots);
        let bytes = slots.geometry().shape().expert_bytes[layer];
        let mut counts = Counts {
            hits: hits.len() as u64,
            misses: misses.len() as u64,
            hit_bytes: hits.len() as u64 * bytes,
            miss_bytes: misses.len() as u64 * bytes,
            useful_prefetches: self.prefetched.take(hits.iter().copied()),
            ..Counts::default()
        };

        slots.begin_event(&misses[..self.on_miss.awaited(misses.len())]);
        slots.held_back = self.pacer.held_back(layer);
        counts.awaited = slots.awaited.len() as u64;
        if let Some(pool) = slots.geometry().pool_of_layer(layer) {
            let step = self.decoded.saturating_sub(self.ids.len() as u64);
            let token = if let [only] = self.ids[..] { only } else { None };
            let event =
                Event { step, token, layer, pool, keys, hits, misses, weights, next_uses, joint, signals, requests };
            self.policy.decode(&event, slots);
        }

        // Admissions usually follow the misses in order, which spares a search.
        let mut expected = misses.iter();
        for admission in slots.admissions() {
            counts.wasted_prefetches += self.prefetched.take(admission.victim);
            let was_missed = expected.next() == Some(&admission.key) || misses.binary_search(&admission.key).is_ok();
            if !was_missed {
                counts.prefetches += 1;
                self.prefetched.mark(admission.key);
            }
            counts.upload_bytes += slots.bytes(admission.key);
        }
        // An awaited miss that was admitted and lost its slot again within the event still crosses the link only once.
        let was_admitted = |key: Key| slots.contains(key) || slots.admissions().iter().any(|other| other.key == key);
        let to_scratch = slots.awaited.iter().filter(|&&key| !was_admitted(key)).count() as u64;
        counts.uploads = slots.admissions().len() as u64 + to_scratch;
        counts.upload_bytes += to_scratch * bytes;
        self.counts += counts;
        counts
    }

    /// Whether the policy needs the scores or the look-ahead.
    pub(crate) fn shows_signals(&self) -> bool {
        self.signals.are_shown()
    }

    /// The tokens of the current step.
    pub(crate) fn tokens_in_step(&self) -> usize {
        self.ids.len()
    }

    /// The hits of the latest event.
    pub(crate) fn latest_hits(&self) -> &[Key] {
        self.lookup.latest_hits()
    }

    /// Its misses, in ascending order.
    pub(crate) fn latest_misses(&self) -> &[Key] {
        self.lookup.latest_misses()
    }

    /// What it admitted without having missed it.
    pub(crate) fn latest_prefetches(&self) -> impl Iterator<Item = Key> {
        let admitted = self.slots.admissions().iter().map(|admission| admission.key);
        admitted.filter(|key| self.latest_misses().binary_search(key).is_err())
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
        let Membership { request, begins_request } = self.requests.meet(0);
        self.policy.prefill(&PrefillToken { token, keys: &self.keys, request, begins_request });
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
