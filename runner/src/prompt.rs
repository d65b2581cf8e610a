//! Making a prompt the whole of an engine's sequence, without running again what the sequence shares with it.

use candle_core::Tensor;

use crate::{Engine, Result};

/// A template may end a prompt with this many tokens, such as an empty thought, that it drops from earlier turns.
pub(crate) const REWRITTEN_TOKENS: usize = 4;

/// How many tokens two texts start with alike.
pub(crate) fn shared_len(first: &[u32], second: &[u32]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}

impl Engine {
    /// Returns the logits of the prompt's last token.
    pub(crate) fn set_prompt(&mut self, prompt: &[u32]) -> Result<Tensor> {
        self.check_prompt(prompt)?;
        let shared = self.shared_with(prompt);
        let is_fork = self.is_fork(shared);
        // The last token runs in any case, for its logits.
        let reused = self.truncate(shared.min(prompt.len().saturating_sub(1)));

        let logits = if self.sequence.is_recurrent() {
            self.prefill_keeping_states(prompt, shared, is_fork)?
        } else if self.sequence.has_rings() {
            self.prefill_keeping_windows(prompt, shared, is_fork)?
        } else {
            self.prefill_rest(prompt)?
        };
        self.show_prompt_to_drafter()?;
        self.runner.stats_mut().reused += reused as u64;
        Ok(logits)
    }

    /// How many tokens the sequence and a text start with alike.
    pub(crate) fn shared_with(&self, text: &[u32]) -> usize {
        shared_len(self.tokens(), text)
    }

    /// Whether a prompt that shares so many tokens starts another conversation. The next turn of the same one parts from
    /// the last prompt near its end, if at all.
    fn is_fork(&self, shared: usize) -> bool {
        // The longest snapshot of recurrent states is at the last prompt's very end, and that of windows near it.
        let margin = if self.sequence.is_recurrent() { REWRITTEN_TOKENS } else { 0 };
        self.sequence.longest_snapshot().is_none_or(|longest| shared + margin < longest)
    }

    /// Appends what the sequence lacks of a prompt that it is the start of.
    pub(crate) fn prefill_rest(&mut self, prompt: &[u32]) -> Result<Tensor> {
        let rest = &prompt[self.tokens().len()..];
        self.runner.prefill_ids(&mut self.sequence, rest)
    }

    /// Takes snapshots where the next prompt is likely to part from this one: after the `shared` tokens, where this one
    /// parted from the last, and near and at its end.
    fn prefill_keeping_states(&mut self, prompt: &[u32], shared: usize, is_fork: bool) -> Result<Tensor> {
        self.snapshot_on_the_way(prompt, shared)?;
        if is_fork {
            self.sequence.mark_fork();
        }
        self.snapshot_on_the_way(prompt, prompt.len().saturating_sub(REWRITTEN_TOKENS))?;
        let logits = self.prefill_rest(prompt)?;
        self.snapshot()?;
        Ok(logits)
    }

    /// Runs the prompt up to `len` and takes a snapshot, if that is between the sequence's end and the prompt's.
    fn snapshot_on_the_way(&mut self, prompt: &[u32], len: usize) -> Result<()> {
        if self.tokens().len() < len && len < prompt.len() {
            self.prefill_rest(&prompt[..len])?;
            self.snapshot()?;
        }
        Ok(())
    }

    /// Windows can take hundreds of MiB, so one snapshot serves for the few tokens after it too. The one near the end
    /// needs no step of its own, since a ring still holds those windows when the whole prompt has run.
    fn prefill_keeping_windows(&mut self, prompt: &[u32], shared: usize, is_fork: bool) -> Result<Tensor> {
        let near_end = prompt.len().saturating_sub(REWRITTEN_TOKENS);
        if is_fork && shared < near_end {
            let fallback = self.sequence.longest_snapshot().unwrap_or(0);
            if fallback + REWRITTEN_TOKENS < shared {
                if self.tokens().len() < shared {
                    self.prefill_rest(&prompt[..shared])?;
                }
                self.snapshot()?;
            }
            self.sequence.mark_fork();
        }
        let logits = self.prefill_rest(prompt)?;
        self.sequence.defer_snapshot(near_end);
        Ok(logits)
    }
}
