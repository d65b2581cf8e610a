//! `hotseat bench`.
//!
//! A **point** of a sweep is one combination of options, and one load of the model. Each of its **tests** is a length and
//! a depth, and gives one **row**. Loading is never timed. A test starts with empty caches and new policies, is warmed up
//! ([`warm_up`]), and is then timed on text that it has not met ([`input`]).

mod args;
mod asked;
mod baseline;
mod input;
mod llama_bench;
mod measure;
mod output;
mod report;
mod row;
mod warm_up;

use std::collections::hash_map::{Entry, HashMap};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
pub(crate) use args::Args;
pub(crate) use asked::Asked;
use baseline::Baseline;
use hotseat_checkpoint::Checkpoint;
use hotseat_runner::{Error, Options};
use input::{Input, Text};
use llama_bench::ModelFacts;
use report::Report;
use row::Point;

use crate::args::{DraftUse, SweepPoint, WrongUsage};
use crate::{App, session};

/// How often something that waits looks for a Ctrl-C.
const POLL: Duration = Duration::from_millis(50);

pub(crate) fn run(app: &App, sweep: &[SweepPoint]) -> Result<()> {
    // The options of the whole run are the same at every point.
    let (_, args) = &sweep[0];
    ensure!(
        sweep.len() == 1 || args.engine.outputs().next().is_none(),
        "--stats, --trace and --timeline hold one run, not a sweep; -o json has every row's counters"
    );
    ensure!(!args.tests().is_empty(), "there is nothing to time; give -p or -n a length");
    if args.file.as_ref().is_some_and(|file| file.as_os_str() == "-") && args.file == args.baseline {
        bail!(WrongUsage("-f and --baseline cannot both read standard input; give one of them a file".into()));
    }
    let baseline = args.baseline.as_deref().map(Baseline::read).transpose()?;
    let texts = read_texts(sweep)?;
    let points: Vec<Point> =
        sweep.iter().map(|(varied, args)| Point::new(varied, args, &texts[&args.file.as_deref()])).collect();

    let mut report = Report::new(&points, baseline);
    let outcome = points.iter().try_for_each(|point| run_point(app, point, &mut report));
    let ended = match &outcome {
        // A command that was refused prints nothing.
        Err(error) if report.rows() == 0 && !session::is_interrupt(error) => Ok(()),
        _ => report.end(),
    };
    outcome.and(ended)?;
    report.judge(args)
}

/// The sweep's texts, by their files. Each is read once, since it may come from a pipe.
fn read_texts(sweep: &[SweepPoint]) -> Result<HashMap<Option<&Path>, Text>> {
    let mut texts = HashMap::new();
    for (_, args) in sweep {
        let file = args.file.as_deref();
        if let Entry::Vacant(entry) = texts.entry(file) {
            entry.insert(Text::read(file)?);
        }
    }
    Ok(texts)
}

/// Adds a row for each of the point's tests, whether it can run or not.
fn run_point(app: &App, point: &Point, report: &mut Report) -> Result<()> {
    let rows_before = report.rows();
    let Err(error) = time_point(app, point, report) else { return Ok(()) };
    if report.points() == 1 || ends_the_run(&error) {
        return Err(error);
    }
    tracing::warn!("{error:#}");
    for test in point.args.tests().into_iter().skip(report.rows() - rows_before) {
        report.add(point.failed_row(test, &error))?;
    }
    Ok(())
}

/// Whether it is a Ctrl-C or an output that cannot be written, neither of which is one row's fault.
fn ends_the_run(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Interrupted | Error::Trace(_))) || error.is::<output::CannotPrint>()
}

fn time_point(app: &App, point: &Point, report: &mut Report) -> Result<()> {
    let args = point.args;
    let Prepared { checkpoint, options, input } = ending_at_ctrl_c(report, || prepare(app, args, point.text))?;
    let model = ModelFacts::of(&checkpoint)?;
    let tests = args.tests();
    let is_only_row = report.points() == 1 && tests.len() == 1;
    session::run(app, &args.engine, &checkpoint, &options, |engine| {
        for test in tests {
            rest(Duration::from_secs(args.delay));
            let row = match test.measure(engine, &input, args.repetitions, options.warm_up) {
                Ok(samples) => point.measured_row(test, &samples, engine, &options, &model),
                Err(error) if is_only_row || ends_the_run(&error) => return Err(error),
                Err(error) => {
                    tracing::warn!("{test}: {error:#}");
                    point.failed_row(test, &error)
                }
            };
            report.add(row)?;
        }
        Ok(())
    })
}

/// All that a point needs before its model is loaded.
struct Prepared {
    checkpoint: Checkpoint,
    options: Options,
    input: Input,
}

fn prepare(app: &App, args: &Args, text: &Text) -> Result<Prepared> {
    let mut options = session::prepare(app, &args.engine, &[&args.file, &args.routing, &args.baseline], &[])?;
    options.context = options.context.or(args.tests().iter().map(|test| test.depth + test.tokens()).max());
    let checkpoint;
    if let Some(shape) = &args.synthetic {
        checkpoint = Checkpoint::synthetic(shape)?;
        options.drafts = args.engine.synthetic_drafts(&checkpoint)?;
    } else {
        checkpoint = args.engine.checkpoint()?;
        options.drafts = args.engine.drafts(DraftUse::OnRequest, &checkpoint)?;
    }
    let input = Input::new(args, text, &checkpoint)?;
    options.routing = input.routing();
    Ok(Prepared { checkpoint, options, input })
}

/// Does work that cannot be interrupted, such as a download. A Ctrl-C ends the process at once, as in any command, but
/// first ends the report, so that a JSON list is closed.
fn ending_at_ctrl_c<T>(report: &mut Report, work: impl FnOnce() -> T) -> T {
    let _guard = session::Guard::new();
    std::thread::scope(|scope| {
        let (_while_working, finished) = mpsc::channel::<()>();
        scope.spawn(move || {
            while finished.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
                if session::CTRL_C.is_raised() {
                    let _nobody_is_left_to_tell = report.end();
                    std::process::exit(session::INTERRUPTED.into());
                }
            }
        });
        work()
    })
}

/// Waits that long, or until Ctrl-C.
fn rest(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration && !session::CTRL_C.is_raised() {
        std::thread::sleep(POLL);
    }
}
