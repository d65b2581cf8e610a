//! Options for the RAM cache that have no effect, and RAM caches that will be slower than they need be.

use hotseat_cache_policies::{Geometry, Registry};

use crate::plan::layout::Layout;
use crate::plan::warnings::RECENCY_POLICIES;
use crate::plan::{HOST, Planner, mib};
use crate::{DiskReads, LoadMode, RamCacheSize};

impl Planner<'_> {
    pub(in crate::plan) fn of_ram_cache(&self, layout: &Layout) -> Vec<String> {
        let Some(cache) = &layout.ram_cache else { return Vec::from_iter(self.unused_options(layout)) };
        let warnings = [
            self.uncached_layers(&cache.geometry, cache.is_automatic),
            self.below_one_token(&cache.geometry),
            self.crowded_by_context(layout),
            self.policy_for_other_cache(layout),
        ];
        warnings.into_iter().flatten().collect()
    }

    /// For a layout without a RAM cache.
    fn unused_options(&self, layout: &Layout) -> Option<String> {
        let options = [
            matches!(self.options.ram_cache, RamCacheSize::Bytes(_)).then_some("--ram-cache-mib"),
            self.options.ram_policy.is_some().then_some("--ram-cache-policy"),
            (self.options.disk_reads != DiskReads::Auto).then_some("--disk-reads"),
        ];
        let unused: Vec<&str> = options.into_iter().flatten().collect();
        let verb = match unused.len() {
            0 => return None,
            1 => "has",
            _ => "have",
        };
        Some(format!("{} {verb} no effect, since {}", unused.join(" and "), self.why_no_ram_cache(layout)))
    }

    fn why_no_ram_cache(&self, layout: &Layout) -> &'static str {
        if self.outline.layers.iter().all(|layer| layer.expert.bytes == 0) {
            "the model has no routed experts"
        } else if self.ram_cache_shape(layout).total_bytes() == 0 {
            "all experts are on the GPU; -cmoe keeps them off it"
        } else if !self.outline.has_expert_files || self.options.expert_copies.is_some() {
            "the experts are in no file to read them from"
        } else if self.options.load_mode == LoadMode::Mapped {
            "--load-mode mmap maps the experts"
        } else if self.options.load_mode == LoadMode::Copied {
            "the load mode copies all experts into RAM; --ram-cache-mib N keeps only some there"
        } else if self.fits_ram(layout) {
            "all experts are kept in RAM; --ram-cache-mib N keeps only some there"
        } else {
            "RAM has no room for a cache, and the file is mapped"
        }
    }

    fn uncached_layers(&self, cache: &Geometry, is_automatic: bool) -> Option<String> {
        let layers: usize = cache.dropped().iter().map(|pool| pool.layers.len()).sum();
        let is_asked_for = self.options.ram_cache == RamCacheSize::Bytes(0);
        let remedy = if is_automatic { "free some RAM, or lower -c" } else { "raise --ram-cache-mib" };
        (layers > 0 && !is_asked_for).then(|| {
            format!(
                "the experts of {layers} layers are read from disk at every use, since their share of the RAM cache is below the {} that a token uses; {remedy}",
                cache.shape().top_k
            )
        })
    }

    /// `--cache-policy` is easily taken for the policy of the only cache that there is.
    fn policy_for_other_cache(&self, layout: &Layout) -> Option<String> {
        let name = self.options.policy.as_ref()?.name();
        let is_default = Registry::builtin().resolve("default").is_ok_and(|default| default.name() == name);
        (!is_default && layout.geometry.slots() == 0 && self.options.ram_policy.is_none()).then(|| {
            format!(
                "--cache-policy has no effect, since no GPU caches experts; RAM's cache takes --ram-cache-policy {name}"
            )
        })
    }

    fn below_one_token(&self, cache: &Geometry) -> Option<String> {
        let policy = self.options.ram_policy.as_ref()?.name();
        let token_bytes = cache.shape().token_bytes();
        (RECENCY_POLICIES.contains(&policy) && (1..token_bytes).contains(&cache.bytes())).then(|| {
            format!(
                "the RAM cache of {} is below one token's {} of experts, so {policy} will hardly ever hit; use --ram-cache-policy default, or --ram-cache-mib {} at least",
                mib(cache.bytes()),
                mib(token_bytes),
                token_bytes.div_ceil(1 << 20),
            )
        })
    }

    /// An automatic cache gives way to a stated context, and to the conversations that a server is told to keep.
    fn crowded_by_context(&self, layout: &Layout) -> Option<String> {
        let kv_bytes = layout.footprints[HOST].kv;
        let request_bytes = self.devices[HOST].ram_for_requests;
        let cache_bytes = layout.ram_cache_bytes();
        if !layout.has_automatic_ram_cache() || kv_bytes.max(request_bytes) <= cache_bytes / 2 {
            return None;
        }
        let (taker, bytes, remedy) = if kv_bytes >= request_bytes {
            (format!("a context of {}", self.context), kv_bytes, "lower -c, or add -ctk q8_0 -ctv q8_0")
        } else {
            ("further requests and kept conversations".into(), request_bytes, "lower -np or --cache-ram")
        };
        Some(format!(
            "{} is set aside for {taker}, which leaves only {} for the RAM cache; {remedy}",
            mib(bytes),
            mib(cache_bytes)
        ))
    }

    /// For a stated cache that needs more RAM than is free.
    pub(in crate::plan) fn ram_cache_beyond_ram(&self, layout: &Layout) -> String {
        format!(
            "the RAM cache and the rest of the model take {} and only {} of RAM is free, so as the cache fills the system may swap or end the process; {}",
            mib(layout.ram_to_start(self.outline)),
            mib(self.available_ram()),
            self.remedy_for_ram_cache(layout),
        )
    }
}
