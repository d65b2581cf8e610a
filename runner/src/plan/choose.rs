//! The most that each strategy can put on the GPUs, and which of those layouts is the fastest.
//!
//! `sizes` has settled the context and the micro-batch before this, `cache` adds an expert cache to a layout, and
//! `given` takes over where the options fix the placement.

use hotseat_cache_policies::OnMiss;

use super::layout::Layout;
use super::placement::Cut;
use super::{Planner, Strategy};
use crate::CacheBudget;

/// The micro-batch, in tokens, where neither the options nor memory nor the link call for another.
pub(super) const DEFAULT_MICRO_BATCH: usize = 512;
/// How many times as fast a more elaborate choice must be predicted to be, before it replaces a plain one.
pub(super) const WORTHWHILE: f64 = 1.05;
/// As either count of a [`Cut`]: all layers, however many the model has.
pub(super) const ALL_LAYERS: usize = usize::MAX;

impl Planner<'_> {
    /// The layout in which a strategy uses the GPUs the most. There is none if it does not apply, or if nothing fits.
    pub(super) fn fill(&self, strategy: Strategy) -> Option<Layout> {
        let has_gpu = self.devices.len() > 1;
        let has_experts = self.outline.experts > 0;
        match strategy {
            Strategy::Cpu => Some(self.layout(Cut { gpu_layers: 0, cpu_expert_layers: 0 }, 0, OnMiss::Cpu)),
            _ if !has_gpu => None,
            Strategy::Layers => self.most_layers(0),
            Strategy::CpuMoe if has_experts => self.most_layers(ALL_LAYERS),
            Strategy::NCpuMoe if has_experts => self.most_experts(ALL_LAYERS),
            Strategy::Cache => self.with_unasked_cache(),
            Strategy::CpuMoe | Strategy::NCpuMoe | Strategy::AsGiven => None,
        }
    }

    /// The fastest to decode of the candidates that fit in RAM the best. Of equals it is the first.
    pub(super) fn fastest<'a>(
        &self,
        candidates: impl Iterator<Item = &'a (Strategy, Layout)>,
    ) -> Option<&'a (Strategy, Layout)> {
        let may_cache = self.options.cache != Some(CacheBudget::Bytes(0));
        let allowed = candidates.filter(|(strategy, _)| may_cache || *strategy != Strategy::Cache);
        // The better layout sorts first, because `min_by` keeps the first of equals where `max_by` keeps the last.
        allowed.min_by(|(_, a), (_, b)| {
            let by_fit = self.ram_fit(b).cmp(&self.ram_fit(a));
            let by_speed = self.paged_speed(b).total_cmp(&self.paged_speed(a));
            by_fit.then(by_speed)
        })
    }

    /// The layout with the largest `-ngl` that fits the GPUs, for this `-ncmoe`. There is none if not even 1 fits.
    pub(super) fn most_layers(&self, cpu_expert_layers: usize) -> Option<Layout> {
        // `-ngl` counts the output as a layer.
        let with_output = self.outline.layers.len() + 1;
        let cuts = (1..=with_output).rev().map(|gpu_layers| Cut { gpu_layers, cpu_expert_layers });
        self.first_that_fits(cuts)
    }

    /// The layout with the smallest `-ncmoe` that fits the GPUs, for this `-ngl`.
    pub(super) fn most_experts(&self, gpu_layers: usize) -> Option<Layout> {
        let cuts = (0..=self.outline.layers.len()).map(|cpu_expert_layers| Cut { gpu_layers, cpu_expert_layers });
        self.first_that_fits(cuts)
    }

    fn first_that_fits(&self, cuts: impl Iterator<Item = Cut>) -> Option<Layout> {
        cuts.map(|cut| self.uncached(cut)).find(|layout| self.fits_gpus(layout))
    }

    /// The layout of a cut, without an expert cache.
    pub(super) fn uncached(&self, cut: Cut) -> Layout {
        self.layout(cut, 0, self.options.on_miss.unwrap_or_default())
    }

    /// Whether every GPU stays within its budget.
    pub(super) fn fits_gpus(&self, layout: &Layout) -> bool {
        self.overflow(layout).is_none()
    }
}
