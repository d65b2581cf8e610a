//! A model as shared blocks, its weights still in the checkpoint.

mod families;
mod reader;

use std::ops::Range;

use hotseat_backend_api::op::RopePairs;
use hotseat_backend_api::{ExpertStore, Matrix};
use hotseat_checkpoint::{Checkpoint, Config};

use crate::Result;
use reader::Reader;

pub(crate) struct Model {
    pub(crate) config: Config,
    pub(crate) embedding: Matrix,
    pub(crate) layers: Vec<Layer>,
    pub(crate) output_norm: Norm,
    /// Absent where the embedding serves.
    pub(crate) output: Option<Matrix>,
}

/// Each block reads the normalised residual stream, and adds to it.
pub(crate) struct Layer {
    pub(crate) attention_norm: Norm,
    pub(crate) attention: Attention,
    pub(crate) ffn_norm: Norm,
    pub(crate) ffn: Ffn,
}

/// An RMS norm over some columns of a row, `span` at a time.
pub(crate) struct Norm {
    pub(crate) columns: Range<usize>,
    pub(crate) span: usize,
    pub(crate) weight: Vec<f32>,
}

pub(crate) struct Attention {
    pub(crate) qkv: [Matrix; 3],
    /// Applied to queries and keys before they are rotated.
    pub(crate) qk_norms: Vec<Norm>,
    pub(crate) pairs: RopePairs,
    pub(crate) output: Matrix,
}

pub(crate) enum Ffn {
    /// Gate, up and down.
    Dense([Matrix; 3]),
    Routed {
        router: Matrix,
        normalise: bool,
        experts: ExpertStore,
    },
}

impl Model {
    pub(crate) fn read(checkpoint: &Checkpoint) -> Result<Self> {
        let family = families::find(&checkpoint.architecture()?)?;
        let mut reader = Reader::new(checkpoint)?;
        let layers = (0..reader.config.layers).map(|layer| family(&mut reader.layer(layer))).collect::<Result<_>>()?;
        reader.finish(layers)
    }

    pub(crate) fn vocabulary(&self) -> usize {
        self.embedding.rows()
    }

    pub(crate) fn output(&self) -> &Matrix {
        self.output.as_ref().unwrap_or(&self.embedding)
    }
}

impl Layer {
    pub(crate) fn experts(&self) -> Option<&ExpertStore> {
        if let Ffn::Routed { experts, .. } = &self.ffn { Some(experts) } else { None }
    }

    /// The width of a dense FFN's activation.
    pub(crate) fn dense_width(&self) -> usize {
        if let Ffn::Dense([gate, ..]) = &self.ffn { gate.rows() } else { 0 }
    }

    /// The size of what every token reads: all but the routed experts.
    pub(crate) fn dense_bytes(&self) -> usize {
        let ffn = match &self.ffn {
            Ffn::Dense(matrices) => &matrices[..],
            Ffn::Routed { router, .. } => std::slice::from_ref(router),
        };
        let matrices = self.attention.qkv.iter().chain([&self.attention.output]).chain(ffn);
        let norms = self.attention.qk_norms.iter().chain([&self.attention_norm, &self.ffn_norm]);
        matrices.map(Matrix::tiled_bytes).chain(norms.map(|norm| size_of_val(&*norm.weight))).sum()
    }
}
