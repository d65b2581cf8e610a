//! Operations whose memory of earlier tokens has a fixed size.
//!
//! That memory, their *state*, is one row of a buffer that no other view of the operation shares. So saving it is a
//! plain read, and restoring it a plain write.

use super::check::Views;
use crate::{BufferId, Error, Result, View};

/// A short causal convolution over the tokens, each column by itself, and then SiLU:
///
/// ```text
/// output[token] = silu(Σ weight[tap] × input[token − (taps − 1) + tap])
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Convolve {
    /// The activations of consecutive tokens of one sequence.
    pub input: View,
    /// One row, as `[tap][column]`. The first tap is for the oldest token, and the last for the token itself.
    pub weight: View,
    /// One row: the inputs of the `taps − 1` tokens before these, the oldest first. The operation updates it.
    pub state: View,
    /// Whether these are the sequence's first tokens, so that the state counts as zero whatever it holds.
    pub fresh: bool,
    /// The result, as wide as the input.
    pub output: View,
}

impl Convolve {
    /// Describes the operation.
    pub fn new(input: View, weight: View, state: View, fresh: bool, output: View) -> Self {
        Self { input, weight, state, fresh, output }
    }

    /// How many tokens one output depends on, its own among them.
    pub fn taps(&self) -> usize {
        self.weight.width / self.input.width.max(1)
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("Convolve", "output", self.output, buffer_floats)?;
        let input = views.per_token("input", self.input)?;
        let weight = views.one_row("weight", self.weight)?;
        let state = views.one_row("state", self.state)?;
        input.is_apart_from(&state)?;
        weight.is_apart_from(&state)?;

        let width = self.input.width;
        views.output.has_width(width, "the input's")?;
        weight.has_width_in_multiples_of(width, "the input's")?;
        state.has_width((self.taps() - 1) * width, "an input for each tap but the last")?;
        Ok(self.output)
    }
}

/// The heads of a gated delta net.
///
/// They also lay out a token's row of [`DeltaRule::qkv`]. With 2 key heads and 4 value heads, a query or a key being
/// `key_dim` floats and a value `value_dim`:
///
/// ```text
/// | q0 | q1 | k0 | k1 | v0 | v1 | v2 | v3 |
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeltaHeads {
    /// The number of query heads, and of key heads.
    pub key_heads: usize,
    /// The number of value heads: a multiple of `key_heads`.
    pub value_heads: usize,
    /// The dimensions of a query or a key: a multiple of 8.
    pub key_dim: usize,
    /// The dimensions of a value: a multiple of 8.
    pub value_dim: usize,
    /// Whether value heads take the key heads in turns (0, 1, 0, 1), and not in runs (0, 0, 1, 1).
    pub in_turns: bool,
}

impl DeltaHeads {
    /// Heads in which the value heads that share a key head are neighbours.
    pub fn new(key_heads: usize, value_heads: usize, key_dim: usize, value_dim: usize) -> Self {
        Self { key_heads, value_heads, key_dim, value_dim, in_turns: false }
    }

    /// The key head that a value head uses.
    pub fn key_head(&self, value_head: usize) -> usize {
        if self.in_turns { value_head % self.key_heads } else { value_head / (self.value_heads / self.key_heads) }
    }

    /// The floats in a token's qkv row.
    pub fn qkv_width(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    /// The floats of one sequence's state: a matrix for each value head.
    pub fn state_floats(&self) -> usize {
        self.value_heads * self.key_dim * self.value_dim
    }

    /// Whether every field is as its documentation asks, and none is zero.
    pub fn divide(&self) -> bool {
        let is_positive_multiple = |figure: usize, factor| figure > 0 && figure.is_multiple_of(factor);
        is_positive_multiple(self.value_heads, self.key_heads)
            && is_positive_multiple(self.key_dim, 8)
            && is_positive_multiple(self.value_dim, 8)
    }

    fn check(&self, op: &str) -> Result<()> {
        if self.divide() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "{op}.heads: expected value heads in a positive multiple of the key heads, and dimensions in positive \
             multiples of 8, got {self:?}"
        )))
    }
}

/// The gated delta rule. Each value head remembers a matrix `S` that maps keys to values. With its query `q` and key `k`
/// scaled to unit length, each token fades the matrix, corrects it towards its own value `v`, and reads it:
///
/// ```text
/// S ← S × exp(rate × softplus(a + bias))
/// S ← S + k ⊗ sigmoid(b) × (v − kᵀS)
/// output = qᵀS / √key_dim
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DeltaRule {
    /// The number and the sizes of the heads.
    pub heads: DeltaHeads,
    /// For each of one sequence's consecutive tokens its queries, keys and values, as [`DeltaHeads`] draws them.
    pub qkv: View,
    /// For each token every value head's `b`, then every value head's `a`.
    pub gates: View,
    /// One row: every value head's `rate`, which is negative, then every value head's `bias`.
    pub decay: View,
    /// One row: the matrices, as `[value head][key dimension][value dimension]`. The operation updates it.
    pub state: View,
    /// Whether these are the sequence's first tokens, so that the state counts as zero whatever it holds.
    pub fresh: bool,
    /// For each token its value heads' results.
    pub output: View,
}

