//! `hotseat serve`.

use std::ffi::OsString;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, anyhow};
use hotseat_runner::Engine;
use hotseat_server::{Defaults, Model, ModelError, Models, Settings};
use serde_json::{Map, Value};

use crate::App;
use crate::args::{self, EngineArgs, SamplingArgs, WrongUsage};
use crate::console::note;
use crate::files::{self, Output};
use crate::session::{self, CTRL_C, Session};
use crate::traces::TraceFile;

#[derive(clap::Args, Clone)]
pub(crate) struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value = "8080")]
    port: u16,
    /// What requests must bear, as `Authorization: Bearer KEY`, or a comma list. LLAMA_API_KEY serves too
    #[arg(long, value_name = "KEY", env = "HOTSEAT_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Let pages from this origin call the server; * for any. It may be repeated
    #[arg(long, value_name = "ORIGIN")]
    cors_origin: Vec<String>,
    /// Requests that may wait while one is answered
    #[arg(long, value_name = "N", default_value = "64")]
    queue: usize,
    /// The largest body of a request
    #[arg(long, value_name = "MIB", default_value = "16", value_parser = args::mebibytes)]
    body_limit_mib: u64,
    /// Several models, in llama-server's INI format: a section for each, with options as keys
    #[arg(long, value_name = "FILE", conflicts_with = "alias")]
    models_preset: Option<PathBuf>,
    /// What to call the model in replies
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// Variables for the chat template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// Count what these policies would have hit on the same traffic: a comma list
    #[arg(long, value_name = "POLICIES", value_delimiter = ',')]
    shadow: Vec<String>,
    /// Start warm from this file if it exists, and save what the policy has learnt in it at the end
    #[arg(long, value_name = "FILE")]
    cache_state: Option<PathBuf>,
    /// Do not serve the page
    #[arg(long)]
    no_webui: bool,
    /// [-np] Accepted; requests are answered one at a time
    #[arg(long, value_name = "N")]
    parallel: Option<i32>,
    /// Accepted; reasoning always goes to `reasoning_content`
    #[arg(long, value_name = "FORMAT", value_parser = ["auto", "deepseek"])]
    reasoning_format: Option<String>,
    /// Accepted, since both are always on
    #[arg(long, visible_alias = "metrics")]
    jinja: bool,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    pub(crate) engine: EngineArgs,
    /// The command line, which overrules presets.
    #[arg(skip)]
    pub(crate) words: Vec<OsString>,
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    let mut settings = Settings::default();
    let keys = args.api_key.clone().or_else(|| std::env::var("LLAMA_API_KEY").ok());
    settings.api_keys = keys.iter().flat_map(|keys| keys.split(',')).map(|key| key.trim().into()).collect();
    if settings.api_keys.iter().any(String::is_empty) {
        return Err(WrongUsage("the API key is empty; give one, or leave it out".into()).into());
    }
    (settings.origins, settings.queue, settings.body_limit) =
        (args.cors_origin.clone(), args.queue, args.body_limit_mib.try_into()?);
    (settings.policies, settings.has_page) = (app.policies.clone(), !args.no_webui);
    if args.parallel.is_some_and(|slots| slots > 1) {
        note!("warning: requests are answered one at a time, whatever -np says");
    }

    let mut models = Presets { app, models: models(args)?, written: Vec::new(), open: None };
    for (_, own) in &models.models {
        session::prepare(app, &own.engine, &[&args.models_preset], &[&own.cache_state])?;
        own.engine.policies(app, own.shadow.iter().map(String::as_str))?;
    }
    let listener = TcpListener::bind((args.host.trim_matches(['[', ']']), args.port));
    let listener = listener
        .with_context(|| format!("cannot listen on {}:{}; try another --port or --host", args.host, args.port))?;
    let address = listener.local_addr()?;
    note!("listen  http://{address}");
    if !address.ip().is_loopback() && settings.api_keys.is_empty() {
        note!("warning: anyone who can reach this address can use the server; set --api-key");
    }

    // Until there is something to save, SIGTERM ends the process as usual.
    let terminated = Arc::new(AtomicBool::new(false));
    let armed = std::cell::OnceCell::new();
    let should_stop = || {
        armed.get_or_init(|| {
            (session::Guard::new(), signal_hook::flag::register(signal_hook::consts::SIGTERM, Arc::clone(&terminated)))
        });
        terminated.load(Ordering::Relaxed) || CTRL_C.is_raised()
    };
    hotseat_server::serve(listener, settings, &mut models, &should_stop)?;
    if CTRL_C.is_raised() { Err(hotseat_runner::Error::Interrupted.into()) } else { Ok(()) }
}

