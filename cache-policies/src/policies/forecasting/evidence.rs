//! What is known of a layer's experts before any cue: how often each has been used lately, and what was used at and
//! after earlier occurrences of the current token.

use super::associations::strength;
use super::history::{History, NewToken};
use crate::trace::Verdict;
use crate::{Event, Geometry, Key};

/// The steps that the two frequencies average over.
const SHORT_SPAN: f32 = 4.5;
const LONG_SPAN: f32 = 70.0;
/// The votes that the frequencies have beside a token's precedents: on the token itself, and on its successors.
const PRIOR_VOTES_ON_TOKEN: f32 = 1.5;
const PRIOR_VOTES_ON_SUCCESSORS: f32 = 3.0;
/// How a precedent's votes are shared between the token after it and the one after that.
const SUCCESSOR_SHARES: [f32; 2] = [0.6, 0.4];
/// Earlier occurrences of a token among which its precedents are chosen, unless more precedents are asked for.
const SEARCHED: usize = 24;
/// The most tokens before two occurrences that are compared.
const LONGEST_CONTEXT: usize = 6;
/// Keeps a frequency that decays for long out of the slow subnormal numbers.
const TRICKLE: f32 = 1e-12;

/// An earlier occurrence of a token of the current step.
struct Precedent {
    position: u64,
    votes: f32,
    /// The positions of the two tokens after it, where the text went on that far.
    successors: [Option<u64>; 2],
}

/// Each expert's share of recent tokens, by key.
pub(in crate::policies) struct Frequencies<'a> {
    pub(in crate::policies) short: &'a [f32],
    pub(in crate::policies) long: &'a [f32],
}

pub(in crate::policies) struct Evidence {
    experts: usize,
    short_frequencies: Vec<f32>,
    long_frequencies: Vec<f32>,
    /// The steps and prompt tokens that each layer has seen.
    seen: Vec<f32>,
    history: History,
    /// The [`strength`] of each of the top-k ranks.
    strengths: Vec<f32>,
    most_precedents: usize,
    /// The position in `history` of the current step's first token.
    step_start: u64,
    /// For each token of the current step.
    precedents: Vec<Vec<Precedent>>,
}

impl Evidence {
    pub(in crate::policies) fn new(geometry: &Geometry, most_precedents: usize) -> Self {
        let shape = geometry.shape();
        let even_share = shape.top_k as f32 / shape.experts as f32;
        Self {
            experts: shape.experts,
            short_frequencies: vec![even_share; geometry.keys()],
            long_frequencies: vec![even_share; geometry.keys()],
            seen: vec![0.0; shape.layers()],
            history: History::new(geometry),
            strengths: (0..shape.top_k).map(|rank| strength(rank, shape.top_k)).collect(),
            most_precedents,
            step_start: 0,
            precedents: Vec::new(),
        }
    }

    pub(in crate::policies) fn learn_prompt(&mut self, token: Option<u32>, keys: &[Key]) {
        for (layer, keys) in self.history.add_prompt_token(token, keys) {
            self.count(layer, std::iter::once(keys));
        }
    }

    /// Finds the precedents of each of the step's tokens: the occurrences whose context matches longest.
    pub(in crate::policies) fn begin_step(&mut self, event: &Event) {
        let history = &mut self.history;
        let new_tokens = event.tokens().map(|token| NewToken { id: token.id, is_draft: token.is_draft });
        self.step_start = history.begin_step(new_tokens);
        self.precedents.resize_with(event.tokens().len(), Vec::new);
        for (position, precedents) in (self.step_start..).zip(&mut self.precedents) {
            precedents.clear();
            for occurrence in history.occurrences(position).take(SEARCHED.max(self.most_precedents)) {
                let matched = history.common_context(position, occurrence, LONGEST_CONTEXT);
                let votes = ((1 + matched) * (1 + matched)) as f32;
                let successors = [1, 2].map(|distance| history.after(occurrence, distance));
                precedents.push(Precedent { position: occurrence, votes, successors });
            }
            precedents.sort_by(|a, b| b.votes.total_cmp(&a.votes));
            precedents.truncate(self.most_precedents);
        }
    }

