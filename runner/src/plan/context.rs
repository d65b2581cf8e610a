//! How long the context is where the options leave that open.
//!
//! A plan for a modest context is the yardstick. The default, or the longest step below it, is taken if its plan gives
//! up nothing that the yardstick has but room for experts on the GPU, and that only where they did not all fit anyway.
//! So a longer default never stops a model from starting.

use super::choose::DEFAULT_MICRO_BATCH;
use super::{Described, HOST, Outline, Plan};
use crate::{Error, Options, Result};

/// A default context goes below this only to avoid a refusal, or to keep every layer on the GPU.
pub(crate) const MODEST_CONTEXT: usize = 4096;
const SHORTEST_CONTEXT: usize = 1024;
/// The share of an automatic RAM cache that a longer default context must leave.
const LEAST_RAM_CACHE: f64 = 0.9;

/// Why the context has its length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ContextOrigin {
    Given,
    Default,
    ModelLimit,
    Shrunk {
        from: usize,
    },
    /// It would have been shorter than the depth that speeds are predicted at.
    Depth,
}

pub(super) fn plan(outline: &Outline, devices: &[Described], options: &Options) -> Result<Plan> {
    let depth = options.depth.unwrap_or(0);
    if let Some(given) = options.context {
        let context = if given == 0 { outline.trained_context } else { given };
        if depth > context {
            let problem = format!("a depth of {depth} is beyond the context of {context}");
            return Err(Error::Options(format!("{problem}; lower -d, or raise -c or leave it out")));
        }
        return Plan::for_context(outline, devices, options, context);
    }

    let mut plan = longest_that_fits(outline, devices, options)?;
    plan.explain_context(options.default_context);
    if depth > plan.context {
        let fixed = Options { context: Some(depth), ..options.clone() };
        plan = Plan::for_context(outline, devices, &fixed, depth)?;
        plan.context_origin = ContextOrigin::Depth;
    }
    Ok(plan)
}

fn longest_that_fits(outline: &Outline, devices: &[Described], options: &Options) -> Result<Plan> {
    let mut context = options.default_context.min(outline.trained_context);
    let modest = modest_plan(outline, devices, options, context.min(MODEST_CONTEXT))?;
    while context > MODEST_CONTEXT {
        let fixed = Options { context: Some(context), ..options.clone() };
        if let Ok(plan) = Plan::for_context(outline, devices, &fixed, context)
            && plan.is_as_good_as(&modest, options)
        {
            return Ok(plan);
        }
        context = step_below(context);
    }
    Ok(modest)
}

/// Halves the context while the options are refused. If that does not help, the first refusal stands.
fn modest_plan(outline: &Outline, devices: &[Described], options: &Options, context: usize) -> Result<Plan> {
    match Plan::for_context(outline, devices, options, context) {
        Err(refusal) if context / 2 >= SHORTEST_CONTEXT => {
            modest_plan(outline, devices, options, context / 2).map_err(|_| refusal)
        }
        result => result,
    }
}

/// The steps are the powers of two and the points halfway between them: 32,768, 24,576, 16,384, 12,288 and so on.
fn step_below(context: usize) -> usize {
    let power = 1 << (context - 1).ilog2();
    let halfway = power + power / 2;
    if halfway < context { halfway } else { power }
}

impl Plan {
    /// Notes how the context came from this default, for the summary.
    pub(crate) fn explain_context(&mut self, default: usize) {
        let limit = self.outline.trained_context;
        self.context_origin = if self.context < default.min(limit) {
            ContextOrigin::Shrunk { from: default.min(limit) }
        } else if limit <= default {
            ContextOrigin::ModelLimit
        } else {
            ContextOrigin::Default
        };
    }

    fn is_as_good_as(&self, modest: &Self, options: &Options) -> bool {
        let loses_asked_cache = options.cache.is_some() && self.cache().pools().len() < modest.cache().pools().len();
        let starts_offloading =
            self.layout.placement.has_experts_on_host() && !modest.layout.placement.has_experts_on_host();
        self.gpu_layers() >= modest.gpu_layers()
            && !starts_offloading
            && self.micro_batch() >= modest.micro_batch().min(DEFAULT_MICRO_BATCH)
            && !loses_asked_cache
            && self.fits_gpus()
            && self.leaves_enough_ram(modest)
    }

    /// A budget that is only assumed refuses nothing that was asked for, but a default keeps within it.
    pub(super) fn fits_gpus(&self) -> bool {
        (1..self.devices.len()).all(|gpu| self.layout.footprints[gpu].total() <= self.budgets[gpu].usable)
    }

    fn leaves_enough_ram(&self, modest: &Self) -> bool {
        if self.layout.has_automatic_ram_cache() {
            let least_bytes = LEAST_RAM_CACHE * modest.layout.ram_cache_bytes() as f64;
            let keeps_cache = self.layout.ram_cache_bytes() as f64 > least_bytes;
            return modest.layout.has_automatic_ram_cache() && keeps_cache;
        }
        if modest.layout.has_automatic_ram_cache() {
            return false;
        }
        let available = self.budgets[HOST].usable;
        let kv = self.layout.footprints[HOST].kv;
        if modest.layout.ram_to_start(&self.outline) <= available {
            return self.layout.ram_when_full(&self.outline) <= available;
        }
        // Weights are read from disk whatever the context, and they should keep most of the RAM.
        kv <= available / 4
    }
}
