//! A model as lists of instructions, its weights still in the checkpoint. Reading one touches only headers and vectors.
//!
//! A family (`families/`) calls shared blocks (`blocks/`) on a `Scope`, through which they take tensors, ask for
//! scratch and append instructions.

mod blocks;
mod families;
mod instruction;
mod memory;
mod ngram_weights;
mod prediction;
mod reader;
mod scope;
mod scratch;
mod signals;
mod weight;

use families::Family;
use hotseat_backend_api::DType;
use hotseat_checkpoint::{Checkpoint, Config, Rope};
pub(crate) use instruction::{
    Activations, Choice, HeadRope, Instruction, NextNorm, Operand, Pooling, Recurrence, StreamLogits,
};
#[cfg(test)]
pub(crate) use memory::RecurrentState;
pub(crate) use memory::{Indexer, Memory, with_context};
pub(crate) use ngram_weights::NgramWeights;
pub(crate) use prediction::{Contents, PredictionHead};
use reader::Reader;
pub(crate) use scratch::Scratch;
pub(crate) use signals::{Router, RouterNorm, SignalRouters};
pub(crate) use weight::{Experts, Weight};

use crate::Result;
use crate::signals::SignalLayout;

pub(crate) struct Model {
    family: &'static Family,
    pub(crate) config: Config,
    pub(crate) embedding: Weight,
    pub(crate) layers: Vec<Layer>,
    /// The different ways in which its layers rotate queries and keys.
    pub(crate) ropes: Vec<Rotation>,
    /// The width of each of [`Activations::Carried`]. Most families have none.
    pub(crate) carried: Vec<usize>,
    pub(crate) ngrams: Option<NgramWeights>,
    pub(crate) ending: Ending,
    /// Absent unless it has been [read](Self::read_prediction_head).
    pub(crate) prediction_head: Option<PredictionHead>,
    /// Absent where the embedding serves.
    pub(crate) output: Option<Weight>,
    /// See [`Weights::has_reordered_experts`](hotseat_checkpoint::Weights::has_reordered_experts).
    pub(crate) experts_are_reordered: bool,
    /// Absent unless they have been [added](Self::add_signals).
    pub(crate) signals: Option<SignalLayout>,
}

/// What comes between the last layer and the output matrix: in most families a norm.
pub(crate) struct Ending {
    pub(crate) layer: Layer,
    /// What the output matrix multiplies.
    pub(crate) result: Operand,
    /// What a prediction head reads: that result, or in some families the streams that it is made from.
    pub(crate) hidden_state: Operand,
}

/// A rope, at the position of each token or of one before it.
#[derive(Clone, PartialEq)]
pub(crate) struct Rotation {
    pub(crate) rope: Rope,
    /// How many positions before the token's own.
    pub(crate) lag: usize,
}

/// The instructions that add to the residual stream, and what they refer to.
#[derive(Default)]
pub(crate) struct Layer {
    pub(crate) instructions: Vec<Instruction>,
    /// For each product, the matrices that multiply its input.
    pub(crate) products: Vec<Vec<Weight>>,
    /// Norms' weights, biases and the like.
    pub(crate) vectors: Vec<Vec<f32>>,
    /// Where each piece of scratch that its blocks asked for lies.
    pub(crate) scratch: Vec<Scratch>,
    /// The sizes of the dense matrices, under their GGUF names.
    pub(crate) tensors: Vec<(String, u64)>,
    pub(crate) memory: Memory,
    pub(crate) routed: Option<Routed>,
    /// Present if the router normalises the streams for itself.
    pub(crate) router_norm: Option<RouterNorm>,
    pub(crate) signals: SignalRouters,
}

/// A layer's routed experts, whose sum is added to the residual stream.
pub(crate) struct Routed {
    pub(crate) experts: Experts,
    /// The piece of scratch that they read, as an index into [`Layer::scratch`].
    pub(crate) input: usize,
    /// A factor on their sum.
    pub(crate) scale: f32,
    /// How many instructions come before the experts. The rest do not depend on them, and run beside them.
    pub(crate) instructions_before: usize,
}

impl Model {
    /// `kv_types` are the types in which keys and then values will be cached.
    pub(crate) fn read(checkpoint: &Checkpoint, kv_types: [DType; 2]) -> Result<Self> {
        Self::read_with(checkpoint, kv_types, |_| {})
    }

    /// The same, with a change to the file's configuration, such as another rope.
    pub(crate) fn read_with(
        checkpoint: &Checkpoint,
        kv_types: [DType; 2],
        change: impl FnOnce(&mut Config),
    ) -> Result<Self> {
        let mut reader = Reader::new(checkpoint, families::find(&checkpoint.architecture()?)?)?;
        change(&mut reader.config);
        reader.kv_types = kv_types;
        reader.read()
    }

    /// Reads a model as if its family's rules had changed its configuration.
    #[cfg(test)]
    pub(crate) fn read_changed(checkpoint: &Checkpoint, change: impl FnOnce(&mut Config)) -> Result<Self> {
        Self::read_with(checkpoint, [DType::F32; 2], change)
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.embedding.rows
    }

    pub(crate) fn output(&self) -> &Weight {
        self.output.as_ref().unwrap_or(&self.embedding)
    }
}

impl Layer {
    /// The size of what every token reads: all but the routed experts.
    pub(crate) fn dense_bytes(&self) -> u64 {
        let vectors = self.vectors.iter().map(|vector| size_of_val(vector.as_slice()) as u64);
        self.products.iter().flatten().map(Weight::bytes).chain(vectors).sum()
    }

    /// How many instructions there are up to the last that mixes tokens. Later tokens depend on these alone.
    pub(crate) fn mixing_instructions(&self) -> usize {
        self.instructions.iter().rposition(Instruction::mixes_tokens).map_or(0, |last| last + 1)
    }
}
