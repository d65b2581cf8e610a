//! `hotseat compare`. The work is `hotseat_lab`'s; here are its arguments, its files and its printing.

mod batch;
mod export;
mod figures;
mod machine;
mod policies;
mod ram;
mod record;
mod replay;
mod stated;

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use figures::FigureArgs;
use hotseat_lab::{Breakdown, Measure, PROVENANCE_COLUMNS, Presentation, Report, Study};
use machine::MachineArgs;

use crate::App;
use crate::args::{EngineArgs, WrongUsage, within};
use crate::files::{self, Output};
use crate::prompts::Refused;
use crate::speaker::ReplyArgs;
use crate::table::{self, Format, Row};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Traces: JSON Lines from --trace, CSV, NumPy's .npy or .npz, or llama.cpp's MCT1, any of them gzipped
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
    /// [-np] Replay the requests this many at a time, as continuous batching would decode them
    #[arg(long, value_name = "N", value_parser = within(1, 1 << 16), conflicts_with = "hit_rate")]
    batch: Option<usize>,
    /// The form of the results
    #[arg(short, long, ignore_case = true, default_value = "md")]
    output: Format,
    /// Print a row for each layer, request or stretch of time
    #[arg(long, value_name = "PART", ignore_case = true)]
    by: Option<Part>,
    /// Print only a row for each size: the winner, the next, and the lead with its interval
    #[arg(long, conflicts_with_all = ["by", "export", "list_policies", "hit_rate"])]
    winners: bool,
    /// What decides who wins [default: time where a machine is given, else fetches, or for RAM's policies
    /// disk-reads]
    #[arg(long, value_name = "MEASURE", ignore_case = true, value_parser = figures::measure_parser(), conflicts_with_all = ["export", "list_policies", "hit_rate"])]
    rank_by: Option<Measure>,
    /// Write the trace in Hotseat's format (FILE.jsonl[.gz]), as NumPy arrays (FILE.npz) or for libCacheSim
    /// (FILE.oracleGeneral), and replay nothing
    #[arg(long, value_name = "FILE", value_parser = export::Target::parse, conflicts_with_all = ["report", "plots", "by"])]
    export: Option<export::Target>,
    /// Describe the policies and their parameters
    #[arg(long)]
    list_policies: bool,
    /// With no trace, record on these: one request a line, plain text or JSON with a `prompt` field
    #[arg(long, value_name = "FILE", conflicts_with = "traces")]
    prompts: Option<PathBuf>,
    #[command(flatten)]
    ram: ram::RamArgs,
    #[command(flatten)]
    stated: stated::StatedArgs,
    #[command(flatten)]
    figures: FigureArgs,
    #[command(flatten)]
    machine: MachineArgs,
    #[command(flatten)]
    reply: ReplyArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

/// The values of `--by`.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    Layer,
    Request,
    Time,
}

impl From<Part> for Breakdown {
    fn from(part: Part) -> Self {
        match part {
            Part::Layer => Self::Layer,
            Part::Request => Self::Request,
            Part::Time => Self::Time,
        }
    }
}

impl Args {
    /// The files that the command reads, which no output may replace.
    fn inputs(&self) -> impl Iterator<Item = &Path> {
        let files = self.traces.iter().chain(&self.prompts).chain(&self.engine.profile).chain(&self.machine.machine_of);
        files.map(PathBuf::as_path).chain([self.engine.model.path()])
    }

    /// The files that the command writes, but for the plots, whose names depend on the studies.
    fn outputs(&self) -> impl Iterator<Item = &PathBuf> {
        let exported = self.export.as_ref().map(|target| &target.path);
        exported.into_iter().chain(&self.figures.report).chain(self.engine.outputs())
    }

