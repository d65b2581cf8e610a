//! From logits to a token, with llama.cpp's filters in llama.cpp's order: biases, penalties, top-k, top-p,
//! min-p, then temperature. A constraint comes before top-k, so the filters choose among the tokens that it allows.

mod infill;

use std::sync::Arc;

use candle_core::Tensor;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use self::infill::Infill;
use crate::constraint::Constraint;
use crate::{Error, Result};

/// How many tokens beyond top-k are checked one by one against a constraint, before its whole mask is computed.
const SPARE_CANDIDATES: usize = 64;
/// The largest top-k for which such checks cost less than the mask.
const MOST_SINGLE_CHECKS: usize = 1024;

/// How to choose among likely tokens. The defaults are llama.cpp's.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// 0 always takes the likeliest.
    pub temperature: f32,
    /// Keep this many; 0 keeps all.
    pub top_k: usize,
    /// Keep the fewest whose probabilities reach this.
    pub top_p: f32,
    /// Keep those with at least this share of the likeliest's probability.
    pub min_p: f32,
    /// Tokens that are never chosen.
    pub banned: Vec<u32>,
    /// Tokens, each with what is added to its logit.
    pub bias: Vec<(u32, f32)>,
    /// The latest tokens, the prompt's among them, that the penalties look at.
    pub penalty_window: usize,
    /// What the logit of each of them is divided by, or multiplied by if it is negative.
    pub repeat_penalty: f32,
    /// Taken from it once.
    pub presence_penalty: f32,
    /// Taken from it for each time that the token occurs.
    pub frequency_penalty: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.8,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            banned: Vec::new(),
            bias: Vec::new(),
            penalty_window: 64,
            repeat_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
        }
    }
}

impl Sampling {
    /// Applies the biases, the penalties and the bans to logits that follow `history`.
    pub(crate) fn adjust_and_ban(&self, logits: &mut [f32], history: &[u32]) {
        self.adjust(logits, history);
        for &token in &self.banned {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }

    fn adjust(&self, logits: &mut [f32], history: &[u32]) {
        for &(token, bias) in &self.bias {
            logits.get_mut(token as usize).into_iter().for_each(|logit| *logit += bias);
        }
        if (self.repeat_penalty, self.presence_penalty, self.frequency_penalty) == (1.0, 0.0, 0.0) {
            return;
        }
        let mut recent = history[history.len().saturating_sub(self.penalty_window)..].to_vec();
        recent.sort_unstable();
        for repeats in recent.chunk_by(PartialEq::eq) {
            let Some(logit) = logits.get_mut(repeats[0] as usize) else { continue };
            *logit = if *logit > 0.0 { *logit / self.repeat_penalty } else { *logit * self.repeat_penalty };
            *logit -= self.presence_penalty + self.frequency_penalty * repeats.len() as f32;
        }
    }
}

/// A seeded source of tokens.
///
/// ```
/// use hotseat_runner::candle_core::{Device, Tensor};
/// use hotseat_runner::{Sampler, Sampling};
///
/// let mut greedy = Sampling::default();
/// (greedy.temperature, greedy.banned) = (0.0, vec![1]);
/// let logits = Tensor::new(&[0.5f32, 3.0, 2.0], &Device::Cpu)?;
/// assert_eq!(Sampler::new(greedy, 0).sample(&logits, &[])?, 2);
/// # Ok::<(), hotseat_runner::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Sampler {
    settings: Sampling,
    rng: ChaCha8Rng,
    /// Logit and token.
    candidates: Vec<(f32, u32)>,
    constraint: Option<Box<Constraint>>,
    infill: Option<Infill>,
}

/// A [`Sampler`] as it was after some token.
pub(crate) struct SamplerState {
    rng: ChaCha8Rng,
    /// How many tokens its constraint had taken.
    constrained_tokens: usize,
}

impl Sampler {
    /// The same seed and logits give the same tokens.
    pub fn new(settings: Sampling, seed: u64) -> Self {
        Self { settings, rng: ChaCha8Rng::seed_from_u64(seed), candidates: Vec::new(), constraint: None, infill: None }
    }

    /// Keeps the tokens that are sampled from now on to a constraint, in place of any earlier one. Each reply needs its own.
    ///
    /// Where the constraint allows nothing but an end token, one is chosen even if it is banned.
    pub fn constrain(&mut self, constraint: Constraint) {
        self.constraint = Some(Box::new(constraint));
    }

    /// Adds llama.cpp's `infill` filter after the temperature, which ends a reply where the model is unsure how it goes
    /// on. `texts` has the bytes of each token.
    pub fn filter_for_infill(&mut self, texts: Arc<[Vec<u8>]>, end_tokens: &[u32]) {
        self.infill = Some(Infill { texts, end_tokens: end_tokens.to_vec() });
    }

