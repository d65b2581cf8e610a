//! The operations that models are written in.
//!
//! An operation writes one view, whose buffer none of its inputs may share ([`RmsNorm`] alone may work in place).

mod attention;
mod recurrent;
mod routed;

pub use attention::{Attention, KvCache, RopePairs, State};
pub use recurrent::{Convolve, DeltaHeads, DeltaRule};
pub use routed::{Experts, Route, SigmoidRouting};

use crate::error::require;
use crate::{BufferId, MatrixId, Result, View};

/// One unit of queued work.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Op<'a> {
    /// See [`Add`].
    Add(Add),
    /// See [`RmsNorm`].
    RmsNorm(RmsNorm),
    /// See [`Matmul`].
    Matmul(Matmul<'a>),
    /// See [`Attention`].
    Attention(Attention),
    /// See [`Convolve`].
    Convolve(Convolve),
    /// See [`DeltaRule`].
    DeltaRule(DeltaRule),
    /// See [`Gate`].
    Gate(Gate),
    /// See [`Route`].
    Route(Route),
    /// See [`Experts`].
    Experts(Experts<'a>),
}

/// `output += input`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Add {
    /// What is added: a row for each token, or one for all.
    pub input: View,
    /// What it is added to.
    pub output: View,
}

impl Add {
    /// Describes the operation.
    pub fn new(input: View, output: View) -> Self {
        Self { input, output }
    }

    /// How far the input moves from one token to the next.
    pub fn input_stride(&self) -> usize {
        if self.input.rows == 1 { 0 } else { self.input.stride }
    }
}

/// Divides each `span` columns by their root mean square, and multiplies by a weight for each column.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The rows to normalise.
    pub input: View,
    /// One row, as wide as the input.
    pub weight: View,
    /// The result; it may be the input itself.
    pub output: View,
    /// Columns that are normalised together: the whole row, or one head.
    pub span: usize,
    /// Added to the mean square.
    pub epsilon: f32,
}

impl RmsNorm {
    /// Describes the operation.
    pub fn new(input: View, weight: View, output: View, span: usize, epsilon: f32) -> Self {
        Self { input, weight, output, span, epsilon }
    }
}

/// `output = scale × input · weightsᵀ`, or `output +=` that.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Matmul<'a> {
    /// The activations. Their offset and stride are multiples of 4.
    pub input: View,
    /// Matrices of any types, whose products stand side by side in the output.
    pub weights: &'a [MatrixId],
    /// The result.
    pub output: View,
    /// A factor on the product.
    pub scale: f32,
    /// Whether the product is added to the output.
    pub accumulate: bool,
}

impl<'a> Matmul<'a> {
    /// A plain product.
    pub fn new(input: View, weights: &'a [MatrixId], output: View) -> Self {
        Self { input, weights, output, scale: 1.0, accumulate: false }
    }

    /// The same, times a factor.
    #[must_use]
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// The same, added to the output.
    #[must_use]
    pub fn accumulating(self) -> Self {
        Self { accumulate: true, ..self }
    }

    /// Checks the views against each matrix's rows, and the columns of all its heads together.
    pub fn check_weights(&self, dims: impl Fn(MatrixId) -> Option<(usize, usize)>) -> Result<()> {
        let rows = self.weights.iter().map(|&id| dims(id).filter(|dims| dims.1 == self.input.width).map(|dims| dims.0));
        require(rows.sum::<Option<usize>>() == Some(self.output.width), || {
            format!("the weights of {self:?} do not fit")
        })
    }
}

/// What joins a gate and the values that it gates.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `silu(gate) × up`.
    Silu,
    /// `sigmoid(gate) × up`.
    Sigmoid,
    /// `gate × sigmoid(slope × gate) × (up + 1)`, with the gate held below `limit` and `up` within ±`limit`.
    Clamped {
        /// The steepness of the sigmoid.
        slope: f32,
        /// The bound.
        limit: f32,
    },
}

