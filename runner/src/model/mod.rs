//! A model as lists of steps, its weights still in the checkpoint. Reading one touches only headers and vectors.

mod blocks;
mod families;
mod reader;
mod step;
mod weight;

use hotseat_backend_api::op::KvCache;
use hotseat_checkpoint::{Checkpoint, Config};
use reader::Reader;
pub(crate) use step::{Slot, Stage, Step};
pub(crate) use weight::{Experts, Weight};

use crate::Result;

pub(crate) struct Model {
    pub(crate) config: Config,
    pub(crate) embedding: Weight,
    pub(crate) layers: Vec<Layer>,
    pub(crate) output_norm: Vec<f32>,
    /// Absent where the embedding serves.
    pub(crate) output: Option<Weight>,
}

/// The steps that add to the residual stream, and what they refer to.
#[derive(Default)]
pub(crate) struct Layer {
    pub(crate) steps: Vec<Step>,
    /// The steps that every token takes, since later tokens depend on them.
    pub(crate) mixing: usize,
    /// For each product, the matrices that multiply its input.
    pub(crate) products: Vec<Vec<Weight>>,
    pub(crate) vectors: Vec<Vec<f32>>,
    /// The sizes of the dense matrices, under their GGUF names.
    pub(crate) tensors: Vec<(String, u64)>,
    pub(crate) memory: Memory,
    pub(crate) routed: Option<Routed>,
}

/// What a layer remembers of earlier tokens.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Memory {
    #[default]
    None,
    /// Its length and types are the plan's to choose.
    Kv(KvCache),
    /// The floats of a convolution's state, and of a delta rule's.
    Recurrent([usize; 2]),
}

pub(crate) struct Routed {
    pub(crate) experts: Experts,
    pub(crate) scale: f32,
    /// The steps that come before the experts. The rest do not depend on them, and run beside them.
    pub(crate) after: usize,
}

impl Model {
    pub(crate) fn read(checkpoint: &Checkpoint) -> Result<Self> {
        Reader::new(checkpoint, families::find(&checkpoint.architecture()?)?)?.read()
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
        let vectors = self.vectors.iter().map(|vector| size_of_val(&**vector) as u64);
        self.products.iter().flatten().map(Weight::bytes).chain(vectors).sum()
    }
}

impl Memory {
    /// Its size once it has seen `tokens`.
    pub(crate) fn bytes(mut self, tokens: usize) -> u64 {
        match &mut self {
            Self::None => 0,
            Self::Kv(cache) => {
                cache.context = tokens;
                cache.bytes() as u64
            }
            Self::Recurrent(floats) => ((floats[0] + floats[1]) * size_of::<f32>()) as u64,
        }
    }

    /// The bytes that a token reads after `depth` others.
    pub(crate) fn bytes_read(self, depth: usize) -> u64 {
        self.bytes(if let Self::Kv(cache) = self { depth - cache.first_seen(depth) } else { depth })
    }
}