    /// Chooses the token that follows `history`, from logits of shape `[vocabulary]`. A constraint takes that token to be
    /// the reply's next.
    pub fn sample(&mut self, logits: &Tensor, history: &[u32]) -> Result<u32> {
        let mut logits = logits.to_vec1()?;
        self.settings.adjust(&mut logits, history);
        if let Some(mut constraint) = self.constraint.take() {
            let token = self.sample_within(&mut constraint, &mut logits);
            self.constraint = Some(constraint);
            return token;
        }
        self.keep_top(&logits, self.top_k());
        self.draw(self.free_end_token()).ok_or_else(|| Error::Options("every token is banned".into()))
    }

    pub(crate) fn settings(&self) -> &Sampling {
        &self.settings
    }

    /// Samples, and then gives the token that a simulated acceptance has `forced` instead, unless that could break a constraint.
    pub(crate) fn sample_or_force(&mut self, logits: &Tensor, history: &[u32], forced: Option<u32>) -> Result<u32> {
        let sampled = self.sample(logits, history)?;
        Ok(if self.constraint.is_some() { sampled } else { forced.unwrap_or(sampled) })
    }

    /// All that sampling changes.
    pub(crate) fn state(&self) -> SamplerState {
        let constrained_tokens = self.constraint.as_ref().map_or(0, |constraint| constraint.position());
        SamplerState { rng: self.rng.clone(), constrained_tokens }
    }

    /// Goes back, or forward again, to a state since which nothing else has been sampled in its place.
    pub(crate) fn set_state(&mut self, state: SamplerState) {
        self.rng = state.rng;
        if let Some(constraint) = &mut self.constraint {
            constraint.set_position(state.constrained_tokens);
        }
    }

    /// How many tokens top-k leaves.
    fn top_k(&self) -> usize {
        if self.settings.temperature <= 0.0 {
            1
        } else if self.settings.top_k == 0 {
            usize::MAX
        } else {
            self.settings.top_k
        }
    }

    fn sample_within(&mut self, constraint: &mut Constraint, logits: &mut [f32]) -> Result<u32> {
        if !self.keep_top_by_single_checks(constraint, logits)? {
            constraint.mask(logits)?;
            self.keep_top(logits, self.top_k());
        }
        let token = match self.draw(None) {
            Some(token) => token,
            None => constraint.end_token()?.ok_or_else(|| {
                Error::Options("every token that the schema or grammar allows here is banned; ban fewer".into())
            })?,
        };
        constraint.push(token);
        Ok(token)
    }

