//! One job that the scheduler is working on: from its tokens to what its client is sent.

use hotseat_checkpoint::Tokenizer;
use hotseat_runner::candle_core::Tensor;
use hotseat_runner::reply::{self, Reply, Stop};
use hotseat_runner::{Request, RequestId, Scheduler, Stats};

use super::preparing::Ready;
use crate::event::{Event, Start, Unsent};
use crate::prepare::Prepared;
use crate::queue::Job;
use crate::refusal::Result;

/// A reply, as far as it has come.
pub(super) struct Answer<'a> {
    pub(super) id: RequestId,
    tokenizer: &'a Tokenizer,
    reply: Reply<'a>,
    unsent: Unsent,
    prompt_tokens: usize,
}

impl<'a> Answer<'a> {
    /// Gives a request to the scheduler.
    pub(super) fn begin(ready: Ready, scheduler: &mut Scheduler, tokenizer: &'a Tokenizer) -> Result<Self> {
        let Prepared { prompt, boundaries, sampler, rules } = ready.prepared;
        let prompt_tokens = prompt.len();
        let mut request = Request::new(prompt, sampler);
        request.most_tokens = rules.most_tokens;
        request.end_tokens = tokenizer.end_tokens().to_vec();
        request.reuses_prompt = ready.reuses_prompt;
        request.boundaries = boundaries;
        let id = scheduler.add(request)?;
        Ok(Self { id, tokenizer, reply: Reply::new(tokenizer, rules), unsent: ready.unsent, prompt_tokens })
    }

    pub(super) fn announce_start(&self, job: &Job, model: usize, reused_tokens: usize) {
        _ = job.events.send(Event::Started(Start { model, prompt_tokens: self.prompt_tokens, reused_tokens }));
    }

    /// Adds a token, which was chosen from `logits`, and sends a stream what has become known.
    pub(super) fn push(&mut self, job: &Job, token: u32, logits: &Tensor) -> Result<()> {
        let events = self.reply.push(token);
        self.gather(events, Some(logits))?;
        if let Some(piece) = self.unsent.take_piece() {
            _ = job.events.send(Event::Piece(piece));
        }
        Ok(())
    }

    pub(super) fn stop(&mut self, stop: Stop) -> Result<()> {
        let events = self.reply.finish(stop);
        self.gather(events, None)
    }

    fn gather(&mut self, events: Vec<reply::Event>, logits: Option<&Tensor>) -> Result<()> {
        for event in events {
            self.unsent.add(event, logits, self.tokenizer)?;
        }
        Ok(())
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.unsent.has_stopped()
    }

    pub(super) fn into_last_event(self, stats: Stats) -> Result<Event> {
        let ending = self.unsent.into_ending(self.prompt_tokens, stats)?;
        Ok(Event::Ended(Box::new(ending)))
    }
}
