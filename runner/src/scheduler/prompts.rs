//! A step on prompts.
//!
//! A prompt is read in *stretches*, from one [mark](super::marks) to the next, and a stretch in *pieces*, one a step.
//! Pieces are short while others are waiting for their next token.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Instant;

use candle_core::Tensor;
use hotseat_cache_policies::trace::Phase;

use super::Scheduler;
use super::scores::PieceOutput;
use crate::{Error, Interrupt, Logits, Result, Segment};

/// Every piece of a stretch but its last is a multiple of this, and none is shorter unless the stretch is. How a stretch
/// is cut then changes no bit on the CPU, which attends to up to 48 tokens in another order than to more, and takes a
/// recurrent state through a step's tokens in chunks that divide this.
pub(super) const LEAST_PIECE: usize = 64;
/// The seconds for which a step on prompts should hold up replies. Where experts are streamed to a GPU, each step sends
/// all of them, and so short ones would cost too much.
const PAUSE: f64 = 0.25;
const PAUSE_WHILE_STREAMING: f64 = 1.0;
/// The steps in a row that shorter prompts may keep a long one out of.
const MOST_STEPS_MISSED: usize = 3;

/// How many of a stretch's `remaining` tokens the next step takes, if it should have about `budget`.
fn piece_len(remaining: usize, budget: usize, micro_batch: usize) -> usize {
    if micro_batch < 2 * LEAST_PIECE {
        // There is no choice of long pieces, so the cuts must be the same whatever the budget.
        return remaining.min(micro_batch);
    }
    let most = budget.clamp(LEAST_PIECE, micro_batch);
    if remaining <= most || remaining < 2 * LEAST_PIECE {
        return remaining;
    }
    most.min(remaining - LEAST_PIECE) / LEAST_PIECE * LEAST_PIECE
}

/// Some of one request's text.
struct Piece {
    index: usize,
    tokens: Range<usize>,
}

impl Scheduler {
    pub(super) fn read_prompts(&mut self, mut indices: Vec<usize>, holds_up_replies: bool, wake: &Interrupt) {
        self.pass_marks(&mut indices);
        let pieces = match indices[..] {
            [] => return,
            [index] if !holds_up_replies && self.may_pipeline(index) => {
                let request = &self.requests[index];
                let end = request.pipeline_end(self.engine.plan().micro_batch());
                vec![Piece { index, tokens: request.computed()..end }]
            }
            _ => self.choose_pieces(indices, holds_up_replies),
        };
        let indices: Vec<usize> = pieces.iter().map(|piece| piece.index).collect();

        let before = self.engine.stats();
        let start = Instant::now();
        let outcome = self.run_pieces(&pieces, wake);
        let mut work = self.engine.stats().since(&before);
        if work.prefill.tokens >= LEAST_PIECE as u64 {
            self.seconds_per_prompt_token = Some(start.elapsed().as_secs_f64() / work.prefill.tokens as f64);
        }
        for piece in &pieces {
            let request = &mut self.requests[piece.index];
            work.prefill.tokens = (request.computed() - piece.tokens.start) as u64;
            request.stats.add(&work);
        }

        match outcome {
            Ok(outputs) => {
                for (index, output) in indices.into_iter().zip(outputs) {
                    let request = &mut self.requests[index];
                    request.due_scores.positions.start += output.scores.len();
                    self.progress.extend(output.scores.into_iter().map(|score| (request.id, score)));
                    if let Some(logits) = output.last_logits
                        && let Err(error) = self.end_prompt(index, logits, holds_up_replies)
                    {
                        self.fail(index, error);
                    }
                }
            }
            // The sequence keeps the micro-batches that have run.
            Err(Error::Interrupted) => {}
            Err(error) => {
                let lens: Vec<usize> = pieces.iter().map(|piece| piece.tokens.end).collect();
                self.fail_step(&indices, &lens, error);
            }
        }
    }

    /// Micro-batches that pass through several devices at once give no logits.
    fn may_pipeline(&self, index: usize) -> bool {
        self.engine.runner.may_pipeline() && self.requests[index].due_scores.positions.is_empty()
    }

    /// Takes the snapshots that are due, and leaves out the requests for which that fails.
    pub(super) fn pass_marks(&mut self, indices: &mut Vec<usize>) {
        for index in std::mem::take(indices) {
            match self.requests[index].pass_marks(&mut self.engine.runner) {
                Ok(()) => indices.push(index),
                Err(error) => self.fail(index, error),
            }
        }
    }

