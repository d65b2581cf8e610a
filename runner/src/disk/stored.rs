//! A layer's experts as a model describes them to the disk: which tensors hold which of their matrices.

use std::sync::Arc;

use hotseat_checkpoint::location::Location;

use crate::Error;

/// What a part is to its expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Gate,
    Up,
    /// The gate's rows and then the up's.
    GateAndUp,
    Down,
}

/// The same matrix of every expert of a layer.
pub(crate) struct StoredPart {
    pub(crate) role: Role,
    /// One tensor in which the experts follow each other, or one for each expert.
    pub(crate) tensors: Vec<Location>,
    /// Whether the file has the rows of gate and up in turns.
    pub(crate) is_interleaved: bool,
    /// One for each row, expert after expert. They are never interleaved.
    pub(crate) biases: Option<Arc<[f32]>>,
}

impl StoredPart {
    pub(crate) fn new(role: Role, tensors: Vec<Location>) -> Self {
        Self { role, tensors, is_interleaved: false, biases: None }
    }
}

/// Where a layer's experts are in its files, and what of them stays in RAM.
pub(crate) struct StoredExperts {
    pub(crate) experts: usize,
    /// In the order gate, up, down.
    pub(crate) parts: Vec<StoredPart>,
    /// Each expert's factors on its three products. It may be empty unless the experts' shape is scaled.
    pub(crate) scales: Vec<[f32; 3]>,
}

pub(crate) fn not_in_files() -> Error {
    Error::Options(
        "this model has no experts in files on this machine, so none can be read from disk; leave out --ram-cache-mib"
            .into(),
    )
}
