//! Recorded routing: reading it in any of several formats, writing it, and making it up.

mod arrays;
mod batch;
mod builder;
mod csv;
mod cursor;
mod jsonl;
mod mct;
mod numbering;
mod numpy;
mod ram_setup;
mod read;
mod save;
mod signal;
mod source;
mod stated;
mod synthetic;
mod understood;
mod verdict;
mod write;

use std::ops::Range;
use std::sync::Arc;

pub use arrays::Arrays;
use builder::{Builder, check_size};
pub(crate) use numbering::Numbering;
pub use ram_setup::RamSetup;
use signal::Signal;
pub use stated::Stated;
pub use verdict::Verdict;
pub use write::{Choices, Writer};

use crate::{Allowance, Input, ModelShape, OnMiss, Pacing};

const VERSION: u64 = 1;
const MOST_LAYERS: usize = 4096;
/// No model has more layers, so a longer dimension of a foreign file is that of the tokens.
const MOST_LIKELY_LAYERS: usize = 128;
const MOST_EXPERTS: usize = u16::MAX as usize;
/// Weights are kept to four decimals.
pub(crate) const WEIGHT_UNIT: f32 = 1e4;

/// A weight as a trace keeps it. A live run shows its policy the same, so that a replay decides alike.
pub fn round_weight(weight: f32) -> f32 {
    f32::from(encode_weight(weight)) / WEIGHT_UNIT
}

pub(crate) fn encode_weight(weight: f32) -> u16 {
    (weight * WEIGHT_UNIT + 0.5) as u16
}

/// Whether a token belonged to a prompt or to a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// A policy may learn from it, but admits nothing.
    Prefill,
    /// Each of its layers is an event.
    Decode,
}

/// What a trace says of the run as a whole.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Header {
    /// The model's name.
    pub model: String,
    /// Its shape. Where a trace gives no sizes, every expert counts as one byte.
    pub shape: ModelShape,
    /// The run's cache policy, if it had a cache.
    pub policy: Option<String>,
    /// The profile that the policy was given.
    pub profile: Option<Arc<[u64]>>,
    /// The allowance that the run started with.
    pub allowance: Allowance,
    /// When in a step the allowance could be spent.
    pub pacing: Pacing,
    /// Who computed its misses.
    pub on_miss: OnMiss,
    /// Whether requests may take turns, so that a number that comes back is the same request. Otherwise every change of
    /// number starts a request, unless the trace has a joint step.
    pub may_interleave: bool,
    /// The number of requests at a time, if the steps were put together by [`Trace::batched`] and not run that way.
    pub batch: Option<usize>,
    /// The run's RAM cache, if it read experts from disk.
    pub ram: Option<RamSetup>,
}

impl Header {
    /// The header of a run without a cache.
    pub fn new(model: impl Into<String>, shape: ModelShape) -> Self {
        Self {
            model: model.into(),
            shape,
            policy: None,
            profile: None,
            allowance: Allowance::Unlimited,
            pacing: Pacing::Unpaced,
            on_miss: OnMiss::Cpu,
            may_interleave: false,
            batch: None,
            ram: None,
        }
    }

    /// The shape to lay a [`RamCache`](crate::RamCache) out for. It has the layers that the run read from disk, or if
    /// there were none, those that may be cached on a device, since they are the host's.
    pub fn ram_shape(&self) -> ModelShape {
        let ModelShape { experts, top_k, expert_bytes, pools } = &self.shape;
        let mut shape = ModelShape::new(*experts, *top_k, expert_bytes.clone());
        if let Some(ram) = &self.ram {
            shape.pools.clone_from(&ram.pools);
            return shape;
        }
        // Devices keep their pools apart, but share one RAM.
        for (ram_pool, device_pool) in shape.pools.iter_mut().zip(pools) {
            if device_pool.is_none() {
                *ram_pool = None;
            }
        }
        shape
    }

    /// Whether the experts' sizes are known.
    pub fn has_sizes(&self) -> bool {
        self.shape.expert_bytes.iter().any(|&bytes| bytes > 1)
    }
}

/// Something that was done to the cache between two steps.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Control {
    /// The allowance changed.
    Allowance(Allowance),
    /// The policy was swapped for this one.
    Policy(String),
    /// The cache was emptied, and its policy started afresh.
    Reset,
}

#[derive(Clone, Copy, Debug)]
struct Head {
    start: usize,
    request: u32,
    token: Option<u32>,
    phase: Phase,
    verdict: Verdict,
    /// Whether it belongs to the same joint step as the row before it.
    joins_step: bool,
}

/// A trace in memory, at two bytes for each access and two more for its weight.
#[derive(Clone, Debug)]
pub struct Trace {
    header: Header,
    heads: Vec<Head>,
    /// The number of experts in each layer of each row.
    lengths: Vec<u16>,
    experts: Vec<u16>,
    /// Parallel to `experts`, or shorter if any row had none.
    weights: Vec<u16>,
    /// In the unit of weights.
    scores: Signal,
    look_ahead: Signal,
    /// Each with the number of rows before it.
    controls: Vec<(usize, Control)>,
    has_joint_steps: bool,
    warnings: Vec<String>,
    origin: understood::Origin,
}

