//! `bench`'s options, and the tests that they ask for.

use std::path::PathBuf;

use super::Asked;
use super::measure::Test;
use super::output::Format;
use crate::args::{EngineArgs, within};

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
    pub(super) repetitions: usize,
    /// Seconds to rest before each test, so that the machine cools
    #[arg(long, value_name = "SECONDS", default_value = "0")]
    pub(super) delay: u64,
    /// The text to feed, or - for standard input [default: a built-in one]
    #[arg(short, long)]
    pub(super) file: Option<PathBuf>,
    /// Random weights in the shape of a real model, in place of --model: qwen3-30b-a3b, qwen3.5-35b-a3b,
    /// qwen3.8-flash-next or glm-5.3-flash, with :layers=N for fewer layers
    #[arg(long, value_name = "SHAPE", conflicts_with_all = ["model", "quantize"])]
    pub(super) synthetic: Option<String>,
    /// Overrule the routers with a recorded routing [default: a seeded one with --synthetic]
    #[arg(long, value_name = "TRACE")]
    pub(super) routing: Option<PathBuf>,
    /// The form of the results
    #[arg(short, long, ignore_case = true, default_value = "md")]
    pub(super) output: Format,
    /// [-oe] Print them on standard error too, in this form
    #[arg(long, value_name = "OUTPUT", ignore_case = true, default_value = "none")]
    pub(super) output_err: Format,
    /// Show each row's change from the row of the same settings in an earlier run's json, jsonl, csv or sql
    #[arg(long, value_name = "FILE")]
    pub(super) baseline: Option<PathBuf>,
    /// Exit with 1 if a row is slower than its baseline by more than this, beyond its interval
    #[arg(long, value_name = "PERCENT", requires = "baseline", value_parser = percent)]
    pub(super) fail_over: Option<f64>,
    /// Exit with 1 if any row cannot run [default: only if none can], or if --fail-over compares nothing
    #[arg(long)]
    pub(super) strict: bool,
    #[command(flatten)]
    pub(super) engine: EngineArgs,
    #[arg(skip)]
    pub(crate) asked: Asked,
}

fn percent(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim_end_matches('%').parse().ok().filter(|percent| (0.0..f64::INFINITY).contains(percent));
    percent.ok_or("give a percentage of 0 or more, as in 5")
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
    pub(super) fn tests(&self) -> Vec<Test> {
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
