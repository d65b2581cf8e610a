//! `hotseat score`: how well a model predicts a text, and how far its predictions are from another run's.
//!
//! A text that fits the context is scored [`whole`]. Any other is scored in [`windows`], as llama.cpp's
//! `llama-perplexity` does, and that can write or read its [`base`] file.

mod base;
mod comparison;
mod input;
mod logits;
mod report;
mod statistics;
mod whole;
mod windows;

use std::path::{Path, PathBuf};

use anyhow::Result;
use hotseat_checkpoint::Checkpoint;
use hotseat_runner::Options;

use self::base::{BaseReader, BaseWriter};
use self::input::Input;
use self::report::Format;
use self::windows::Windows;
use crate::args::{DraftUse, EngineArgs, WrongUsage};
use crate::console::note;
use crate::files::Output;
use crate::{App, session};

/// llama-perplexity's window, in tokens, unless `-c` is given.
const DEFAULT_WINDOW: usize = 512;
/// A context that is left to the planner may shrink this far to fit a GPU, so a longer text must ask for its own length.
const SHORTEST_DEFAULT_CONTEXT: usize = 1024;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true).multiple(true))]
pub(crate) struct Args {
    /// A JSON list of token ids
    #[arg(long, value_name = "FILE", group = "input", conflicts_with = "file")]
    ids: Option<PathBuf>,
    /// A text; - for standard input
    #[arg(short, long, group = "input")]
    file: Option<PathBuf>,
    /// Read \n, \t and the like in the text as the characters that they stand for
    #[arg(short, long)]
    escape: bool,
    /// Score at most N windows of -c tokens (512 unless given), as llama-perplexity does; -1 for all
    #[arg(long, value_name = "N", value_parser = most_windows)]
    chunks: Option<usize>,
    /// Score in windows, and write llama-perplexity's file of tokens and log-probabilities
    #[arg(long, value_name = "FILE", conflicts_with_all = ["save_logits", "save_draft_logits"])]
    kl_divergence_base: Option<PathBuf>,
    /// Read that file instead, and compare this model with it on the tokens that it holds
    #[arg(long, group = "input", requires = "kl_divergence_base")]
    kl_divergence: bool,
    /// Score the text whole, and write safetensors with one f32 tensor, `logits`, of [tokens, vocabulary]
    #[arg(long, value_name = "FILE")]
    save_logits: Option<PathBuf>,
    /// The same of [tokens - 1, vocabulary] for the model's prediction head, whose row i is its guess at token i + 2
    #[arg(long, value_name = "FILE")]
    save_draft_logits: Option<PathBuf>,
    /// How the figures are printed
    #[arg(short, long, value_name = "FORMAT", ignore_case = true, default_value = "md")]
    output: Format,
    #[command(flatten)]
    engine: EngineArgs,
}

fn most_windows(text: &str) -> Result<usize, &'static str> {
    match text.trim().parse::<isize>() {
        Ok(..=-1) => Ok(usize::MAX),
        Ok(count @ 1..) => Ok(count.unsigned_abs()),
        _ => Err("give a number of windows from 1 up, or -1 for all"),
    }
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    if args.kl_divergence_base.as_deref().is_some_and(|path| path == "-") {
        return Err(
            WrongUsage("a base is not taken from or to -; name a file, or to read a pipe /dev/stdin".into()).into()
        );
    }
    let mut inputs = vec![&args.ids, &args.file];
    let mut outputs = vec![&args.save_logits, &args.save_draft_logits];
    if args.kl_divergence {
        inputs.push(&args.kl_divergence_base);
    } else {
        outputs.push(&args.kl_divergence_base);
    }
    let options = session::prepare(app, &args.engine, &inputs, &outputs)?;
    if args.save_draft_logits.is_none() && args.engine.drafts.ask_for_drafts() {
        tracing::warn!("score samples nothing, so drafts have no effect; --save-draft-logits runs the prediction head");
    }

    // The files are opened before the model, whose download may take long.
    let input = Input::read(args)?;
    if let Some(path) = &args.kl_divergence_base
        && args.kl_divergence
    {
        return compare_with_base(app, args, options, path, input);
    }
    let input = input.expect("clap asks for a text or ids unless there is a base to read");
    let base_file = args.kl_divergence_base.as_deref().map(Output::create).transpose()?;
    let checkpoint = args.engine.checkpoint()?;

    if args.save_logits.is_some() || args.save_draft_logits.is_some() {
        if args.chunks.is_some() {
            tracing::warn!("--chunks has no effect, since a text whose logits are saved is scored whole");
        }
        let ids = input.into_prompt(&checkpoint)?;
        return score_whole(app, args, options, &checkpoint, &ids);
    }
    let model_limit = model_limit(&checkpoint, &options)?;
    let given_context = options.context.map(|context| if context == 0 { model_limit } else { context });
    if args.chunks.is_none() && base_file.is_none() {
        let longest_whole = given_context.unwrap_or(options.default_context.min(model_limit));
        if let Some(ids) = input.as_prompt_within(&checkpoint, longest_whole)? {
            return score_whole(app, args, options, &checkpoint, &ids);
        }
    }

    let length = given_context.unwrap_or(DEFAULT_WINDOW);
    if length < Windows::SHORTEST {
        let problem = format!("a window of {length} tokens has none to count; give -c {} or more", Windows::SHORTEST);
        return Err(WrongUsage(problem).into());
    }
    let mut windows = Windows::cut(input.into_plain_ids(&checkpoint)?, length)?;
    windows.keep_first(args.chunks.unwrap_or(usize::MAX));
    score_windows(app, args, options, &checkpoint, &windows, base_file)
}