/// One token of a prompt or of a decode step.
///
/// Where a file has a decode step of several tokens but not their requests, one row has the experts of them all.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Row<'a> {
    /// The request that it belongs to.
    pub request: u32,
    /// Its phase.
    pub phase: Phase,
    /// The token's id, where it is known.
    pub token: Option<u32>,
    /// Whether it was a draft, and what became of it. A prompt's tokens count as [`Verdict::Sampled`].
    pub verdict: Verdict,
    trace: &'a Trace,
    index: usize,
    start: usize,
    lengths: &'a [u16],
}

impl<'a> Row<'a> {
    /// Each layer's experts, by descending weight.
    pub fn experts(self) -> impl Iterator<Item = &'a [u16]> {
        self.places().map(|place| &self.trace.experts[place])
    }

    /// The weights of those experts, or none if the trace lacks them.
    pub fn weights(self) -> impl Iterator<Item = impl Iterator<Item = f32>> {
        self.places().map(|place| self.trace.weights_at(place))
    }

    /// Each layer's [scores](crate::DecodeToken::scores), which are empty where the trace lacks them.
    pub fn scores(self) -> impl Iterator<Item = impl ExactSizeIterator<Item = f32>> {
        (0..self.lengths.len()).map(move |layer| self.scores_in(layer))
    }

    /// Each layer's [look-ahead](crate::DecodeToken::look_ahead), as experts of the
    /// [next layer that has any](ModelShape::next_layer_with_experts). It is empty where the trace lacks it.
    pub fn look_ahead(self) -> impl Iterator<Item = &'a [u16]> {
        (0..self.lengths.len()).map(move |layer| self.look_ahead_in(layer))
    }

    pub(crate) fn scores_in(self, layer: usize) -> impl ExactSizeIterator<Item = f32> {
        self.trace.scores.list(self.index, layer).iter().map(|&score| f32::from(score) / WEIGHT_UNIT)
    }

    pub(crate) fn look_ahead_in(self, layer: usize) -> &'a [u16] {
        self.trace.look_ahead.list(self.index, layer)
    }

    /// Where each layer's accesses stand among all of the trace's.
    pub(crate) fn places(self) -> impl Iterator<Item = Range<usize>> {
        self.lengths.iter().scan(self.start, |end, &len| Some(std::mem::replace(end, *end + usize::from(len))..*end))
    }
}

impl Trace {
    /// What it says of the run as a whole.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// What was wrong with the file, but did not keep the rest from being used.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Whether every access has a router weight.
    pub fn has_weights(&self) -> bool {
        self.weights.len() == self.experts.len()
    }

    /// Whether a replay can give a policy this input. Scores and the look-ahead may be absent from some steps.
    pub fn provides(&self, input: Input) -> bool {
        match input {
            Input::Weights => self.has_weights(),
            Input::Future => true,
            Input::Scores => !self.scores.is_empty(),
            Input::LookAhead => !self.look_ahead.is_empty(),
        }
    }

    /// The number of decode steps. A joint step is one, with a row for each of its tokens.
    pub fn steps(&self) -> usize {
        self.decode_steps().count()
    }

    /// The indices of each decode step's [`rows`](Self::rows), in order.
    pub fn decode_steps(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + Clone {
        self.all_steps().filter(|rows| self.heads[rows.start].phase == Phase::Decode)
    }

    /// The same, with each prompt token as a step of its own among them.
    pub(crate) fn all_steps(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + Clone {
        let first_rows = (0..self.heads.len()).filter(|&row| !self.heads[row].joins_step);
        first_rows.map(|first| {
            let joined = self.heads[first + 1..].iter().take_while(|head| head.joins_step).count();
            first..first + 1 + joined
        })
    }

    /// The rows, in the order in which they ran.
    pub fn rows(&self) -> impl DoubleEndedIterator<Item = Row<'_>> + ExactSizeIterator + Clone {
        (0..self.heads.len()).map(|index| self.row(index))
    }

    /// One of the [`rows`](Self::rows).
    pub fn row(&self, index: usize) -> Row<'_> {
        let Head { start, request, token, phase, verdict, .. } = self.heads[index];
        let layers = self.header.shape.layers();
        Row {
            request,
            phase,
            token,
            verdict,
            trace: self,
            index,
            start,
            lengths: &self.lengths[index * layers..][..layers],
        }
    }

    /// Each expert's uses by decoded tokens, layer by layer. Rejected drafts count, since the cache serves them too.
    pub fn profile(&self) -> Arc<[u64]> {
        let experts = self.header.shape.experts;
        let mut uses = vec![0; self.header.shape.layers() * experts];
        for row in self.rows().filter(|row| row.phase == Phase::Decode) {
            for (chosen, uses) in row.experts().zip(uses.chunks_mut(experts)) {
                chosen.iter().for_each(|&expert| uses[usize::from(expert)] += 1);
            }
        }
        uses.into()
    }

    pub(crate) fn controls(&self) -> &[(usize, Control)] {
        &self.controls
    }

    pub(crate) fn may_interleave(&self) -> bool {
        self.header.may_interleave || self.has_joint_steps
    }

    /// Every row's experts, one after another.
    pub(crate) fn accesses(&self) -> &[u16] {
        &self.experts
    }

    pub(crate) fn weights_at(&self, place: Range<usize>) -> impl Iterator<Item = f32> {
        let weights = if self.has_weights() { &self.weights[place] } else { &[] };
        weights.iter().map(|&weight| f32::from(weight) / WEIGHT_UNIT)
    }
}