impl DeltaRule {
    /// Added to the squared length of a query or a key, so that one of zeros can be scaled.
    pub const EPSILON: f32 = 1e-6;

    /// Describes the operation.
    pub fn new(heads: DeltaHeads, [qkv, gates, decay]: [View; 3], state: View, fresh: bool, output: View) -> Self {
        Self { heads, qkv, gates, decay, state, fresh, output }
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let heads = self.heads;
        heads.check("DeltaRule")?;
        let views = Views::writing("DeltaRule", "output", self.output, buffer_floats)?;
        let qkv = views.per_token("qkv", self.qkv)?;
        let gates = views.per_token("gates", self.gates)?;
        let decay = views.one_row("decay", self.decay)?;
        let state = views.one_row("state", self.state)?;
        for input in [&qkv, &gates, &decay] {
            input.is_apart_from(&state)?;
        }

        qkv.has_width(heads.qkv_width(), "the heads' queries, keys and values")?;
        gates.has_width(2 * heads.value_heads, "two gates for each value head")?;
        decay.has_width(2 * heads.value_heads, "a rate and a bias for each value head")?;
        state.has_width(heads.state_floats(), "a matrix for each value head")?;
        views.output.has_width(heads.value_heads * heads.value_dim, "a value for each value head")?;
        Ok(self.output)
    }
}

/// A [`DeltaRule`] in which each key dimension, or *channel*, of a head's matrix fades at a pace of its own (Kimi's
/// delta attention). Only the first line differs:
///
/// ```text
/// S[channel] ← S[channel] × exp(least_log × sigmoid(rate × (a[channel] + bias[channel])))
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ChannelDeltaRule {
    /// The number and the sizes of the heads.
    pub heads: DeltaHeads,
    /// For each of one sequence's consecutive tokens its queries, keys and values, as [`DeltaHeads`] draws them.
    pub qkv: View,
    /// For each token every value head's `b`, which sets how strongly it writes.
    pub write_gates: View,
    /// For each token `a`, as `[value head][channel]`.
    pub forget_gates: View,
    /// One row: every value head's `rate`, which is positive, then `bias`, as `[value head][channel]`.
    pub decay: View,
    /// The logarithm of the least that a token keeps of a channel. It is negative.
    pub least_log: f32,
    /// One row: the matrices, as `[value head][channel][value dimension]`. The operation updates it.
    pub state: View,
    /// Whether these are the sequence's first tokens, so that the state counts as zero whatever it holds.
    pub fresh: bool,
    /// For each token its value heads' results.
    pub output: View,
}

impl ChannelDeltaRule {
    /// Takes all but the forget gates and their bound from `rule`, whose `gates` are the write gates alone.
    pub fn new(rule: DeltaRule, forget_gates: View, least_log: f32) -> Self {
        let DeltaRule { heads, qkv, gates: write_gates, decay, state, fresh, output } = rule;
        Self { heads, qkv, write_gates, forget_gates, decay, least_log, state, fresh, output }
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let heads = self.heads;
        heads.check("ChannelDeltaRule")?;
        let views = Views::writing("ChannelDeltaRule", "output", self.output, buffer_floats)?;
        let qkv = views.per_token("qkv", self.qkv)?;
        let write_gates = views.per_token("write_gates", self.write_gates)?;
        let forget_gates = views.per_token("forget_gates", self.forget_gates)?;
        let decay = views.one_row("decay", self.decay)?;
        let state = views.one_row("state", self.state)?;
        for input in [&qkv, &write_gates, &forget_gates, &decay] {
            input.is_apart_from(&state)?;
        }

        let channels = heads.value_heads * heads.key_dim;
        qkv.has_width(heads.qkv_width(), "the heads' queries, keys and values")?;
        write_gates.has_width(heads.value_heads, "a gate for each value head")?;
        forget_gates.has_width(channels, "a gate for each channel of each value head")?;
        decay.has_width(heads.value_heads + channels, "a rate for each value head and a bias for each channel")?;
        state.has_width(heads.state_floats(), "a matrix for each value head")?;
        views.output.has_width(heads.value_heads * heads.value_dim, "a value for each value head")?;
        Ok(self.output)
    }
}
