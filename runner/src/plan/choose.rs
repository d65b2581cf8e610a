//! Fitting what the options leave open around what they fix.

use hotseat_backend_api::DeviceKind;
use hotseat_cache_policies::OnMiss;

use super::layout::Layout;
use super::placement::Cut;
use super::{MODEST_CONTEXT, Planner, Strategy, mib};
use crate::{CacheBudget, Error, Result};

pub(super) const DEFAULT_MICRO_BATCH: usize = 512;
/// What a more elaborate choice must be predicted to gain.
const WORTHWHILE: f64 = 1.05;

impl Planner<'_> {
    fn all_layers(&self) -> usize {
        self.outline.layers.len() + 1
    }

    fn is_by_hand(&self) -> bool {
        self.options.gpu_layers.is_some()
            || self.options.cpu_expert_layers.is_some()
            || !self.options.tensor_overrides.is_empty()
    }

    fn uncached(&self, cut: Cut) -> Layout {
        self.layout(cut, 0, self.options.on_miss.unwrap_or_default())
    }

    fn first_that_fits(&self, cuts: impl Iterator<Item = Cut>) -> Option<Layout> {
        cuts.map(|cut| self.uncached(cut)).find(|layout| self.overflow(layout).is_none())
    }

    fn most_layers(&self, cpu_expert_layers: usize) -> Option<Layout> {
        self.first_that_fits((1..=self.all_layers()).rev().map(|gpu_layers| Cut { gpu_layers, cpu_expert_layers }))
    }

    pub(super) fn most_experts(&self, gpu_layers: usize) -> Option<Layout> {
        self.first_that_fits((0..self.all_layers()).map(|cpu_expert_layers| Cut { gpu_layers, cpu_expert_layers }))
    }

    /// Whether a layout fits in RAM, or would with as many experts moved to the GPUs as the options and their room allow.
    fn can_fit_ram(&self, layout: &Layout) -> bool {
        let may_move_experts = self.given_cut().is_none();
        self.fits_ram(layout)
            || may_move_experts && self.most_experts(usize::MAX).is_some_and(|filled| self.fits_ram(&filled))
    }

    /// Shrinks an open micro-batch and context if every dense layer then fits, and grows a micro-batch that the link
    /// holds back.
    pub(super) fn settle_sizes(&mut self) {
        let (wanted, options) = ((self.context, self.micro_batch), self.options);
        let cut = Cut {
            gpu_layers: options.gpu_layers.unwrap_or(usize::MAX),
            cpu_expert_layers: self.given_cut().map_or(usize::MAX, |cut| cut.cpu_expert_layers),
        };
        let resize = |planner: &mut Self, context: usize, micro_batch: usize| {
            planner.context = options.context.map_or(context.min(wanted.0), |_| wanted.0);
            planner.micro_batch = options.micro_batch.unwrap_or(micro_batch).clamp(1, planner.context);
            let cache = if let Some(CacheBudget::Bytes(bytes)) = options.cache { bytes } else { 0 };
            Some(planner.layout(cut, cache, options.on_miss.unwrap_or_default()))
                .filter(|layout| planner.overflow(layout).is_none())
        };
        let Some(usual) = resize(self, wanted.0, wanted.1) else {
            const SMALLER: [(usize, usize); 4] = [(MODEST_CONTEXT, 128), (2048, 128), (1024, 128), (1024, 32)];
            if SMALLER.into_iter().all(|(context, micro_batch)| resize(self, context, micro_batch).is_none()) {
                // Some layers stay on the CPU in any case, and scratch should not be what keeps them there.
                let least = self.budgets[1..].iter().map(|budget| budget.usable).min().unwrap_or(0);
                for micro_batch in [DEFAULT_MICRO_BATCH, 128, 32] {
                    resize(self, wanted.0, micro_batch);
                    let scratch = self.outline.buffers.for_batch(self.micro_batch).bytes() as u64;
                    if scratch <= least / 4 && self.most_layers(usize::MAX).is_some() {
                        break;
                    }
                }
            }
            return;
        };
        // A model that the GPUs hold whole streams no experts, so a larger micro-batch would only take its room.
        let whole = self.uncached(Cut { gpu_layers: usize::MAX, cpu_expert_layers: 0 });
        if self.given_cut().is_none() && !whole.placement.has_experts_on_host() && self.overflow(&whole).is_none() {
            return;
        }
        let mut best = (self.prefill_speed(&usual), wanted.1);
        // Where RAM is short anyway, more scratch is still worth having, unless the GPU's comes out of RAM too.
        let may_exceed_ram = !self.can_fit_ram(&usual) && usual.ram_for_gpus == 0;
        // A larger micro-batch takes its scratch from the cache, so it may have only a little.
        let allowed = usual.device_bytes() + self.budgets[1..].iter().map(|budget| budget.usable / 16).sum::<u64>();
        for micro_batch in [1024, 2048, 4096].into_iter().filter(|_| usual.streams.iter().any(Option::is_some)) {
            let larger = resize(self, wanted.0, micro_batch)
                .filter(|layout| layout.device_bytes() <= allowed)
                .filter(|layout| self.can_fit_ram(layout) || may_exceed_ram);
            if let Some(speed) =
                larger.map(|layout| self.prefill_speed(&layout)).filter(|&speed| speed > WORTHWHILE * best.0)
            {
                best = (speed, micro_batch);
            }
        }
        resize(self, wanted.0, best.1);
    }

    /// The most that a strategy can put on the GPUs, if anything.
    pub(super) fn fill(&self, strategy: Strategy) -> Option<Layout> {
        let has_experts = self.outline.experts > 0;
        match strategy {
            Strategy::Cpu => Some(self.layout(Cut { gpu_layers: 0, cpu_expert_layers: 0 }, 0, OnMiss::Cpu)),
            _ if self.devices.len() == 1 => None,
            Strategy::Layers => self.most_layers(0),
            Strategy::CpuMoe if has_experts => self.most_layers(usize::MAX),
            Strategy::NCpuMoe if has_experts => self.most_experts(usize::MAX),
            Strategy::Cache if self.may_cache_unasked() => self
                .with_cache(self.most_layers(usize::MAX)?.cut, None)
                .ok()
                .filter(|layout| layout.geometry.slots() > 0),
            _ => None,
        }
    }

    /// An integrated GPU's memory is the RAM that already holds the experts.
    fn may_cache_unasked(&self) -> bool {
        self.options.device_bytes.is_some()
            || self.devices.iter().all(|device| device.info.kind != DeviceKind::Integrated)
    }

    /// With no size, the cache takes what is left.
    fn with_cache(&self, cut: Cut, size: Option<u64>) -> Result<Layout> {
        let sized = |on_miss| {
            let bare = self.layout(cut, 0, on_miss);
            let room = self.room_for_cache(&bare);
            let layout = self.layout(cut, size.unwrap_or(room), on_miss);
            let Some(gpu) = self.refused(&layout) else { return Ok(layout) };
            Err(Error::Options(format!(
                "a cache of {} does not fit: {} has {} to use, and the model takes {}; use --moe-cache-mib {} at most, or raise --vram-mib",
                mib(size.unwrap_or(room)),
                self.devices[gpu].info.id,
                mib(self.budgets[gpu].usable),
                mib(bare.footprints[gpu].total()),
                room >> 20,
            )))
        };
        let plain = sized(self.options.on_miss.unwrap_or_default())?;
        let split = self
            .split_for(&plain)
            .and_then(|on_miss| sized(on_miss).ok().filter(|layout| self.overflow(layout).is_none()));
        Ok(split.filter(|split| self.decode_speed(split) > WORTHWHILE * self.decode_speed(&plain)).unwrap_or(plain))
    }

    /// An expert crosses the link whole, so a split pays only if its share of a layer's misses comes to one.
    fn split_for(&self, layout: &Layout) -> Option<OnMiss> {
        let splits = layout
            .device_pools()
            .map(|(pool, gpu, _)| self.machine(gpu, self.outline.layers[pool.layers[0]].expert, true).best_split());
        let share = splits
            .filter_map(|split| if let OnMiss::Split(share) = split { Some(share) } else { None })
            .reduce(f64::min)?;
        let misses = self.outline.top_k as f64 * (1.0 - layout.hit_rate());
        (self.options.on_miss.is_none() && share * misses >= 1.0)
            .then_some(OnMiss::Split((share * 100.0).round() / 100.0))
    }

    /// A budget that is only assumed refuses nothing.
    fn refused(&self, layout: &Layout) -> Option<usize> {
        self.overflow(layout).filter(|&gpu| !self.budgets[gpu].is_assumed)
    }

    /// On its own, `auto` leaves the choice open, as it does by default.
    pub(super) fn wants_cache(&self) -> bool {
        match self.options.cache {
            Some(CacheBudget::Bytes(bytes)) => bytes > 0,
            auto => auto.is_some() && self.is_by_hand(),
        }
    }

    /// What the options say of the cut, unless they leave the strategy open. A cache implies experts on the host.
    fn given_cut(&self) -> Option<Cut> {
        let wants_cache = self.wants_cache();
        let implied = if wants_cache && self.options.tensor_overrides.is_empty() { usize::MAX } else { 0 };
        (wants_cache || self.is_by_hand()).then(|| Cut {
            gpu_layers: self.options.gpu_layers.unwrap_or(usize::MAX),
            cpu_expert_layers: self.options.cpu_expert_layers.unwrap_or(implied),
        })
    }

    /// The layout that the options fix, if they do.
    pub(super) fn as_given(&self) -> Result<Option<Layout>> {
        let Some(mut cut) = self.given_cut() else { return Ok(None) };
        if self.options.gpu_layers.is_none() {
            cut = self.most_layers(cut.cpu_expert_layers).map_or(cut, |layout| layout.cut);
        }
        if self.refused(&self.uncached(cut)).is_some() {
            return Err(self.refusal(cut));
        }
        match self.options.cache {
            Some(CacheBudget::Auto) => self.with_cache(cut, None).map(Some),
            Some(CacheBudget::Bytes(bytes)) => self.with_cache(cut, Some(bytes)).map(Some),
            None => Ok(Some(self.uncached(cut))),
        }
    }

    pub(super) fn refusal(&self, cut: Cut) -> Error {
        let layout = self.uncached(cut);
        let gpu = self.overflow(&layout).unwrap_or(self.devices.len() - 1);
        let (used, context, micro_batch) = (layout.footprints[gpu], self.context, self.micro_batch);
        let remedies = [
            self.most_experts(cut.gpu_layers).map(|fits| format!("use -ncmoe {} at least", fits.cut.cpu_expert_layers)),
            Some(
                self.most_layers(cut.cpu_expert_layers)
                    .map_or("lower -ub or use -dev cpu, since no -ngl fits".into(), |fits| {
                        format!("use -ngl {} at most", fits.cut.gpu_layers)
                    }),
            ),
            self.budgets[gpu].usable.checked_sub(used.total() - used.kv).filter(|&room| room > 0).map(|room| {
                format!("use about -c {} at most", u128::from(room) * context as u128 / u128::from(used.kv.max(1)))
            }),
        ];
        Error::Options(format!(
            "{} has {} to use, but needs {} for weights, {} for a context of {context} and {} of scratch for -ub {micro_batch}; {}, or raise --vram-mib",
            self.devices[gpu].info.id,
            mib(self.budgets[gpu].usable),
            mib(used.weights),
            mib(used.kv),
            mib(used.scratch),
            remedies.into_iter().flatten().collect::<Vec<_>>().join(", or "),
        ))
    }

    /// The fastest to decode of those that fit in RAM, or of all if none does; of equals, the first.
    pub(super) fn fastest<'a>(
        &self,
        layouts: impl Iterator<Item = &'a (Strategy, Layout)>,
    ) -> Option<&'a (Strategy, Layout)> {
        let allowed = layouts
            .filter(|(strategy, _)| *strategy != Strategy::Cache || self.options.cache != Some(CacheBudget::Bytes(0)));
        allowed.min_by(|(_, a), (_, b)| {
            let by_fit = self.fits_ram(b).cmp(&self.fits_ram(a));
            by_fit.then(self.paged_speed(b).total_cmp(&self.paged_speed(a)))
        })
    }
}
