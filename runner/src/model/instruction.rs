//! What a layer computes, before it has a device or tokens. Each step turns an instruction into a back end's operation.

use std::ops::Range;

use hotseat_backend_api::op::{Activation, DeltaHeads, RopePairs, Sinkhorn};

use super::Indexer;

/// An index into [`Layer::vectors`](super::Layer::vectors).
pub(crate) type VectorIndex = usize;

/// Activations with a row for each token of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Activations {
    /// What every block and its experts add their result to. In most families it is the residual stream, and all that
    /// passes from one layer to the next. In the others it is cleared after each block.
    Residual,
    /// What those others pass on beside it: their [`STREAMS`](Self::STREAMS), and [scratch](Self::CARRIED_SCRATCH).
    Carried(usize),
    /// What the host has looked up in the n-gram table.
    NgramRows,
    /// The nth piece of scratch that the layer's blocks asked for.
    Scratch(usize),
}

impl Activations {
    /// The residual streams, side by side. Each starts as the token's embedding.
    pub(crate) const STREAMS: usize = 0;
    /// What the instruction that takes a block's result needs from before that block.
    pub(crate) const CARRIED_SCRATCH: usize = 1;
}

/// Some columns of activations, which an instruction reads or writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Operand {
    pub(crate) of: Activations,
    pub(crate) start: usize,
    pub(crate) width: usize,
}

impl Operand {
    pub(crate) fn columns(self) -> Range<usize> {
        self.start..self.start + self.width
    }

    /// Its first `width` columns.
    pub(super) fn first(self, width: usize) -> Self {
        Self { width, ..self }
    }

    /// Cuts parts of these widths from its start, one after another.
    pub(super) fn split<const N: usize>(self, widths: [usize; N]) -> [Self; N] {
        let mut start = self.start;
        widths.map(|width| {
            let part = Self { start, width, ..self };
            start += width;
            part
        })
    }
}

/// How a router that weighs by sigmoid chooses its experts.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SigmoidRouter {
    /// Added to each expert's weight for the choice alone.
    pub(crate) bias: VectorIndex,
    pub(crate) groups: usize,
    pub(crate) kept_groups: usize,
}

/// A norm of what an instruction has just updated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NextNorm {
    pub(crate) weight: VectorIndex,
    pub(crate) span: usize,
    pub(crate) epsilon: f32,
    pub(crate) output: Operand,
}

/// Logits for residual streams, and a factor and a bias for each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct StreamLogits {
    pub(crate) raw: Operand,
    pub(crate) affine: VectorIndex,
}

/// Rope for some neighbouring heads of a row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadRope {
    /// An index into [`Model::ropes`](super::Model::ropes).
    pub(crate) rope: usize,
    pub(crate) pairs: RopePairs,
    pub(crate) first_column: usize,
    pub(crate) heads: usize,
    pub(crate) head_dim: usize,
}

/// How an indexer makes a pool's key.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Pooling {
    Mean { rope: usize },
    Gated { biases: VectorIndex },
}

/// How an indexer chooses what attention sees, once a sequence has outgrown its budget.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Choice {
    pub(crate) indexer: Indexer,
    pub(crate) queries: Operand,
    pub(crate) rope: Option<usize>,
    pub(crate) head_weights: Option<Operand>,
    /// Room for the numbers of the chosen pools.
    pub(crate) chosen: Operand,
}

/// What an instruction that updates a recurrent state takes.
pub(crate) struct Recurrence {
    /// An index into the layer's [`Memory::recurrent`](super::Memory::recurrent).
    pub(crate) state: usize,
    /// What must be kept of a token to run it again. That leaves out a delta rule's `qkv`, which always comes straight from
    /// a convolution, and so is made again with that.
    pub(crate) inputs: Vec<Operand>,
}

impl Recurrence {
    /// Where each input lies when a token's are kept side by side. Kernels read four floats at a time.
    pub(crate) fn kept_columns(&self) -> impl Iterator<Item = (Operand, Range<usize>)> {
        let mut next = 0;
        self.inputs.iter().map(move |&input| {
            let start = next;
            next += input.width.next_multiple_of(4);
            (input, start..start + input.width)
        })
    }

