//! How far a model's predictions are from a base's. The figures are those of `kl_divergence` in llama.cpp's
//! `tools/perplexity/perplexity.cpp`.

use super::base::Row;
use super::logits::Prediction;
use super::statistics::{Estimate, Histogram, Mean};

/// A base stores no probability exactly that is less than e to this, so such tokens are left out of the divergence.
const LEAST_LOG_PROBABILITY: f32 = -16.0;
/// How far a sound row's probabilities may be from adding up to 1. Rounding to levels moves them by about 0.01%.
const SUM_TOLERANCE: f64 = 0.01;

/// The model and the base at one position.
pub(super) struct Difference {
    loss: f64,
    base_loss: f64,
    /// The KL divergence of the model from the base, in nats.
    divergence: f64,
    has_same_top: bool,
}

impl Difference {
    /// `target` is the token that came next. `None` if the row is damaged.
    pub(super) fn between(base: &Row, model: &Prediction, target: u32) -> Option<Self> {
        let mut divergence = 0.0;
        let mut total_probability = 0.0;
        let mut left_out = 0u32;
        for token in 0..model.logits.len() {
            let log_probability = base.log_probability(token);
            if log_probability <= LEAST_LOG_PROBABILITY {
                left_out += 1;
                continue;
            }
            let probability = f64::from(log_probability.exp());
            divergence += probability * (f64::from(log_probability) - model.log_probability(token));
            total_probability += probability;
        }
        let most_left_out = f64::from(left_out) * f64::from(LEAST_LOG_PROBABILITY.exp());
        let sound_totals = 1.0 - SUM_TOLERANCE - most_left_out..=1.0 + SUM_TOLERANCE;
        sound_totals.contains(&total_probability).then(|| Self {
            loss: model.loss(target),
            base_loss: -f64::from(base.log_probability(target as usize)),
            divergence,
            has_same_top: model.top() == base.top(),
        })
    }
}

/// The totals over all positions. *Delta p* is the model's probability for the token that came, less the base's.
#[derive(Default)]
pub(super) struct Comparison {
    pub(super) losses: Mean,
    pub(super) base_losses: Mean,
    /// The model's loss less the base's.
    pub(super) extra_losses: Mean,
    pub(super) divergence: Mean,
    pub(super) divergences: Histogram,
    pub(super) delta_p: Mean,
    pub(super) deltas_p: Histogram,
    squared_delta_p: Mean,
    /// 1 where both have the same likeliest token, and otherwise 0.
    pub(super) same_top: Mean,
}

impl Comparison {
    pub(super) fn add(&mut self, difference: &Difference) {
        let &Difference { loss, base_loss, divergence, has_same_top } = difference;
        self.losses.add(loss);
        self.base_losses.add(base_loss);
        self.extra_losses.add(loss - base_loss);
        self.divergence.add(divergence);
        self.divergences.add(divergence as f32);
        let delta_p = (-loss).exp() - (-base_loss).exp();
        self.delta_p.add(delta_p);
        self.deltas_p.add(delta_p as f32);
        self.squared_delta_p.add(delta_p * delta_p);
        self.same_top.add(f64::from(has_same_top));
    }

    /// The model's perplexity less the base's. The two err together, so this errs far less than either.
    pub(super) fn perplexity_difference(&self) -> Estimate {
        let own = self.losses.estimate().exp();
        let base = self.base_losses.estimate().exp();
        let covariance = own.value * base.value * self.covariance_of_mean_losses();
        let variance = own.error.powi(2) + base.error.powi(2) - 2.0 * covariance;
        Estimate { value: own.value - base.value, error: variance.max(0.0).sqrt() }
    }

    /// The correlation of the two runs' losses, token by token. `None` if either has the same loss throughout.
    pub(super) fn loss_correlation(&self) -> Option<f64> {
        let errors = self.losses.estimate().error * self.base_losses.estimate().error;
        (errors > 0.0).then(|| (self.covariance_of_mean_losses() / errors).clamp(-1.0, 1.0))
    }

    /// The root of the mean square.
    pub(super) fn delta_p_rms(&self) -> Estimate {
        let square = self.squared_delta_p.estimate();
        let value = square.value.sqrt();
        Estimate { value, error: if value > 0.0 { square.error / (2.0 * value) } else { 0.0 } }
    }

    /// From Var(a − b) = Var(a) + Var(b) − 2 Cov(a, b).
    fn covariance_of_mean_losses(&self) -> f64 {
        let variance = |mean: &Mean| mean.estimate().error.powi(2);
        (variance(&self.losses) + variance(&self.base_losses) - variance(&self.extra_losses)) / 2.0
    }
}
