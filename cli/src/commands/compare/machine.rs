//! The options that describe the machine for which speeds are predicted.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use hotseat_cache_policies::MIB;
use hotseat_cache_policies::timing::{Machine, Workload};
use hotseat_lab::{PlannedMachine, Prediction, Preset};
use serde_json::json;

use crate::args::{WrongUsage, mebibytes, number};
use crate::commands::plan::SpeedArgs;
use crate::files;
use crate::table::{self, Row};

#[derive(clap::Args)]
#[command(next_help_heading = "Predicted speed")]
pub(super) struct MachineArgs {
    /// Typical figures, which the options below overrule [default: desktop]
    #[arg(long, ignore_case = true, value_parser = preset_parser())]
    machine: Option<Preset>,
    /// The figures that `hotseat plan -o json` has written to this file, in place of a preset
    #[arg(long, value_name = "PLAN.json", conflicts_with = "machine")]
    pub(super) machine_of: Option<PathBuf>,
    #[command(flatten)]
    speeds: SpeedArgs,
    /// The time for all of a token but its routed experts
    #[arg(long, value_name = "MS", value_parser = time)]
    rest_ms: Option<f64>,
    /// The part of that time in which the CPU can already compute: that of the shared experts [default: 0]
    #[arg(long, value_name = "MS", value_parser = time)]
    overlapped_ms: Option<f64>,
    /// The part of the rest that comes after the last layer [default: 0]
    #[arg(long, value_name = "MS", value_parser = time)]
    logits_ms: Option<f64>,
    /// What each token after the first adds to the rest in a step of several [default: 0]
    #[arg(long, value_name = "MS", conflicts_with = "hit_rate", value_parser = time)]
    further_token_ms: Option<f64>,
    /// What the CPU needs to start on a layer's experts [default: 0]
    #[arg(long, value_name = "MICROSECONDS", value_parser = time)]
    cpu_overhead_us: Option<f64>,
    /// What the GPU needs to start on a layer's hits, and again on its uploaded misses [default: 0]
    #[arg(long, value_name = "MICROSECONDS", value_parser = time)]
    gpu_overhead_us: Option<f64>,
    /// What the link needs to start on each piece of an expert, of at most 2 MiB [default: 0]
    #[arg(long, value_name = "MICROSECONDS", value_parser = time)]
    upload_overhead_us: Option<f64>,
    /// Uploads go through the queue that the GPU computes from, as with wgpu
    #[arg(long)]
    shared_queue: bool,
    /// What the CPU needs to ask for each of an expert's three matrices [default: 30, assumed]
    #[arg(long, value_name = "MICROSECONDS", conflicts_with = "hit_rate", value_parser = time)]
    read_overhead_us: Option<f64>,
    /// The miss modes to predict speeds for. `all` can take three replays in place of one [default: all, but asked in
    /// Markdown without a machine]
    #[arg(long, value_name = "MODES", ignore_case = true, conflicts_with = "hit_rate")]
    pub(super) timed_modes: Option<Modes>,
    /// The size of one token's experts [default: the trace's]
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    pub(super) token_mib: Option<u64>,
    /// Predict for this hit rate, from 0 to 1, in place of a trace
    #[arg(long, value_name = "RATE", requires = "token_mib", value_parser = |text: &str| number(text, 1.0))]
    #[arg(conflicts_with_all = ["traces", "disk_gbs", "disk_latency_us"])]
    hit_rate: Option<f64>,
    /// With --hit-rate, the layers that have routed experts
    #[arg(long, value_name = "N", default_value = "40", requires = "hit_rate", value_parser = clap::value_parser!(u16).range(1..))]
    moe_layers: u16,
    /// With --hit-rate, the experts that a token uses in each
    #[arg(long, value_name = "N", default_value = "8", requires = "hit_rate", value_parser = clap::value_parser!(u16).range(1..=1024))]
    moe_top_k: u16,
}

/// The values of `--timed-modes`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Modes {
    /// That of --on-miss, or else the trace's
    Asked,
    /// cpu, upload and split as well
    All,
}

fn time(text: &str) -> Result<f64, String> {
    number(text, 1e6)
}

/// Takes a preset's name, and lists the presets in the help.
fn preset_parser() -> impl TypedValueParser<Value = Preset> {
    let names = Preset::all().into_iter().map(|preset| PossibleValue::new(preset.name).help(preset.summary));
    PossibleValuesParser::new(names).try_map(|name| Preset::named(&name).ok_or("there is no such preset"))
}

