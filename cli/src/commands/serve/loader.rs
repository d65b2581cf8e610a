//! Loading and putting away the models that a server offers.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use hotseat_checkpoint::Checkpoint;
use hotseat_runner::{Drafts, Engine, Options};
use hotseat_server::{Defaults, Model, ModelError, Models};
use signal_hook::consts::SIGTERM;

use super::Args;
use crate::App;
use crate::args::{DraftUse, EngineArgs, Preset, ReasoningFormat};
use crate::console::note;
use crate::files::Output;
use crate::session::{Guard, STOPPING, Session, is_interrupt};
use crate::traces::{OnTraceFailure, TraceFile};

pub(super) struct Loader<'a> {
    app: &'a App,
    models: Vec<Preset>,
    /// The outputs of every load so far.
    written: Vec<PathBuf>,
    open: Option<Open>,
    /// Present from the first load on. Until there is something to save, a signal ends the process at once.
    guard: Option<Guard>,
}

/// What is to be saved of the model that is loaded.
struct Open {
    session: Session,
    cache_state: Option<PathBuf>,
}

/// `t.jsonl` the first time, and then `2-t.jsonl`, so that a later load does not overwrite an earlier one's.
fn numbered(path: &Path, earlier: &mut Vec<PathBuf>) -> PathBuf {
    earlier.push(path.into());
    match earlier.iter().filter(|&other| other == path).count() {
        1 => path.into(),
        nth => path.with_file_name(
            [format!("{nth}-").as_ref(), path.file_name().unwrap_or_default()].into_iter().collect::<OsString>(),
        ),
    }
}

fn defaults(args: &Args, checkpoint: &Checkpoint) -> Result<Defaults> {
    let mut defaults = Defaults::default();
    defaults.sampling = args.sampling.sampling(checkpoint)?;
    defaults.seed = args.sampling.seed();
    defaults.most_tokens = args.sampling.most_tokens();
    defaults.ignore_eos = args.sampling.ignore_eos;
    defaults.shows_special = args.sampling.special;
    defaults.stops = args.sampling.reverse_prompt.clone();
    defaults.reuses_prompt = args.no_cache_prompt.then_some(false);
    defaults.infills_suffix_first = args.spm_infill;
    defaults.infill_window = args.engine.batch_size;
    defaults.form = args.form.form()?;
    defaults.chat_template = args.chat.template()?;
    defaults.template_variables = args.chat.variables();
    defaults.prefill_assistant = args.no_prefill_assistant.then_some(false);
    defaults.reasoning_in_content = args.reasoning_format == ReasoningFormat::None;
    Ok(defaults)
}

/// From now on the first SIGTERM or Ctrl-C lets the requests in hand finish, and the second ends the process.
fn stop_gracefully() -> Result<Guard> {
    // Handlers run in this order, so the first one sees the flag as it was before the signal.
    signal_hook::flag::register_conditional_default(SIGTERM, Arc::clone(&STOPPING))?;
    signal_hook::flag::register(SIGTERM, Arc::clone(&STOPPING))?;
    Ok(Guard::new())
}

impl<'a> Loader<'a> {
    pub(super) fn new(app: &'a App, models: Vec<Preset>) -> Self {
        Self { app, models, written: Vec::new(), open: None, guard: None }
    }

    fn preset(&self, name: &str) -> Option<&Preset> {
        self.models.iter().find(|model| model.name == name)
    }

    fn args(&self, name: &str) -> Result<&Args> {
        match &self.preset(name).context("there is no such model")?.args {
            Ok(args) => Ok(args),
            Err(cause) => Err(anyhow!("{cause}")),
        }
    }

    /// Finds what is wrong with a model's options or its file's header, without downloading or loading it.
    fn inspect(&self, name: &str) -> Result<()> {
        let path = self.args(name)?.engine.model.path();
        if path.exists() || path.is_absolute() || path.extension().is_some_and(|extension| extension == "gguf") {
            Checkpoint::open(path)?.config()?;
        }
        Ok(())
    }

