//! Drafts in a plan: where their weights go, and the memory that they take.

use std::fmt;

use hotseat_cache_policies::MIB;
use serde::Serialize;

use super::layout::Footprint;
use super::placement::{Place, Placement};
use super::{HOST, LayerOutline, Outline, Plan, Planner, mib};
use crate::buffers::{BufferSizes, TrialSizes};
use crate::drafts::FoundSources;
use crate::model::{Memory, Model};
use crate::{DraftKind, Drafts};

/// A draft model is small, so a larger micro-batch would take more memory than it saves time.
pub(crate) const DRAFT_MODEL_MICRO_BATCH: usize = 256;

#[derive(Clone, Debug)]
pub(crate) struct HeadOutline {
    /// With the weights before and after it.
    pub(super) block: LayerOutline,
    /// The model's, grown to serve the head too.
    pub(super) buffers: BufferSizes,
    /// Whether its experts stay in RAM even where they may go to its device.
    pub(super) has_experts_in_ram: bool,
}

/// By default there are no drafts.
#[derive(Clone, Debug, Default)]
pub(crate) struct DraftOutline {
    /// The most tokens in a draft, if the micro-batch allows.
    pub(super) longest: usize,
    pub(super) is_acceptance_forced: bool,
    pub(crate) looks_up: bool,
    pub(crate) head: Option<HeadOutline>,
    pub(crate) model: Option<Box<Outline>>,
    pub(super) is_model_on_cpu: bool,
}

impl DraftOutline {
    pub(crate) fn new(model: &Model, found: &FoundSources, options: &Drafts) -> Self {
        let head = model.prediction_head.as_ref().map(|head| {
            let mut block = LayerOutline::of(&head.block);
            let ending = LayerOutline::of(&head.ending.layer).dense;
            block.dense.bytes += ending.bytes;
            block.dense.work += ending.work;
            block.dense.matrices.extend(ending.matrices);
            HeadOutline {
                block,
                buffers: BufferSizes::with_layers(model, &[&head.block, &head.ending.layer]),
                has_experts_in_ram: true,
            }
        });
        let has_source = found.looks_up || head.is_some() || found.model.is_some();
        let is_recurrent = model.layers.iter().any(|layer| !layer.memory.recurrent.is_empty());
        let longest = options.longest.unwrap_or(if has_source { options.usual_longest(is_recurrent) } else { 0 });

        let mut draft_model = found.model.clone().map(Box::new);
        if let Some(draft_model) = &mut draft_model {
            // It tries its own guesses as the model tries a draft.
            draft_model.drafts.longest = longest;
        }
        let is_acceptance_forced = !options.forced_acceptance.is_empty();
        Self {
            longest,
            is_acceptance_forced,
            looks_up: found.looks_up,
            head,
            model: draft_model,
            is_model_on_cpu: options.model_on_cpu,
        }
    }

    /// The device that holds all of a draft model.
    pub(crate) fn model_device(&self, placement: &Placement) -> usize {
        if self.is_model_on_cpu { HOST } else { placement.output }
    }
}

impl Outline {
    /// The most tokens in a step that verifies a draft, or 0 if there is no such step.
    pub(super) fn trial_rows(&self, micro_batch: usize) -> usize {
        let longest = self.drafts.longest.min(micro_batch - 1);
        if longest == 0 { 0 } else { longest + 1 }
    }

    /// See [`TrialSizes::states`].
    fn largest_states(&self) -> Vec<usize> {
        let of_layers = |nth: usize| self.layers.iter().filter_map(move |layer| layer.memory.recurrent.get(nth));
        (0..).map_while(|nth| of_layers(nth).map(|state| state.floats).max()).collect()
    }

    /// Whether its drafts need a back end to copy recurrent states.
    pub(crate) fn copies_states(&self) -> bool {
        self.drafts.longest > 0 && !self.largest_states().is_empty()
    }

    pub(super) fn buffers_for(&self, micro_batch: usize) -> BufferSizes {
        let for_one_token = self.drafts.head.as_ref().map_or(&self.buffers, |head| &head.buffers);
        let mut buffers = for_one_token.for_batch(micro_batch);
        let rows = self.trial_rows(micro_batch);
        if rows > 0 && self.copies_states() {
            buffers.trial = Some(TrialSizes { rows, states: self.largest_states() });
        }
        buffers
    }