    /// Tries to find the top-k of the allowed tokens among the likeliest few, and says whether it has. A mask is slow
    /// where most tokens are allowed, and that is where this succeeds.
    fn keep_top_by_single_checks(&mut self, constraint: &mut Constraint, logits: &[f32]) -> Result<bool> {
        let top_k = self.top_k();
        if !constraint.has_slow_masks() || top_k > MOST_SINGLE_CHECKS {
            return Ok(false);
        }
        self.keep_top(logits, 2 * top_k + SPARE_CANDIDATES);
        for (logit, token) in std::mem::take(&mut self.candidates) {
            if constraint.allows(token)? {
                self.candidates.push((logit, token));
            }
            if self.candidates.len() == top_k {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A token with which the infill filter may end the reply, unless all such are banned.
    fn free_end_token(&self) -> Option<u32> {
        let Sampling { banned, bias, .. } = &self.settings;
        let is_free = |token: &u32| !banned.contains(token) && !bias.contains(&(*token, f32::NEG_INFINITY));
        self.infill.as_ref()?.end_tokens.iter().copied().find(is_free)
    }

    /// Applies top-p, min-p, the temperature and any infill filter to the candidates, if there are any. Where that filter
    /// leaves none, the result is `end_token`, and without one the filter is passed over.
    fn draw(&mut self, end_token: Option<u32>) -> Option<u32> {
        let Sampling { temperature, top_p, min_p, .. } = self.settings;
        let &(best, likeliest) = self.candidates.first()?;
        if self.candidates.len() == 1 || best == f32::INFINITY {
            return Some(likeliest);
        }
        let nucleus = self.count_until(best, 1.0, top_p);
        self.candidates.truncate(nucleus);
        self.candidates.retain(|(logit, _)| (logit - best).exp() >= min_p.min(1.0));
        if let Some(infill) = &self.infill {
            let kept = infill.filter(&self.candidates, temperature);
            if !kept.is_empty() {
                self.candidates = kept;
            } else if end_token.is_some() {
                return end_token;
            }
        }
        let best = self.candidates[0].0;
        let draw = self.rng.random();
        Some(self.candidates[self.count_until(best, temperature, draw) - 1].1)
    }

    /// The likeliest first, and the lower id on a tie. Nearly every logit fails the first comparison.
    fn keep_top(&mut self, logits: &[f32], top_k: usize) {
        let order = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let mut floor = f32::NEG_INFINITY;
        self.candidates.clear();
        for (token, &logit) in (0..).zip(logits) {
            if logit > floor && !self.settings.banned.contains(&token) {
                self.candidates.push((logit, token));
                if self.candidates.len() == top_k.saturating_mul(2) {
                    floor = self.candidates.select_nth_unstable_by(top_k - 1, order).1.0;
                    self.candidates.truncate(top_k);
                }
            }
        }
        self.candidates.sort_unstable_by(order);
        self.candidates.truncate(top_k);
    }

    /// The fewest leading candidates, at least one, that hold this share of the probability at a temperature.
    fn count_until(&self, best: f32, temperature: f32, share: f32) -> usize {
        let weights = self.candidates.iter().map(|(logit, _)| f64::from((logit - best) / temperature).exp());
        let mut left = weights.clone().sum::<f64>() * f64::from(share);
        let reached = weights.clone().position(|weight| {
            left -= weight;
            left <= 0.0
        });
        reached.map_or(self.candidates.len(), |last| last + 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often each of four tokens, of probabilities 0.1, 0.4, 0.2 and 0.3, is drawn.
    fn assert_draws(adjust: impl Fn(&mut Sampling), want: [f64; 4]) {
        const DRAWS: usize = 20_000;
        let logits = Tensor::new(&[0.1f32, 0.4, 0.2, 0.3].map(f32::ln), &candle_core::Device::Cpu).unwrap();
        let mut settings = Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, ..Sampling::default() };
        adjust(&mut settings);
        let (mut sampler, mut shares) = (Sampler::new(settings, 1), [0.0; 4]);
        (0..DRAWS).for_each(|_| shares[sampler.sample(&logits, &[3, 1, 1, 2]).unwrap() as usize] += 1.0 / DRAWS as f64);
        let close = |(got, want): (&f64, f64)| (got - want).abs() < 0.015 && (*got == 0.0) == (want == 0.0);
        assert!(shares.iter().zip(want).all(close), "{shares:?} is not {want:?}");
    }

    #[test]
    fn each_filter_gives_the_distribution_worked_out_by_hand() {
        assert_draws(|_| (), [0.1, 0.4, 0.2, 0.3]);
        assert_draws(|s| s.temperature = 0.0, [0.0, 1.0, 0.0, 0.0]);
        assert_draws(|s| s.temperature = 0.5, [1.0 / 30.0, 16.0 / 30.0, 4.0 / 30.0, 9.0 / 30.0]);
        assert_draws(|s| s.top_k = 2, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
        assert_draws(|s| s.top_p = 0.75, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]);
        assert_draws(|s| s.min_p = 0.6, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
        assert_draws(|s| (s.temperature, s.banned) = (0.0, vec![1]), [0.0, 0.0, 0.0, 1.0]);
    }

    #[test]
    fn biases_and_penalties_do_too() {
        let (half, of) = (2f32.ln(), |weights: [f64; 4]| weights.map(|weight| weight / weights.iter().sum::<f64>()));
        assert_draws(|s| s.bias = vec![(0, 2.0 * half), (3, f32::NEG_INFINITY)], of([0.4, 0.4, 0.2, 0.0]));
        assert_draws(|s| (s.presence_penalty, s.penalty_window) = (half, 3), of([0.1, 0.2, 0.1, 0.3]));
        assert_draws(|s| s.frequency_penalty = half, of([0.1, 0.1, 0.1, 0.15]));
        assert_draws(|s| s.repeat_penalty = 2.0, of([0.1, 0.16, 0.04, 0.09]));
    }

    #[test]
    fn top_p_is_measured_within_what_top_k_left() {
        assert_draws(|s| (s.top_k, s.top_p) = (3, 0.75), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
    }

    #[test]
    fn a_sampler_can_be_used_under_catch_unwind() {
        let logits = [1f32, 3.0, 2.0];
        let sampler = Sampler::new(Sampling { temperature: 0.0, ..Sampling::default() }, 0);
        let sample = || sampler.clone().sample(&Tensor::new(&logits, &candle_core::Device::Cpu).unwrap(), &[]).unwrap();
        assert_eq!(std::panic::catch_unwind(sample).unwrap(), 1);
    }

    #[test]
    fn an_infinite_bias_forces_its_token() {
        let logits = Tensor::new(&[1f32, 2.0, 3.0], &candle_core::Device::Cpu).unwrap();
        let settings = Sampling { bias: vec![(0, f32::INFINITY)], ..Sampling::default() };
        assert_eq!(Sampler::new(settings, 0).sample(&logits, &[]).unwrap(), 0);
    }
}
