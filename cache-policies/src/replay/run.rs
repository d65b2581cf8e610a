//! One replay's cache, and how a trace's steps and controls reach it.

use std::ops::Range;

use super::Replayer;
use super::future::Future;
use super::ram::RamRun;
use super::shares::Shares;
use crate::timing::Tiers;
use crate::trace::{Choices, Control, Numbering, Row, Trace, Verdict};
use crate::{Access, Cache, Counts, Error, Geometry, Input, PolicyChoice, RamCounts, Registry};

/// An event that the caches have just played.
pub(super) struct Played<'a> {
    pub(super) layer: usize,
    /// The device cache's. They are zero if it had no event for the layer.
    pub(super) counts: Counts,
    /// The device cache, whose slots list the admissions and awaited misses of its latest event.
    pub(super) cache: &'a Cache,
    /// Only in a replay with a RAM cache.
    pub(super) ram: Option<RamPlayed<'a>>,
}

pub(super) struct RamPlayed<'a> {
    /// They are zero if the layer's experts are not on disk.
    pub(super) counts: RamCounts,
    pub(super) tiers: Tiers<'a>,
}

/// One replay in progress.
pub(super) struct Run<'a> {
    replayer: &'a Replayer<'a>,
    cache: Cache,
    policy: PolicyChoice,
    /// Only for a policy that needs it.
    future: Option<&'a Future>,
    ram: Option<RamRun<'a>>,
    numbering: Numbering,
    /// Memory for an event's scores.
    scores: Vec<f32>,
    /// Memory for an event's weights.
    weights: Vec<f32>,
    /// Memory for an event's next uses.
    next_uses: Vec<u32>,
}

impl<'a> Run<'a> {
    pub(super) fn new(replayer: &'a Replayer<'a>, policy: PolicyChoice, geometry: Geometry) -> Result<Self, Error> {
        let header = replayer.trace.header();
        let policy = replayer.equip(policy)?;
        replayer.check_laid_out(&geometry)?;
        if replayer.settings.machine.is_some_and(|machine| !machine.has_gpu) && geometry.slots() > 0 {
            let problem = "the machine has no GPU to hold it; replay RAM alone, with `--sizes 0 --ram-sizes LIST`";
            return Err(Error::Size { size: format!("{} slots", geometry.slots()), problem: problem.to_owned() });
        }
        let future = replayer.future_for(&policy);
        let ram = replayer.settings.ram.as_ref().map(|ram| RamRun::new(replayer, ram, &geometry)).transpose()?;
        let mut cache = Cache::new(geometry, &policy)?;
        cache.set_on_miss(replayer.settings.on_miss.unwrap_or(header.on_miss));
        cache.set_pacing(replayer.settings.pacing.unwrap_or(header.pacing));
        let mut run = Self {
            replayer,
            cache,
            policy,
            future,
            ram,
            numbering: Numbering::new(replayer.trace),
            scores: Vec::new(),
            weights: Vec::new(),
            next_uses: Vec::new(),
        };
        run.control(&Control::Allowance(header.allowance), None)?;
        Ok(run)
    }

    /// Does to the cache what the recorded run did. A swap of policy is followed only with `swaps` to look it up in.
    pub(super) fn control(&mut self, control: &Control, swaps: Option<&Registry>) -> Result<(), Error> {
        match control {
            Control::Allowance(recorded) => {
                // A policy that sees the future is a bound, and is not held to an allowance.
                if self.future.is_none() {
                    self.cache.set_allowance(self.replayer.settings.allowance.unwrap_or(*recorded));
                }
            }
            Control::Policy(name) => {
                if let Some(registry) = swaps {
                    self.policy = self.replayer.equip(registry.resolve(name)?)?;
                    self.policy.check_without(Input::Future)?;
                    self.cache.set_policy(&self.policy)?;
                }
            }
            Control::Reset => {
                self.cache.reset(&self.policy)?;
                if let Some(ram) = &mut self.ram {
                    ram.cache.cache_mut().reset(&ram.policy)?;
                }
            }
        }
        Ok(())
    }

