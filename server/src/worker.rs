//! The thread that owns the engine.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use hotseat_runner::{Engine, Interrupt};

use crate::event::Event;
use crate::generate;
use crate::queue::{Job, Shared};
use crate::refusal::{Refusal, Result};
use crate::request::Completion;
use crate::status::Status;
use crate::{Model, ModelError, Models, Text};

/// How stale the status may be during a reply.
const REFRESH: Duration = Duration::from_millis(250);

struct Loaded {
    /// Its place in the catalogue.
    index: usize,
    model: Model,
}

struct Worker<'a> {
    shared: &'a Shared,
    models: &'a mut dyn Models,
    should_stop: &'a dyn Fn() -> bool,
    loaded: Option<Loaded>,
}

pub(crate) fn work(shared: &Shared, models: &mut dyn Models, should_stop: &dyn Fn() -> bool) -> Result<(), ModelError> {
    let mut worker = Worker { shared, models, should_stop, loaded: None };
    worker.start()?;
    shared.catalogue.set_started();
    while !notice_stop(shared, should_stop) {
        worker.restore()?;
        worker.serve_swaps();
        if let Some(job) = shared.take_job() {
            worker.serve_job(job);
        }
    }
    worker.unload()
}

/// Whether the server is stopping. If it is, those who wait are turned away now, not after the reply in hand.
fn notice_stop(shared: &Shared, should_stop: &dyn Fn() -> bool) -> bool {
    let is_stopping = should_stop() || shared.is_stopping();
    if is_stopping {
        shared.close();
    }
    is_stopping
}

fn swap_policies(shared: &Shared, index: usize, engine: &mut Engine, text: &Arc<Text>) {
    for (mut policy, done) in shared.take_swaps() {
        if let Some(profile) = engine.policy().profile() {
            policy = policy.with_profile(profile.into());
        }
        let swapped = engine.set_policy(&policy);
        shared.catalogue.publish(Status::new(index, engine, text));
        _ = done.send(swapped.map_err(Refusal::from));
    }
}

/// Loading and unloading.
impl Worker<'_> {
    /// Loads the first model or, if the server outlives failures, the first that can be loaded.
    fn start(&mut self) -> Result<(), ModelError> {
        let count = self.shared.catalogue.len();
        if count == 0 {
            return Err("there are no models".into());
        }
        if !self.shared.settings.outlives_load_failure {
            return self.switch_to(0).map(drop);
        }
        for index in 0..count {
            // Once one is loaded the rest are only checked, so that a fault shows before anyone asks for them.
            let outcome = if self.loaded.is_none() { self.switch_to(index).map(drop) } else { self.check(index) };
            if let Err(error) = outcome {
                if notice_stop(self.shared, self.should_stop) {
                    return Ok(());
                }
                self.models.report(&cannot_load(self.shared, index, &error));
            }
        }
        if self.loaded.is_none() {
            self.models.report("no model could be loaded; each is tried again when a request asks for it");
        }
        Ok(())
    }

    /// After a failure has left no model, brings back the one that last worked.
    fn restore(&mut self) -> Result<(), ModelError> {
        // A request that waits may want another model, and loads what it needs.
        if self.loaded.is_some() || self.shared.traffic().waiting > 0 {
            return Ok(());
        }
        let Some(index) = self.shared.catalogue.status().map(|last| last.model) else { return Ok(()) };
        let Err(error) = self.switch_to(index) else { return Ok(()) };
        if !self.shared.settings.outlives_load_failure {
            return Err(error);
        }
        self.shared.catalogue.clear_status();
        self.models.report(&cannot_load(self.shared, index, &error));
        Ok(())
    }

    fn check(&self, index: usize) -> Result<(), ModelError> {
        let checked = self.models.check(self.shared.catalogue.name(index));
        checked.inspect_err(|error| record_failure(self.shared, index, error))
    }

    fn switch_to(&mut self, index: usize) -> Result<&mut Model, ModelError> {
        let loaded = match self.loaded.take_if(|loaded| loaded.index == index) {
            Some(loaded) => loaded,
            None => Loaded { index, model: self.load(index)? },
        };
        Ok(&mut self.loaded.insert(loaded).model)
    }

    /// Puts away the loaded model to make room, unless the other is known to be bad.
    fn load(&mut self, index: usize) -> Result<Model, ModelError> {
        let shared = self.shared;
        self.check(index)?;
        self.unload_or_report();
        shared.catalogue.set_loading(index);
        let model = self.models.load(shared.catalogue.name(index));
        let model = model.inspect_err(|error| record_failure(shared, index, error))?;
        shared.catalogue.publish(Status::new(index, &model.engine, &model.text));
        Ok(model)
    }

    fn unload(&mut self) -> Result<(), ModelError> {
        let Some(Loaded { index, model }) = self.loaded.take() else { return Ok(()) };
        self.shared.catalogue.publish(Status { is_loaded: false, ..Status::new(index, &model.engine, &model.text) });
        self.models.unload(model.engine)
    }

    /// The engine is gone even if what it had learnt could not be saved, so that need not fail a request.
    fn unload_or_report(&mut self) {
        if let Err(error) = self.unload() {
            let catalogue = &self.shared.catalogue;
            self.models.report(&format!("while unloading `{}`: {error}", catalogue.name(catalogue.current())));
        }
    }
}

