//! One reply that the scheduler is working on: from its tokens to what its client is sent.

use std::time::{Duration, Instant};

use hotseat_checkpoint::Tokenizer;
use hotseat_runner::reply::{self, Reply, Stop};
use hotseat_runner::{Request, RequestId, Scheduler, Stats};

use crate::event::{Ending, Piece, Recap, Unsent};
use crate::logprobs::{Logprobs, Scored};
use crate::prepare::{Prepared, PreparedPrompt};
use crate::raw::lines::{Lines, Verdict};
use crate::raw::offsets::Counter;
use crate::refusal::Result;

/// A reply, as far as it has come. Its methods take the request that it was begun with.
pub(super) struct Answer<'a> {
    pub(super) id: RequestId,
    /// Which of the request's prompts it replies to.
    pub(super) prompt_index: usize,
    tokenizer: &'a Tokenizer,
    reply: Reply<'a>,
    lines: Lines,
    unsent: Unsent,
    /// Those of the reply's next token, which has not come yet.
    next_logprobs: Option<Logprobs>,
    offsets: Counter,
    first_token_at: Option<Instant>,
}

impl<'a> Answer<'a> {
    /// Gives one of a request's choices to the scheduler. They are numbered prompt by prompt.
    pub(super) fn begin(
        prepared: &Prepared,
        choice: usize,
        scheduler: &mut Scheduler,
        tokenizer: &'a Tokenizer,
    ) -> Result<Self> {
        let prompt_index = choice / prepared.raw.copies;
        let prompt = &prepared.prompts[prompt_index];
        let scores_prompt = prepared.raw.echoes && prepared.top_logprobs.is_some();
        let mut request = Request::new(prompt.ids.clone(), prepared.samplers.make(choice % prepared.raw.copies));
        request.most_tokens = prepared.rules.most_tokens;
        request.end_tokens = tokenizer.end_tokens().to_vec();
        request.reuses_prompt = prepared.reuses_prompt;
        request.boundaries = prompt.boundaries.clone();
        request.top_logprobs = prepared.top_logprobs;
        request.scores_prompt = scores_prompt;
        let id = scheduler.add(request)?;

        let prompt_text = prompt.text.as_ref().map_or("", |shown| &shown.text);
        let mut unsent = Unsent::new(prepared.is_stream, choice);
        if prepared.raw.echoes {
            unsent.add(reply::Event::Content(prompt_text.to_owned()));
        }
        if scores_prompt {
            let chosen = Scored::new(prompt.ids[0], None, tokenizer);
            unsent.add_logprobs(Logprobs { chosen, top: Vec::new(), text_offset: 0 });
        }
        Ok(Self {
            id,
            prompt_index,
            tokenizer,
            reply: Reply::new(tokenizer, prepared.rules.clone()),
            lines: Lines::new(prepared.raw.line_limits),
            unsent,
            next_logprobs: None,
            offsets: Counter::starting_at(prompt_text.chars().count()),
            first_token_at: None,
        })
    }

    pub(super) fn prompt<'p>(&self, prepared: &'p Prepared) -> &'p PreparedPrompt {
        &prepared.prompts[self.prompt_index]
    }

    pub(super) fn has_read_prompt(&self) -> bool {
        self.first_token_at.is_some()
    }

    /// Takes the score of the token at `position`, which is in the prompt or else the reply's next.
    pub(super) fn score(&mut self, prepared: &Prepared, position: usize, chosen: Scored, top: Vec<Scored>) {
        let in_prompt = self.prompt(prepared).text.as_ref().and_then(|shown| shown.offsets.get(position));
        if let Some(&text_offset) = in_prompt {
            return self.unsent.add_logprobs(Logprobs { chosen, top, text_offset });
        }
        let text_offset = self.offsets.characters;
        let is_shown = prepared.shows(chosen.token);
        self.offsets.push(&if is_shown { chosen.bytes.clone() } else { self.tokenizer.bytes(chosen.token) });
        self.next_logprobs = Some(Logprobs { chosen, top, text_offset });
    }

    /// Adds a token, and returns what a stream is to send now.
    pub(super) fn push(&mut self, prepared: &Prepared, token: u32) -> Option<Piece> {
        self.first_token_at.get_or_insert_with(Instant::now);
        // With `echo`, harnesses take the last entry to be the generated token's and drop it, so an end token needs one.
        let is_hidden_end = self.tokenizer.end_tokens().contains(&token) && !prepared.shows(token);
        let is_listed = prepared.raw.echoes || !is_hidden_end;
        if let Some(logprobs) = self.next_logprobs.take()
            && is_listed
        {
            self.unsent.add_logprobs(logprobs);
        }
        let events = self.reply.push(token);
        self.gather(events);
        self.unsent.take_piece()
    }

    pub(super) fn stop(&mut self, stop: Stop) {
        let events = self.reply.finish(stop);
        self.gather(events);
    }

    /// Passes events on, as far as the limits on lines allow.
    fn gather(&mut self, events: Vec<reply::Event>) {
        let elapsed = self.first_token_at.map_or(Duration::ZERO, |start| start.elapsed());
        let mut is_out_of_time = false;
        for event in events {
            if let reply::Event::Content(text) = &event {
                match self.lines.judge(text, elapsed) {
                    Verdict::GoOn => {}
                    Verdict::OutOfTime => is_out_of_time = true,
                    Verdict::CutAt(len) => {
                        if len > 0 {
                            self.unsent.add(reply::Event::Content(text[..len].to_owned()));
                        }
                        return self.unsent.add(reply::Event::Stop(Stop::Limit));
                    }
                }
            }
            self.unsent.add(event);
        }
        if is_out_of_time {
            self.stop(Stop::Limit);
        }
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.unsent.has_stopped()
    }

    pub(super) fn into_ending(self, prepared: &Prepared, stats: Stats) -> Result<Ending> {
        let prompt = self.prompt(prepared);
        let mut ending = self.unsent.into_ending(prompt.ids.len(), stats)?;
        if let Some(settings) = &prepared.generation_settings
            && let Some(shown) = &prompt.text
        {
            ending.recap = Some(Recap {
                prompt: shown.text.clone(),
                is_prompt_truncated: prompt.is_truncated,
                generation_settings: settings.clone(),
                has_new_line: self.lines.has_new_line,
            });
        }
        Ok(ending)
    }
}
