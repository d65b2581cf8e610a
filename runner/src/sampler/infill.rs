//! llama.cpp's `infill` sampler, after `llama_sampler_infill_apply` in its `src/llama-sampler.cpp`.
//!
//! An editor would rather show nothing than a guess. So this filter ends the reply as soon as an end token has a fair
//! chance, or no text is likely enough.

use std::sync::Arc;

/// End tokens are chosen once their probability, times this and the number of candidates, exceeds that of all text.
const END_WEIGHT: f64 = 3.0;
/// The least probability of a text that is kept.
const LEAST_PROBABILITY: f64 = 0.2;
/// Only so many of the likeliest are merged, since each is compared with every other.
const MOST_MERGED: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct Infill {
    /// The bytes of each token.
    pub(super) texts: Arc<[Vec<u8>]>,
    pub(super) end_tokens: Vec<u32>,
}

#[derive(Clone, Copy)]
struct Candidate {
    logit: f32,
    token: u32,
    is_end: bool,
    probability: f64,
}

fn total(candidates: &[Candidate], counts: impl Fn(&Candidate) -> bool) -> f64 {
    candidates.iter().filter(|candidate| counts(candidate)).map(|candidate| candidate.probability).sum()
}

impl Infill {
    /// Returns those that stay of some logits and their tokens, which have the likeliest first. None stays if the reply
    /// should end although no end token is among them.
    pub(super) fn filter(&self, ranked: &[(f32, u32)], temperature: f32) -> Vec<(f32, u32)> {
        let mut candidates = self.with_probabilities(ranked, temperature);
        let of_ends = total(&candidates, |candidate| candidate.is_end);
        if END_WEIGHT * of_ends * candidates.len() as f64 > 1.0 - of_ends {
            candidates.retain(|candidate| candidate.is_end);
        } else {
            candidates.truncate(MOST_MERGED);
            self.merge_starts(&mut candidates);
            keep_likely(&mut candidates);
        }
        candidates.iter().map(|candidate| (candidate.logit, candidate.token)).collect()
    }

    fn with_probabilities(&self, ranked: &[(f32, u32)], temperature: f32) -> Vec<Candidate> {
        let best = ranked[0].0;
        let weight = |logit: f32| f64::from((logit - best) / temperature).exp();
        let all: f64 = ranked.iter().map(|&(logit, _)| weight(logit)).sum();
        let candidate = |&(logit, token): &(f32, u32)| Candidate {
            logit,
            token,
            is_end: self.end_tokens.contains(&token),
            probability: weight(logit) / all,
        };
        ranked.iter().map(candidate).collect()
    }

    /// Where one token's text starts another's, as `pr` does `print`, the two agree so far. The likelier of them takes
    /// the other's probability.
    fn merge_starts(&self, candidates: &mut Vec<Candidate>) {
        let text_of = |candidate: &Candidate| self.texts.get(candidate.token as usize).map_or(&[][..], Vec::as_slice);
        let mut is_merged = vec![false; candidates.len()];
        for short in 0..candidates.len() {
            let start = text_of(&candidates[short]);
            for long in 0..candidates.len() {
                let are_two = short != long && !is_merged[short] && !is_merged[long];
                if !are_two || start.is_empty() || !text_of(&candidates[long]).starts_with(start) {
                    continue;
                }
                let is_long_likelier = candidates[long].probability > candidates[short].probability;
                let winner = if is_long_likelier { long } else { short };
                let loser = if is_long_likelier { short } else { long };
                candidates[winner].probability += candidates[loser].probability;
                is_merged[loser] = true;
            }
        }
        let mut is_merged = is_merged.into_iter();
        candidates.retain(|_| is_merged.next() == Some(false));
    }
}

/// Keeps the texts that are likely in themselves, and then those of them that are not far below the average. End tokens
/// stay beside them.
fn keep_likely(candidates: &mut Vec<Candidate>) {
    candidates.retain(|candidate| candidate.is_end || candidate.probability >= LEAST_PROBABILITY);
    let texts = candidates.iter().filter(|candidate| !candidate.is_end).count();
    if texts > 0 {
        let least = total(candidates, |_| true) / (texts + 1) as f64;
        candidates.retain(|candidate| candidate.is_end || candidate.probability >= least);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The texts that stay, of some that are given with their probabilities. The empty one is an end token.
    fn kept<'a>(candidates: &[(&'a str, f32)]) -> Vec<&'a str> {
        let infill = Infill {
            texts: candidates.iter().map(|(text, _)| text.as_bytes().to_vec()).collect(),
            end_tokens: (0..).zip(candidates).filter(|(_, (text, _))| text.is_empty()).map(|(id, _)| id).collect(),
        };
        let ranked: Vec<_> = (0..).zip(candidates).map(|(id, (_, probability))| (probability.ln(), id)).collect();
        infill.filter(&ranked, 1.0).iter().map(|&(_, id)| candidates[id as usize].0).collect()
    }

    #[test]
    fn an_end_token_with_a_fair_chance_is_all_that_stays() {
        // 3 × 0.11 × 3 is above 0.89, and 3 × 0.09 × 3 is below 0.91.
        assert_eq!(kept(&[("a", 0.74), ("b", 0.15), ("", 0.11)]), [""]);
        assert_eq!(kept(&[("a", 0.76), ("b", 0.15), ("", 0.09)]), ["a", ""]);
    }

    #[test]
    fn texts_that_start_alike_count_together() {
        let others = [("b", 0.17), ("c", 0.17), ("d", 0.17), ("e", 0.16)];
        assert_eq!(kept(&[&[("print", 0.18)], &others[..], &[("pr", 0.15)]].concat()), ["print"]);
        assert_eq!(kept(&[&[("print", 0.18)], &others[..], &[("qr", 0.15)]].concat()), [""; 0]);
    }

    #[test]
    fn a_text_far_below_the_others_goes() {
        // Of two texts, each needs a third.
        assert_eq!(kept(&[("a", 0.7), ("b", 0.3)]), ["a"]);
        assert_eq!(kept(&[("a", 0.6), ("b", 0.4)]), ["a", "b"]);
    }
}
