//! Several residual streams (hyper-connections).
//!
//! A token's row holds its `n` streams one after another, each as wide as a block's input. Before a block,
//! [`GateStreams`] or [`WeighStreams`] makes that input from them. After it, [`WriteStreams`] adds its result to each.

use super::NextNorm;
use super::check::{Named, Views, expect};
use super::norm_add::Handover;
use crate::{BufferId, Result, View};

/// The most residual streams. A kernel holds one column of each in registers.
pub const MOST_STREAMS: usize = 8;

/// Requires a view to hold whole streams of this width, and returns how many.
fn count_streams(streams: Named, width: usize) -> Result<usize> {
    streams.has_width_in_multiples_of(width, "one stream's")?;
    let count = streams.width() / width;
    if count > MOST_STREAMS {
        return Err(streams.refuse(format_args!("at most {MOST_STREAMS} streams"), count));
    }
    Ok(count)
}

/// The mean of the streams, with a gate on every element:
///
/// ```text
/// output = Σ sigmoid(gates[stream]) × streams[stream] / n
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GateStreams {
    /// The streams.
    pub streams: View,
    /// A gate for each of their columns.
    pub gates: View,
    /// The result, as wide as one stream.
    pub output: View,
}

impl GateStreams {
    /// Describes the operation.
    pub fn new(streams: View, gates: View, output: View) -> Self {
        Self { streams, gates, output }
    }

    /// The number of streams.
    pub fn count(&self) -> usize {
        self.streams.width / self.output.width
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("GateStreams", "output", self.output, buffer_floats)?;
        count_streams(views.per_token("streams", self.streams)?, self.output.width)?;
        views.per_token("gates", self.gates)?.has_width(self.streams.width, "the streams'")?;
        Ok(self.output)
    }
}

/// Logits that a product has made for each token, and learnt constants that each is put through before it is used:
///
/// ```text
/// logit[i] = factor[i] × raw[i] + bias[i]
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StreamLogits {
    /// For each token its raw logits.
    pub raw: View,
    /// One row: every factor, then every bias.
    pub affine: View,
}

impl StreamLogits {
    /// Describes them.
    pub fn new(raw: View, affine: View) -> Self {
        Self { raw, affine }
    }

    fn check(&self, views: &Views<impl Fn(BufferId) -> usize>, count: usize, meaning: &str) -> Result<[Named; 2]> {
        let raw = views.per_token("logits.raw", self.raw)?;
        let affine = views.one_row("logits.affine", self.affine)?;
        raw.has_width(count, meaning)?;
        affine.has_width(2 * count, "a factor and a bias for each logit")?;
        Ok([raw, affine])
    }
}

/// A weighted sum of the streams, normalised:
///
/// ```text
/// output = rms_norm(Σ (sigmoid(logit[stream]) + floor) × streams[stream]) × weight
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WeighStreams {
    /// The streams.
    pub streams: View,
    /// One for each stream.
    pub logits: StreamLogits,
    /// The least weight that a stream can have.
    pub floor: f32,
    /// One row, with a factor for each of the output's columns.
    pub weight: View,
    /// Added to the mean square, to keep the divisor above zero.
    pub epsilon: f32,
    /// The result, as wide as one stream.
    pub output: View,
}

impl WeighStreams {
    /// Describes the operation.
    pub fn new(streams: View, logits: StreamLogits, floor: f32, weight: View, epsilon: f32, output: View) -> Self {
        Self { streams, logits, floor, weight, epsilon, output }
    }

    /// The number of streams.
    pub fn count(&self) -> usize {
        self.streams.width / self.output.width
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("WeighStreams", "output", self.output, buffer_floats)?;
        let count = count_streams(views.per_token("streams", self.streams)?, self.output.width)?;
        self.logits.check(&views, count, "a logit for each stream")?;
        views.one_row("weight", self.weight)?.has_width(self.output.width, "the output's")?;
        Ok(self.output)
    }
}

