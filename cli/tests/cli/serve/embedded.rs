//! `hotseat_server::serve` on a thread of the test's, with models whose loading the test controls.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use hotseat_backend_cpu::CpuPlugin;
use hotseat_checkpoint::Checkpoint;
use hotseat_runner::{Engine, Options, Plugins};
use hotseat_server::{Defaults, Model, ModelError, Models, Settings};

use super::*;

/// What a test and its server's thread share.
#[derive(Default)]
pub(super) struct Controls {
    /// The models that cannot be loaded for now. One named `misspelt` is known to be bad without loading it.
    pub(super) broken: Mutex<Vec<&'static str>>,
    /// The name of each model that the server has tried to load.
    pub(super) loads: Mutex<Vec<String>>,
    pub(super) reports: Mutex<Vec<String>>,
    /// While a test holds this, a load does not end.
    pub(super) gate: Mutex<()>,
    pub(super) should_stop: AtomicBool,
}

struct Tiny {
    names: &'static [&'static str],
    folder: TempDir,
    controls: Arc<Controls>,
}

impl Models for Tiny {
    fn names(&self) -> Vec<String> {
        self.names.iter().map(|name| name.to_string()).collect()
    }

    fn aliases(&self, name: &str) -> Vec<String> {
        vec![name.to_uppercase()]
    }

    fn check(&self, name: &str) -> Result<(), ModelError> {
        if name == "misspelt" { Err("its section is wrong".into()) } else { Ok(()) }
    }

    fn load(&mut self, name: &str) -> Result<Model, ModelError> {
        self.controls.loads.lock().unwrap().push(name.into());
        drop(self.controls.gate.lock());
        if self.controls.broken.lock().unwrap().contains(&name) {
            return Err("its file is cut short".into());
        }
        let checkpoint = Checkpoint::open(self.folder.path())?;
        let mut options = Options::default();
        options.threads = Some(1);
        options.context = Some(1_000_000);
        let engine = Engine::load(&checkpoint, &Plugins::new(CpuPlugin), &options)?;
        Ok(Model::new(engine, &checkpoint, Defaults::default())?)
    }

    fn report(&mut self, problem: &str) {
        self.controls.reports.lock().unwrap().push(problem.into());
    }

    /// Runs a token, as a program would that keeps the engine for later.
    fn unload(&mut self, mut engine: Engine) -> Result<(), ModelError> {
        engine.truncate(0);
        engine.prefill(&[1])?;
        Ok(())
    }
}

pub(super) struct Embedded {
    client: Client,
    pub(super) controls: Arc<Controls>,
    thread: Option<JoinHandle<Result<(), hotseat_server::Error>>>,
}

impl Embedded {
    pub(super) fn spawn(settings: Settings, names: &'static [&'static str], broken: &[&'static str]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = Client { address: listener.local_addr().unwrap().to_string() };
        let controls = Arc::new(Controls { broken: broken.to_vec().into(), ..Controls::default() });
        let mut models = Tiny { names, folder: TinyModel::mixtral().save(), controls: Arc::clone(&controls) };
        let thread = std::thread::spawn(move || {
            let controls = Arc::clone(&models.controls);
            hotseat_server::serve(listener, settings, &mut models, &|| controls.should_stop.load(Ordering::Relaxed))
        });
        Self { client, controls, thread: Some(thread) }
    }

    pub(super) fn start(settings: Settings, names: &'static [&'static str], broken: &[&'static str]) -> Self {
        let server = Self::spawn(settings, names, broken);
        server.wait_for_health(200);
        server
    }

    /// What `serve` returns.
    pub(super) fn wait(mut self) -> Result<(), hotseat_server::Error> {
        self.thread.take().unwrap().join().unwrap()
    }

    pub(super) fn loads(&self) -> Vec<String> {
        self.controls.loads.lock().unwrap().clone()
    }
}

impl Deref for Embedded {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.controls.should_stop.store(true, Ordering::Relaxed);
    }
}
