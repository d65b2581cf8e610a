//! All that the planner knows of a model: sizes and names.

use hotseat_backend_api::{DType, ExpertShape};

use crate::buffers::BufferSizes;
use crate::model::{Layer, Memory, Model, Weight};

/// The size of some weights, and what computing with them costs.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Load {
    pub(crate) bytes: u64,
    /// The bytes of `Q4_K`, in which speeds are measured, that take as much arithmetic.
    pub(crate) work: f64,
}

impl Load {
    pub(super) fn new(dtype: DType, weights: usize) -> Self {
        let bytes_as = |dtype: DType| weights as f64 * dtype.block_bytes() as f64 / dtype.block_weights() as f64;
        Self { bytes: bytes_as(dtype) as u64, work: bytes_as(if dtype.is_float() { dtype } else { DType::Q4_K }) }
    }

    fn of(weight: &Weight) -> Self {
        Self { bytes: weight.bytes(), ..Self::new(weight.dtype, weight.rows * weight.cols) }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct LayerOutline {
    /// What every token reads.
    pub(crate) dense: Load,
    /// One routed expert, or nothing.
    pub(crate) expert: Load,
    pub(crate) shape: Option<ExpertShape>,
    pub(crate) memory: Memory,
    pub(crate) operations: usize,
    /// Its dense matrices' sizes, under their GGUF names.
    pub(crate) tensors: Vec<(String, u64)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Outline {
    pub(crate) name: String,
    pub(crate) layers: Vec<LayerOutline>,
    pub(crate) output: Load,
    /// The size of the embeddings, which are looked up on the host.
    pub(crate) embedding_bytes: u64,
    /// Whether the embeddings serve as the output too.
    pub(crate) is_tied: bool,
    /// Whether the weights are in RAM already, so that they take no more of it wherever they are placed.
    pub(crate) is_in_ram: bool,
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    pub(crate) trained_context: usize,
    pub(crate) buffers: BufferSizes,
}

impl LayerOutline {
    pub(crate) fn of_experts(shape: ExpertShape) -> Self {
        let work = shape.dtypes.iter().map(|&dtype| Load::new(dtype, shape.hidden * shape.width).work).sum();
        Self { expert: Load { bytes: shape.bytes() as u64, work }, shape: Some(shape), ..Self::default() }
    }
}

impl Outline {
    pub(crate) fn new(name: &str, model: &Model) -> Self {
        let layer = |layer: &Layer| LayerOutline {
            dense: Load {
                bytes: layer.dense_bytes(),
                work: layer.products.iter().flatten().map(|weight| Load::of(weight).work).sum(),
            },
            memory: layer.memory.clone(),
            operations: layer.instructions.len(),
            tensors: layer.tensors.clone(),
            ..layer.routed.as_ref().map(|routed| LayerOutline::of_experts(routed.experts.shape)).unwrap_or_default()
        };
        Self {
            name: name.into(),
            layers: model.layers.iter().map(layer).collect(),
            output: Load::of(model.output()),
            embedding_bytes: model.embedding.bytes(),
            is_tied: model.output.is_none(),
            is_in_ram: false,
            experts: model.config.experts,
            top_k: model.config.top_k,
            trained_context: model.config.trained_context,
            buffers: BufferSizes::new(model),
        }
    }
}
