//! All that the planner knows of a model: sizes and names.

use hotseat_backend_api::wide::WideForm;
use hotseat_backend_api::{DType, ExpertShape, tiling};

use super::DraftOutline;
use super::placement::{Place, Placement};
use crate::buffers::BufferSizes;
use crate::model::{Layer, Memory, Model, NgramWeights, Weight};

/// Weights that are placed and held as one. The numbers are layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Dense(usize),
    Experts(usize),
    Output,
    /// All of the prediction head but its routed experts.
    Head,
    HeadExperts,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct MatrixOutline {
    pub(super) dtype: DType,
    pub(super) rows: usize,
    pub(super) cols: usize,
    /// See [`Weight::is_gathered`].
    pub(super) is_gathered: bool,
}

impl MatrixOutline {
    /// A matrix that is read straight from the file.
    pub(super) fn new(dtype: DType, rows: usize, cols: usize) -> Self {
        Self { dtype, rows, cols, is_gathered: false }
    }

    fn of(weight: &Weight) -> Self {
        Self { dtype: weight.dtype, rows: weight.rows, cols: weight.cols, is_gathered: weight.is_gathered }
    }

    pub(super) fn weights(&self) -> f64 {
        (self.rows * self.cols) as f64
    }

    pub(super) fn bytes(&self) -> u64 {
        tiling::tiled_bytes(self.dtype, self.rows, self.cols) as u64
    }

    /// See [`Load::work`].
    pub(super) fn work(&self) -> f64 {
        let like = if self.dtype.is_float() { self.dtype } else { DType::Q4_K };
        self.weights() * like.block_bytes() as f64 / like.block_weights() as f64
    }

    fn wide_bytes(&self) -> Option<u64> {
        WideForm::of(self.dtype).map(|form| form.matrix_bytes(self.rows, self.cols) as u64)
    }
}

/// The size of some weights, and what computing with them costs.
#[derive(Clone, Debug, Default)]
pub(crate) struct Load {
    /// Of the matrices and of any vectors that go with them.
    pub(crate) bytes: u64,
    /// The bytes of `Q4_K`, in which a device's general speeds are measured, that take as much arithmetic.
    pub(crate) work: f64,
    pub(super) matrices: Vec<MatrixOutline>,
}

impl Load {
    pub(super) fn new(matrices: impl IntoIterator<Item = MatrixOutline>) -> Self {
        let matrices = Vec::from_iter(matrices);
        let bytes = matrices.iter().map(MatrixOutline::bytes).sum();
        let work = matrices.iter().map(MatrixOutline::work).sum();
        Self { bytes, work, matrices }
    }

    /// The matrices that have a wide form.
    pub(super) fn widenable(&self) -> impl Iterator<Item = &MatrixOutline> {
        self.matrices.iter().filter(|matrix| matrix.wide_bytes().is_some())
    }

    /// The size of the matrices that have a wide form, as the file stores them.
    pub(super) fn widenable_bytes(&self) -> u64 {
        self.widenable().map(MatrixOutline::bytes).sum()
    }

    /// The part of [`widenable_bytes`](Self::widenable_bytes) that stays in RAM beside its wide form in any case.
    pub(super) fn gathered_widenable_bytes(&self) -> u64 {
        self.widenable().filter(|matrix| matrix.is_gathered).map(MatrixOutline::bytes).sum()
    }