fn cannot_load(shared: &Shared, index: usize, error: &ModelError) -> String {
    format!("cannot load `{}`: {error}", shared.catalogue.name(index))
}

fn record_failure(shared: &Shared, index: usize, error: &ModelError) {
    shared.catalogue.set_failed(index, cannot_load(shared, index, error));
}

/// Answering.
impl Worker<'_> {
    fn serve_swaps(&mut self) {
        if let Some(Loaded { index, model }) = &mut self.loaded {
            swap_policies(self.shared, *index, &mut model.engine, &model.text);
            return;
        }
        for (_, done) in self.shared.take_swaps() {
            _ = done.send(Err(self.shared.catalogue.no_model()));
        }
    }

    fn serve_job(&mut self, mut job: Job) {
        let last = self.answer(&mut job).unwrap_or_else(|refusal| {
            if refusal.status == StatusCode::INTERNAL_SERVER_ERROR {
                self.models.report(&refusal.message);
            }
            Event::Failed(refusal)
        });
        // Before the client hears of the end, since it may ask again at once.
        self.shared.finish_job();
        _ = job.events.send(last);
    }

    /// Returns the job's last event.
    fn answer(&mut self, job: &mut Job) -> Result<Event> {
        let shared = self.shared;
        let should_stop = self.should_stop;
        let index = job.model.unwrap_or_else(|| shared.catalogue.current());
        let unloadable = |error| Refusal::failure(cannot_load(shared, index, &error));
        let Model { engine, text } = self.switch_to(index).map_err(unloadable)?;
        let completion = match job.completion.take() {
            Some(unparsed) => Completion::new(unparsed.body.fields()?, unparsed.dialect)?,
            None => return Ok(Event::Loaded(shared.catalogue.require_status()?)),
        };

        engine.set_interrupt(job.cancelled.clone());
        let mut published = Instant::now();
        let between_tokens = |engine: &mut Engine| {
            notice_stop(shared, should_stop);
            swap_policies(shared, index, engine, text);
            if published.elapsed() > REFRESH {
                shared.catalogue.publish(Status::new(index, engine, text));
                published = Instant::now();
            }
        };
        let started = |start| _ = job.events.send(Event::Started(start));
        let outcome = generate::run(
            engine,
            &*shared.catalogue.require_status()?,
            &completion,
            started,
            |piece| _ = job.events.send(Event::Piece(piece)),
            between_tokens,
        );
        // The job's interrupt is raised when its client leaves, as every client does in the end. The engine outlives
        // the job and may go to `Models::unload` next, so it must stop listening to that.
        engine.set_interrupt(Interrupt::default());
        shared.catalogue.publish(Status::new(index, engine, text));
        // The device may be lost, so the model is loaded afresh.
        if outcome.as_ref().is_err_and(|refusal| refusal.status == StatusCode::INTERNAL_SERVER_ERROR) {
            self.unload_or_report();
        }
        outcome.map(|ending| Event::Ended(Box::new(ending)))
    }
}
