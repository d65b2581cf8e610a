//! What goes where, and how large it is. The engine allocates from the plan, and adds only the pace of uploads.
//!
//! Planning is a pure function of a model's outline, the devices' descriptions and the options.

mod cache;
mod choose;
mod context;
mod cost;
mod draft_sources;
mod drafts;
mod given;
mod holding;
mod kv;
mod layout;
mod lending;
mod machine;
mod ngram_table;
mod outline;
mod overrides;
mod placement;
mod predict;
mod prices;
mod ram;
mod ram_cache;
mod report;
mod settled;
mod sharing;
mod sizes;
mod summary;
#[cfg(test)]
mod tests;
mod uploads;
mod warnings;
mod widening;

use context::ContextOrigin;
pub(crate) use context::MODEST_CONTEXT;
use cost::Cost;
pub use drafts::DraftPlan;
pub(crate) use drafts::{DRAFT_MODEL_MICRO_BATCH, DraftOutline};
use holding::Candidate;
pub(crate) use holding::Held;
use hotseat_backend_api::DeviceInfo;
use hotseat_cache_policies::timing::Machine;
use hotseat_cache_policies::{Geometry, MIB, OnMiss, PolicyChoice};
use layout::{Budget, Layout};
pub(crate) use layout::{DevicePool, LEAST_STREAMED_BATCH, StreamBuffer};
pub(crate) use outline::{LayerOutline, Outline, Part};
use overrides::Overrides;
pub(crate) use overrides::is_gpu_name;
use placement::Cut;
pub(crate) use placement::{HOST, Place};
pub(crate) use prices::{NEW_EXPERT_SHARE, Prices};
pub(crate) use ram::Locking;
pub use ram_cache::DiskTier;
pub use report::{Alternative, MemoryBudget};
pub(crate) use sharing::FEWEST_SNAPSHOTS;
use sharing::SharedMemory;
pub use sharing::Sharing;
pub use widening::Widening;

use crate::buffers::BufferSizes;
use crate::calibration::{Disk, Form, TypeSpeeds};
use crate::disk::ReadMode;
use crate::{Error, Options, Result, Speeds};

/// A device, as far as planning goes.
#[derive(Clone, Debug)]
pub(crate) struct Described {
    pub(crate) info: DeviceInfo,
    pub(crate) speeds: Speeds,
    /// For the host, its speeds with the types that have been timed.
    pub(crate) by_type: TypeSpeeds,
    /// The layers whose experts it cannot compute, which then stay on the host and are not cached.
    pub(crate) declined: Vec<usize>,
    /// Whether it was found unable to copy a KV cache out. Its rings could have no snapshots, so it gets none.
    pub(crate) cannot_save: bool,
    /// Whether it lacks the operation that copies a recurrent state for a draft's trial.
    pub(crate) cannot_copy: bool,
    /// For the host, the bytes that the process may lock in RAM, if there is a limit.
    pub(crate) lock_limit: Option<u64>,
    /// For the host, the disk that holds the model.
    pub(crate) disk: Disk,
    /// For the host, the bytes that an automatic RAM cache leaves to a server's further requests and kept conversations.
    pub(crate) ram_for_requests: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Strategy {
    Cpu,
    Layers,
    CpuMoe,
    NCpuMoe,
    Cache,
    AsGiven,
}

/// What goes where. It displays as a few lines for a user.
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) outline: Outline,
    /// The host comes first.
    pub(crate) devices: Vec<DeviceInfo>,
    pub(crate) speeds: Vec<Speeds>,
    /// For each layer, what one of its experts costs the CPU.
    pub(crate) host_expert_costs: Vec<Cost>,
    /// The machine that the expert cache runs on, for the clock.
    pub(crate) cache_machine: Machine,
    /// The same with the rest of a token where it is placed, and with the disk.
    machine: Machine,
    budgets: Vec<Budget>,
    pub(crate) layout: Layout,
    context: usize,
    context_origin: ContextOrigin,
    /// The tokens that a decode step is predicted to follow.
    depth: usize,
    /// The name of the machine that it is for, unless that is this one.
    pub(crate) described_machine: Option<String>,
    pub(crate) buffers: BufferSizes,
    /// Whether the host's weights are copied, tiled or wide, so that the file is never read again but to fill a RAM cache.
    pub(crate) repack: bool,
    /// How a RAM cache is filled.
    pub(crate) disk_reads: ReadMode,
    disk: Disk,
    ram_policy: PolicyChoice,
    pub(crate) locking: Locking,
    /// Whether an n-gram table is copied into RAM, where it counts among the host's weights.
    pub(crate) ngram_table_in_ram: bool,
    /// For each layer, the earlier one whose experts it borrows. Only benchmarks ask for that.
    pub(crate) lenders: Vec<Option<usize>>,
    /// What a step and a guess are predicted to take, until they have been timed.
    pub(crate) prices: Prices,
    shared: SharedMemory,
    alternatives: Vec<Alternative>,
    pub(crate) warnings: Vec<String>,
}

