//! `hotseat score`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hotseat_runner::Engine;
use serde_json::json;

use crate::args::{DraftUse, EngineArgs};
use crate::files::{self, Output};
use crate::{App, console, session};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true))]
pub(crate) struct Args {
    /// A JSON list of token ids
    #[arg(long, group = "input", value_name = "FILE")]
    ids: Option<PathBuf>,
    /// A text
    #[arg(short, long, group = "input")]
    file: Option<PathBuf>,
    /// Write safetensors with one f32 tensor, `logits`, of [tokens, vocabulary]
    #[arg(long, value_name = "FILE")]
    save_logits: Option<PathBuf>,
    /// The same of [tokens - 1, vocabulary] for the model's prediction head, whose row i is its guess at token i + 2
    #[arg(long, value_name = "FILE")]
    save_draft_logits: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    let outputs = [&args.save_logits, &args.save_draft_logits];
    let mut options = session::prepare(app, &args.engine, &[&args.ids, &args.file], &outputs)?;
    let (ids, text) =
        (args.ids.as_deref().map(read_ids).transpose()?, args.file.as_deref().map(files::read_text).transpose()?);
    let checkpoint = args.engine.checkpoint()?;
    let ids = match ids {
        Some(ids) => ids,
        None => checkpoint.tokenizer()?.encode_prompt(&text.unwrap_or_default())?,
    };
    ensure!(ids.len() >= 2, "perplexity needs at least two tokens, and there are {}", ids.len());
    if args.save_draft_logits.is_some() {
        options.drafts = args.engine.drafts(DraftUse::HeadOnly, &checkpoint)?;
    } else if args.engine.drafts.ask_for_drafts() {
        tracing::warn!("score samples nothing, so drafts have no effect; --save-draft-logits runs the prediction head");
    }
    let loss = session::run(app, &args.engine, &checkpoint, &options, |engine| {
        if let Some(path) = &args.save_draft_logits {
            save_draft_logits(engine, &ids, Output::create(path)?)?;
            // The text runs again for its own logits, and should be counted once.
            engine.truncate(0);
            engine.take_stats();
        }
        total_loss(engine, &ids, args.save_logits.as_deref().map(Output::create).transpose()?)
    })?;
    Ok(writeln!(
        std::io::stdout(),
        "perplexity {:.4} over {} tokens",
        (loss / (ids.len() - 1) as f64).exp(),
        ids.len()
    )?)
}

fn read_ids(path: &Path) -> Result<Vec<u32>> {
    serde_json::from_str(&files::read_text(path)?)
        .with_context(|| format!("{}: not a JSON list of token ids", path.display()))
}

/// The sum of each token's negative log-probability, given those before it.
fn total_loss(engine: &mut Engine, ids: &[u32], mut file: Option<Output>) -> Result<f64> {
    if let Some(file) = &mut file {
        file.write(&logits_header(ids.len(), engine.vocabulary()))?;
    }
    let bar = console::bar("scoring", ids.len() as u64, "{pos} of {len} tokens");
    let (mut loss, mut targets) = (0.0, ids[1..].iter());
    engine.score(ids, |logits| {
        for row in logits.to_vec2::<f32>()? {
            if let Some(&target) = targets.next() {
                loss += log_sum_exp(&row) - f64::from(row[target as usize]);
            }
            if let Some(file) = &mut file {
                write_row(file, &row)?;
            }
            bar.inc(1);
        }
        anyhow::Ok(())
    })?;
    file.map_or(Ok(()), Output::finish).map(|()| loss)
}

fn save_draft_logits(engine: &mut Engine, ids: &[u32], mut file: Output) -> Result<()> {
    let rows = ids.len() - 1;
    file.write(&logits_header(rows, engine.vocabulary()))?;
    let bar = console::bar("drafting", rows as u64, "{pos} of {len} tokens");
    engine.score_drafts(ids, |logits| {
        for row in logits.to_vec2::<f32>()? {
            write_row(&mut file, &row)?;
            bar.inc(1);
        }
        anyhow::Ok(())
    })?;
    file.finish()
}

fn write_row(file: &mut Output, logits: &[f32]) -> Result<()> {
    file.write(&logits.iter().flat_map(|logit| logit.to_le_bytes()).collect::<Vec<u8>>())
}

fn log_sum_exp(logits: &[f32]) -> f64 {
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    f64::from(largest) + logits.iter().map(|logit| f64::from((logit - largest).exp())).sum::<f64>().ln()
}

/// The rows follow as they are computed, since all of them may not fit in memory.
fn logits_header(tokens: usize, vocabulary: usize) -> Vec<u8> {
    let bytes = tokens * vocabulary * size_of::<f32>();
    let header =
        json!({"logits": {"dtype": "F32", "shape": [tokens, vocabulary], "data_offsets": [0, bytes]}}).to_string();
    let len = header.len().next_multiple_of(8);
    [&(len as u64).to_le_bytes(), format!("{header:len$}").as_bytes()].concat()
}
