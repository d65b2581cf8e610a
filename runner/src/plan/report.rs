//! A plan in figures.

use hotseat_cache_policies::{MIB, OnMiss};
use serde::Serialize;

use super::layout::Layout;
use super::{Plan, Planner, Strategy};

/// A placement that fits, and how fast it is predicted to be.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Alternative {
    /// What sort it is.
    pub placement: &'static str,
    /// The options that select it.
    pub flags: String,
    /// What it takes on all GPUs together.
    pub device_mib: f64,
    /// Tokens a second, at the plan's [depth](Plan::depth), with the wait for any weights that RAM cannot hold.
    pub predicted_decode_ts: f64,
    /// Tokens a second, for a prompt of one micro-batch. A RAM cache is taken to be empty then.
    pub predicted_prefill_ts: f64,
    /// The hit rate that is assumed, if it has a cache.
    pub assumed_hit_rate: Option<f64>,
    /// The size of its RAM cache, if the host's experts stay on disk.
    pub ram_cache_mib: Option<f64>,
    /// Of the experts that no GPU has, the share that is then assumed to be in RAM.
    pub assumed_ram_hit_rate: Option<f64>,
    /// Whether it is the plan.
    pub chosen: bool,
}

/// What one device holds, in MiB.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MemoryBudget {
    /// Its id.
    pub device: String,
    /// Weights, resident experts among them.
    pub weights_mib: f64,
    /// KV caches and recurrent states.
    pub kv_mib: f64,
    /// Activations, and slots for experts that pass through.
    pub scratch_mib: f64,
    /// Cached experts.
    pub cache_mib: f64,
    /// Those four together.
    pub total_mib: f64,
    /// What it may use, if that is known.
    pub usable_mib: Option<f64>,
    /// What is left besides: to the driver and the desktop, or beside an automatic RAM cache to other programs.
    pub margin_mib: f64,
}

impl Planner<'_> {
    pub(super) fn alternative(&self, strategy: Strategy, layout: &Layout, chosen: bool) -> Alternative {
        let (cut, layers, cache) = (layout.cut, self.outline.layers.len(), layout.geometry.bytes());
        let on_gpus = self.devices.len() > 1 && cut.gpu_layers > 0;
        let flags = [
            Some(if on_gpus { format!("-ngl {}", cut.gpu_layers.min(layers + 1)) } else { "-dev cpu".into() }),
            (on_gpus && cut.cpu_expert_layers >= layers).then(|| "-cmoe".into()),
            (on_gpus && cut.cpu_expert_layers < layers && (cut.cpu_expert_layers > 0 || strategy == Strategy::NCpuMoe))
                .then(|| format!("-ncmoe {}", cut.cpu_expert_layers)),
            (cache > 0).then(|| {
                format!(
                    "--moe-cache-mib {}",
                    if cache < 64 << 20 { (cache as f64 / MIB * 1e3).ceil() / 1e3 } else { (cache >> 20) as f64 }
                )
            }),
            (layout.on_miss != OnMiss::Cpu).then(|| format!("--on-miss {}", layout.on_miss)),
        ];
        let overrides = self
            .options
            .tensor_overrides
            .iter()
            .filter(|_| on_gpus)
            .map(|(pattern, device)| format!("-ot '{pattern}={device}'"));
        Alternative {
            placement: match strategy {
                Strategy::Cpu => "CPU alone",
                Strategy::Layers => "split by layers",
                Strategy::CpuMoe => "experts on the CPU",
                Strategy::NCpuMoe => "some experts on the CPU",
                Strategy::Cache => "expert cache",
                Strategy::AsGiven => "as given",
            },
            flags: flags.into_iter().flatten().chain(overrides).collect::<Vec<_>>().join(" "),
            device_mib: if strategy == Strategy::Cpu { 0.0 } else { layout.device_bytes() as f64 / MIB },
            predicted_decode_ts: self.paged_speed(layout),
            predicted_prefill_ts: self.prefill_speed(layout),
            assumed_hit_rate: (on_gpus && cache > 0).then(|| layout.hit_rate()),
            ram_cache_mib: layout.ram_cache.is_some().then(|| layout.ram_cache_bytes() as f64 / MIB),
            assumed_ram_hit_rate: layout.ram_hit_rate(),
            chosen,
        }
    }
}

impl Plan {
    /// Every device's memory, the host's first.
    pub fn memory(&self) -> Vec<MemoryBudget> {
        let devices = self.devices.iter().zip(&self.layout.footprints).zip(&self.budgets);
        let budgets = devices.map(|((device, used), budget)| {
            let [weights_mib, kv_mib, scratch_mib, cache_mib, total_mib, usable, margin_mib] =
                [used.weights, used.kv, used.scratch, used.cache, used.total(), budget.usable, budget.margin]
                    .map(|bytes| bytes as f64 / MIB);
            let usable_mib = (budget.usable < u64::MAX).then_some(usable);
            MemoryBudget {
                device: device.id.clone(),
                weights_mib,
                kv_mib,
                scratch_mib,
                cache_mib,
                total_mib,
                usable_mib,
                margin_mib,
            }
        });
        budgets.collect()
    }
}
