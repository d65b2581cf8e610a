//! A request: what its caller gives and hears, and how far it has come.

use std::collections::VecDeque;

use candle_core::Tensor;

use super::Boundaries;
use super::scores::DueScores;
use crate::drafts::Sampled;
use crate::observers::RequestNumber;
use crate::reply::Stop;
use crate::{Error, Sampler, SavedSequence, Sequence, Stats};

/// A prompt to reply to.
#[derive(Debug)]
#[non_exhaustive]
pub struct Request {
    /// Its tokens.
    pub prompt: Vec<u32>,
    /// What chooses the reply's tokens.
    pub sampler: Sampler,
    /// The most tokens in the reply; by default as many as the context has room for.
    pub most_tokens: Option<usize>,
    /// The tokens at which the caller will finish the request, so that no draft goes beyond one.
    pub end_tokens: Vec<u32>,
    /// Whether it may resume from another conversation, as it may by default.
    pub reuses_prompt: bool,
    /// Where later prompts may part from this one.
    pub boundaries: Boundaries,
    /// If present, each token of the reply is [scored](Progress::Scored), with so many of the likeliest beside it.
    pub top_logprobs: Option<usize>,
    /// Whether the prompt's tokens are scored too, from its second on. It then resumes from no other conversation, since
    /// logits are not kept with those.
    pub scores_prompt: bool,
}

impl Request {
    /// A request whose other fields have their defaults.
    pub fn new(prompt: Vec<u32>, sampler: Sampler) -> Self {
        Self {
            prompt,
            sampler,
            most_tokens: None,
            end_tokens: Vec::new(),
            reuses_prompt: true,
            boundaries: Boundaries::default(),
            top_logprobs: None,
            scores_prompt: false,
        }
    }
}

/// Tells one of a scheduler's requests from the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(super) u64);

/// Something that has happened to a request.
#[derive(Debug)]
#[non_exhaustive]
pub enum Progress {
    /// It has its memory, and the model is about to read its prompt.
    #[non_exhaustive]
    Started {
        /// The prompt's first tokens, which need not be computed again.
        reused: usize,
    },
    /// How likely one of its tokens was, by the model's own logits. A reply's token follows its score.
    #[non_exhaustive]
    Scored {
        /// The token's place, counted from the start of the prompt. Each is scored once, in ascending order.
        position: usize,
        /// Its id.
        token: u32,
        /// The natural logarithm of its probability.
        logprob: f32,
        /// The likeliest tokens at that place, each with its log-probability, in descending order.
        likeliest: Vec<(u32, f32)>,
    },
    /// The next token of its reply.
    #[non_exhaustive]
    Token {
        /// Its id.
        token: u32,
        /// Those that it was chosen from, of shape `[vocabulary]`.
        logits: Tensor,
    },
    /// It has reached its [limit](Stop::Limit), or the [end of the context](Stop::ContextFull).
    Stopped(Stop),
    /// It cannot go on. Other requests may.
    Failed(Error),
}

/// Where a request's sequence is.
pub(super) enum Home {
    Nowhere,
    Devices(Sequence),
    /// In RAM, until there is room for it.
    Parked {
        saved: SavedSequence,
        number_in_trace: Option<RequestNumber>,
    },
}

/// A request that has been added, and not yet finished.
pub(super) struct Active {
    pub(super) id: RequestId,
    /// The prompt, and the tokens that have been handed out. Its sequence is a start of this.
    pub(super) text: Vec<u32>,
    pub(super) prompt_len: usize,
    pub(super) sampler: Sampler,
    /// The most tokens that may still be handed out.
    pub(super) room: usize,
    pub(super) end_tokens: Vec<u32>,
    pub(super) reuses_prompt: bool,
    pub(super) boundaries: Boundaries,
    pub(super) top_logprobs: Option<usize>,
    pub(super) due_scores: DueScores,
    pub(super) home: Home,
    /// The lengths at which its sequence is still to get a snapshot, in ascending order.
    pub(super) marks: VecDeque<usize>,
    /// The tokens of its last step that have not been handed out. Between two calls, a draft has foretold all of them.
    pub(super) sampled: VecDeque<Sampled>,
    pub(super) stats: Stats,
    pub(super) has_started: bool,
    /// Whether it has stopped or failed.
    pub(super) is_over: bool,
    /// How many steps of its phase in a row had no room for it.
    pub(super) steps_missed: usize,
    /// Its sequence takes steps alone until it is this long.
    alone_until: usize,
}

impl Active {
    pub(super) fn new(id: RequestId, request: Request) -> Self {
        let positions = if request.scores_prompt { 1..request.prompt.len() } else { 0..0 };
        Self {
            id,
            prompt_len: request.prompt.len(),
            text: request.prompt,
            sampler: request.sampler,
            room: request.most_tokens.unwrap_or(usize::MAX),
            end_tokens: request.end_tokens,
            reuses_prompt: request.reuses_prompt,
            boundaries: request.boundaries,
            top_logprobs: request.top_logprobs,
            due_scores: DueScores { positions, top_count: request.top_logprobs.unwrap_or(0) },
            home: Home::Nowhere,
            marks: VecDeque::new(),
            sampled: VecDeque::new(),
            stats: Stats::default(),
            has_started: false,
            is_over: false,
            steps_missed: 0,
            alone_until: 0,
        }
    }

    pub(super) fn sequence(&self) -> Option<&Sequence> {
        if let Home::Devices(sequence) = &self.home { Some(sequence) } else { None }
    }

    /// The tokens that are in its sequence on the devices.
    pub(super) fn computed(&self) -> usize {
        self.sequence().map_or(0, |sequence| sequence.tokens().len())
    }

    /// Whether it has a sequence on the devices, with room for all of its text.
    pub(super) fn is_seated(&self) -> bool {
        self.sequence().is_some_and(|sequence| sequence.context() >= self.text.len())
    }

    pub(super) fn can_step(&self) -> bool {
        !self.is_over && self.is_seated()
    }

    /// Whether its sequence lacks only the token that was last sampled. If it lacks more, that is read as a prompt.
    pub(super) fn is_decoding(&self) -> bool {
        self.text.len() > self.prompt_len && self.computed() + 1 == self.text.len()
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.computed() < self.alone_until
    }

    /// Notes that a shared step failed which would have made its sequence this long.
    pub(super) fn suspect(&mut self, len: usize) {
        self.alone_until = len;
        // That step may have spoilt the recurrent states, which then go back to a snapshot.
        let sequence = self.home.sequence_mut();
        let number_in_trace = sequence.request;
        sequence.truncate(usize::MAX);
        sequence.request = number_in_trace;
    }

    /// The context that lets it go on for a while: growing a sequence means copying it, so that should be rare.
    pub(super) fn wanted_context(&self, longest: usize) -> usize {
        let growth = (self.text.len() / 8).max(longest / 64).max(16);
        longest.min(self.text.len() + growth.min(self.room))
    }
}

impl Home {
    /// The sequence of a request that is known to be seated.
    pub(super) fn sequence_mut(&mut self) -> &mut Sequence {
        match self {
            Self::Devices(sequence) => sequence,
            _ => panic!("only a seated request takes a step"),
        }
    }
}
