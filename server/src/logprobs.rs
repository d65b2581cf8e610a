//! Log-probabilities, by the model's own distribution: before any sampler has changed it.

use hotseat_checkpoint::Tokenizer;

/// The log-probabilities at one place in a reply.
pub(crate) struct Logprobs {
    pub(crate) chosen: Scored,
    /// The likeliest first.
    pub(crate) top: Vec<Scored>,
}

/// A token, with its log-probability.
pub(crate) struct Scored {
    pub(crate) token: u32,
    /// Its spelling, which may be part of a character.
    pub(crate) bytes: Vec<u8>,
    pub(crate) logprob: f32,
}

impl Scored {
    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

impl Logprobs {
    /// Scores the token that was chosen from `logits`, and the `top_count` likeliest.
    pub(crate) fn new(logits: &[f32], chosen: u32, top_count: usize, tokenizer: &Tokenizer) -> Self {
        let log_total = log_sum_exp(logits);
        let score = |token: u32| Scored {
            token,
            bytes: tokenizer.spelling(token),
            logprob: logits[token as usize] - log_total,
        };
        Self { chosen: score(chosen), top: likeliest(logits, top_count).into_iter().map(score).collect() }
    }
}

/// The largest logit is taken out of the sum, so that no term overflows.
fn log_sum_exp(logits: &[f32]) -> f32 {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    largest + sum.ln() as f32
}

/// The `count` tokens with the largest logits, in descending order. Of equal ones the lower id goes first.
fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let order = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    if count < tokens.len() {
        tokens.select_nth_unstable_by(count, order);
        tokens.truncate(count);
    }
    tokens.sort_unstable_by(order);
    tokens
}