    pub(super) fn with_drafts(&self, drafts: DraftOutline) -> Self {
        Self { drafts, ..self.clone() }
    }
}

impl Planner<'_> {
    /// The head shares the output matrix, and so its device. Its experts may join it where the last layer's have, and
    /// wherever there may be a cache. A bare `-cmoe` keeps them in RAM like all others.
    pub(super) fn place_head(&self, placement: &Placement) -> Place {
        let device = placement.output;
        let may_have_cache = self.wants_cache() || !self.is_placed_by_hand();
        let follows_last_layer = placement.layers.last().is_some_and(|last| last.experts == device);
        let is_declined = self.devices[device].declined.contains(&self.outline.layers.len());
        let stay_in_ram = self.outline.drafts.head.as_ref().is_none_or(|head| head.has_experts_in_ram);
        let may_join = (may_have_cache || follows_last_layer) && !is_declined && !stay_in_ram;
        Place { device, experts: if may_join { device } else { HOST } }
    }

    /// A draft model is loaded by a plan of its own, which this one leaves room for.
    pub(super) fn add_draft_model(&self, footprint: &mut Footprint, placement: &Placement, device: usize) {
        let Some(model) = &self.outline.drafts.model else { return };
        if device == HOST {
            footprint.weights += model.embedding_bytes;
        }
        if device != self.outline.drafts.model_device(placement) {
            return;
        }
        let micro_batch = DRAFT_MODEL_MICRO_BATCH.min(self.context);
        let kept_rows = model.trial_rows(micro_batch);
        let memory_bytes = |layer: &LayerOutline| Memory { kept_rows, ..layer.memory.clone() }.bytes(self.context);
        footprint.weights += model.parts().map(|part| model.copies(part) * model.load(part).bytes).sum::<u64>();
        footprint.kv += model.layers.iter().map(memory_bytes).sum::<u64>();
        footprint.scratch += model.buffers_for(micro_batch).bytes() as u64;
    }
}

/// Where a plan's drafts come from.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DraftPlan {
    /// The sources that are built in, in the order in which they are asked.
    pub sources: Vec<DraftKind>,
    /// The most tokens in a draft.
    pub longest: usize,
    /// The prediction head's weights and KV cache, or 0.
    pub head_mib: f64,
    /// Whether they are [accepted by chance](Drafts::forced_acceptance).
    pub is_acceptance_forced: bool,
}

impl fmt::Display for DraftPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let describe = |kind: &DraftKind| match kind {
            DraftKind::LookUp => "look-up".into(),
            DraftKind::PredictionHead => format!("the prediction head ({})", mib((self.head_mib * MIB) as u64)),
            DraftKind::Model => "a draft model".into(),
        };
        write!(f, "up to {} tokens", self.longest)?;
        if !self.sources.is_empty() {
            write!(f, ", from {}", self.sources.iter().map(describe).collect::<Vec<String>>().join(" and "))?;
        }
        Ok(())
    }
}

impl Plan {
    /// Its drafts, if it has any.
    pub fn drafts(&self) -> Option<DraftPlan> {
        let DraftOutline { looks_up, head, model, .. } = &self.outline.drafts;
        let sources = [
            looks_up.then_some(DraftKind::LookUp),
            head.is_some().then_some(DraftKind::PredictionHead),
            model.is_some().then_some(DraftKind::Model),
        ];
        (self.longest_draft() > 0).then(|| DraftPlan {
            sources: sources.into_iter().flatten().collect(),
            longest: self.longest_draft(),
            head_mib: self.head_bytes() as f64 / MIB,
            is_acceptance_forced: self.outline.drafts.is_acceptance_forced,
        })
    }

    pub(crate) fn longest_draft(&self) -> usize {
        self.outline.trial_rows(self.micro_batch()).saturating_sub(1)
    }

    /// The rows of the prediction head that share a key of its indexer, or 1.
    pub(crate) fn head_pool(&self) -> usize {
        self.outline.drafts.head.as_ref().and_then(|head| head.block.memory.indexer).map_or(1, |indexer| indexer.pool)
    }

    pub(super) fn head_bytes(&self) -> u64 {
        let Some(HeadOutline { block, .. }) = &self.outline.drafts.head else { return 0 };
        block.dense.bytes + block.expert.bytes * self.outline.experts as u64 + block.memory.bytes(self.context)
    }
}
