//! Light operations that treat each token by itself.

use std::f32::consts::FRAC_2_PI;

use super::check::{Views, expect};
use crate::{BufferId, Result, View};

/// `output += input`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Add {
    /// What is added: a row for each token, or one row, such as a bias, for all.
    pub input: View,
    /// What the input is added to.
    pub output: View,
}

impl Add {
    /// Describes the operation.
    pub fn new(input: View, output: View) -> Self {
        Self { input, output }
    }

    /// The floats from one token's input to the next one's: 0 if one row serves them all.
    pub fn input_stride(&self) -> usize {
        if self.input.rows == 1 { 0 } else { self.input.stride }
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("Add", "output", self.output, buffer_floats)?;
        let input = match self.input.rows {
            1 => views.one_row("input", self.input)?,
            _ => views.per_token("input", self.input)?,
        };
        input.has_width(self.output.width, "the output's")?;
        Ok(self.output)
    }
}

/// Divides each `span` columns by their root mean square, and multiplies by a weight for each column.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RmsNorm {
    /// The rows to normalise.
    pub input: View,
    /// One row, with a factor for each of the input's columns.
    pub weight: View,
    /// The result. It may be the very same view as the input.
    pub output: View,
    /// How many columns are normalised together: the whole row, or one head.
    pub span: usize,
    /// Added to the mean square, to keep the divisor above zero.
    pub epsilon: f32,
}

impl RmsNorm {
    /// Describes the operation.
    pub fn new(input: View, weight: View, output: View, span: usize, epsilon: f32) -> Self {
        Self { input, weight, output, span, epsilon }
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("RmsNorm", "output", self.output, buffer_floats)?;
        let is_in_place = self.input == self.output;
        if !is_in_place {
            views.per_token("input", self.input)?.has_width(self.output.width, "the output's")?;
        }
        views.one_row("weight", self.weight)?.has_width(self.output.width, "the output's")?;
        views.output.has_width_in_multiples_of(self.span, "the span")?;
        Ok(self.output)
    }
}

/// The function that joins a gate and the value, `up`, that it gates.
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
        /// The largest gate, and the largest magnitude of `up`.
        limit: f32,
    },
    /// `silu(gate) × up`, with the gate held below `limit` and `up` within ±`limit`.
    ClampedSilu {
        /// The largest gate, and the largest magnitude of `up`.
        limit: f32,
    },
    /// `gelu(gate) × up`, in GELU's form with a hyperbolic tangent. It is an [extension](crate::Extensions::gelu).
    Gelu,
}

/// Every [`Activation`] in one form, so that a back end needs one kernel:
///
/// ```text
/// g      = min(gate, limit)
/// result = sigmoid(slope × g × (1 + cubic × g²)) × (clamp(up, −limit, limit) + shift) × (g if times_gate, else 1)
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gating {
    /// The steepness of the sigmoid.
    pub slope: f32,
    /// The largest gate, and the largest magnitude of `up`.
    pub limit: f32,
    /// Added to `up` after it is clamped.
    pub shift: f32,
    /// Whether the result is also multiplied by the gate itself.
    pub times_gate: bool,
    /// How much the sigmoid steepens away from zero. It is 0 except in [`Activation::Gelu`].
    pub cubic: f32,
}

impl From<Activation> for Gating {
    fn from(activation: Activation) -> Self {
        let silu = Self { slope: 1.0, limit: f32::MAX, shift: 0.0, times_gate: true, cubic: 0.0 };
        match activation {
            Activation::Silu => silu,
            Activation::Sigmoid => Self { times_gate: false, ..silu },
            Activation::Clamped { slope, limit } => Self { slope, limit, shift: 1.0, ..silu },
            Activation::ClampedSilu { limit } => Self { limit, ..silu },
            // (1 + tanh(x)) / 2 is sigmoid(2x), and GELU's x is √(2/π) × (g + 0.044715 g³).
            Activation::Gelu => Self { slope: 2.0 * FRAC_2_PI.sqrt(), cubic: 0.044_715, ..silu },
        }
    }
}

/// `output = activation(gate, up)`, element by element.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gate {
    /// The gates: one for each of the output's columns, or one column that serves for all.
    pub gate: View,
    /// The values that are gated, as wide as the output.
    pub up: View,
    /// The function that joins a gate and a value.
    pub activation: Activation,
    /// The result.
    pub output: View,
}

impl Gate {
    /// Describes the operation.
    pub fn new(gate: View, up: View, activation: Activation, output: View) -> Self {
        Self { gate, up, activation, output }
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        let views = Views::writing("Gate", "output", self.output, buffer_floats)?;
        views.per_token("up", self.up)?.has_width(self.output.width, "the output's")?;
        let gate = views.per_token("gate", self.gate)?;
        if self.gate.width != 1 {
            gate.has_width(self.output.width, "the output's, or else 1")?;
        }
        Ok(self.output)
    }
}

/// `values = cap × tanh(values / cap)`, in place.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SoftCap {
    /// What is squeezed. A row may be as wide as a vocabulary.
    pub values: View,
    /// The magnitude that no result exceeds.
    pub cap: f32,
}

impl SoftCap {
    /// Describes the operation.
    pub fn new(values: View, cap: f32) -> Self {
        Self { values, cap }
    }

    pub(super) fn check(&self, buffer_floats: impl Fn(BufferId) -> usize) -> Result<View> {
        Views::writing("SoftCap", "values", self.values, buffer_floats)?;
        expect(self.cap.is_finite() && self.cap > 0.0, "SoftCap.cap", "a positive number", self.cap)?;
        Ok(self.values)
    }
}
