//! The operations that models are written in.
//!
//! An operation works on [`View`]s, which have a row for each token unless a field says otherwise. It writes its result
//! to one view, whose buffer none of its inputs may share ([`RmsNorm`] alone may work in place). The rows of
//! an operation that reads or updates what a sequence remembers, such as [`Attention`] or [`DeltaRule`], are all of that
//! sequence.
//!
//! [`AddNorm`], [`GatedNorm`], [`ScaledGate`], [`Gather`] and [`ScatterAdd`] only save time, and a back end may do
//! without them. Those from [`NormAdd`] on are needed by only some model families and cache types, which a back end that declines them
//! cannot run.

mod attention;
mod check;
mod fused;
mod hadamard;
mod kv_cache;
mod matmul;
mod norm_add;
mod picked;
mod recurrent;
mod routed;
mod rowwise;
mod sparse;
mod streams;
#[cfg(test)]
mod tests;

pub use attention::{Attention, RopePairs};
pub use fused::{AddNorm, GatedNorm, ScaledGate};
pub use hadamard::{Hadamard, HeadRope};
pub use kv_cache::{KvCache, State};
pub use matmul::Matmul;
pub use norm_add::{NextNorm, NormAdd};
pub use picked::{Gather, ScatterAdd};
pub use recurrent::{ChannelDeltaRule, Convolve, DeltaHeads, DeltaRule};
pub use routed::{Experts, Route, SigmoidRouting};
pub use rowwise::{Activation, Add, Gate, Gating, RmsNorm, SoftCap};
pub use sparse::{ChoosePools, LARGEST_POOL, LONGEST_INDEX_KEY, PoolKeys, Pooling, SparseAttention};
pub use streams::{GateByMatch, GateStreams, MOST_STREAMS, Sinkhorn, StreamLogits, WeighStreams, WriteStreams};

use crate::{BufferId, Result, View};

/// The most decoded tokens in one operation that mixes tokens, and in any operation on a GPU. The runner cuts more into
/// groups, so that they do not reach the kernels for prompts, which round differently.
pub const GROUP_TOKENS: usize = 8;

/// One unit of queued work.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Op<'a> {
    /// Adds one view to another.
    Add(Add),
    /// Normalises rows, or the heads in them.
    RmsNorm(RmsNorm),
    /// Multiplies by weight matrices.
    Matmul(Matmul<'a>),
    /// Attends over a KV cache, and adds the tokens to it.
    Attention(Attention),
    /// Convolves each column over the latest few tokens.
    Convolve(Convolve),
    /// Takes tokens through a gated delta net's memory.
    DeltaRule(DeltaRule),
    /// Applies a gated activation function.
    Gate(Gate),
    /// Chooses each token's experts.
    Route(Route),
    /// Runs the chosen experts, and sums their results.
    Experts(Experts<'a>),
    /// Adds one view to another, and normalises the sum.
    AddNorm(AddNorm),
    /// Normalises, and gates the result.
    GatedNorm(GatedNorm),
    /// Applies a gated activation function, and scales each token's result by one more gate.
    ScaledGate(ScaledGate),
    /// Copies some rows together.
    Gather(Gather),
    /// Adds rows to some of another view's.
    ScatterAdd(ScatterAdd),
    /// Normalises a block's result, and adds it to a sum.
    NormAdd(NormAdd),
    /// Squeezes values into a range.
    SoftCap(SoftCap),
    /// Makes a block's input from several residual streams, with a gate on every element.
    GateStreams(GateStreams),
    /// Makes a block's input from several residual streams, with a weight on each.
    WeighStreams(WeighStreams),
    /// Adds a block's result to several residual streams.
    WriteStreams(WriteStreams),
    /// Offers one value to several residual streams.
    GateByMatch(GateByMatch),
    /// Takes tokens through a delta net whose memory fades channel by channel.
    ChannelDeltaRule(ChannelDeltaRule),
    /// Makes an indexer's keys.
    PoolKeys(PoolKeys),
    /// Chooses the tokens that sparse attention sees.
    ChoosePools(ChoosePools),
    /// Attends over a part of a KV cache, and adds the tokens to it.
    SparseAttention(SparseAttention),
    /// Spreads outliers, before and after attention on a cache of four bits.
    Hadamard(Hadamard),
}

impl Op<'_> {
    /// Checks all that can be known from the views alone, and returns the view that takes the result.
    ///
    /// `buffer_floats` gives a buffer's length in floats, or 0 if the back end has no such buffer. What depends on
    /// other things that a back end holds is left to [`Matmul::check_weights`], [`KvCache::check_use`] and
    /// [`Experts::fits_pool`].
    ///
    /// ```
    /// use hotseat_backend_api::{BufferId, Op, View, op::Add};
    ///
    /// let add = Op::Add(Add::new(View::new(BufferId(0), 2, 8), View::new(BufferId(1), 2, 16)));
    /// let error = add.check(|_| 32).unwrap_err();
    /// assert_eq!(error.to_string(), "Add.input: expected a width of 16 (the output's), got 8");
    /// ```
    pub fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        match self {
            Op::Add(op) => op.check(buffer_floats),
            Op::RmsNorm(op) => op.check(buffer_floats),
            Op::Matmul(op) => op.check(buffer_floats),
            Op::Attention(op) => op.check(buffer_floats),
            Op::Convolve(op) => op.check(buffer_floats),
            Op::DeltaRule(op) => op.check(buffer_floats),
            Op::Gate(op) => op.check(buffer_floats),
            Op::Route(op) => op.check(buffer_floats),
            Op::Experts(op) => op.check(buffer_floats),
            Op::AddNorm(op) => op.check(buffer_floats),
            Op::GatedNorm(op) => op.check(buffer_floats),
            Op::ScaledGate(op) => op.check(buffer_floats),
            Op::Gather(op) => op.check(buffer_floats),
            Op::ScatterAdd(op) => op.check(buffer_floats),
            Op::NormAdd(op) => op.check(buffer_floats),
            Op::SoftCap(op) => op.check(buffer_floats),
            Op::GateStreams(op) => op.check(buffer_floats),
            Op::WeighStreams(op) => op.check(buffer_floats),
            Op::WriteStreams(op) => op.check(buffer_floats),
            Op::GateByMatch(op) => op.check(buffer_floats),
            Op::ChannelDeltaRule(op) => op.check(buffer_floats),
            Op::PoolKeys(op) => op.check(buffer_floats),
            Op::ChoosePools(op) => op.check(buffer_floats),
            Op::SparseAttention(op) => op.check(buffer_floats),
            Op::Hadamard(op) => op.check(buffer_floats),
        }
    }
}
