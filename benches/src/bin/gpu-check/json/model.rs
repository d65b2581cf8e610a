//! The fixed workload's whole model. With its experts on the CPU, its speed is the host's as much as the card's.

use std::cell::LazyCell;

use anyhow::{Result, anyhow};
use hotseat_backend_api::{DeviceInfo, DeviceKind};
use hotseat_cache_policies::OnMiss;
use hotseat_runner::{CacheBudget, Options};
use serde::Serialize;

use super::outcome::{Figure, Outcomes};
use crate::gpu::Gpu;
use crate::model::{Extent, Model, NAME};
use crate::{Args, Part, host_time};

#[derive(Serialize)]
pub(super) struct ModelSizes {
    shape: &'static str,
    #[serde(flatten)]
    extent: Extent,
    /// The size of the expert cache, in the placement that has one.
    cache_mib: u64,
}

impl ModelSizes {
    pub(super) fn of(device: &DeviceInfo) -> Self {
        let extent = if device.kind == DeviceKind::Software { Extent::LEAST } else { Extent::QUICK };
        // About a quarter of a layer's experts.
        const CACHE_MIB_A_LAYER: u64 = 112;
        Self { shape: NAME, cache_mib: CACHE_MIB_A_LAYER * extent.layers as u64, extent }
    }
}

#[derive(Clone, Copy)]
enum Placement {
    /// Everything is on the GPU.
    Gpu,
    /// The experts are on the CPU.
    CpuMoe,
    /// The same, and the GPU caches some.
    Cache,
}

impl Placement {
    fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::CpuMoe => "cpu_moe",
            Self::Cache => "cache",
        }
    }

    /// Every choice is stated, so a card that is too small is refused, and not given less to do.
    fn options(self, model: &Model, sizes: &ModelSizes) -> Options {
        let mut options = model.cpu_moe.clone();
        options.gpu_layers = Some(usize::MAX);
        options.on_miss = Some(OnMiss::Cpu);
        match self {
            Self::Gpu => options.cpu_expert_layers = Some(0),
            Self::CpuMoe => {}
            Self::Cache => options.cache = Some(CacheBudget::Bytes(sizes.cache_mib << 20)),
        }
        options
    }
}

pub(super) fn measure(outcomes: &mut Outcomes, gpu: &Gpu, sizes: &ModelSizes, args: &Args) {
    // Making the weights takes a while, so that is done once, and only if they are needed.
    let made = LazyCell::new(|| Model::new(gpu, sizes.extent, None));
    let model = || made.as_ref().map_err(|error| anyhow!("{error:#}"));
    if args.wants(Part::Host) {
        outcomes.measure_together("host", ["launches", "submits", "waits", "time"], || {
            let model = model()?;
            host_costs(model, Placement::CpuMoe.options(model, sizes))
        });
    }
    if args.wants(Part::Placements) {
        for placement in [Placement::Gpu, Placement::CpuMoe, Placement::Cache] {
            outcomes.measure_together(&format!("model/{}", placement.name()), ["decode", "prefill"], || {
                let model = model()?;
                speeds(model, &placement.options(model, sizes))
            });
        }
    }
}

fn host_costs(model: &Model, options: Options) -> Result<[Figure; 4]> {
    let token = host_time::measure(model, options)?;
    let count = |value| Figure { value, unit: "count", seconds: None };
    Ok([count(token.launches), count(token.submits), count(token.waits), Figure::timed(token.host_seconds, None)])
}

fn speeds(model: &Model, options: &Options) -> Result<[Figure; 2]> {
    let timed = model.time(&mut model.load(options)?)?;
    let speed = |value: f64| Figure { value, unit: "tok/s", seconds: Some(value.recip()) };
    Ok([speed(timed.decode_ts), speed(timed.prefill_ts)])
}
