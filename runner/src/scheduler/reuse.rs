//! Finding the conversation that a request can reuse the most of, and making that start the request's sequence.

use hotseat_backend_api::Error::Unsupported;

use super::Scheduler;
use crate::prompt::shared_len;
use crate::{Error, Result, Sequence};

/// Restoring this many tokens from RAM takes about as long as computing one, on a machine that computes fast.
const RESTORED_FOR_ONE_COMPUTED: usize = 50;

/// Whether a start of so many tokens leaves so little of a conversation that the rest is not worth keeping.
pub(super) fn is_nearly_all(start: usize, conversation: usize) -> bool {
    100 * start >= 97 * conversation
}

/// A conversation, by its index among those of its kind.
#[derive(Clone, Copy)]
enum Source {
    Idle(usize),
    Running(usize),
    Kept(usize),
}

/// What a text can reuse.
#[derive(Clone, Copy, Default)]
pub(super) struct Reuse {
    source: Option<Source>,
    /// The tokens that it need not compute.
    pub(super) len: usize,
    /// The most tokens that it shares with any conversation. For lack of a snapshot there, that may be more.
    pub(super) shared: usize,
    /// The context that its sequence needs at first, since a kept conversation is restored whole.
    pub(super) least_context: usize,
}

impl Scheduler {
    pub(super) fn find_reuse(&self, index: usize) -> Reuse {
        let request = &self.requests[index];
        let mut best = Reuse::default();
        if !request.reuses_prompt {
            return best;
        }
        let text = &request.text[..request.reusable_len()];

        // Of equal ones the first wins, so the cheapest come first, and among the idle the latest.
        let idle = self.idle.iter().enumerate().rev().map(|(index, sequence)| (Source::Idle(index), sequence));
        let others = self.requests.iter().enumerate();
        let running = others.filter_map(|(index, other)| Some((Source::Running(index), other.sequence()?)));
        for (source, sequence) in idle.chain(running) {
            let shared = shared_len(sequence.tokens(), text);
            best.shared = best.shared.max(shared);
            let len = sequence.resumable(shared);
            if len > best.len {
                best = Reuse { source: Some(source), len, ..best };
            }
        }

        let on_devices = best.len;
        for (index, saved) in self.kept.iter().enumerate() {
            let shared = shared_len(saved.tokens(), text);
            best.shared = best.shared.max(shared);
            let len = saved.resumable(shared);
            let repays_restoring = len.saturating_sub(on_devices) * RESTORED_FOR_ONE_COMPUTED >= saved.tokens().len();
            if len > best.len && repays_restoring && self.fits_beside_first(self.requests.len(), saved.tokens().len()) {
                best = Reuse { source: Some(Source::Kept(index)), len, least_context: saved.tokens().len(), ..best };
            }
        }
        best
    }

    /// A sequence that holds the reused tokens, and has room for at least `context`.
    pub(super) fn resume(&mut self, reuse: Reuse, context: usize) -> Result<Sequence> {
        match reuse.source {
            None => self.empty_sequence(context),
            Some(Source::Idle(index)) => self.resume_idle(index, reuse.len, context),
            Some(Source::Kept(index)) => self.resume_kept(index, reuse.len, context),
            Some(Source::Running(index)) => {
                match self.engine.runner.save_start(self.requests[index].home.sequence_mut(), reuse.len) {
                    Ok(start) => self.restore(&start, context),
                    Err(Error::Backend(Unsupported { .. })) => self.empty_sequence(context),
                    Err(error) => Err(error),
                }
            }
        }
    }

    fn resume_idle(&mut self, index: usize, len: usize, context: usize) -> Result<Sequence> {
        let held = &self.idle[index];
        let continues_it = is_nearly_all(len, held.tokens().len());
        let is_large_enough = held.context() >= context;
        let can_stay = self.has_room_beside(self.staying_context(held), context);

        if !is_large_enough || (can_stay && !continues_it) {
            match self.engine.runner.save_start(&mut self.idle[index], len) {
                Ok(start) => {
                    let held = self.idle.remove(index);
                    if !continues_it {
                        self.idle.extend(held);
                    } else {
                        drop(held);
                    }
                    return self.restore(&start, context);
                }
                Err(Error::Backend(Unsupported { .. })) if is_large_enough => {}
                Err(Error::Backend(Unsupported { .. })) => return self.empty_sequence(context),
                Err(error) => return Err(error),
            }
        }
        let mut sequence = self.idle.remove(index).expect("the index is that of an idle sequence");
        if !continues_it {
            self.keep(&mut sequence);
        }
        sequence.truncate(len);
        Ok(sequence)
    }

    fn resume_kept(&mut self, index: usize, len: usize, context: usize) -> Result<Sequence> {
        let saved = self.kept.take(index);
        let restored = self.restore(&saved, context);
        if restored.is_err() || !is_nearly_all(len, saved.tokens().len()) {
            self.kept.put_back(saved);
        }
        let mut sequence = restored?;
        sequence.truncate(len);
        Ok(sequence)
    }
}
