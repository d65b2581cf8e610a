//! The buffers that a step's activations pass through, and their sizes.

use hotseat_backend_api::View;

use crate::model::{Model, Slot, Stage, Step};

/// Logits are computed for as many tokens at a time as fit in this.
const LOGIT_FLOATS: usize = 2 << 20;

/// One buffer for each stage of a layer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stages<T> {
    pub(crate) residual: T,
    pub(crate) normed: T,
    pub(crate) rotation: T,
    /// Projected, mixed and gated.
    scratch: [T; 3],
    /// What the host's experts add to the residual stream.
    pub(crate) host_sum: T,
}

impl<T> Stages<T> {
    pub(crate) fn map<U>(self, mut each: impl FnMut(T) -> U) -> Stages<U> {
        Stages {
            residual: each(self.residual),
            normed: each(self.normed),
            rotation: each(self.rotation),
            host_sum: each(self.host_sum),
            scratch: self.scratch.map(each),
        }
    }
}

impl Stages<View> {
    pub(crate) fn view(&self, slot: Slot) -> View {
        let ([projected, mixed, gated], columns) = (self.scratch, slot.columns());
        match slot.stage {
            Stage::Residual => self.residual,
            Stage::Normed => self.normed,
            Stage::Projected => projected,
            Stage::Mixed => mixed,
            Stage::Gated => gated,
        }
        .slice_columns(columns)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BufferSizes {
    pub(crate) micro_batch: usize,
    pub(crate) logit_rows: usize,
    pub(crate) widths: Stages<usize>,
    pub(crate) layers: usize,
    pub(crate) top_k: usize,
    pub(crate) vocabulary: usize,
    /// The floats that a back end needs for one token's visit to one expert.
    expert_floats: usize,
}

impl BufferSizes {
    /// For one token.
    pub(crate) fn new(model: &Model) -> Self {
        let config = &model.config;
        let outputs = || model.layers.iter().flat_map(|layer| &layer.steps).filter_map(Step::output);
        let width_of =
            |stage| outputs().filter(|slot| slot.stage == stage).map(|slot| slot.columns().end).max().unwrap_or(0);
        let routed = model.layers.iter().filter_map(|layer| layer.routed.as_ref());
        let expert_width = routed.map(|routed| routed.experts.shape.width).max().unwrap_or(0);
        let widths = Stages {
            residual: config.hidden,
            normed: config.hidden,
            rotation: 2 * config.rope.frequencies.len(),
            scratch: [Stage::Projected, Stage::Mixed, Stage::Gated].map(|stage| width_of(stage).next_multiple_of(4)),
            host_sum: config.hidden,
        };
        Self {
            micro_batch: 1,
            logit_rows: 1,
            widths,
            layers: config.layers,
            top_k: config.top_k,
            vocabulary: model.vocabulary(),
            expert_floats: config.hidden + 4 * expert_width,
        }
    }

    /// For layers that are not a whole model, and so have no logits.
    pub(crate) fn plain(hidden: usize, scratch: usize, expert_width: usize, layers: usize, top_k: usize) -> Self {
        let widths = Stages {
            residual: hidden,
            normed: hidden,
            rotation: 0,
            scratch: [scratch.next_multiple_of(4); 3],
            host_sum: hidden,
        };
        Self {
            micro_batch: 1,
            logit_rows: 1,
            widths,
            layers,
            top_k,
            vocabulary: 1,
            expert_floats: hidden + 4 * expert_width,
        }
    }

    pub(crate) fn for_batch(self, micro_batch: usize) -> Self {
        Self { micro_batch, logit_rows: (LOGIT_FLOATS / self.vocabulary).clamp(1, micro_batch), ..self }
    }

    pub(crate) fn hidden(&self) -> usize {
        self.widths.residual
    }

    /// These buffers, and an allowance for a back end's own.
    pub(crate) fn bytes(&self) -> usize {
        const FIXED_SCRATCH: usize = 6 << 20;
        const MOST_VISITS: usize = 4096;
        let mut row = self.layers * 2 * self.top_k;
        // A product may hold its input once more, and its result.
        self.widths.map(|width| row += width);
        row += self.widths.scratch.into_iter().fold(0, usize::max);
        let visits = (self.micro_batch * self.top_k).min(MOST_VISITS);
        FIXED_SCRATCH
            + size_of::<f32>()
                * (self.micro_batch * row + self.logit_rows * self.vocabulary + visits * self.expert_floats)
    }
}