struct Planner<'a> {
    outline: &'a Outline,
    devices: &'a [Described],
    options: &'a Options,
    speeds: Vec<Speeds>,
    budgets: Vec<Budget>,
    /// Each GPU's share of the layers.
    shares: Vec<f64>,
    overrides: Overrides,
    /// The parts that could be widened if they were on the host.
    candidates: Vec<Candidate>,
    context: usize,
    micro_batch: usize,
}

pub(crate) fn mib(bytes: u64) -> String {
    let mib = bytes as f64 / MIB;
    format!("{mib:.*} MiB", if mib < 10.0 { 2 } else { 0 })
}

impl<'a> Planner<'a> {
    /// Unless the options fix the context, it may end up below `context`.
    fn new(outline: &'a Outline, devices: &'a [Described], options: &'a Options, context: usize) -> Result<Self> {
        let users = |id: &str| devices.iter().filter(|device| device.info.id == id).count() as u64;
        let budgets: Vec<_> = devices
            .iter()
            .map(|device| Budget::new(&device.info, options.device_bytes, users(&device.info.id)))
            .collect();
        let shares = match &options.split[..] {
            given if given.is_empty() || devices.len() == 1 => {
                budgets[1..].iter().map(|budget| budget.usable.max(1) as f64).collect()
            }
            given
                if given.len() + 1 == devices.len()
                    && given.iter().all(|&share| share >= 0.0)
                    && given.iter().sum::<f64>().is_normal() =>
            {
                given.to_vec()
            }
            given => {
                return Err(Error::Options(format!(
                    "-ts is {given:?}, but it needs a share for each of the {} GPU(s) that -dev names",
                    devices.len() - 1
                )));
            }
        };
        let mut planner = Self {
            speeds: devices
                .iter()
                .map(|device| device.speeds.limited(options.link_limit.unwrap_or(f64::MAX)))
                .collect(),
            overrides: Overrides::new(&options.tensor_overrides, outline, devices)?,
            candidates: Candidate::all(outline, &devices[HOST].by_type),
            micro_batch: options.micro_batch.unwrap_or(choose::DEFAULT_MICRO_BATCH).clamp(1, context),
            outline,
            devices,
            options,
            budgets,
            shares,
            context,
        };
        planner.settle_sizes();
        Ok(planner)
    }