    /// The size of the wide forms.
    pub(super) fn wide_bytes(&self) -> u64 {
        self.matrices.iter().filter_map(MatrixOutline::wide_bytes).sum()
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
    /// The size of the n-gram table, or 0. It is looked up on the host too, but need not be in RAM.
    pub(crate) ngram_table_bytes: u64,
    /// Whether the embeddings serve as the output too.
    pub(crate) is_tied: bool,
    /// Whether the weights are in RAM already, so that they take no more of it wherever they are placed.
    pub(crate) is_in_ram: bool,
    /// Whether the experts are in files, or will be once the model is fetched, so that they can stay on disk.
    pub(crate) has_expert_files: bool,
    /// Whether the experts cannot be mapped, since the file has them in another order.
    pub(crate) experts_are_reordered: bool,
    pub(crate) experts: usize,
    pub(crate) top_k: usize,
    pub(crate) trained_context: usize,
    /// Without what drafts add: see [`buffers_for`](Self::buffers_for).
    pub(crate) buffers: BufferSizes,
    pub(crate) drafts: DraftOutline,
}

impl LayerOutline {
    pub(super) fn of(layer: &Layer) -> Self {
        let dense =
            Load { bytes: layer.dense_bytes(), ..Load::new(layer.products.iter().flatten().map(MatrixOutline::of)) };
        Self {
            dense,
            memory: layer.memory.clone(),
            operations: layer.instructions.len(),
            tensors: layer.tensors.clone(),
            ..layer.routed.as_ref().map(|routed| Self::of_experts(routed.experts.shape)).unwrap_or_default()
        }
    }

    pub(crate) fn of_experts(shape: ExpertShape) -> Self {
        let parts = shape.dtypes.into_iter().zip(shape.dims());
        let matrices = parts.map(|(dtype, (rows, cols))| MatrixOutline::new(dtype, rows, cols));
        let expert = Load { bytes: shape.bytes() as u64, ..Load::new(matrices) };
        Self { expert, shape: Some(shape), ..Self::default() }
    }
}

impl Outline {
    pub(crate) fn new(name: &str, model: &Model) -> Self {
        let output_weights = model.ending.layer.products.iter().flatten().chain([model.output()]);
        Self {
            name: name.into(),
            layers: model.layers.iter().map(LayerOutline::of).collect(),
            output: Load::new(output_weights.map(MatrixOutline::of)),
            embedding_bytes: model.embedding.bytes(),
            ngram_table_bytes: model.ngrams.as_ref().map_or(0, NgramWeights::bytes),
            is_tied: model.output.is_none(),
            is_in_ram: false,
            has_expert_files: true,
            experts_are_reordered: model.experts_are_reordered,
            experts: model.config.experts,
            top_k: model.config.top_k,
            trained_context: model.config.trained_context,
            buffers: BufferSizes::new(model),
            drafts: DraftOutline::default(),
        }
    }

    /// The layers, and then the prediction head's block if there is one.
    pub(crate) fn layers_and_head(&self) -> impl Iterator<Item = &LayerOutline> {
        self.layers.iter().chain(self.drafts.head.as_ref().map(|head| &head.block))
    }

    pub(super) fn layers_and_head_mut(&mut self) -> impl Iterator<Item = &mut LayerOutline> {
        self.layers.iter_mut().chain(self.drafts.head.as_mut().map(|head| &mut head.block))
    }

    /// The same, each with its place.
    pub(crate) fn placed_layers(&self, placement: &Placement) -> impl Iterator<Item = (&LayerOutline, Place)> {
        self.layers_and_head().zip(placement.layers.iter().copied().chain([placement.head]))
    }

    /// Those that every token goes through, which the prediction head is not among.
    pub(super) fn parts(&self) -> impl Iterator<Item = Part> {
        (0..self.layers.len()).flat_map(|layer| [Part::Dense(layer), Part::Experts(layer)]).chain([Part::Output])
    }

    /// Of a layer's experts, this is one.
    pub(super) fn load(&self, part: Part) -> &Load {
        match part {
            Part::Dense(layer) => &self.layers[layer].dense,
            Part::Experts(layer) => &self.layers[layer].expert,
            Part::Output => &self.output,
            Part::Head => &self.head().dense,
            Part::HeadExperts => &self.head().expert,
        }
    }

    pub(super) fn head(&self) -> &LayerOutline {
        &self.drafts.head.as_ref().expect("only a plan with a prediction head asks for its weights").block
    }

    /// How many times a part has its [`load`](Self::load).
    pub(super) fn copies(&self, part: Part) -> u64 {
        if matches!(part, Part::Experts(_)) { self.experts as u64 } else { 1 }
    }

    /// How many of those one token reads.
    pub(super) fn uses(&self, part: Part) -> u64 {
        if matches!(part, Part::Experts(_)) { self.top_k as u64 } else { 1 }
    }
}
