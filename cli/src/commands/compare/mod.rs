//! `hotseat compare`.

mod charts;
mod export;
mod machine;
mod plot;
pub(crate) mod ranges;
mod record;
mod report;
mod study;
mod tables;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use machine::MachineArgs;
use study::Study;
use tables::Breakdown;

use crate::args::EngineArgs;
use crate::files::{self, Output};
use crate::speaker::ReplyArgs;
use crate::table::{self, Format};
use crate::traces::TraceFile;
use crate::{App, args};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Traces: JSON Lines from --trace, CSV, or llama.cpp's MCT1, any of them gzipped
    #[arg(value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// A comma list. A parameter may be swept, as in slru:protected=0.2/0.8 or decayed:half-life=4-64*2. `recorded` is
    /// the run's own policy, swaps included. It may be repeated [default: all]
    #[arg(long, value_name = "LIST")]
    policies: Vec<String>,
    /// A comma list of slots, % or MiB, or ranges of them: 192,25%,2200MiB,96-384+96,5-40*2%. It may be repeated
    /// [default: 10% to 75%]
    #[arg(long, value_name = "LIST")]
    sizes: Vec<String>,
    /// Decode steps at the start that fill the cache but are not counted
    #[arg(long, value_name = "STEPS", default_value = "0")]
    warmup: usize,
    /// Empty the cache, and start the policy afresh, at each request
    #[arg(long)]
    reset_per_request: bool,
    /// The form of the results
    #[arg(short, long, ignore_case = true, default_value = "md")]
    output: Format,
    /// Print a row for each layer, request or stretch of time
    #[arg(long, value_name = "PART", ignore_case = true)]
    by: Option<Breakdown>,
    /// Write one self-contained page with the tables and plots
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
    /// Write each plot into this folder as SVG
    #[arg(long, value_name = "FOLDER")]
    plots: Option<PathBuf>,
    /// Write the trace as NumPy arrays (FILE.npz) or for libCacheSim (FILE.oracleGeneral), and replay nothing
    #[arg(long, value_name = "FILE", value_parser = export::target, conflicts_with_all = ["report", "plots", "by"])]
    export: Option<export::Target>,
    /// Describe the policies and their parameters
    #[arg(long)]
    list_policies: bool,
    /// With no trace, record on these: one request a line, plain text or JSON with a `prompt` field
    #[arg(long, value_name = "FILE", conflicts_with = "traces")]
    prompts: Option<PathBuf>,
    #[command(flatten)]
    machine: MachineArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    if args.list_policies {
        return tables::list_policies(&app.policies, args.output);
    }
    if let Some(row) = args.machine.hypothetical() {
        return table::print(args.output, &[row], Clone::clone, Clone::clone);
    }
    if !args.traces.is_empty() && args.engine.outputs().next().is_some() {
        return Err(args::WrongUsage(
            "--trace, --stats and --timeline are outputs of a recording; leave them out to replay".into(),
        )
        .into());
    }
    let (exported, inputs) = (args.export.as_ref().map(export::Target::path), || {
        args.traces.iter().chain(&args.prompts).chain(&args.engine.profile)
    });
    let inputs = || inputs().map(PathBuf::as_path).chain([args.engine.model.path()]);
    files::keep_apart([exported, args.report.as_ref()].into_iter().flatten().chain(args.engine.outputs()), inputs())?;
    let (design, report) = (study::Design::new(app, args)?, args.report.as_deref().map(Output::create).transpose()?);

    let paths = if args.traces.is_empty() { vec![record::record(app, args)?] } else { args.traces.clone() };
    if let Some(target) = &args.export {
        ensure!(paths.len() == 1, "--export takes one trace");
        return target.write(&TraceFile::open(&paths[0])?.trace);
    }
    let studies: Vec<Study> = paths.iter().map(|path| design.run(TraceFile::open(path)?)).collect::<Result<_>>()?;

    if let Some(mut file) = report {
        file.write(report::page(&studies)?.as_bytes())?;
        file.finish()?;
    }
    if let Some(folder) = &args.plots {
        std::fs::create_dir_all(folder).with_context(|| format!("cannot create {}", folder.display()))?;
        for (index, study) in studies.iter().enumerate() {
            for chart in charts::of(study) {
                let prefix = if studies.len() > 1 { format!("{}-", index + 1) } else { String::new() };
                let path = folder.join(format!("{prefix}{}.svg", chart.name));
                files::keep_apart([&path], inputs())?;
                let mut file = Output::create(&path)?;
                file.write(chart.svg()?.as_bytes())?;
                file.finish()?;
            }
        }
    }
    if args.output == Format::Md && args.by.is_none() {
        return Ok(std::io::stdout()
            .write_all(studies.iter().map(tables::markdown).collect::<Vec<_>>().join("\n").as_bytes())?);
    }
    let rows: Vec<_> = studies.iter().flat_map(|study| tables::rows(study, args.by)).collect();
    table::print(args.output, &rows, Clone::clone, tables::without_provenance)
}
