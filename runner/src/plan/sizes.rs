//! Settling the micro-batch and the context, before any placement is weighed.
//!
//! Both take GPU memory from the weights. So they are tried against the layout that matters most: every layer's dense
//! weights on the GPUs and the experts on the host, or what the options say instead. Where that does not fit they
//! shrink, and where it does the micro-batch may grow. A size that the options give never changes.

use super::choose::{ALL_LAYERS, DEFAULT_MICRO_BATCH, WORTHWHILE};
use super::layout::Layout;
use super::placement::Cut;
use super::ram::RamFit;
use super::{HOST, MODEST_CONTEXT, Planner};
use crate::CacheBudget;

/// In tokens.
struct Sizes {
    context: usize,
    micro_batch: usize,
}

/// What is tried, in order, to keep every dense layer on the GPUs.
const SMALLER_SIZES: [Sizes; 4] = [
    Sizes { context: MODEST_CONTEXT, micro_batch: 128 },
    Sizes { context: 2048, micro_batch: 128 },
    Sizes { context: 1024, micro_batch: 128 },
    Sizes { context: 1024, micro_batch: 32 },
];
/// What is tried, in order, where some layers stay on the CPU whatever the sizes.
const SMALLER_MICRO_BATCHES: [usize; 3] = [DEFAULT_MICRO_BATCH, 128, 32];
/// What is tried where prefill streams experts, to a GPU or from disk.
const LARGER_MICRO_BATCHES: [usize; 3] = [1024, 2048, 4096];
/// Beside a RAM cache, a larger micro-batch may take a sixteenth as much RAM as the cache. Beside one of a stated size,
/// which it takes nothing from, it may have this much in any case.
const CHEAP_SCRATCH_BYTES: u64 = 32 << 20;