    /// The winner, and a warning if it is not what the user would expect.
    fn choose(&mut self, candidates: &[(Strategy, Layout)]) -> Result<((Strategy, Layout), Option<String>)> {
        let (cpu, on_gpus) = (&candidates[0], &candidates[1..]);
        let given = self.as_given()?.map(|layout| (Strategy::AsGiven, layout));
        let mut chosen = given.as_ref().or(self.fastest(on_gpus.iter()));
        let Some(gpu) = self.devices.get(1).map(|gpu| &gpu.info.id) else {
            return Ok((chosen.unwrap_or(cpu).clone(), None));
        };
        let is_named = self.options.device.is_some() || given.is_some();
        let gain =
            |planner: &Self, (_, layout): &(_, Layout)| planner.paged_speed(&cpu.1) / planner.paged_speed(layout);
        let Some(best) = chosen else {
            let refusal = self.refusal(Cut { gpu_layers: 1, cpu_expert_layers: usize::MAX });
            return if is_named {
                Err(refusal)
            } else {
                Ok((cpu.clone(), Some(format!("the GPU is not used: {refusal}"))))
            };
        };
        if !is_named && self.ram_fit(&cpu.1) > self.ram_fit(&best.1) {
            let remark = format!("{gpu} is not used, since the model fits in RAM only without it; -dev {gpu} uses it");
            return Ok((cpu.clone(), Some(remark)));
        }
        let needs_gpu_to_fit = self.ram_fit(&best.1) > self.ram_fit(&cpu.1);
        if gain(self, best) <= 1.0 || needs_gpu_to_fit {
            return Ok((best.clone(), None));
        } else if !is_named {
            return Ok((
                cpu.clone(),
                Some(format!(
                    "{gpu} is not used, since the CPU is predicted to be {:.1} times as fast; -dev {gpu} uses it",
                    gain(self, best)
                )),
            ));
        } else if given.is_none() {
            // The least use of a slow GPU would be the fastest, but it was asked for: fill it as if it were fast.
            let measured = std::mem::replace(
                &mut self.speeds,
                self.devices.iter().map(|device| Speeds::nominal(&device.info)).collect(),
            );
            chosen = self.fastest(on_gpus.iter().filter(|(strategy, _)| *strategy != Strategy::Layers));
            self.speeds = measured;
        }
        let chosen = chosen.unwrap_or(best);
        Ok((
            chosen.clone(),
            Some(format!(
                "the CPU alone (-dev cpu) is predicted to decode {:.1} times as fast as this",
                gain(self, chosen)
            )),
        ))
    }
}

impl Plan {
    pub(crate) fn choose(mut outline: Outline, devices: &[Described], options: &Options) -> Result<Self> {
        outline.set_kv_types(options)?;
        sharing::plan(&outline, devices, options)
    }

    /// The best placement for a context of at most this length.
    fn for_context(outline: &Outline, devices: &[Described], options: &Options, context: usize) -> Result<Self> {
        let mut planner = Planner::new(outline, devices, options, context)?;
        let strategies = [Strategy::Cpu, Strategy::Layers, Strategy::CpuMoe, Strategy::NCpuMoe, Strategy::Cache];
        let mut candidates: Vec<_> =
            strategies.into_iter().filter_map(|strategy| Some((strategy, planner.fill(strategy)?))).collect();
        let ((strategy, mut layout), remark) = planner.choose(&candidates)?;
        candidates.extend((strategy == Strategy::AsGiven).then(|| (strategy, layout.clone())));
        let alternatives =
            candidates.iter().map(|(own, layout)| planner.alternative(*own, layout, *own == strategy)).collect();
        if strategy == Strategy::Cpu && devices.len() > 1 {
            planner = Planner::new(outline, &devices[..1], options, context)?;
            layout = planner.layout(layout.cut, 0, OnMiss::Cpu);
        }

        planner.check_ram(&layout)?;
        let ngram_table_in_ram = planner.place_ngram_table(&mut layout);
        let outline_as_placed = planner.outline_as_placed(&layout.placement)?;
        let host_expert_cost = |layer| planner.cost(&layout, Part::Experts(layer), HOST);
        let mut budgets = planner.budgets.clone();
        if layout.has_automatic_ram_cache() {
            budgets[HOST].keep_free(planner.ram_cache_margin());
        }
        Ok(Self {
            host_expert_costs: (0..outline.layers.len()).map(host_expert_cost).collect(),
            cache_machine: planner.cache_machine(&layout),
            machine: planner.whole_machine(&layout),
            repack: planner.copies_weights(&layout),
            disk_reads: devices[HOST].disk.speed.mode,
            disk: devices[HOST].disk.clone(),
            ram_policy: options.live_ram_policy()?,
            prices: planner.prices(&layout),
            locking: planner.locking(&layout),
            ngram_table_in_ram,
            lenders: planner.lenders(&layout.placement),
            warnings: planner.warnings(&layout).into_iter().chain(remark).collect(),
            devices: planner.devices.iter().map(|device| device.info.clone()).collect(),
            buffers: outline.buffers_for(planner.micro_batch),
            context: planner.context,
            context_origin: ContextOrigin::Given,
            depth: planner.decode_depth(),
            described_machine: None,
            speeds: planner.speeds,
            budgets,
            outline: outline_as_placed,
            shared: SharedMemory::default(),
            layout,
            alternatives,
        })
    }

