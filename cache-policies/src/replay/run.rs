//! One replay's cache, and how a trace's steps and controls reach it.

use std::ops::Range;

use super::Replayer;
use super::future::Future;
use super::shares::Shares;
use crate::trace::{Choices, Control, Numbering, Row, Trace, Verdict};
use crate::{Access, Cache, Counts, Error, Geometry, Input, Key, PolicyChoice, Registry};

/// An event that the cache has just played.
pub(super) struct Played<'a> {
    pub(super) layer: usize,
    /// The experts that were resident when it looked them up.
    pub(super) hits: &'a [Key],
    pub(super) counts: Counts,
    /// The cache after the event, whose slots list the event's admissions and awaited misses.
    pub(super) cache: &'a Cache,
}

/// One replay in progress.
pub(super) struct Run<'a> {
    replayer: &'a Replayer<'a>,
    cache: Cache,
    policy: PolicyChoice,
    /// Only for a policy that needs it.
    future: Option<&'a Future>,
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
        let laid_out_for = geometry.shape();
        if laid_out_for.layers() != header.shape.layers() || laid_out_for.experts != header.shape.experts {
            return Err(Error::Trace("the cache was laid out for another model than the trace's".into()));
        }
        let future = policy
            .kind()
            .needs(Input::Future)
            .then(|| replayer.shared.future.get_or_init(|| Future::of(replayer.trace)));
        let mut cache = Cache::new(geometry, &policy)?;
        cache.set_on_miss(replayer.settings.on_miss.unwrap_or(header.on_miss));
        cache.set_pacing(replayer.settings.pacing.unwrap_or(header.pacing));
        let mut run = Self {
            replayer,
            cache,
            policy,
            future,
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
            Control::Reset => self.cache.reset(&self.policy)?,
        }
        Ok(())
    }

    pub(super) fn prefill(&mut self, row: Row) {
        self.cache.set_requests(&[self.numbering.next(row.request)]);
        self.cache.prefill(row.token, row.experts());
    }

    fn played(&self, layer: usize, counts: Counts) -> Played<'_> {
        Played { layer, hits: self.cache.latest_hits(), counts, cache: &self.cache }
    }

    /// Plays a decode step of one token. Shows each event to `on_event`, and returns their sum.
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
            on_event(self.played(layer, counts));
        }
        sum
    }

    /// Plays the joint step that is the trace's `number`th decode step. Shows each event to `on_event`, and returns
    /// each token's share of them.
    pub(super) fn decode_joint(
        &mut self,
        rows: Range<usize>,
        number: usize,
        mut on_event: impl FnMut(Played),
    ) -> Vec<Counts> {
        let trace = self.replayer.trace;
        let shape = &trace.header().shape;
        let ids: Vec<Option<u32>> = rows.clone().map(|row| trace.row(row).token).collect();
        let verdicts: Vec<Verdict> = rows.clone().map(|row| trace.row(row).verdict).collect();
        let is_draft: Vec<bool> = verdicts.iter().map(|verdict| verdict.is_draft()).collect();
        let requests: Vec<u32> = rows.clone().map(|row| self.numbering.next(trace.row(row).request)).collect();
        let mut step = JointStep::new(trace, rows);
        if self.policy.kind().needs(Input::Scores) {
            step.decode_scores();
        }
        let mut shares = Shares::new(ids.len(), self.cache.slots().geometry());
        self.cache.set_requests(&requests);
        self.cache.begin_verifying_step(&ids, &is_draft);
        for layer in shape.cached_layers() {
            let accesses = || (0..ids.len()).flat_map(|token| step.place(token, layer));
            if accesses().next().is_none() {
                continue;
            }
            if let Some(future) = self.future {
                self.next_uses.resize(shape.experts, u32::MAX);
                for access in accesses() {
                    self.next_uses[usize::from(trace.accesses()[access])] = future.tokens_to_next_use(access);
                }
            }
            let leader = (number + layer) % ids.len();
            shares.charge_lookups(leader, layer, &step, self.cache.slots());
            let counts = self.cache.access_joint(layer, &step, &self.next_uses);
            shares.charge_uploads(leader, counts);
            on_event(self.played(layer, counts));
        }
        self.cache.end_verifying_step(&verdicts);
        shares.into_counts()
    }
}

/// The rows of a joint step, in the form that a live run gives the cache.
struct JointStep<'a> {
    trace: &'a Trace,
    rows: Range<usize>,
    /// By token and then by layer, where the experts stand in [`Trace::accesses`].
    places: Vec<Range<usize>>,
    /// The weights of the step's accesses, or none.
    weights: Vec<f32>,
    /// Parallel to `places`, or empty until they are decoded.
    scores: Vec<Vec<f32>>,
}

impl<'a> JointStep<'a> {
    fn new(trace: &'a Trace, rows: Range<usize>) -> Self {
        let places: Vec<Range<usize>> = rows.clone().flat_map(|row| trace.row(row).places()).collect();
        let accesses = places[0].start..places[places.len() - 1].end;
        Self { trace, rows, weights: trace.weights_at(accesses).collect(), places, scores: Vec::new() }
    }

    fn decode_scores(&mut self) {
        let layers = self.rows.clone().flat_map(|row| self.trace.row(row).scores());
        self.scores = layers.map(Iterator::collect).collect();
    }

    fn place(&self, token: usize, layer: usize) -> Range<usize> {
        self.places[token * self.trace.header().shape.layers() + layer].clone()
    }
}

impl Choices for JointStep<'_> {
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