    /// The floats that they take together.
    pub(super) fn kept_width(&self) -> usize {
        self.inputs.iter().map(|input| input.width.next_multiple_of(4)).sum()
    }
}

/// The operations in [`hotseat_backend_api::op`] define the maths of each.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Instruction {
    Norm {
        input: Operand,
        weight: VectorIndex,
        /// The columns that are normalised together: the whole row, or one head.
        span: usize,
        epsilon: f32,
        output: Operand,
    },
    /// A matrix product. It is added to the residual stream if that is its output, and overwrites any other.
    Product {
        input: Operand,
        /// An index into [`Layer::products`](super::Layer::products).
        weights: usize,
        scale: f32,
        output: Operand,
    },
    /// Adds a vector to every row.
    Bias {
        bias: VectorIndex,
        output: Operand,
    },
    Add {
        input: Operand,
        output: Operand,
    },
    NormAdd {
        addend: Operand,
        weight: VectorIndex,
        epsilon: f32,
        sum: Operand,
        scale: f32,
        next: Option<NextNorm>,
    },
    GateStreams {
        streams: Operand,
        gates: Operand,
        output: Operand,
    },
    WeighStreams {
        streams: Operand,
        logits: StreamLogits,
        floor: f32,
        weight: VectorIndex,
        epsilon: f32,
        output: Operand,
    },
    WriteStreams {
        addend: Operand,
        logits: StreamLogits,
        mixing: Option<Sinkhorn>,
        streams: Operand,
        next: Option<NextNorm>,
    },
    GateByMatch {
        queries: Operand,
        keys: Operand,
        value: Operand,
        output: Operand,
    },
    Gate {
        gate: Operand,
        up: Operand,
        activation: Activation,
        output: Operand,
    },
    /// A norm and then a gate, on its result. It may change its input.
    GatedNorm {
        input: Operand,
        weight: VectorIndex,
        span: usize,
        epsilon: f32,
        gate: Operand,
        activation: Activation,
        output: Operand,
    },
    /// A gate, whose result is scaled by the sigmoid of the one column `overall`.
    ScaledGate {
        gate: Operand,
        up: Operand,
        activation: Activation,
        overall: Operand,
        /// Room for the first gate's result, for a back end that takes the two one by one.
        unscaled: Operand,
        output: Operand,
    },
    Hadamard {
        input: Operand,
        rope: Option<HeadRope>,
        output: Operand,
    },
    Attend {
        qkv: Operand,
        /// An index into [`Model::ropes`](super::Model::ropes).
        rope: Option<usize>,
        pairs: RopePairs,
        scale: f32,
        sinks: Option<VectorIndex>,
        /// An index into the layer's [`Memory::kv_caches`](super::Memory::kv_caches).
        kv_cache: usize,
        choice: Option<Choice>,
        output: Operand,
    },
    /// Extends the keys of the layer's indexer.
    PoolKeys {
        input: Operand,
        pooling: Pooling,
        norm: VectorIndex,
        epsilon: f32,
        /// An index into the layer's [`Memory::recurrent`](super::Memory::recurrent).
        state: usize,
    },
    Convolve {
        input: Operand,
        weight: VectorIndex,
        /// An index into the layer's [`Memory::recurrent`](super::Memory::recurrent).
        state: usize,
        output: Operand,
    },
    DeltaRule {
        heads: DeltaHeads,
        qkv: Operand,
        gates: Operand,
        decay: VectorIndex,
        /// An index into the layer's [`Memory::recurrent`](super::Memory::recurrent).
        state: usize,
        output: Operand,
    },
    ChannelDeltaRule {
        heads: DeltaHeads,
        qkv: Operand,
        write_gates: Operand,
        forget_gates: Operand,
        decay: VectorIndex,
        least_log: f32,
        /// An index into the layer's [`Memory::recurrent`](super::Memory::recurrent).
        state: usize,
        output: Operand,
    },
    /// Chooses each token's experts, and writes them to the layer's rows of the routing buffer.
    Route {
        logits: Operand,
        normalise: bool,
        /// Without it the weights are a softmax.
        sigmoid: Option<SigmoidRouter>,
    },
}