    fn open(&mut self, name: &str) -> Result<Model> {
        let mut args = self.args(name)?.clone();
        let checkpoint = args.engine.checkpoint()?;
        let defaults = defaults(&args, &checkpoint)?;
        let state = args.cache_state.as_deref();
        let saved = state
            .filter(|path| path.exists())
            .map(TraceFile::open)
            .transpose()
            .context("cannot start from the cache state; delete it, or name another")?;
        state.map(Output::create).transpose()?;
        for path in [&mut args.engine.trace, &mut args.engine.stats, &mut args.engine.timeline].into_iter().flatten() {
            *path = numbered(path, &mut self.written);
        }
        let mut options = args.engine.options(self.app)?;
        // It is healthy once a token has run.
        options.warm_up = true;
        args.sharing.apply(&mut options);
        options.shadows = args.engine.policies(self.app, args.shadow.iter().map(String::as_str))?;

        let (session, mut engine) = self.open_session(&args.engine, &checkpoint, options)?;
        let has_device_cache = engine.plan().cache().slots() > 0;
        let has_ram_cache = engine.plan().ram_cache().is_some_and(|cache| cache.slots() > 0);
        if !has_device_cache && !args.shadow.is_empty() {
            tracing::warn!("--shadow does nothing without an expert cache on a device; set --moe-cache-mib");
        }
        if !has_device_cache && !has_ram_cache && state.is_some() {
            tracing::warn!("--cache-state does nothing without a cache; set --moe-cache-mib");
        }
        if let Some(path) = state {
            let steps = engine
                .keep_cache_state(saved.as_ref().map(|saved| &saved.trace))
                .with_context(|| path.display().to_string())?;
            if has_device_cache || !has_ram_cache {
                note!("state   {} experts resident after {steps} saved steps", engine.resident().count());
            }
            if has_ram_cache {
                note!("state   the RAM cache is filled as after {steps} saved steps");
            }
        }
        let model = Model::new(engine, &checkpoint, defaults)?;
        self.open = Some(Open { session, cache_state: args.cache_state });
        if self.guard.is_none() {
            self.guard = Some(stop_gracefully()?);
        }
        Ok(model)
    }

    /// Drafts change no result, so a preset's model is served without those that cannot be had.
    fn open_session(&self, args: &EngineArgs, checkpoint: &Checkpoint, options: Options) -> Result<(Session, Engine)> {
        let open = |drafts| {
            let mut options = options.clone();
            options.drafts = drafts;
            Session::open(self.app, args, checkpoint, &options, OnTraceFailure::Warn)
        };
        match args.drafts(DraftUse::ByDefault, checkpoint).and_then(open) {
            Err(cause) if args.drafts.are_optional && args.drafts.ask_for_drafts() && !is_interrupt(&cause) => {
                let opened = open(Drafts::default())?;
                tracing::warn!("{} is served without drafts: {cause:#}", checkpoint.name());
                Ok(opened)
            }
            outcome => outcome,
        }
    }

    fn close(&mut self, engine: &Engine) -> Result<()> {
        let Some(open) = self.open.take() else { return Ok(()) };
        let closed = open.session.close(engine);
        let saved = open.cache_state.map_or(Ok(()), |path| save_cache_state(engine, &path));
        closed.and(saved)
    }
}

fn save_cache_state(engine: &Engine, path: &Path) -> Result<()> {
    let mut file = Output::create(path)?;
    let out = file.writer().get_ref().try_clone()?;
    let has_steps = engine.save_cache_state(out).with_context(|| path.display().to_string())?;
    if has_steps { file.finish() } else { Ok(()) }
}

/// With all its causes, since the server shows only the outermost.
fn flatten(error: anyhow::Error) -> ModelError {
    anyhow!("{error:#}").into()
}

impl Models for Loader<'_> {
    fn names(&self) -> Vec<String> {
        self.models.iter().map(|model| model.name.clone()).collect()
    }

    fn aliases(&self, name: &str) -> Vec<String> {
        self.preset(name).map(|model| model.aliases.clone()).unwrap_or_default()
    }

    fn check(&self, name: &str) -> Result<(), ModelError> {
        // With one model nothing has to make room, and loading it tells the same.
        if self.models.len() == 1 { Ok(()) } else { self.inspect(name).map_err(flatten) }
    }

    fn load(&mut self, name: &str) -> Result<Model, ModelError> {
        self.open(name).map_err(flatten)
    }

    fn report(&mut self, problem: &str) {
        tracing::warn!("{problem}");
    }

    fn unload(&mut self, engine: Engine) -> Result<(), ModelError> {
        self.close(&engine).map_err(flatten)
    }
}