impl Planner<'_> {
    /// Changes `context` and `micro_batch` from what is wanted to what suits the devices.
    pub(super) fn settle_sizes(&mut self) {
        match self.dense_on_gpus() {
            Some(usual) if self.will_read_from_disk(&usual) => self.grow_micro_batch_for_disk(&usual),
            Some(usual) => self.grow_micro_batch(&usual),
            None => self.shrink_sizes(),
        }
    }

    /// The layout that sizes are tried against, if it fits the GPUs at the present ones.
    fn dense_on_gpus(&self) -> Option<Layout> {
        let cut = self.given_cut().unwrap_or(Cut { gpu_layers: ALL_LAYERS, cpu_expert_layers: ALL_LAYERS });
        let cache_bytes = match self.options.cache {
            Some(CacheBudget::Bytes(bytes)) => bytes,
            Some(CacheBudget::Auto) | None => 0,
        };
        let layout = self.layout(cut, cache_bytes, self.options.on_miss.unwrap_or_default());
        self.fits_gpus(&layout).then_some(layout)
    }

    /// Takes this micro-batch, unless the options give one. It is never longer than the context.
    fn propose_micro_batch(&mut self, tokens: usize) {
        self.micro_batch = self.options.micro_batch.unwrap_or(tokens).clamp(1, self.context);
    }

    /// Takes the first smaller sizes at which every dense layer fits. If there are none, the context stays as wanted.
    fn shrink_sizes(&mut self) {
        let wanted_context = self.context;
        for smaller in SMALLER_SIZES {
            if self.options.context.is_none() {
                self.context = smaller.context.min(wanted_context);
            }
            self.propose_micro_batch(smaller.micro_batch);
            if self.dense_on_gpus().is_some() {
                return;
            }
        }
        self.context = wanted_context;
        self.shrink_scratch();
    }

    /// Some layers stay on the CPU in any case, and scratch memory should not be what keeps them there. So the
    /// micro-batch shrinks until its scratch takes at most a quarter of the smallest GPU, and something fits beside it.
    fn shrink_scratch(&mut self) {
        let smallest_gpu_bytes = self.gpu_budgets().min().unwrap_or(0);
        for micro_batch in SMALLER_MICRO_BATCHES {
            self.propose_micro_batch(micro_batch);
            let scratch_bytes = self.outline.buffers_for(self.micro_batch).bytes() as u64;
            if scratch_bytes <= smallest_gpu_bytes / 4 && self.most_layers(ALL_LAYERS).is_some() {
                return;
            }
        }
    }

    /// A streamed expert crosses the link once for each micro-batch, so where the link holds prefill back, a larger one
    /// is faster. `usual` is the layout at the present size.
    fn grow_micro_batch(&mut self, usual: &Layout) {
        let streams_experts = usual.streams.iter().any(Option::is_some);
        if !streams_experts || self.gpus_may_hold_whole_model() {
            return;
        }
        let most_device_bytes = self.most_device_bytes(usual);
        // Where RAM is short anyway, more scratch is still worth having, unless the GPU's comes out of RAM too.
        let may_exceed_ram = !self.can_fit_ram(usual) && usual.ram_for_gpus == 0;

        let mut best_micro_batch = self.micro_batch;
        let mut best_speed = self.prefill_speed(usual);
        for micro_batch in LARGER_MICRO_BATCHES {
            self.propose_micro_batch(micro_batch);
            let Some(larger) = self.dense_on_gpus() else { continue };
            let has_room = larger.device_bytes() <= most_device_bytes && (may_exceed_ram || self.can_fit_ram(&larger));
            if !has_room {
                continue;
            }
            let speed = self.prefill_speed(&larger);
            if speed > WORTHWHILE * best_speed {
                best_micro_batch = micro_batch;
                best_speed = speed;
            }
        }
        self.propose_micro_batch(best_micro_batch);
    }

    /// Each micro-batch reads nearly all the experts that RAM does not hold, so it is as large as is cheap.
    fn grow_micro_batch_for_disk(&mut self, usual: &Layout) {
        let ram_beside_cache = |layout: &Layout| layout.ram_when_full(self.outline) - layout.footprints[HOST].cache;
        let cheap_bytes = if usual.has_automatic_ram_cache() { 0 } else { CHEAP_SCRATCH_BYTES };
        let most_ram_bytes = ram_beside_cache(usual) + cheap_bytes.max(usual.ram_cache_bytes() / 16);
        let most_device_bytes = self.most_device_bytes(usual);

        let mut best_micro_batch = self.micro_batch;
        for micro_batch in LARGER_MICRO_BATCHES {
            self.propose_micro_batch(micro_batch);
            let Some(larger) = self.dense_on_gpus() else { break };
            let is_cheap = ram_beside_cache(&larger) <= most_ram_bytes && larger.device_bytes() <= most_device_bytes;
            if is_cheap && larger.ram_cache.is_some() && self.fits_ram(&larger) {
                best_micro_batch = micro_batch;
            }
        }
        self.propose_micro_batch(best_micro_batch);
    }

    /// More scratch memory means a smaller cache, so a larger micro-batch may have only a sixteenth of each GPU.
    fn most_device_bytes(&self, usual: &Layout) -> u64 {
        usual.device_bytes() + self.gpu_budgets().map(|usable| usable / 16).sum::<u64>()
    }

    /// Whether a layout leaves experts on disk, and the plan will not get round that by moving them to the GPUs.
    fn will_read_from_disk(&self, layout: &Layout) -> bool {
        if layout.has_automatic_ram_cache() {
            !self.can_fit_ram(layout)
        } else {
            layout.ram_cache.is_some() && !self.gpus_may_hold_whole_model()
        }
    }

    /// Whether the placement is open and all weights fit the GPUs. Nothing is streamed then, and a larger micro-batch
    /// would only take their room.
    fn gpus_may_hold_whole_model(&self) -> bool {
        let whole = self.uncached(Cut { gpu_layers: ALL_LAYERS, cpu_expert_layers: 0 });
        self.given_cut().is_none() && !whole.placement.has_experts_on_host() && self.fits_gpus(&whole)
    }

    /// Whether a layout fits in RAM, or would with as many experts moved to the GPUs as the options and their room
    /// allow.
    fn can_fit_ram(&self, layout: &Layout) -> bool {
        let fits = |layout: &Layout| self.ram_fit(layout) == RamFit::Whole;
        if fits(layout) {
            return true;
        }
        let may_move_experts = self.given_cut().is_none();
        may_move_experts && self.most_experts(ALL_LAYERS).is_some_and(|filled| fits(&filled))
    }

    /// The bytes that each GPU may use. The host's budget comes before theirs.
    fn gpu_budgets(&self) -> impl Iterator<Item = u64> {
        self.budgets[1..].iter().map(|budget| budget.usable)
    }
}