    /// Whether what is printed is ranked. Otherwise it is a row for each replay, in the order given.
    fn prints_ranking(&self) -> bool {
        self.winners || (self.output == Format::Md && self.by.is_none())
    }
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    if args.list_policies {
        return policies::list(&app.policies, args.output);
    }
    if let Some(row) = args.machine.hypothetical()? {
        if args.replays_ram() {
            let problem = "--hit-rate takes all experts to be in RAM; replay a trace to time a RAM cache";
            return Err(WrongUsage(problem.into()).into());
        }
        if args.engine.upload_mib.is_some() || args.engine.on_miss.is_some() {
            tracing::warn!(
                "--hit-rate predicts every miss mode, with no background uploads, so --on-miss and --upload-mib have no \
                 effect; replay a trace to use them"
            );
        }
        return table::print(args.output, &[row], Row::clone, Row::clone);
    }

    // Whatever can be refused is refused here, since a recording takes minutes.
    if !args.traces.is_empty() && args.engine.outputs().next().is_some() {
        let problem = "--trace, --stats and --timeline are outputs of a recording; leave them out to replay";
        return Err(WrongUsage(problem.into()).into());
    }
    if !args.traces.is_empty() && !args.engine.signals.is_empty() {
        return Err(WrongUsage("--signals says what a recording computes; leave it out to replay".into()).into());
    }
    files::keep_apart(args.outputs(), args.inputs())?;
    let design = replay::design(app, args)?;
    let presentation = figures::presentation(args, &design)?;
    // The report may be meant to go into the plots' folder.
    args.figures.make_plots_folder()?;
    let page = args.figures.report.as_deref().map(Output::create).transpose()?;
    let export = args.export.as_ref().map(export::Target::create).transpose()?;

    let mut traces = args.traces.clone();
    let mut refused = Refused::default();
    if traces.is_empty() {
        let recording = record::record(app, args, &design)?;
        traces.push(recording.path);
        refused = recording.refused;
    }
    let open = |path: &Path| batch::open(path, &args.stated.stated(), args.batch);
    if let Some(export) = export {
        let [path] = &traces[..] else { bail!("--export takes one trace") };
        export.write(&open(path)?.trace)?;
    } else {
        let mut studies = Vec::new();
        for path in &traces {
            studies.push(replay::study(&design, open(path)?)?);
        }
        present(&studies, &presentation, page, args)?;
    }
    refused.check()
}

/// Writes the report to `page` and the plots to their folder, and prints the results.
fn present(studies: &[Study], presentation: &Presentation, page: Option<Output>, args: &Args) -> Result<()> {
    if !args.prints_ranking() && !args.figures.are_wanted() {
        return print_rows(studies, args);
    }
    let report = Report::new(studies, presentation)?;
    if let Some(mut file) = page {
        file.write(report.html().as_bytes())?;
        file.finish()?;
    }
    figures::write_plots(&report, args)?;

    if args.winners {
        table::print(args.output, &report.winner_rows(), Row::clone, to_three_decimals)
    } else if args.prints_ranking() {
        Ok(std::io::stdout().write_all(report.markdown().as_bytes())?)
    } else {
        print_rows(studies, args)
    }
}

/// Prints one table with the rows of all studies. By request there may be millions, so none is kept.
fn print_rows(studies: &[Study], args: &Args) -> Result<()> {
    let breakdown = args.by.map(Breakdown::from);
    let rows = || studies.iter().flat_map(|study| study.each_row(breakdown));
    if args.output == Format::Md {
        table::stream(args.output, || rows().map(without_provenance))
    } else {
        table::stream(args.output, rows)
    }
}

fn without_provenance(mut row: Row) -> Row {
    row.retain(|column, _| !PROVENANCE_COLUMNS.contains(&column.as_str()));
    row
}

fn to_three_decimals(row: &Row) -> Row {
    let mut row = row.clone();
    for value in row.values_mut().filter(|value| value.is_f64()) {
        *value = value.as_f64().map(|number| (number * 1e3).round() / 1e3).into();
    }
    row
}
