//! Log-probabilities, by the model's own distribution: before any sampler has changed it.

use candle_core::Tensor;

use super::Progress;
use super::request::Active;
use crate::Result;

/// Tells how likely `token` was at `position`, by the logits that came before it, and which tokens were likeliest.
pub(super) fn score(logits: &[f32], position: usize, token: u32, top_count: usize) -> Progress {
    let log_total = log_sum_exp(logits);
    let logprob_of = |token: u32| logits[token as usize] - log_total;
    let likeliest = likeliest(logits, top_count).into_iter().map(|token| (token, logprob_of(token))).collect();
    Progress::Scored { position, token, logprob: logprob_of(token), likeliest }
}

/// The largest logit is taken out of the sum, so that no term overflows.
fn log_sum_exp(logits: &[f32]) -> f32 {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let sum: f64 = logits.iter().map(|logit| f64::from((logit - largest).exp())).sum();
    largest + sum.ln() as f32
}

/// The `count` tokens with the largest logits, in descending order. Of equal ones the lower id goes first.
fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let mut tokens: Vec<u32> = Vec::new();
    // What a logit must exceed to be among them. Nearly all fail this one comparison.
    let mut floor = if count == 0 { f32::INFINITY } else { f32::NEG_INFINITY };
    for (token, &logit) in (0..).zip(logits) {
        if logit > floor {
            let rank = tokens.partition_point(|&other| logits[other as usize] >= logit);
            tokens.insert(rank, token);
            tokens.truncate(count);
            if tokens.len() == count {
                floor = logits[tokens[count - 1] as usize];
            }
        }
    }
    tokens
}

/// What is kept of the logits of one piece of a prompt. They are reduced a few rows at a time, as the step delivers
/// them, since all of a micro-batch's may take gigabytes.
#[derive(Default)]
pub(super) struct PieceOutput {
    /// One for each token of the prompt that the piece predicts, and that has not been scored before.
    pub(super) scores: Vec<Progress>,
    /// The logits of the text's last token, of shape `[vocabulary]`, if the piece reaches that far.
    pub(super) last_logits: Option<Tensor>,
    /// The position of the token that the next row of logits predicts.
    predicted: usize,
}

impl PieceOutput {
    /// For a piece whose first row of logits predicts the token at this position.
    pub(super) fn predicting_from(predicted: usize) -> Self {
        Self { predicted, ..Self::default() }
    }

    pub(super) fn of_last_logits(last_logits: Option<Tensor>) -> Self {
        Self { last_logits, ..Self::default() }
    }

    /// Takes the next rows, of shape `[rows, vocabulary]`. `text` is the request's, and `due` what it wants scored.
    pub(super) fn take(&mut self, rows: &Tensor, text: &[u32], due: &DueScores) -> Result<()> {
        for row in 0..rows.dim(0)? {
            let position = self.predicted;
            self.predicted += 1;
            if position == text.len() {
                self.last_logits = Some(rows.get(row)?);
            } else if due.positions.contains(&position) {
                self.scores.push(score(&rows.get(row)?.to_vec1()?, position, text[position], due.top_count));
            }
        }
        Ok(())
    }
}

/// The tokens of a prompt that are still to be scored.
pub(super) struct DueScores {
    pub(super) positions: std::ops::Range<usize>,
    /// How many of the likeliest tokens go with each.
    pub(super) top_count: usize,
}

impl Active {
    /// How many of its first tokens it need not compute itself. The last runs in any case, for its logits, and so does
    /// each whose logits score the next.
    pub(super) fn reusable_len(&self) -> usize {
        let due = &self.due_scores.positions;
        if due.is_empty() { self.text.len() - 1 } else { due.start - 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likeliest_come_in_descending_order_and_then_by_id() {
        let logits = [1.0, 3.0, -2.0, 3.0, 5.0, 1.0];
        assert_eq!(likeliest(&logits, 0), [0; 0]);
        assert_eq!(likeliest(&logits, 2), [4, 1]);
        assert_eq!(likeliest(&logits, 4), [4, 1, 3, 0]);
        assert_eq!(likeliest(&logits, 9), [4, 1, 3, 0, 5, 2]);
    }
}