    /// The device cache, and then any RAM cache.
    fn caches(&mut self) -> impl Iterator<Item = &mut Cache> {
        std::iter::once(&mut self.cache).chain(self.ram.as_mut().map(|ram| ram.cache.cache_mut()))
    }

    pub(super) fn prefill(&mut self, row: Row) {
        let request = self.numbering.next(row.request);
        for cache in self.caches() {
            cache.set_requests(&[request]);
            cache.prefill(row.token, row.experts());
        }
    }

    /// A faster [`decode_step`](Self::decode_step) for one token and no RAM cache, which returns the sum of the events.
    pub(super) fn decode_token(&mut self, row: Row, mut on_event: impl FnMut(Played)) -> Counts {
        let trace = self.replayer.trace;
        let mut sum = Counts::default();
        let needs_signals = self.cache.shows_signals();
        self.cache.set_requests(&[self.numbering.next(row.request)]);
        self.cache.begin_token(row.token);
        for (layer, place) in row.places().enumerate() {
            if place.is_empty() || trace.header().shape.pools[layer].is_none() {
                continue;
            }
            self.weights.clear();
            self.weights.extend(trace.weights_at(place.clone()));
            if let Some(future) = self.future {
                self.next_uses.clear();
                self.next_uses.extend(place.clone().map(|access| future.tokens_to_next_use(access)));
            }
            let experts = &trace.accesses()[place];
            let mut access =
                Access { weights: &self.weights, next_uses: &self.next_uses, ..Access::new(layer, experts) };
            if needs_signals {
                self.scores.clear();
                self.scores.extend(row.scores_in(layer));
                access = access.with_signals(&self.scores, row.look_ahead_in(layer));
            }
            let counts = self.cache.access(&access);
            sum += counts;
            on_event(Played { layer, counts, cache: &self.cache, ram: None });
        }
        sum
    }

    /// Plays the trace's `number`th decode step, of any number of tokens, through both caches. Shows each event to
    /// `on_event`, and returns each token's share of them.
    pub(super) fn decode_step(
        &mut self,
        rows: Range<usize>,
        number: usize,
        mut on_event: impl FnMut(Played),
    ) -> Shares {
        let trace = self.replayer.trace;
        let shape = &trace.header().shape;
        let ids: Vec<Option<u32>> = rows.clone().map(|row| trace.row(row).token).collect();
        let verdicts: Vec<Verdict> = rows.clone().map(|row| trace.row(row).verdict).collect();
        let is_draft: Vec<bool> = verdicts.iter().map(|verdict| verdict.is_draft()).collect();
        let requests: Vec<u32> = rows.clone().map(|row| self.numbering.next(trace.row(row).request)).collect();
        let mut step = Step::new(trace, rows);
        let mut policies = std::iter::once(&self.policy).chain(self.ram.as_ref().map(|ram| &ram.policy));
        if policies.any(|policy| policy.kind().needs(Input::Scores)) {
            step.decode_scores();
        }
        let mut shares = Shares::new(ids.len(), self.cache.slots().geometry());
        for cache in self.caches() {
            cache.set_requests(&requests);
            cache.begin_verifying_step(&ids, &is_draft);
        }
        for layer in 0..shape.layers() {
            let is_cached = shape.pools[layer].is_some();
            let is_on_disk = self.ram.as_ref().is_some_and(|ram| ram.serves(layer));
            if !(is_cached || is_on_disk) || step.accesses(layer).next().is_none() {
                continue;
            }
            let leader = (number + layer) % ids.len();
            let mut counts = Counts::default();
            if is_cached {
                shares.charge_lookups(leader, layer, &step, self.cache.slots());
                counts = self.access_device(layer, &step);
                shares.charge_uploads(leader, counts);
            }
            let ram_counts = if is_on_disk { self.access_ram(layer, &step) } else { RamCounts::default() };
            shares.ram_by_token[leader] += ram_counts;

            let device = is_cached.then_some(&self.cache);
            let tiers = self.ram.as_ref().map(|ram| Tiers { device, ram: &ram.cache });
            let ram = tiers.map(|tiers| RamPlayed { counts: ram_counts, tiers });
            on_event(Played { layer, counts, cache: &self.cache, ram });
        }
        for cache in self.caches() {
            cache.end_verifying_step(&verdicts);
        }
        shares
    }

