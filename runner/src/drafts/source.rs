//! What a source of drafts is, and what it is told.

use candle_core::Tensor;

use super::likeliest::likeliest;
use crate::{Result, Runner, Sampling, Sequence};

/// A token that may come next.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Guess {
    /// Its id.
    pub token: u32,
    /// How likely its source takes it to be right if the guesses before it are, from 0 to 1. The engine learns what each
    /// source's figures are worth, so they need only rank its guesses.
    pub confidence: f32,
}

impl Guess {
    /// A guess.
    pub fn new(token: u32, confidence: f32) -> Self {
        Self { token, confidence }
    }
}

/// Guesses how a text goes on. The engine times it, learns how often it is right, and asks it for as long as that pays.
/// A wrong guess costs time, and never changes the text.
///
/// ```
/// use hotseat_runner::{DraftRequest, DraftSource, Guess, Result};
///
/// /// Expects a reply to follow a known text.
/// struct Expected(Vec<u32>);
///
/// impl DraftSource for Expected {
///     fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>> {
///         let next = self.0.strip_prefix(request.text()).and_then(|rest| rest.first());
///         Ok(next.map(|&token| Guess::new(token, 0.9)))
///     }
/// }
/// ```
pub trait DraftSource: Send {
    /// The token after the request's text, or none to end the draft. Until a draft ends, each request has the text of
    /// the one before and that one's guess. A source may not be asked at all for many tokens.
    fn guess(&mut self, request: &mut DraftRequest) -> Result<Option<Guess>>;

    /// Hears that the request's text is a prompt which the model has just read. The time counts as the prompt's.
    fn read_prompt(&mut self, _request: &mut DraftRequest) -> Result<()> {
        Ok(())
    }
}

/// A text to go on from.
pub struct DraftRequest<'a> {
    pub(super) text: &'a [u32],
    pub(super) guessed: usize,
    /// Absent where no sampler chooses the tokens.
    pub(super) sampling: Option<&'a Sampling>,
    pub(super) runner: &'a mut Runner,
    /// It lacks the text's guesses, and the sampled token before them.
    pub(super) sequence: &'a mut Sequence,
}

impl DraftRequest<'_> {
    /// All the tokens so far: the prompt, the reply, and the source's own guesses.
    pub fn text(&self) -> &[u32] {
        self.text
    }

    /// How many of those are guesses. At 0 a new draft begins.
    pub fn guessed(&self) -> usize {
        self.guessed
    }

    /// The best guess by some logits of shape `[vocabulary]`, under the reply's bans, biases and penalties.
    pub fn likeliest(&self, logits: &Tensor) -> Result<Option<Guess>> {
        Ok(self.likeliest_of(logits.to_vec1()?))
    }

    pub(super) fn likeliest_of(&self, mut logits: Vec<f32>) -> Option<Guess> {
        // Another model may pad its vocabulary further.
        logits.truncate(self.runner.vocabulary());
        if let Some(sampling) = self.sampling {
            sampling.adjust_and_ban(&mut logits, self.text);
        }
        likeliest(&logits)
    }
}
