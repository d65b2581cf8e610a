//! Adding a block's result to the residual stream through a norm of its own, and what such operations share.

use super::check::{Named, Views, all_apart};
use crate::{BufferId, Result, View};

/// An [`RmsNorm`](super::RmsNorm) of what an operation has just updated, which the next block reads. A GPU saves a
/// launch by doing both.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NextNorm {
    /// One row, with a factor for each column.
    pub weight: View,
    /// How many columns are normalised together: the whole row, or one of several streams.
    pub span: usize,
    /// Added to the mean square, to keep the divisor above zero.
    pub epsilon: f32,
    /// The result, in a buffer that no other view of the operation shares.
    pub output: View,
}

impl NextNorm {
    /// Describes the norm.
    pub fn new(weight: View, span: usize, epsilon: f32, output: View) -> Self {
        Self { weight, span, epsilon, output }
    }
}

/// The views through which an operation takes a block's result, and hands a norm to the next block.
pub(super) struct Handover {
    pub(super) addend: View,
    pub(super) extra: Option<View>,
    pub(super) next: Option<NextNorm>,
}

impl Handover {
    /// `inputs` are the operation's other views. A norm may span the whole output, or the addend's width of it.
    pub(super) fn check(&self, views: &Views<impl Fn(BufferId) -> usize>, inputs: [Named; 2]) -> Result<()> {
        let addend = views.per_token("addend", self.addend)?;
        let extra = self.extra.map(|extra| views.per_token("extra", extra)).transpose()?;
        if let Some(extra) = extra {
            extra.has_width(self.addend.width, "the addend's")?;
        }
        let read = [Some(inputs[0]), Some(inputs[1]), extra];
        all_apart(&read, &addend)?;

        let Some(next) = self.next else { return Ok(()) };
        let width = views.output.width();
        let weight = views.one_row("next.weight", next.weight)?;
        let output = views.per_token("next.output", next.output)?;
        weight.has_width(width, "that of what is normalised")?;
        output.has_width(width, "that of what is normalised")?;
        if next.span != width && next.span != self.addend.width {
            return Err(output.refuse(format_args!("a span of {width} or {}", self.addend.width), next.span));
        }
        weight.is_apart_from(&addend)?;
        all_apart(&read, &output)?;
        all_apart(&[Some(weight), Some(addend)], &output)
    }
}

/// Normalises a block's result, and adds it to a sum:
///
/// ```text
/// sum    = scale × (sum + rms_norm(addend + extra) × weight)
/// addend = 0
/// ```
///
/// The addend is cleared so that the next block, or its experts, can add to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct NormAdd {
    /// The block's result, in a buffer that no other view of the operation shares.
    pub addend: View,
    /// A part of that result which another device computed. It is left as it is.
    pub extra: Option<View>,
    /// One row, with a factor for each column.
    pub weight: View,
    /// Added to the mean square, to keep the divisor above zero.
    pub epsilon: f32,
    /// What is updated.
    pub sum: View,
    /// A factor on the whole of the new sum.
    pub scale: f32,
    /// A norm of the new sum.
    pub next: Option<NextNorm>,
}

impl NormAdd {
    /// Describes the operation, with a scale of 1, and with no extra and no next norm.
    pub fn new(addend: View, weight: View, epsilon: f32, sum: View) -> Self {
        Self { addend, extra: None, weight, epsilon, sum, scale: 1.0, next: None }
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("NormAdd", "sum", self.sum, buffer_floats)?;
        let weight = views.one_row("weight", self.weight)?;
        weight.has_width(self.sum.width, "the sum's")?;
        views.output.has_width(self.addend.width, "the addend's")?;
        Handover { addend: self.addend, extra: self.extra, next: self.next }.check(&views, [weight; 2])?;
        Ok(self.sum)
    }
}
