//! `hotseat bench`. Loading is never timed, every row is warmed up and starts with empty caches, and no stretch of
//! text is run twice while there is more.

mod measure;
mod report;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use hotseat_cache_policies::trace::Trace;
use hotseat_checkpoint::{Checkpoint, Config};
use measure::{Test, Text};
use report::Outcome;

use crate::args::{DraftUse, EngineArgs, SweepPoint, within};
use crate::table::{self, Format};
use crate::traces::TraceFile;
use crate::{App, files, session};

const BUILT_IN_TEXT: &str = include_str!("text.txt");

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Prompt lengths to time; 0 for none
    #[arg(short = 'p', long, value_name = "N", value_delimiter = ',', default_value = "512", value_parser = within(0, 1 << 24))]
    n_prompt: Vec<usize>,
    /// Numbers of decode steps to time; 0 for none
    #[arg(short = 'n', long, value_name = "N", value_delimiter = ',', default_value = "128", value_parser = within(0, 1 << 24))]
    n_gen: Vec<usize>,
    /// [-pg] Time a prompt and the decode steps after it as one test, as in 512,128. It may be repeated
    #[arg(long, value_name = "PP,TG", value_parser = prompt_and_steps)]
    n_prompt_gen: Vec<Test>,
    /// Tokens already in the context
    #[arg(short = 'd', long, value_name = "N", value_delimiter = ',', default_value = "0", value_parser = within(0, 1 << 24))]
    n_depth: Vec<usize>,
    /// Timed runs of each test
    #[arg(short, long, value_name = "N", default_value = "5", value_parser = within(1, 100_000))]
    repetitions: usize,
    /// Seconds to rest before each test, so that the machine cools
    #[arg(long, value_name = "SECONDS", default_value = "0")]
    delay: u64,
    /// The text to feed [default: a built-in one]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Random weights in the shape of a real model, in place of --model: qwen3-30b-a3b, qwen3.5-35b-a3b,
    /// qwen3.8-flash-next or glm-5.3-flash, with :layers=N for fewer layers
    #[arg(long, value_name = "SHAPE", conflicts_with_all = ["model", "quantize"])]
    synthetic: Option<String>,
    /// Overrule the routers with a recorded routing [default: a seeded one with --synthetic]
    #[arg(long, value_name = "TRACE")]
    routing: Option<PathBuf>,
    /// The form of the results
    #[arg(short, long, ignore_case = true, default_value = "md")]
    output: Format,
    #[command(flatten)]
    engine: EngineArgs,
}

fn prompt_and_steps(text: &str) -> Result<Test, &'static str> {
    let length = |part: &str| part.trim().parse().ok().filter(|&tokens| tokens <= 1 << 24);
    let parse = || {
        let (prompt, steps) = text.split_once(',')?;
        Some(Test { prompt: length(prompt)?, steps: length(steps)?, depth: 0 })
    };
    parse().ok_or("give a prompt's length and a number of decode steps, as in 512,128")
}

impl Args {
    fn tests(&self) -> Vec<Test> {
        let mut tests = Vec::new();
        for &depth in &self.n_depth {
            tests.extend(self.n_prompt.iter().map(|&prompt| Test { prompt, steps: 0, depth }));
            tests.extend(self.n_gen.iter().map(|&steps| Test { prompt: 0, steps, depth }));
            tests.extend(self.n_prompt_gen.iter().map(|&test| Test { depth, ..test }));
        }
        tests.retain(|test| test.tokens() > 0);
        tests
    }
}

/// Waits that long, or until Ctrl-C.
fn rest(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration && !session::CTRL_C.is_raised() {
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub(crate) fn run(app: &App, points: &[SweepPoint]) -> Result<()> {
    let mut outcomes = Vec::new();
    let mut stopped = Ok(());
    for (varied, args) in points {
        let one_run = args.engine.outputs().next().is_some();
        ensure!(
            points.len() == 1 || !one_run,
            "--stats, --trace and --timeline hold one run, not a sweep; -o json has every row's counters"
        );
        match run_point(app, args, |result| outcomes.push(Outcome { varied, result: Ok(result) })) {
            Err(error) if points.len() == 1 || session::is_interrupt(&error) => {
                stopped = Err(error);
                break;
            }
            Err(error) => {
                tracing::warn!("{error:#}");
                outcomes.push(Outcome { varied, result: Err(format!("{error:#}")) });
            }
            Ok(()) => {}
        }
    }
    if !outcomes.is_empty() {
        table::print(points[0].1.output, &outcomes, Outcome::full, Outcome::brief)?;
    }
    stopped?;
    if outcomes.iter().all(|outcome| outcome.result.is_err()) {
        bail!("no row could run");
    }
    Ok(())
}

fn run_point(app: &App, args: &Args, mut record: impl FnMut(report::Measured)) -> Result<()> {
    let mut options = session::prepare(app, &args.engine, &[&args.file, &args.routing], &[])?;
    let tests = args.tests();
    ensure!(!tests.is_empty(), "there is nothing to time; give -p or -n a length");
    options.context = options.context.or(tests.iter().map(|test| test.depth + test.tokens()).max());
    let text = args.file.as_deref().map_or_else(|| Ok(BUILT_IN_TEXT.into()), files::read_text)?;
    let (checkpoint, text) = match &args.synthetic {
        Some(shape) => {
            let checkpoint = Checkpoint::synthetic(shape)?;
            options.drafts = args.engine.synthetic_drafts(&checkpoint)?;
            (checkpoint, Text::of_words(&text)?)
        }
        None => {
            let checkpoint = args.engine.checkpoint()?;
            options.drafts = args.engine.drafts(DraftUse::OnRequest, &checkpoint)?;
            let text = Text::new(checkpoint.tokenizer()?.encode(&text)?)?;
            (checkpoint, text)
        }
    };
    let runs = args.repetitions + 1;
    let longest = tests.iter().map(|test| test.depth + runs * test.tokens()).max().unwrap_or(0);
    let (routing, source) = match &args.routing {
        Some(path) => (Some(TraceFile::open(path)?.trace), Some("recorded routing")),
        None if args.synthetic.is_some() => {
            let Config { layers, experts, top_k, .. } = checkpoint.config()?;
            (Some(Trace::synthetic(layers, experts, top_k, 2 * longest, 0)?), Some("synthetic routing"))
        }
        None => (None, None),
    };
    let supply = routing.as_ref().map_or(text.len(), Trace::steps);
    options.routing = routing.map(Arc::new);
    session::run(app, &args.engine, &checkpoint, &options, |engine| {
        for test in tests {
            rest(Duration::from_secs(args.delay));
            let samples = test.measure(engine, &text, args.repetitions)?;
            let repeats = (test.steps > 0 && runs * test.tokens() > supply).then_some("the input repeats");
            record(report::Measured::new(engine, test, &samples, [source, repeats]));
        }
        Ok(())
    })
}
