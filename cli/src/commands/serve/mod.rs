//! `hotseat serve`.

mod folder;
mod loader;
mod offer;

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use hotseat_server::Settings;
use loader::Loader;

use crate::App;
use crate::args::{
    self, ChatArgs, EngineArgs, FormArgs, Inherited, ReasoningFormat, SamplingArgs, SharingArgs, WrongUsage,
};
use crate::console::note;
use crate::files;
use crate::session::{CTRL_C, STOPPING};

#[derive(clap::Args, Clone)]
pub(crate) struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes a free one
    #[arg(long, default_value = "8080")]
    port: u16,
    /// What requests must bear, as `Authorization: Bearer KEY` or `x-api-key: KEY`; or a comma list. LLAMA_API_KEY serves too
    #[arg(long, value_name = "KEY", env = "HOTSEAT_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// A file with more keys, one a line. A line that starts with # is a remark
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let pages from this origin call the server; * for any. It may be repeated
    #[arg(long, value_name = "ORIGIN")]
    cors_origin: Vec<String>,
    /// Requests that may wait while others are answered
    #[arg(long, value_name = "N", default_value = "64")]
    queue: usize,
    /// The largest body of a request
    #[arg(long, value_name = "MIB", default_value = "16", value_parser = args::mebibytes)]
    body_limit_mib: u64,
    /// [-to] How long a client may keep the server waiting; 0 for ever. A reply may take any time [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = -1..)]
    timeout: Option<i64>,
    /// A path such as /llm, under which all routes are
    #[arg(long, value_name = "PATH")]
    api_prefix: Option<String>,
    /// Several models, in llama-server's INI format: a section for each, with options as keys
    #[arg(long, value_name = "FILE")]
    models_preset: Option<PathBuf>,
    /// Several models: each GGUF file in this folder, and each folder in it that holds a model
    #[arg(long, value_name = "FOLDER")]
    models_dir: Option<PathBuf>,
    /// The most models to hold at once. Hotseat holds one, and says so if more are asked for
    #[arg(long, value_name = "N", default_value = "1")]
    models_max: i64,
    /// What to call the model in replies, or a comma list of names
    #[arg(short, long, value_name = "NAME")]
    alias: Option<String>,
    /// Count what these policies would have hit on the same traffic: a comma list
    #[arg(long, value_name = "POLICIES", value_delimiter = ',')]
    shadow: Vec<String>,
    /// Start warm from this file if it exists, and save the recent routing in it at the end, for any policy
    #[arg(long, value_name = "FILE")]
    cache_state: Option<PathBuf>,
    /// Do not serve the page
    #[arg(long)]
    no_webui: bool,
    /// Where a reply's thoughts go: in `reasoning_content`, unless this is none
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    reasoning_format: ReasoningFormat,
    /// Answer a last message of the assistant's with a new turn, and do not continue it
    #[arg(long)]
    no_prefill_assistant: bool,
    /// Compute each prompt from its start, unless its request says `"cache_prompt": true`
    #[arg(long)]
    no_cache_prompt: bool,
    /// In /infill, put the text after the cursor first, as some models were trained
    #[arg(long)]
    spm_infill: bool,
    /// Accepted, since both are always on
    #[arg(long, visible_alias = "metrics")]
    jinja: bool,
    #[command(flatten)]
    sharing: SharingArgs,
    #[command(flatten)]
    pub(crate) chat: ChatArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    form: FormArgs,
    #[command(flatten)]
    pub(crate) engine: EngineArgs,
    #[arg(skip)]
    pub(crate) inherited: Inherited,
}

/// The names in a comma list.
pub(crate) fn names(list: &str) -> Vec<String> {
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_owned).collect()
}

impl Args {
    pub(crate) fn offers_several(&self) -> bool {
        self.models_preset.is_some() || self.models_dir.is_some()
    }

    /// An option that gives no key is refused, since the server would be open against the user's wish.
    fn api_keys(&self) -> Result<Vec<String>> {
        let list = self.api_key.clone().or_else(|| std::env::var("LLAMA_API_KEY").ok());
        let mut keys: Vec<String> = list.iter().flat_map(|list| list.split(',')).map(|key| key.trim().into()).collect();
        if keys.iter().any(String::is_empty) {
            return Err(WrongUsage("the API key is empty; give one, or leave it out".into()).into());
        }
        if let Some(path) = &self.api_key_file {
            let text = files::read_text(path)?;
            let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
            let in_file: Vec<String> = lines.map(str::to_owned).collect();
            if in_file.is_empty() {
                return Err(WrongUsage(format!("{} has no API key; put one on each line", path.display())).into());
            }
            keys.extend(in_file);
        }
        Ok(keys)
    }

    fn settings(&self, app: &App) -> Result<Settings> {
        let mut settings = Settings::default();
        settings.api_keys = self.api_keys()?;
        settings.origins = self.cors_origin.clone();
        settings.queue = self.queue;
        settings.body_limit = self.body_limit_mib.try_into()?;
        settings.policies = app.policies.clone();
        settings.has_page = !self.no_webui;
        settings.outlives_load_failure = self.offers_several();
        settings.api_prefix = self.api_prefix.clone().unwrap_or_default();
        settings.stopping = Arc::clone(&STOPPING);
        if let Some(seconds) = self.timeout {
            settings.timeout = Duration::from_secs(seconds.max(0) as u64);
        }
        Ok(settings)
    }
}

pub(crate) fn run(app: &App, args: &Args) -> Result<()> {
    let settings = args.settings(app)?;
    if args.models_max != 1 {
        tracing::warn!("one model is loaded at a time, whatever --models-max says");
    }
    let mut loader = Loader::new(app, offer::models(app, args)?);

    let listener = TcpListener::bind((args.host.trim_matches(['[', ']']), args.port));
    let listener = listener
        .with_context(|| format!("cannot listen on {}:{}; try another --port or --host", args.host, args.port))?;
    let address = listener.local_addr()?;
    let prefix = settings.api_prefix.trim_matches('/');
    note!("listen  http://{address}{}{prefix}", if prefix.is_empty() { "" } else { "/" });
    if !address.ip().is_loopback() && settings.api_keys.is_empty() {
        tracing::warn!("anyone who can reach this address can use the server; set --api-key");
    }

    hotseat_server::serve(listener, settings, &mut loader, &|| STOPPING.load(Ordering::SeqCst))?;
    if CTRL_C.is_raised() { Err(hotseat_runner::Error::Interrupted.into()) } else { Ok(()) }
}
