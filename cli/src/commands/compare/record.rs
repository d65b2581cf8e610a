//! Recording a trace to compare on.

use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, Result};
use hotseat_checkpoint::Message;
use hotseat_lab::Design;
use hotseat_runner::{CacheBudget, Signals};

use super::Args;
use crate::args::{DraftUse, WrongUsage};
use crate::console::{self, note};
use crate::prompts::Refused;
use crate::speaker::Speaker;
use crate::{App, prompts, session};

const BUILT_IN_PROMPTS: &str = include_str!("prompts.txt");
const REPLY_TOKENS: i64 = 160;

pub(super) struct Recording {
    /// Where the trace is: at `--trace`, or in the user's cache folder.
    pub(super) path: PathBuf,
    /// The prompts that are not in it.
    pub(super) refused: Refused,
}

pub(super) fn record(app: &App, args: &Args, design: &Design) -> Result<Recording> {
    let prompts = match &args.prompts {
        Some(path) => args.reply.read_list(path)?,
        None => prompts::parse(BUILT_IN_PROMPTS, drop)?,
    };
    if let Some(batch) = args.batch.filter(|&batch| batch > prompts.len()) {
        let problem = format!("a batch of {batch} needs that many requests, and there are {} prompts", prompts.len());
        return Err(WrongUsage(format!("{problem}; give more with --prompts, or ask for a smaller batch")).into());
    }
    let mut reply = args.reply.clone();
    reply.sampling.n_predict.get_or_insert(REPLY_TOKENS);
    reply.sampling.seed.get_or_insert(0);

    let path = match &args.engine.trace {
        Some(path) => path.clone(),
        None => new_path()?,
    };
    let mut engine_args = args.engine.clone();
    engine_args.trace = Some(path.clone());
    engine_args.ram_cache_policy = args.recordings_ram_policy(app);
    let inputs = [&[&args.prompts][..], &args.reply.inputs()].concat();
    let mut options = session::prepare(app, &engine_args, &inputs, &[])?;
    // A cache that nobody asked for would hold the replay to its own allowance.
    options.cache = options.cache.or(Some(CacheBudget::Bytes(0)));
    options.signals = design.needed_policies().iter().fold(options.signals, Signals::with_needs_of);

    let checkpoint = engine_args.checkpoint()?;
    options.drafts = engine_args.drafts(DraftUse::OnRequest, &checkpoint)?;
    let mut speaker = Speaker::new(&checkpoint, &reply)?;
    let refused = session::run(app, &engine_args, &checkpoint, &options, |engine| {
        note!("trace   {} requests into {}; give that file to compare again", prompts.len(), path.display());
        let bar = console::bar("recording", prompts.len() as u64, "{pos} of {len} requests");
        prompts::answer_each(&prompts, |prompt| {
            let reply = speaker.reply(engine, &[Message::new("user", prompt)], &mut std::io::sink());
            bar.inc(1);
            reply.map(drop)
        })
    })?;
    Ok(Recording { path, refused })
}

fn new_path() -> Result<PathBuf> {
    let folder = hotseat_checkpoint::files::cache_folder()?.join("traces");
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot create {}", folder.display()))?;
    // The time sorts the names. The random part keeps runs apart that start together, even in different containers.
    let milliseconds = SystemTime::UNIX_EPOCH.elapsed()?.as_millis();
    let random = RandomState::new().hash_one(()) as u32;
    Ok(folder.join(format!("{milliseconds}-{random:08x}.jsonl.gz")))
}