fn models(args: &Args) -> Result<Vec<(String, Args)>> {
    let Some(path) = &args.models_preset else {
        let model = args.engine.model.path();
        let file = model.canonicalize().ok().and_then(|path| Some(PathBuf::from(path.file_name()?)));
        let name = model.file_name().filter(|_| model.is_file()).map(PathBuf::from).or(file).unwrap_or(model.into());
        return Ok(vec![(args.alias.clone().unwrap_or(name.display().to_string()), args.clone())]);
    };
    let warn = |warning| note!("warning: {}: {warning}", path.display());
    let models =
        args::presets(&files::read_text(path)?, &args.words, warn).with_context(|| path.display().to_string())?;
    files::keep_apart(models.iter().filter_map(|(_, own)| own.cache_state.as_ref()), [])
        .context("each model needs a cache-state of its own")?;
    Ok(models)
}

struct Presets<'a> {
    app: &'a App,
    models: Vec<(String, Args)>,
    /// The outputs of every load so far.
    written: Vec<PathBuf>,
    /// The loaded model's session, and the file for its cache state.
    open: Option<(Session, Option<PathBuf>)>,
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

impl Presets<'_> {
    fn open(&mut self, name: &str) -> Result<Model> {
        let mut args = self.models.iter().find(|(own, _)| own == name).context("there is no such model")?.1.clone();
        for path in [&mut args.engine.trace, &mut args.engine.stats, &mut args.engine.timeline].into_iter().flatten() {
            *path = numbered(path, &mut self.written);
        }
        let mut options = args.engine.options(self.app)?;
        // It is healthy once a token has run.
        options.warm_up = true;
        options.shadows = args.engine.policies(self.app, args.shadow.iter().map(String::as_str))?;
        let state = args.cache_state.as_deref();
        let saved = state
            .filter(|path| path.exists())
            .map(TraceFile::open)
            .transpose()
            .context("cannot start from the cache state; delete it, or name another")?;
        state.map(Output::create).transpose()?;

        let checkpoint = args.engine.checkpoint()?;
        let (session, mut engine) = Session::open(self.app, &args.engine, &checkpoint, &options)?;
        if engine.plan().cache().slots() == 0 && (state.is_some() || !args.shadow.is_empty()) {
            note!("warning: --shadow and --cache-state do nothing without a cache; set --moe-cache-mib");
        }
        if let Some(path) = state {
            let steps = engine
                .keep_cache_state(saved.as_ref().map(|saved| &saved.trace))
                .with_context(|| path.display().to_string())?;
            note!("state   {} experts resident after {steps} saved steps", engine.resident().count());
        }
        let mut defaults = Defaults::default();
        (defaults.sampling, defaults.seed, defaults.most_tokens) =
            (args.sampling.sampling(), args.sampling.seed(), args.sampling.most_tokens());
        (defaults.ignore_eos, defaults.template_variables) =
            (args.sampling.ignore_eos, args.chat_template_kwargs.unwrap_or_default());
        self.open = Some((session, args.cache_state));
        Ok(Model::new(engine, &checkpoint, defaults)?)
    }

    fn close(&mut self, engine: &Engine) -> Result<()> {
        let Some((session, state)) = self.open.take() else { return Ok(()) };
        let save = |path: PathBuf| {
            let mut file = Output::create(&path)?;
            let any = engine
                .save_cache_state(file.writer().get_ref().try_clone()?)
                .with_context(|| path.display().to_string())?;
            if any { file.finish() } else { Ok(()) }
        };
        session.close(engine).and(state.map_or(Ok(()), save))
    }
}

/// With all its causes, since the server shows only the outermost.
fn flatten(error: anyhow::Error) -> ModelError {
    anyhow!("{error:#}").into()
}

impl Models for Presets<'_> {
    fn names(&self) -> Vec<String> {
        self.models.iter().map(|(name, _)| name.clone()).collect()
    }

    fn load(&mut self, name: &str) -> Result<Model, ModelError> {
        self.open(name).map_err(flatten)
    }

    fn report(&mut self, problem: &str) {
        note!("warning: {problem}");
    }

    fn unload(&mut self, engine: Engine) -> Result<(), ModelError> {
        self.close(&engine).map_err(flatten)
    }
}