/// Sinkhorn's way of turning `n × n` logits into a matrix whose rows and columns each sum to about 1.
///
/// The first iteration takes each row's softmax and adds `epsilon` to every element. Each later one divides each row by
/// its sum plus `epsilon`. All of them end by dividing each column by its sum plus `epsilon`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sinkhorn {
    /// From 1 to [`MOST_ITERATIONS`](Self::MOST_ITERATIONS).
    pub iterations: usize,
    /// Keeps every element and every divisor above zero.
    pub epsilon: f32,
}

impl Sinkhorn {
    /// Far more than converge, and few enough that no kernel runs for long.
    pub const MOST_ITERATIONS: usize = 256;

    /// Describes it.
    pub fn new(iterations: usize, epsilon: f32) -> Self {
        Self { iterations, epsilon }
    }
}

/// Adds a block's result to every stream, each with a share of its own, and may mix the streams first:
///
/// ```text
/// streams[to] = 2 × sigmoid(logit[to]) × (addend + extra) + Σ mix[from][to] × streams[from]
/// addend      = 0
/// ```
///
/// The addend is cleared so that the next block, or its experts, can add to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WriteStreams {
    /// The block's result, as wide as one stream, in a buffer that no other view of the operation shares.
    pub addend: View,
    /// A part of that result which another device computed. It is left as it is.
    pub extra: Option<View>,
    /// One for each stream's share. With `mixing`, the `n × n` of the mix follow, as `[from][to]`.
    pub logits: StreamLogits,
    /// How the mix is made. Without it, each stream keeps to itself.
    pub mixing: Option<Sinkhorn>,
    /// What is updated.
    pub streams: View,
    /// A norm of the new streams.
    pub next: Option<NextNorm>,
}

impl WriteStreams {
    /// Describes the operation, with no extra and no next norm.
    pub fn new(addend: View, logits: StreamLogits, mixing: Option<Sinkhorn>, streams: View) -> Self {
        Self { addend, extra: None, logits, mixing, streams, next: None }
    }

    /// The number of streams.
    pub fn count(&self) -> usize {
        self.streams.width / self.addend.width
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("WriteStreams", "streams", self.streams, buffer_floats)?;
        let count = count_streams(views.output, self.addend.width)?;
        let logits = match self.mixing {
            None => self.logits.check(&views, count, "a logit for each stream")?,
            Some(Sinkhorn { iterations, .. }) => {
                let is_in_range = (1..=Sinkhorn::MOST_ITERATIONS).contains(&iterations);
                let expected = format_args!("1 to {}", Sinkhorn::MOST_ITERATIONS);
                expect(is_in_range, "WriteStreams.mixing.iterations", expected, iterations)?;
                self.logits.check(&views, count + count * count, "a logit for each stream and for each pair")?
            }
        };
        Handover { addend: self.addend, extra: self.extra, next: self.next }.check(&views, logits)?;
        Ok(self.streams)
    }
}

/// Offers one value to every stream, gated by how well that stream's query matches its key:
///
/// ```text
/// m              = queries[stream] · keys[stream] / √width
/// output[stream] = sigmoid(sign(m) × √max(|m|, LEAST_MATCH)) × value
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GateByMatch {
    /// A query for each stream.
    pub queries: View,
    /// A key for each stream.
    pub keys: View,
    /// The value, as wide as one stream.
    pub value: View,
    /// The result for each stream.
    pub output: View,
}

impl GateByMatch {
    /// The least magnitude whose root is taken.
    pub const LEAST_MATCH: f32 = 1e-6;

    /// Describes the operation.
    pub fn new(queries: View, keys: View, value: View, output: View) -> Self {
        Self { queries, keys, value, output }
    }

    /// The number of streams.
    pub fn count(&self) -> usize {
        self.output.width / self.value.width
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("GateByMatch", "output", self.output, buffer_floats)?;
        views.per_token("queries", self.queries)?.has_width(self.output.width, "the output's")?;
        views.per_token("keys", self.keys)?.has_width(self.output.width, "the output's")?;
        views.per_token("value", self.value)?;
        count_streams(views.output, self.value.width)?;
        Ok(self.output)
    }
}