/// Every [`Activation`] in one form, so that a back end needs one kernel: with `g = min(gate, limit)`, it is
/// `sigmoid(slope × g) × (clamp(up, −limit, limit) + shift)`, and times `g` if `times_gate`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gating {
    /// The steepness of the sigmoid.
    pub slope: f32,
    /// The bound.
    pub limit: f32,
    /// Added to `up`.
    pub shift: f32,
    /// Whether the gate is a factor itself.
    pub times_gate: bool,
}

impl From<Activation> for Gating {
    fn from(activation: Activation) -> Self {
        let plain = Self { slope: 1.0, limit: f32::MAX, shift: 0.0, times_gate: true };
        match activation {
            Activation::Silu => plain,
            Activation::Sigmoid => Self { times_gate: false, ..plain },
            Activation::Clamped { slope, limit } => Self { slope, limit, shift: 1.0, ..plain },
        }
    }
}

/// `output = activation(gate, up)`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gate {
    /// As wide as the output, or one column that serves for all.
    pub gate: View,
    /// What is gated.
    pub up: View,
    /// How.
    pub activation: Activation,
    /// The result.
    pub output: View,
}

impl Gate {
    /// Describes the operation.
    pub fn new(gate: View, up: View, activation: Activation, output: View) -> Self {
        Self { gate, up, activation, output }
    }
}

impl Op<'_> {
    /// Checks all that can be known without the weights, given each buffer's length in floats, and returns the view
    /// that is written.
    pub fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let aligned = |view: View| view.offset.is_multiple_of(4) && view.stride.is_multiple_of(4);
        // Views with a row for each token, views of one row, and a state.
        let (inputs, constant, state, output, agrees) = match *self {
            Op::Add(op) if op.input.rows == 1 => {
                ([None; 2], Some(op.input), None, op.output, op.input.width == op.output.width)
            }
            Op::Add(op) => ([Some(op.input), None], None, None, op.output, op.input.width == op.output.width),
            Op::RmsNorm(op) => {
                let widths = [op.input.width, op.weight.width] == [op.output.width; 2];
                let input = (op.input != op.output).then_some(op.input);
                ([input, None], Some(op.weight), None, op.output, widths && op.output.width.is_multiple_of(op.span))
            }
            Op::Matmul(op) => ([Some(op.input), None], None, None, op.output, aligned(op.input)),
            Op::Attention(op) => {
                ([Some(op.qkv), Some(op.rotation)], op.sinks, None, op.output, op.rotation.width.is_multiple_of(2))
            }
            Op::Convolve(op) => ([Some(op.input), None], Some(op.weight), Some(op.state), op.output, op.agrees()),
            Op::DeltaRule(op) => {
                ([Some(op.qkv), Some(op.gates)], Some(op.decay), Some(op.state), op.output, op.agrees())
            }
            Op::Gate(op) => {
                let widths = op.up.width == op.output.width && [1, op.up.width].contains(&op.gate.width);
                ([Some(op.gate), Some(op.up)], None, None, op.output, widths)
            }
            Op::Route(op) => ([Some(op.logits), None], op.sigmoid.map(|how| how.bias), None, op.routing, op.agrees()),
            Op::Experts(op) => {
                let agrees =
                    [op.input.width, op.output.width] == [op.shape.hidden; 2] && aligned(op.input) && op.top_k() > 0;
                ([Some(op.input), Some(op.routing)], None, None, op.output, agrees)
            }
        };
        let fits = |view: View, rows| view.fits(buffer_floats(view.buffer)) && view.rows == rows;
        let read =
            || inputs.into_iter().flatten().map(|view| (view, output.rows)).chain(constant.map(|view| (view, 1)));
        let apart = |written: View| read().all(|(view, _)| view.buffer != written.buffer);
        let state_fits = state.is_none_or(|state| fits(state, 1) && apart(state) && state.buffer != output.buffer);
        let all_fit =
            fits(output, output.rows) && apart(output) && state_fits && read().all(|(view, rows)| fits(view, rows));
        require(agrees && all_fit, || format!("the views of {self:?} do not fit together")).map(|()| output)
    }
}
