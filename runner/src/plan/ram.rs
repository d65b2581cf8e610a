//! What a layout asks of the host's RAM, and what follows where there is too little.
//!
//! Experts that live on a discrete GPU take no RAM. Cached ones do, since the cache is filled from the host's copy,
//! unless the experts stay on disk: see `ram_cache`.

use hotseat_backend_api::DeviceKind;

use super::layout::Layout;
use super::{HOST, Outline, Planner, mib};
use crate::{Error, LoadMode, Result};

/// What a fast SSD gives in small reads, in bytes a second.
const DISK: f64 = 1e9;

/// What is taken without being asked for leaves a tenth of the available RAM to other programs, and at least this much.
const LEAST_MARGIN: u64 = 1 << 30;

/// How well a layout fits in RAM, from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RamFit {
    /// It needs more than there is, so the system pages.
    Paged,
    /// It fits only because the planner has left the host's experts on disk.
    ExpertsOnDisk,
    /// It fits as the options describe it.
    Whole,
}

/// Whether the host's weights are locked in RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Locking {
    Off,
    On,
    /// They are over the process's limit, and the plan has warned of it. A privileged process can lock them even so.
    OverLimit,
}

impl Layout {
    /// The bytes of RAM that loading takes at its peak, and a RAM cache once it is full.
    pub(super) fn ram_to_start(&self, outline: &Outline) -> u64 {
        let host = self.footprints[HOST];
        if outline.is_in_ram {
            return host.scratch.saturating_add(self.ram_for_gpus);
        }
        // What goes to a GPU passes through RAM, a layer's experts at a time.
        let layers = outline.layers.iter().zip(&self.placement.layers);
        let on_gpus = layers.filter(|(_, place)| place.experts != HOST);
        let passing = on_gpus.map(|(layer, _)| layer.expert.bytes * outline.experts as u64).max().unwrap_or(0);
        (host.weights + host.scratch + host.cache + passing).saturating_add(self.ram_for_gpus)
    }

    fn host_expert_bytes(&self, outline: &Outline) -> u64 {
        let layers = outline.layers.iter().zip(&self.placement.layers);
        let on_host = layers.filter(|(_, place)| place.experts == HOST);
        on_host.map(|(layer, _)| layer.expert.bytes * outline.experts as u64).sum()
    }

    /// What [`ram_to_start`](Self::ram_to_start) grows to with the context full. The host's KV cache takes memory only as it fills.
    pub(super) fn ram_when_full(&self, outline: &Outline) -> u64 {
        self.ram_to_start(outline).saturating_add(self.footprints[HOST].kv)
    }
}

