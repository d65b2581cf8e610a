//! Drafts in a plan: the memory that they take, and leaving out what was not asked for and would not pay.

use std::fmt;

use hotseat_cache_policies::MIB;
use serde::Serialize;

use super::layout::Footprint;
use super::placement::Placement;
use super::{Described, HOST, LayerOutline, Outline, Plan, Planner, context, mib};
use crate::buffers::{BufferSizes, TrialSizes};
use crate::drafts::FoundSources;
use crate::model::{Memory, Model};
use crate::{DraftKind, DraftSources, Drafts, Error, Options, Result};

/// A draft model is small, so a larger micro-batch would take more memory than it saves time.
pub(crate) const DRAFT_MODEL_MICRO_BATCH: usize = 256;

#[derive(Clone, Debug)]
pub(crate) struct HeadOutline {
    /// With the weights before and after it.
    pub(super) block: LayerOutline,
    /// The model's, grown to serve the head too.
    pub(super) buffers: BufferSizes,
}

/// By default there are no drafts.
#[derive(Clone, Debug, Default)]
pub(crate) struct DraftOutline {
    /// The most tokens in a draft, if the micro-batch allows.
    pub(super) longest: usize,
    pub(super) is_acceptance_forced: bool,
    pub(crate) looks_up: bool,
    pub(crate) head: Option<HeadOutline>,
    /// A draft model, all of which goes on the output's device.
    pub(crate) model: Option<Box<Outline>>,
}

