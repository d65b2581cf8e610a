//! A placement that the options fix: fitting what they leave open around it, or refusing it with the remedies.

use super::choose::ALL_LAYERS;
use super::layout::Layout;
use super::placement::Cut;
use super::{Planner, mib};
use crate::{CacheBudget, Error, Result};

impl Planner<'_> {
    /// The layout that the options fix, or none if they leave the strategy open. Without `-ngl`, the GPUs take as many
    /// layers as fit.
    pub(super) fn as_given(&self) -> Result<Option<Layout>> {
        let Some(mut cut) = self.given_cut() else { return Ok(None) };
        if self.options.gpu_layers.is_none()
            && let Some(fitting) = self.most_layers(cut.cpu_expert_layers)
        {
            cut = fitting.cut;
        }
        let uncached = self.uncached(cut);
        if self.refusing_gpu(&uncached).is_some() {
            return Err(self.refusal(cut));
        }
        match self.options.cache {
            Some(size) => Ok(Some(self.with_cache(cut, size)?)),
            None => Ok(Some(uncached)),
        }
    }

    /// What the options say of the cut, or none if they leave the strategy open.
    pub(super) fn given_cut(&self) -> Option<Cut> {
        if !self.wants_cache() && !self.is_placed_by_hand() {
            return None;
        }
        // A cache needs experts on the host, so asking for one implies `-cmoe`, unless `-ot` says which experts those
        // are.
        let implies_cpu_moe = self.wants_cache() && self.options.tensor_overrides.is_empty();
        let implied_cpu_expert_layers = if implies_cpu_moe { ALL_LAYERS } else { 0 };
        Some(Cut {
            gpu_layers: self.options.gpu_layers.unwrap_or(ALL_LAYERS),
            cpu_expert_layers: self.options.cpu_expert_layers.unwrap_or(implied_cpu_expert_layers),
        })
    }

    /// Whether the options ask for a cache. On its own, `auto` does not: like the default, it leaves the strategy open.
    pub(super) fn wants_cache(&self) -> bool {
        match self.options.cache {
            Some(CacheBudget::Bytes(bytes)) => bytes > 0,
            Some(CacheBudget::Auto) => self.is_placed_by_hand(),
            None => false,
        }
    }

    /// Whether there is an `-ngl`, `-cmoe`, `-ncmoe` or `-ot`.
    pub(super) fn is_placed_by_hand(&self) -> bool {
        self.options.gpu_layers.is_some()
            || self.options.cpu_expert_layers.is_some()
            || !self.options.tensor_overrides.is_empty()
    }

    /// The first GPU that a layout overflows, if its budget is known. One that is only assumed refuses nothing.
    pub(super) fn refusing_gpu(&self, layout: &Layout) -> Option<usize> {
        let gpu = self.overflow(layout)?;
        if self.budgets[gpu].is_assumed { None } else { Some(gpu) }
    }

    /// The error for a cut that does not fit: what it needs on the first GPU that it overflows, and what would fit.
    pub(super) fn refusal(&self, cut: Cut) -> Error {
        let layout = self.uncached(cut);
        let last_gpu = self.devices.len() - 1;
        let gpu = self.overflow(&layout).unwrap_or(last_gpu);
        let needed = layout.footprints[gpu];
        Error::Options(format!(
            "{} has {} to use, but needs {} for weights, {} for a context of {} and {} of scratch for -ub {}; {}, or raise --vram-mib",
            self.devices[gpu].info.id,
            mib(self.budgets[gpu].usable),
            mib(needed.weights),
            mib(needed.kv),
            self.context,
            mib(needed.scratch),
            self.micro_batch,
            self.remedies(&layout, gpu).join(", or "),
        ))
    }

    /// Changes of one option each that would make a layout fit a GPU.
    fn remedies(&self, layout: &Layout, gpu: usize) -> Vec<String> {
        let mut remedies = Vec::new();
        if let Some(fitting) = self.most_experts(layout.cut.gpu_layers) {
            remedies.push(format!("use -ncmoe {} at least", fitting.cut.cpu_expert_layers));
        }
        match self.most_layers(layout.cut.cpu_expert_layers) {
            Some(fitting) => remedies.push(format!("use -ngl {} at most", fitting.cut.gpu_layers)),
            None => remedies.push("lower -ub or use -dev cpu, since no -ngl fits".into()),
        }
        let needed = layout.footprints[gpu];
        let room_for_kv = self.budgets[gpu].usable.saturating_sub(needed.total() - needed.kv);
        let context = self.longest_context(layout, gpu, room_for_kv);
        if room_for_kv > 0 && context > 0 {
            remedies.push(format!("use about -c {context} at most"));
        }
        remedies
    }
}