impl Instruction {
    /// Whether it reads what earlier tokens of a sequence left, and leaves something for later ones.
    pub(crate) fn mixes_tokens(&self) -> bool {
        matches!(
            self,
            Self::Attend { .. }
                | Self::PoolKeys { .. }
                | Self::Convolve { .. }
                | Self::DeltaRule { .. }
                | Self::ChannelDeltaRule { .. }
        )
    }

    /// What it takes, if it updates a recurrent state.
    pub(crate) fn recurrence(&self) -> Option<Recurrence> {
        match *self {
            Self::PoolKeys { input, state, .. } | Self::Convolve { input, state, .. } => {
                Some(Recurrence { state, inputs: vec![input] })
            }
            Self::DeltaRule { gates, state, .. } => Some(Recurrence { state, inputs: vec![gates] }),
            Self::ChannelDeltaRule { write_gates, forget_gates, state, .. } => {
                Some(Recurrence { state, inputs: vec![write_gates, forget_gates] })
            }
            _ => None,
        }
    }

    /// The same instruction with a norm of `input` after it, if it updates that and can do the norm too.
    pub(super) fn with_next_norm(mut self, input: Operand, norm: NextNorm) -> Option<Self> {
        match &mut self {
            Self::NormAdd { sum: updated, next: next @ None, .. }
            | Self::WriteStreams { streams: updated, next: next @ None, .. }
                if *updated == input =>
            {
                *next = Some(norm);
                Some(self)
            }
            _ => None,
        }
    }

    /// The two instructions that this one fuses, for a back end that declines it.
    pub(crate) fn parts(&self) -> Option<[Self; 2]> {
        match *self {
            Self::GatedNorm { input, weight, span, epsilon, gate, activation, output } => Some([
                Self::Norm { input, weight, span, epsilon, output: input },
                Self::Gate { gate, up: input, activation, output },
            ]),
            Self::ScaledGate { gate, up, activation, overall, unscaled, output } => Some([
                Self::Gate { gate, up, activation, output: unscaled },
                Self::Gate { gate: overall, up: unscaled, activation: Activation::Sigmoid, output },
            ]),
            _ => None,
        }
    }

    /// All that it reads and writes.
    pub(super) fn operands(&self) -> Vec<Operand> {
        let with_next =
            |own: &[Operand], next: Option<NextNorm>| [own, next.map(|next| next.output).as_slice()].concat();
        match *self {
            Self::Norm { input, output, .. }
            | Self::Add { input, output }
            | Self::Hadamard { input, output, .. }
            | Self::Product { input, output, .. }
            | Self::Convolve { input, output, .. } => vec![input, output],
            Self::Bias { output, .. } => vec![output],
            Self::Gate { gate, up, output, .. } => vec![gate, up, output],
            Self::GatedNorm { input, gate, output, .. } => vec![input, gate, output],
            Self::ScaledGate { gate, up, overall, unscaled, output, .. } => vec![gate, up, overall, unscaled, output],
            Self::NormAdd { addend, sum, next, .. } => with_next(&[addend, sum], next),
            Self::GateStreams { streams, gates, output } => vec![streams, gates, output],
            Self::WeighStreams { streams, logits, output, .. } => vec![streams, logits.raw, output],
            Self::WriteStreams { addend, logits, streams, next, .. } => with_next(&[addend, logits.raw, streams], next),
            Self::GateByMatch { queries, keys, value, output } => vec![queries, keys, value, output],
            Self::Attend { qkv, choice: None, output, .. } => vec![qkv, output],
            Self::Attend { qkv, choice: Some(Choice { queries, head_weights, chosen, .. }), output, .. } => {
                [&[qkv, queries, chosen, output], head_weights.as_slice()].concat()
            }
            Self::PoolKeys { input, .. } => vec![input],
            Self::ChannelDeltaRule { qkv, write_gates, forget_gates, output, .. } => {
                vec![qkv, write_gates, forget_gates, output]
            }
            Self::DeltaRule { qkv, gates, output, .. } => vec![qkv, gates, output],
            Self::Route { logits, .. } => vec![logits],
        }
    }
}