/// The positions that the model is meant for, after any stretching of its rope.
fn model_limit(checkpoint: &Checkpoint, options: &Options) -> Result<usize> {
    let mut config = checkpoint.config()?;
    options.rope.apply(&mut config);
    Ok(config.trained_context)
}

fn score_whole(app: &App, args: &Args, mut options: Options, checkpoint: &Checkpoint, ids: &[u32]) -> Result<()> {
    anyhow::ensure!(ids.len() >= 2, "perplexity needs at least two tokens, and there are {}", ids.len());
    if options.context.is_none() && ids.len() > SHORTEST_DEFAULT_CONTEXT {
        options.context = Some(ids.len().min(model_limit(checkpoint, &options)?));
    }
    if args.save_draft_logits.is_some() {
        options.drafts = args.engine.drafts(DraftUse::HeadOnly, checkpoint)?;
    }
    let losses = session::run(app, &args.engine, checkpoint, &options, |engine| {
        if let Some(path) = &args.save_draft_logits {
            whole::save_draft_logits(engine, ids, Output::create(path)?)?;
            // The text runs again for its own logits, and should be counted once.
            engine.truncate(0);
            engine.take_stats();
        }
        whole::losses(engine, ids, args.save_logits.as_deref().map(Output::create).transpose()?)
    })?;
    report::whole(&losses, args.output)
}

fn score_windows(
    app: &App,
    args: &Args,
    mut options: Options,
    checkpoint: &Checkpoint,
    windows: &Windows,
    base_file: Option<Output>,
) -> Result<()> {
    options.context = Some(windows.length());
    let scoring = windows.scoring(input::bos(checkpoint), options.threads);
    let losses = session::run(app, &args.engine, checkpoint, &options, |engine| {
        let Some(file) = base_file else { return scoring.losses(engine) };
        let mut base = BaseWriter::start(file, windows, engine.vocabulary())?;
        note!("base    {:.1} MiB will be written", base.total_bytes() as f64 / f64::from(1 << 20));
        let losses = scoring.losses_into_base(engine, &mut base)?;
        base.finish()?;
        Ok(losses)
    })?;
    report::in_windows(&losses, windows, args.output)
}

fn compare_with_base(app: &App, args: &Args, mut options: Options, path: &Path, input: Option<Input>) -> Result<()> {
    let mut base = BaseReader::open(path, args.chunks.unwrap_or(usize::MAX))?;
    let windows = base.read_windows()?;
    if options.context.is_some_and(|context| context != windows.length()) {
        tracing::warn!("-c has no effect, since the base's windows have {} tokens", windows.length());
    }
    options.context = Some(windows.length());
    let checkpoint = args.engine.checkpoint()?;
    if let Some(input) = input
        && !input.into_plain_ids(&checkpoint)?.starts_with(windows.ids())
    {
        tracing::warn!(
            "the base's tokens are scored, and they are not those of the text given; it was made from another text, or with another tokenizer"
        );
    }
    let scoring = windows.scoring(input::bos(&checkpoint), options.threads);
    let comparison = session::run(app, &args.engine, &checkpoint, &options, |engine| {
        base.check_vocabulary(engine.vocabulary())?;
        scoring.compare(engine, &mut base)
    })?;
    report::against_base(&comparison, &windows, args.output)
}
