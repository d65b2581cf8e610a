//! One report for a GPU's owner to paste into a bug: is each device right, and how fast is it? It needs no network and
//! no model.

mod decode;
mod fused;
mod gpu;
mod host_time;
mod json;
mod machine;
mod model;
mod placements;
mod prefill;
mod report;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, ValueEnum};
use hotseat_backend_api::{DType, DeviceKind};
use hotseat_backend_paced::PacedPlugin;
use hotseat_backend_wgpu::WgpuPlugin;
use hotseat_benches::COMMON_TYPES;

use crate::gpu::{Family, Gpu};
use crate::report::Report;

/// Checks every GPU for correctness, then times its kernels and a model shaped like Qwen3.5-35B-A3B. It fails at the
/// end if any part did
#[derive(Parser)]
#[command(name = "gpu-check")]
struct Args {
    /// The form of the report
    #[arg(short, long, ignore_case = true, default_value = "md")]
    output: Format,
    /// Only this device. A software adapter or a simulated device is checked only when named
    #[arg(long)]
    device: Option<String>,
    /// Only these parts [default: all]
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<Part>,
    /// Fewer weight types and placements, and a smaller model. In JSON only fewer weight types
    #[arg(long)]
    quick: bool,
    /// The model's layers [default: 40, or 4 with --quick]
    #[arg(long)]
    layers: Option<usize>,
    /// Tokens in the timed prompt [default: 1024, or 256 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1 << 15))]
    prompt: Option<u16>,
    /// Timed decode steps, after as many that fill the cache [default: 96, or 32 with --quick]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    steps: Option<u16>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Format {
    /// Markdown for a bug report, with sizes that suit the machine
    Md,
    /// A fixed workload, to compare cards by
    Json,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Each operation against a slow, obvious twin
    Conformance,
    /// Each kernel against the card's limit
    Kernels,
    /// Launches, submits and the host's time for a token
    Host,
    /// Predicted and measured speed for each placement
    Placements,
}

impl Args {
    fn wants(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
    }

    /// Refuses sizes for a workload that is fixed.
    fn check(&self) -> Result<(), clap::Error> {
        let has_sizes = self.layers.is_some() || self.prompt.is_some() || self.steps.is_some();
        if self.output == Format::Json && has_sizes {
            let problem = "-o json runs a fixed workload, so leave out --layers, --prompt and --steps";
            return Err(Self::command().error(ErrorKind::ArgumentConflict, problem));
        }
        Ok(())
    }

    /// Keeps the devices that are to be checked. It is an error if there are none.
    fn choose(&self, gpus: &mut Vec<Gpu>) -> Result<()> {
        match &self.device {
            Some(id) => gpus.retain(|gpu| gpu.info.id.eq_ignore_ascii_case(id)),
            None => gpus.retain(|gpu| gpu.info.kind.is_real_gpu()),
        }
        match &self.device {
            _ if !gpus.is_empty() => Ok(()),
            Some(id) => bail!("there is no device `{id}`"),
            None => bail!("no GPU was found; a software or simulated device is checked only if --device names it"),
        }
    }
}

fn main() -> Result<ExitCode> {
    let args = Args::parse();
    args.check().unwrap_or_else(|error| error.exit());
    let families = [
        #[cfg(feature = "cuda")]
        Family::new(|| hotseat_backend_cuda::CudaPlugin),
        Family::new(WgpuPlugin::default),
        Family::new(PacedPlugin::default),
    ];
    let mut out = std::io::stdout();
    let passed = match args.output {
        Format::Md => {
            let mut report = Report::new(&mut out);
            check_machine(&mut report, &families, &args);
            report.finish()? == 0
        }
        Format::Json => {
            let report = json::Report::measure(&families, &args);
            writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
            report.passed
        }
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn check_machine(report: &mut Report, families: &[Family], args: &Args) {
    machine::report(report);
    let mut gpus = Vec::new();
    report.section("## Devices", |report| {
        for family in families {
            report.attempt(family.name(), |report| {
                gpus.extend(family.report(report));
                Ok(())
            });
        }
        args.choose(&mut gpus)
    });
    for gpu in &gpus {
        check_gpu(report, gpu, args);
    }
}

fn check_gpu(report: &mut Report, gpu: &Gpu, args: &Args) {
    let id = &gpu.info.id;
    let Some(mut backend) = report.section(&format!("## {id}"), |report| gpu.introduce(report)) else {
        report.paragraph("Nothing else can be checked on a device that does not open.");
        return;
    };
    // A simulated device computes nothing, so it has no answers to check.
    if args.wants(Part::Conformance) && gpu.info.kind != DeviceKind::Simulated {
        report.section(&format!("### {id}: conformance"), |report| gpu::check_conformance(report, &mut *backend));
    }
    drop(backend);

    if args.wants(Part::Kernels) {
        let rigs = &mut gpu.rigs(args.quick);
        rigs.fit_to_memory();
        let dtypes = if args.quick { &COMMON_TYPES } else { DType::ALL };
        let bandwidth = report.section(&gpu.timed_heading("bandwidth"), |report| decode::bandwidth(report, rigs));
        report.section(&gpu.timed_heading("decode kernels"), |report| decode::report(report, rigs, dtypes, bandwidth));
        report.section(&gpu.timed_heading("prefill kernels"), |report| prefill::report(report, rigs));
        report.section(&gpu.timed_heading("fused operations"), |report| fused::report(report, rigs, bandwidth));
    }
    if !args.wants(Part::Host) && !args.wants(Part::Placements) {
        return;
    }
    let Some(model) = report.section(&format!("### {id}: the model"), |report| model::Model::fit(report, gpu, args))
    else {
        return;
    };
    if args.wants(Part::Host) {
        report.section(&gpu.timed_heading("one decoded token"), |report| host_time::report(report, &model));
    }
    if args.wants(Part::Placements) {
        report.section(&gpu.timed_heading("placements"), |report| placements::report(report, &model, args.quick));
    }
}
