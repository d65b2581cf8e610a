//! Value each expert by how soon it will be used again: its [soonness](Soonness). At an event, first learn from it. Then offer
//! the misses, the most valuable first, the slot of the least valuable resident: each must beat it by a margin. Then
//! forecast which experts the step will use `lead` cached layers ahead ([`upcoming`]), revalue that layer by it, and
//! prefetch its absent experts that are nearly certain. An expert of this event may be a victim.
//!
//! Both forecasts are learnt while the model runs, chiefly from which experts follow which, so they need neither a
//! profile nor token ids. Ids make them better.
//!
//! A prefetch is a fetch whether it is used or not, so it can only add to the fetches. It is there for time: a used one
//! takes a read off the token's path. The [`Trader`] limits the uploads, on terms that follow the
//! allowance ([`scarcity`]).

mod scarcity;
mod upcoming;

use scarcity::Scarcity;
use upcoming::Upcoming;

use super::forecasting::{Evidence, Soonness, Trader, for_step};
use crate::trace::Verdict;
use crate::{Event, Geometry, Key, Policy, PolicyKind, PrefillToken, Setup, Slots};

/// A used prefetch earns as many uploads as this many misses: its own, and some of an admission.
const MISSES_PER_PREFETCH: f32 = 1.6;

pub(super) fn kind() -> PolicyKind {
    let summary = "Learn which experts follow which; keep those due soonest, and prefetch the sure ones.";
    PolicyKind::new("foresight", summary, Foresight::new)
        .whole_parameter("lead", 2, 0..=4096, "cached layers ahead to prefetch for; 0 for no prefetching")
        .parameter(
            "uploads",
            0.47,
            0.0..=10.0,
            "the uploads that each miss pays for; a used prefetch pays for 1.6 times that",
        )
        .parameter("horizon", 3.0, 0.0..=1e4, "steps after the next that a value looks ahead, on average")
        .whole_parameter("precedents", 4, 0..=56, "earlier occurrences of a token that vote; at most 48 are found")
}

struct Foresight {
    evidence: Evidence,
    soonness: Soonness,
    upcoming: Upcoming,
    scarcity: Scarcity,
    trader: Trader,
    /// For each layer, the one to prefetch for at its event.
    targets: Vec<Option<usize>>,
    /// What a use is worth for coming one step later.
    patience: f32,
    /// The uploads that the purse gets for each miss.
    income: f32,
    step: Option<u64>,
}

impl Foresight {
    fn new(setup: &Setup) -> Self {
        let geometry = setup.geometry;
        let horizon = setup.parameter("horizon") as f32;
        let patience = horizon / (horizon + 1.0);
        let scarcity = Scarcity::default();
        Self {
            evidence: Evidence::new(geometry, setup.parameter("precedents") as usize),
            soonness: Soonness::new(geometry, patience),
            upcoming: Upcoming::new(geometry),
            trader: Trader::new(geometry, scarcity.terms()),
            scarcity,
            targets: targets(geometry, setup.parameter("lead") as usize),
            patience,
            income: setup.parameter("uploads") as f32,
            step: None,
        }
    }

    /// Pays the event's income into the purse, and sets the terms on which it is spent.
    fn earn(&mut self, prefetched_hits: usize, event: &Event, slots: &Slots) {
        // Misses that find a free slot are uploaded for nothing, and so earn nothing.
        let misses = if slots.is_full(event.pool) { event.misses.len() } else { 0 };
        let wanted = self.income * (misses as f32 + MISSES_PER_PREFETCH * prefetched_hits as f32);
        self.trader.earn(wanted, event, slots);
        self.scarcity.learn(wanted, self.trader.allowed_uploads());
        self.trader.set_terms(self.scarcity.terms());
    }

    /// Revalues the event's layer for the next step, which is taken to have as many tokens as this one.
    fn revalue_own_layer(&mut self, event: &Event) {
        let tokens = event.tokens().len() as f32;
        let soonness = self.soonness.of_layer(event.layer);
        let frequencies = self.evidence.frequencies(event.layer).long;
        let worth_of_frequency = self.scarcity.worth_of_frequency();
        self.trader.revalue(event.layer, |values| {
            for ((value, &soonness), frequency) in values.iter_mut().zip(soonness).zip(frequencies) {
                *value = for_step(soonness, tokens) + worth_of_frequency * frequency;
            }
        });
    }

    /// Revalues a layer that this step has yet to reach, and prefetches for it.
    fn prepare_layer(&mut self, layer: usize, event: &Event, slots: &mut Slots) {
        let tokens = event.tokens().len() as f32;
        let soonness = self.soonness.of_layer(layer);
        let frequencies = self.evidence.frequencies(layer).long;
        let worth_of_frequency = self.scarcity.worth_of_frequency();
        let chances = self.upcoming.forecast(layer, &self.evidence, soonness);
        self.trader.revalue(layer, |values| {
            for (((value, chance), &soonness), frequency) in
                values.iter_mut().zip(chances).zip(soonness).zip(frequencies)
            {
                let if_passed_over = self.patience * for_step(soonness, tokens);
                *value = chance + (1.0 - chance) * if_passed_over + worth_of_frequency * frequency;
            }
        });
        self.trader.prefetch(layer, chances, event, slots);
    }
}

/// For each layer, the one that comes `lead` layers with a pool after it.
fn targets(geometry: &Geometry, lead: usize) -> Vec<Option<usize>> {
    let mut targets = vec![None; geometry.shape().layers()];
    if lead > 0 {
        let pooled: Vec<usize> = (0..targets.len()).filter(|&layer| geometry.pool_of_layer(layer).is_some()).collect();
        for (&layer, &target) in pooled.iter().zip(pooled.iter().skip(lead)) {
            targets[layer] = Some(target);
        }
    }
    targets
}

impl Policy for Foresight {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        if self.step != Some(event.step) {
            self.step = Some(event.step);
            self.evidence.begin_step(event);
            self.upcoming.begin_step(event.tokens().len());
        }
        self.evidence.learn(event);
        self.soonness.update(event, &self.evidence, slots.geometry());
        self.upcoming.learn(event, slots.geometry());

        let prefetched_hits = self.trader.arrive(event);
        self.earn(prefetched_hits, event, slots);
        self.revalue_own_layer(event);
        self.trader.admit_misses(event, slots);
        if let Some(layer) = self.targets[event.layer] {
            self.prepare_layer(layer, event, slots);
        }
    }

    fn adopt(&mut self, key: Key, _pool: usize) {
        self.trader.adopt(key);
    }

    fn prefill(&mut self, token: &PrefillToken) {
        self.evidence.learn_prompt(token.token, token.keys);
    }

    fn end_verifying_step(&mut self, verdicts: &[Verdict]) {
        self.evidence.learn_verdicts(verdicts);
    }
}