    fn access_device(&mut self, layer: usize, step: &Step) -> Counts {
        let Some(future) = self.future else { return self.cache.access_step(layer, step) };
        step.find_next_uses(layer, future, &mut self.next_uses);
        self.cache.access_joint(layer, step, &self.next_uses)
    }

    /// It comes after any event of the device cache for the same layer.
    fn access_ram(&mut self, layer: usize, step: &Step) -> RamCounts {
        let Some(ram) = &mut self.ram else { return RamCounts::default() };
        let Some(future) = ram.future else {
            let is_cached = self.replayer.trace.header().shape.pools[layer].is_some();
            return ram.cache.access_step(layer, step, is_cached.then_some(&self.cache));
        };
        step.find_next_uses(layer, future, &mut self.next_uses);
        ram.cache.access_foreseen(layer, step, &self.next_uses)
    }
}

/// The rows of a decode step, in the form that a live run gives the cache.
struct Step<'a> {
    trace: &'a Trace,
    rows: Range<usize>,
    /// By token and then by layer, where the experts stand in [`Trace::accesses`].
    places: Vec<Range<usize>>,
    /// The weights of the step's accesses, or none.
    weights: Vec<f32>,
    /// Parallel to `places`, or empty until they are decoded.
    scores: Vec<Vec<f32>>,
}

impl<'a> Step<'a> {
    fn new(trace: &'a Trace, rows: Range<usize>) -> Self {
        let places: Vec<Range<usize>> = rows.clone().flat_map(|row| trace.row(row).places()).collect();
        let accesses = places[0].start..places[places.len() - 1].end;
        Self { trace, rows, weights: trace.weights_at(accesses).collect(), places, scores: Vec::new() }
    }

    fn decode_scores(&mut self) {
        let layers = self.rows.clone().flat_map(|row| self.trace.row(row).scores());
        self.scores = layers.map(Iterator::collect).collect();
    }

    /// Where all tokens' experts of a layer stand in [`Trace::accesses`].
    fn accesses(&self, layer: usize) -> impl Iterator<Item = usize> {
        (0..self.rows.len()).flat_map(move |token| self.place(token, layer))
    }

    /// Sets the entries of `by_expert` that belong to the step's experts in a layer.
    fn find_next_uses(&self, layer: usize, future: &Future, by_expert: &mut Vec<u32>) {
        by_expert.resize(self.trace.header().shape.experts, u32::MAX);
        for access in self.accesses(layer) {
            by_expert[usize::from(self.trace.accesses()[access])] = future.tokens_to_next_use(access);
        }
    }

    fn place(&self, token: usize, layer: usize) -> Range<usize> {
        self.places[token * self.trace.header().shape.layers() + layer].clone()
    }
}

impl Choices for Step<'_> {
    fn experts(&self, token: usize, layer: usize) -> &[u16] {
        &self.trace.accesses()[self.place(token, layer)]
    }

    fn weights(&self, token: usize, layer: usize) -> &[f32] {
        let first_access = self.places[0].start;
        let place = self.place(token, layer);
        self.weights.get(place.start - first_access..place.end - first_access).unwrap_or_default()
    }

    fn scores(&self, token: usize, layer: usize) -> &[f32] {
        self.scores.get(token * self.trace.header().shape.layers() + layer).map_or(&[], Vec::as_slice)
    }

    fn look_ahead(&self, token: usize, layer: usize) -> &[u16] {
        self.trace.row(self.rows.start + token).look_ahead_in(layer)
    }
}