impl DraftOutline {
    pub(crate) fn new(model: &Model, found: &FoundSources, options: &Drafts) -> Self {
        let head = model.prediction_head.as_ref().map(|head| {
            let mut block = LayerOutline::of(&head.block);
            let ending = LayerOutline::of(&head.ending.layer).dense;
            block.dense.bytes += ending.bytes;
            block.dense.work += ending.work;
            block.dense.matrices.extend(ending.matrices);
            HeadOutline { block, buffers: BufferSizes::with_layers(model, &[&head.block, &head.ending.layer]) }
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
        Self { longest, is_acceptance_forced, looks_up: found.looks_up, head, model: draft_model }
    }
}

impl Outline {
    /// The most tokens in a step that verifies a draft, or 0 if there is no such step.
    pub(super) fn trial_rows(&self, micro_batch: usize) -> usize {
        let longest = self.drafts.longest.min(micro_batch - 1);
        if longest == 0 { 0 } else { longest + 1 }
    }

    /// The floats of the largest recurrent state, if there is any.
    fn largest_state(&self) -> Option<usize> {
        self.layers.iter().flat_map(|layer| &layer.memory.recurrent).map(|state| state.floats).max()
    }

    /// Whether its drafts need a back end to copy recurrent states.
    pub(crate) fn copies_states(&self) -> bool {
        self.drafts.longest > 0 && self.largest_state().is_some()
    }

    pub(super) fn buffers_for(&self, micro_batch: usize) -> BufferSizes {
        let for_one_token = self.drafts.head.as_ref().map_or(&self.buffers, |head| &head.buffers);
        let mut buffers = for_one_token.for_batch(micro_batch);
        let rows = self.trial_rows(micro_batch);
        if rows > 0 {
            buffers.trial = self.largest_state().map(|state| TrialSizes { rows, state });
        }
        buffers
    }

    fn with_drafts(&self, drafts: DraftOutline) -> Self {
        Self { drafts, ..self.clone() }
    }
}

impl Planner<'_> {
    /// A draft model is loaded by a plan of its own, which this one leaves room for.
    pub(super) fn add_draft_model(&self, footprint: &mut Footprint, placement: &Placement, device: usize) {
        let Some(model) = &self.outline.drafts.model else { return };
        if device == HOST {
            footprint.weights += model.embedding_bytes;
        }
        if device != placement.output {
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

/// Plans with the outline's drafts. Those that nobody has named never stop a model from starting, shorten its context
/// or slow it down.
pub(super) fn plan(outline: &Outline, devices: &[Described], options: &Options) -> Result<Plan> {
    let is_named = options.drafts.sources != DraftSources::Auto || outline.drafts.model.is_some();
    if is_named {
        let mut plan = plan_as_outlined(outline, devices, options)?;
        plan.warn_of_short_micro_batch();
        return Ok(plan);
    }

    let without_head = outline.with_drafts(DraftOutline { head: None, ..outline.drafts.clone() });
    let modest = plan_without_head(&without_head, devices, options)?;
    if outline.drafts.head.is_none() || modest.longest_draft() == 0 {
        return Ok(modest);
    }
    let objection = match plan_as_outlined(outline, devices, options) {
        Ok(plan) => match plan.objection_to_head(&modest) {
            Some(objection) => objection,
            None => return Ok(plan),
        },
        Err(refusal) => format!("with it {refusal}"),
    };
    Ok(modest.with_warning(format!(
        "the prediction head is left out, since {objection}; --spec-type draft-mtp insists on it"
    )))
}

/// Look-up takes memory only beside recurrent states, and little there. It is given up only if that little matters.
fn plan_without_head(outline: &Outline, devices: &[Described], options: &Options) -> Result<Plan> {
    let with_drafts = plan_as_outlined(outline, devices, options);
    if !outline.copies_states() {
        return with_drafts;
    }
    let plain = context::plan(&outline.with_drafts(DraftOutline::default()), devices, options)?;
    let objection = match with_drafts {
        Ok(plan) if plan.context() < plain.context() => "their memory would shorten the context".into(),
        Ok(plan) if plan.layers_on_gpus() < plain.layers_on_gpus() => "their memory would cost the GPU a layer".into(),
        Ok(plan) => return Ok(plan),
        Err(refusal) => format!("with them {refusal}"),
    };
    Ok(plain.with_warning(format!("there are no drafts, since {objection}")))
}

fn plan_as_outlined(outline: &Outline, devices: &[Described], options: &Options) -> Result<Plan> {
    let plan = context::plan(outline, devices, options)?;
    match plan.layout.placement.layers.iter().find(|place| devices[place.device].cannot_copy) {
        Some(place) => Err(Error::Options(format!(
            "{} would have to copy a recurrent state for each draft, and cannot; use --spec-type none, or another -dev",
            devices[place.device].info.id
        ))),
        None => Ok(plan),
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

    fn head_bytes(&self) -> u64 {
        let Some(HeadOutline { block, .. }) = &self.outline.drafts.head else { return 0 };
        block.dense.bytes + block.expert.bytes * self.outline.experts as u64 + block.memory.bytes(self.context)
    }

    /// Why a plan with the head is worse than the one without, if it is.
    fn objection_to_head(&self, without: &Self) -> Option<String> {
        let size = mib(self.head_bytes());
        if self.context() < without.context() {
            return Some(format!("its {size} would shorten the context to {}", self.context()));
        }
        let with_head = self.predicted_speed() * self.prices.gain_of_head(self.longest_draft());
        (with_head < without.predicted_speed()).then(|| {
            format!(
                "its {size} would cost more than its drafts gain: {with_head:.1} tok/s are predicted with it, and {:.1} without",
                without.predicted_speed()
            )
        })
    }

    fn predicted_speed(&self) -> f64 {
        self.alternatives.iter().find(|alternative| alternative.chosen).map_or(0.0, |chosen| chosen.predicted_decode_ts)
    }

    fn warn_of_short_micro_batch(&mut self) {
        if self.longest_draft() < self.outline.drafts.longest {
            self.warnings.push(format!(
                "drafts have at most {} tokens, since a step of -ub {} holds no more",
                self.longest_draft(),
                self.micro_batch()
            ));
        }
    }

    fn with_warning(mut self, warning: String) -> Self {
        self.warnings.push(warning);
        self
    }
}
