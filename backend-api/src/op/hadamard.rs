//! Spreading the outliers of keys and values before they are rounded to four bits.

use super::RopePairs;
use super::check::{Views, expect};
use crate::{BufferId, Result, View};

/// Rope for some neighbouring heads of a row.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HeadRope {
    /// For each token the cosines and sines, as in [`Attention::rotation`](super::Attention::rotation).
    pub rotation: View,
    /// How the rotated dimensions pair up.
    pub pairs: RopePairs,
    /// Where the first head starts.
    pub first_column: usize,
    /// The number of heads.
    pub heads: usize,
    /// The columns of a head: a multiple of [`Hadamard::SPAN`].
    pub head_dim: usize,
}

impl HeadRope {
    /// Describes it.
    pub fn new(rotation: View, pairs: RopePairs, first_column: usize, heads: usize, head_dim: usize) -> Self {
        Self { rotation, pairs, first_column, heads, head_dim }
    }

    /// The column after the last head.
    pub fn end_column(&self) -> usize {
        self.first_column.saturating_add(self.heads.saturating_mul(self.head_dim))
    }
}

/// Applies any rope, and then the Walsh–Hadamard transform to each run of [`SPAN`](Self::SPAN) columns:
///
/// ```text
/// output[i] = Σ (−1)^(the bits that i and j share) × input[j] / √SPAN
/// ```
///
/// One dimension of a key is often far larger than the rest, which would all round to zero beside it. The transform
/// shares it out. It keeps dot products and is its own inverse. So attention gives the same result if queries, keys and
/// values all pass through it first, and the result once more. Rope has to come before it, and so is part of it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Hadamard {
    /// The rows to transform.
    pub input: View,
    /// The heads that are rotated first, if any are.
    pub rope: Option<HeadRope>,
    /// The result, as wide as the input.
    pub output: View,
}

impl Hadamard {
    /// The columns that are transformed together, which are those that share a scale in a quantised KV cache.
    pub const SPAN: usize = 32;

    /// Describes the operation.
    pub fn new(input: View, rope: Option<HeadRope>, output: View) -> Self {
        Self { input, rope, output }
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("Hadamard", "output", self.output, buffer_floats)?;
        views.output.has_width_in_multiples_of(Self::SPAN, "the transform's span")?;
        views.per_token("input", self.input)?.has_width(self.output.width, "the output's")?;
        let Some(rope) = &self.rope else { return Ok(self.output) };

        let rotation = views.per_token("rope.rotation", rope.rotation)?;
        rotation.has_width_in_multiples_of(2, "a sine for each cosine")?;
        let are_whole_spans = rope.first_column.is_multiple_of(Self::SPAN) && rope.head_dim.is_multiple_of(Self::SPAN);
        let fits = rope.heads > 0 && rope.rotation.width <= rope.head_dim && rope.end_column() <= self.input.width;
        let expected = "heads of whole spans that lie within a row, and are as long as the rotation at least";
        expect(are_whole_spans && fits, "Hadamard.rope", expected, format_args!("{rope:?}"))?;
        Ok(self.output)
    }
}