    /// The shortest prompts go first, so that a question does not wait for a long document to be read. But one that has been
    /// passed over a few times goes before them.
    fn choose_pieces(&mut self, mut indices: Vec<usize>, holds_up_replies: bool) -> Vec<Piece> {
        let micro_batch = self.engine.plan().micro_batch();
        let budget = if holds_up_replies { self.tokens_in_a_pause().min(micro_batch) } else { micro_batch };
        indices.sort_by_key(|&index| {
            let request = &self.requests[index];
            let overdue = request.steps_missed.saturating_sub(MOST_STEPS_MISSED - 1);
            (Reverse(overdue), request.text.len() - request.computed())
        });

        let mut pieces = Vec::new();
        let mut rows = 0;
        for index in indices {
            let request = &mut self.requests[index];
            let start = request.computed();
            let len = piece_len(request.stretch_end() - start, budget.saturating_sub(rows), micro_batch);
            if pieces.is_empty() || rows + len <= budget {
                pieces.push(Piece { index, tokens: start..start + len });
                rows += len;
                request.steps_missed = 0;
            } else {
                request.steps_missed += 1;
            }
        }
        pieces.sort_by_key(|piece| piece.index);
        pieces
    }

    fn tokens_in_a_pause(&self) -> usize {
        let in_seconds = |seconds: f64| self.seconds_per_prompt_token.map_or(0, |each| (seconds / each) as usize);
        match self.engine.streams_from() {
            Some(streamed) => in_seconds(PAUSE_WHILE_STREAMING).max(streamed).max(LEAST_PIECE),
            None => in_seconds(PAUSE).max(LEAST_PIECE),
        }
    }

    /// Returns an output for each piece. The pieces are in their requests' order.
    fn run_pieces(&mut self, pieces: &[Piece], wake: &Interrupt) -> Result<Vec<PieceOutput>> {
        let runner = &mut self.engine.runner;
        let micro_batch = runner.plan().micro_batch();
        if let [Piece { index, tokens }] = pieces
            && tokens.len() > micro_batch
        {
            let request = &mut self.requests[*index];
            runner.set_interrupt(wake.clone());
            let logits = runner.prefill_ids(request.home.sequence_mut(), &request.text[tokens.clone()]);
            runner.set_interrupt(Interrupt::default());
            return Ok(vec![PieceOutput::of_last_logits((tokens.end == request.text.len()).then_some(logits?))]);
        }

        let mut segments = Vec::new();
        let mut outputs = Vec::new();
        let mut texts_and_dues = Vec::new();
        for (index, request) in self.requests.iter_mut().enumerate() {
            let Some(piece) = pieces.iter().find(|piece| piece.index == index) else { continue };
            let (read, unread) = request.text.split_at(piece.tokens.end);
            let wanted = if !request.due_scores.positions.is_empty() {
                Logits::All
            } else if unread.is_empty() {
                Logits::Last
            } else {
                Logits::None
            };
            runner.expect_tokens(read, &unread[..unread.len().min(piece.tokens.len())]);
            let tokens = &request.text[piece.tokens.clone()];
            let segment = Segment::new(request.home.sequence_mut(), tokens, Phase::Prefill, wanted);
            outputs.push(PieceOutput::predicting_from(piece.tokens.start + segment.wanted().start + 1));
            texts_and_dues.push((&request.text, &request.due_scores));
            segments.push(segment);
        }
        runner.step_delivering(&mut segments, &mut |segment, rows| {
            let (text, due) = texts_and_dues[segment];
            outputs[segment].take(&rows, text, due)
        })?;
        Ok(outputs)
    }

    /// Samples the token that follows a request's text.
    fn end_prompt(&mut self, index: usize, logits: Tensor, holds_up_replies: bool) -> Result<()> {
        let is_alone = !holds_up_replies && self.requests.len() == 1;
        let request = &mut self.requests[index];
        let before = self.engine.stats();
        request.pass_marks(&mut self.engine.runner)?;
        // A draft model would hold the others up while it read the prompt. It catches up when it is first asked.
        if let Some(drafter) = self.engine.drafter.as_mut().filter(|_| is_alone) {
            drafter.read_prompt(&mut self.engine.runner, request.home.sequence_mut())?;
        }
        request.stats.add(&self.engine.stats().since(&before));
        if request.room == 0 {
            self.stop_if_at_end(index);
            return Ok(());
        }
        let token = request.sampler.sample(&logits, &request.text);
        self.hand_out(index, token, logits);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_piece_is_short_unless_its_whole_stretch_is() {
        for stretch in 1..700 {
            for budget in [0, 64, 100, 128, 200] {
                let mut remaining = stretch;
                while remaining > 0 {
                    let len = piece_len(remaining, budget, 128);
                    assert!(len <= 128 && (len >= LEAST_PIECE || len == stretch), "{len} of {stretch} in {budget}");
                    remaining -= len;
                    assert!(remaining == 0 || len.is_multiple_of(LEAST_PIECE), "{len} of {stretch} in {budget}");
                }
            }
        }
    }
}
