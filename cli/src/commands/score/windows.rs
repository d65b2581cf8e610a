//! Scoring in windows, as `perplexity` in llama.cpp's `tools/perplexity/perplexity.cpp` does.
//!
//! A text is cut into windows of equal length, and what is left over is dropped. Each window runs from an empty context.
//! Its first half only gives the model something to go on, and the predictions from there on are counted:
//!
//! ```text
//! position in a window of 8    0  1  2  3  4  5  6  7
//! runs through the model       x  x  x  x  x  x  x
//! its logits are computed                  x  x  x
//! is predicted, and counted                   x  x  x
//! ```

use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};
use hotseat_runner::Engine;

use super::base::{self, BaseReader, BaseWriter};
use super::comparison::{Comparison, Difference};
use super::logits::Prediction;
use super::statistics::Mean;
use crate::console;

/// Fewer logits are worked through in less time than it takes to start a thread.
const LEAST_LOGITS_FOR_A_THREAD: usize = 1 << 15;

/// A text's ids, as one or more whole windows.
pub(super) struct Windows {
    ids: Vec<u32>,
    length: usize,
}

impl Windows {
    /// The shortest window that has a token to count.
    pub(super) const SHORTEST: usize = 3;

    pub(super) fn cut(mut ids: Vec<u32>, length: usize) -> Result<Self> {
        ensure!(
            ids.len() >= length,
            "the text has {} tokens, fewer than one window of {length}; give a longer text, or a smaller -c",
            ids.len()
        );
        ids.truncate(ids.len() / length * length);
        Ok(Self { ids, length })
    }

    pub(super) fn keep_first(&mut self, most_windows: usize) {
        self.ids.truncate(most_windows.saturating_mul(self.length));
        self.ids.shrink_to_fit();
    }

    pub(super) fn ids(&self) -> &[u32] {
        &self.ids
    }

    /// The tokens in each.
    pub(super) fn length(&self) -> usize {
        self.length
    }

    pub(super) fn count(&self) -> usize {
        self.ids.len() / self.length
    }

    /// How many tokens of a window of this length are counted.
    pub(super) fn counted_in(length: usize) -> usize {
        length - 1 - length / 2
    }

    /// `bos` takes the place of each window's first token. `threads` is `-t`.
    pub(super) fn scoring(&self, bos: Option<u32>, threads: Option<usize>) -> Scoring<'_> {
        let threads = threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, NonZeroUsize::get));
        Scoring { windows: self, bos, threads }
    }
}

/// Windows that are ready to run.
pub(super) struct Scoring<'a> {
    windows: &'a Windows,
    bos: Option<u32>,
    /// How many threads may work through the logits, while the engine's own have nothing to do.
    threads: usize,
}

/// One counted position.
struct Position {
    logits: Vec<f32>,
    /// The token that came next.
    target: u32,
}

impl Scoring<'_> {
    pub(super) fn losses(&self, engine: &mut Engine) -> Result<Mean> {
        let mut losses = Mean::default();
        self.run(engine, |positions| {
            for loss in self.map(positions, |_, position| Prediction::new(&position.logits).loss(position.target)) {
                losses.add(loss);
            }
            Ok(losses.mean())
        })?;
        Ok(losses)
    }

    pub(super) fn losses_into_base(&self, engine: &mut Engine, base: &mut BaseWriter) -> Result<Mean> {
        let mut losses = Mean::default();
        self.run(engine, |positions| {
            let scored = self.map(positions, |_, position| {
                let prediction = Prediction::new(&position.logits);
                (prediction.loss(position.target), base::Row::of(&prediction))
            });
            for (loss, row) in scored {
                losses.add(loss);
                base.write_row(&row)?;
            }
            Ok(losses.mean())
        })?;
        Ok(losses)
    }

    pub(super) fn compare(&self, engine: &mut Engine, base: &mut BaseReader) -> Result<Comparison> {
        let mut comparison = Comparison::default();
        self.run(engine, |positions| {
            let rows = positions.iter().map(|_| base.read_row()).collect::<Result<Vec<_>>>()?;
            let differences = self.map(positions, |index, position| {
                Difference::between(&rows[index], &Prediction::new(&position.logits), position.target)
            });
            for difference in differences {
                let Some(difference) = difference else { return Err(base.damaged_row(comparison.losses.count())) };
                comparison.add(&difference);
            }
            Ok(comparison.losses.mean())
        })?;
        Ok(comparison)
    }

    /// Hands `count` every counted position in order, a few at a time. It returns the mean loss so far, which is shown.
    fn run(&self, engine: &mut Engine, mut count: impl FnMut(&[Position]) -> Result<f64>) -> Result<()> {
        let Windows { ids, length } = self.windows;
        let vocabulary = engine.vocabulary();
        if let Some(token) = ids.iter().find(|&&token| token as usize >= vocabulary) {
            bail!("token {token} is beyond the model's vocabulary of {vocabulary}");
        }
        let counted = Windows::counted_in(*length);
        let bar = console::bar("scoring", self.windows.count() as u64, "{pos} of {len} windows");
        for window in ids.chunks_exact(*length) {
            // Nothing is predicted from the last token, so it need not run.
            let mut tokens = window[..length - 1].to_vec();
            tokens[0] = self.bos.unwrap_or(tokens[0]);
            let mut targets = window[length - counted..].iter();
            let mut mean_loss = 0.0;
            engine.truncate(0);
            engine.score_last(&tokens, counted, |logits| {
                let rows = logits.to_vec2::<f32>()?.into_iter().zip(&mut targets);
                let positions: Vec<Position> = rows.map(|(logits, &target)| Position { logits, target }).collect();
                mean_loss = count(&positions)?;
                anyhow::Ok(())
            })?;
            bar.set_message(format!("perplexity {:.4}", mean_loss.exp()));
            bar.inc(1);
        }
        Ok(())
    }

    /// Works through positions on several threads, since each takes an exponential for every token of the vocabulary.
    /// `work` gets a position's index too. The results keep their order, so no figure depends on the number of threads.
    fn map<T: Send>(&self, positions: &[Position], work: impl Fn(usize, &Position) -> T + Sync) -> Vec<T> {
        let least_share = LEAST_LOGITS_FOR_A_THREAD.div_ceil(positions[0].logits.len());
        let share = positions.len().div_ceil(self.threads).max(least_share);
        let work_from = |first: usize| -> Vec<T> {
            (first..positions.len().min(first + share)).map(|index| work(index, &positions[index])).collect()
        };
        std::thread::scope(|scope| {
            let later_shares = (share..positions.len()).step_by(share);
            let threads: Vec<_> = later_shares.map(|first| scope.spawn(move || work_from(first))).collect();
            let mut results = work_from(0);
            for thread in threads {
                results.extend(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            }
            results
        })
    }
}
