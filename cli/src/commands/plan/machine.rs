//! The machine that a plan is for: this one, or one that the options describe.

use anyhow::Result;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use hotseat_backend_cpu::CpuPlugin;
use hotseat_cache_policies::MIB;
use hotseat_cache_policies::timing::Machine;
use hotseat_lab::Preset;
use hotseat_runner::{Calibration, DescribedMachine, Options, Plan, Plugins};

use super::SpeedArgs;
use crate::App;
use crate::args::{EngineArgs, mebibytes};
use crate::console::note;

#[derive(clap::Args)]
#[command(next_help_heading = "Another machine")]
pub(super) struct MachineArgs {
    /// Plan for typical figures, and not for this machine; --vram-mib and the options below overrule them [default: desktop,
    /// if a speed is given, or --vram-mib where there is no GPU]
    #[arg(long, ignore_case = true, value_parser = preset_parser())]
    machine: Option<Preset>,
    /// The RAM that a model may use [default: what is available, or typical of --machine]
    #[arg(long, value_name = "MIB", value_parser = mebibytes)]
    ram_mib: Option<u64>,
    #[command(flatten)]
    speeds: SpeedArgs,
}

pub(super) enum Target<'a> {
    /// This machine, whose devices are timed.
    Present {
        plugins: &'a Plugins,
        /// The RAM that it is planned to have, in place of its own.
        ram_bytes: Option<u64>,
    },
    Described(DescribedMachine),
}

/// Takes a preset's name, and lists the presets in the help.
fn preset_parser() -> impl TypedValueParser<Value = Preset> {
    let with_figures = |preset: Preset| PossibleValue::new(preset.name).help(figures(&typical(preset)));
    PossibleValuesParser::new(Preset::all().into_iter().map(with_figures))
        .try_map(|name| Preset::named(&name).ok_or("there is no such preset"))
}

fn typical(preset: Preset) -> DescribedMachine {
    DescribedMachine::new(preset.name, preset.machine, preset.ram_bytes, preset.vram_bytes)
}

impl MachineArgs {
    /// The machine that is meant, and the engine's options as they read on that machine.
    pub(super) fn resolve<'a>(&self, app: &'a App, engine: &EngineArgs) -> Result<(Target<'a>, Options)> {
        let is_described = self.machine.is_some() || self.speeds.are_given();
        // `-ts`, `-mg` and `-dev Vulkan0` choose among the GPUs that are present, which are none of a described machine's.
        let without_gpus =
            || App { plugins: Plugins::new(CpuPlugin), policies: app.policies.clone(), offers_paced: true };
        let mut options = if is_described { engine.options(&without_gpus())? } else { engine.options(app)? };
        options.ram_bytes = self.ram_mib;
        if !is_described {
            if !sizes_an_absent_gpu(app, &options) {
                return Ok((Target::Present { plugins: &app.plugins, ram_bytes: self.ram_mib }, options));
            }
            note!("note: there is no GPU here, so --vram-mib describes that of --machine {}", Preset::default().name);
        }

        let mut machine = typical(self.machine.unwrap_or_default());
        machine.speeds = self.speeds.overrule(machine.speeds)?;
        machine.ram_bytes = self.ram_mib.unwrap_or(machine.ram_bytes);
        machine.vram_bytes = options.device_bytes.unwrap_or(machine.vram_bytes);
        warn_of_options_for_real_machines(&options);
        Ok((Target::Described(machine), options))
    }

    pub(super) fn warn_of_unused_disk<'a>(&self, plans: impl IntoIterator<Item = &'a Plan>) {
        let mut placements = plans.into_iter().flat_map(Plan::alternatives);
        if self.speeds.describe_disk() && placements.all(|placement| placement.ram_cache_mib.is_none()) {
            tracing::warn!("--disk-gbs and --disk-latency-us have no effect, since no placement has experts on disk");
        }
    }
}

/// Whether `--vram-mib` is given, no device is named, and there is no GPU to choose.
fn sizes_an_absent_gpu(app: &App, options: &Options) -> bool {
    options.device_bytes.is_some()
        && options.device.is_none()
        && !app.plugins.devices().iter().any(|device| device.kind.is_real_gpu())
}

fn warn_of_options_for_real_machines(options: &Options) {
    for (name, is_given) in [("-t", options.threads.is_some()), ("--numa", options.numa.is_some())] {
        if is_given {
            tracing::warn!("{name} has no effect on a described machine; --cpu-gbs sets the speed of its CPU");
        }
    }
    if options.calibration == Calibration::Fresh {
        tracing::warn!("--recalibrate has no effect on a described machine, of which nothing is measured");
    }
}

impl Target<'_> {
    /// What was described and not found out, in words. There is nothing to say of this machine as it is.
    pub(super) fn description(&self) -> Option<String> {
        match self {
            Self::Present { ram_bytes: None, .. } => None,
            Self::Present { ram_bytes: Some(bytes), .. } => {
                Some(format!("this one, with its RAM described as {} MiB", mib(*bytes)))
            }
            Self::Described(machine) => {
                Some(format!("{}, described and not measured: {}", machine.name, figures(machine)))
            }
        }
    }
}

/// A machine's usable memory and its speeds, in words.
fn figures(machine: &DescribedMachine) -> String {
    // Passing through `f32` hides the rounding error of a change of unit.
    let gigabytes = |rate: f64| (rate / 1e9) as f32;
    let Machine { link, cpu, gpu, ram, disk, has_gpu, .. } = machine.speeds;
    let [link, cpu, gpu, ram, disk] = [link, cpu, gpu, ram, disk].map(gigabytes);
    let ram_mib = mib(machine.ram_bytes);
    if !has_gpu {
        return format!("no GPU, {ram_mib} MiB of RAM; CPU {cpu} and disk {disk} GB/s");
    }
    format!(
        "{} MiB of VRAM, {ram_mib} of RAM; link {link}, CPU {cpu}, GPU {gpu}, RAM {ram} and disk {disk} GB/s",
        mib(machine.vram_bytes)
    )
}

fn mib(bytes: u64) -> f32 {
    (bytes as f64 / MIB) as f32
}
