//! The thread that owns the engine. This file loads and unloads models, and `shift.rs` answers with the one that is loaded.

mod answering;
mod order;
mod preparing;
mod shift;

use std::sync::Arc;

use hotseat_runner::Scheduler;

use self::shift::Shift;
use crate::event::Event;
use crate::queue::{Job, Shared};
use crate::refusal::Refusal;
use crate::status::Status;
use crate::{Model, ModelError, Models, Text};

struct Loaded {
    /// Its place in the catalogue.
    index: usize,
    scheduler: Scheduler,
    text: Arc<Text>,
}

impl Loaded {
    fn status(&self) -> Status {
        Status::new(self.index, self.scheduler.engine(), &self.text)
    }

    fn swap_policies(&mut self, shared: &Shared) {
        for (mut policy, done) in shared.take_swaps() {
            if let Some(profile) = self.scheduler.engine().policy().profile() {
                policy = policy.with_profile(profile.into());
            }
            // So that the counters up to now are known to be the old policy's.
            shared.catalogue.publish(self.status());
            let swapped = self.scheduler.set_policy(&policy);
            shared.catalogue.publish(Status { follows_swap: swapped.is_ok(), ..self.status() });
            _ = done.send(swapped.map_err(Refusal::from));
        }
    }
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
        match shared.take_job_if(|_| true) {
            Some(job) => worker.serve_from(job),
            None => shared.wait_for_work(),
        }
    }
    worker.unload()
}

/// Whether the server is stopping. If it is, those who wait are turned away now, not after the replies in hand.
fn notice_stop(shared: &Shared, should_stop: &dyn Fn() -> bool) -> bool {
    let is_stopping = should_stop() || shared.is_stopping();
    if is_stopping {
        shared.close();
    }
    is_stopping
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
            return self.switch_to(0);
        }
        for index in 0..count {
            // Once one is loaded the rest are only checked, so that a fault shows before anyone asks for them.
            let outcome = if self.loaded.is_none() { self.switch_to(index) } else { self.check(index) };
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
        if self.loaded.is_some() || self.shared.catalogue.loads_only_on_request() || self.shared.traffic().waiting > 0 {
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

    fn switch_to(&mut self, index: usize) -> Result<(), ModelError> {
        if self.loaded.as_ref().is_none_or(|loaded| loaded.index != index) {
            let Model { engine, text } = self.load(index)?;
            self.loaded = Some(Loaded { index, scheduler: Scheduler::new(engine), text });
        }
        Ok(())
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
        let Some(loaded) = self.loaded.take() else { return Ok(()) };
        self.shared.catalogue.publish(Status { is_loaded: false, ..loaded.status() });
        self.models.unload(loaded.scheduler.into_engine())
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
        if let Some(loaded) = &mut self.loaded {
            loaded.swap_policies(self.shared);
            return;
        }
        for (_, done) in self.shared.take_swaps() {
            _ = done.send(Err(self.shared.catalogue.no_model()));
        }
    }

    /// Answers a job, and all that come for the same model until none is left.
    fn serve_from(&mut self, job: Job) {
        let shared = self.shared;
        let index = job.model.unwrap_or_else(|| shared.catalogue.current());
        if let Err(error) = self.switch_to(index) {
            let problem = cannot_load(shared, index, &error);
            self.models.report(&problem);
            return shared.finish_job(job, Event::Failed(Refusal::failure(problem)));
        }
        let loaded = self.loaded.as_mut().expect("it has just been loaded");
        let text = Arc::clone(&loaded.text);
        let mut shift = Shift::new(shared, self.models, loaded, &text.tokenizer);
        shift.take(job);
        while !shift.is_over() {
            notice_stop(shared, self.should_stop);
            shift.advance();
        }
        if shift.has_file_failed() {
            shared.catalogue.load_only_on_request();
        }
        // The device may be lost, so the model is loaded afresh.
        if shift.has_engine_failed() {
            self.unload_or_report();
        }
    }
}
