//! Which experts the current step will use in a layer that it has yet to reach.

use crate::policies::forecasting::{Associations, Cues, Evidence, chance};
use crate::{Event, Geometry};

/// The events whose cues are used: the token's latest two.
const CUED_EVENTS: usize = 2;
const LEARNING_RATE: f32 = 0.03;

/// The log-odds that a token uses an expert, before any cue. The weights are fitted: see `docs/default-policy.md`.
#[inline]
fn log_odds_without_cues(soonness: f32, votes: f32) -> f32 {
    -8.0 + 3.7 * soonness + 6.4 * votes.sqrt()
}

/// A layer's forecast, which is kept until the layer's event shows how it did.
#[derive(Clone, Default)]
struct Pending {
    /// For each token of the step.
    cues: Vec<[Cues; CUED_EVENTS]>,
    /// By token and expert.
    chances: Vec<f32>,
}

pub(super) struct Upcoming {
    experts: usize,
    associations: Associations,
    /// For each token of the step, the cues of its latest events, the latest first.
    latest: Vec<[Cues; CUED_EVENTS]>,
    /// By layer.
    pending: Vec<Pending>,
    /// Memory for the chances that any token uses a layer's experts.
    by_any: Vec<f32>,
}

impl Upcoming {
    pub(super) fn new(geometry: &Geometry) -> Self {
        let shape = geometry.shape();
        Self {
            experts: shape.experts,
            associations: Associations::new(geometry, CUED_EVENTS, LEARNING_RATE),
            latest: Vec::new(),
            pending: vec![Pending::default(); shape.layers()],
            by_any: vec![0.0; shape.experts],
        }
    }

    /// Forgets the last step's cues, and any forecast for a layer that it never reached.
    pub(super) fn begin_step(&mut self, tokens: usize) {
        self.latest.clear();
        self.latest.resize(tokens, Default::default());
        for pending in &mut self.pending {
            pending.cues.clear();
        }
    }

    /// Learns from how the forecast for the event's layer did, and takes the event's cues.
    pub(super) fn learn(&mut self, event: &Event, geometry: &Geometry) {
        let Pending { cues, chances } = &mut self.pending[event.layer];
        let forecasts = cues.drain(..).zip(chances.chunks_mut(self.experts));
        for (token, (cues, chances)) in event.tokens().zip(forecasts) {
            let errors = chances;
            for error in errors.iter_mut() {
                *error = -*error;
            }
            for &key in token.keys {
                errors[key.index() - event.layer * self.experts] += 1.0;
            }
            self.associations.correct(errors, event.layer, &cues);
        }
        for (token, latest) in event.tokens().zip(&mut self.latest) {
            *latest = [Cues::new(token.keys, geometry), latest[0]];
        }
    }

    /// The chance of each of a layer's experts that any of the step's tokens uses it, given their `soonness`. The tokens
    /// are taken to choose independently.
    pub(super) fn forecast(&mut self, layer: usize, evidence: &Evidence, soonness: &[f32]) -> &[f32] {
        let pending = &mut self.pending[layer];
        pending.cues.clone_from(&self.latest);
        pending.chances.resize(self.latest.len() * self.experts, 0.0);
        self.by_any.fill(0.0);
        for (nth, forecast) in pending.chances.chunks_mut(self.experts).enumerate() {
            self.associations.touch(layer, &self.latest[nth]);
            // The shares of the votes become log-odds, and those become chances.
            evidence.vote_on_token(nth, layer, forecast);
            for (entry, &soonness) in forecast.iter_mut().zip(soonness) {
                *entry = log_odds_without_cues(soonness, *entry);
            }
            self.associations.add_to(forecast, layer, &self.latest[nth]);
            for (entry, by_any) in forecast.iter_mut().zip(&mut self.by_any) {
                *entry = chance(*entry);
                *by_any += (1.0 - *by_any) * *entry;
            }
        }
        &self.by_any
    }
}
