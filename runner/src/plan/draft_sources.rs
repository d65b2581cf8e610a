//! Which sources of drafts a plan keeps. Those that nobody has named never have an option refused, and never make the rest
//! of the plan worse by more than they are predicted to gain.

use super::choose::{DEFAULT_MICRO_BATCH, WORTHWHILE};
use super::{Described, DraftOutline, HOST, Outline, Plan, context, mib};
use crate::{DraftSources, Error, Options, Result};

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
            Some(objection) => format!("its {} would {objection}", mib(plan.head_bytes())),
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
        Ok(plan) => {
            let costs_layer = plan.gpu_layers() < plain.gpu_layers();
            match plan.loss_against(&plain).or(costs_layer.then_some("cost the GPU a layer")) {
                Some(loss) => format!("their memory would {loss}"),
                None => return Ok(plan),
            }
        }
        Err(refusal) => format!("with them {refusal}"),
    };
    Ok(plain.with_warning(format!("there are no drafts, since {objection}")))
}

/// With all the outline's sources. A head's experts go to its GPU if that loses nothing, and is predicted to be faster
/// or takes only the end of a roomy cache.
fn plan_as_outlined(outline: &Outline, devices: &[Described], options: &Options) -> Result<Plan> {
    let mut plan = context::plan(outline, devices, options)?;
    let mut resident = outline.drafts.clone();
    if let Some(head) = resident.head.as_mut().filter(|head| head.block.expert.bytes > 0)
        && plan.layout.placement.head.device != HOST
    {
        head.has_experts_in_ram = false;
        if let Ok(other) = context::plan(&outline.with_drafts(resident), devices, options)
            && other.loss_against(&plan).is_none()
            && (other.speed_with_head() > plan.speed_with_head() || other.has_roomy_cache())
        {
            plan = other;
        }
    }
    match plan.layout.placement.layers.iter().find(|place| devices[place.device].cannot_copy) {
        Some(place) => Err(Error::Options(format!(
            "{} would have to copy a recurrent state for each draft, and cannot; use --spec-type none, or another -dev",
            devices[place.device].info.id
        ))),
        None => Ok(plan),
    }
}

impl Plan {
    /// What it gives up of another plan that the predicted speed of decoding does not show, if anything.
    pub(super) fn loss_against(&self, other: &Self) -> Option<&'static str> {
        let offloads = |plan: &Self| plan.layout.placement.has_experts_on_host();
        let losses = [
            (self.context() < other.context(), "shorten the context"),
            (self.micro_batch() < other.micro_batch().min(DEFAULT_MICRO_BATCH), "lower -ub"),
            (offloads(self) && !offloads(other), "move the model's experts off the GPU"),
            (!self.fits_gpus() && other.fits_gpus(), "exceed the memory that the GPU is assumed to have"),
            (!self.repack && other.repack, "leave too little RAM to copy the weights into"),
            (self.ram_cache().is_some() && other.ram_cache().is_none(), "leave too little RAM for the experts"),
            (self.locking != other.locking, "keep --mlock from working"),
            (!self.ngram_table_in_ram && other.ngram_table_in_ram, "push the n-gram table out of RAM"),
        ];
        losses.into_iter().find_map(|(is_lost, loss)| is_lost.then_some(loss))
    }

    /// What a head would do to the plan without it, if that is worse than its drafts are good.
    fn objection_to_head(&self, without: &Self) -> Option<String> {
        if let Some(loss) = self.loss_against(without) {
            return Some(loss.into());
        }
        // A head that slows no step down is kept whatever its predicted gain, since the run finds out for itself.
        let slows_steps = self.predicted_speed() < without.predicted_speed();
        (slows_steps && self.speed_with_head() < WORTHWHILE * without.predicted_speed()).then(|| {
            format!(
                "cost about as much as its drafts gain, or more: {:.1} tok/s are predicted with it, and {:.1} without",
                self.speed_with_head(),
                without.predicted_speed()
            )
        })
    }

    /// Beyond a quarter of the experts, a cache holds those that are used less than the average one. A head's experts are
    /// used at least that much, and nothing overlaps the wait for them.
    fn has_roomy_cache(&self) -> bool {
        4 * self.cache().bytes() > self.cache().shape().total_bytes()
    }

    /// Without drafts.
    pub(super) fn predicted_speed(&self) -> f64 {
        self.alternatives.iter().find(|alternative| alternative.chosen).map_or(0.0, |chosen| chosen.predicted_decode_ts)
    }

    fn speed_with_head(&self) -> f64 {
        self.predicted_speed() * self.prices.gain_of_head(self.longest_draft())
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