impl Planner<'_> {
    pub(super) fn available_ram(&self) -> u64 {
        self.budgets[HOST].usable
    }

    /// Whether what a GPU holds comes out of the host's RAM. Firmware can set memory aside for an integrated GPU, which
    /// drivers do not tell. That is taken to be so if the GPU has more than the host, or if the user names its size.
    fn shares_ram(&self, gpu: usize) -> bool {
        let info = &self.devices[gpu].info;
        let outgrows_host = info.memory.zip(self.devices[HOST].info.memory).is_some_and(|(own, host)| own > host);
        info.kind == DeviceKind::Integrated && !outgrows_host && self.options.device_bytes.is_none()
    }

    pub(super) fn ram_for_gpus(&self, layout: &Layout) -> u64 {
        // A GPU without weights is not opened when the CPU alone is chosen, so its scratch does not count.
        let in_use = (1..self.devices.len()).filter(|&gpu| layout.footprints[gpu].weights > 0);
        let sharing = in_use.filter(|&gpu| self.shares_ram(gpu));
        sharing.map(|gpu| layout.footprints[gpu].total()).fold(0, u64::saturating_add)
    }

    pub(super) fn fits_ram(&self, layout: &Layout) -> bool {
        layout.ram_to_start(self.outline) <= self.available_ram()
    }

    pub(super) fn ram_fit(&self, layout: &Layout) -> RamFit {
        if !self.fits_ram(layout) {
            RamFit::Paged
        } else if layout.has_automatic_ram_cache() {
            RamFit::ExpertsOnDisk
        } else {
            RamFit::Whole
        }
    }

    /// The available RAM that is left alone by whatever the options do not ask for.
    pub(super) fn ram_margin(&self) -> u64 {
        LEAST_MARGIN.max(self.available_ram() / 10)
    }

    /// Experts that stay on disk are not among the weights that this is about.
    pub(super) fn copies_weights(&self, layout: &Layout) -> bool {
        match self.options.load_mode {
            LoadMode::Auto => self.fits_ram(layout) || layout.ram_cache.is_some(),
            LoadMode::Copied => true,
            LoadMode::Mapped => false,
        }
    }

    /// Tokens a second, with the wait for weights that RAM cannot hold. Those are taken to be needed as often as any
    /// others.
    pub(super) fn paged_speed(&self, layout: &Layout) -> f64 {
        let missing = layout.ram_to_start(self.outline).saturating_sub(self.available_ram());
        if missing == 0 || self.outline.is_in_ram {
            return self.decode_speed(layout);
        }
        let mut token_bytes = 0;
        for (layer, place) in self.outline.layers.iter().zip(&layout.placement.layers) {
            if place.device == HOST {
                token_bytes += layer.dense.bytes;
            }
            if place.experts == HOST {
                token_bytes += layer.expert.bytes * self.outline.top_k as u64;
            }
        }
        let absent_share = (missing as f64 / layout.footprints[HOST].weights as f64).min(1.0);
        (self.decode_speed(layout).recip() + absent_share * token_bytes as f64 / DISK).recip()
    }

    /// Refuses what could not work even if all other programs gave up their RAM.
    pub(super) fn check_ram(&self, layout: &Layout) -> Result<()> {
        let Some(total) = self.devices[HOST].info.memory else { return Ok(()) };
        let needed = layout.footprints[HOST];
        if needed.kv > total {
            let most = self.longest_context(layout, HOST, total);
            return Err(Error::Options(format!(
                "a context of {} takes {}, and there is {} of RAM; use well below -c {most}",
                self.context,
                mib(needed.kv),
                mib(total)
            )));
        }
        self.check_ram_cache(layout, total)?;
        let expert_bytes = layout.host_expert_bytes(self.outline);
        let can_read_experts = expert_bytes > 0 && self.outline.has_expert_files;
        let from_disk = if can_read_experts { "give --ram-cache-mib N to read experts from disk, or " } else { "" };
        if self.outline.experts_are_reordered && layout.ram_cache.is_none() && expert_bytes > total {
            return Err(Error::Options(format!(
                "the CPU's experts take {}, and there is {} of RAM; they cannot stay mapped, since this file has them in another order, so {from_disk}use a GGUF file, or --quantize if they are floats",
                mib(expert_bytes),
                mib(total)
            )));
        }
        if self.options.load_mode == LoadMode::Copied && needed.weights > total {
            return Err(Error::Options(format!(
                "the CPU's weights take {}, and there is {} of RAM; {from_disk}use --load-mode mmap, or a smaller file",
                mib(needed.weights),
                mib(total)
            )));
        }
        Ok(())
    }

    /// Locking more than is available would leave the system nothing to reclaim, and it would end the process.
    pub(super) fn locking(&self, layout: &Layout) -> Locking {
        if !self.options.lock_memory || self.outline.is_in_ram || !self.fits_ram(layout) {
            Locking::Off
        } else if self.devices[HOST].lock_limit.is_some_and(|limit| layout.footprints[HOST].weights > limit) {
            Locking::OverLimit
        } else {
            Locking::On
        }
    }

    pub(super) fn beyond_ram(&self, layout: &Layout) -> Option<String> {
        if self.fits_ram(layout) {
            return None;
        }
        if layout.ram_cache.is_some() {
            return Some(self.ram_cache_beyond_ram(layout));
        }
        if layout.ram_for_gpus > 0 {
            return Some(format!(
                "the CPU and the integrated GPU need {} between them and only {} of RAM is free, so the system may swap or run out; use a smaller file or -dev cpu, or name memory that is the GPU's alone with --vram-mib",
                mib(layout.ram_to_start(self.outline)),
                mib(self.available_ram()),
            ));
        }
        let source = if self.copies_weights(layout) || self.outline.experts_are_reordered { "swap" } else { "disk" };
        let remedy = match self.most_experts(usize::MAX).filter(|other| self.ram_fit(other) == RamFit::Whole) {
            Some(other) => format!("-ngl 99 -ncmoe {} without a cache would fit", other.cut.cpu_expert_layers),
            None => "free some RAM, or use a smaller file".into(),
        };
        Some(format!(
            "the CPU's weights and scratch take {} and only {} of RAM is free, so weights are read from {source} as they are needed. At 1 GB/s that is predicted to be up to {:.1} times slower; {remedy}",
            mib(layout.ram_to_start(self.outline)),
            mib(self.available_ram()),
            self.decode_speed(layout) / self.paged_speed(layout),
        ))
    }

    pub(super) fn context_beyond_ram(&self, layout: &Layout) -> Option<String> {
        let needed = layout.ram_when_full(self.outline);
        (needed > self.available_ram()).then(|| {
            format!(
                "with the context full the CPU needs {}, and only {} of RAM is free; lower -c",
                mib(needed),
                mib(self.available_ram())
            )
        })
    }

    pub(super) fn beyond_locking(&self, layout: &Layout) -> Option<String> {
        match self.locking(layout) {
            Locking::OverLimit => Some(format!(
                "--mlock needs {}, but RLIMIT_MEMLOCK is {}, so without CAP_IPC_LOCK the weights stay unlocked; raise it with `ulimit -l unlimited`, or in Docker with --ulimit memlock=-1",
                mib(layout.footprints[HOST].weights),
                mib(self.devices[HOST].lock_limit?),
            )),
            Locking::Off if self.options.lock_memory && !self.fits_ram(layout) => {
                Some("--mlock has no effect, since the CPU's weights do not fit in RAM".into())
            }
            Locking::Off | Locking::On => None,
        }
    }
}