    /// The bytes that sequences may take on a device: those planned for them, and all that nothing was planned for.
    /// There is no limit on the host, whose KV caches take RAM only as they fill, or where the budget is a guess.
    pub(crate) fn room_for_sequences(&self, device: usize) -> Option<u64> {
        let budget = self.budgets[device];
        let footprint = self.layout.footprints[device];
        let unplanned = budget.usable.saturating_sub(footprint.total());
        (device != HOST && !budget.is_assumed).then_some(footprint.kv.saturating_add(unplanned))
    }

    pub(crate) fn usable_bytes(&self, device: usize) -> u64 {
        self.budgets[device].usable
    }

    /// What the model is called.
    pub fn model(&self) -> &str {
        &self.outline.name
    }

    /// The size of the model's weights, which is about that of its files.
    pub fn model_bytes(&self) -> u64 {
        let outline = &self.outline;
        let layer_bytes = |layer: &LayerOutline| layer.dense.bytes + layer.expert.bytes * outline.experts as u64;
        let embedding_bytes = if outline.is_tied { 0 } else { outline.embedding_bytes };
        let outside_layers = embedding_bytes + outline.ngram_table_bytes + outline.output.bytes;
        outline.layers.iter().map(layer_bytes).sum::<u64>() + outside_layers
    }

    /// The GPUs, or the CPU if there is none.
    pub fn devices(&self) -> &[DeviceInfo] {
        &self.devices[usize::from(self.devices.len() > 1)..]
    }

    /// Positions in the KV cache.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The tokens that come before a decode step whose speed is predicted: see [`Options::depth`].
    pub fn depth(&self) -> usize {
        self.depth
    }

    /// The most tokens in one step.
    pub fn micro_batch(&self) -> usize {
        self.buffers.micro_batch
    }

    /// The layout of the expert cache.
    pub fn cache(&self) -> &Geometry {
        &self.layout.geometry
    }

    /// Who computes a miss.
    pub fn on_miss(&self) -> OnMiss {
        self.layout.on_miss
    }

    /// Whether the cache is only counted, there being no GPU to hold it.
    pub fn is_simulated(&self) -> bool {
        self.devices.len() == 1 && self.cache().slots() > 0
    }

    /// The weights, keys and values that a token reads after `depth` others, in bytes. Weights that are widened count
    /// in their wide form.
    pub fn bytes_per_token(&self, depth: usize) -> u64 {
        let mut bytes: u64 = self.outline.layers.iter().map(|layer| layer.memory.bytes_read(depth)).sum();
        for part in self.outline.parts() {
            let load = self.outline.load(part);
            let is_wide = self.layout.holding.of(part).form() == Form::Wide;
            let growth = if is_wide { load.wide_bytes() - load.widenable_bytes() } else { 0 };
            bytes += self.outline.uses(part) * (load.bytes + growth);
        }
        bytes
    }

    /// The placements that were weighed, the chosen one among them.
    pub fn alternatives(&self) -> &[Alternative] {
        &self.alternatives
    }

    /// What will work, but probably not as the user meant.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}
