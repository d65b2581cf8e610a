//! How likely each expert is to be used.
//!
//! The prior mixes three decayed frequencies, in proportions that are learnt from which of them foretold the uses.
//! Precedents refine it: earlier occurrences of the current token, and
//! failing those the latest tokens, vote for the experts that they used, and for the next token with those that their
//! successors used. A precedent counts for more the longer its context matches, and the better it has foretold this
//! token's layers so far.

use super::history::History;
use crate::{Geometry, Key};

/// The tokens that the frequencies average over.
const SPANS: [f32; 3] = [2.0, 8.0, 100.0];
/// Their mix for the tokens after the next, by which time a burst is over.
const LATER_MIX: [f32; 3] = [0.0, 0.3, 0.7];
/// The share of the mix that one use decides.
const MIX_STEP: f32 = 5e-4;
/// The votes that the prior has, for this token and for the next.
const PRIOR_VOTES: [f32; 2] = [0.3, 1.0];
const LONGEST_CONTEXT: u64 = 6;
/// The share of a token's experts that an earlier occurrence usually has, and that a recent token does.
const USUAL_AGREEMENT: [f32; 2] = [0.7, 0.5];
const RECENT_TOKENS: u64 = 8;
const RECENT_VOTES: f32 = 0.3;
/// How fast agreement follows the layers, and how steeply votes follow agreement.
const ADAPTATION: f32 = 0.2;
const STEEPNESS: f32 = 14.0;

struct Precedent {
    position: u64,
    /// The votes that its context earned.
    earned: f32,
    /// A moving average of the share of this token's experts that it had.
    agreement: f32,
    votes: f32,
}

impl Precedent {
    fn new(position: u64, earned: f32, agreement: f32) -> Self {
        Self { position, earned, agreement, votes: earned * (STEEPNESS * (agreement - USUAL_AGREEMENT[0])).exp() }
    }
}

#[derive(Clone, Copy)]
pub(super) enum When {
    ThisToken,
    NextToken,
}

pub(super) struct Forecast {
    experts: usize,
    history: History,
    most_precedents: usize,
    precedents: Vec<Precedent>,
    /// Each key's frequencies.
    rates: [Vec<f32>; 3],
    mix: [f32; 3],
    /// The tokens that each layer has seen.
    seen: Vec<f32>,
    chosen: Vec<bool>,
}

impl Forecast {
    pub(super) fn new(geometry: &Geometry, most_precedents: usize) -> Self {
        let shape = geometry.shape();
        Self {
            experts: shape.experts,
            history: History::new(geometry),
            most_precedents,
            precedents: Vec::new(),
            rates: SPANS.map(|_| vec![0.0; geometry.keys()]),
            mix: [1.0 / 3.0; 3],
            seen: vec![0.0; shape.layers()],
            chosen: vec![false; shape.experts],
        }
    }

    pub(super) fn learn_prompt(&mut self, token: Option<u32>, keys: &[Key]) {
        self.history.begin(token);
        let experts = self.experts;
        let layer_of = |key: &Key| key.index() / experts;
        keys.chunk_by(|a, b| layer_of(a) == layer_of(b)).for_each(|keys| self.count(layer_of(&keys[0]), keys));
    }

    /// Finds the precedents, and tells whether the token has occurred before.
    pub(super) fn begin_token(&mut self, token: Option<u32>) -> bool {
        self.history.begin(token);
        let occurrence = |(position, matched): (u64, usize)| {
            Precedent::new(position, (1.0 + matched as f32).powi(2), USUAL_AGREEMENT[0])
        };
        self.precedents.splice(.., self.history.occurrences(LONGEST_CONTEXT).map(occurrence));
        self.precedents.sort_by(|a, b| b.earned.total_cmp(&a.earned));
        let is_known = !self.precedents.is_empty();
        self.precedents.extend(
            self.history
                .before_now(RECENT_TOKENS)
                .map(|position| Precedent::new(position, RECENT_VOTES, USUAL_AGREEMENT[1])),
        );
        self.precedents.truncate(self.most_precedents);
        is_known
    }

    pub(super) fn learn(&mut self, layer: usize, keys: &[Key]) {
        keys.iter().for_each(|&key| self.learn_mix(key));
        self.count(layer, keys);
        keys.iter().for_each(|key| self.chosen[key.index() - layer * self.experts] = true);
        for precedent in &mut self.precedents {
            let theirs = self.history.experts(precedent.position, layer);
            let shared = theirs.iter().filter(|&&expert| self.chosen.get(usize::from(expert)) == Some(&true)).count();
            let agreement =
                precedent.agreement + ADAPTATION * (shared as f32 / keys.len() as f32 - precedent.agreement);
            *precedent = Precedent::new(precedent.position, precedent.earned, agreement);
        }
        self.chosen.fill(false);
    }

    /// One step of online expectation-maximisation. The floor lets a frequency that has lost its share win it back.
    fn learn_mix(&mut self, used: Key) {
        let credits: [f32; 3] = std::array::from_fn(|at| (self.mix[at] + 0.01) * (self.rates[at][used.index()] + 1e-3));
        let scale = credits.iter().sum::<f32>().recip();
        self.mix.iter_mut().zip(credits).for_each(|(share, credit)| *share += MIX_STEP * (credit * scale - *share));
    }

    fn count(&mut self, layer: usize, keys: &[Key]) {
        self.history.record(layer, keys);
        self.seen[layer] += 1.0;
        for (rates, span) in self.rates.iter_mut().zip(SPANS) {
            // A plain mean until there are enough tokens. The trickle keeps slow subnormals out.
            let step = self.seen[layer].min(span).recip();
            rates[layer * self.experts..][..self.experts]
                .iter_mut()
                .for_each(|rate| *rate = *rate * (1.0 - step) + 1e-12);
            keys.iter().for_each(|key| rates[key.index()] += step);
        }
    }

    /// For each of a layer's experts, its chance of being used `when`, plus its expected uses in `later` more tokens.
    pub(super) fn expected_uses(&self, layer: usize, when: When, later: f32, out: &mut [f32]) {
        let prior = PRIOR_VOTES[when as usize];
        let per_vote = (prior + self.precedents.iter().map(|precedent| precedent.votes).sum::<f32>()).recip();
        let [brief, short, long] = self.rates.each_ref().map(|rates| &rates[layer * self.experts..]);
        let [a, b, c] = [0, 1, 2].map(|at| prior * per_vote * self.mix[at] + later * LATER_MIX[at]);
        for (((out, brief), short), long) in out.iter_mut().zip(brief).zip(short).zip(long) {
            *out = a * brief + b * short + c * long;
        }
        for precedent in &self.precedents {
            for &expert in self.history.experts(precedent.position + when as u64, layer) {
                if let Some(out) = out.get_mut(usize::from(expert)) {
                    *out += precedent.votes * per_vote;
                }
            }
        }
    }
}
