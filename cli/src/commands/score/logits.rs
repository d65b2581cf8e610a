//! What one token's logits say of the next token.

/// The logits of one position, normalised.
pub(super) struct Prediction<'a> {
    pub(super) logits: &'a [f32],
    pub(super) largest: f32,
    /// The logarithm of the sum of e to each logit less the largest.
    pub(super) log_sum: f64,
}

impl<'a> Prediction<'a> {
    pub(super) fn new(logits: &'a [f32]) -> Self {
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
        Self { logits, largest, log_sum: sum.ln() }
    }

    pub(super) fn log_probability(&self, token: usize) -> f64 {
        f64::from(self.logits[token]) - f64::from(self.largest) - self.log_sum
    }

    /// The negative log-probability of the token that came, in nats. Perplexity is e to the mean loss.
    pub(super) fn loss(&self, token: u32) -> f64 {
        -self.log_probability(token as usize)
    }

    /// The likeliest token; of several, the first.
    pub(super) fn top(&self) -> usize {
        self.logits.iter().position(|&logit| logit == self.largest).unwrap_or(0)
    }
}
