//! The RAM cache and the disk behind it, in figures and in words.

use std::fmt;

use hotseat_cache_policies::MIB;
use serde::Serialize;

use crate::disk::ReadMode;
use crate::plan::{Locking, Plan, mib};

/// The experts that stay on disk, their cache in RAM, and the disk. It displays as a few lines for a user.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DiskTier {
    /// The experts that stay on disk.
    pub experts: usize,
    /// Their size.
    pub experts_mib: f64,
    /// How many of them the RAM cache holds when it is full.
    pub slots: usize,
    /// The size of those.
    pub cache_mib: f64,
    /// Whether the size is what RAM has to spare, and not one that the options state.
    pub is_automatic: bool,
    /// Who stays in the RAM cache.
    pub policy: String,
    /// Of the experts that no GPU has, the share that the predictions take RAM to hold.
    pub assumed_hit_rate: f64,
    /// The disk's rate, in the reads that the cache makes.
    pub disk_gb_per_s: f64,
    /// What a read takes beyond its bytes.
    pub disk_latency_ms: f64,
    /// Whether those two were measured on this machine. Otherwise they are round figures for an SSD.
    pub is_disk_measured: bool,
    /// Whether reads go past the system's page cache.
    pub has_direct_reads: bool,
    /// Why they do not, unless that was asked for.
    pub why_ordinary: Option<String>,
    /// Whether the dense weights are locked in RAM. The cache never is.
    #[serde(skip)]
    locks_dense_weights: bool,
}

impl fmt::Display for DiskTier {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let size = |figure: f64| mib((figure * MIB) as u64);
        write!(f, "RAM     caches {} of {} experts in {}", self.slots, self.experts, size(self.cache_mib))?;
        if self.is_automatic {
            write!(f, " (what is free, since they do not all fit; --ram-cache-mib sets it)")?;
        }
        write!(f, ", policy {}", self.policy)?;
        if self.locks_dense_weights {
            write!(f, "\n        --mlock covers the dense weights, and not this cache")?;
        }

        let reads = if self.has_direct_reads { "direct" } else { "ordinary" };
        let basis = if self.is_disk_measured { "measured" } else { "assumed" };
        let rate = self.disk_gb_per_s;
        write!(f, "\ndisk    {} of experts, in {reads} reads at {rate:.2} GB/s ({basis})", size(self.experts_mib))?;
        if let Some(reason) = &self.why_ordinary {
            let pages = if cfg!(any(target_os = "linux", target_os = "macos")) {
                "drop their pages from the page cache"
            } else {
                "the system's cache keeps their pages, uncounted"
            };
            write!(f, "\n        reads are ordinary, and {pages}, since {reason}")?;
        }
        Ok(())
    }
}

impl Plan {
    /// Present if the host's experts stay on disk, as [`Options::ram_cache`](crate::Options::ram_cache) allows.
    pub fn disk_tier(&self) -> Option<DiskTier> {
        let cache = self.layout.ram_cache.as_ref()?;
        let shape = cache.geometry.shape();
        Some(DiskTier {
            experts: shape.cached_layers().count() * shape.experts,
            experts_mib: shape.total_bytes() as f64 / MIB,
            slots: cache.geometry.slots(),
            cache_mib: cache.geometry.bytes() as f64 / MIB,
            is_automatic: cache.is_automatic,
            policy: self.ram_policy.to_string(),
            assumed_hit_rate: self.layout.ram_hit_rate()?,
            disk_gb_per_s: self.disk.speed.bytes_per_second / 1e9,
            disk_latency_ms: self.disk.speed.latency_seconds * 1e3,
            is_disk_measured: self.disk.is_measured,
            has_direct_reads: self.disk_reads == ReadMode::Direct,
            why_ordinary: self.disk.speed.why_ordinary.clone(),
            locks_dense_weights: self.locking != Locking::Off,
        })
    }
}