    pub(in crate::policies) fn learn(&mut self, event: &Event) {
        for (position, token) in (self.step_start..).zip(event.tokens()) {
            self.history.record(position, event.layer, token.keys);
        }
        self.count(event.layer, event.tokens().map(|token| token.keys));
    }

    /// Adds the step's accepted drafts to their sequences.
    pub(in crate::policies) fn learn_verdicts(&mut self, verdicts: &[Verdict]) {
        for (position, &verdict) in (self.step_start..).zip(verdicts).take(self.precedents.len()) {
            if verdict == Verdict::Accepted {
                self.history.accept(position);
            }
        }
    }

    /// Moves a layer's frequencies towards the share of some tokens that chose each expert.
    fn count<'a>(&mut self, layer: usize, tokens: impl ExactSizeIterator<Item = &'a [Key]> + Clone) {
        self.seen[layer] += 1.0;
        for (frequencies, span) in [(&mut self.short_frequencies, SHORT_SPAN), (&mut self.long_frequencies, LONG_SPAN)]
        {
            // Until there are enough steps it is a plain mean, in which the even shares at the start count as one.
            let step = (self.seen[layer] + 1.0).min(span).recip();
            for frequency in &mut frequencies[layer * self.experts..][..self.experts] {
                *frequency = *frequency * (1.0 - step) + TRICKLE;
            }
            let for_each_token = step / tokens.len() as f32;
            for key in tokens.clone().flatten() {
                frequencies[key.index()] += for_each_token;
            }
        }
    }

    pub(in crate::policies) fn frequencies(&self, layer: usize) -> Frequencies<'_> {
        let keys = layer * self.experts..(layer + 1) * self.experts;
        Frequencies { short: &self.short_frequencies[keys.clone()], long: &self.long_frequencies[keys] }
    }

    /// Each expert's share of the votes on what the step's `nth` token will use in a layer that it has yet to reach.
    pub(in crate::policies) fn vote_on_token(&self, nth: usize, layer: usize, shares: &mut [f32]) {
        let ballots = self.precedents[nth].iter().map(|precedent| (precedent.position, precedent.votes));
        self.tally(ballots, PRIOR_VOTES_ON_TOKEN, layer, shares);
    }

    /// Each expert's share of the votes on what the two tokens after each of the step's will use in a layer.
    pub(in crate::policies) fn vote_on_successors(&self, layer: usize, shares: &mut [f32]) {
        let ballots = self.precedents.iter().flatten().flat_map(|precedent| {
            let weighted = precedent.successors.into_iter().zip(SUCCESSOR_SHARES);
            weighted.filter_map(|(successor, share)| Some((successor?, share * precedent.votes)))
        });
        self.tally(ballots, PRIOR_VOTES_ON_SUCCESSORS * self.precedents.len() as f32, layer, shares);
    }

    /// A ballot is a position and its votes, which go to the experts that were used there. The frequencies have
    /// `prior_votes`, and so decide where there are no ballots.
    fn tally(
        &self,
        ballots: impl Iterator<Item = (u64, f32)> + Clone,
        prior_votes: f32,
        layer: usize,
        shares: &mut [f32],
    ) {
        let per_vote = (prior_votes + ballots.clone().map(|(_, votes)| votes).sum::<f32>()).recip();
        let Frequencies { short, long } = self.frequencies(layer);
        let per_frequency = 0.5 * prior_votes * per_vote;
        for ((share, short), long) in shares.iter_mut().zip(short).zip(long) {
            *share = per_frequency * (short + long);
        }
        // The ballots' experts lie far apart in memory. Touched together first, they are waited for only once.
        let first_experts = ballots.clone().filter_map(|(position, _)| self.history.experts(position, layer).first());
        std::hint::black_box(first_experts.fold(0, |bits, expert| bits | expert));
        for (position, votes) in ballots {
            for (&expert, strength) in self.history.experts(position, layer).iter().zip(&self.strengths) {
                if let Some(share) = shares.get_mut(usize::from(expert)) {
                    *share += votes * per_vote * strength;
                }
            }
        }
    }
}
