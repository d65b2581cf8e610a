//! An order: a job in hand, with the replies that it asks for. Most have one, and a batch has one for each prompt.

use hotseat_checkpoint::Tokenizer;
use hotseat_runner::{Progress, Scheduler};

use super::answering::Answer;
use crate::event::{Event, Start};
use crate::logprobs::Scored;
use crate::prepare::Prepared;
use crate::queue::Job;
use crate::refusal::Result;

pub(super) struct Order<'a> {
    pub(super) job: Job,
    pub(super) prepared: Prepared,
    tokenizer: &'a Tokenizer,
    /// The replies that the scheduler has.
    pub(super) running: Vec<Answer<'a>>,
    /// How many have been begun, which is done in their order.
    begun: usize,
    has_announced_start: bool,
}

impl<'a> Order<'a> {
    pub(super) fn new(job: Job, prepared: Prepared, tokenizer: &'a Tokenizer) -> Self {
        Self { job, prepared, tokenizer, running: Vec::new(), begun: 0, has_announced_start: false }
    }

    fn has_more(&self) -> bool {
        self.begun < self.prepared.prompts.len() * self.prepared.raw.copies
    }

    pub(super) fn is_done(&self) -> bool {
        self.running.is_empty() && !self.has_more()
    }

    /// How many of the server's places it takes. It keeps one between two replies.
    pub(super) fn places(&self) -> usize {
        self.running.len().max(1)
    }

    /// Further replies to a prompt wait until the first has read it, so that they can reuse that.
    pub(super) fn can_begin_another(&self) -> bool {
        let prompt_index = self.begun / self.prepared.raw.copies;
        let of_same_prompt = || self.running.iter().filter(|answer| answer.prompt_index == prompt_index);
        let is_read = of_same_prompt().count() == 0 || of_same_prompt().any(Answer::has_read_prompt);
        self.has_more() && is_read
    }

    pub(super) fn begin_another(&mut self, scheduler: &mut Scheduler) -> Result<()> {
        self.running.push(Answer::begin(&self.prepared, self.begun, scheduler, self.tokenizer)?);
        self.begun += 1;
        Ok(())
    }

    /// Tells the running reply at `index` what has happened, and the client what it has to know. `model` is the loaded
    /// one's place in the catalogue.
    pub(super) fn follow(&mut self, index: usize, progress: Progress, model: usize) -> Result<()> {
        let answer = &mut self.running[index];
        match progress {
            Progress::Started { reused, .. } if !self.has_announced_start => {
                self.has_announced_start = true;
                let prompt_tokens = answer.prompt(&self.prepared).ids.len();
                _ = self.job.events.send(Event::Started(Start { model, prompt_tokens, reused_tokens: reused }));
            }
            Progress::Scored { position, token, logprob, likeliest, .. } => {
                let scored = |token, logprob| Scored::new(token, Some(logprob), self.tokenizer);
                let top = likeliest.into_iter().map(|(token, logprob)| scored(token, logprob)).collect();
                answer.score(&self.prepared, position, scored(token, logprob), top);
            }
            Progress::Token { token, .. } => {
                if let Some(piece) = answer.push(&self.prepared, token) {
                    _ = self.job.events.send(Event::Piece(piece));
                }
            }
            Progress::Stopped(stop) => answer.stop(stop),
            Progress::Failed(error) => return Err(error.into()),
            _ => {}
        }
        Ok(())
    }
}
