//! Following one reply through its grammar.

use std::fmt::{self, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};

use llguidance::Matcher;

use super::calls::is_strict;
use super::lark::Lark;
use super::trigger::Trigger;
use super::{ChatReply, Form, Vocabulary, compile, invalid};
use crate::{Error, Result};

/// The tokens that one reply may go on with. Give it to [`Sampler::constrain`](crate::Sampler::constrain).
#[derive(Clone)]
pub struct Constraint {
    /// The grammar's state before the reply's first token.
    at_start: Matcher,
    /// Its state after the first `matched` of `tokens`. It catches up only when it is asked something.
    matcher: Matcher,
    matched: usize,
    /// Present if the reply is free until it begins a call: as it was before the reply's first token.
    trigger_at_start: Option<Trigger>,
    /// The same after those `matched` tokens. It is gone once a call has begun, and only then does the matcher count.
    trigger: Option<Trigger>,
    /// The tokens that have been sampled. Those from `position` on were sampled ahead, in a step with a draft.
    tokens: Vec<u32>,
    position: usize,
    end_tokens: Vec<u32>,
    has_slow_masks: bool,
}

// A sampler must be both, for programs that are written against the release. llguidance catches its own panics,
// and its matcher then fails every later question, so nothing half changed can be seen.
impl UnwindSafe for Constraint {}
impl RefUnwindSafe for Constraint {}

fn failure_in_reply(error: impl Display) -> Error {
    invalid(format!("the reply cannot be kept to its schema or grammar any further: {}", compile::cause(error)))
}

impl Constraint {
    /// For a reply that is all in a form, from its first token. That suits a prompt which is no chat.
    pub fn new(vocabulary: &Vocabulary, form: &Form) -> Result<Self> {
        let matcher = compile::in_own_thread(|| {
            let mut lark = Lark::new(Some(vocabulary));
            let start = form.write(&mut lark)?;
            compile::matcher(vocabulary, lark.finish(&start))
        })?;
        Ok(Self::starting_at(matcher, vocabulary, Some(form)))
    }

    /// For the assistant's turn in a chat: any thought is free, and an answer in the form or calls follow it.
    ///
    /// A reply that has no form and need not call has a constraint only if one of its tools is `strict`. It is then free
    /// until it begins a call outside a thought.
    pub fn for_chat(vocabulary: &Vocabulary, reply: &ChatReply) -> Result<Option<Self>> {
        if reply.form.is_none() && !reply.must_call {
            return reply.turn.tools.iter().any(is_strict).then(|| Self::for_calls(vocabulary, reply)).transpose();
        }
        let matcher = compile::in_own_thread(|| {
            let matcher = compile::matcher(vocabulary, reply.grammar(vocabulary)?)?;
            let begun = vocabulary.trie().greedy_tokenize(reply.begun_answer().as_bytes());
            // A begun answer that is no start of the form, such as "The answer is ", is a lead-in to all of it.
            let mut after_begun = matcher.deep_clone();
            let is_start_of_form = !begun.is_empty() && after_begun.consume_tokens(&begun).is_ok();
            Ok(if is_start_of_form { after_begun } else { matcher })
        })?;
        Ok(Some(Self::starting_at(matcher, vocabulary, reply.form.filter(|_| !reply.must_call))))
    }

    fn for_calls(vocabulary: &Vocabulary, reply: &ChatReply) -> Result<Self> {
        compile::in_own_thread(|| {
            let (grammar, trigger) = reply.grammar_after_trigger(vocabulary)?;
            let constraint = Self::starting_at(compile::matcher(vocabulary, grammar)?, vocabulary, None);
            Ok(Self { trigger_at_start: Some(trigger.clone()), trigger: Some(trigger), ..constraint })
        })
    }

    fn starting_at(matcher: Matcher, vocabulary: &Vocabulary, form: Option<&Form>) -> Self {
        Self {
            at_start: matcher.clone(),
            matcher,
            matched: 0,
            trigger_at_start: None,
            trigger: None,
            tokens: Vec::new(),
            position: 0,
            end_tokens: vocabulary.trie().eos_tokens().to_vec(),
            has_slow_masks: form.is_some_and(Form::has_slow_masks),
        }
    }

    /// How many tokens the reply has.
    pub(crate) fn position(&self) -> usize {
        self.position
    }

    /// Moves among the tokens that have been pushed. It costs nothing unless the next question is about an earlier place.
    pub(crate) fn set_position(&mut self, position: usize) {
        self.position = position;
    }

    /// Adds a token that has just been found to be allowed.
    pub(crate) fn push(&mut self, token: u32) {
        self.tokens.truncate(self.position);
        self.tokens.push(token);
        self.position += 1;
    }

    /// Whether asking about a few tokens with [`allows`](Self::allows) is much quicker than a [`mask`](Self::mask).
    pub(crate) fn has_slow_masks(&self) -> bool {
        self.has_slow_masks
    }

    /// Makes every token that cannot come next impossible.
    pub(crate) fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        /// llguidance keeps a bit for each token, in words of this many.
        const WORD_BITS: usize = u32::BITS as usize;
        let Some(matcher) = self.caught_up()? else { return Ok(()) };
        let allowed = matcher.compute_mask_or_eos().map_err(failure_in_reply)?;
        // The embedding may have more rows than the tokenizer has tokens.
        let words = allowed.as_slice().iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(WORD_BITS).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    /// Whether a token may come next. Once the form is complete, and cannot go on, only the mask has the end tokens.
    pub(crate) fn allows(&mut self, token: u32) -> Result<bool> {
        let Some(matcher) = self.caught_up()? else { return Ok(true) };
        let id_count = matcher.tok_env().map_err(failure_in_reply)?.tok_trie().vocab_size();
        Ok((token as usize) < id_count && matcher.validate_tokens(&[token]).map_err(failure_in_reply)? == 1)
    }

    /// A token that ends the reply, if that may end here.
    pub(crate) fn end_token(&mut self) -> Result<Option<u32>> {
        let Some(matcher) = self.caught_up()? else { return Ok(None) };
        let is_complete = matcher.is_accepting().map_err(failure_in_reply)?;
        Ok(is_complete.then_some(self.end_tokens[0]))
    }

    /// The matcher, at the present position, unless the reply is still free there.
    fn caught_up(&mut self) -> Result<Option<&mut Matcher>> {
        if self.matched > self.position {
            self.matcher = self.at_start.clone();
            self.trigger = self.trigger_at_start.clone();
            self.matched = 0;
        }
        for &token in &self.tokens[self.matched..self.position] {
            if let Some(trigger) = &mut self.trigger {
                let environment = self.matcher.tok_env().map_err(failure_in_reply)?;
                // A marker whose own token goes on in a way that no call does, as with a backtick, was only mentioned.
                if let Some(begun) = trigger.push(token, environment.tok_trie())
                    && self.matcher.validate_tokens(&begun).map_err(failure_in_reply)? == begun.len()
                {
                    self.matcher.consume_tokens(&begun).map_err(failure_in_reply)?;
                    self.trigger = None;
                }
            } else if self.matcher.is_error() || !self.matcher.is_stopped() {
                // Once the matcher has stopped, all that follows is end tokens.
                self.matcher.consume_token(token).map_err(failure_in_reply)?;
            }
            self.matched += 1;
        }
        Ok(self.trigger.is_none().then_some(&mut self.matcher))
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Constraint").field("position", &self.position).finish_non_exhaustive()
    }
}
