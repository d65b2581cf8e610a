//! Hotseat's HTTP server: OpenAI's routes, llama-server's, and the expert cache, live.
//!
//! The thread that calls [`serve`] owns the engine, and takes requests from a queue: as many at once as the engine's
//! [`Options::parallel`](hotseat_runner::Options::parallel) says. Another thread speaks HTTP.
//!
//! ```no_run
//! use hotseat_checkpoint::Checkpoint;
//! use hotseat_runner::{Engine, Options, Plugins};
//! use hotseat_server::{Defaults, Model, ModelError, Models, Settings};
//!
//! struct One(Plugins);
//!
//! impl Models for One {
//!     fn names(&self) -> Vec<String> {
//!         vec!["mine".into()]
//!     }
//!
//!     fn load(&mut self, _: &str) -> Result<Model, ModelError> {
//!         let checkpoint = Checkpoint::open("model.gguf")?;
//!         let engine = Engine::load(&checkpoint, &self.0, &Options::default())?;
//!         Ok(Model::new(engine, &checkpoint, Defaults::default())?)
//!     }
//! }
//!
//! # fn with(plugins: Plugins) -> Result<(), hotseat_server::Error> {
//! let listener = std::net::TcpListener::bind("127.0.0.1:8080")?;
//! hotseat_server::serve(listener, Settings::default(), &mut One(plugins), &|| false)
//! # }
//! ```

mod answer;
mod apis;
mod bias;
mod body;
mod boundaries;
mod catalogue;
mod connections;
mod constraint;
mod event;
mod fields;
mod guard;
mod json;
mod logprobs;
mod messages;
mod metrics;
mod model;
mod page;
mod preflight;
mod prepare;
mod queue;
mod raw;
mod recent;
mod refusal;
mod request;
mod routes;
mod samplers;
mod size;
mod status;
mod tokens;
mod unsupported;
mod worker;

use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use hotseat_cache_policies::Registry;
use hotseat_runner::Engine;

use crate::catalogue::Catalogue;
pub(crate) use crate::model::Text;
pub use crate::model::{Defaults, Model};
use crate::queue::Shared;

/// Why a model could not be loaded or put away.
pub type ModelError = Box<dyn std::error::Error + Send + Sync>;

/// Why the server stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The socket, or the thread that serves it, failed.
    #[error("cannot serve")]
    Io(#[from] std::io::Error),
    /// The first model could not be loaded, or the last could not be put away.
    #[error("{0}")]
    Model(ModelError),
}

/// Who may use the server, and how much.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// Unless there are none, a request must bear one of these, except for the page and `/health`.
    pub api_keys: Vec<String>,
    /// Whether `/` is a page.
    pub has_page: bool,
    /// Other origins whose pages may call it; `*` is any.
    pub origins: Vec<String>,
    /// Requests that may wait while others are answered.
    pub queue: usize,
    /// The most bytes in a request's body.
    pub body_limit: usize,
    /// The policies that a request may swap in.
    pub policies: Registry,
    /// Whether the server stays up when a model cannot be loaded. It then tries each model in turn at the start, is
    /// healthy even if none loads, and answers a request for one that fails with the cause. Otherwise [`serve`] fails
    /// if the first model cannot be loaded, or if the last that worked cannot be loaded again.
    pub outlives_load_failure: bool,
    /// Setting this, from any thread or a signal handler, stops the server: `/health` and new requests get 503 at
    /// once, and [`serve`] returns when the requests in hand are answered. The server itself never sets it.
    pub stopping: Arc<AtomicBool>,
    /// How long a client may leave its connection idle, take over a request's headers, pause in its body, or leave
    /// a reply unread. Time that the server takes never counts. Zero is no limit.
    pub timeout: Duration,
    /// A path such as `/llm` that all routes are under, or nothing.
    pub api_prefix: String,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            api_keys: Vec::new(),
            has_page: true,
            origins: Vec::new(),
            queue: 64,
            body_limit: 16 << 20,
            policies: Registry::builtin(),
            outlives_load_failure: false,
            stopping: Arc::default(),
            timeout: Duration::from_secs(30),
            api_prefix: String::new(),
        }
    }
}

/// The models on offer. One is loaded at a time.
pub trait Models {
    /// Their names; the first is loaded at the start. If there is only one, it answers to any name.
    fn names(&self) -> Vec<String>;

    /// Other names by which a request may choose this model. A model's own name goes before another's alias.
    fn aliases(&self, _name: &str) -> Vec<String> {
        Vec::new()
    }

    /// Fails if it is known, without loading it, that this model cannot be loaded. It is asked before each load,
    /// while the model that would have to make room is still there.
    fn check(&self, _name: &str) -> Result<(), ModelError> {
        Ok(())
    }

    /// Loads one of those.
    fn load(&mut self, name: &str) -> Result<Model, ModelError>;

    /// Hears of a failure that was not the client's fault.
    fn report(&mut self, _problem: &str) {}

    /// Takes back the engine of the one that was loaded last. It is not left interrupted by any request, but it
    /// needs [`Engine::set_interrupt`] to listen to the program's own interrupt again.
    fn unload(&mut self, _engine: Engine) -> Result<(), ModelError> {
        Ok(())
    }
}

/// Serves until `should_stop` or [`Settings::stopping`] says so, and then finishes the requests in hand.
///
/// `should_stop` is asked on this thread, between requests and between steps. Only [`Settings::stopping`] shows
/// while a model is being loaded or a prompt read.
pub fn serve(
    listener: TcpListener,
    mut settings: Settings,
    models: &mut dyn Models,
    should_stop: &dyn Fn() -> bool,
) -> Result<(), Error> {
    /// Stands for no limit, and can still be added to a clock's time.
    const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
    if settings.timeout.is_zero() || settings.timeout > YEAR {
        settings.timeout = YEAR;
    }
    let timeout = settings.timeout;
    listener.set_nonblocking(true)?;
    let is_loopback = listener.local_addr()?.ip().is_loopback();
    let shared = Arc::new(Shared::new(settings, Catalogue::new(models), is_loopback));
    let router = routes::under_prefix(&shared.settings.api_prefix, routes::router(Arc::clone(&shared)))?;
    // Tokenising waits in no queue, and takes many times a body's size.
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(2).enable_all().build()?;
    let (stop, stopped) = tokio::sync::watch::channel(());
    let speak = connections::accept(listener, router, timeout, stopped);
    let http = std::thread::Builder::new().name("hotseat-http".into()).spawn(move || runtime.block_on(speak))?;
    let worked = worker::work(&shared, models, &|| should_stop() || http.is_finished());
    shared.close();
    drop(stop);
    http.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    worked.map_err(Error::Model)
}
