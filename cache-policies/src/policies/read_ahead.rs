//! The default of a [`RamCache`](crate::RamCache). Value each expert by its [soonness](Soonness), as `foresight` does,
//! and some more for being frequent. At an event, first learn from it. Then spare the experts that the look-ahead
//! foretells for the next layer from eviction. Offer the misses, the most valuable first, the slot of the least valuable
//! resident: each must be worth more. Last, prefetch the foretold experts that are absent, the likeliest first, if
//! guesses of their rank have been right often enough in that layer. An expert of this event may be a victim.
//!
//! A prefetch that turns out wrong is worth nothing until its layer's next event. So it is the next victim, which
//! cancels what is left of its read.
//!
//! It has no limit on admissions, since it is meant for misses that are read in any case. Without the look-ahead it
//! prefetches nothing.

use super::forecasting::{Evidence, Residents, Soonness, for_step};
use crate::trace::Verdict;
use crate::{Event, Input, Key, Policy, PolicyKind, PrefillToken, Setup, Slots};

/// What an expert that every token uses is worth beyond its soonness. It tells apart the many that are not due soon.
const WORTH_OF_FREQUENCY: f32 = 0.5;
/// The share that a value loses by being a whole step away.
const DISCOUNT: f32 = 0.3;
/// More than any other expert is worth, even if this is discounted by a step and that is not.
const UNFORETOLD_BOUND: f32 = 2.0 + WORTH_OF_FREQUENCY;
/// What a foretold expert is worth until its layer's event.
const FORETOLD: f32 = 2.0 * UNFORETOLD_BOUND;
/// The share of guesses of a rank that are taken to be right before any has been checked.
const FIRST_ACCURACY: f32 = 0.75;
/// The guesses that an accuracy averages over.
const ACCURACY_SPAN: f32 = 32.0;

pub(super) fn kind() -> PolicyKind {
    let summary = "Keep the experts due soonest, and prefetch what the look-ahead foretells.";
    PolicyKind::new("read-ahead", summary, ReadAhead::new)
        .parameter("chance", 0.7, 0.0..=1.0, "how often such guesses must have been right; 1 for no prefetching")
        .parameter("horizon", 3.0, 0.0..=1e4, "steps after the next that a value looks ahead, on average")
        .whole_parameter("precedents", 4, 0..=56, "earlier occurrences of a token that vote; at most 48 are found")
        .preferring(Input::LookAhead)
}

/// An absent expert that the look-ahead has foretold.
struct Guess {
    key: Key,
    /// Its entry in [`ReadAhead::accuracies`].
    accuracy: usize,
    was_prefetched: bool,
}

struct ReadAhead {
    evidence: Evidence,
    soonness: Soonness,
    residents: Residents,
    /// By the foretold layer and the rank in the look-ahead, the share of recent guesses that were right.
    accuracies: Vec<f32>,
    least_accuracy: f32,
    /// Those of the latest event.
    guesses: Vec<Guess>,
    /// The layer in which experts are being spared.
    foretold_layer: Option<usize>,
    experts: usize,
    top_k: usize,
    step: Option<u64>,
    /// Memory for an event's misses.
    misses: Vec<Key>,
}

impl ReadAhead {
    fn new(setup: &Setup) -> Self {
        let geometry = setup.geometry;
        let shape = geometry.shape();
        let horizon = setup.parameter("horizon") as f32;
        Self {
            evidence: Evidence::new(geometry, setup.parameter("precedents") as usize),
            soonness: Soonness::new(geometry, horizon / (horizon + 1.0)),
            residents: Residents::new(geometry, DISCOUNT),
            accuracies: vec![FIRST_ACCURACY; shape.layers() * shape.top_k],
            least_accuracy: setup.parameter("chance") as f32,
            guesses: Vec::new(),
            foretold_layer: None,
            experts: shape.experts,
            top_k: shape.top_k,
            step: None,
            misses: Vec::new(),
        }
    }

    /// Values a layer's experts for a step as large as the event's, but for those that are `given` another value.
    fn revalue(&mut self, layer: usize, event: &Event, given: impl IntoIterator<Item = (Key, f32)>) {
        let tokens = event.tokens().len() as f32;
        let soonness = self.soonness.of_layer(layer);
        let frequencies = self.evidence.frequencies(layer).long;
        self.residents.revalue(layer, |values| {
            for ((value, &soonness), &frequency) in values.iter_mut().zip(soonness).zip(frequencies) {
                *value = for_step(soonness, tokens) + WORTH_OF_FREQUENCY * frequency.min(1.0);
            }
            for (key, value) in given {
                values[key.index() % self.experts] = value;
            }
        });
    }

