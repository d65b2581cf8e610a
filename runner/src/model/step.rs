//! An operation of a layer, before it has a device or tokens.

use std::ops::Range;

use hotseat_backend_api::op::{Activation, DeltaHeads, RopePairs};

/// A buffer with a row for each token. The last three are scratch, named for their usual part in a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Residual,
    Normed,
    Projected,
    Mixed,
    Gated,
}

/// Some columns of a stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slot {
    pub(crate) stage: Stage,
    pub(crate) start: usize,
    pub(crate) width: usize,
}

impl Stage {
    pub(crate) fn first(self, width: usize) -> Slot {
        Slot { stage: self, start: 0, width }
    }
}

impl Slot {
    pub(crate) fn columns(self) -> Range<usize> {
        self.start..self.start + self.width
    }

    /// Its leading parts, of these widths.
    pub(super) fn split<const N: usize>(self, widths: [usize; N]) -> [Self; N] {
        let mut end = self.start;
        widths.map(|width| {
            end += width;
            Self { start: end - width, width, ..self }
        })
    }
}

/// Numbers index the layer's products and vectors.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Step {
    Norm {
        input: Slot,
        weight: usize,
        span: usize,
        epsilon: f32,
        output: Slot,
    },
    /// One into the residual stream is added to it.
    Product {
        input: Slot,
        weights: usize,
        scale: f32,
        output: Slot,
    },
    Bias {
        bias: usize,
        output: Slot,
    },
    Gate {
        gate: Slot,
        up: Slot,
        activation: Activation,
        output: Slot,
    },
    Attend {
        qkv: Slot,
        pairs: RopePairs,
        scale: f32,
        sinks: Option<usize>,
        output: Slot,
    },
    Convolve {
        input: Slot,
        weight: usize,
        output: Slot,
    },
    DeltaRule {
        heads: DeltaHeads,
        qkv: Slot,
        gates: Slot,
        decay: usize,
        output: Slot,
    },
    /// With a bias, it is by sigmoid.
    Route {
        logits: Slot,
        normalise: bool,
        bias: Option<usize>,
        groups: usize,
        kept_groups: usize,
    },
}

impl Step {
    pub(crate) fn output(&self) -> Option<Slot> {
        match *self {
            Self::Norm { output, .. }
            | Self::Product { output, .. }
            | Self::Bias { output, .. }
            | Self::Gate { output, .. }
            | Self::Attend { output, .. }
            | Self::Convolve { output, .. }
            | Self::DeltaRule { output, .. } => Some(output),
            Self::Route { .. } => None,
        }
    }
}