impl MachineArgs {
    pub(super) fn describes_disk(&self) -> bool {
        self.speeds.describe_disk() || self.read_overhead_us.is_some()
    }

    fn describes_gpu(&self) -> bool {
        let times = [self.overlapped_ms, self.gpu_overhead_us, self.upload_overhead_us];
        self.shared_queue || self.speeds.describe_gpu() || times.iter().any(Option::is_some)
    }

    /// The machine that the options describe, if any of them was given.
    pub(super) fn given(&self, reads_from_disk: bool) -> Result<Option<Machine>> {
        let figures = [self.rest_ms, self.logits_ms, self.further_token_ms, self.cpu_overhead_us];
        let has_figure = self.speeds.are_given()
            || figures.iter().any(Option::is_some)
            || self.describes_gpu()
            || self.describes_disk();
        let is_named = self.machine.is_some() || self.machine_of.is_some();
        (is_named || has_figure).then(|| self.machine(reads_from_disk)).transpose()
    }

    /// The plan's machine, or the preset.
    fn named(&self, reads_from_disk: bool) -> Result<Machine> {
        let Some(path) = &self.machine_of else { return Ok(self.machine.unwrap_or_default().machine) };
        let planned =
            PlannedMachine::from_plan(&files::read_text(path)?).with_context(|| path.display().to_string())?;
        if reads_from_disk && !planned.has_disk() && self.speeds.disk_gbs.is_none() {
            let path = path.display();
            tracing::warn!(
                "{path} has no measured disk, so one is assumed; plan with --ram-cache-mib, or give --disk-gbs"
            );
        }
        Ok(planned.machine())
    }

    /// That machine, with the figures that were given in place of its own.
    fn machine(&self, reads_from_disk: bool) -> Result<Machine> {
        let mut machine = self.named(reads_from_disk)?;
        if !machine.has_gpu && self.describes_gpu() {
            let problem =
                "the machine has no GPU, so leave out the figures of link and GPU, --ram-gbs and --overlapped-ms";
            return Err(WrongUsage(problem.into()).into());
        }
        machine = self.speeds.overrule(machine)?;
        let from_ms = |given: Option<f64>, own: f64| given.map_or(own, |milliseconds| milliseconds / 1e3);
        let from_us = |given: Option<f64>, own: f64| given.map_or(own, |microseconds| microseconds / 1e6);
        machine.rest = from_ms(self.rest_ms, machine.rest);
        machine.overlapped = from_ms(self.overlapped_ms, machine.overlapped);
        machine.logits = from_ms(self.logits_ms, machine.logits);
        machine.further_token = from_ms(self.further_token_ms, machine.further_token);
        machine.cpu_overhead = from_us(self.cpu_overhead_us, machine.cpu_overhead);
        machine.gpu_overhead = from_us(self.gpu_overhead_us, machine.gpu_overhead);
        machine.upload_overhead = from_us(self.upload_overhead_us, machine.upload_overhead);
        machine.read_overhead = from_us(self.read_overhead_us, machine.read_overhead);
        machine.shares_queue = self.shared_queue;
        check(&machine)?;
        Ok(machine)
    }

    /// The prediction for `--hit-rate`, if that was given.
    pub(super) fn hypothetical(&self) -> Result<Option<Row>> {
        let (Some(hit_rate), Some(token_bytes)) = (self.hit_rate, self.token_mib) else { return Ok(None) };
        let machine = self.machine(false)?;
        if !machine.has_gpu {
            return Err(WrongUsage("--hit-rate is that of a device cache, and the machine has no GPU".into()).into());
        }
        let layers = usize::from(self.moe_layers);
        let top_k = usize::from(self.moe_top_k);
        let workload = Workload::new(layers, top_k, token_bytes as f64 / (layers * top_k) as f64, hit_rate);
        let mut row = table::row(json!({"token_mib": token_bytes as f64 / MIB, "hit_rate": hit_rate}));
        row.extend(Prediction::new(machine, &workload).row());
        row.extend(table::row(json!({"layers": layers, "top_k": top_k})));
        Ok(Some(row))
    }
}

/// Refuses times that contradict each other.
fn check(machine: &Machine) -> Result<(), WrongUsage> {
    // Parts that add up to the whole in milliseconds may exceed it in seconds by a rounding error.
    if (machine.overlapped + machine.logits) as f32 > machine.rest as f32 {
        let rest_ms = (machine.rest * 1e3) as f32;
        return Err(WrongUsage(format!(
            "--overlapped-ms and --logits-ms are parts of --rest-ms, so give at most {rest_ms} together"
        )));
    }
    Ok(())
}