    /// Learns which of the last event's guesses were right, and revalues the event's layer.
    fn check_guesses(&mut self, event: &Event) {
        // The foretold layer has no event if a step fails before it.
        if let Some(passed_over) = self.foretold_layer.take().filter(|&layer| layer != event.layer) {
            self.guesses.clear();
            self.revalue(passed_over, event, []);
        }
        let mut guesses = std::mem::take(&mut self.guesses);
        for guess in &guesses {
            let accuracy = &mut self.accuracies[guess.accuracy];
            *accuracy += (f32::from(event.keys.contains(&guess.key)) - *accuracy) / ACCURACY_SPAN;
        }
        let wasted = guesses.iter().filter(|guess| guess.was_prefetched && !event.keys.contains(&guess.key));
        self.revalue(event.layer, event, wasted.map(|guess| (guess.key, 0.0)));
        guesses.clear();
        self.guesses = guesses;
    }

    fn spare_foretold(&mut self, event: &Event, slots: &Slots) {
        let foretold = || event.tokens().flat_map(|token| token.look_ahead).copied();
        let Some(first) = foretold().next().filter(|&key| slots.geometry().pool_of(key).is_some()) else { return };
        let layer = slots.geometry().layer(first);
        self.foretold_layer = Some(layer);
        self.revalue(layer, event, foretold().map(|key| (key, FORETOLD)));
    }

    fn admit_misses(&mut self, event: &Event, slots: &mut Slots) {
        let mut misses = std::mem::take(&mut self.misses);
        misses.extend_from_slice(event.misses);
        misses.sort_by(|&a, &b| self.residents.value(b).total_cmp(&self.residents.value(a)));
        for miss in misses.drain(..) {
            self.admit(miss, self.residents.value(miss) * (1.0 - DISCOUNT), event, slots);
        }
        self.misses = misses;
    }

    /// In a joint step, every token's first guess comes before any token's second.
    fn prefetch(&mut self, layer: usize, event: &Event, slots: &mut Slots) {
        for rank in 0..self.top_k {
            let accuracy = layer * self.top_k + rank;
            let is_trusted = self.accuracies[accuracy] > self.least_accuracy;
            for token in event.tokens() {
                if let Some(&key) = token.look_ahead.get(rank)
                    && !slots.contains(key)
                {
                    let was_prefetched = is_trusted && self.admit(key, UNFORETOLD_BOUND, event, slots);
                    self.guesses.push(Guess { key, accuracy, was_prefetched });
                }
            }
        }
    }

    /// Gives an expert a free slot, or that of the least valuable resident if that is worth less than `value`.
    fn admit(&mut self, key: Key, value: f32, event: &Event, slots: &mut Slots) -> bool {
        let Some(pool) = slots.geometry().pool_of(key) else { return false };
        let choose = || {
            let (least, victim) = self.residents.cheapest_settled(pool, event)?;
            (least < value).then_some(victim)
        };
        let Ok(victim) = slots.admit_over(key, choose) else { return false };
        if let Some(victim) = victim {
            self.residents.remove(victim);
        }
        self.residents.settle(key);
        true
    }
}

impl Policy for ReadAhead {
    fn decode(&mut self, event: &Event, slots: &mut Slots) {
        if self.step != Some(event.step) {
            self.step = Some(event.step);
            self.evidence.begin_step(event);
        }
        self.evidence.learn(event);
        self.soonness.update(event, &self.evidence, slots.geometry());

        self.check_guesses(event);
        self.spare_foretold(event, slots);
        self.admit_misses(event, slots);
        if let Some(layer) = self.foretold_layer {
            self.prefetch(layer, event, slots);
        }
    }

    fn adopt(&mut self, key: Key, _pool: usize) {
        self.residents.settle(key);
    }

    fn prefill(&mut self, token: &PrefillToken) {
        self.evidence.learn_prompt(token.token, token.keys);
    }

    fn end_verifying_step(&mut self, verdicts: &[Verdict]) {
        self.evidence.learn_verdicts(verdicts);
    }
}
