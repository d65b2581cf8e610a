//! How soon each expert will be used again.
//!
//! An expert's *soonness* is the expected value of `patience^n`, where `n` is the number of its layer's events that pass
//! before the one that uses it. It is 1 for an expert that the next event is sure to use. Uses after the first do not
//! count: by then the expert will have been fetched, whether it was kept or not.
//!
//! Soonness is learnt by temporal differences, so nothing has to wait for a distant use: at a layer's next event the
//! outcome is 1 for an expert that is used, and for any other `patience` times its new soonness.

use super::associations::{Associations, Cues, chance};
use super::evidence::{Evidence, Frequencies};
use crate::{Event, Geometry};

/// The events whose cues are used: the latest three, and the layer's own a step ago.
const CUED_EVENTS: usize = 4;
const LEARNING_RATE: f32 = 0.017;

/// The log-odds of an expert's soonness before any cue. The weights are fitted: see `docs/default-policy.md`.
#[inline]
fn log_odds_without_cues(short_frequency: f32, long_frequency: f32, votes: f32) -> f32 {
    -3.2 + 0.6 * short_frequency.sqrt() + 1.8 * long_frequency.sqrt() + 1.6 * votes + 0.9 * votes.sqrt()
}

pub(in crate::policies) struct Soonness {
    experts: usize,
    patience: f32,
    associations: Associations,
    /// By key.
    values: Vec<f32>,
    /// For each layer, the cues from which its values were forecast. The first is the layer's own event.
    cues: Vec<[Cues; CUED_EVENTS]>,
    /// The cues of the latest events, the latest first.
    latest: [Cues; CUED_EVENTS - 1],
    /// Memory for a layer's shares of the votes, which become its log-odds and then its new values.
    forecast: Vec<f32>,
    /// Memory for a layer's errors.
    errors: Vec<f32>,
}

impl Soonness {
    pub(in crate::policies) fn new(geometry: &Geometry, patience: f32) -> Self {
        let shape = geometry.shape();
        Self {
            experts: shape.experts,
            patience,
            associations: Associations::new(geometry, CUED_EVENTS, LEARNING_RATE),
            values: vec![0.0; geometry.keys()],
            cues: vec![Default::default(); shape.layers()],
            latest: Default::default(),
            forecast: vec![0.0; shape.experts],
            errors: vec![0.0; shape.experts],
        }
    }

    /// The soonness of a layer's experts for a step of one token, as of the layer's latest event.
    pub(in crate::policies) fn of_layer(&self, layer: usize) -> &[f32] {
        &self.values[layer * self.experts..][..self.experts]
    }

    /// Forecasts the event's layer anew, and learns from how the old forecast did. `evidence` has seen the event.
    pub(in crate::policies) fn update(&mut self, event: &Event, evidence: &Evidence, geometry: &Geometry) {
        let layer = event.layer;
        self.latest.rotate_right(1);
        self.latest[0] = Cues::new(event.keys, geometry);
        let old_cues = self.cues[layer];
        let cues = [self.latest[0], self.latest[1], self.latest[2], old_cues[0]];
        self.associations.touch(layer, &cues);
        self.associations.touch(layer, &old_cues);
        self.make_forecast(event, evidence, &cues);
        self.find_errors(event);
        self.associations.correct(&self.errors, layer, &old_cues);
        self.values[layer * self.experts..][..self.experts].copy_from_slice(&self.forecast);
        self.cues[layer] = cues;
    }

    fn make_forecast(&mut self, event: &Event, evidence: &Evidence, cues: &[Cues]) {
        evidence.vote_on_successors(event.layer, &mut self.forecast);
        let Frequencies { short, long } = evidence.frequencies(event.layer);
        for ((entry, &short), &long) in self.forecast.iter_mut().zip(short).zip(long) {
            *entry = log_odds_without_cues(short, long, *entry);
        }
        self.associations.add_to(&mut self.forecast, event.layer, cues);
        for value in &mut self.forecast {
            *value = chance(*value);
        }
    }

    /// In a joint step the outcome is the mean of the tokens' own.
    fn find_errors(&mut self, event: &Event) {
        let first_key = event.layer * self.experts;
        let old_values = &self.values[first_key..];
        for ((error, new), old) in self.errors.iter_mut().zip(&self.forecast).zip(old_values) {
            *error = self.patience * new - old;
        }
        let for_each_token = (event.tokens().len() as f32).recip();
        for token in event.tokens() {
            for key in token.keys {
                let expert = key.index() - first_key;
                self.errors[expert] += for_each_token * (1.0 - self.patience * self.forecast[expert]);
            }
        }
    }
}

/// The soonness of an expert for steps of so many `tokens`, each of which adds the same odds.
#[inline]
pub(in crate::policies) fn for_step(soonness: f32, tokens: f32) -> f32 {
    tokens * soonness / (1.0 + (tokens - 1.0) * soonness)
}
