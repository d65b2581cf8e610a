//! What a step takes, learnt from the steps that have been timed.
//!
//! The time is taken to be a sum of a few prices, each times a count. A Kalman filter corrects the plan's prices after
//! every step. It is told that they mostly change together, as they do when the machine gets busy or the context long. So
//! plain steps keep the price of a draft current, though they say nothing of it alone.

use hotseat_backend_api::op::GROUP_TOKENS;

use crate::plan::Prices;

const TERMS: usize = 6;
/// Prices or counts, as the filter takes them.
type Terms = [f64; TERMS];

/// The same by name.
struct Sum {
    step: f64,
    draft_token: f64,
    /// A GPU reads the dense weights again for each [group](crate::groups) after the first.
    further_group: f64,
    uncached_expert: f64,
    /// What any draft adds, such as copying recurrent states.
    trial: f64,
    fold: f64,
}

impl Sum {
    fn terms(self) -> Terms {
        [self.step, self.draft_token, self.further_group, self.uncached_expert, self.trial, self.fold]
    }
}

/// These are standard deviations, as shares of what they are the deviation of. First, of the plan's prices, each by itself
/// and all together.
const OWN_DOUBT: f64 = 0.5;
const COMMON_DOUBT: f64 = 0.3;
/// Of how far the prices drift in one step, likewise.
const OWN_DRIFT: f64 = 0.005;
const COMMON_DRIFT: f64 = 0.02;
/// Of one step's time about what its counts give.
const NOISE: f64 = 0.08;

/// A step that is further from its prediction than this many deviations was disturbed, and counts as only that far.
const MOST_SURPRISE: f64 = 2.0;
/// A draft is priced this many deviations too low. One that is never tried would never have its price corrected.
const OPTIMISM: f64 = 0.25;
/// The plan has no price for a trial as such, nor for folding. Each starts as this share of a plain step.
const SMALL_SHARE: f64 = 0.04;

/// What a step's time depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    /// Its tokens beyond the first.
    pub(super) drafts: usize,
    /// The experts that no GPU has.
    pub(super) uncached: f64,
    /// Whether a trial's tokens are folded into recurrent states.
    pub(super) folds: bool,
}

impl Work {
    fn counts(self) -> Terms {
        let once_if = |condition: bool| f64::from(u8::from(condition));
        let counts = Sum {
            step: 1.0,
            draft_token: self.drafts as f64,
            further_group: (self.drafts / GROUP_TOKENS) as f64,
            uncached_expert: self.uncached,
            trial: once_if(self.drafts > 0),
            fold: once_if(self.folds),
        };
        counts.terms()
    }
}

pub(super) struct Clock {
    /// In seconds.
    prices: Terms,
    /// Those of the plan, brought to this machine's speed by the first step. They set the scale of each one's drift.
    planned: Terms,
    covariance: [Terms; TERMS],
    has_timed: bool,
}

fn dot(a: &Terms, b: &Terms) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Clock {
    pub(super) fn new(plan: &Prices) -> Self {
        let small = SMALL_SHARE * plan.plain_step();
        let prices = Sum {
            step: plan.step,
            // However dear the plan takes a token to be, drafts that are sure to hold get their try.
            draft_token: plan.token.max(small / 4.0).min(0.3 * plan.plain_step()),
            further_group: plan.further_group.max(small),
            uncached_expert: plan.expert,
            trial: small,
            fold: small,
        };
        Self::starting_from(prices.terms())
    }

    /// One that will learn nothing, and so has no reason to hope.
    pub(super) fn stopped(plan: &Prices) -> Self {
        Self { covariance: Default::default(), ..Self::new(plan) }
    }

    fn starting_from(prices: Terms) -> Self {
        let mut clock = Self { prices, planned: prices, covariance: Default::default(), has_timed: false };
        clock.add_doubt(OWN_DOUBT, COMMON_DOUBT);
        clock
    }

    pub(super) fn seconds(&self, work: Work) -> f64 {
        dot(&self.prices, &work.counts())
    }

    /// The same, on the low side of what is known of how it compares with a `plain` step.
    pub(super) fn hopeful_seconds(&self, work: Work, plain: Work) -> f64 {
        let seconds = self.seconds(work);
        // What is left of the counts once a plain step's are taken away in proportion. Common doubt cancels in it.
        let ratio = seconds / self.seconds(plain);
        let excess: Terms = std::array::from_fn(|term| work.counts()[term] - ratio * plain.counts()[term]);
        let deviation = dot(&excess, &self.covariance_with(&excess)).max(0.0).sqrt();
        (seconds - OPTIMISM * deviation).max(self.seconds(plain))
    }

    pub(super) fn learn(&mut self, work: Work, seconds: f64) {
        let predicted = self.seconds(work);
        if !(seconds / predicted).is_normal() {
            return;
        }
        if !self.has_timed {
            // The plan may have had only nominal speeds, which are too far off for a filter that corrects by degrees.
            *self =
                Self { has_timed: true, ..Self::starting_from(self.prices.map(|price| price * seconds / predicted)) };
            return;
        }
        self.add_doubt(OWN_DRIFT, COMMON_DRIFT);
        let counts = work.counts();
        let shared = self.covariance_with(&counts);
        let variance = dot(&counts, &shared) + (NOISE * predicted).powi(2);
        let limit = MOST_SURPRISE * variance.sqrt();
        let surprise = (seconds - predicted).clamp(-limit, limit);
        for (term, row) in self.covariance.iter_mut().enumerate() {
            let gain = shared[term] / variance;
            // No work is free, and a price of zero could not grow with the others.
            self.prices[term] = (self.prices[term] + gain * surprise).max(self.prices[term] / 2.0);
            for (covariance, shared) in row.iter_mut().zip(shared) {
                *covariance -= gain * shared;
            }
        }
        self.follow_scale(self.seconds(work) / predicted);
    }

    /// Keeps the planned prices as large as the learnt ones on the whole, however wrong the first step was.
    fn follow_scale(&mut self, growth: f64) {
        self.planned = self.planned.map(|price| price * growth);
    }

    fn covariance_with(&self, counts: &Terms) -> Terms {
        self.covariance.map(|row| dot(&row, counts))
    }

    fn add_doubt(&mut self, own: f64, common: f64) {
        for (term, row) in self.covariance.iter_mut().enumerate() {
            for (covariance, price) in row.iter_mut().zip(self.prices) {
                *covariance += common * common * self.prices[term] * price;
            }
            // A price that no step has a count for must not grow ever more doubtful.
            let most = (self.planned[term].max(self.prices[term])).powi(2);
            if row[term] < most {
                row[term] += (own * self.planned[term]).powi(2);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    const PLAN: Prices = Prices {
        step: 1.0,
        token: 0.3,
        further_group: 0.0,
        expert: 0.001,
        uncached: 100.0,
        head_guess: 0.0,
        model_guess: 0.0,
    };

    fn work(drafts: usize, uncached: f64) -> Work {
        Work { drafts, uncached, folds: false }
    }

    /// A machine on which experts are most of a step, and which is a hundred times as fast as the plan has it.
    fn true_seconds(work: Work) -> f64 {
        0.004 + 0.0002 * work.drafts as f64 + 0.000_06 * work.uncached
    }

    fn trained() -> Clock {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        let mut clock = Clock::new(&PLAN);
        for step in 0..300 {
            let drafts = rng.random_range(0..5);
            let work = work(drafts, rng.random_range(50.0..150.0) + rng.random_range(30.0..90.0) * drafts as f64);
            // The very first step, and every twentieth, is held up.
            let disturbance = if step % 20 == 0 { 10.0 } else { rng.random_range(0.95..1.05) };
            clock.learn(work, true_seconds(work) * disturbance);
        }
        clock
    }

    #[test]
    fn wrong_prices_are_corrected_through_noise_and_stalls() {
        let clock = trained();
        for work in [work(0, 100.0), work(3, 150.0), work(3, 400.0)] {
            let error = clock.seconds(work) / true_seconds(work) - 1.0;
            assert!(error.abs() < 0.06, "{error} for {work:?}");
        }
    }

    #[test]
    fn plain_steps_alone_keep_a_drafts_price_in_proportion() {
        let mut clock = trained();
        let plain = work(0, 100.0);
        let drafted = work(3, 280.0);
        for _ in 0..100 {
            clock.learn(plain, 2.0 * true_seconds(plain));
        }
        let error = clock.seconds(drafted) / (2.0 * true_seconds(drafted)) - 1.0;
        assert!(error.abs() < 0.1, "{error}");
    }

    #[test]
    fn a_draft_that_is_never_tried_looks_cheaper_in_time_but_never_free() {
        let mut clock = trained();
        let plain = work(0, 100.0);
        let hoped_ratio = |clock: &Clock| clock.hopeful_seconds(work(1, 160.0), plain) / clock.seconds(plain);
        let at_first = hoped_ratio(&clock);
        for _ in 0..1_000_000 {
            clock.learn(plain, true_seconds(plain));
        }
        assert!((1.1..at_first).contains(&hoped_ratio(&clock)), "{} after {at_first}", hoped_ratio(&clock));
    }
}
